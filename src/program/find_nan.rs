//! Tracing a NaN in a result back to the op that made it.

use super::run::States;
use super::{Inputs, Options, Program, Source};
use crate::device::Device;
use crate::error::Result;
use crate::graph::{Graph, NodeId, Op};
use crate::optimize::segment;

impl Program {
    /// If an output or a new state holds a NaN, says which op made it from operands that had none, or which input brought it.
    /// A NaN that reaches no result is ignored.
    ///
    /// It runs the graph on the CPU, from its initial states. A scan, a branch or a loop is named as a whole.
    ///
    /// ```
    /// # use fusegraph::{DType, Device, Graph, Options};
    /// let graph = Graph::new();
    /// graph.output("y", (graph.input("x", DType::F32, ()) - 1.0).sqrt().exp());
    /// let program = graph.compile(&Device::cpu(), Options::new())?;
    /// assert!(program.find_nan([("x", 0.0)])?.is_some_and(|place| place.starts_with("sqrt at ")));
    /// assert_eq!(program.find_nan([("x", 2.0)])?, None);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn find_nan<'a>(&self, inputs: impl Into<Inputs<'a>>) -> Result<Option<String>> {
        let dag = self.0.source.dag()?;
        let is_watched = |&id: &NodeId| dag[id].dtype.is_float() && dag[id].scopes.is_empty();
        let watched = Vec::from_iter(dag.needed(0, &dag.output_ids(), &[]).into_iter().filter(is_watched));
        if watched.is_empty() {
            return Ok(None);
        }
        let graph = Graph::from_dag(dag.clone());
        let flags =
            graph.stack(0, watched.iter().map(|&id| graph.at(id).is_nan().cast(crate::DType::U8).max(..))).id;
        let mut probe = graph.into_dag()?;
        probe.states.iter_mut().for_each(|state| state.output = None);
        (probe.outputs, probe.fallbacks) = (vec![("flags".into(), flags)], Vec::new());
        let options = Options { targets: Vec::new(), ..self.0.source.options.clone() };
        let probe = Self::new(Source::new(segment(probe), options)?, &Device::cpu())?;
        let flags = probe.0.run(inputs.into(), None, &mut States::new())?.get("flags")?.to_vec::<u8>()?;

        let has_nan = |id: &NodeId| watched.binary_search(id).is_ok_and(|at| flags[at] != 0);
        let source = |&id: &NodeId| match dag[id].op {
            Op::Result(_) => dag.needed(0, &dag[id].operands, &[]).into_iter().rfind(has_nan),
            _ => dag[id].operands.iter().copied().find(has_nan),
        };
        let Some(first) = std::iter::successors(dag.output_ids().into_iter().find(has_nan), source).last()
        else {
            return Ok(None);
        };
        Ok(Some(match (&dag[first].op, dag[first].origins.first()) {
            (&Op::Input(input), _) => format!("the input or state {:?}", dag.inputs[input].name),
            (_, Some(origin)) => origin.to_string(),
            (_, None) => "the kernels between two host ops".into(),
        }))
    }
}
