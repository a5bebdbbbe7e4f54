//! A launch plan at one set of sizes: each call's function, grid and arguments, and the layout of a
//! run's memory.

use std::sync::Arc;

use smallvec::SmallVec;

use super::CudaExecutable;
use super::health::Fault;
use super::plan::{ALIGNMENT, Argument, LaunchPlan, TensorMap, Variant};
use crate::backend::binding::Binding;
use crate::backend::formula::Values;
use crate::backend::plan::Base;
use crate::device::cuda::{Address, Dispatch, Function, Gpu, TmaDescriptor};
use crate::error::{Result, error};
use crate::schedule::Task;
use crate::tensor::Sizes;

pub(super) struct CudaBinding {
    pub sizes: Sizes,
    /// A launch's kernel is the calls that have something to do.
    launches: Binding<Vec<BoundCall>>,
    weights: Vec<Address>,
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
    /// Each tensor map, with the number of the pointer that it starts from.
    maps: Vec<(usize, TmaDescriptor)>,
    pdl: bool,
}

/// An argument, as far as the sizes decide it.
enum Word {
    Integer(i64),
    /// The launch's pointer with this number.
    Pointer(usize),
    FailureFlag,
    Scratch,
}

/// Where a run's buffers are. With the sizes, that decides every argument of every call.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Addresses {
    pub workspace: Address,
    pub inputs: SmallVec<[Address; 4]>,
    pub outputs: SmallVec<[Address; 4]>,
}

/// A run whose sizes and addresses are known, so that its calls can be made or recorded.
#[derive(Clone, Copy)]
pub(super) struct PlacedRun<'a> {
    pub gpu: Gpu,
    pub plan: &'a LaunchPlan,
    pub binding: &'a CudaBinding,
    pub addresses: &'a Addresses,
}

impl Addresses {
    pub fn in_workspace(&self, offset: usize) -> Address {
        self.workspace.wrapping_add(offset as Address)
    }
}

/// Sets `bytes` aside after the first `end` bytes of a workspace, and returns where.
pub(super) fn reserve(end: &mut usize, bytes: usize) -> Result<usize> {
    let next = bytes.checked_next_multiple_of(ALIGNMENT).and_then(|bytes| end.checked_add(bytes));
    Ok(std::mem::replace(end, next.ok_or_else(|| error!(OutOfMemory, "the workspace is too large"))?))
}

impl CudaBinding {
    /// Compiles what these sizes call for. Launches that they do not change keep their calls from `earlier`.
    pub fn new(executable: &CudaExecutable, sizes: &Sizes, earlier: Option<&Self>) -> Result<Self, Fault> {
        let (plan, run) = (&executable.plan, &executable.plan.run);
        let values = Values::new(&run.formulas, sizes);
        let variants = (0..run.launches.len()).map(|launch| plan.variant(launch, &values));
        let variants = variants.collect::<Result<Vec<_>>>()?;
        let calls = || variants.iter().flat_map(|variant| &variant.calls);
        executable.functions.prepare(plan, calls().map(|call| call.function).collect())?;
        let launches = Binding::new(run, &values, earlier.map(|it| &it.launches), |launch| {
            bind(executable, variants[launch], &values).map(Arc::new)
        })?;

        let scratch_bytes =
            variants.iter().try_fold(0, |max, it| values.count(it.scratch_bytes).map(|it| it.max(max)))?;
        let mut input_bytes = Vec::new();
        for buffer in &run.buffers {
            if let Base::Input(input) = buffer.base {
                input_bytes.resize(input_bytes.len().max(input + 1), 0);
                input_bytes[input] = values.count(buffer.bytes)?;
            }
        }
        let (can_fail, mut end) = (calls().any(|call| call.can_fail()), launches.workspace_bytes);
        Ok(Self {
            sizes: sizes.clone(),
            weights: executable.weights.iter().map(|weight| weight.address()).collect(),
            call_count: run
                .tasks
                .iter()
                .map(|it| launches.total(&it.step, Vec::len))
                .fold(0, usize::saturating_add),
            launches,
            failure_flags: can_fail.then(|| reserve(&mut end, run.streams * size_of::<u32>())).transpose()?,
            scratch: (0..run.streams).map(|_| reserve(&mut end, scratch_bytes)).collect::<Result<_>>()?,
            input_bytes,
            workspace_bytes: end,
        })
    }
}

impl PlacedRun<'_> {
    /// Hands `take` the calls that `task` makes, in order, each with its launch's number.
    pub fn calls(self, task: &Task, take: &mut dyn FnMut(usize, Dispatch<'_>) -> Result<()>) -> Result<()> {
        let (Self { binding, addresses, .. }, stream) = (self, task.stream);
        let address = |(base, moved): (Base, i64)| {
            let start = match base {
                Base::Input(input) => addresses.inputs[input],
                Base::Output(output) => addresses.outputs[output],
                Base::Weight(weight) => binding.weights[weight],
                Base::Workspace(offset) => addresses.in_workspace(offset),
            };
            start.wrapping_add_signed(moved)
        };
        binding.launches.walk(&task.step, |launch| {
            let pointers: SmallVec<[Address; 16]> = launch.pointers().map(address).collect();
            let word = |word: &Word| match *word {
                Word::Integer(value) => value as u64,
                Word::Pointer(pointer) => pointers[pointer],
                Word::FailureFlag => {
                    addresses.in_workspace(binding.failure_flags.unwrap_or(0) + stream * size_of::<u32>())
                }
                Word::Scratch => addresses.in_workspace(binding.scratch[stream]),
            };
            launch.kernel().iter().try_for_each(|call| {
                let arguments: SmallVec<[u64; 32]> = call.arguments.iter().map(word).collect();
                let maps: SmallVec<[_; 3]> =
                    call.maps.iter().map(|(pointer, map)| (pointers[*pointer], map)).collect();
                let &BoundCall { ref function, blocks, threads, pdl, .. } = call;
                take(
                    launch.number,
                    Dispatch { function, blocks, threads, arguments: &arguments, maps: &maps, pdl },
                )
            })
        })
    }
}

/// The calls of a variant that have something to do.
fn bind(
    executable: &CudaExecutable,
    variant: &Variant,
    values: &Values<'_>,
) -> Result<Vec<BoundCall>, Fault> {
    let CudaExecutable { gpu, plan, functions, .. } = executable;
    let word = |argument: &Argument| match *argument {
        Argument::Int32(value) | Argument::Int64(value) => values.get(value).map(Word::Integer),
        Argument::Pointer(pointer) => Ok(Word::Pointer(pointer)),
        Argument::FailureFlag => Ok(Word::FailureFlag),
        Argument::Scratch => Ok(Word::Scratch),
    };
    let map = |map: &TensorMap| {
        let axes = map.axes.iter().map(|&[extent, stride]| Ok([values.get(extent)?, values.get(stride)?]));
        let axes = axes.collect::<Result<Vec<_>>>()?;
        let descriptor = TmaDescriptor::new(values.get(map.offset)?, &axes, map.box_dims, &map.windows)?;
        descriptor.check(*gpu).map(|()| (map.pointer, descriptor))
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
