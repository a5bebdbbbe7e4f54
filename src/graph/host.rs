//! Host ops: what runs between kernels, because its result decides what runs next or how large that is.
//!
//! A host op's results may have *derived sizes*: names that no input has, which take their values from the results'
//! shapes when it has run. A node that mentions one depends on the op that binds it, though no edge says so.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::CustomOp;
use super::dag::{Dag, Guard, NodeData, NodeId, Port};
use super::op::Op;
use crate::tensor::{DType, Dim, Shape};
use crate::world::{Collective, World};

/// Like a scan, it is no value itself: only `Result` nodes read it. Two are equal only if they are the same one.
#[derive(Clone)]
pub(crate) struct Host(Arc<HostData>);

pub(crate) struct HostData {
    pub kind: HostKind,
    pub results: Vec<(DType, Shape)>,
    /// The derived sizes that it binds. One that is in no result's shape is 0.
    pub binds: Vec<Arc<str>>,
    /// Every named size that it or its bodies mention, but for those that the bodies bind.
    names: Vec<Arc<str>>,
}

/// A body is a graph of its own, with its own guards. It sees the named sizes of the graphs around it.
#[derive(Clone)]
pub(crate) enum HostKind {
    Extern(Extern),
    /// `[condition] ++ the first body's inputs ++ the second's`: runs the first if the condition holds, else the second.
    If([Arc<Dag>; 2]),
    /// `[condition] ++ [initial; carries] ++ the body's other inputs`: while the condition holds, runs the body, which
    /// gives `[condition] ++ [next; carries] ++ [emitted; ..]`. Its results are as a scan's.
    While {
        body: Arc<Dag>,
        carries: usize,
    },
    /// Runs a *segment*: a graph with no host op. After the operands, that has an empty input of the shape
    /// `[size, 0]` for each named size that it uses.
    Call(Arc<Dag>),
}

/// An op that is written by hand, and that the host runs or launches.
#[derive(Clone, Debug)]
pub(crate) enum Extern {
    /// `[I64 scalar n]`: an empty tensor of the shape `[n, 0]`.
    Size,
    /// `[Bool]`: the `I64` index of each true element, as `[count, rank]`, in row-major order.
    NonZero,
    /// `[rows]`: as `I64`, where each distinct row first is, which of them each row is, and how often each occurs.
    Unique {
        sorted: bool,
    },
    /// `[corners: [batch, n, 4], scores: [batch, classes, n], max per class, overlap threshold, score threshold]`:
    /// the batch, class and box of each that is kept, as `I64[count, 3]`.
    NonMaxSuppression,
    Custom(CustomOp),
    /// `[value]`, and the token of any collective before it: the result, and a token of its own, which is empty.
    Collective(World, Collective),
}

impl Host {
    pub fn new(kind: HostKind, results: Vec<(DType, Shape)>, binds: Vec<Arc<str>>) -> Self {
        let mut names: BTreeSet<_> = kind.bodies().iter().flat_map(|body| body.names()).collect();
        let inner = kind.bodies().iter().flat_map(|body| body.hosts());
        inner.flat_map(|(_, host)| &host.binds).for_each(|name| _ = names.remove(name));
        names.extend(results.iter().flat_map(|(_, shape)| shape.iter()).flat_map(|size| size.names()));
        Self(Arc::new(HostData { kind, results, binds, names: names.into_iter().collect() }))
    }

    /// The same op with other bodies.
    pub fn with_kind(&self, kind: HostKind) -> Self {
        Self::new(kind, self.results.clone(), self.binds.clone())
    }

    /// Whether it has as many operands and results as its bodies need. Their types are checked when it runs.
    pub(super) fn fits(&self, operands: usize) -> bool {
        let results = self.results.len();
        match &self.kind {
            HostKind::Extern(_) => true,
            HostKind::If([a, b]) => {
                operands == 1 + a.inputs.len() + b.inputs.len()
                    && [a, b].iter().all(|it| it.outputs.len() == results)
            }
            HostKind::While { body, carries } => {
                operands == 1 + body.inputs.len()
                    && body.outputs.len() == 1 + results
                    && *carries <= results.min(body.inputs.len())
            }
            HostKind::Call(body) => {
                operands <= body.inputs.len()
                    && body.outputs.len() == results
                    && body.hosts().next().is_none()
            }
        }
    }
}

impl HostKind {
    pub fn bodies(&self) -> &[Arc<Dag>] {
        match self {
            Self::Extern(_) => &[],
            Self::If(bodies) => bodies,
            Self::While { body, .. } | Self::Call(body) => std::slice::from_ref(body),
        }
    }

    pub fn bodies_mut(&mut self) -> &mut [Arc<Dag>] {
        match self {
            Self::Extern(_) => &mut [],
            Self::If(bodies) => bodies,
            Self::While { body, .. } | Self::Call(body) => std::slice::from_mut(body),
        }
    }
}

impl std::ops::Deref for Host {
    type Target = HostData;

    fn deref(&self) -> &HostData {
        &self.0
    }
}

impl PartialEq for Host {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Host {}

impl std::hash::Hash for Host {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            HostKind::Extern(op) => write!(f, "{op:?}"),
            HostKind::If([a, b]) => write!(f, "If {{\n{a:?}}} else {{\n{b:?}}}"),
            HostKind::While { body, .. } => write!(f, "While {{\n{body:?}}}"),
            HostKind::Call(body) => write!(f, "Call {{\n{body:?}}}"),
        }
    }
}

impl NodeData {
    /// The named sizes that it mentions, with repeats.
    pub fn names(&self) -> Vec<Arc<str>> {
        if let Op::Host(host) = &self.op {
            return host.names.clone();
        }
        let mut op = self.op.clone();
        op.sizes_mut()
            .into_iter()
            .map(|size| *size)
            .chain(self.shape.iter().copied())
            .flat_map(Dim::names)
            .collect()
    }
}

impl Guard {
    pub fn names(&self) -> impl Iterator<Item = Arc<str>> + use<> {
        self.smaller.names().into_iter().chain(self.larger.names())
    }
}

impl Dag {
    pub fn hosts(&self) -> impl Iterator<Item = (NodeId, &Host)> {
        self.ids().filter_map(|id| if let Op::Host(host) = &self[id].op { Some((id, host)) } else { None })
    }

    /// The named sizes of its nodes and guards.
    pub fn names(&self) -> BTreeSet<Arc<str>> {
        self.ids().flat_map(|id| self[id].names()).chain(self.guards.iter().flat_map(Guard::names)).collect()
    }

    /// Its segments and those of its bodies, in the order of the nodes.
    pub fn segments(&self) -> Vec<&Arc<Dag>> {
        let within = self.hosts().flat_map(|(_, host)| match &host.kind {
            HostKind::Call(body) => vec![body],
            kind => kind.bodies().iter().flat_map(|body| body.segments()).collect(),
        });
        within.collect()
    }

    /// The host op that binds each derived size, among the nodes from `start` on.
    pub fn binders(&self, start: usize) -> FxHashMap<Arc<str>, NodeId> {
        let hosts = self
            .ids()
            .skip(start)
            .filter_map(|id| if let Op::Host(it) = &self[id].op { Some((id, it)) } else { None });
        hosts.flat_map(|(id, host)| host.binds.iter().map(move |name| (name.clone(), id))).collect()
    }

    /// The nodes from `start` on that `roots` and `guards` depend on, through operands or derived sizes.
    pub fn needed(&self, start: usize, roots: &[NodeId], guards: &[Guard]) -> BTreeSet<NodeId> {
        // Most cones have no named size, and are much smaller than the graph.
        let binders = std::cell::LazyCell::new(|| self.binders(start));
        let bound_by = |name: Arc<str>| binders.get(&name).copied();
        let mut pending: Vec<_> = guards.iter().flat_map(Guard::names).filter_map(bound_by).collect();
        pending.extend(roots);
        let mut needed = BTreeSet::new();
        while let Some(id) = pending.pop() {
            if id.index() >= start && needed.insert(id) {
                pending.extend(
                    self[id]
                        .operands
                        .iter()
                        .copied()
                        .chain(self[id].names().into_iter().filter_map(bound_by)),
                );
            }
        }
        needed
    }

    /// A graph of its own for the nodes `inside`, in order, with these `outputs`. Its inputs are `parameters`, and
    /// then the other nodes that it reads, which are returned.
    pub fn extract(
        &self,
        inside: &BTreeSet<NodeId>,
        parameters: &[NodeId],
        outputs: &[NodeId],
    ) -> (Dag, Vec<NodeId>) {
        let read = inside.iter().flat_map(|&id| &self[id].operands).chain(outputs);
        let captured: BTreeSet<_> =
            read.filter(|id| !inside.contains(id) && !parameters.contains(id)).copied().collect();
        let (mut part, mut copies) = (Dag::default(), FxHashMap::default());
        for &id in parameters.iter().chain(&captured) {
            copies.insert(id, part.push_input(part.inputs.len().to_string().into(), &self[id]));
        }
        for &id in inside.iter().filter(|id| !parameters.contains(id)) {
            let operands = self[id].operands.iter().map(|operand| copies[operand]).collect();
            copies.insert(
                id,
                part.push(NodeData {
                    operands,
                    original: self[id].original.or(Some(id)),
                    ..self[id].clone()
                }),
            );
        }
        part.set_outputs(outputs.iter().map(|id| copies[id]));
        (part, captured.into_iter().collect())
    }

    /// Adds an input with the type and the shape of a node.
    pub fn push_input(&mut self, name: Arc<str>, like: &NodeData) -> NodeId {
        self.inputs.push(Port::new(name, like.dtype, like.shape.clone()));
        self.push(self.node(
            Op::Input(self.inputs.len() - 1),
            &[],
            like.dtype,
            like.shape.clone(),
            like.origins.clone(),
        ))
    }

    /// Gives a body its outputs, which are named by their numbers.
    pub fn set_outputs(&mut self, outputs: impl Iterator<Item = NodeId>) {
        self.outputs = outputs.enumerate().map(|(number, id)| (number.to_string().into(), id)).collect();
    }

    pub fn output_ids(&self) -> Vec<NodeId> {
        self.outputs.iter().map(|&(_, id)| id).collect()
    }
}
