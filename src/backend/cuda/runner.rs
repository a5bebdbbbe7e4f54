//! What one run at a time needs: streams, events and a workspace; and the submission of a plan.
//!
//! The first stream uploads the inputs, the others start after that and are joined back to it, and
//! then it downloads the outputs. A run ends with the host waiting, which orders it before the next.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::binding::{Addresses, Base, Binding, reserve};
use super::formula::Values;
use super::health::Switch;
use super::plan::{LaunchPlan, PORT_ALIGNMENT};
use super::replay::Replays;
use super::timing::launch_timed;
use crate::backend::{Destination, Stopwatch, index_out_of_range};
use crate::device::Memory;
use crate::device::cuda::{Address, Event, Gpu, GpuMemory, Stream};
use crate::error::{Error, Result, bail, error};
use crate::tensor::Location;

pub(super) struct Runner {
    gpu: Gpu,
    queues: Queues,
    workspace: Option<GpuMemory>,
    replays: Replays,
}

struct Queues {
    streams: Vec<Stream>,
    /// One for each stream, to start and to join them.
    boundaries: Vec<Event>,
    /// One for each task that another waits for.
    signals: BTreeMap<usize, Event>,
}

impl Runner {
    pub fn new(gpu: Gpu, plan: &LaunchPlan) -> Result<Self> {
        let streams = 0..plan.streams.max(1);
        let awaited = plan.tasks.iter().flat_map(|task| &task.waits);
        let queues = Queues {
            streams: streams.clone().map(|_| Stream::new(gpu)).collect::<Result<_>>()?,
            boundaries: streams.map(|_| Event::new(gpu)).collect::<Result<_>>()?,
            signals: awaited.map(|&task| Ok((task, Event::new(gpu)?))).collect::<Result<_>>()?,
        };
        Ok(Self { gpu, queues, workspace: None, replays: Replays::default() })
    }

    /// The outer error is the driver's. The inner one is the data's, and leaves the runner usable.
    pub fn run(
        &mut self,
        plan: &LaunchPlan,
        binding: &Binding,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<Result<()>> {
        let addresses = self.place(binding, inputs, outputs)?;
        let mut flags = vec![0_u32; plan.streams];
        let failed = bytemuck::cast_slice_mut(&mut flags);
        // SAFETY: `place` laid these buffers out, and the streams are waited for before any borrow ends.
        let submitted = unsafe { self.submit(plan, binding, &addresses, inputs, outputs, failed, stopwatch) };
        // After a failure the other streams may not have been joined to the first.
        let busy = if submitted.is_ok() { &self.queues.streams[..1] } else { &self.queues.streams[..] };
        busy.iter().map(Stream::synchronize).fold(submitted, Result::and)?;
        Ok(match flags.into_iter().max() {
            Some(flag @ 1..) => Err(self.index_error(plan, binding, &addresses, !flag as usize)?),
            _ => Ok(()),
        })
    }

    /// The error of a run whose lookup with this number failed.
    fn index_error(
        &self,
        plan: &LaunchPlan,
        binding: &Binding,
        addresses: &Addresses,
        site: usize,
    ) -> Result<Error> {
        let Some(lookup) = plan.lookups.get(site) else {
            return Ok(error!(
                IndexOutOfRange,
                "an index is out of range, in saved code that does not record which"
            ));
        };
        let (values, stream, mut index) =
            (Values::new(&plan.formulas, &binding.sizes), &self.queues.streams[0], [0; 8]);
        // SAFETY: the kernel that failed wrote these bytes, and the stream is waited for before `index` is read.
        let copied = unsafe {
            stream.download(&mut index, addresses.of(Base::Workspace(values.count(lookup.offset)?)))
        };
        copied.and(stream.synchronize())?;
        Ok(index_out_of_range(lookup.origin.as_ref(), i64::from_ne_bytes(index), values.get(lookup.size)?))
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
            Some(address) if address % PORT_ALIGNMENT as Address == 0 => Ok(Base::Fixed(address)),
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
    #[expect(clippy::too_many_arguments)]
    unsafe fn submit(
        &mut self,
        plan: &LaunchPlan,
        binding: &Binding,
        addresses: &Addresses,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        failed: &mut [u8],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()> {
        let first = &self.queues.streams[0];
        let flag = binding.failure_flags.map(|offset| addresses.of(Base::Workspace(offset)));
        let cuda_graph = if stopwatch.is_none() {
            self.replays.prepare(self.gpu, plan, binding, addresses)?
        } else {
            None
        };
        // SAFETY: each buffer has the bytes that the plan gives it, and the plan's streams and waits order
        // every two uses of the same bytes. The CUDA graph holds these same addresses.
        unsafe {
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
            flag.map(|flag| first.clear(flag, failed.len())).transpose()?;

            match (cuda_graph, stopwatch) {
                (Some(cuda_graph), _) => first.replay(cuda_graph).or_else(|refusal| {
                    Switch::Graphs.give_up(self.gpu, refusal)?;
                    self.queues.launch_all(plan, binding, addresses)
                })?,
                (_, Some(stopwatch)) => launch_timed(self.gpu, first, plan, binding, addresses, stopwatch)?,
                _ => self.queues.launch_all(plan, binding, addresses)?,
            }

            for (output, &source) in outputs.iter_mut().zip(&addresses.outputs) {
                match output {
                    Destination::Host(target) if !target.is_empty() => first.download(target, source)?,
                    _ => {}
                }
            }
            flag.map(|flag| first.download(failed, flag)).transpose()?;
        }
        Ok(())
    }
}

fn address_of(memory: &Memory, offset: usize) -> Result<Address> {
    let Memory::Cuda(memory) = memory else { bail!(Internal, "host memory was passed as a GPU's") };
    Ok(memory.address() + offset as Address)
}

impl Queues {
    /// # Safety
    /// As for [`Runner::submit`].
    unsafe fn launch_all(&self, plan: &LaunchPlan, binding: &Binding, addresses: &Addresses) -> Result<()> {
        let Self { streams, boundaries, signals } = self;
        let (first, others) = (&streams[0], &streams[1..]);
        if !others.is_empty() {
            first.signal(&boundaries[0])?;
        }
        others.iter().try_for_each(|stream| stream.wait_for(&boundaries[0]))?;
        for (number, task) in plan.tasks.iter().enumerate() {
            let stream = &streams[task.stream];
            task.waits.iter().try_for_each(|earlier| stream.wait_for(&signals[earlier]))?;
            binding.calls(&task.step, task.stream, addresses, &mut |_, call| {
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
