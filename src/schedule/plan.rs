//! The plan: what the scheduler hands to a back end.

use smallvec::{SmallVec, smallvec};

use crate::fuse::Work;
use crate::tensor::Dim;

/// Workspace slots start on multiples of this many bytes.
pub(crate) const SLOT_ALIGNMENT: usize = 256;

/// Everything that a back end needs in order to run a graph, for all values of the named sizes.
#[derive(Clone, Default)]
pub(crate) struct Plan {
    pub work: Work,
    /// In the order of submission. Running them one after another is always right.
    pub tasks: Vec<Task>,
    pub streams: usize,
    pub slots: Vec<Slot>,
}

/// A step on a stream. It may start once the stream's earlier tasks and its `waits` have ended.
#[derive(Clone)]
pub(crate) struct Task {
    pub step: Step,
    pub stream: usize,
    /// Earlier tasks on other streams.
    pub waits: Vec<usize>,
}

/// A launch, or a loop over steps that run in order.
#[derive(Clone)]
pub(crate) enum Step {
    Launch(usize),
    Loop(usize, Vec<Step>),
}

/// A part of the workspace, which its buffers use one after another.
#[derive(Clone)]
pub(crate) struct Slot {
    pub buffers: Vec<usize>,
    /// The bytes of each of those buffers that may be the largest. The slot is as large as that.
    pub bytes: Vec<Dim>,
}

/// What may run side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Concurrency {
    /// Any independent tasks, on up to this many streams.
    Streams(usize),
    /// Only independent loops. They are neighbours in the plan, on different streams.
    Loops,
}

/// A launch, and the loops around it from the outermost.
type Nested = (usize, SmallVec<[usize; 2]>);

impl Step {
    /// Its launches in order, each once.
    pub fn launches(&self) -> SmallVec<[Nested; 1]> {
        match self {
            Self::Launch(launch) => smallvec![(*launch, SmallVec::new())],
            Self::Loop(scope, body) => {
                let mut launches: SmallVec<[Nested; 1]> = body.iter().flat_map(Self::launches).collect();
                launches.iter_mut().for_each(|(_, scopes)| scopes.insert(0, *scope));
                launches
            }
        }
    }
}
