//! Scheduling: an order for the kernels, a stream for each, and a place for every buffer.
//!
//! Streams are assigned first. Memory is then reused only where their order and waits already prove
//! that it is free, so that reuse never holds a kernel back.

mod check;
mod memory;
mod order;
mod plan;
mod streams;

pub(crate) use plan::{Concurrency, Plan, SLOT_ALIGNMENT, Slot, Step, Task};

use crate::error::Result;
use crate::fuse::Work;

pub(crate) fn schedule(work: Work, concurrency: Concurrency) -> Result<Plan> {
    let _stage = tracing::info_span!("scheduling").entered();
    let (tasks, clocks) = streams::assign(order::order(&work), concurrency);
    let slots = memory::assign(&work, &tasks, &clocks);
    let streams = tasks.iter().map(|task| task.stream + 1).max().unwrap_or(1);
    let plan = Plan { work, tasks, streams, slots };
    check::check(&plan)?;
    Ok(plan)
}

/// The buffers that a step touches, each with whether it is written.
fn accesses(work: &Work, step: &Step) -> Vec<(usize, bool)> {
    match step {
        Step::Loop(_, body) => body.iter().flat_map(|step| accesses(work, step)).collect(),
        Step::Launch(launch) => {
            let launch = &work.launches[*launch];
            let formal = &work.kernels[launch.kernel].buffers;
            launch
                .arguments
                .iter()
                .zip(formal)
                .map(|(argument, formal)| (argument.buffer, formal.written))
                .collect()
        }
    }
}
