//! Random graphs, whose fused results on the CPU and on CUDA must match the reference back end's.
//!
//! A quick set of seeds runs by default. To run others, or one again:
//!
//! ```text
//! RANDOM_SEEDS=1000..20000 cargo test --test random cpu
//! RANDOM_SEEDS=1234 cargo test --test random cuda
//! ```

mod bounds;
mod convs;
mod generator;
mod leaves;
mod ops;
mod slope;
mod written;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bounds::Bounds;
use fusegraph::{Device, Graph, Inputs, Options, Program, Tensor};
use generator::{Generator, RUNS, Value};
use leaves::State;

/// How many failures are shown in full.
const SHOWN: usize = 3;

type Compile = fn(&Graph, &Device, Options) -> fusegraph::Result<Program>;

#[test]
fn cpu_matches_the_reference() {
    check_seeds(&Device::cpu(), Graph::compile, 0..1000);
}

#[test]
fn saved_programs_match_the_reference() {
    let through_a_file: Compile = |graph, device, options| {
        Program::load_bytes(graph.compile(&Device::reference(), options)?.to_bytes()?, device)
    };
    check_seeds(&Device::cpu(), through_a_file, 1000..1100);
}

#[test]
fn cuda_matches_the_reference() {
    gpusim_harness::ensure_cuda();
    check_seeds(&"cuda".parse().unwrap(), Graph::compile, 0..40);
}

fn seeds(default: Range<u64>) -> Range<u64> {
    std::env::var("RANDOM_SEEDS").map_or(default, |text| {
        let number = |text: &str| text.parse::<u64>().expect("RANDOM_SEEDS is SEED or FIRST..END");
        text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(a, b)| number(a)..number(b))
    })
}

fn check_seeds(device: &Device, compile: Compile, default: Range<u64>) {
    let mut failed = Vec::new();
    for seed in seeds(default) {
        let outcome = catch_unwind(AssertUnwindSafe(|| check_seed(device, compile, seed)));
        if let Err(report) = outcome.unwrap_or(Err("the generator panicked".into())) {
            let shown =
                if failed.len() < SHOWN { &report } else { report.lines().next().unwrap_or_default() };
            println!("seed {seed}: {shown}");
            failed.push(seed);
            assert!(is_alive(device), "seed {seed} leaves {device} unusable; these fail: {failed:?}");
        }
    }
    assert!(failed.is_empty(), "on {device}, {} seeds fail: {failed:?}", failed.len());
}

/// After a kernel's fault, a GPU refuses all further work of the process.
fn is_alive(device: &Device) -> bool {
    Tensor::scalar(0_u8).copy_to(device).is_ok()
}

fn check_seed(device: &Device, compile: Compile, seed: u64) -> Result<(), String> {
    let graph = Graph::new();
    let mut generator = Generator::new(&graph, seed);
    let mut options = generator.generate();
    // Some programs are compiled for just the sizes of their runs, and some of those for only the first run's.
    let runs = if seed % 8 == 7 { 1 } else { RUNS };
    for (axis, name) in [(1, "m"), (2, "n")].into_iter().filter(|_| seed % 8 >= 6) {
        let sizes = || generator.inputs[0].1[..runs].iter().map(|data| data.shape()[axis]);
        options = options.dim_range(name, sizes().min().unwrap()..=sizes().max().unwrap());
    }

    let check = |values: &[Value<'_>]| {
        let outcome =
            catch_unwind(AssertUnwindSafe(|| compare(&generator, device, compile, &options, values, runs)));
        outcome.unwrap_or(Err("a panic".into()))
    };
    let Err(why) = check(&generator.outputs) else { return Ok(()) };
    // The first value that is wrong as the only output makes the smallest report.
    let mut singles = generator.pool.iter().chain(&generator.outputs).take_while(|_| is_alive(device));
    let single = singles.find_map(|&value| Some((check(&[value]).err()?, vec![value])));
    let (why, values) = single.unwrap_or_else(|| (why, generator.outputs.clone()));
    (0..).zip(values).for_each(|(number, value)| graph.output(&name(number), value.node));
    Err(format!("{why}\n{options:?}\n{graph:?}"))
}

fn name(output: usize) -> String {
    format!("output {output}")
}

/// Computes `values` and the new states on `device` and on the reference, once for each set of inputs.
fn compare(
    generator: &Generator<'_>,
    device: &Device,
    compile: Compile,
    options: &Options,
    values: &[Value<'_>],
    runs: usize,
) -> Result<(), Box<dyn std::error::Error>> {
    values.iter().enumerate().for_each(|(number, value)| _ = value.node.named(&name(number)));
    let options = options.clone().outputs((0..values.len()).map(name));
    let mut reference = generator.graph.compile(&Device::reference(), options.clone())?.session()?;
    let program = compile(generator.graph, device, options)?;
    let mut session = program.session()?;
    for run in 0..runs {
        let inputs: Inputs =
            generator.inputs.iter().map(|(name, data)| (name.as_str(), &data[run])).collect();
        let sizes = &generator.inputs[0].1[run].shape()[1..];
        let wanted = reference.run(inputs.clone()).map_err(|why| format!("the reference fails: {why}"))?;
        let report =
            |why: String| format!("{why}, in run {run} with [m, n] = {sizes:?}\n{}", program.explain());
        let got = session.run(inputs).map_err(|why| report(why.to_string()))?;
        // Each side may be off by the whole bound.
        let check = |name: &str, got: &Tensor, wanted: &Tensor, bounds: Bounds| {
            let why = mismatch(got, wanted, 2.0 * bounds.error).unwrap_or_else(|why| Some(why.to_string()));
            why.map_or(Ok(()), |why| Err(report(format!("{name}: {why}"))))
        };
        for (((name, got), (_, wanted)), value) in got.iter().zip(wanted.iter()).zip(values) {
            check(name, got, wanted, value.bounds)?;
        }
        for State { name, value, data, next } in &generator.states {
            check(name, &session.state(name)?, &reference.state(name)?, next.unwrap_or(value.bounds))?;
            if run + 1 < RUNS && next.is_some_and(|next| !value.bounds.covers(next)) {
                session.set_state(name, &data[run + 1])?;
                reference.set_state(name, &data[run + 1])?;
            }
        }
    }
    Ok(())
}

fn mismatch(got: &Tensor, wanted: &Tensor, tolerance: f64) -> fusegraph::Result<Option<String>> {
    fn first_of<T: fusegraph::Element>(
        got: &Tensor,
        wanted: &Tensor,
        agree: impl Fn(T, T) -> bool,
    ) -> fusegraph::Result<Option<String>> {
        let (got, wanted) = (got.cast(T::DTYPE)?.to_vec::<T>()?, wanted.cast(T::DTYPE)?.to_vec::<T>()?);
        let wrong: Vec<_> = (0..wanted.len()).filter(|&at| !agree(got[at], wanted[at])).collect();
        Ok(wrong.first().map(|&at| {
            format!(
                "{} of {} differ, first number {at}: {:?} instead of {:?}",
                wrong.len(),
                wanted.len(),
                got[at],
                wanted[at]
            )
        }))
    }
    if (got.dtype(), got.shape()) != (wanted.dtype(), wanted.shape()) {
        return Ok(Some(format!("{got:?} instead of {wanted:?}")));
    }
    if !wanted.dtype().is_float() {
        return first_of::<i64>(got, wanted, |a, b| a == b);
    }
    let agree = |a: f64, b: f64| a == b || (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan());
    Ok(first_of(got, wanted, agree)?.map(|why| format!("{why}, with a tolerance of {tolerance:.1e}")))
}
