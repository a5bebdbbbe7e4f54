//! A run in which each call goes between two events, on one stream, so that it is timed alone.

use super::binding::PlacedRun;
use crate::backend::Stopwatch;
use crate::device::cuda::{Event, Stream};
use crate::error::Result;

/// The host waits after this many calls, which bounds the events that a long loop needs.
const CALLS_IN_FLIGHT: usize = 1024;

/// # Safety
/// The run's addresses must hold the buffers that the plan needs at these sizes, until `stream` is synchronised.
pub(super) unsafe fn launch_timed(run: PlacedRun<'_>, stream: &Stream, stopwatch: &Stopwatch) -> Result<()> {
    let PlacedRun { gpu, plan, binding, .. } = run;
    let events =
        (0..binding.call_count.min(CALLS_IN_FLIGHT)).map(|_| Ok([Event::timed(gpu)?, Event::timed(gpu)?]));
    let events = events.collect::<Result<Vec<_>>>()?;
    let read = |launches: &mut Vec<usize>| {
        stream.synchronize()?;
        let mut timed = launches.drain(..).zip(&events);
        timed.try_for_each(|(launch, [start, end])| end.since(start).map(|time| stopwatch.add(launch, time)))
    };
    let mut launches = Vec::new();
    for task in &plan.run.tasks {
        run.calls(task, &mut |launch, call| {
            let [start, end] = &events[launches.len()];
            stream.signal(start)?;
            // SAFETY: the caller's promise, and the tasks may always run one after another.
            unsafe { stream.launch(call) }?;
            stream.signal(end)?;
            launches.push(launch);
            if launches.len() == events.len() { read(&mut launches) } else { Ok(()) }
        })?;
    }
    read(&mut launches)
}
