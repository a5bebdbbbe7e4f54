//! Sorts a graph's nodes so that each comes after those whose outputs it reads.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::proto;
use crate::error::{Result, bail, ensure};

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
    let (mut readers, mut waiting) = (vec![Vec::new(); nodes.len()], vec![0_usize; nodes.len()]);
    for (number, node) in nodes.iter().enumerate() {
        for &producer in reads(node).into_iter().filter_map(|name| producers.get(name)) {
            readers[producer].push(number);
            waiting[number] += 1;
        }
    }
    let mut ready: BinaryHeap<_> =
        (0..nodes.len()).filter(|&number| waiting[number] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(number)) = ready.pop() {
        order.push(&nodes[number]);
        for &reader in &readers[number] {
            waiting[reader] -= 1;
            ready.extend((waiting[reader] == 0).then_some(Reverse(reader)));
        }
    }
    if let Some(stuck) = waiting.iter().position(|&count| count > 0) {
        bail!(Format, "the nodes form a cycle, which node {:?} is in or after", nodes[stuck].label());
    }
    Ok(order)
}

/// A node's inputs, and what its subgraphs take from around them. The decoder bounds their nesting.
fn reads(node: &proto::Node) -> Vec<&str> {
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
