//! Streams for the ordered steps, and the fewest waits that keep their dependencies.

use smallvec::{SmallVec, smallvec};

use super::order::Ordered;
use super::{Concurrency, Step, Task};

/// How many loops run side by side at most.
const LOOP_STREAMS: usize = 4;

/// For each stream, a task number below which all of that stream's tasks are known to have ended.
pub(super) type Clock = SmallVec<[usize; 4]>;

/// The tasks, and what is known to have ended when each starts.
pub(super) fn assign(steps: Vec<Ordered>, concurrency: Concurrency) -> (Vec<Task>, Vec<Clock>) {
    let count = if let Concurrency::Streams(count) = concurrency { count.max(1) } else { LOOP_STREAMS };
    let (mut tasks, mut clocks) = (Vec::<Task>::new(), Vec::<Clock>::new());
    let mut last: Vec<Option<usize>> = vec![None; count];
    // With `Concurrency::Loops`, where the tasks that run side by side start, and where those before them do.
    let (mut side_by_side, mut previous) = (0, 0);
    for (number, Ordered { step, mut needs, is_pinned }) in steps.into_iter().enumerate() {
        let learn = |clock: &mut Clock, task: usize| {
            clock.iter_mut().zip(&clocks[task]).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
            clock[tasks[task].stream] = clock[tasks[task].stream].max(task + 1);
        };
        let stream = if concurrency == Concurrency::Loops {
            let is_loop = |step: &Step| matches!(step, Step::Loop(..));
            let joins = is_loop(&step)
                && tasks.last().is_some_and(|task| is_loop(&task.step))
                && needs.iter().all(|&need| need < side_by_side)
                && number - side_by_side < count;
            if !joins {
                (previous, side_by_side) = (side_by_side, number);
            }
            needs.extend(previous..side_by_side);
            number - side_by_side
        } else if is_pinned {
            0
        } else {
            let mut needed: Clock = smallvec![0; count];
            needs.iter().for_each(|&need| learn(&mut needed, need));
            // Best is a stream that this task must wait for anyway, then an unused one, then the least recent.
            let cost = |stream: &usize| match last[*stream] {
                Some(task) if needs.contains(&task) => (0, 0),
                Some(task) if task < needed[*stream] => (1, 0),
                None => (2, 0),
                Some(task) => (3, task),
            };
            (0..count).min_by_key(cost).unwrap_or(0)
        };

        let (mut clock, mut waits): (Clock, _) = (smallvec![0; count], Vec::new());
        last[stream].into_iter().for_each(|task| learn(&mut clock, task));
        needs.sort_unstable();
        for need in needs.into_iter().rev() {
            if need >= clock[tasks[need].stream] {
                waits.push(need);
                learn(&mut clock, need);
            }
        }
        last[stream] = Some(number);
        tasks.push(Task { step, stream, waits });
        clocks.push(clock);
    }
    (tasks, clocks)
}
