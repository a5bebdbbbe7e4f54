//! Whole runs as CUDA graphs: every call of every stream and every step of every loop, in one launch.
//!
//! A graph holds its calls' arguments, and so the addresses of one run. For a run whose buffers are
//! elsewhere, the calls that see those buffers are given new arguments, and the rest stays.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::binding::{Addresses, PlacedRun};
use super::health::Switch;
use crate::backend::recent::Recent;
use crate::device::cuda::{CudaGraph, Dispatch, GraphBuilder};
use crate::error::{ErrorKind, Result};

/// Runs with this many calls get a CUDA graph: fewer gain nothing, and more take much memory.
const GRAPH_CALLS: RangeInclusive<usize> = 2..=16_384;
/// The maximum number of sets of sizes that are remembered.
const REMEMBERED_SIZES: usize = 8;
/// With two graphs, runs that alternate between two sets of buffers, as a session's states do, change none.
const GRAPHS_FOR_EACH: usize = 2;

/// Recent sizes, each with its graphs, of which the latest is at the back.
#[derive(Default)]
pub(super) struct Replays(Recent<VecDeque<Graph>, REMEMBERED_SIZES>);

/// A CUDA graph, and the addresses that are in it.
type Graph = (Addresses, CudaGraph);

impl Replays {
    /// The graph of a run, unless its sizes are new, it is not worth one, or the driver cannot make one.
    pub fn prepare(&mut self, run: PlacedRun<'_>) -> Result<Option<&CudaGraph>> {
        let PlacedRun { gpu, binding, addresses, .. } = run;
        if !GRAPH_CALLS.contains(&binding.call_count) || !Switch::Graphs.is_on(gpu)? {
            return Ok(None);
        }
        if self.0.get(&binding.sizes).is_none() {
            self.0.insert(&binding.sizes, VecDeque::new());
            return Ok(None);
        }
        let graphs = self.0.latest().expect("these sizes were used last");
        let same = graphs.iter().position(|(recorded, _)| recorded == addresses);
        let graph =
            match same.or((graphs.len() == GRAPHS_FOR_EACH).then_some(0)).and_then(|it| graphs.remove(it)) {
                Some((_, cuda_graph)) if same.is_some() => Some(cuda_graph),
                Some((_, cuda_graph)) => match update_graph(cuda_graph, run) {
                    Ok(cuda_graph) => Some(cuda_graph),
                    Err(why) => Switch::Graphs.give_up(gpu, why).map(|()| None)?,
                },
                None => build_any_graph(run)?,
            };
        let Some(graph) = graph else { return Ok(None) };
        graphs.push_back((addresses.clone(), graph));
        Ok(graphs.back().map(|(_, cuda_graph)| cuda_graph))
    }
}

/// A graph with programmatic edges. If the driver refuses that, one without, and then none.
fn build_any_graph(run: PlacedRun<'_>) -> Result<Option<CudaGraph>> {
    let PlacedRun { gpu, plan, .. } = run;
    while Switch::Graphs.is_on(gpu)? {
        let pdl = plan.functions.iter().any(|function| function.pdl) && Switch::Pdl.is_on(gpu)?;
        match build_graph(run, pdl) {
            Ok(cuda_graph) => return Ok(Some(cuda_graph)),
            Err(why) if why.kind() == ErrorKind::OutOfMemory => break,
            Err(why) => if pdl { Switch::Pdl } else { Switch::Graphs }.give_up(gpu, why)?,
        }
    }
    Ok(None)
}

fn build_graph(run: PlacedRun<'_>, pdl: bool) -> Result<CudaGraph> {
    let PlacedRun { gpu, plan, binding, .. } = run;
    let _span = tracing::debug_span!("build_graph", calls = binding.call_count).entered();
    let mut builder = GraphBuilder::new(gpu)?;
    // The calls that must end before each stream goes on, and before each task counts as ended.
    // There may be several, as a task that makes no call passes on all that it waits for.
    let mut fronts = vec![SmallVec::<[usize; 4]>::new(); plan.run.streams];
    let mut ends = Vec::<SmallVec<[usize; 4]>>::with_capacity(plan.run.tasks.len());
    for task in &plan.run.tasks {
        let front = &mut fronts[task.stream];
        front.extend(task.waits.iter().flat_map(|&earlier| ends[earlier].iter().copied()));
        front.sort_unstable();
        front.dedup();
        run.calls(task, &mut |_, call| {
            *front = smallvec::smallvec![builder.add(Dispatch { pdl: pdl && call.pdl, ..call }, front)?];
            Ok(())
        })?;
        ends.push(front.clone());
    }
    builder.finish()
}

fn update_graph(mut cuda_graph: CudaGraph, run: PlacedRun<'_>) -> Result<CudaGraph> {
    let _span = tracing::debug_span!("update_graph").entered();
    let mut number = 0;
    for task in &run.plan.run.tasks {
        run.calls(task, &mut |_, call| {
            number += 1;
            cuda_graph.update(number - 1, call)
        })?;
    }
    Ok(cuda_graph)
}
