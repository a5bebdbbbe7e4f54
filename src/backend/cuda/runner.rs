//! What one run at a time needs: streams, events and a workspace; and the submission of a plan.
//!
//! A run is enqueued on one stream, the runner's own or the caller's. That stream uploads the inputs, the others
//! start after that and are joined back to it, and then it downloads the outputs.

use std::collections::{BTreeMap, VecDeque};

use smallvec::SmallVec;

use super::binding::{Addresses, CudaBinding, PlacedRun, reserve};
use super::health::Switch;
use super::plan::{LaunchPlan, PORT_ALIGNMENT};
use super::replay::Replays;
use super::timing::launch_timed;
use crate::backend::formula::Values;
use crate::backend::{Destination, Stopwatch, index_out_of_range};
use crate::device::Memory;
use crate::device::cuda::{Address, Event, Gpu, GpuMemory, Stream};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::tensor::{DType, Location, Tensor};

pub(super) struct Runner {
    gpu: Gpu,
    queues: Queues,
    workspace: Option<GpuMemory>,
    replays: Replays,
    /// Runs on a caller's stream that nobody has waited for, oldest first.
    unfinished: VecDeque<Unfinished>,
}

struct Unfinished {
    /// The stream's [handle](Stream::handle).
    stream: usize,
    end: Event,
    /// What must not be freed before `end`.
    held: Vec<Tensor>,
}

struct Queues {
    streams: Vec<Stream>,
    /// One for each stream, to start and to join them.
    boundaries: Vec<Event>,
    /// One for each task that another waits for.
    signals: BTreeMap<usize, Event>,
}

/// How a run's kernels are launched.
#[derive(Clone, Copy)]
pub(super) enum Launching<'a> {
    /// As a CUDA graph, where the run has one.
    Fastest,
    /// One by one, as a capture needs.
    Singly,
    Timed(&'a Stopwatch),
}

/// A run's plan, sizes and tensors.
pub(super) struct Run<'a, 'o> {
    pub plan: &'a LaunchPlan,
    pub binding: &'a CudaBinding,
    pub inputs: &'a [Location<'a>],
    pub outputs: &'a mut [Destination<'o>],
}

impl Runner {
    pub fn new(gpu: Gpu, plan: &LaunchPlan) -> Result<Self> {
        let streams = 0..plan.run.streams.max(1);
        let awaited = plan.run.tasks.iter().flat_map(|task| &task.waits);
        let queues = Queues {
            streams: streams.clone().map(|_| Stream::new(gpu)).collect::<Result<_>>()?,
            boundaries: streams.map(|_| Event::new(gpu)).collect::<Result<_>>()?,
            signals: awaited.map(|&task| Ok((task, Event::new(gpu)?))).collect::<Result<_>>()?,
        };
        Ok(Self { gpu, queues, workspace: None, replays: Replays::default(), unfinished: VecDeque::new() })
    }

    /// Whether a run on `stream` can use it with no new wait: its earlier runs have ended, or are on that stream.
    pub fn is_free_for(&mut self, stream: Option<&Stream>) -> bool {
        while self.unfinished.front().is_some_and(|run| run.end.is_reached()) {
            self.unfinished.pop_front();
        }
        self.unfinished.back().is_none_or(|run| Some(run.stream) == stream.map(Stream::handle))
    }

    /// Puts a run on `stream`, or on the runner's own. After an error, nothing of the run is in flight.
    ///
    /// # Safety
    /// The run's tensors and this runner must stay alive, and unused by unordered work, until the run has ended.
    pub unsafe fn enqueue(
        &mut self,
        run: Run<'_, '_>,
        stream: Option<&Stream>,
        how: Launching<'_>,
    ) -> Result<()> {
        let addresses = self.place(&run)?;
        let Self { gpu, queues, replays, unfinished, .. } = self;
        let (Run { plan, binding, inputs, outputs }, first) = (run, stream.unwrap_or(&queues.streams[0]));
        // The handle of a stream that has been destroyed may be given to a new one.
        unfinished.back().map(|earlier| first.wait_for(&earlier.end)).transpose()?;
        let placed = PlacedRun { gpu: *gpu, plan, binding, addresses: &addresses };
        let cuda_graph = match how {
            Launching::Fastest => replays.prepare(placed)?,
            _ => None,
        };
        // SAFETY: each buffer has the bytes that the plan gives it, and the plan's streams and waits order
        // every two uses of the same bytes. The CUDA graph holds these same addresses.
        let mut submit = || unsafe {
            for ((input, &target), &bytes) in inputs.iter().zip(&addresses.inputs).zip(&binding.input_bytes) {
                match *input {
                    _ if bytes == 0 => {}
                    Location::Host(source) if source.len() < bytes => {
                        bail!(Format, "the plan reads past the end of an input")
                    }
                    Location::Host(source) => first.upload(target, &source[..bytes])?,
                    Location::Device(memory, offset) => match address_of(memory, offset)? {
                        source if source == target => {}
                        source => first.copy(target, source, bytes)?,
                    },
                }
            }
            let flags = binding.failure_flags.map(|offset| addresses.in_workspace(offset));
            flags.map(|flags| first.clear(flags, plan.run.streams * size_of::<u32>())).transpose()?;

            let launch_all = || queues.launch_all(placed, first).map_err(|it| midway(it, plan));
            match (cuda_graph, how) {
                (Some(cuda_graph), _) => first
                    .replay(cuda_graph)
                    .or_else(|refusal| Switch::Graphs.give_up(*gpu, refusal).and_then(|()| launch_all()))?,
                (_, Launching::Timed(stopwatch)) => launch_timed(placed, first, stopwatch)?,
                _ => launch_all()?,
            }

            for (output, &source) in outputs.iter_mut().zip(&addresses.outputs) {
                match output {
                    Destination::Host(target) if !target.is_empty() => first.download(target, source)?,
                    _ => {}
                }
            }
            Ok(())
        };
        // After a failure the other streams may not have been joined to the first.
        submit().inspect_err(|_| {
            [first].into_iter().chain(&queues.streams[1..]).for_each(|it| _ = it.synchronize())
        })
    }

    /// Marks the end of the work on a caller's `stream`, and keeps `held` until then.
    pub fn mark(&mut self, stream: &Stream, held: Vec<Tensor>) -> Result<()> {
        let end = Event::new(self.gpu).and_then(|end| stream.signal(&end).map(|()| end));
        let end = end.inspect_err(|_| _ = stream.synchronize())?;
        self.unfinished.push_back(Unfinished { stream: stream.handle(), end, held });
        Ok(())
    }

    /// Waits for the last run. The outer error is the driver's. The inner one is the data's, and leaves the runner
    /// usable.
    pub fn wait(&mut self, plan: &LaunchPlan, binding: &CudaBinding) -> Result<Result<()>> {
        let stream = &self.queues.streams[0];
        let workspace = self.workspace.as_ref().map_or(0, GpuMemory::address);
        let read = |offset: Option<usize>, target: &mut [u8]| {
            // SAFETY: the run has written these bytes, and the stream is waited for before `target` is given back.
            let copied =
                offset.map(|offset| unsafe { stream.download(target, workspace + offset as Address) });
            copied.unwrap_or(Ok(())).and(stream.synchronize())
        };
        self.unfinished.back().map(|run| stream.wait_for(&run.end)).transpose()?;
        let mut flags: SmallVec<[u32; 4]> = smallvec::smallvec![0; plan.run.streams];
        read(binding.failure_flags, bytemuck::cast_slice_mut(&mut flags))?;
        self.unfinished.clear();

        let Some(flag @ 1..) = flags.into_iter().max() else { return Ok(Ok(())) };
        let Some(lookup) = plan.lookups.get(!flag as usize) else {
            return Ok(Err(error!(
                IndexOutOfRange,
                "an index is out of range, in saved code that does not record which"
            )));
        };
        let (values, mut index) = (Values::new(&plan.run.formulas, &binding.sizes), [0; 8]);
        read(Some(values.count(lookup.offset)?), &mut index)?;
        Ok(Err(index_out_of_range(
            lookup.origin.as_ref(),
            i64::from_ne_bytes(index),
            values.get(lookup.size)?,
        )))
    }

    /// Gives each input and output that kernels cannot use where it is a place after the workspace.
    fn place(&mut self, Run { binding, inputs, outputs, .. }: &Run<'_, '_>) -> Result<Addresses> {
        let mut end = binding.workspace_bytes;
        // Its own address, or else an offset in the workspace.
        let mut choose = |own: Option<Address>, bytes| match own {
            Some(address) if address % PORT_ALIGNMENT as Address == 0 => Ok(Ok(address)),
            _ => reserve(&mut end, bytes).map(Err),
        };
        let mut places = SmallVec::<[Result<Address, usize>; 8]>::new();
        for (input, &bytes) in inputs.iter().zip(&binding.input_bytes) {
            places.push(match *input {
                Location::Host(_) => choose(None, bytes)?,
                Location::Device(memory, offset) => choose(Some(address_of(memory, offset)?), bytes)?,
            });
        }
        for output in outputs.iter() {
            places.push(match output {
                Destination::Host(bytes) => choose(None, bytes.len())?,
                Destination::Device(memory) => Ok(address_of(memory, 0)?),
            });
        }

        let outgrown = self.workspace.take_if(|memory| memory.capacity() < end);
        if let (Some(memory), Some(earlier)) = (outgrown, self.unfinished.back_mut()) {
            earlier.held.push(Tensor::from_memory(DType::U8, &[0], Memory::Cuda(memory)));
        }
        let workspace = self.workspace.take().map_or_else(|| GpuMemory::allocate(self.gpu, end), Ok)?;
        let workspace = self.workspace.insert(workspace).address();
        let address =
            |place: &Result<Address, usize>| place.unwrap_or_else(|offset| workspace + offset as Address);
        let (inputs, outputs) = places.split_at(places.len() - outputs.len());
        Ok(Addresses {
            workspace,
            inputs: inputs.iter().map(address).collect(),
            outputs: outputs.iter().map(address).collect(),
        })
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if let Some(run) = self.unfinished.back() {
            let stream = &self.queues.streams[0];
            _ = self.gpu.enter().and_then(|_entered| stream.wait_for(&run.end).and(stream.synchronize()));
        }
    }
}

/// An error from the middle of a run's launches. If states may be half updated, it is no mere lack of memory.
fn midway(error: Error, plan: &LaunchPlan) -> Error {
    if plan.run.guarded.is_empty() { error } else { Error::new(ErrorKind::Device, error) }
}

fn address_of(memory: &Memory, offset: usize) -> Result<Address> {
    let Memory::Cuda(memory) = memory else { bail!(Internal, "host memory was passed as a GPU's") };
    Ok(memory.address() + offset as Address)
}

impl Queues {
    /// Launches each call, with `first` as the plan's stream 0.
    ///
    /// # Safety
    /// The run's addresses must hold the buffers that the plan needs at these sizes, until the run has ended.
    unsafe fn launch_all(&self, run: PlacedRun<'_>, first: &Stream) -> Result<()> {
        let (Self { boundaries, signals, .. }, others) = (self, &self.streams[1..]);
        if !others.is_empty() {
            first.signal(&boundaries[0])?;
        }
        others.iter().try_for_each(|stream| stream.wait_for(&boundaries[0]))?;
        for (number, task) in run.plan.run.tasks.iter().enumerate() {
            let stream = if task.stream == 0 { first } else { &self.streams[task.stream] };
            task.waits.iter().try_for_each(|earlier| stream.wait_for(&signals[earlier]))?;
            run.calls(task, &mut |_, call| {
                // SAFETY: the caller's promise, and the plan has the arguments that each function declares.
                unsafe { stream.launch(call) }
            })?;
            signals.get(&number).map(|event| stream.signal(event)).transpose()?;
        }
        for (stream, end) in others.iter().zip(&boundaries[1..]) {
            stream.signal(end)?;
            first.wait_for(end)?;
        }
        Ok(())
    }
}
