//! The launch plan: a run plan, and all that the driver must be told in order to launch its kernels, as plain data.
//!
//! It is made with no GPU, for one target and for bounds on the named sizes, and it refers to no graph
//! and no kernel IR. A live run, a saved program and an export all work from it.

pub(crate) use fusegraph_codegen::cuda::{PackedAxis, Packing};

use crate::backend::formula::{Expr, Limit, Values};
use crate::backend::plan::RunPlan;
use crate::error::{Result, error};

/// Weights and parts of the workspace start on multiples of this many bytes.
pub(crate) const ALIGNMENT: usize = 256;
/// Kernels assume that the addresses of a program's ports, its inputs and outputs, are multiples of this.
pub(crate) const PORT_ALIGNMENT: usize = 16;

#[derive(Clone)]
pub(crate) struct LaunchPlan {
    /// A run needs more than its workspace: each stream's [failure flag](Argument::FailureFlag) and
    /// [scratch memory](Argument::Scratch).
    pub run: RunPlan,
    pub weights: Vec<Weight>,
    pub functions: Vec<Function>,
    /// For each launch. The first whose limits hold is run, and the last has none.
    pub variants: Vec<Vec<Variant>>,
    /// A [failure flag](Argument::FailureFlag) that is set holds the complement of one's number.
    pub lookups: Vec<Lookup>,
}

/// A place where a kernel checks an index from the user's data.
#[derive(Clone)]
pub(crate) struct Lookup {
    /// The user's op and where they wrote it, for people.
    pub origin: Option<String>,
    /// Of the axis that is indexed.
    pub size: Expr,
    /// The offset in the workspace at which a failure leaves the index, as an `i64`.
    pub offset: Expr,
}

/// A constant as it is laid out on the device.
#[derive(Clone)]
pub(crate) struct Weight {
    /// Which of the tensors that come with the plan it is made from.
    pub tensor: usize,
    /// If `None`, the tensor's bytes are uploaded unchanged.
    pub packing: Option<Packing>,
}

/// A `__global__` function. Its grid and its blocks have one dimension.
#[derive(Clone)]
pub(crate) struct Function {
    /// A C identifier that holds nothing of the user's.
    pub name: String,
    pub threads: u32,
    /// The dynamic shared memory of each block. More than 48 KiB needs the function's opt-in.
    pub shared_bytes: u32,
    /// For a persistent kernel: launch at most this many blocks per SM.
    pub blocks_per_sm: Option<u32>,
    /// It supports programmatic dependent launch: it waits for earlier kernels itself, so it may start early.
    pub pdl: bool,
}

/// One way to carry out a launch.
#[derive(Clone)]
pub(crate) struct Variant {
    pub limits: Vec<Limit>,
    /// The scratch memory that the calls share.
    pub scratch_bytes: Expr,
    /// In order.
    pub calls: Vec<Call>,
}

#[derive(Clone)]
pub(crate) struct Call {
    pub function: usize,
    /// If this is 0, the call is skipped.
    pub blocks: Expr,
    pub arguments: Vec<Argument>,
    /// Passed after the arguments.
    pub maps: Vec<TensorMap>,
}

/// A TMA descriptor over one of the launch's pointers.
pub(crate) type TensorMap = fusegraph_codegen::cuda::TensorMap<Expr>;

#[derive(Clone, Copy)]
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

impl LaunchPlan {
    /// The variant of a launch that some sizes call for.
    pub fn variant(&self, launch: usize, values: &Values<'_>) -> Result<&Variant> {
        let suits = |variant: &&Variant| variant.limits.iter().all(|limit| values.holds(limit));
        self.variants[launch]
            .iter()
            .find(suits)
            .ok_or_else(|| error!(Internal, "a launch has no variant for these sizes"))
    }
}

impl Variant {
    /// Every number that it has which depends on the named sizes, but for its scratch memory.
    pub fn sizes(&self) -> impl Iterator<Item = Expr> {
        let of_calls = self.calls.iter().flat_map(|call| {
            let integers = call.arguments.iter().filter_map(|argument| match *argument {
                Argument::Int32(value) | Argument::Int64(value) => Some(value),
                _ => None,
            });
            let maps =
                call.maps.iter().flat_map(|map| map.axes.as_flattened().iter().copied().chain([map.offset]));
            integers.chain(maps).chain([call.blocks])
        });
        self.limits.iter().map(|limit| limit.value).chain(of_calls).filter(|it| !matches!(it, Expr::Known(_)))
    }
}

impl Call {
    pub fn can_fail(&self) -> bool {
        self.arguments.iter().any(|argument| matches!(argument, Argument::FailureFlag))
    }

    /// The size of the grid at some sizes.
    pub fn blocks(&self, values: &Values<'_>) -> Result<u32> {
        let blocks = values.count(self.blocks)?;
        let too_many = |_| error!(Unsupported, "a kernel needs {blocks} blocks, more than a GPU runs");
        i32::try_from(blocks).map(i32::unsigned_abs).map_err(too_many)
    }
}
