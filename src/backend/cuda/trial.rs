//! One kernel on made-up data, run in several ways so that their results or their times can be compared.

use std::time::Duration;

use fusegraph_codegen::cuda::{Candidates, Config};
use fusegraph_codegen::ir::Kernel;

use super::CudaExecutable;
use super::formula::Formulas;
use super::functions::Functions;
use super::lower::{Lowered, lower_with};
use crate::backend::{Destination, Executable, Stopwatch};
use crate::device::cuda::Gpu;
use crate::error::{ErrorKind, Result};
use crate::fuse::{Argument, Buffer, Home, Launch, Notes, Work};
use crate::schedule::{Plan, Slot, Step, Task};
use crate::tensor::{Bounds, DType, Number, Sizes, Tensor};

/// The runs of which the fastest counts. The first also warms the caches.
const TIMED_RUNS: usize = 5;

/// A kernel at one set of sizes, and the ways to run it.
pub(super) struct Trial<'a> {
    pub gpu: Gpu,
    pub kernel: &'a Kernel,
    pub candidates: &'a Candidates,
    pub configs: &'a [Config],
    /// The values of the kernel's parameters.
    pub params: &'a [i64],
    /// The elements in each of the kernel's buffers.
    pub elements: &'a [usize],
}

impl Trial<'_> {
    /// What each configuration computes. The kernel's last buffer must be its one result, in `f32`.
    pub fn results(&self) -> Result<Vec<Vec<f32>>> {
        let mut results = vec![vec![0.0; self.elements[self.elements.len() - 1]]; self.configs.len()];
        let mut outputs: Vec<_> =
            results.iter_mut().map(|result| Destination::Host(bytemuck::cast_slice_mut(result))).collect();
        self.prepare(Home::Output)?.run(&Sizes::default(), &[], &mut outputs, None)?;
        Ok(results)
    }

    /// How long each configuration takes.
    pub fn times(&self) -> Result<Vec<Duration>> {
        let executable = self.prepare(|_| Home::Workspace)?;
        let mut min = vec![Duration::MAX; self.configs.len()];
        for _ in 0..TIMED_RUNS {
            let stopwatch = Stopwatch::new(self.configs.len());
            match executable.run(&Sizes::default(), &[], &mut [], Some(&stopwatch)) {
                // The kernel may work its indices out from the made-up data. It has run to its end.
                Err(error) if error.kind() == ErrorKind::IndexOutOfRange => {}
                outcome => outcome?,
            }
            min.iter_mut().enumerate().for_each(|(launch, time)| *time = stopwatch.total(launch).min(*time));
        }
        Ok(min)
    }

    /// A program with one launch for each configuration, in order. `home_of(config)` is where it writes.
    fn prepare(&self, home_of: impl Fn(usize) -> Home) -> Result<Box<dyn Executable>> {
        let (mut work, mut slots, mut arguments) = (Work::default(), Vec::new(), Vec::new());
        for (place, (formal, &elements)) in self.kernel.buffers.iter().zip(self.elements).enumerate() {
            let buffer = |home| Buffer { dtype: formal.dtype, elements: elements.into(), home };
            let first = work.buffers.len();
            if formal.written {
                work.buffers.extend((0..self.configs.len()).map(|config| buffer(home_of(config))));
                let in_workspace = |&number: &usize| matches!(work.buffers[number].home, Home::Workspace);
                let buffers = (first..work.buffers.len()).filter(in_workspace).collect();
                slots.push(Slot { buffers, bytes: vec![work.buffers[first].bytes()] });
            } else {
                work.buffers.push(buffer(Home::Constant(seeded(formal.dtype, elements, place)?)));
            }
            arguments.push((first, usize::from(formal.written)));
        }
        for number in 0..self.configs.len() {
            let argument = |&(first, step): &(usize, usize)| Argument {
                buffer: first + step * number,
                cursors: Default::default(),
            };
            work.kernels.push(self.kernel.clone());
            work.launches.push(Launch {
                kernel: number,
                arguments: arguments.iter().map(argument).collect(),
                params: self.params.iter().map(|&param| param.into()).collect(),
                scope: None,
                rank: number,
                notes: Notes::default(),
            });
        }
        let task = |launch| Task { step: Step::Launch(launch), stream: 0, waits: Vec::new() };
        let plan = Plan { tasks: (0..work.launches.len()).map(task).collect(), work, streams: 1, slots };
        let candidate_sets = self.configs.iter().map(|config| self.candidates.clone().only(config)).collect();
        let Lowered { plan, sources, tensors, .. } =
            lower_with(&plan, candidate_sets, Formulas::new(Bounds::default()))?;
        let functions = Functions::new(self.gpu, &plan, Some(sources));
        CudaExecutable::start(self.gpu, plan, functions, &tensors)
    }
}

/// Floats are multiples of 1/16 in -1..1, which every precision holds exactly, and `f32` their sums of
/// products. Integers may be used as indices, so they are 0.
fn seeded(dtype: DType, elements: usize, seed: usize) -> Result<Tensor> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let number = |state: u64| match dtype.is_float() {
        true => Number::Float((state >> 59) as f64 / 16.0 - 1.0),
        false => Number::Integer(0),
    };
    Tensor::from_numbers(dtype, &[elements], std::iter::successors(Some(seed as u64), next).map(number))
}
