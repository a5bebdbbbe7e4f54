//! Scheduling: an order for the kernels, a stream for each, and a place for every buffer.
//!
//! Streams are assigned first. Memory is then reused only where their order and waits already prove
//! that it is free, so that reuse never holds a kernel back.

mod check;
mod donate;
mod memory;
mod order;
mod plan;
mod streams;

pub(crate) use donate::donate;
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
fn accesses(work: &Work, step: &Step) -> impl Iterator<Item = (usize, bool)> {
    step.launches().into_iter().flat_map(|(launch, _)| {
        let launch = &work.launches[launch];
        let formal = &work.kernels[launch.kernel].buffers;
        launch.arguments.iter().zip(formal).map(|(argument, formal)| (argument.buffer, formal.written))
    })
}

/// The launches that can fail, if any launch updates a state in place and so must follow them.
fn fallible(work: &Work) -> Vec<usize> {
    let can_fail = |&launch: &usize| work.kernels[work.launches[launch].kernel].lookups() > 0;
    (0..work.launches.len()).filter(|_| !work.donations.is_empty()).filter(can_fail).collect()
}
