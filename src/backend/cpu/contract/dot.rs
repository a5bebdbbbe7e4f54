//! The arithmetic of a GEMM: the types that its micro-kernel reads, and how it multiplies them.
//!
//! A lane of a packed operand is a 32-bit word. It holds one `f32` or `i32`, half of an `f64`, or neighbours along K
//! of a narrower type, as the dot-product instructions want them. So one micro-kernel serves them all.

use fusegraph_codegen::ir::{Contract, Kernel, Role};

use super::micro::{MicroArgs, MicroKernel};
use super::{Axes, extent, grouped};
use crate::backend::cpu::simd::{Compiled, Routine, Simd, Vector, prefetch};
use crate::{DType, Precision};

/// How far ahead widening prefetches.
const PREFETCH_WORDS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    F32,
    F64,
    I32,
    /// `u8` times `i8`, summed in `i32`.
    Bytes,
    /// `f32` times weights of this 16-bit type, which are widened in registers.
    Widened(DType),
    /// Both operands are `bf16`.
    BF16,
    /// `f32` with few columns. A column takes a whole vector, of neighbours along K, whose lanes are summed at the end.
    AlongDepth,
    /// `f32` in [narrow groups](grouped) along this axis.
    Grouped(usize),
}

impl Format {
    /// For a packable operand, it depends on no extent that a run gives.
    pub fn of(kernel: &Kernel<i64>, contract: &Contract<i64>, simd: Simd) -> Self {
        let (axes, rhs) = (Axes::new(kernel, contract), kernel.buffers[contract.rhs.buffer]);
        let (depth, rounding) = (extent(kernel, axes.depth), contract.precision.storage());
        let (columns, groups) = (extent(kernel, axes.column), grouped::axis(kernel, contract, &axes, simd));
        let terms =
            kernel.axes_with(Role::Tap).fold(depth, |terms, tap| terms.saturating_mul(extent(kernel, tap)));
        let is_narrow =
            2 * columns <= simd.lanes() && depth.is_multiple_of(simd.lanes()) && terms >= 16 * columns;
        match if rounding == DType::F32 { rhs.dtype } else { rounding } {
            _ if contract.encoding.is_some() => Self::F32,
            DType::F64 => Self::F64,
            _ if contract.precision == Precision::INT8 && depth.is_multiple_of(4) => Self::Bytes,
            dtype if dtype.is_integer() => Self::I32,
            _ if axes.depthwise => Self::F32,
            _ if groups.is_some() => groups.map_or(Self::F32, Self::Grouped),
            _ if is_narrow => Self::AlongDepth,
            dtype if dtype == DType::F32 || !rhs.packable || depth % 2 == 1 => Self::F32,
            _ if rounding == DType::BF16 && simd.has_bf16_dot => Self::BF16,
            dtype => Self::Widened(dtype),
        }
    }

    /// The types of the left and of the packed right operand.
    pub fn operands(self) -> [DType; 2] {
        match self {
            Self::F32 | Self::AlongDepth | Self::Grouped(_) => [DType::F32; 2],
            Self::F64 => [DType::F64; 2],
            Self::I32 => [DType::I32; 2],
            Self::Bytes => [DType::U8, DType::I8],
            Self::Widened(dtype) => [DType::F32, dtype],
            Self::BF16 => [DType::BF16; 2],
        }
    }

    /// The routine that turns its packed weights into `f32`, if they are widened.
    pub fn widen(self, simd: Simd) -> Option<Compiled<Widen>> {
        match self {
            Self::Widened(DType::F16) => Some(simd.compiled::<Widened<true>>()),
            Self::Widened(_) => Some(simd.compiled::<Widened<false>>()),
            _ => None,
        }
    }

    /// The neighbours along K that a packed row holds.
    pub fn group(self, simd: Simd) -> usize {
        if self == Self::AlongDepth { simd.lanes() } else { 4_usize.div_ceil(self.operands()[1].size()) }
    }

    /// Whether the sums are `f32`, which the register epilogue can add to.
    pub fn sums_floats(self) -> bool {
        self.operands()[0].widened() == DType::F32
    }

    pub fn kernel(self, simd: Simd) -> Compiled<MicroArgs> {
        match self {
            Self::F32 => simd.compiled::<MicroKernel>(),
            Self::F64 => simd.compiled::<MicroKernel<Doubles>>(),
            Self::I32 => simd.compiled::<MicroKernel<Integers>>(),
            Self::Bytes if simd.has_byte_dot => simd.compiled::<MicroKernel<Bytes<true>>>(),
            Self::Bytes => simd.compiled::<MicroKernel<Bytes<false>>>(),
            Self::Widened(DType::F16) => simd.compiled::<MicroKernel<Widened<true>>>(),
            Self::Widened(_) => simd.compiled::<MicroKernel<Widened<false>>>(),
            Self::BF16 => simd.compiled::<MicroKernel<BrainPairs>>(),
            Self::AlongDepth => simd.compiled::<MicroKernel<AlongDepth>>(),
            Self::Grouped(_) => simd.compiled::<grouped::Permuting>(),
        }
    }
}

/// A micro-kernel's multiplication. The defaults are those of `f32`.
pub(in crate::backend::cpu) trait Dot {
    /// The multiplications that one packed word takes, and the bytes of the left operand in each.
    const PARTS: usize = 1;
    const LHS_BYTES: usize = 4;
    /// The heights of its register tiles, as bits. Each is compiled for every width.
    const HEIGHTS: u32 = 1 << 6 | 1 << 4 | 1 << 2 | 1 << 1;
    const SUMS_FLOATS: bool = true;
    /// Whether the lanes run along K, and so take a whole vector of the left operand.
    const IS_ALONG_DEPTH: bool = false;

    #[inline(always)]
    fn weights<V: Vector>(words: V, _part: usize) -> V {
        words
    }

    /// # Safety
    /// As [`Vector::splat`], and `LHS_BYTES` can be read, at any alignment.
    #[inline(always)]
    unsafe fn broadcast<V: Vector>(source: *const f32) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::splat(source.read_unaligned()) }
    }

    /// # Safety
    /// The processor has any extension that the format was chosen for.
    #[inline(always)]
    unsafe fn add<V: Vector>(sums: V, x: V, weights: V) -> V {
        x.mul_add(weights, sums)
    }
}

pub(in crate::backend::cpu) struct Floats;

impl Dot for Floats {
    const HEIGHTS: u32 = 0b111_1110;
}

/// The weights are `f16` if it `IS_HALF`, and else `bf16`.
struct Widened<const IS_HALF: bool>;

impl<const IS_HALF: bool> Dot for Widened<IS_HALF> {
    const PARTS: usize = 2;

    #[inline(always)]
    fn weights<V: Vector>(words: V, part: usize) -> V {
        match (IS_HALF, part) {
            (true, 0) => words.widen_half(),
            (true, _) => words.shift_right(16).widen_half(),
            (false, 0) => words.shift_left(16),
            (false, _) => words & words.constant(f32::from_bits(!0 << 16)),
        }
    }
}

/// The routine that widens some packed rows of one panel into twice as many of `f32`.
pub(super) struct Widen {
    pub source: *const f32,
    pub target: *mut f32,
    pub rows: usize,
    /// In whole vectors.
    pub width: usize,
}

impl<const IS_HALF: bool> Routine for Widened<IS_HALF> {
    type Arguments = Widen;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Widen { source, target, rows, width }: &Widen) {
        for row in 0..rows {
            for lane in (0..width).step_by(V::LANES) {
                // SAFETY: the caller's promise.
                unsafe {
                    let source = source.add(row * width + lane);
                    prefetch(source.wrapping_add(PREFETCH_WORDS).cast());
                    for part in 0..2 {
                        Self::weights(V::load(source), part)
                            .store(target.add((2 * row + part) * width + lane));
                    }
                }
            }
        }
    }
}

struct AlongDepth;

impl Dot for AlongDepth {
    const IS_ALONG_DEPTH: bool = true;

    #[inline(always)]
    unsafe fn broadcast<V: Vector>(source: *const f32) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load(source) }
    }
}

struct BrainPairs;

impl Dot for BrainPairs {
    #[inline(always)]
    unsafe fn add<V: Vector>(sums: V, x: V, weights: V) -> V {
        // SAFETY: the caller's promise.
        unsafe { sums.dot_bf16(x, weights) }
    }
}

struct Bytes<const NATIVE: bool>;

impl<const NATIVE: bool> Dot for Bytes<NATIVE> {
    // Without the instruction, the widened operands take the registers of two rows.
    const HEIGHTS: u32 = (NATIVE as u32) << 6 | 1 << 4 | 1 << 2 | 1 << 1;
    const SUMS_FLOATS: bool = false;

    #[inline(always)]
    unsafe fn add<V: Vector>(sums: V, x: V, weights: V) -> V {
        // SAFETY: the caller's promise.
        unsafe { sums.dot_bytes::<NATIVE>(x, weights) }
    }
}

struct Integers;

impl Dot for Integers {
    const HEIGHTS: u32 = 1 << 4 | 1 << 1;
    const SUMS_FLOATS: bool = false;

    #[inline(always)]
    unsafe fn add<V: Vector>(sums: V, x: V, weights: V) -> V {
        sums.add_integer(x.mul_integer(weights))
    }
}

struct Doubles;

impl Dot for Doubles {
    const LHS_BYTES: usize = 8;
    const SUMS_FLOATS: bool = false;

    #[inline(always)]
    unsafe fn broadcast<V: Vector>(source: *const f32) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::splat(0.0).load_double(source.cast()) }
    }

    #[inline(always)]
    unsafe fn add<V: Vector>(sums: V, x: V, weights: V) -> V {
        x.mul_add_double(weights, sums)
    }
}
