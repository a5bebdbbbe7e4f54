//! What fusion produces: kernels, the buffers between them, and the loops around them.

use std::sync::Arc;

use fusegraph_codegen::ir::Kernel;
use smallvec::SmallVec;

use crate::graph::{NodeId, Origin};
use crate::tensor::{DType, Dim, ShapeEnv, Tensor};

/// A graph as kernels. A launch comes after those that it needs, but for the step before in a loop.
#[derive(Clone, Default)]
pub(crate) struct Work {
    /// Each distinct kernel once.
    pub kernels: Vec<Kernel>,
    pub buffers: Vec<Buffer>,
    pub launches: Vec<Launch>,
    pub loops: Vec<Loop>,
    /// The kernels are right only at sizes within this.
    pub env: ShapeEnv,
    /// The outputs that must start a run holding their state, which is then not read as an input.
    pub in_place: Vec<usize>,
    /// Those of them that a pointwise kernel updates. The scheduler adds these.
    pub donations: Vec<Donation>,
}

/// A launch that writes a state's new value over the old one.
#[derive(Clone)]
pub(crate) struct Donation {
    pub launch: usize,
    /// The buffers of the two values, which are the same memory.
    pub old: usize,
    pub new: usize,
    /// The new value's number as an output.
    pub output: usize,
}

/// A tensor in memory.
#[derive(Clone)]
pub(crate) struct Buffer {
    pub dtype: DType,
    pub elements: Dim,
    pub class: StorageClass,
}

impl Buffer {
    pub fn bytes(&self) -> Dim {
        self.elements * self.dtype.size()
    }
}

/// Who provides a buffer's memory.
#[derive(Clone)]
pub(crate) enum StorageClass {
    /// The run's input with this number. Never written.
    Input(usize),
    /// The run's output with this number. Later kernels may read it.
    Output(usize),
    /// A weight, on the host.
    Constant(Tensor),
    /// A part of the run's workspace.
    Workspace,
}

/// One use of a kernel.
#[derive(Clone)]
pub(crate) struct Launch {
    pub kernel: usize,
    /// One for each of the kernel's buffers.
    pub arguments: Vec<Argument>,
    /// The value of each of the kernel's parameters.
    pub params: Vec<Dim>,
    /// The innermost loop that it runs in.
    pub scope: Option<usize>,
    /// Where its work stands in the user's program.
    pub rank: usize,
    pub notes: Notes,
}

/// What a launch is to the user. The text comes from their model and may hold any character.
#[derive(Clone, Default)]
pub(crate) struct Notes {
    /// The user's ops that it computes, in order.
    pub ops: Vec<Arc<str>>,
    /// Where the user wrote each of them.
    pub origins: Vec<Arc<Origin>>,
    /// The type and shape of each value that it stores.
    pub results: Vec<String>,
    /// Those of the values that are nodes of the user's graph, by their number there.
    pub originals: Vec<NodeId>,
    /// Why fusion went no further.
    pub cut: &'static str,
    /// By their sites in the kernel.
    pub lookups: Vec<Lookup>,
}

/// A place where an index from the user's data is checked.
#[derive(Clone)]
pub(crate) struct Lookup {
    pub origin: Option<Arc<Origin>>,
    /// Of the axis that is indexed.
    pub size: Dim,
}

/// A pointer into a buffer, which the loops around the launch may move.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Argument {
    pub buffer: usize,
    pub cursors: SmallVec<[Cursor; 1]>,
}

impl Argument {
    pub fn moves(&self, motion: Motion) -> bool {
        self.cursors.iter().any(|cursor| cursor.motion == motion)
    }
}

/// Moves a pointer by a multiple of `stride` elements at each step of a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cursor {
    pub scope: usize,
    pub stride: Dim,
    pub motion: Motion,
}

/// How a [`Cursor`] moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Motion {
    /// Along a sequence.
    Advance,
    /// To the half of a carry's buffer that this step reads.
    Current,
    /// To the half that this step writes, and the next one reads.
    Next,
}

impl Motion {
    /// How many strides in the pointer is at `step`.
    pub fn position(self, step: usize) -> usize {
        match self {
            Self::Advance => step,
            Self::Current => step % 2,
            Self::Next => (step + 1) % 2,
        }
    }
}

/// A scan: the launches in its scope run `steps` times.
#[derive(Clone)]
pub(crate) struct Loop {
    pub steps: Dim,
    /// The loop that this one is nested in.
    pub scope: Option<usize>,
}
