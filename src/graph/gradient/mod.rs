//! Reverse-mode gradients, as more nodes of the same graph: they fuse like any others, and can be
//! differentiated again.

mod branch;
mod custom;
mod rules;
mod scan;

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

pub(super) use self::custom::{Rule, RuleKind};
use super::dag::NodeId;
use super::op::{Op, View};
use super::scan::listed;
use super::{Graph, Node, Nodes, Operand, with_origins};
use crate::error::{Result, ensure};
use crate::tensor::Dim;

impl Graph {
    /// The gradient of `loss`, which has one element, with respect to each of the float nodes `wrt`.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, ());
    /// graph.output("slope", graph.grad(x * x * x, x));
    /// assert_eq!(graph.run([("x", 2.0)])?.get("slope")?.item::<f32>()?, 12.0);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn grad<'g, W: Nodes<'g>>(&'g self, loss: Node<'g>, mut wrt: W) -> W {
        self.attempt("grad", || {
            ensure!(
                loss.shape().elements() == Dim::ONE,
                Graph,
                "the loss must have one element, not {loss:?}"
            );
            self.pull_back(loss, 1.0, &mut wrt)
        });
        wrt
    }

    /// The backward pass of `output` alone: given the gradient `upstream` of some loss with respect
    /// to `output`, that loss's gradient with respect to each of `wrt`.
    #[track_caller]
    pub fn backward<'g, W: Nodes<'g>>(
        &'g self,
        output: Node<'g>,
        upstream: impl Operand<'g>,
        mut wrt: W,
    ) -> W {
        self.attempt("backward", || self.pull_back(output, upstream, &mut wrt));
        wrt
    }

    fn pull_back<'g>(
        &'g self,
        output: Node<'g>,
        upstream: impl Operand<'g>,
        wrt: &mut impl Nodes<'g>,
    ) -> Result<()> {
        let variables = listed(wrt);
        for node in variables.iter().chain([&output]) {
            ensure!(self.own(*node)?.dtype().is_float(), Graph, "only floats have gradients, not {node:?}");
        }
        ensure!(
            !variables.iter().any(|node| self.store().retyped.contains(&node.id)),
            Graph,
            "a plain number that has been used as another type has no gradient: make it with `Graph::full`"
        );
        let mut pass = Backward::new(self, variables.iter().map(|node| node.id).collect());
        let first = variables.iter().map(|node| node.id).min().unwrap_or(output.id);
        pass.activate(first, output.id);
        pass.add(output, output.alike(upstream)?.expand(output.shape()));
        pass.run(first)?;
        self.replace(wrt, |_, node| Ok(pass.gradient(node)))
    }
}

impl<'g> Node<'g> {
    /// The same value, through which no gradient flows.
    #[track_caller]
    pub fn detach(self) -> Self {
        self.graph.op("detach", || {
            let copy = self.view(View::Reshape, self.shape())?;
            self.graph.store().detached.insert(copy.id);
            Ok(copy)
        })
    }
}

/// One backward pass from results back to variables.
struct Backward<'g> {
    graph: &'g Graph,
    variables: FxHashSet<NodeId>,
    /// The nodes that may depend on a variable in a way that has a gradient.
    active: FxHashSet<NodeId>,
    /// The gradient so far with respect to each node that has one.
    adjoints: BTreeMap<NodeId, Node<'g>>,
}

impl<'g> Backward<'g> {
    fn new(graph: &'g Graph, variables: FxHashSet<NodeId>) -> Self {
        Self { graph, active: variables.clone(), variables, adjoints: BTreeMap::new() }
    }

    fn activate(&mut self, first: NodeId, last: NodeId) {
        let store = self.graph.store();
        for id in (first.index()..=last.index()).map(NodeId::new) {
            let node = &store.dag[id];
            // A carry depends on later nodes, so it is taken to depend on anything.
            let sources = store.gradients.get(&id).map_or(&node.operands[..], |rule| &rule.inputs);
            let depends =
                matches!(node.op, Op::Carry { .. }) || sources.iter().any(|it| self.active.contains(it));
            if depends && (node.dtype.is_float() || node.op.has_results()) && !store.detached.contains(&id) {
                self.active.insert(id);
            }
        }
    }

    fn add(&mut self, node: Node<'g>, gradient: Node<'g>) {
        if self.active.contains(&node.id) {
            self.adjoints.entry(node.id).and_modify(|sum| *sum = *sum + gradient).or_insert(gradient);
        }
    }

    fn gradient(&self, node: Node<'g>) -> Node<'g> {
        self.adjoints.get(&node.id).copied().unwrap_or_else(|| zeros_like(node))
    }

    /// Hands each gradient on to the node's operands, from the last node down to `first`.
    fn run(&mut self, first: NodeId) -> Result<()> {
        let mut end = NodeId::end();
        while let Some((&id, &gradient)) = self.adjoints.range(first..end).next_back() {
            // The rules rely on shapes, which the result of a failed op lacks.
            self.graph.check()?;
            end = id;
            let node = self.graph.at(id);
            let origins =
                node.read(|node| node.origins.iter().take(1).map(|origin| origin.of_gradient()).collect());
            with_origins(origins, || self.step(node, gradient, first))?;
        }
        Ok(())
    }

    fn step(&mut self, node: Node<'g>, gradient: Node<'g>, first: NodeId) -> Result<()> {
        if self.graph.store().detached.contains(&node.id) {
            return Ok(());
        }
        let rule = self.graph.store().gradients.get(&node.id).cloned();
        if let Some(rule) = rule {
            return self.through_rule(rule, gradient);
        }
        match node.primitive() {
            // A scan or a branch is differentiated once all its results have their gradients.
            Op::Result(_) => drop(self.adjoints.insert(node.operand(0).id, gradient)),
            Op::Scan { .. } => self.through_scan(node)?,
            Op::Host(host) => self.through_host(node, &host)?,
            Op::Concat(axis) => rules::concat(axis, node, gradient)?
                .into_iter()
                .for_each(|(piece, part)| self.add(piece, part)),
            _ => {
                for number in 0..node.read(|node| node.operands.len()) {
                    let operand = node.operand(number);
                    if self.active.contains(&operand.id) {
                        let may_skip = operand.id >= first && !self.variables.contains(&operand.id);
                        let (target, part) = rules::operand_gradient(node, number, gradient, may_skip)?;
                        part.into_iter().for_each(|part| self.add(target, part));
                    }
                }
            }
        }
        Ok(())
    }
}

fn zeros_like(node: Node<'_>) -> Node<'_> {
    node.graph.full(node.dtype(), node.shape(), 0)
}
