//! Checks a finished plan from its streams and waits alone, so that a fault in the scheduler is an
//! error at compile time and never a race.

use super::{Plan, Step, accesses};
use crate::error::{Result, ensure};

pub(super) fn check(plan: &Plan) -> Result<()> {
    fn count(step: &Step) -> usize {
        if let Step::Loop(_, body) = step { body.iter().map(count).sum() } else { 1 }
    }
    let scheduled: usize = plan.tasks.iter().map(|task| count(&task.step)).sum();
    ensure!(scheduled == plan.work.launches.len(), Internal, "the kernels depend on each other in a cycle");

    // For each task and stream, the number of the last task there that is sure to have ended before it.
    let mut before: Vec<Vec<Option<usize>>> = Vec::new();
    let mut last = vec![None; plan.streams];
    for (number, task) in plan.tasks.iter().enumerate() {
        let mut ended = vec![None; plan.streams];
        for &earlier in task.waits.iter().chain(&last[task.stream]) {
            ended.iter_mut().zip(&before[earlier]).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
            ended[plan.tasks[earlier].stream] = ended[plan.tasks[earlier].stream].max(Some(earlier));
        }
        before.push(ended);
        last[task.stream] = Some(number);
    }
    let precedes = |a: usize, b: usize| Some(a) <= before[b][plan.tasks[a].stream];

    // Within a stream tasks are in order, so each stream's last use of a buffer speaks for the others.
    let mut uses = vec![Vec::new(); plan.work.buffers.len()];
    for (number, task) in plan.tasks.iter().enumerate() {
        accesses(&plan.work, &task.step)
            .into_iter()
            .for_each(|(buffer, written)| uses[buffer].push((number, written)));
    }
    let latest = |buffer: usize, only_writes: bool| {
        let mut latest = vec![None; plan.streams];
        let chosen = uses[buffer].iter().filter(|(_, written)| *written || !only_writes);
        chosen.for_each(|&(task, _)| latest[plan.tasks[task].stream] = Some(task));
        latest.into_iter().flatten().collect::<Vec<_>>()
    };
    for (buffer, all) in uses.iter().enumerate() {
        let writers = latest(buffer, true);
        for &(reader, _) in all.iter().filter(|(_, written)| !written) {
            let is_written = writers.iter().all(|&writer| writer == reader || precedes(writer, reader));
            ensure!(is_written, Internal, "task {reader} may read buffer {buffer} before it is written");
        }
    }
    for pair in plan.slots.iter().flat_map(|slot| slot.buffers.windows(2)) {
        let tenants = latest(pair[0], false);
        let is_free =
            uses[pair[1]].iter().all(|&(task, _)| tenants.iter().all(|&tenant| precedes(tenant, task)));
        ensure!(is_free, Internal, "the buffers {pair:?} share memory and may be in use at once");
    }
    Ok(())
}
