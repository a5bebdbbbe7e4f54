//! Sorts a graph's nodes so that each comes after those whose outputs it reads.

use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::{FxHashMap, FxHashSet};

use super::proto;
use crate::error::{Result, ensure, error};

/// The nodes, in the file's own order as far as that is a valid one.
pub fn sorted(graph: &proto::Graph) -> Result<Vec<&proto::Node>> {
    let nodes = &graph.nodes;
    let mut producers = FxHashMap::default();
    for (number, node) in nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            ensure!(
                producers.insert(&name[..], number).is_none(),
                Format,
                "two nodes give the value {name:?}"
            );
        }
    }
    let mut dependencies = DiGraph::<&proto::Node, ()>::with_capacity(nodes.len(), 2 * nodes.len());
    nodes.iter().for_each(|node| _ = dependencies.add_node(node));
    for (number, node) in nodes.iter().enumerate() {
        for &producer in reads(node).into_iter().filter_map(|name| producers.get(name)) {
            dependencies.add_edge(NodeIndex::new(number), NodeIndex::new(producer), ());
        }
    }
    // The edges point at producers, so the reversed result is a postorder, which leaves a sorted file as it is.
    let order = toposort(&dependencies, None).map_err(|cycle| {
        error!(Format, "the nodes form a cycle, which node {:?} is in", dependencies[cycle.node_id()].label())
    })?;
    Ok(order.into_iter().rev().map(|id| dependencies[id]).collect())
}

/// A node's inputs, and what its subgraphs take from around them. The decoder bounds their nesting.
pub fn reads(node: &proto::Node) -> Vec<&str> {
    let mut names: Vec<&str> = node.inputs.iter().map(String::as_str).collect();
    for graph in node.subgraphs() {
        let own: FxHashSet<&str> = (graph.nodes.iter().flat_map(|node| &node.outputs))
            .chain(graph.initializers.iter().map(|tensor| &tensor.name))
            .chain(graph.inputs.iter().map(|input| &input.name))
            .map(String::as_str)
            .collect();
        let used =
            graph.nodes.iter().flat_map(reads).chain(graph.outputs.iter().map(|output| &output.name[..]));
        names.extend(used.filter(|name| !own.contains(name)));
    }
    names
}
