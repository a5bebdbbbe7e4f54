//! The primitive ops. Everything else is built from these.

use fusegraph_codegen::ir::{BinaryOp, Blocks, ReduceOp, Scalar, UnaryOp, ZeroedRows};
use smallvec::SmallVec;

use super::host::Host;
use crate::tensor::{Dim, Tensor};

/// A list of axes.
pub(crate) type AxisList = SmallVec<[usize; 4]>;

/// Names one scan. A scan that is nested in another has a larger number.
pub(crate) type ScanId = usize;

/// What a node computes. Its type and shape are on the node, and complete the op's meaning.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// The run's input with this number.
    Input(usize),
    Constant(Constant),
    /// A scalar.
    Literal(Scalar),
    /// A size as an `I64` scalar.
    Size(Dim),
    /// The `I64` vector 0, 1, 2 and so on.
    Iota,
    /// Elementwise. All operands have the node's shape: broadcasts are explicit views.
    Map(Map),
    View(View),
    /// The operands one after another along an axis.
    Concat(usize),
    /// Combines along sorted axes, which stay with size 1.
    Reduce(ReduceOp, AxisList),
    /// The `I64` position of the first or `last` maximum or minimum along an axis, which stays with size 1.
    /// NaN is the extreme either way.
    ArgReduce {
        axis: usize,
        largest: bool,
        last: bool,
    },
    /// `[data, positions]`: `data` with its index along the axis taken from `positions`, which is
    /// `I64` and has the node's shape, as `data` does on the other axes. A negative position counts
    /// from the end, and one out of range fails the run.
    Gather(usize),
    /// `[data, positions, updates]`: the reverse of `Gather`. Updates replace the element that they
    /// reach or are combined with it, in order along the axis.
    Scatter(usize, Option<BinaryOp>),
    /// The inclusive running sum along an axis.
    CumSum(usize),
    /// The positions of the best values along an axis, as many as the node's shape says: best
    /// first, the earlier of equal values first, and NaN larger than any number.
    TopK {
        axis: usize,
        largest: bool,
    },
    /// `[.., m, k]` times `[.., k, n]`, with equal leading axes, on floats or `I32`.
    MatMul,
    /// `[batch, channels, ..]` with `[filters, channels / groups, ..]`, on the same types.
    Conv(Convolution),
    /// `[initial]`: in a scan's body, the value that its carry number `slot` has at this step.
    Carry {
        scan: ScanId,
        slot: usize,
    },
    /// `[sequence]`: in a scan's body, the sequence's element at this step along axis 0.
    Element(ScanId),
    /// `[carry; carries] ++ [next; carries] ++ [emitted; ..]`: runs, `steps` times, the nodes
    /// whose innermost scope is `scan`. It is no value itself: only `Result` nodes read it.
    Scan {
        scan: ScanId,
        steps: Dim,
        carries: usize,
    },
    /// `[scan]`: the final carries, and then each emitted value's steps stacked along a new axis 0.
    /// Or `[host op]`: its result with this number.
    Result(usize),
    Host(Host),
    /// A carry of a `while` loop while its body is being built. In the body it is an input.
    Parameter,
    /// Made by the optimiser only. `[query, transposed key, value, score]`, where `score` is an
    /// elementwise function of this node's own `RawScores`: `softmax(score) · value`. Two more operands may give each
    /// query's first key and the one after its last, as `I64` with the scores' shape but one key. The others are hidden.
    Attention(ZeroedRows),
    /// Made by the optimiser only. The raw scores of one `Attention`, told apart by the number.
    RawScores(usize),
    /// Made by the optimiser only, as the right operand of GEMMs. `[codes, scales]`, and any shifts: constant matrices
    /// with a row for each row of the result.
    Decode(Blocks),
}

impl Op {
    /// Whether it is no value itself, and only `Result` nodes read it.
    pub fn has_results(&self) -> bool {
        matches!(self, Self::Scan { .. } | Self::Host(_))
    }

    pub fn sizes_mut(&mut self) -> Vec<&mut Dim> {
        match self {
            Self::Size(size)
            | Self::View(View::Slice { start: size, .. } | View::Pad { before: size, .. })
            | Self::Scan { steps: size, .. } => vec![size],
            Self::Conv(conv) => conv.axes.iter_mut().map(|axis| &mut axis.padding).collect(),
            _ => Vec::new(),
        }
    }
}

/// The elementwise ops, with the meanings that the kernel IR gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Map {
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// `[condition, if true, if false]`.
    Select,
    /// To the node's type.
    Cast,
}

/// Ops that only say where an element of the result is in their operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum View {
    /// The same elements in row-major order.
    Reshape,
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(AxisList),
    /// Repeats along the axes where the operand's size is the constant 1. The rank stays.
    Expand,
    /// Repeats along this axis if the operand's size, which is named, turns out to be 1. Otherwise it is the same.
    Stretch(usize),
    /// Element `i` along the axis is the operand's `start + i * step`.
    Slice { axis: usize, start: Dim, step: i64 },
    /// Element `i` along the axis is the operand's `i - before`, or `value` where there is none.
    Pad { axis: usize, before: Dim, value: Scalar },
    /// Adds a last axis of taps: element `(i, tap)` is the operand's `i * stride + tap * dilation`.
    Window { axis: usize, stride: i64, dilation: i64 },
    /// Element `(i, tap)` is the operand's `((i - tap * dilation) / stride, tap)`, or 0 where that
    /// is not whole or not in range. Summed over its last axis, this is the adjoint of `Window`: fold, or col2im.
    Col2Im { axis: usize, stride: i64, dilation: i64 },
}

/// A conv's geometry. The input is 0 outside its bounds, as far as the node's shape reaches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub axes: Vec<Sliding>,
    pub groups: i64,
}

/// Along one spatial axis, output `i` and tap `t` read the input at `i * stride + t * dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sliding {
    pub stride: i64,
    pub dilation: i64,
    pub padding: Dim,
}

/// A host tensor in a graph. Small ones are equal by their contents, large ones by identity.
#[derive(Clone, Debug)]
pub(crate) struct Constant(pub Tensor);

impl Constant {
    fn key(&self) -> impl std::hash::Hash + Eq + '_ {
        match self.0.bytes() {
            Ok(bytes) if bytes.len() <= 256 => Ok((self.0.dtype(), self.0.shape(), bytes)),
            _ => Err(self.0.identity()),
        }
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Constant {}

impl std::hash::Hash for Constant {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
