//! The tile interpreter: a kernel's body run over a block of points that fits L1, as in NumExpr's blocked VM.
//!
//! A tile is a few *rows* along one axis by many *lanes* along another. A [`Builder`] turns the body
//! into a [`Program`] whose steps are precompiled loops over the tile, most of them [chains](chain) of
//! SIMD operations, and a [`Frame`] runs it.
//! A value that does not vary along the lanes or the rows is computed once along them, and one that
//! lies contiguously in memory is used where it is.

mod access;
mod arithmetic;
mod assemble;
mod builder;
mod chain;
mod copy;
mod fold;
mod jit;
mod lanewise;
mod memory;
mod program;
mod reduce;
mod rows;
mod scalar;
mod shuffle;

pub(super) use builder::{Builder, Tiling};
pub(super) use fold::{Combine, Max, Sum};
pub(super) use memory::{read, write};
pub(super) use program::{Frame, Program, Sequence, Slot};

use super::simd::Compiled;
use crate::DType;

/// Where the elements of a value are over a tile. A stride is 0 where the value is uniform.
///
/// `start` is often written alone, so it is not among the first 16 bytes, which a copy loads at once. A load that spans
/// two stores would wait for all earlier stores, those that miss the cache too.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct View {
    /// The bytes between rows.
    pub row: isize,
    /// The bytes between lanes.
    pub lane: isize,
    pub start: *mut u8,
}

impl View {
    const NONE: Self = Self { start: std::ptr::null_mut(), row: 0, lane: 0 };

    /// Rows of contiguous `f32` that are `stride` elements apart.
    pub fn floats(start: *const f32, stride: isize) -> Self {
        Self { start: start.cast_mut().cast(), row: stride * 4, lane: 4 }
    }

    #[inline(always)]
    pub fn at<T>(self, row: usize, lane: usize) -> *mut T {
        let offset =
            (row as isize).wrapping_mul(self.row).wrapping_add((lane as isize).wrapping_mul(self.lane));
        self.start.wrapping_offset(offset).cast()
    }

    /// The part of the view from this row and lane on.
    #[inline(always)]
    pub fn from(self, row: usize, lane: usize) -> Self {
        Self { start: self.at(row, lane), ..self }
    }
}

/// The arguments of a step.
///
/// Over `rows` by `width` points, `out` can be written and the inputs that the step uses can be
/// read, as elements of the types that it was chosen for.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub out: View,
    pub inputs: [View; 3],
    pub rows: usize,
    pub width: usize,
}

impl Operands {
    pub fn unary(out: View, input: View, rows: usize, width: usize) -> Self {
        Self { out, inputs: [input, View::NONE, View::NONE], rows, width }
    }
}

/// A precompiled loop over a tile.
pub(super) type Loop = Compiled<Operands>;

/// How a value is held in a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    /// 32 bits, all set or all clear.
    Mask,
    Single,
    Double,
    /// An `i32`, which also holds the narrower integers.
    Word,
    /// 64 bits, which also hold a `u32`.
    Integer,
}

impl Class {
    fn of(dtype: DType) -> Self {
        match dtype.widened() {
            DType::Bool => Self::Mask,
            DType::F32 => Self::Single,
            DType::F64 => Self::Double,
            DType::U32 | DType::I64 | DType::U64 => Self::Integer,
            _ => Self::Word,
        }
    }

    fn size(self) -> usize {
        match self {
            Self::Mask | Self::Single | Self::Word => 4,
            Self::Double | Self::Integer => 8,
        }
    }
}
