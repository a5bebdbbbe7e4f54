//! Gradients that do not follow from the primitives: a user's own, attention's, and recomputation.

use std::sync::Arc;

use super::Backward;
use crate::error::{Result, ensure};
use crate::graph::composite::Chunked;
use crate::graph::scan::listed;
use crate::graph::{Dag, Graph, Node, NodeId, Nodes, Op, Origins, Scan, View, with_origins};

/// How a node hands its gradient to `inputs`, in place of its operands.
#[derive(Clone)]
pub(in crate::graph) struct Rule {
    pub inputs: Vec<NodeId>,
    pub kind: RuleKind,
}

#[derive(Clone)]
pub(in crate::graph) enum RuleKind {
    /// A body from the node's gradient and some captured nodes to the inputs' gradients.
    Body(Arc<Dag>, Vec<NodeId>),
    /// The gradient of the same attention, taken a few queries at a time. The primitives' own would be the same.
    Attention(Chunked),
}

impl<'g> Node<'g> {
    /// The same value with a gradient of your own. Given the gradient with respect to this value, `gradient` returns those
    /// with respect to `inputs`. It is called once, now, and may use any earlier node.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, ());
    /// let straight_through = x.round().with_gradient(x, |upstream| upstream);
    /// graph.output("slope", graph.grad(straight_through * 3.0, x));
    /// assert_eq!(graph.run([("x", 0.2)])?.get("slope")?.item::<f32>()?, 3.0);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn with_gradient<I: Nodes<'g>>(self, mut inputs: I, gradient: impl FnOnce(Self) -> I) -> Self {
        self.graph.op("with_gradient", || {
            let (graph, inputs, region) = (self.graph, listed(&mut inputs), self.graph.open_region()?);
            let upstream = region.parameter(self.dtype(), self.shape())?;
            let gradients = listed(&mut with_origins(Origins::new(), || gradient(upstream)));
            ensure!(
                gradients.len() == inputs.len(),
                Graph,
                "{inputs:?} cannot have the gradients {gradients:?}"
            );
            let fitted = |(&input, gradient): (&Self, Self)| {
                Ok(graph.own(input)?.alike(gradient)?.expand(input.shape()))
            };
            let gradients = inputs.iter().zip(gradients).map(fitted).collect::<Result<Vec<_>>>()?;
            let (body, captured) = region.close(&[upstream], &gradients)?;
            self.with_rule(&inputs, RuleKind::Body(body, captured.iter().map(|node| node.id).collect()))
        })
    }

    pub(in crate::graph) fn with_rule(self, inputs: &[Self], kind: RuleKind) -> Result<Self> {
        let (copy, inputs) =
            (self.view(View::Reshape, self.shape())?, inputs.iter().map(|node| node.id).collect());
        self.graph.store().gradients.insert(copy.id, Rule { inputs, kind });
        Ok(copy)
    }
}

impl Graph {
    /// `body(inputs)`, whose inner values are not kept for the backward pass but computed again there: activation
    /// checkpointing. Only what depends on `inputs` is computed again.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph, Layers};
    /// # let graph = Graph::new();
    /// # let mut layers = Layers::new(&graph, 0);
    /// let mut x = graph.input("x", DType::F32, (32, 64));
    /// for block in 0..4 {
    ///     x = graph.recompute(x, |x| x + layers.linear(&format!("block{block}"), x.gelu(), 64));
    /// }
    /// # graph.check()?;
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn recompute<'g, X: Nodes<'g>, Y: Nodes<'g>>(
        &'g self,
        mut inputs: X,
        body: impl FnOnce(X) -> Y,
    ) -> Y {
        // A scan's gradient computes each step again, so this is a scan of one step.
        self.attempt("recompute", || self.replace(&mut inputs, |_, node| Ok(node.unsqueeze(0))));
        let ((), mut outputs) = self.scan((), inputs, Scan::new(), |(), inputs| ((), body(inputs)));
        self.attempt("recompute", || self.replace(&mut outputs, |_, node| Ok(node.squeeze(0))));
        outputs
    }
}

impl<'g> Backward<'g> {
    pub(super) fn through_rule(&mut self, Rule { inputs, kind }: Rule, gradient: Node<'g>) -> Result<()> {
        let (graph, inputs) = (self.graph, Vec::from_iter(inputs.into_iter().map(|id| self.graph.at(id))));
        let parts = match kind {
            RuleKind::Body(body, captured) => {
                let captured = captured.into_iter().map(|id| graph.at(id));
                graph.inline(&body, &Vec::from_iter([gradient].into_iter().chain(captured)))?
            }
            RuleKind::Attention(chunked) => {
                // One input may be computed from another. Their copies are not, so each gets a partial derivative.
                let copy = |node: &Node<'g>| match self.active.contains(&node.id) {
                    true => graph.push(Op::View(View::Reshape), &[*node], node.dtype(), node.shape()),
                    false => Ok(*node),
                };
                let copies = inputs.iter().map(copy).collect::<Result<Vec<_>>>()?;
                let is_variable = |number: &usize| copies[*number].id != inputs[*number].id;
                let numbers = Vec::from_iter((0..inputs.len()).filter(is_variable));
                let mut parts = Vec::from_iter(numbers.iter().map(|&number| copies[number]));
                graph.pull_back(chunked.attend(&copies)?, gradient, &mut parts)?;
                numbers.into_iter().zip(parts).for_each(|(number, part)| self.add(inputs[number], part));
                return Ok(());
            }
        };
        inputs.into_iter().zip(parts).for_each(|(input, part)| self.add(input, part));
        Ok(())
    }
}
