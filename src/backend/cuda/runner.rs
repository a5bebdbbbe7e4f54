//! What one run at a time needs: streams, events and a workspace; and the submission of a plan.
//!
//! The first stream uploads the inputs, the others start after that and are joined back to it, and
//! then it downloads the outputs. A run ends with the host waiting, which orders it before the next.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::binding::{Base, Binding, BoundLaunch, reserve};
use crate::backend::Destination;
use crate::device::Memory;
use crate::device::cuda::{Address, Event, Gpu, GpuMemory, Recording, Stream};
use crate::error::{Error, Result, bail};
use crate::schedule::{Plan, Step};
use crate::tensor::{Location, Sizes};

/// What kernels assume of an input's address.
const INPUT_ALIGNMENT: Address = 16;
/// The most kinds of run that a runner remembers.
const REMEMBERED: usize = 8;
/// Runs with this many launches are worth recording: fewer gain nothing, and more take much memory.
const RECORDED_LAUNCHES: RangeInclusive<usize> = 2..=16_384;

pub(super) struct Runner {
    gpu: Gpu,
    queues: Queues,
    workspace: Option<GpuMemory>,
    /// Recent kinds of run, the latest at the back. One that comes again is recorded as a CUDA graph.
    history: VecDeque<(Sizes, Addresses, Option<Recording>)>,
}

struct Queues {
    streams: Vec<Stream>,
    /// One for each stream, to start and to join them.
    boundaries: Vec<Event>,
    /// One for each task that another waits for.
    signals: BTreeMap<usize, Event>,
}

/// Where a run's buffers are. With the sizes, that decides every argument of every launch.
#[derive(Clone, PartialEq, Eq)]
struct Addresses {
    workspace: Address,
    inputs: SmallVec<[Address; 4]>,
    outputs: SmallVec<[Address; 4]>,
}

impl Runner {
    pub fn new(gpu: Gpu, plan: &Plan) -> Result<Self> {
        let streams = 0..plan.streams.max(1);
        let awaited = plan.tasks.iter().flat_map(|task| &task.waits);
        let queues = Queues {
            streams: streams.clone().map(|_| Stream::new(gpu)).collect::<Result<_>>()?,
            boundaries: streams.map(|_| Event::new(gpu)).collect::<Result<_>>()?,
            signals: awaited.map(|&task| Ok((task, Event::new(gpu)?))).collect::<Result<_>>()?,
        };
        Ok(Self { gpu, queues, workspace: None, history: VecDeque::new() })
    }

    /// The outer error is the driver's. The inner one is the data's, and leaves the runner usable.
    pub fn run(
        &mut self,
        plan: &Plan,
        binding: &Binding,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
    ) -> Result<Result<()>> {
        let addresses = self.place(binding, inputs, outputs)?;
        let mut failed = vec![0; plan.streams * size_of::<u32>()];
        // SAFETY: `place` laid these buffers out, and the streams are waited for before any borrow ends.
        let submitted = unsafe { self.submit(plan, binding, &addresses, inputs, outputs, &mut failed) };
        // After a failure the other streams may not have been joined to the first.
        let busy = if submitted.is_ok() { &self.queues.streams[..1] } else { &self.queues.streams[..] };
        busy.iter().map(Stream::synchronize).fold(submitted, Result::and)?;
        Ok(if failed.iter().all(|&byte| byte == 0) { Ok(()) } else { Err(Error::index_out_of_range()) })
    }

    /// Gives each input and output that kernels cannot use where it is a place after the workspace.
    fn place(
        &mut self,
        binding: &Binding,
        inputs: &[Location<'_>],
        outputs: &[Destination<'_>],
    ) -> Result<Addresses> {
        let mut end = binding.workspace_bytes;
        let mut choose = |own: Option<Address>, bytes| match own {
            Some(address) if address % INPUT_ALIGNMENT == 0 => Ok(Base::Fixed(address)),
            _ => reserve(&mut end, bytes).map(Base::Workspace),
        };
        let mut places = SmallVec::<[Base; 8]>::new();
        for (input, &bytes) in inputs.iter().zip(&binding.input_bytes) {
            places.push(match *input {
                Location::Host(_) => choose(None, bytes)?,
                Location::Device(memory, offset) => choose(Some(address_of(memory, offset)?), bytes)?,
            });
        }
        for output in outputs {
            places.push(match output {
                Destination::Host(bytes) => choose(None, bytes.len())?,
                Destination::Device(memory) => Base::Fixed(address_of(memory, 0)?),
            });
        }

        let workspace = match self.workspace.take().filter(|memory| memory.capacity() >= end) {
            Some(memory) => memory,
            None => GpuMemory::allocate(self.gpu, end)?,
        };
        let workspace = self.workspace.insert(workspace).address();
        let mut addresses = Addresses { workspace, inputs: SmallVec::new(), outputs: SmallVec::new() };
        let (inputs, outputs) = places.split_at(places.len() - outputs.len());
        addresses.inputs = inputs.iter().map(|&place| addresses.of(place)).collect();
        addresses.outputs = outputs.iter().map(|&place| addresses.of(place)).collect();
        Ok(addresses)
    }

    /// # Safety
    /// `addresses` must be what `place` gave for these arguments, and all of them must outlive the work.
    unsafe fn submit(
        &mut self,
        plan: &Plan,
        binding: &Binding,
        addresses: &Addresses,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        failed: &mut [u8],
    ) -> Result<()> {
        let first = &self.queues.streams[0];
        let flag = binding.failure_flag.map(|offset| addresses.of(Base::Workspace(offset)));
        let seen = self.history.iter().rposition(|run| run.0 == binding.sizes && run.1 == *addresses);
        let mut recording = seen.and_then(|place| self.history.remove(place)?.2);
        // SAFETY: each buffer has the bytes that the plan gives it, and the plan's streams and waits
        // order every two uses of the same bytes. A recording was made with these same addresses.
        unsafe {
            for ((input, &target), &bytes) in inputs.iter().zip(&addresses.inputs).zip(&binding.input_bytes) {
                match *input {
                    _ if bytes == 0 => {}
                    Location::Host(source) => first.upload(target, &source[..bytes])?,
                    Location::Device(memory, offset) => match address_of(memory, offset)? {
                        source if source == target => {}
                        source => first.copy(target, source, bytes)?,
                    },
                }
            }
            flag.map(|flag| first.clear(flag, failed.len())).transpose()?;

            let launch_all = || Submission { binding, addresses, flag }.tasks(plan, &self.queues);
            if seen.is_some() && recording.is_none() && RECORDED_LAUNCHES.contains(&binding.launch_count) {
                recording = Some(first.record(launch_all)?);
            }
            recording.as_ref().map_or_else(launch_all, |recording| first.replay(recording))?;

            for (output, &source) in outputs.iter_mut().zip(&addresses.outputs) {
                match output {
                    Destination::Host(target) if !target.is_empty() => first.download(target, source)?,
                    _ => {}
                }
            }
            flag.map(|flag| first.download(failed, flag)).transpose()?;
        }
        if self.history.len() == REMEMBERED {
            self.history.pop_front();
        }
        self.history.push_back((binding.sizes.clone(), addresses.clone(), recording));
        Ok(())
    }
}

fn address_of(memory: &Memory, offset: usize) -> Result<Address> {
    let Memory::Cuda(memory) = memory else { bail!(Internal, "host memory was passed as a GPU's") };
    Ok(memory.address() + offset as Address)
}

impl Addresses {
    fn of(&self, base: Base) -> Address {
        match base {
            Base::Input(input) => self.inputs[input],
            Base::Output(output) => self.outputs[output],
            Base::Workspace(offset) => self.workspace + offset as Address,
            Base::Fixed(address) => address,
        }
    }
}

/// The launches of one run. Its methods have the safety contract of [`Runner::submit`].
struct Submission<'a> {
    binding: &'a Binding,
    addresses: &'a Addresses,
    flag: Option<Address>,
}

impl Submission<'_> {
    unsafe fn tasks(&self, plan: &Plan, queues: &Queues) -> Result<()> {
        let Queues { streams, boundaries, signals } = queues;
        let (first, others) = (&streams[0], &streams[1..]);
        if !others.is_empty() {
            first.signal(&boundaries[0])?;
        }
        others.iter().try_for_each(|stream| stream.wait_for(&boundaries[0]))?;
        let mut positions = vec![0; self.binding.steps.len()];
        for (number, task) in plan.tasks.iter().enumerate() {
            let stream = &streams[task.stream];
            task.waits.iter().try_for_each(|earlier| stream.wait_for(&signals[earlier]))?;
            let scratch = self.addresses.of(Base::Workspace(self.binding.scratch[task.stream]));
            let flag = self.flag.map(|flags| flags + (task.stream * size_of::<u32>()) as Address);
            // SAFETY: the caller's promise.
            unsafe { Submission { flag, ..*self }.step(&task.step, stream, scratch, &mut positions) }?;
            signals.get(&number).map(|event| stream.signal(event)).transpose()?;
        }
        for (stream, end) in others.iter().zip(&boundaries[1..]) {
            stream.signal(end)?;
            first.wait_for(end)?;
        }
        Ok(())
    }

    /// `positions` holds the step that each loop is at.
    unsafe fn step(
        &self,
        step: &Step,
        stream: &Stream,
        scratch: Address,
        positions: &mut [usize],
    ) -> Result<()> {
        match step {
            Step::Loop(scope, body) => (0..self.binding.steps[*scope]).try_for_each(|position| {
                positions[*scope] = position;
                // SAFETY: the caller's promise.
                body.iter().try_for_each(|step| unsafe { self.step(step, stream, scratch, positions) })
            }),
            Step::Launch(launch) => {
                let launch = &self.binding.launches[*launch];
                let passes = if launch.blocks == 0 { 0 } else { launch.passes };
                (0..passes).try_for_each(|pass| {
                    let arguments = self.arguments(launch, positions, scratch, pass);
                    // SAFETY: the caller's promise, and the arguments are those that the emitter declares.
                    unsafe { stream.launch(&launch.function, launch.blocks, launch.threads, &arguments) }
                })
            }
        }
    }

    fn arguments(
        &self,
        launch: &BoundLaunch,
        positions: &[usize],
        scratch: Address,
        pass: u32,
    ) -> SmallVec<[u64; 32]> {
        let pointers = launch.pointers.iter().map(|pointer| {
            pointer.cursors.iter().fold(
                self.addresses.of(pointer.base),
                |address, &(scope, motion, stride)| {
                    address.wrapping_add_signed(motion.position(positions[scope]) as i64 * stride)
                },
            )
        });
        let params = launch.params.iter().map(|&param| param as u64);
        let passing = (launch.passes > 1).then_some([scratch, pass.into()]);
        pointers
            .chain(params)
            .chain(self.flag.filter(|_| launch.can_fail))
            .chain(passing.into_iter().flatten())
            .collect()
    }
}
