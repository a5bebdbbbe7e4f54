//! One kernel on made-up data, to check its results or to time several ways of running it.

use std::time::Duration;

use fusegraph_codegen::cuda::Candidates;
use fusegraph_codegen::ir::Kernel;

use super::CudaExecutable;
use super::health::Fault;
use super::lower::lower_with;
use crate::backend::Stopwatch;
use crate::backend::formula::Formulas;
use crate::device::cuda::Gpu;
use crate::error::{ErrorKind, Result};
use crate::fuse::{Argument, Buffer, Launch, Notes, StorageClass, Work};
use crate::schedule::{Plan, Slot, Step, Task};
use crate::tensor::{DType, Number, ShapeEnv, Sizes, Tensor};

/// The runs of which the fastest counts. The first also warms the caches.
const TIMED_RUNS: usize = 5;

/// How long each launch of a [trial](trial_plan) takes, with the candidates that have its number.
pub(super) fn time_launches(
    gpu: Gpu,
    plan: &Plan,
    candidate_sets: Vec<Candidates>,
) -> Result<Vec<Duration>, Fault> {
    let mut min = vec![Duration::MAX; candidate_sets.len()];
    let executable =
        CudaExecutable::upload(gpu, lower_with(plan, candidate_sets, Formulas::new(ShapeEnv::default()))?)?;
    let binding = executable.bind(&Sizes::default())?;
    for _ in 0..TIMED_RUNS {
        let stopwatch = Stopwatch::new(min.len());
        match executable.run(&binding, &[], &mut [], Some(&stopwatch)) {
            // The kernel may work its indices out from the made-up data. It has run to its end.
            Err(error) if error.kind() == ErrorKind::IndexOutOfRange => {}
            outcome => outcome?,
        }
        min.iter_mut().enumerate().for_each(|(launch, time)| *time = stopwatch.total(launch).min(*time));
    }
    Ok(min)
}

/// A plan that launches `kernel` once for each of `classes`, which is where that launch writes. `params` has the
/// values of the kernel's parameters, and `elements` the size of each of its buffers.
pub(super) fn trial_plan(
    kernel: &Kernel,
    params: &[i64],
    elements: &[usize],
    classes: &[StorageClass],
) -> Result<Plan> {
    let (mut work, mut slots, mut arguments) = (Work::default(), Vec::new(), Vec::new());
    for (place, (formal, &elements)) in kernel.buffers.iter().zip(elements).enumerate() {
        let buffer = |class| Buffer { dtype: formal.dtype, elements: elements.into(), class };
        let first = work.buffers.len();
        if formal.written {
            work.buffers.extend(classes.iter().cloned().map(buffer));
            let in_workspace =
                |&number: &usize| matches!(work.buffers[number].class, StorageClass::Workspace);
            let buffers = (first..work.buffers.len()).filter(in_workspace).collect();
            slots.push(Slot { buffers, bytes: vec![work.buffers[first].bytes()] });
        } else {
            work.buffers.push(buffer(StorageClass::Constant(seeded(formal.dtype, elements, place)?)));
        }
        arguments.push((first, usize::from(formal.written)));
    }
    for number in 0..classes.len() {
        let argument = |&(first, step): &(usize, usize)| Argument {
            buffer: first + step * number,
            cursors: Default::default(),
        };
        work.kernels.push(kernel.clone());
        work.launches.push(Launch {
            kernel: number,
            arguments: arguments.iter().map(argument).collect(),
            params: params.iter().map(|&param| param.into()).collect(),
            scope: None,
            rank: number,
            notes: Notes::default(),
        });
    }
    let task = |launch| Task { step: Step::Launch(launch), stream: 0, waits: Vec::new() };
    Ok(Plan { tasks: (0..work.launches.len()).map(task).collect(), work, streams: 1, slots })
}

/// Floats are multiples of 1/16 in -1..1, which every precision holds exactly, and `f32` their sums of
/// products. Bytes take any value. Wider integers may be used as indices, so they are 0.
fn seeded(dtype: DType, elements: usize, seed: usize) -> Result<Tensor> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let number = |state: u64| match dtype.is_float() {
        true => Number::Float((state >> 59) as f64 / 16.0 - 1.0),
        false if matches!(dtype, DType::U8 | DType::I8) => Number::Integer((state >> 56).into()),
        false => Number::Integer(0),
    };
    Tensor::from_numbers(dtype, &[elements], std::iter::successors(Some(seed as u64), next).map(number))
}
