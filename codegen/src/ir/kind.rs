//! The kinds of kernel: the few ways in which the points of a kernel combine.

use super::{Access, BinaryOp, Buffer, Encoding, Size, Value};
use crate::{DType, Precision};

/// How a kernel's points combine. Stores are affine in the axes, except in `Scatter`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum KernelKind<S = Size> {
    /// Independent points. Any number of `Outer` axes.
    Pointwise,
    /// Reductions, with work before, between and after them. Any number of `Outer` axes, which
    /// pick a row, and at least one `Inner` axis, which may be strided while an `Outer` one is not.
    Reduction,
    /// A contraction: a matmul or conv whose epilogue is the body.
    Contract(Contract<S>),
    /// Softmax attention whose scores the body adjusts. It has no stores.
    Attention(Attention<S>),
    /// One store at a computed index, which replaces the element there or is combined with it
    /// (`old op new`). Points along the one `Inner` axis may collide and take effect in order;
    /// points that differ in an `Outer` axis never collide.
    Scatter(Option<BinaryOp>),
    /// A prefix sum: one store, of its value summed along the row up to and including each point. `Outer` axes and
    /// one `Inner` axis.
    CumSum,
    /// The same axes, and one store: the positions, as `I64`, of the row's `count` largest or smallest values, best
    /// first. The store's `Inner` axis runs to `count`, which is at most the extent. Of equal values the earlier comes
    /// first, and NaN is larger than any number.
    TopK { count: S, largest: bool },
}

/// `Accumulator = Σ lhs * rhs` over the `Tap` and `Depth` axes.
///
/// The axes are any number of `Batch` and `Row`, one `Column`, a `Tap` for each window, and one
/// `Depth`. The body and the stores use only the first three kinds. Both operands are affine, with
/// any strides. The sums are `F32`, `F64` or `I32`, and an operand may be narrower in memory: `F16` or `BF16` for `F32`,
/// and `U8` or `I8` for `I32`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Contract<S = Size> {
    /// Its index leaves out the windows' axes: each window adds `position * step`.
    pub lhs: Access<S>,
    pub rhs: Access<S>,
    /// One for each spatial axis of a conv that has padding or more than one tap.
    pub windows: Vec<Window<S>>,
    /// What float operands are rounded to, if they are not stored so already. An encoded one need not be.
    /// It is `INT8` exactly when the left operand is `U8` and the right `I8`.
    pub precision: Precision,
    pub encoding: Option<Encoding>,
}

impl<S: Copy> Contract<S> {
    /// A matmul of plain operands.
    pub fn matmul(lhs: Access<S>, rhs: Access<S>, precision: Precision) -> Self {
        Self { lhs, rhs, windows: Vec::new(), precision, encoding: None }
    }

    /// The type of the sums.
    pub fn accumulator(&self, buffers: &[Buffer]) -> DType {
        let dtype = buffers[self.lhs.buffer].dtype;
        if dtype.is_float() { dtype.widened() } else { DType::I32 }
    }
}

/// A spatial axis of a conv's input, read at `position = row * stride + tap * dilation - padding`.
/// The operand is 0 where the position is not in `0..size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window<S = Size> {
    /// The `Row` axis that slides the window.
    pub row: usize,
    /// The `Tap` axis that runs through it.
    pub tap: usize,
    pub stride: i64,
    pub dilation: i64,
    pub padding: S,
    pub size: S,
    /// The input's memory stride along this axis, in elements. `stride` is the conv's.
    pub step: S,
}

/// `output = softmax(score) · value` along the `Key` axis, where `Accumulator = Σ query * key` over `Depth`.
///
/// The axes are any number of `Batch`, then one each of `Row`, `Column`, `Key` and `Depth`. The body
/// uses `Batch`, `Row` and `Key`. All four accesses are affine, and `F32`, `F16` or `BF16` in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention<S = Size> {
    /// Over `Batch`, `Row` and `Depth`.
    pub query: Access<S>,
    /// Over `Batch`, `Key` and `Depth`.
    pub key: Access<S>,
    /// Over `Batch`, `Key` and `Column`.
    pub value: Access<S>,
    /// Over `Batch`, `Row` and `Column`.
    pub output: Access<S>,
    pub score: Value,
    /// Two `I64` from 0 to the number of keys, which do not vary along `Key`: the query's first key, and the one after
    /// its last. Any other key's score is -inf, and its value may or may not be read.
    pub range: Option<[Value; 2]>,
    pub zeroed: ZeroedRows,
    /// What the operands of both GEMMs are rounded to.
    pub precision: Precision,
}

/// The rows of attention that get weights of 0, where a plain softmax gives NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ZeroedRows {
    None,
    /// Those whose scores are all -inf: the query sees no key.
    Masked,
    /// Those too that have a score of NaN or +inf, as when a model replaces NaN weights itself.
    Nan,
}

impl<S: Copy> KernelKind<S> {
    /// What `explain` and saved programs call it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Pointwise => "map",
            Self::Reduction => "row",
            Self::Contract(_) => "contract",
            Self::Attention(_) => "attention",
            Self::Scatter(_) => "scatter",
            Self::CumSum | Self::TopK { .. } => "sweep",
        }
    }

    pub(super) fn map_sizes<T>(&self, f: &mut impl FnMut(S) -> T) -> KernelKind<T> {
        match *self {
            Self::Pointwise => KernelKind::Pointwise,
            Self::Reduction => KernelKind::Reduction,
            Self::Contract(ref contract) => KernelKind::Contract(Contract {
                lhs: contract.lhs.map_sizes(f),
                rhs: contract.rhs.map_sizes(f),
                windows: contract.windows.iter().map(|window| window.map_sizes(f)).collect(),
                precision: contract.precision,
                encoding: contract.encoding,
            }),
            Self::Attention(ref attention) => KernelKind::Attention(Attention {
                query: attention.query.map_sizes(f),
                key: attention.key.map_sizes(f),
                value: attention.value.map_sizes(f),
                output: attention.output.map_sizes(f),
                score: attention.score,
                range: attention.range,
                zeroed: attention.zeroed,
                precision: attention.precision,
            }),
            Self::Scatter(combiner) => KernelKind::Scatter(combiner),
            Self::CumSum => KernelKind::CumSum,
            Self::TopK { count, largest } => KernelKind::TopK { count: f(count), largest },
        }
    }
}

impl<S: Copy> Window<S> {
    fn map_sizes<T>(&self, f: &mut impl FnMut(S) -> T) -> Window<T> {
        let Self { row, tap, stride, dilation, padding, size, step } = *self;
        Window { row, tap, stride, dilation, padding: f(padding), size: f(size), step: f(step) }
    }
}
