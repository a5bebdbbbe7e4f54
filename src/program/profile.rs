//! Timing a program's kernels one by one.

use std::time::Duration;

use super::run::States;
use super::{Engine, Explanation, Inputs, Program};
use crate::backend::Stopwatch;
use crate::error::{Result, ensure};

impl Program {
    /// Runs once to warm up and then `runs` times, timing each kernel. It gives the explanation at
    /// the sizes of `inputs`, with each kernel's median [`time`](crate::KernelInfo::time).
    ///
    /// Every run starts from the initial state. On a GPU the kernels are timed one at a time, so
    /// their times may add up to more than a run takes.
    ///
    /// ```
    /// # use fusegraph::{DType, Device, Graph, Options, ndarray::Array1};
    /// let graph = Graph::new();
    /// graph.output("y", graph.input("x", DType::F32, [graph.dim("length")]).exp());
    /// let program = graph.compile(&Device::cpu(), Options::new())?;
    /// let profile = program.profile([("x", &Array1::<f32>::zeros(1000))], 5)?;
    /// assert!(profile.kernels[0].time.is_some() && profile.kernels[0].flops == 1000);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn profile<'a>(&self, inputs: impl Into<Inputs<'a>>, runs: usize) -> Result<Explanation> {
        ensure!(runs > 0, Input, "a profile needs at least one run");
        let (compiled, inputs) = (&self.0, inputs.into());
        let (values, mut sizes) =
            compiled.signature.bind(inputs.clone(), &States::new(), &compiled.device)?;
        if let Engine::Host(host) = &compiled.engine {
            host.run(&values, &mut sizes, None)?;
        }
        let names = compiled.explanation.sizes.iter().map(|(name, _)| name);
        let mut profile =
            compiled.explanation.at(names.filter_map(|name| Some((name, sizes.get(name)? as usize))))?;

        let timed = |_| {
            let stopwatch = Stopwatch::new(profile.kernels.len());
            compiled
                .run_timed(inputs.clone(), &mut None, &mut States::new(), Some(&stopwatch))
                .map(|_| stopwatch)
        };
        let stopwatches = (0..=runs).map(timed).collect::<Result<Vec<_>>>()?;
        for kernel in &mut profile.kernels {
            let mut times: Vec<Duration> =
                stopwatches[1..].iter().map(|run| run.total(kernel.launch)).collect();
            kernel.time = Some(*times.select_nth_unstable(runs / 2).1);
        }
        Ok(profile)
    }
}
