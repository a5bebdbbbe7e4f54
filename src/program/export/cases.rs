//! The self-test's cases: inputs, and the outputs that the CPU back end gives for them.
//!
//! `c/test.c` describes the layout.

use super::folder::File;
use crate::device::Device;
use crate::error::{Result, bail, ensure};
use crate::graph::samples;
use crate::program::run::States;
use crate::program::signature::Signature;
use crate::program::verify::Tolerance;
use crate::program::{Inputs, Options, Program, Source};
use crate::tensor::{Location, Sizes, Tensors};

/// Made-up inputs have the first two of these sizes that the graph can take.
const TRIED_SIZES: [i64; 7] = [1, 3, 8, 16, 32, 64, 256];
const MADE_UP_CASES: usize = 2;

pub(super) fn write(program: &Program, given: Vec<Inputs<'_>>, file: &mut File) -> Result<()> {
    let _stage = tracing::info_span!("running the self-test's cases").entered();
    let source = &program.0.source;
    let options = Options { targets: Vec::new(), ..source.options.clone() }.winograd(false);
    let oracle = Program::new(Source::new(source.dag()?, options)?, &Device::cpu())?;
    if !given.is_empty() {
        return write_cases(&oracle, given, file).map_err(|error| error.within("the self-test"));
    }
    let made_up = made_up(&oracle.0.signature)?;
    let cases = made_up.iter().map(|tensors| tensors.iter().collect()).collect();
    write_cases(&oracle, cases, file)
        .map_err(|error| error.within("the self-test needs inputs of yours, as made-up ones failed"))
}

fn write_cases(oracle: &Program, cases: Vec<Inputs<'_>>, file: &mut File) -> Result<()> {
    let (compiled, signature) = (&oracle.0, &oracle.0.signature);
    file.put(&(cases.len() as i64).to_le_bytes())?;
    for inputs in cases {
        let mut states = States::new();
        let (values, sizes) = signature.bind(inputs.clone(), &states, &compiled.device)?;
        for size in signature.env.0.keys().filter_map(|name| sizes.get(name)) {
            file.put(&size.to_le_bytes())?;
        }
        for value in &values {
            let Location::Host(bytes) = value.location() else {
                bail!(Internal, "an input is not on the host")
            };
            file.put(bytes)?;
        }
        let outputs = compiled.run(inputs, None, &mut states)?;
        for output in outputs.tensors.iter().chain(signature.assigned().map(|name| &states[name])) {
            let Tolerance { relative, absolute } = Tolerance::of(output, compiled.source.options.precision)?;
            file.put([relative, absolute].map(f64::to_le_bytes).as_flattened())?;
            file.put(output.bytes()?)?;
        }
    }
    Ok(())
}

fn made_up(signature: &Signature) -> Result<Vec<Tensors>> {
    let mut chosen: Vec<Sizes> = Vec::new();
    for size in TRIED_SIZES {
        let sizes = signature.env.0.iter().map(|(name, range)| {
            let raised = if size < *range.start() { range.start().saturating_add(size - 1) } else { size };
            (&**name, raised.min(*range.end()) as usize)
        });
        let is_whole = |sizes: &Sizes| signature.outputs.iter().all(|port| sizes.shape(&port.shape).is_ok());
        let sizes = signature.given_sizes(sizes).ok();
        chosen.extend(sizes.filter(|sizes| is_whole(sizes) && !chosen.contains(sizes)));
    }
    ensure!(
        !chosen.is_empty(),
        Input,
        "the self-test needs inputs of yours, as the graph takes no size that was tried"
    );
    let mut seed = 0;
    chosen.iter().take(MADE_UP_CASES).map(|sizes| samples(&signature.inputs, sizes, &mut seed)).collect()
}
