//! A launch plan at one set of sizes: each call's function, grid and arguments, and the layout of a
//! run's memory.

use smallvec::SmallVec;

use super::CudaExecutable;
use super::formula::Values;
use super::health::Fault;
use super::plan::{ALIGNMENT, Argument, Launch, Motion, Place, Step, TensorMap, Variant};
use crate::device::cuda::{Address, Dispatch, Function, TmaDescriptor};
use crate::error::{Result, error};
use crate::tensor::Sizes;

pub(super) struct Binding {
    pub sizes: Sizes,
    /// The calls of each launch.
    launches: Vec<Vec<BoundCall>>,
    /// The steps of each loop.
    steps: Vec<usize>,
    /// How many calls a run makes, counting every step of every loop.
    pub call_count: usize,
    /// Where the streams' failure flags are in the workspace, if any call has one.
    pub failure_flags: Option<usize>,
    /// Where each stream's scratch memory is in the workspace.
    scratch: Vec<usize>,
    /// The bytes of each input, by its number. One that no kernel reads may be missing.
    pub input_bytes: Vec<usize>,
    pub workspace_bytes: usize,
}

struct BoundCall {
    function: Function,
    blocks: u32,
    threads: u32,
    arguments: Vec<Word>,
    /// Each tensor map, with the pointer that it starts from.
    maps: Vec<(Word, TmaDescriptor)>,
    pdl: bool,
}

/// An argument, as far as the sizes decide it.
enum Word {
    Integer(i64),
    /// With each loop that moves it: the loop, how it moves, and its stride in bytes.
    Pointer(Base, SmallVec<[(usize, Motion, i64); 1]>),
    FailureFlag,
    Scratch,
}

#[derive(Clone, Copy)]
pub(super) enum Base {
    Input(usize),
    Output(usize),
    /// An offset into the run's workspace.
    Workspace(usize),
    Fixed(Address),
}

/// Where a run's buffers are. With the sizes, that decides every argument of every call.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Addresses {
    pub workspace: Address,
    pub inputs: SmallVec<[Address; 4]>,
    pub outputs: SmallVec<[Address; 4]>,
}

impl Addresses {
    pub fn of(&self, base: Base) -> Address {
        match base {
            Base::Input(input) => self.inputs[input],
            Base::Output(output) => self.outputs[output],
            Base::Workspace(offset) => self.workspace.wrapping_add(offset as Address),
            Base::Fixed(address) => address,
        }
    }
}

/// Sets `bytes` aside after the first `end` bytes of a workspace, and returns where.
pub(super) fn reserve(end: &mut usize, bytes: usize) -> Result<usize> {
    let next = bytes.checked_next_multiple_of(ALIGNMENT).and_then(|bytes| end.checked_add(bytes));
    Ok(std::mem::replace(end, next.ok_or_else(|| error!(OutOfMemory, "the workspace is too large"))?))
}

impl Binding {
    pub fn new(executable: &CudaExecutable, sizes: &Sizes) -> Result<Self, Fault> {
        let plan = &executable.plan;
        let values = Values::new(&plan.formulas, sizes);
        let variants =
            plan.launches.iter().map(|launch| launch.choose(&values)).collect::<Result<Vec<_>>>()?;
        let calls = || variants.iter().flat_map(|variant| &variant.calls);
        executable.functions.prepare(plan, calls().map(|call| call.function).collect())?;

        let (mut launches, mut scratch_bytes) = (Vec::with_capacity(variants.len()), 0);
        for (launch, variant) in plan.launches.iter().zip(&variants) {
            launches.push(bind(executable, launch, variant, &values)?);
            scratch_bytes = scratch_bytes.max(values.count(variant.scratch_bytes)?);
        }
        let mut input_bytes = Vec::new();
        for buffer in &plan.buffers {
            if let Place::Input(input) = buffer.place {
                input_bytes.resize(input_bytes.len().max(input + 1), 0);
                input_bytes[input] = values.count(buffer.bytes)?;
            }
        }
        let can_fail = calls().any(|call| call.can_fail());
        let mut end = values.count(plan.workspace_bytes)?;
        let mut binding = Self {
            sizes: sizes.clone(),
            launches,
            steps: plan.loops.iter().map(|&steps| values.count(steps)).collect::<Result<_>>()?,
            call_count: 0,
            failure_flags: can_fail
                .then(|| reserve(&mut end, plan.streams * size_of::<u32>()))
                .transpose()?,
            scratch: (0..plan.streams).map(|_| reserve(&mut end, scratch_bytes)).collect::<Result<_>>()?,
            input_bytes,
            workspace_bytes: end,
        };
        binding.call_count = binding.count(plan.tasks.iter().map(|task| &task.step));
        Ok(binding)
    }

    fn count<'a>(&self, steps: impl Iterator<Item = &'a Step>) -> usize {
        let count = |step: &Step| match step {
            Step::Launch(launch) => self.launches[*launch].len(),
            Step::Loop(scope, body) => self.count(body.iter()).saturating_mul(self.steps[*scope]),
        };
        steps.map(count).fold(0, usize::saturating_add)
    }

    /// Hands `take` the calls that `step` makes on `stream`, in order, each with its launch's number.
    pub fn calls(
        &self,
        step: &Step,
        stream: usize,
        addresses: &Addresses,
        take: &mut dyn FnMut(usize, Dispatch<'_>) -> Result<()>,
    ) -> Result<()> {
        let flag = self.failure_flags.unwrap_or(0) + stream * size_of::<u32>();
        let [flag, scratch] =
            [flag, self.scratch[stream]].map(|offset| addresses.of(Base::Workspace(offset)));
        let positions = smallvec::smallvec![0; self.steps.len()];
        Walk { binding: self, addresses, flag, scratch, positions, take }.step(step)
    }
}

/// The calls of a launch that have something to do.
fn bind(
    executable: &CudaExecutable,
    launch: &Launch,
    variant: &Variant,
    values: &Values<'_>,
) -> Result<Vec<BoundCall>, Fault> {
    let CudaExecutable { gpu, plan, functions, weights, .. } = executable;
    let word = |argument: &Argument| -> Result<Word> {
        Ok(match *argument {
            Argument::Int32(value) | Argument::Int64(value) => Word::Integer(values.get(value)?),
            Argument::FailureFlag => Word::FailureFlag,
            Argument::Scratch => Word::Scratch,
            Argument::Pointer(pointer) => {
                let pointer = &launch.pointers[pointer];
                let base = match plan.buffers[pointer.buffer].place {
                    Place::Input(input) => Base::Input(input),
                    Place::Output(output) => Base::Output(output),
                    Place::Weight(weight) => Base::Fixed(weights.address(weight)),
                    Place::Workspace(offset) => Base::Workspace(values.count(offset)?),
                };
                let cursors =
                    pointer.cursors.iter().map(|it| Ok((it.scope, it.motion, values.get(it.stride)?)));
                Word::Pointer(base, cursors.collect::<Result<_>>()?)
            }
        })
    };
    let map = |map: &TensorMap| {
        let axes = map.axes.iter().map(|&[extent, stride]| Ok([values.get(extent)?, values.get(stride)?]));
        let axes = axes.collect::<Result<Vec<_>>>()?;
        let descriptor = TmaDescriptor::new(values.get(map.offset)?, &axes, map.box_dims, &map.windows)?;
        gpu.enter().and_then(|_entered| descriptor.check(weights.start()))?;
        Ok((word(&Argument::Pointer(map.pointer))?, descriptor))
    };
    let mut calls = Vec::new();
    for call in &variant.calls {
        if let blocks @ 1.. = call.blocks(values)? {
            let function = &plan.functions[call.function];
            let at_once = function.blocks_per_sm.map(|each| each.max(1).saturating_mul(gpu.sm_count()));
            let maps = call.maps.iter().map(map).collect::<Result<_>>();
            calls.push(BoundCall {
                function: functions.get(call.function)?.clone(),
                blocks: blocks.min(at_once.unwrap_or(blocks)),
                threads: function.threads,
                arguments: call.arguments.iter().map(word).collect::<Result<_>>()?,
                maps: maps.map_err(Fault::of(functions.family(call.function)))?,
                pdl: function.pdl,
            });
        }
    }
    Ok(calls)
}

/// A pass over the calls of one task.
struct Walk<'a> {
    binding: &'a Binding,
    addresses: &'a Addresses,
    flag: Address,
    scratch: Address,
    /// The step that each loop is at.
    positions: SmallVec<[usize; 4]>,
    take: &'a mut dyn FnMut(usize, Dispatch<'_>) -> Result<()>,
}

impl Walk<'_> {
    fn step(&mut self, step: &Step) -> Result<()> {
        let binding = self.binding;
        match *step {
            Step::Loop(scope, ref body) => (0..binding.steps[scope]).try_for_each(|position| {
                self.positions[scope] = position;
                body.iter().try_for_each(|step| self.step(step))
            }),
            Step::Launch(launch) => binding.launches[launch].iter().try_for_each(|call| {
                let arguments: SmallVec<[u64; 32]> =
                    call.arguments.iter().map(|word| self.word(word)).collect();
                let maps: SmallVec<[_; 3]> =
                    call.maps.iter().map(|(pointer, descriptor)| (self.word(pointer), descriptor)).collect();
                let &BoundCall { ref function, blocks, threads, pdl, .. } = call;
                let (arguments, maps) = (&arguments[..], &maps[..]);
                (self.take)(launch, Dispatch { function, blocks, threads, arguments, maps, pdl })
            }),
        }
    }

    fn word(&self, word: &Word) -> u64 {
        match word {
            Word::Integer(value) => *value as u64,
            Word::FailureFlag => self.flag,
            Word::Scratch => self.scratch,
            Word::Pointer(base, cursors) => {
                cursors.iter().fold(self.addresses.of(*base), |address, &(scope, motion, stride)| {
                    address.wrapping_add_signed(
                        stride.wrapping_mul(motion.position(self.positions[scope]) as i64),
                    )
                })
            }
        }
    }
}
