//! The plan: what the scheduler hands to a back end.

use crate::error::{Result, error};
use crate::fuse::Work;
use crate::tensor::{Dim, Sizes};

/// Workspace slots start on multiples of this many bytes.
pub(crate) const SLOT_ALIGNMENT: usize = 256;

/// Everything that a back end needs in order to run a graph, for all values of the named sizes.
#[derive(Clone)]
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

/// The workspace for one set of sizes.
pub(crate) struct Workspace {
    pub bytes: usize,
    /// Where each buffer whose home is the workspace starts, in bytes.
    pub offsets: Vec<usize>,
}

impl Plan {
    pub fn workspace(&self, sizes: &Sizes) -> Result<Workspace> {
        let mut workspace = Workspace { bytes: 0, offsets: vec![0; self.work.buffers.len()] };
        for slot in &self.slots {
            slot.buffers.iter().for_each(|&buffer| workspace.offsets[buffer] = workspace.bytes);
            let largest =
                slot.bytes.iter().try_fold(0, |most, &bytes| sizes.count(bytes).map(|n| n.max(most)))?;
            workspace.bytes = (workspace.bytes.checked_add(largest.next_multiple_of(SLOT_ALIGNMENT)))
                .ok_or_else(|| error!(OutOfMemory, "the workspace is too large when {sizes}"))?;
        }
        Ok(workspace)
    }
}
