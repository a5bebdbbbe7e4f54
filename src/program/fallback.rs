//! A program's [fallbacks](Fallback), which are built and compiled when a run first needs them.

use std::sync::OnceLock;

use super::run::States;
use super::signature::Signature;
use super::{Buffers, Compiled, Inputs, Options, Outputs, Program, Source};
use crate::error::{ErrorKind, Result};
use crate::graph::{Dag, Fallback, Port};

pub(super) struct Version {
    graph: Fallback,
    /// `None` if the model has no such version. Threads that come at once each build it, so that none waits.
    source: OnceLock<Option<(Source, Signature)>>,
    program: OnceLock<Program>,
}

impl Version {
    pub fn new(graph: &Fallback) -> Self {
        Self { graph: graph.clone(), source: OnceLock::new(), program: OnceLock::new() }
    }

    /// Runs this version, unless it refuses the inputs too.
    pub fn run(
        &self,
        first: &Compiled,
        inputs: &Inputs<'_>,
        buffers: &mut Option<Buffers<'_>>,
    ) -> Option<Result<Outputs>> {
        let device = &first.device;
        let build = || {
            let (dag, options) = snapshot(&self.graph, first).ok()?;
            let signature = Signature::of(&dag, &options.env).ok()?;
            Some((Source::new(dag, options).ok()?, signature))
        };
        if self.source.get().is_none() {
            _ = self.source.set(build());
        }
        let (source, signature) = self.source.get()?.as_ref()?;
        signature.bind(inputs.clone(), &States::new(), device).ok()?;
        let compile = || {
            tracing::info!(
                "compiling another version of the model, as these inputs break a guard of the usual one"
            );
            Program::new(source.clone(), device).inspect(|program| _ = self.program.set(program.clone()))
        };
        let (program, had_buffers) =
            (self.program.get().cloned().map_or_else(compile, Ok), buffers.is_some());
        match program
            .and_then(|program| program.0.run_timed(inputs.clone(), buffers, &mut States::new(), None))
        {
            Err(error) if error.kind() == ErrorKind::Input && buffers.is_some() == had_buffers => None,
            outcome => Some(outcome),
        }
    }

    pub fn compilations(&self) -> usize {
        self.program.get().map_or(0, Program::compilations)
    }
}

/// A fallback's graph, and its options: those of the first version, with nothing ahead of time.
pub(super) fn snapshot(graph: &Fallback, first: &Compiled) -> Result<(Dag, Options)> {
    let options = Options { targets: Vec::new(), tune: false, ..first.source.options.clone() };
    let options = options.outputs(first.signature.outputs.iter().map(Port::name));
    Ok((graph()?.snapshot(&options)?, options))
}
