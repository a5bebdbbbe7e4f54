//! Regions: runs of nodes and guards that are built in the graph like any others, and then move to a body.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::builder::with_origins;
use super::dag::{Dag, Guard, NodeData, NodeId};
use super::gradient::RuleKind;
use super::op::{Op, ScanId};
use super::{Graph, Node};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Dim, Shape};

/// The maximum number of branches and loops that lie one within another. Later stages recurse over them.
pub(crate) const MAX_DEPTH: usize = 32;

/// What a graph knows of its regions and its derived sizes.
#[derive(Default)]
pub(super) struct Regions {
    pub(super) depth: usize,
    /// The nodes of the regions that have ended, in order.
    ended: Vec<Range<usize>>,
    /// Each derived size, with how many nodes there were when it was made.
    derived: FxHashMap<Arc<str>, usize>,
}

impl Regions {
    /// Refuses a node that only its region may compute, as its guards have gone with that.
    pub(super) fn require_usable(&self, dag: &Dag, id: NodeId) -> Result<()> {
        let after = self.ended.partition_point(|range| range.end <= id.index());
        let has_ended = self.ended.get(after).is_some_and(|range| range.contains(&id.index()));
        let is_leaf = matches!(dag[id].op, Op::Input(_) | Op::Constant(_) | Op::Literal(_));
        ensure!(
            !has_ended || is_leaf,
            Graph,
            "a value from a branch or a loop is used outside it; return it instead"
        );
        Ok(())
    }
}

/// Dropping it gives up its nodes and its guards.
pub(crate) struct Region<'g> {
    graph: &'g Graph,
    start: usize,
    first_guard: usize,
}

impl Graph {
    pub(crate) fn open_region(&self) -> Result<Region<'_>> {
        let mut store = self.store();
        ensure!(
            store.regions.depth < MAX_DEPTH,
            Unsupported,
            "branches and loops are nested more than {MAX_DEPTH} deep"
        );
        store.regions.depth += 1;
        Ok(Region { graph: self, start: store.dag.len(), first_guard: store.dag.guards.len() })
    }

    /// Whether a node is outside every region that has ended.
    pub(crate) fn is_usable(&self, node: Node<'_>) -> bool {
        self.store().require_usable(node.id).is_ok()
    }

    /// Takes back the guards from this number on.
    pub(crate) fn take_guards(&self, first: usize) -> Vec<Guard> {
        let mut store = self.store();
        let first = first.min(store.dag.guards.len());
        let guards = store.dag.guards.split_off(first);
        guards.iter().for_each(|guard| _ = store.required.remove(&(guard.smaller, guard.larger)));
        guards
    }

    /// A new derived size, named after `what`.
    pub(super) fn derive(&self, what: &str) -> Dim {
        let store = &mut *self.store();
        let mut names = (store.regions.derived.len()..).map(|number| Arc::from(format!("{what}#{number}")));
        let name =
            names.find(|name| !store.regions.derived.contains_key(name)).expect("the names have no end");
        store.regions.derived.insert(name.clone(), store.dag.len());
        Dim::named(&name)
    }

    /// The size that stands here for another graph's derived one. It keeps its name if that is free.
    pub(super) fn adopt_derived(&self, name: &Arc<str>) -> Dim {
        if self.store().regions.derived.contains_key(name) {
            return self.derive(name);
        }
        let store = &mut *self.store();
        store.regions.derived.insert(name.clone(), store.dag.len());
        Dim::named(name)
    }

    /// Whether `size` depends on a size that was derived when the graph had `start` nodes, or later.
    pub(crate) fn is_derived_since(&self, size: Dim, start: usize) -> bool {
        let derived = &self.store().regions.derived;
        size.names().iter().any(|name| derived.get(name).is_some_and(|&made| made >= start))
    }

    /// Takes over another graph's guards.
    pub(super) fn require_all(&self, guards: &[Guard]) -> Result<()> {
        guards.iter().try_for_each(|Guard { smaller, larger, message, origin }| {
            with_origins([origin.clone()].into(), || self.require(*smaller, *larger, || message.to_string()))
        })
    }

    /// Builds a copy of `body` on `arguments`, and gives its outputs.
    pub(super) fn inline<'g>(&'g self, body: &Dag, arguments: &[Node<'g>]) -> Result<Vec<Node<'g>>> {
        self.require_all(&body.guards)?;
        let (mut copies, mut nodes) = (FxHashMap::default(), Vec::new());
        for id in body.ids() {
            match body[id].op {
                Op::Input(input) => _ = copies.insert(id, arguments[input]),
                _ => nodes.push((id, body[id].clone())),
            }
        }
        self.copy_nodes(nodes, 0, &mut copies)?;
        Ok(body.outputs.iter().map(|(_, id)| copies[id]).collect())
    }

    /// Builds a copy of each of `nodes` and adds it to `copies`. An operand that has no copy is read as it is.
    /// Their scans from `first_scan` on become new scans, and a copy is detached if the node's `original` is.
    pub(super) fn copy_nodes<'g>(
        &'g self,
        nodes: Vec<(NodeId, NodeData)>,
        first_scan: ScanId,
        copies: &mut FxHashMap<NodeId, Node<'g>>,
    ) -> Result<()> {
        let scans = nodes.iter().filter_map(|(_, node)| match node.op {
            Op::Scan { scan, .. } if scan >= first_scan => Some(scan),
            _ => None,
        });
        let scans: FxHashMap<_, _> =
            BTreeSet::from_iter(scans).into_iter().map(|scan| (scan, self.open_scan())).collect();
        for (id, NodeData { mut op, operands, dtype, shape, origins, original, .. }) in nodes {
            if let Op::Carry { scan, .. } | Op::Element(scan) | Op::Scan { scan, .. } = &mut op {
                *scan = scans.get(scan).copied().unwrap_or(*scan);
            }
            let operands: Vec<_> =
                operands.iter().map(|id| copies.get(id).copied().unwrap_or(self.at(*id))).collect();
            let copy = with_origins(origins, || self.push(op, &operands, dtype, shape))?;
            let store = &mut *self.store();
            if original.is_some_and(|original| store.detached.contains(&original)) {
                store.detached.insert(copy.id);
            }
            let rule = original.and_then(|original| store.gradients.get(&original));
            let is_users = rule.is_some_and(|rule| matches!(rule.kind, RuleKind::Body(..)));
            ensure!(!is_users, Unsupported, "a gradient of your own inside a branch, a scan or `recompute`");
            copies.insert(id, copy);
        }
        scans.into_values().for_each(|scan| self.store().open_scans[scan] = false);
        Ok(())
    }
}

impl<'g> Region<'g> {
    /// A value that the body is given.
    pub fn parameter(&self, dtype: DType, shape: Shape) -> Result<Node<'g>> {
        self.graph.push(Op::Parameter, &[], dtype, shape)
    }

    /// Whether `size` has a value only inside the region.
    pub fn is_local(&self, size: Dim) -> bool {
        self.graph.is_derived_since(size, self.start)
    }

    pub fn has_host_ops(&self) -> bool {
        let dag = &self.graph.store().dag;
        dag.ids().skip(self.start).any(|id| matches!(dag[id].op, Op::Host(_)))
    }

    /// The body that computes `outputs`, and the nodes from outside that it reads after its `parameters`.
    pub fn close(self, parameters: &[Node<'g>], outputs: &[Node<'g>]) -> Result<(Arc<Dag>, Vec<Node<'g>>)> {
        self.graph.check()?;
        let ids = |nodes: &[Node<'g>]| {
            nodes.iter().map(|&node| Ok(self.graph.own(node)?.id)).collect::<Result<Vec<_>>>()
        };
        let (parameters, outputs, guards) =
            (ids(parameters)?, ids(outputs)?, self.graph.take_guards(self.first_guard));
        let store = self.graph.store();
        let dag = &store.dag;
        outputs.iter().try_for_each(|&id| store.regions.require_usable(dag, id))?;
        let mut inside = dag.needed(self.start, &outputs, &guards);
        // Constants stay outside, where `make_trainable` finds them.
        inside.retain(|&id| !matches!(dag[id].op, Op::Input(_) | Op::Constant(_)));
        let (mut body, captured) = dag.extract(&inside, &parameters, &outputs);
        body.guards = guards;
        let is_outside_scans = captured.iter().chain(&outputs).all(|&id| dag[id].scopes.is_empty());
        ensure!(is_outside_scans, Unsupported, "a branch or a loop cannot depend on the step of a scan");
        Ok((Arc::new(body), captured.into_iter().map(|id| self.graph.at(id)).collect()))
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        self.graph.take_guards(self.first_guard);
        let store = &mut *self.graph.store();
        let Regions { depth, ended, .. } = &mut store.regions;
        ended.truncate(ended.partition_point(|range| range.start < self.start));
        ended.push(self.start..store.dag.len());
        *depth -= 1;
    }
}
