//! Stream capture: work submitted to a stream becomes nodes of a graph.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::thread::ThreadId;

use super::graph::Graph;
use super::stream::Stream;
use super::work::Work;
use super::{Current, Handle, Out, in_context, offer, put, release};
use crate::fault::{Result, Status, ensure, fail};

const GLOBAL_MODE: u32 = 0;
const THREAD_MODE: u32 = 1;
const RELAXED_MODE: u32 = 2;

thread_local!(static OWN_MODE: Cell<u32> = const { Cell::new(GLOBAL_MODE) });

/// A point in a graph being captured: the nodes that the next one will depend on.
#[derive(Clone)]
pub struct Position {
    graph: Handle,
    after: BTreeSet<usize>,
}

pub struct Capture {
    origin: Handle,
    thread: ThreadId,
    mode: u32,
    is_invalid: bool,
}

impl Capture {
    /// Whether its mode and the calling thread's forbid that thread the calls that may synchronise.
    pub fn restricts_thread(&self) -> bool {
        let is_own = self.thread == std::thread::current().id() && self.mode != RELAXED_MODE;
        match OWN_MODE.get() {
            GLOBAL_MODE => is_own || self.mode == GLOBAL_MODE,
            THREAD_MODE => is_own,
            _ => false,
        }
    }
}

impl Current<'_> {
    fn capture_of(&mut self, graph: Handle) -> Result<&mut Capture> {
        let capture = self.graphs.get(graph).ok().and_then(|graph| graph.capture.as_mut());
        capture.ok_or_else(|| Status::CapturedEvent.because("the event belongs to a capture that has ended"))
    }

    /// Fails, and invalidates them, if the context has captures that `applies` to.
    pub(super) fn forbid_in_capture(&mut self, what: &str, applies: impl Fn(&Capture) -> bool) -> Result {
        let streams = self.context.streams.0.iter();
        let capturing: Vec<_> =
            streams.filter_map(|(&stream, it)| Some((stream, it.capture.as_ref()?.graph))).collect();
        for (stream, graph) in capturing {
            if applies(self.capture_of(graph)?) {
                self.forbid_capturing(stream, what)?;
            }
        }
        Ok(())
    }

    /// Fails, and invalidates the capture, if the stream is capturing.
    pub(super) fn forbid_capturing(&mut self, stream: Handle, what: &str) -> Result {
        let Some(Position { graph, .. }) = self.stream(stream)?.capture else { return Ok(()) };
        self.capture_of(graph)?.is_invalid = true;
        fail!(CaptureUnsupported, "{what} is not allowed during a capture")
    }

    pub(super) fn capture(&mut self, stream: Handle, work: Work) -> Result {
        let Some(Position { graph, after }) = self.stream(stream)?.capture.clone() else { return Ok(()) };
        ensure!(!self.capture_of(graph)?.is_invalid, CaptureInvalidated, "");
        let node = self.graphs.get(graph)?.add(work, after.into_iter().collect());
        self.stream(stream)?.capture = Some(Position { graph, after: [node].into() });
        Ok(())
    }

    /// Makes a stream wait for a captured event, which draws it into that capture.
    pub(super) fn join_capture(&mut self, stream: Handle, position: Position) -> Result {
        self.capture_of(position.graph)?;
        let own = self.stream(stream)?.capture.get_or_insert_with(|| position.clone());
        ensure!(own.graph == position.graph, CaptureMerge, "the event belongs to another capture");
        own.after.extend(position.after);
        Ok(())
    }
}

/// It touches only the thread's own state, so it is not counted as a call.
#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    *mode = OWN_MODE.replace(*mode);
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    in_context(|current| {
        ensure!(stream > Stream::DEFAULT + 1, CaptureUnsupported, "the default stream cannot be captured");
        ensure!(current.stream(stream)?.capture.is_none(), IllegalState, "the stream is capturing already");
        let capture =
            Capture { origin: stream, thread: std::thread::current().id(), mode, is_invalid: false };
        let graph = current.graphs.add(Graph { capture: Some(capture), ..Graph::default() });
        current.stream(stream)?.capture = Some(Position { graph, after: BTreeSet::new() });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, mut result: Out<Handle>) -> Status {
    offer(result.as_deref_mut(), 0);
    release(|current| {
        let Some(Position { graph: handle, after }) = current.stream(stream)?.capture.clone() else {
            fail!(IllegalState, "the stream is not capturing")
        };
        let &mut Capture { origin, is_invalid, .. } = current.capture_of(handle)?;
        ensure!(origin == stream, CaptureUnmatched, "the capture began in another stream");
        for stream in current.context.streams.0.values_mut() {
            stream.capture.take_if(|position| position.graph == handle);
        }
        let graph = Graph { capture: None, ..current.graphs.remove(handle)? };
        ensure!(!is_invalid, CaptureInvalidated, "an earlier error invalidated the capture");
        let mut joined = after;
        joined.extend(graph.nodes.iter().flat_map(|node| &node.dependencies));
        ensure!(joined.len() == graph.nodes.len(), CaptureUnjoined, "a captured stream was not joined back");
        put(result, current.graphs.add(graph))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, state: Out<u32>) -> Status {
    in_context(|current| match current.stream(stream)?.capture {
        None => put(state, 0),
        Some(Position { graph, .. }) => put(state, 1 + u32::from(current.capture_of(graph)?.is_invalid)),
    })
}
