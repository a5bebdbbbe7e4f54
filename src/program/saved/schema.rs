//! The index of a saved program, which is JSON. `docs/format.md` gives each field's meaning.
//!
//! Users keep these files, so no name or meaning here or in the [launch plan](super::plan) ever changes.
//! Nothing here is a type of the compiler's: where one is mirrored, a change to it stops the build,
//! and is answered in the conversions. Things refer to each other by their places in lists.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, UnaryOp};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::plan::Plan;
pub(super) use crate::backend::formula::{Expr, Formula};
use crate::tensor::{DType, dtype_name};

/// A state with no `initial` tensor starts as zeros.
const ZERO_STATES: &str = "zero-states";
const ARG_REDUCE: &str = "arg-reduce";
const STRETCH: &str = "stretch";
const HOST_OPS: &str = "host-ops";
const WIDE_GEMMS: &str = "f64-and-i32-gemms";
const INT8: &str = "int8-precision";
/// The features that this release reads.
pub(super) const FEATURES: &[&str] = &[ZERO_STATES, ARG_REDUCE, STRETCH, HOST_OPS, WIDE_GEMMS, INT8];

/// What a reader looks at first, as it may make no sense of the rest.
#[derive(Deserialize)]
pub(super) struct Needs {
    #[serde(default)]
    pub features: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    /// For people.
    pub writer: String,
    /// What the file uses that version 1 does not have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
    pub options: Options,
    pub graph: Graph,
    pub cuda: Vec<Cuda>,
    /// For each of the graph's segments in order, its plans.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub segments: Vec<Vec<Cuda>>,
    /// Each is a [`Graph`], which is read only if a run needs it. So it may use features that the file does not list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<Box<RawValue>>,
    pub tensors: Vec<Tensor>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Options {
    pub precision: Precision,
    pub fuse: bool,
    pub winograd: bool,
    pub ranges: Vec<Range>,
    /// The CUDA architectures that were asked for: 90 for `sm_90`.
    pub targets: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_loop_steps: Option<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Precision {
    F32,
    Tf32,
    F16,
    Bf16,
    Int8,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Range {
    pub name: String,
    pub least: i64,
    pub most: i64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Tensor {
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub offset: usize,
}

/// A launch plan, and its functions as compiled for some architectures.
#[derive(Serialize, Deserialize)]
pub(super) struct Cuda {
    pub plan: Plan,
    /// The plan's tensors, by their places in the file's list.
    pub tensors: Vec<usize>,
    /// One for each launch, in the order of submission.
    pub notes: Vec<Notes>,
    pub code: Vec<Code>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Check>,
}

/// A small problem that a GPU must get right before it runs the plan's tensor-core kernels.
#[derive(Serialize, Deserialize)]
pub(super) struct Check {
    pub name: String,
    pub plan: Plan,
    pub tensors: Vec<usize>,
    /// A tensor of `f32`.
    pub expected: usize,
    pub tolerance: f32,
}

/// What a launch is to the user.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Notes {
    pub launch: usize,
    pub kind: String,
    pub ops: Vec<String>,
    pub results: Vec<String>,
    pub stream: usize,
    pub loop_depth: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Code {
    pub architecture: u32,
    /// It runs on that architecture and no later one.
    pub exclusive: bool,
    /// The major version of CUDA that a driver must be for.
    pub driver: i32,
    pub units: Vec<Unit>,
    /// One for each of the plan's checks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Unit>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Unit {
    pub functions: Vec<usize>,
    /// Tensors of bytes.
    pub cubin: usize,
    pub ptx: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Graph {
    pub formulas: Vec<Formula>,
    /// In the order that the user wrote them.
    pub origins: Vec<Origin>,
    pub inputs: Vec<Input>,
    pub constraints: Vec<Constraint>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Output>,
    /// In the outermost graph: the bodies of all host ops, each after those within it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bodies: Vec<Graph>,
}

impl Graph {
    pub fn features(&self, precision: Precision) -> Vec<String> {
        let has_zeros =
            self.inputs.iter().flat_map(|input| &input.state).any(|state| state.initial.is_none());
        let graphs = || std::iter::once(self).chain(&self.bodies);
        let (nodes, held) =
            (|| graphs().flat_map(|graph| &graph.nodes), graphs().flat_map(|graph| &graph.origins));
        let ops = || nodes().map(|node| &node.op);
        let is_wide_gemm = |node: &Node| {
            matches!(node.op, Op::Matmul | Op::Conv { .. }) && node.dtype.widened() != DType::F32
        };
        let features = [
            (ZERO_STATES, has_zeros),
            (ARG_REDUCE, ops().any(|op| matches!(op, Op::ArgReduce { .. }))),
            (STRETCH, ops().any(|op| matches!(op, Op::Stretch { .. }))),
            (HOST_OPS, ops().any(|op| matches!(op, Op::Host { .. }))),
            (WIDE_GEMMS, nodes().any(is_wide_gemm)),
            (
                INT8,
                held.filter_map(|it| it.precision).chain([precision]).any(|it| matches!(it, Precision::Int8)),
            ),
        ];
        features.into_iter().filter(|&(_, is_used)| is_used).map(|(name, _)| name.into()).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Origin {
    pub op: String,
    pub place: Place,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Place {
    Code(String),
    Model(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Input {
    pub name: String,
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub shape: Vec<Expr>,
    /// The tensor that runs must give.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pinned: Option<usize>,
    /// The tensor that it has in a run that leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// A tensor, or `None` for zeros.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial: Option<usize>,
    /// The node that it is assigned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Constraint {
    pub smaller: Expr,
    pub larger: Expr,
    pub complaint: String,
    pub origin: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Output {
    pub name: String,
    pub node: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Node {
    pub op: Op,
    pub operands: Vec<usize>,
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub shape: Vec<Expr>,
    pub origins: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Op {
    Input(usize),
    Constant(usize),
    Literal(u64),
    Size(Expr),
    Iota,
    Unary(#[serde(with = "Unary")] UnaryOp),
    Binary(Binary),
    Select,
    Cast,
    Reshape,
    Permute(Vec<usize>),
    Expand,
    Stretch {
        axis: usize,
    },
    Slice {
        axis: usize,
        start: Expr,
        step: i64,
    },
    Pad {
        axis: usize,
        before: Expr,
        value: u64,
    },
    Window {
        axis: usize,
        stride: i64,
        dilation: i64,
    },
    Unwindow {
        axis: usize,
        stride: i64,
        dilation: i64,
    },
    Concat {
        axis: usize,
    },
    Reduce {
        #[serde(with = "Reduction")]
        by: ReduceOp,
        axes: Vec<usize>,
    },
    ArgReduce {
        axis: usize,
        largest: bool,
        last: bool,
    },
    Gather {
        axis: usize,
    },
    Scatter {
        axis: usize,
        by: Option<Binary>,
    },
    Cumsum {
        axis: usize,
    },
    TopK {
        axis: usize,
        largest: bool,
    },
    Matmul,
    Conv {
        axes: Vec<Sliding>,
        groups: i64,
    },
    Carry {
        scan: usize,
        slot: usize,
    },
    Element {
        scan: usize,
    },
    Scan {
        scan: usize,
        steps: Expr,
        carries: usize,
    },
    Result(usize),
    Host {
        kind: HostKind,
        results: Vec<Layout>,
        binds: Vec<String>,
    },
}

/// Bodies are places in the outermost graph's list.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum HostKind {
    Size,
    Nonzero,
    Unique { sorted: bool },
    NonMaxSuppression,
    If([usize; 2]),
    While { body: usize, carries: usize },
    Call(usize),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Layout {
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub shape: Vec<Expr>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Sliding {
    pub stride: i64,
    pub dilation: i64,
    pub padding: Expr,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Binary(#[serde(with = "BinaryName")] pub BinaryOp);

#[derive(Serialize, Deserialize)]
#[serde(remote = "UnaryOp", rename_all = "snake_case")]
#[rustfmt::skip]
enum Unary {
    Not, Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Sigmoid, Erf,
    Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "BinaryOp", rename_all = "snake_case")]
#[rustfmt::skip]
enum BinaryName {
    Add, Sub, Mul, Div, Rem, Pow, Max, Min, And, Or, Xor, ShiftLeft, ShiftRight,
    Equal, NotEqual, Less, LessEqual,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ReduceOp", rename_all = "snake_case")]
enum Reduction {
    Sum,
    Product,
    Max,
    Min,
}

impl From<crate::Precision> for Precision {
    fn from(precision: crate::Precision) -> Self {
        match precision {
            crate::Precision::TF32 => Self::Tf32,
            crate::Precision::F16 => Self::F16,
            crate::Precision::BF16 => Self::Bf16,
            crate::Precision::F32 => Self::F32,
            crate::Precision::INT8 => Self::Int8,
            other => unreachable!("the format has no {other}"),
        }
    }
}

impl From<Precision> for crate::Precision {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Tf32 => Self::TF32,
            Precision::F16 => Self::F16,
            Precision::Bf16 => Self::BF16,
            Precision::Int8 => Self::INT8,
        }
    }
}
