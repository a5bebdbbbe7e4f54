//! The graph as the later stages see it: primitive nodes, in an order where operands come first.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed, Visitable, Walker};
use smallvec::SmallVec;

use super::broadcast::Fallback;
use super::op::{Constant, Map, Op, ScanId};
use super::train::Spread;
use crate::Precision;
use crate::error::{Error, Place};
use crate::tensor::{DType, Dim, Shape, ShapeEnv, Tensor};

pub(crate) type NodeId = NodeIndex;

/// Nodes with an edge from each operand to its user, and the graph's interface.
#[derive(Clone, Default)]
pub(crate) struct Dag {
    nodes: DiGraph<NodeData, ()>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<(Arc<str>, NodeId)>,
    pub guards: Vec<Guard>,
    /// In the order of their inputs.
    pub states: Vec<State>,
    /// Set when the graph is compiled to kernels.
    pub env: ShapeEnv,
    /// Whether it has been cut into segments, so that it has only inputs, host ops and their results.
    pub is_segmented: bool,
    /// Other versions of it, in the order that a run tries them.
    pub fallbacks: Vec<Fallback>,
}

/// An input that a session provides, and the output, if any, that it keeps for the next run.
#[derive(Clone)]
pub(crate) struct State {
    pub input: usize,
    pub initial: Tensor,
    /// Set when the graph is compiled. These outputs come after the user's, in the order of the states.
    pub output: Option<usize>,
    /// For a parameter or an optimiser's state in data-parallel training.
    pub spread: Option<Spread>,
}

#[derive(Clone)]
pub(crate) struct NodeData {
    pub op: Op,
    pub operands: SmallVec<[NodeId; 3]>,
    pub dtype: DType,
    pub shape: Shape,
    /// The user's ops that this node stands for: more than one after folding.
    pub origins: Origins,
    /// After a rewrite, the node of the user's graph that has the same value, if there is one.
    pub original: Option<NodeId>,
    /// The scans whose step this node's value depends on, outermost first.
    pub scopes: SmallVec<[ScanId; 2]>,
}

impl NodeData {
    /// The precision that the user holds this node's op at.
    pub fn held_precision(&self) -> Option<Precision> {
        self.origins.iter().find_map(|origin| origin.precision)
    }

    /// The innermost scan whose body computes this node.
    pub fn scope(&self) -> Option<ScanId> {
        self.scopes.last().copied()
    }
}

/// A named input or output of a graph or a program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub(crate) name: Arc<str>,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    /// The value of an input for which a model's shapes were worked out, and that runs must give it.
    pub(crate) pinned: Option<Constant>,
    /// The value of an input that a run may leave out.
    pub(crate) default: Option<Constant>,
}

impl Port {
    pub(crate) fn new(name: Arc<str>, dtype: DType, shape: Shape) -> Self {
        Self { name, dtype, shape, pinned: None, default: None }
    }

    /// The name that runs use for it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its shape, which may hold named sizes.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }
}

/// `smaller <= larger`: what an op requires of the named sizes and could not prove. Each run checks it.
#[derive(Clone)]
pub(crate) struct Guard {
    pub smaller: Dim,
    pub larger: Dim,
    /// The error message if it fails.
    pub message: Arc<str>,
    pub origin: Arc<Origin>,
}

impl Guard {
    /// What must be at least 0.
    pub fn margin(&self) -> Dim {
        self.larger - self.smaller
    }
}

pub(crate) type Origins = SmallVec<[Arc<Origin>; 1]>;

/// One op as the user wrote it, which may have made many primitive nodes.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub op: Arc<str>,
    pub place: Place,
    /// Orders origins as the user wrote them.
    pub rank: usize,
    /// The precision that `Node::hold` gave this op's matmuls and convs, which overrides the program's.
    pub precision: Option<Precision>,
}

impl Origin {
    /// Attributes an error to this op.
    pub fn blame(&self, error: Error) -> Error {
        error.in_op(&self.op, &self.place)
    }

    /// The origin of the nodes that make this op's gradient.
    pub fn of_gradient(&self) -> Arc<Self> {
        let op =
            if self.op.ends_with("_grad") { self.op.clone() } else { format!("{}_grad", self.op).into() };
        Arc::new(Self { op, rank: usize::MAX - self.rank, ..self.clone() })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.op, self.place)
    }
}

impl Dag {
    /// A node over operands in this graph, ready to be [pushed](Self::push).
    pub fn node(
        &self,
        op: Op,
        operands: &[NodeId],
        dtype: DType,
        shape: Shape,
        origins: Origins,
    ) -> NodeData {
        let mut scopes: SmallVec<[ScanId; 2]> =
            operands.iter().flat_map(|&id| &self[id].scopes).copied().collect();
        match op {
            Op::Carry { scan, .. } | Op::Element(scan) => scopes.push(scan),
            Op::Scan { scan, .. } => scopes.retain(|other| *other != scan),
            _ => {}
        }
        scopes.sort_unstable();
        scopes.dedup();
        NodeData { op, operands: operands.into(), dtype, shape, origins, original: None, scopes }
    }

    pub fn push(&mut self, node: NodeData) -> NodeId {
        let id = self.nodes.add_node(node);
        for number in 0..self[id].operands.len() {
            self.nodes.add_edge(self[id].operands[number], id, ());
        }
        id
    }

    pub fn len(&self) -> usize {
        self.nodes.node_count()
    }

    /// Every node, operands before their users.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        self.nodes.node_indices()
    }

    /// The nodes that read `id`, once for each time that they do.
    pub fn users(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        self.nodes.neighbors(id)
    }

    /// The operand of `id`, if that is a cast which a GEMM can do as it reads: from 16 bits to `F32`, or from a byte to `I32`.
    pub fn widened_from(&self, id: NodeId) -> Option<NodeId> {
        let operand = *self[id].operands.first().filter(|_| self[id].op == Op::Map(Map::Cast))?;
        let types = (self[operand].dtype, self[id].dtype);
        matches!(types, (DType::F16 | DType::BF16, DType::F32) | (DType::U8 | DType::I8, DType::I32))
            .then_some(operand)
    }

    /// The state that is the input with this number, if it is one.
    pub fn state(&self, input: usize) -> Option<&State> {
        self.states.binary_search_by_key(&input, |state| state.input).ok().map(|at| &self.states[at])
    }

    /// The inputs that are not states.
    pub fn input_ports(&self) -> Vec<Port> {
        let mut ports: Vec<_> = self.inputs.iter().map(Some).collect();
        self.states.iter().for_each(|state| ports[state.input] = None);
        ports.into_iter().flatten().cloned().collect()
    }

    /// Gives the op `origin` a precision of its own. Programs that were compiled earlier keep the op as it was.
    pub fn hold(&mut self, origin: &Arc<Origin>, precision: Precision) {
        let held = Arc::new(Origin { precision: Some(precision), ..Origin::clone(origin) });
        let all = self.nodes.node_weights_mut().flat_map(|node| &mut node.origins);
        all.filter(|other| Arc::ptr_eq(other, origin)).for_each(|other| *other = held.clone());
    }

    pub fn set_op(&mut self, id: NodeId, op: Op) {
        self.nodes[id].op = op;
    }

    /// Every size in the nodes' shapes and ops.
    pub fn sizes_mut(&mut self) -> impl Iterator<Item = &mut Dim> {
        self.nodes.node_weights_mut().flat_map(|node| node.shape.iter_mut().chain(node.op.sizes_mut()))
    }

    /// Records that `id` has the value of a node of the user's graph.
    pub fn set_original(&mut self, id: NodeId, original: NodeId) {
        self.nodes[id].original.get_or_insert(original);
    }

    /// For each node, whether it is an output.
    pub fn returned(&self) -> Vec<bool> {
        let mut returned = vec![false; self.len()];
        self.outputs.iter().for_each(|(_, id)| returned[id.index()] = true);
        returned
    }

    /// For each node, whether an output depends on it.
    pub fn live(&self) -> Vec<bool> {
        let (operands, mut live) = (Reversed(&self.nodes), vec![false; self.len()]);
        let search = Dfs::from_parts(self.outputs.iter().map(|(_, id)| *id).collect(), operands.visit_map());
        search.iter(operands).for_each(|id| live[id.index()] = true);
        live
    }

    /// A graph with this one's inputs, states and guards, and no nodes or outputs.
    pub fn emptied(&self) -> Self {
        Self {
            inputs: self.inputs.clone(),
            guards: self.guards.clone(),
            states: self.states.clone(),
            env: self.env.clone(),
            ..Self::default()
        }
    }

    /// The outputs that are not the new values of states.
    pub fn output_ports(&self) -> Vec<Port> {
        let port = |(name, id): &(Arc<str>, NodeId)| {
            Port::new(name.clone(), self[*id].dtype, self[*id].shape.clone())
        };
        let assigned = self.states.iter().filter(|state| state.output.is_some()).count();
        self.outputs[..self.outputs.len() - assigned].iter().map(port).collect()
    }
}

impl Index<NodeId> for Dag {
    type Output = NodeData;

    fn index(&self, id: NodeId) -> &NodeData {
        &self.nodes[id]
    }
}

impl fmt::Debug for Dag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for id in self.ids() {
            let NodeData { op, operands, dtype, shape, .. } = &self[id];
            let operands: Vec<usize> = operands.iter().map(|operand| operand.index()).collect();
            writeln!(f, "%{}: {dtype}{shape} = {op:?} {operands:?}", id.index())?;
        }
        self.outputs.iter().try_for_each(|(name, id)| writeln!(f, "output {name:?} = %{}", id.index()))
    }
}
