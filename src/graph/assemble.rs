//! Builds a graph from primitives that come with their types and shapes, as a saved program's do.
//!
//! The file may be damaged, so each primitive is [checked](rules::check). What cannot be proved of the sizes
//! becomes a guard that each run checks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::builder::{Store, with_origins};
use super::dag::{NodeData, NodeId, Origin, Origins, Port, State};
use super::op::{Op, ScanId};
use super::{Graph, Node, rules};
use crate::error::{Place, Result, ensure, error};
use crate::tensor::{DType, Dim, Shape, Tensor};

pub(crate) struct Assembler {
    graph: Graph,
    /// The origin of a guard whose node has none.
    fallback: Arc<Origin>,
    /// The carries and elements of each scan that has not ended.
    entries: FxHashMap<ScanId, Vec<NodeId>>,
}

impl Assembler {
    /// Scans are numbered below `scans`.
    pub fn new(scans: usize) -> Self {
        let graph = Graph::new();
        graph.store().open_scans = vec![true; scans];
        let place = Place::Saved("a saved program".into());
        let fallback = Arc::new(Origin { op: "an op".into(), place, rank: 0, precision: Default::default() });
        Self { graph, fallback, entries: FxHashMap::default() }
    }

    pub fn finish(self) -> Graph {
        self.graph
    }

    /// Adds an input, which with an initial value is a state.
    pub fn input(&mut self, port: Port, initial: Option<Tensor>) -> Result<()> {
        let Port { name, dtype, shape, pinned, default } = port;
        let fits = |value: &Tensor| (value.dtype(), Shape::from(value.shape())) == (dtype, shape.clone());
        ensure!(initial.iter().all(fits), Format, "the state {name:?} differs from its initial value");
        with_origins([self.fallback.clone()].into(), || self.graph.require_sizes(&shape))?;
        let input = self.graph.add_input(&name, dtype, shape)?;
        let dag = &mut self.graph.store().dag;
        (dag.inputs[input].pinned, dag.inputs[input].default) = (pinned, default);
        dag.states.extend(initial.map(|initial| State { input, initial, output: None, spread: None }));
        Ok(())
    }

    pub fn require(&mut self, smaller: Dim, larger: Dim, message: &str, origin: Arc<Origin>) -> Result<()> {
        with_origins([origin].into(), || self.graph.require(smaller, larger, || message.into()))
    }

    /// Adds a node. Nodes are numbered in the order that they are added.
    pub fn node(
        &mut self,
        op: Op,
        operands: &[usize],
        dtype: DType,
        shape: Shape,
        origins: Origins,
    ) -> Result<()> {
        let operands = operands.iter().map(|&number| self.earlier(number)).collect::<Result<Vec<_>>>()?;
        let message = || format!("{op:?} of {operands:?} cannot give {dtype}{shape}");
        let ids: Vec<_> = operands.iter().map(|operand| operand.id).collect();
        let node = self.graph.store().dag.node(op.clone(), &ids, dtype, shape.clone(), Origins::new());
        let guards = rules::check(&self.graph.store().dag, &node);
        let guards = guards.filter(|_| self.is_well_scoped(&node));
        let mut guards = guards.ok_or_else(|| error!(Format, "{}", message()))?;
        guards.extend(shape.iter().map(|&size| (Dim::ZERO, size)));
        with_origins([origins.first().unwrap_or(&self.fallback).clone()].into(), || {
            guards.into_iter().try_for_each(|(smaller, larger)| self.graph.require(smaller, larger, message))
        })?;

        let id = with_origins(origins, || self.graph.push(op.clone(), &operands, dtype, shape))?.id;
        self.graph.check()?;
        match op {
            Op::Carry { scan, .. } | Op::Element(scan) => self.entries.entry(scan).or_default().push(id),
            Op::Scan { scan, .. } => self.graph.store().open_scans[scan] = false,
            Op::Input(input) => {
                let name = self.graph.store().dag.inputs[input].name.clone();
                self.graph.name(&name, id);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn output(&mut self, name: &str, node: usize) -> Result<()> {
        self.graph.output(name, self.result(node)?);
        self.graph.check()
    }

    /// Gives the state that is the input with this number its next value.
    pub fn assign(&mut self, input: usize, node: usize) -> Result<()> {
        let (node, port) = (self.result(node)?, self.graph.store().dag.inputs[input].clone());
        let Port { name, dtype, shape, .. } = port;
        ensure!(
            (node.dtype(), node.shape()) == (dtype, shape),
            Format,
            "the state {name:?} cannot take {node:?}"
        );
        self.graph.store().assignments.insert(input, node.id);
        Ok(())
    }

    fn earlier(&self, number: usize) -> Result<Node<'_>> {
        ensure!(number < self.graph.store().dag.len(), Format, "there is no earlier node {number}");
        Ok(self.graph.at(NodeId::new(number)))
    }

    /// A node that has one value in a run.
    fn result(&self, number: usize) -> Result<Node<'_>> {
        let node = self.earlier(number)?;
        let is_value = node.read(|node| node.scopes.is_empty() && !node.op.has_results());
        ensure!(is_value, Format, "node {number} is a scan or in one, so it cannot be a result");
        Ok(node)
    }

    /// Whether a node keeps to the nesting of scans, which the builder guarantees by construction.
    fn is_well_scoped(&self, node: &NodeData) -> bool {
        let Store { dag, open_scans, .. } = &*self.graph.store();
        // Whether `scan` is open, and the operands are in no scan from `inner` on.
        let is_within = |scan: ScanId, inner: ScanId| {
            open_scans.get(scan) == Some(&true)
                && node.operands.iter().all(|&id| dag[id].scope().is_none_or(|it| it < inner))
        };
        match node.op {
            Op::Carry { scan, .. } | Op::Element(scan) => is_within(scan, scan),
            Op::Scan { scan, steps, carries } => {
                let belongs = |&id: &NodeId| match dag[id].op {
                    Op::Carry { slot, .. } => slot < carries && node.operands[slot] == id,
                    _ => dag[dag[id].operands[0]].shape[0] == steps,
                };
                is_within(scan, scan.saturating_add(1))
                    && self.entries.get(&scan).into_iter().flatten().all(belongs)
            }
            _ => true,
        }
    }
}
