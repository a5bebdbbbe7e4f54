//! Streams and events.

use std::time::Instant;

use super::capture::{Capture, Position};
use super::order::Clock;
use super::work::Work;
use super::{Current, Handle, Out, WAITS, allocating, in_context, put, release};
use crate::fault::{Result, Status, ensure, fail};

const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;

#[derive(Default)]
pub struct Stream {
    pub clock: Clock,
    /// Whether the stream and the default stream wait for each other.
    is_blocking: bool,
    pub capture: Option<Position>,
}

impl Stream {
    pub const DEFAULT: Handle = 0;
}

#[derive(Clone, Default)]
enum Recorded {
    #[default]
    Never,
    After(Clock, Instant),
    Captured(Position),
}

pub struct Event {
    recorded: Recorded,
    has_timing: bool,
}

/// `CU_STREAM_LEGACY` is another name for the default stream.
fn canonical(stream: Handle) -> Handle {
    if stream == 1 { Stream::DEFAULT } else { stream }
}

impl Current<'_> {
    pub(super) fn stream(&mut self, stream: Handle) -> Result<&mut Stream> {
        self.context.streams.get(canonical(stream))
    }

    /// What a stream's next work comes after, the default stream's implicit waits included.
    pub(super) fn clock(&mut self, stream: Handle) -> Result<Clock> {
        let Stream { clock, is_blocking, .. } = self.stream(stream)?;
        let (mut clock, is_blocking) = (clock.clone(), *is_blocking);
        for (&handle, other) in &self.context.streams.0 {
            let is_default = canonical(stream) == Stream::DEFAULT;
            if is_default && other.is_blocking || is_blocking && handle == Stream::DEFAULT {
                ensure!(
                    other.capture.is_none(),
                    CaptureUnsupported,
                    "the default stream would wait for a capture"
                );
                clock.merge(&other.clock);
            }
        }
        Ok(clock)
    }

    /// Runs work in a stream, or adds it to the graph that the stream is capturing.
    pub(super) fn submit(&mut self, stream: Handle, work: Work) -> Result {
        self.validate(&work)?;
        if self.stream(stream)?.capture.is_some() {
            return self.capture(stream, work);
        }
        let mut clock = self.clock(stream)?;
        self.run(canonical(stream), &mut clock, &work);
        self.stream(stream)?.clock = clock;
        Ok(())
    }

    pub(super) fn synchronize(&mut self, stream: Handle) -> Result {
        self.forbid_capturing(stream, "waiting for a stream")?;
        self.forbid_in_capture("waiting for a stream", Capture::restricts_thread)?;
        let clock = self.clock(stream)?;
        self.wait_for(&clock)
    }

    fn wait_for(&mut self, clock: &Clock) -> Result {
        WAITS.set(WAITS.get() + 1);
        let result = self.context.history.finish(clock);
        self.context.fail_on(result);
        self.context.check()
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> Status {
    let is_blocking = flags & NON_BLOCKING == 0;
    allocating(|current| {
        put(stream, current.context.streams.add(Stream { is_blocking, ..Stream::default() }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _priority: i32) -> Status {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    release(|current| {
        ensure!(
            canonical(stream) != Stream::DEFAULT,
            InvalidHandle,
            "the default stream cannot be destroyed"
        );
        current.context.streams.remove(stream).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    in_context(|current| current.synchronize(stream))
}

/// Work has always ended by the time that it is asked about, so a query is a wait that does not count as one.
fn query(wait: impl FnOnce() -> Status) -> Status {
    let (waits, status) = (WAITS.get(), wait());
    WAITS.set(waits);
    status
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    query(|| cuStreamSynchronize(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    in_context(|current| match current.context.events.get(event)?.recorded.clone() {
        Recorded::Never => current.stream(stream).map(drop),
        Recorded::Captured(position) => current.join_capture(stream, position),
        Recorded::After(clock, _) => {
            let waits_outside =
                |_| Status::CaptureIsolation.because("a capture waits for an event outside it");
            current.forbid_capturing(stream, "").map_err(waits_outside)?;
            current.stream(stream)?.clock.merge(&clock);
            Ok(())
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> Status {
    let has_timing = flags & DISABLE_TIMING == 0;
    allocating(|current| {
        put(event, current.context.events.add(Event { recorded: Recorded::Never, has_timing }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    release(|current| current.context.events.remove(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    in_context(|current| {
        let recorded = match current.stream(stream)?.capture.clone() {
            Some(position) => Recorded::Captured(position),
            None => Recorded::After(current.clock(stream)?, Instant::now()),
        };
        current.context.events.get(event)?.recorded = recorded;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    in_context(|current| match current.context.events.get(event)?.recorded.clone() {
        Recorded::Never => Ok(()),
        Recorded::After(clock, _) => current.wait_for(&clock),
        Recorded::Captured(_) => fail!(CapturedEvent, "the host cannot wait for a captured event"),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    query(|| cuEventSynchronize(event))
}

/// The time is the host's, spent simulating.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    in_context(|current| {
        let mut time = |event| match current.context.events.get(event)? {
            Event { recorded: Recorded::After(_, time), has_timing: true } => Ok(*time),
            _ => fail!(InvalidHandle, "the event has no time: it is unrecorded, or was made without timing"),
        };
        let start = time(start)?;
        put(milliseconds, time(end)?.duration_since(start).as_secs_f32() * 1e3)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    cuEventElapsedTime(milliseconds, start, end)
}
