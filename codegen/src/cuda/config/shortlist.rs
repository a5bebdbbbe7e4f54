//! Chooses among configurations by their estimated cycles, at sizes that may be known only at run time.
//!
//! Each configuration that is kept must be compiled, so only a few are: those that together come closest to
//! the best at a sample of sizes. Each of them is then guarded by the condition that it is estimated to be no
//! slower than any after it, and so a run takes the fastest of them at its own sizes.

use std::ops::RangeInclusive;

use super::Config;
use crate::ir::{Kernel, Size};

/// The maximum number of configurations that are kept.
const MAX_KEPT: usize = 4;
/// A further configuration is compiled only if it is this many times as fast at some size.
const MIN_SPEEDUP: f64 = 1.1;
const SAMPLES: usize = 64;

/// The few of `configs` to choose from, given the `ranges` of the kernel's parameters. The last is one that
/// takes a single pass, and has no limits but its own.
pub(crate) fn shortlist(kernel: &Kernel, ranges: &[RangeInclusive<i64>], configs: &[Config]) -> Vec<Config> {
    let cycles = |config: &Config| config.cycles.clone().expect("the configuration has an estimate");
    let samples = samples(kernel, ranges);
    let times = |config: &Config| {
        let (cycles, suits) = (cycles(config), |params| config.suits(params, false));
        samples.iter().map(|it| if suits(it) { cycles.get(it) as f64 } else { f64::MAX }).collect()
    };
    let times: Vec<Vec<f64>> = configs.iter().map(times).collect();

    // A greedy cover: each round adds the configuration that lowers the geometric mean of the times most.
    let (mut kept, mut best) = (Vec::new(), vec![f64::MAX; samples.len()]);
    while kept.len() < MAX_KEPT {
        let pairs = |config: usize| times[config].iter().zip(&best);
        let is_worth = |&config: &usize| match kept.is_empty() {
            true => configs[config].geometry.passes == 1,
            false => pairs(config).any(|(time, best)| time * MIN_SPEEDUP < *best),
        };
        let mean = |config| pairs(config).map(|(time, best)| time.min(*best).ln()).sum::<f64>();
        let next = (0..configs.len()).filter(is_worth).min_by(|&a, &b| mean(a).total_cmp(&mean(b)));
        let Some(next) = next else { break };
        best = pairs(next).map(|(time, best)| time.min(*best)).collect();
        kept.push(next);
    }

    let guarded = |place: usize| {
        let (config, rivals) = (&configs[kept[place]], kept[..place].iter().map(|&it| cycles(&configs[it])));
        match rivals.reduce(|a, b| a.min(b)) {
            Some(rival) => config.clone().up_to(&(cycles(config) - rival), 0),
            None => config.clone(),
        }
    };
    (0..kept.len()).rev().map(guarded).collect()
}

/// Values of the parameters, with those that are extents spread log-uniformly over their ranges.
fn samples(kernel: &Kernel, ranges: &[RangeInclusive<i64>]) -> Vec<Vec<i64>> {
    let is_extent = |&param: &usize| kernel.axes.iter().any(|axis| axis.extent == Size::Param(param));
    let extents: Vec<usize> = (0..ranges.len()).filter(is_extent).collect();
    // Past this span every tile fills the GPU, and larger sizes would only crowd the small ones out.
    let max_span = 2_f64.powf(6.0 + 12.0 / extents.len().max(1) as f64);
    let sample = |number: usize| {
        let mut params = vec![1; ranges.len()];
        for (place, &param) in extents.iter().enumerate() {
            let [min, max] = [ranges[param].start(), ranges[param].end()].map(|&end| end.max(1) as f64);
            // A lattice rule: each parameter visits every level once, in an order of its own.
            let level = number * (1 + 18 * place) % SAMPLES;
            let span = (max / min).min(max_span);
            params[param] = (min * span.powf(level as f64 / (SAMPLES - 1) as f64)).round() as i64;
        }
        params
    };
    (0..if extents.is_empty() { 1 } else { SAMPLES }).map(sample).collect()
}
