//! The launch plan: all that the driver must be told in order to run a program, as plain data.
//!
//! It is made with no GPU, for one target and for bounds on the named sizes, and it refers to nothing
//! of the compiler's. A live run, a saved program and an export all work from it.
//!
//! Saved programs hold these types as they serialise here, so the names and meanings are fixed for
//! good. Anything may be added, under a new version of the format: see `docs/format.md`.

use serde::{Deserialize, Serialize};

use super::formula::{Expr, Formula, Limit, Values};
use crate::error::{Result, error};
use crate::tensor::{DType, dtype_name};

/// Parts of the weights and of the workspace start on multiples of this many bytes.
pub(crate) const ALIGNMENT: usize = 256;
/// Kernels take the addresses of inputs and outputs to be multiples of this.
pub(crate) const PORT_ALIGNMENT: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LaunchPlan {
    pub formulas: Vec<Formula>,
    pub buffers: Vec<Buffer>,
    /// They lie one after another in one block, each from a multiple of [`ALIGNMENT`].
    pub weights: Vec<Weight>,
    /// The bytes of the workspace's buffers. A run needs more after those: each stream's
    /// [failure flag](Argument::FailureFlag) and [scratch memory](Argument::Scratch).
    pub workspace_bytes: Expr,
    /// The outputs that must start a run holding their state, which is then not read as an input.
    pub in_place: Vec<usize>,
    pub functions: Vec<Function>,
    pub launches: Vec<Launch>,
    /// The steps of each loop.
    pub loops: Vec<Expr>,
    pub streams: usize,
    /// In the order of submission. Running them one after another is always right.
    pub tasks: Vec<Task>,
    /// A [failure flag](Argument::FailureFlag) that is set holds the complement of one's number.
    #[serde(default)]
    pub lookups: Vec<Lookup>,
}

/// A place where a kernel checks an index from the user's data.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lookup {
    /// The user's op and where they wrote it, for people.
    pub origin: Option<String>,
    /// Of the axis that is indexed.
    pub size: Expr,
    /// The offset in the workspace at which a failure leaves the index, as an `i64`.
    pub offset: Expr,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Buffer {
    pub place: Place,
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub bytes: Expr,
}

/// Where a buffer starts. Inputs and outputs start on multiples of 16 bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Place {
    /// The run's input with this number, states included.
    Input(usize),
    /// The run's output with this number. The new values of states come last.
    Output(usize),
    /// The weight with this number.
    Weight(usize),
    /// This many bytes into the workspace.
    Workspace(Expr),
}

/// A constant as it is laid out on the device.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Weight {
    /// Which of the tensors that come with the plan it is made from.
    pub tensor: usize,
    /// If `None`, the tensor's bytes are uploaded unchanged.
    pub packing: Option<Packing>,
}

/// A strided copy into zeroed memory, with a conversion. All numbers count elements.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Packing {
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub elements: usize,
    /// Where the first element is in the tensor.
    pub offset: i64,
    /// Outermost first.
    pub axes: Vec<PackedAxis>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct PackedAxis {
    pub extent: i64,
    pub source_stride: i64,
    pub target_stride: i64,
}

/// A `__global__` function. Its grid and its blocks have one dimension.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Function {
    /// A C identifier that holds nothing of the user's.
    pub name: String,
    pub threads: u32,
    /// The dynamic shared memory of each block. More than 48 KiB needs the function's opt-in.
    pub shared_bytes: u32,
    /// For a persistent kernel: launch at most this many blocks per SM.
    #[serde(default, rename = "residents")]
    pub blocks_per_sm: Option<u32>,
    /// It supports programmatic dependent launch: it waits for earlier kernels itself, so it may start early.
    #[serde(default, rename = "overlaps")]
    pub pdl: bool,
}

/// A step on a stream. It may start once the stream's earlier tasks and its `waits` have ended.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Task {
    pub step: Step,
    pub stream: usize,
    /// Earlier tasks on other streams.
    pub waits: Vec<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    /// The launch with this number.
    Launch(usize),
    /// The loop with this number, and the steps of its body in order.
    Loop(usize, Vec<Step>),
}

/// One fused group of ops.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub pointers: Vec<Pointer>,
    /// The first whose limits hold is run. The last has none.
    pub variants: Vec<Variant>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pointer {
    pub buffer: usize,
    pub written: bool,
    /// Their moves add up.
    pub cursors: Vec<Cursor>,
}

/// Moves a pointer at each step of a loop around the launch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// The loop's number.
    pub scope: usize,
    pub motion: Motion,
    /// In bytes. It may be negative.
    pub stride: Expr,
}

/// How many strides in a pointer is at a loop's `step`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Motion {
    /// `step`.
    Advance,
    /// `step % 2`.
    Current,
    /// `(step + 1) % 2`.
    Next,
}

/// One way to carry out a launch.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Variant {
    pub limits: Vec<Limit>,
    /// The scratch memory that the calls share.
    pub scratch_bytes: Expr,
    /// In order.
    pub calls: Vec<Call>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Call {
    pub function: usize,
    /// If this is 0, the call is skipped.
    pub blocks: Expr,
    pub arguments: Vec<Argument>,
    /// Passed after the arguments.
    #[serde(default)]
    pub maps: Vec<TensorMap>,
}

impl Call {
    pub fn can_fail(&self) -> bool {
        self.arguments.iter().any(|argument| matches!(argument, Argument::FailureFlag))
    }
}

/// A TMA descriptor: the layout of a tensor of 16-bit elements, and the box that one load copies.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TensorMap {
    /// The launch's pointer with this number, and how many elements after it the first is.
    pub pointer: usize,
    pub offset: Expr,
    /// The extent and the stride of each axis, from the innermost, whose stride is 1.
    pub axes: Vec<[Expr; 2]>,
    /// A box's extent along the first axis, which is the swizzle's width, and its number of rows.
    #[serde(rename = "sides")]
    pub box_dims: [u32; 2],
    /// Empty for a tiled map. For an im2col map, the lower corner, the upper corner and the traversal stride
    /// of each axis but the first and the last.
    pub windows: Vec<[i32; 3]>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Argument {
    /// The launch's pointer with this number.
    Pointer(usize),
    Int32(Expr),
    Int64(Expr),
    /// Points to the stream's own `u32`. It starts the run as 0, and an index out of range sets it.
    FailureFlag,
    /// Points to the stream's own scratch memory, whose contents are unspecified.
    Scratch,
}

impl Motion {
    pub fn position(self, step: usize) -> usize {
        match self {
            Self::Advance => step,
            Self::Current => step % 2,
            Self::Next => (step + 1) % 2,
        }
    }
}

impl Launch {
    /// The variant that some sizes call for.
    pub fn choose(&self, values: &Values<'_>) -> Result<&Variant> {
        let suits = |variant: &&Variant| variant.limits.iter().all(|limit| values.holds(limit));
        self.variants
            .iter()
            .find(suits)
            .ok_or_else(|| error!(Internal, "a launch has no variant for these sizes"))
    }
}

impl Call {
    /// The size of the grid at some sizes.
    pub fn blocks(&self, values: &Values<'_>) -> Result<u32> {
        let blocks = values.count(self.blocks)?;
        let too_many = |_| error!(Unsupported, "a kernel needs {blocks} blocks, more than a GPU runs");
        i32::try_from(blocks).map(i32::unsigned_abs).map_err(too_many)
    }
}
