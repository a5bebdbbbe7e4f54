//! The versions of a model's graph.
//!
//! The *usual* one assumes what nearly always holds, each under a guard: that axes with one name are equal, that two
//! named sizes which meet are equal, and that inputs are not so small that a size such as `length - 1` is negative.
//! That is what lets it fuse. Runs that break a guard get a [fallback](Fallback), which is imported only then.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cache::Plan;
use super::call::Context;
use super::inputs::Inputs;
use super::tensors::{Decoded, Files};
use super::walk::Walk;
use super::{Onnx, proto};
use crate::device::FileMemory;
use crate::error::{Result, bail};
use crate::graph::{Fallback, Graph};

/// The last version of the standard that the operators follow.
const NEWEST_OPSET: i64 = 29;
/// From this version of the file format on, an initializer that is listed as an input is a default.
const DEFAULTS_SINCE: i64 = 4;
/// Of this many guesses, each has a version in which it alone is reversed.
const MAX_REVERSED: usize = 8;
/// Up to this many guesses have a version for every combination.
const MAX_COMBINED: usize = 3;

/// A choice that decides a rank: an `If`'s branch, or whether a `Squeeze` removes an axis. The number tells it from
/// the model's others.
pub type Guess = (usize, bool);

/// What one version of the graph assumes.
#[derive(Clone, Default)]
pub struct Version {
    /// It assumes nothing of sizes.
    is_general: bool,
    /// Runs may override the defaults of inputs, so those are not constants.
    pub has_defaults: bool,
    /// The guesses that it makes the other way.
    reversed: Vec<Guess>,
}

impl Version {
    pub fn forced(&self, choice: usize) -> Option<bool> {
        self.reversed.iter().find(|guess| guess.0 == choice).map(|guess| !guess.1)
    }
}

/// The sets of guesses that get a version, the likeliest first.
fn reversals(guesses: &[Guess]) -> Vec<Vec<Guess>> {
    if guesses.len() > MAX_COMBINED {
        return guesses
            .iter()
            .take(MAX_REVERSED)
            .map(|&guess| vec![guess])
            .chain([guesses.to_vec()])
            .collect();
    }
    let subset =
        |bits: usize| (0..guesses.len()).filter(|at| bits >> at & 1 == 1).map(|at| guesses[at]).collect();
    (1..1 << guesses.len()).map(subset).collect()
}

struct Source {
    main: proto::Graph,
    opset: Option<i64>,
    options: Onnx,
    folder: Option<PathBuf>,
    file: Option<FileMemory>,
    decoded: Decoded,
    cache: Option<Plan>,
}

pub fn import(
    model: proto::Model,
    folder: Option<&Path>,
    file: Option<FileMemory>,
    options: Onnx,
) -> Result<Graph> {
    // A model of functions alone may leave it to them to import the standard's operators.
    let version = |opsets: &[proto::Opset]| {
        opsets.iter().filter(|opset| proto::is_standard(&opset.domain)).map(|opset| opset.version).max()
    };
    let opset = version(&model.opsets)
        .or_else(|| model.functions.iter().find_map(|function| version(&function.opsets)));
    if let Some(opset) = opset.filter(|&opset| opset > NEWEST_OPSET) {
        tracing::warn!("the model is of opset {opset}, and is read as one of opset {NEWEST_OPSET}");
    }
    let Some(main) = model.graph else { bail!(Format, "not an ONNX model: it has no graph") };
    let has_defaults = model.ir_version >= DEFAULTS_SINCE && main.true_inputs().len() < main.inputs.len();
    let (folder, decoded) = (folder.map(Into::into), Decoded::default());
    let mut source = Source { main, opset, options, folder, file, decoded, cache: None };
    let (graph, guesses) = source.build(&Version::default())?;
    if let Some(capacity) = source.options.capacity {
        let plan = source.cache.insert(Plan::new(&graph, capacity)?);
        source.options.dims.extend(plan.batch.take());
        return source.build(&Version::default()).map(|(graph, _)| graph);
    }

    let assumes_sizes =
        !graph.store().dag.guards.is_empty() || Inputs::new(&source.main, &source.options)?.repeat_a_name();
    let sets = [vec![Vec::new()], reversals(&guesses)].concat();
    let with = |has_defaults| {
        sets.iter().cloned().map(move |reversed| Version { is_general: true, has_defaults, reversed })
    };
    let versions = with(false).skip(usize::from(!assumes_sizes)).chain(with(true).filter(|_| has_defaults));
    source.decoded.release(&mut source.main);
    let source = Arc::new(source);
    let fallback = |version: Version| -> Fallback {
        let source = source.clone();
        Arc::new(move || source.build(&version).map(|(graph, _)| graph))
    };
    graph.set_fallbacks(versions.map(fallback).collect());
    Ok(graph)
}

impl Source {
    /// The graph, and its guesses. It starts again for as long as there is more to pin.
    fn build(&self, version: &Version) -> Result<(Graph, Vec<Guess>)> {
        let mut inputs = Inputs::new(&self.main, &self.options)?;
        let files = &Files::new(self.folder.as_deref(), self.file.clone());
        loop {
            let graph = if version.is_general { Graph::general() } else { Graph::new() };
            let (wanted_pins, evaluator, squeezes, nibbles, steps, caches) = Default::default();
            let (opset, decoded) = (self.opset, &self.decoded);
            let context = Context {
                graph: &graph,
                version,
                opset,
                operators: &self.options.operators,
                files,
                decoded,
                wanted_pins,
                evaluator,
                squeezes,
                nibbles,
                steps,
                caches,
            };
            let mut walk = Walk::new(&context);
            let built = walk.main(&self.main, &inputs, self.cache.as_ref());
            let branches = walk.assumed.iter().map(|it| (it.node, it.side));
            let guesses =
                branches.chain(context.squeezes.take().into_iter().map(|choice| (choice, false))).collect();
            // A default that the model cannot be loaded without stays a constant.
            if !inputs.pin(context.wanted_pins.take(), version.has_defaults && built.is_err()) {
                return built.map(|()| (graph, guesses));
            }
        }
    }
}
