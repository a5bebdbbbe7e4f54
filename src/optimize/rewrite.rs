//! The frame of every pass: copy the live nodes into a new graph, letting a rule replace some.

use crate::error::Result;
use crate::graph::{Dag, Graph, Node, NodeData, NodeId, Op, View, with_origins};

/// A copy in progress.
pub(super) struct Rewriter<'g> {
    pub old: &'g Dag,
    pub graph: &'g Graph,
    /// For each old node, whether its value is fixed at compile time.
    pub constant: Vec<bool>,
    /// For each old node, how many times live nodes and outputs use it.
    pub uses: Vec<usize>,
    copies: Vec<Option<NodeId>>,
}

impl<'g> Rewriter<'g> {
    /// What an old node has become. Constants come first, so theirs are always at hand.
    pub fn get(&self, id: NodeId) -> Node<'g> {
        self.graph.at(self.copies[id.index()].expect("operands are copied before their users"))
    }

    pub fn operands(&self, id: NodeId) -> Vec<Node<'g>> {
        self.old[id].operands.iter().map(|&operand| self.get(operand)).collect()
    }

    /// The old node's op on other operands of the same types and shapes.
    pub fn copy_with(&self, id: NodeId, operands: &[Node<'g>]) -> Result<Node<'g>> {
        let NodeData { op, dtype, shape, .. } = &self.old[id];
        self.graph.push(op.clone(), operands, *dtype, shape.clone())
    }
}

/// For each node, whether its value is fixed at compile time.
pub(super) fn constants(dag: &Dag) -> Vec<bool> {
    let mut constant = vec![false; dag.len()];
    for id in dag.ids() {
        let node = &dag[id];
        let fixed_op = match &node.op {
            Op::Input(_)
            | Op::Size(_)
            | Op::Carry { .. }
            | Op::Element(_)
            | Op::Scan { .. }
            | Op::RawScores(_) => false,
            Op::View(View::Slice { start: size, .. } | View::Pad { before: size, .. }) => {
                size.known().is_some()
            }
            Op::Conv(conv) => conv.axes.iter().all(|axis| axis.padding.known().is_some()),
            _ => true,
        };
        constant[id.index()] = fixed_op
            && node.shape.iter().all(|size| size.known().is_some())
            && node.operands.iter().all(|operand| constant[operand.index()]);
    }
    constant
}

/// The node under any broadcasts and reshapes of `id`.
pub(super) fn unbroadcast(dag: &Dag, mut id: NodeId) -> NodeId {
    while matches!(dag[id].op, Op::View(View::Expand | View::Reshape)) {
        id = dag[id].operands[0];
    }
    id
}

/// The node under any views of `id`.
pub(super) fn under_views(dag: &Dag, mut id: NodeId) -> NodeId {
    while matches!(dag[id].op, Op::View(_)) {
        id = dag[id].operands[0];
    }
    id
}

/// Copies the nodes that the outputs depend on. Where `rule` gives a node of the same type and
/// shape, that stands for the old one; what it leaves unused goes in the next pass.
pub(super) fn rewrite(
    old: &Dag,
    mut rule: impl for<'g> FnMut(&Rewriter<'g>, NodeId) -> Result<Option<Node<'g>>>,
) -> Result<Dag> {
    let (graph, live) = (Graph::from_dag(old.emptied()), old.live());
    let mut order: Vec<NodeId> = old.ids().filter(|id| live[id.index()]).collect();
    let mut uses = vec![0; old.len()];
    let operands = order.iter().flat_map(|&id| &old[id].operands);
    operands.chain(old.outputs.iter().map(|output| &output.1)).for_each(|id| uses[id.index()] += 1);
    let mut rewriter =
        Rewriter { old, graph: &graph, constant: constants(old), uses, copies: vec![None; old.len()] };
    order.sort_by_key(|id| !rewriter.constant[id.index()]);

    for id in order {
        let node = with_origins(old[id].origins.clone(), || match rule(&rewriter, id)? {
            Some(node) => Ok(node),
            None => rewriter.copy_with(id, &rewriter.operands(id)),
        })?;
        graph.check()?;
        debug_assert_eq!(
            (node.dtype(), node.shape()),
            (old[id].dtype, old[id].shape.clone()),
            "{:?}",
            old[id].op
        );
        if let Some(original) = old[id].original {
            graph.store().dag.set_original(node.id, original);
        }
        rewriter.copies[id.index()] = Some(node.id);
    }
    let outputs = old.outputs.iter().map(|(name, id)| (name.clone(), rewriter.get(*id).id)).collect();
    let mut dag = graph.into_dag()?;
    dag.outputs = outputs;
    Ok(dag)
}
