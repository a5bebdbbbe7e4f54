//! What each command does.

use std::num::NonZeroUsize;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use fusegraph::{DType, Device, Export, Tensor};
use serde_json::json;

use crate::arguments::Model;
use crate::job::Job;
use crate::{Result, inputs, json, outputs, print};

/// The runs that `bench` makes before it starts timing, the first included.
const WARM_UP_RUNS: usize = 3;

pub fn run(model: &Model, output: Option<&Path>) -> Result<ExitCode> {
    outputs::check_unread(model, output)?;
    let job = Job::load(model)?;
    output.map(|path| outputs::check_holds(path, job.graph())).transpose()?;
    let results = job.run(&job.program(None)?)?;
    match output {
        Some(path) => outputs::save(results, path)?,
        None => results.iter().try_for_each(|(name, tensor)| print(outputs::summary(name, tensor)?))?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn bench(model: &Model, runs: NonZeroUsize, profile: bool, json: bool) -> Result<ExitCode> {
    let (job, load_ms) = timed(|| Job::load_or_seed(model))?;
    let (program, compile_ms) = timed(|| job.program(None))?;
    let time_runs =
        |count| (0..count).map(|_| Ok(timed(|| job.run(&program))?.1)).collect::<Result<Vec<_>>>();
    let first_run_ms = time_runs(WARM_UP_RUNS)?[0];
    let mut times = time_runs(runs.get())?;
    times.sort_by(f64::total_cmp);
    let last = times.len() - 1;
    let (min_ms, median_ms, max_ms) =
        (times[0], times[last / 2].midpoint(times[last.div_ceil(2)]), times[last]);
    let (device, precision, kernels) = (program.device(), job.precision, program.explain().kernels.len());
    let profile = profile.then(|| program.profile(job.inputs(), runs.get())).transpose()?;
    if json {
        let mut report = json!({
            "device": device.to_string(), "precision": precision.to_string(), "kernels": kernels, "runs": runs,
            "median_ms": median_ms, "min_ms": min_ms, "max_ms": max_ms,
            "load_ms": load_ms, "compile_ms": compile_ms, "first_run_ms": first_run_ms,
        });
        if let Some(profile) = profile {
            report["profile"] = json::explanation(&profile);
        }
        print(report)?;
    } else {
        profile.map(print).transpose()?;
        print(format_args!(
            "median {median_ms:.3} ms, min {min_ms:.3} ms, max {max_ms:.3} ms over {runs} runs on {device} in {precision}\n\
             load {load_ms:.1} ms, compile {compile_ms:.1} ms, first run {first_run_ms:.1} ms, kernels {kernels}"
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// What `work` gives, and how many milliseconds it took.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e3))
}

pub fn explain(model: &Model, target: Option<String>, json: bool, html: Option<&Path>) -> Result<ExitCode> {
    let file = html.filter(|&path| path != Path::new("-"));
    outputs::check_unread(model, file)?;
    let job = Job::load(model)?;
    let explanation = job.explain(target)?;
    let explanation = explanation.at(inputs::sizes(&job.inputs, job.graph(), &explanation))?;
    match file {
        Some(path) => explanation.save_html(path)?,
        None if html.is_some() => print(explanation.to_html())?,
        None if json => print(format_args!("{:#}", json::explanation(&explanation)))?,
        None => print(explanation)?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn compile(model: &Model, targets: Vec<String>, output: &Path) -> Result<ExitCode> {
    outputs::check_unread(model, [output])?;
    let job = Job::load(model)?;
    // Saving starts from the graph, so but for tuning any device will do. The reference takes no preparing.
    let device =
        if model.tune { job.device.clone().map_or_else(Device::best_gpu, Ok)? } else { Device::reference() };
    job.graph().compile(&device, job.options.clone().targets(targets))?.save(output)?;
    Ok(ExitCode::SUCCESS)
}

pub fn export(model: &Model, target: String, prefix: &str, force: bool, folder: &Path) -> Result<ExitCode> {
    outputs::check_unread(model, Export::new().prefix(prefix).files().iter().map(|name| folder.join(name)))?;
    let job = Job::load_with(model, true)?;
    // As with `compile`, the device plays no part.
    let program = job.graph().compile(&Device::reference(), job.options.clone().targets([target]))?;
    let export = Export::new().prefix(prefix).force(force);
    program.export(folder, if model.inputs.is_empty() { export } else { export.test(job.inputs()) })?;
    Ok(ExitCode::SUCCESS)
}

pub fn verify(model: &Model) -> Result<ExitCode> {
    let job = Job::load_or_seed(model)?;
    let program = job.program(None)?;
    let has_nan =
        |tensor: &Tensor| tensor.cast(DType::F32)?.as_slice::<f32>().map(|it| it.iter().any(|x| x.is_nan()));
    if job.run(&program)?.iter().any(|(_, output)| has_nan(output).is_ok_and(|it| it)) {
        let place = program.find_nan(job.inputs())?;
        place
            .into_iter()
            .try_for_each(|place| print(format_args!("an output has NaN, which comes from {place}")))?;
    }
    match program.verify(job.inputs())? {
        Some(difference) => print(difference).and(Ok(ExitCode::FAILURE)),
        None => print(format_args!("every output on {} matches the reference", program.device()))
            .and(Ok(ExitCode::SUCCESS)),
    }
}
