//! `Graph`: the append-only store behind nodes, and how an op's errors and origin are recorded.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::broadcast::Broadcasts;
use super::dag::{Dag, Guard, NodeData, NodeId, Origin, Origins, Port};
use super::gradient::Rule;
use super::limits::Limits;
use super::op::{Constant, Op};
use super::region::Regions;
use super::{Node, Operand, rules};
use crate::error::{Error, Place, Result, ensure, error};
use crate::fork::{Mutex, MutexGuard};
use crate::tensor::{DType, Dim, Element, Number, Shape, Tensor};

/// A lazy graph of ops. Nothing is computed until [`run`](Self::run) or [`compile`](Self::compile).
///
/// Ops never fail on the spot. A bad one is recorded with the caller's file and line, and the first
/// such error is returned by `run`, `compile` and [`check`](Self::check).
///
/// ```
/// use fusegraph::{DType, Graph, ndarray::array};
///
/// let graph = Graph::new();
/// let x = graph.input("x", DType::F32, [graph.dim("n")]);
/// graph.output("y", (x * 2.0 - 1.0).relu());
/// let out = graph.run([("x", &array![0.0_f32, 1.0, 2.0])])?;
/// assert_eq!(out.get("y")?.to_vec::<f32>()?, [0.0, 1.0, 3.0]);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Default)]
pub struct Graph(Mutex<Store>);

#[derive(Default)]
pub(crate) struct Store {
    pub dag: Dag,
    /// What `Graph::run` compiled for the present inputs and outputs.
    pub compiled: Option<Arc<dyn Any + Send + Sync>>,
    /// For each scan, whether its body is still being built.
    pub open_scans: Vec<bool>,
    /// Counts the changes that outdate what was compiled.
    pub revision: usize,
    /// The new value of each assigned state, by its number as an input.
    pub assignments: FxHashMap<usize, NodeId>,
    /// The nodes that gradients stop at.
    pub detached: FxHashSet<NodeId>,
    /// The nodes whose gradients do not follow from their primitives.
    pub(super) gradients: FxHashMap<NodeId, Rule>,
    /// The literals that were written as plain numbers, before any rounding.
    pub bare_numbers: FxHashMap<NodeId, Number>,
    /// The values made of those that have been built again in another type.
    pub retyped: FxHashSet<NodeId>,
    /// What the latest collective passes on to the next.
    pub(super) token: Option<NodeId>,
    error: Option<Error>,
    /// The nodes that stand for what could not be built.
    stand_ins: FxHashMap<(DType, Shape), NodeId>,
    limits: Limits,
    pub names: FxHashMap<Arc<str>, NodeId>,
    /// The names of inputs (`false`) and outputs (`true`).
    ports: FxHashSet<(bool, Arc<str>)>,
    pub(super) required: FxHashSet<(Dim, Dim)>,
    pub(super) regions: Regions,
    /// `Some` in a general graph.
    pub(super) broadcasts: Option<Broadcasts>,
    /// For a graph that has fallbacks, how many nodes it had when it got them. They lack any later ones.
    pub imported_nodes: usize,
}

impl Store {
    pub fn touch(&mut self) {
        (self.compiled, self.revision) = (None, self.revision + 1);
    }

    /// Keeps the first error, and attributes it to the op that is being built.
    fn record(&mut self, error: Error, origins: &Origins) {
        self.error.get_or_insert_with(|| origins.iter().take(1).fold(error, |error, it| it.blame(error)));
    }

    /// A node with no meaning, which only a graph that has an error holds.
    fn stand_in(&mut self, dtype: DType, shape: Shape) -> NodeId {
        let Self { dag, stand_ins, .. } = self;
        let op = Op::Literal(Number::Integer(0).to_scalar(dtype));
        *stand_ins
            .entry((dtype, shape.clone()))
            .or_insert_with(|| dag.push(dag.node(op, &[], dtype, shape, Origins::new())))
    }

    /// Whether a branch, a loop or a scan is being built.
    pub(super) fn is_in_body(&self) -> bool {
        self.regions.depth > 0 || self.open_scans.contains(&true)
    }

    pub fn require_usable(&self, id: NodeId) -> Result<()> {
        self.regions.require_usable(&self.dag, id)
    }

    /// Whether `node` may be appended.
    fn admit(&mut self, node: &NodeData) -> Result<()> {
        let is_closed = |scan: &usize| {
            self.open_scans.get(*scan) == Some(&false)
                && !matches!(node.op, Op::Scan { scan: own, .. } if own == *scan)
        };
        ensure!(
            !node.operands.iter().any(|&id| self.dag[id].scopes.iter().any(is_closed)),
            Graph,
            "a value from a scan's body is used outside it; return it from the body instead"
        );
        node.operands.iter().try_for_each(|&id| self.require_usable(id))?;
        self.limits.admit(node, self.dag.len())
    }
}

thread_local! {
    /// The outermost op that this thread is building. All the nodes that it makes are attributed to it.
    static ORIGINS: RefCell<Origins> = RefCell::default();
}

/// Runs `build` with new nodes attributed to `origins`. If that is empty, each op records its own caller.
pub(crate) fn with_origins<T>(origins: Origins, build: impl FnOnce() -> T) -> T {
    struct Restore(Origins);
    impl Drop for Restore {
        fn drop(&mut self) {
            ORIGINS.set(std::mem::take(&mut self.0));
        }
    }
    let _restore = Restore(ORIGINS.replace(origins));
    build()
}

pub(super) fn current_origins() -> Origins {
    ORIGINS.with_borrow(Clone::clone)
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// A size that each run takes from the shapes of its inputs. Equal names are the same size.
    pub fn dim(&self, name: &str) -> Dim {
        Dim::named(name)
    }

    /// Declares a value that each run is given.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Node<'_> {
        self.op("input", || {
            let shape = shape.into();
            self.require_sizes(&shape)?;
            let number = self.add_input(name, dtype, shape.clone())?;
            Ok(self.push(Op::Input(number), &[], dtype, shape)?.named(name))
        })
    }

    pub(super) fn add_input(&self, name: &str, dtype: DType, shape: Shape) -> Result<usize> {
        let mut store = self.store();
        ensure!(
            store.ports.insert((false, name.into())),
            Graph,
            "there is already an input or a state {name:?}"
        );
        store.touch();
        store.dag.inputs.push(Port::new(name.into(), dtype, shape));
        Ok(store.dag.inputs.len() - 1)
    }

    /// Declares a value that each run returns.
    #[track_caller]
    pub fn output<'g>(&'g self, name: &str, value: impl Operand<'g>) {
        self.attempt("output", || {
            let node = self.operand(value, None)?;
            let mut store = self.store();
            ensure!(
                store.dag[node.id].scopes.is_empty(),
                Graph,
                "a value in a scan's body cannot be an output"
            );
            ensure!(store.ports.insert((true, name.into())), Graph, "there is already an output {name:?}");
            store.touch();
            store.dag.outputs.push((name.into(), node.id));
            store.names.entry(name.into()).or_insert(node.id);
            Ok(())
        });
    }

    /// A tensor, an array or a number as a node. A bare float is `F32` and a bare integer `I64`, until it
    /// meets a node of another type. A bare float that is cast to `F64` keeps all its digits.
    #[track_caller]
    pub fn constant<'g>(&'g self, value: impl Operand<'g>) -> Node<'g> {
        self.op("constant", || self.operand(value, None))
    }

    /// `value` as a `dtype`, repeated to fill `shape`. It takes no memory.
    #[track_caller]
    pub fn full(&self, dtype: DType, shape: impl Into<Shape>, value: impl Element) -> Node<'_> {
        self.op("full", || Ok(self.literal(value.to_number(), dtype)?.expand(shape)))
    }

    /// The `I64` vector 0, 1, .., `length - 1`.
    #[track_caller]
    pub fn iota(&self, length: impl Into<Dim>) -> Node<'_> {
        self.op("iota", || {
            let shape = Shape::from([length]);
            self.require_sizes(&shape)?;
            self.push(Op::Iota, &[], DType::I64, shape)
        })
    }

    /// Finds an input, an output, a value of an imported model, or a node [named](Node::named) earlier.
    #[track_caller]
    pub fn node(&self, name: &str) -> Node<'_> {
        let found = self.store().names.get(name).copied();
        self.op("node", || found.map(|id| self.at(id)).ok_or_else(|| error!(Graph, "{}", self.lacks(name))))
    }

    /// Every name that [`node`](Self::node) finds, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.store().names.keys().map(|name| name.to_string()).collect();
        names.sort_unstable();
        names
    }

    /// Says that no value has a name, and which ones have a like name.
    pub(crate) fn lacks(&self, name: &str) -> String {
        let mut names =
            Vec::from_iter(self.names().into_iter().map(|it| (strsim::sorensen_dice(name, &it), it)));
        names.sort_by(|a, b| b.0.total_cmp(&a.0));
        let nearest = Vec::from_iter(names.iter().take(3).map(|it| &it.1));
        format!("no value is named {name:?}; the nearest of those that `Graph::names` lists are {nearest:?}")
    }

    /// The inputs, in the order that they were declared.
    pub fn inputs(&self) -> Vec<Port> {
        self.store().dag.input_ports()
    }

    /// The outputs, in the order that they were declared.
    pub fn outputs(&self) -> Vec<Port> {
        self.store().dag.output_ports()
    }

    /// The first error in building the graph, if there was one.
    pub fn check(&self) -> Result<()> {
        self.store().error.clone().map_or(Ok(()), Err)
    }

    /// A graph for a pass of the optimiser to build on.
    pub(crate) fn from_dag(dag: Dag) -> Self {
        Self(Mutex::new(Store { dag, limits: Limits::of_copy(), ..Store::default() }))
    }

    pub(crate) fn into_dag(self) -> Result<Dag> {
        self.check()?;
        Ok(self.0.into_inner().dag)
    }

    pub(crate) fn store(&self) -> MutexGuard<'_, Store> {
        self.0.lock()
    }

    pub(crate) fn at(&self, id: NodeId) -> Node<'_> {
        Node { graph: self, id }
    }

    pub(crate) fn name(&self, name: &str, id: NodeId) {
        self.store().names.insert(name.into(), id);
    }

    pub(crate) fn find(&self, name: &str) -> Option<NodeId> {
        self.store().names.get(name).copied()
    }

    /// Builds the user's op `name`. If that fails, the error is recorded and a stand-in is returned.
    #[track_caller]
    pub(crate) fn op<'g>(&'g self, name: &str, build: impl FnOnce() -> Result<Node<'g>>) -> Node<'g> {
        self.attempt(name, build).unwrap_or_else(|| self.poisoned())
    }

    /// As [`Self::op`], for a result of any kind.
    #[track_caller]
    pub(crate) fn attempt<T>(&self, name: &str, build: impl FnOnce() -> Result<T>) -> Option<T> {
        let mut origins = current_origins();
        if origins.is_empty() {
            origins.push(self.origin(name, Place::Code(Location::caller())));
        }
        with_origins(origins.clone(), build).map_err(|error| self.store().record(error, &origins)).ok()
    }

    /// Builds the node `name` of a model file, whose operator is `op`. The first error, whether
    /// returned or recorded, is handed back, and the graph forgets it.
    pub(crate) fn import<T>(&self, op: &str, name: &str, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let origin = self.origin(op, Place::Model(name.to_owned()));
        let built = with_origins([origin.clone()].into(), build);
        self.take_error()
            .and(built.map_err(|error| if error.op().is_some() { error } else { origin.blame(error) }))
    }

    /// As [`Self::check`], but the graph forgets the error.
    pub(crate) fn take_error(&self) -> Result<()> {
        self.store().error.take().map_or(Ok(()), Err)
    }

    fn origin(&self, op: &str, place: Place) -> Arc<Origin> {
        Arc::new(Origin { op: op.into(), place, rank: self.store().dag.len(), precision: None })
    }

    /// What a failed op returns. Ops on it may fail too, but only the first error is kept.
    pub(crate) fn poisoned(&self) -> Node<'_> {
        self.at(self.store().stand_in(DType::F32, Shape::default()))
    }

    /// Appends a primitive whose type and shape follow from its operands.
    pub(crate) fn apply(&self, op: Op, operands: &[Node<'_>]) -> Result<Node<'_>> {
        operands.iter().try_for_each(|&node| self.own(node).map(drop))?;
        let inferred = {
            let dag = &self.store().dag;
            rules::infer(dag, &op, &operands.iter().map(|node| &dag[node.id]).collect::<SmallVec<[_; 3]>>())
        };
        let (dtype, shape) = inferred.ok_or_else(|| error!(Graph, "{op:?} cannot take {operands:?}"))?;
        self.push(op, operands, dtype, shape)
    }

    /// Appends a primitive with a given type and shape.
    ///
    /// Any primitive may be the one that passes a limit. Its error is recorded and its stand-in has its
    /// type and shape, so that an op can rely on the shapes of the ops that it is made of.
    pub(crate) fn push(&self, op: Op, operands: &[Node<'_>], dtype: DType, shape: Shape) -> Result<Node<'_>> {
        let ids = operands.iter().map(|&node| self.own(node).map(|node| node.id));
        let ids = ids.collect::<Result<SmallVec<[_; 3]>>>()?;
        let mut store = self.store();
        let node = store.dag.node(op, &ids, dtype, shape, current_origins());
        Ok(self.at(match store.admit(&node) {
            Ok(()) => {
                // After an error, operands may be stand-ins of any shape.
                let is_valid = || store.error.is_some() || rules::check(&store.dag, &node).is_some();
                debug_assert!(is_valid(), "{:?} cannot give {dtype}{}", node.op, node.shape);
                store.dag.push(node)
            }
            Err(error) => {
                store.record(error, &node.origins);
                store.stand_in(dtype, node.shape)
            }
        }))
    }

    /// `node`, if it belongs to this graph.
    pub(crate) fn own(&self, node: Node<'_>) -> Result<Node<'_>> {
        ensure!(std::ptr::eq(self, node.graph), Graph, "an operand belongs to another graph");
        Ok(self.at(node.id))
    }

    pub(crate) fn literal(&self, number: Number, dtype: DType) -> Result<Node<'_>> {
        ensure!(number.fits(dtype), Graph, "{number} is not a value of type {dtype}");
        self.push(Op::Literal(number.to_scalar(dtype)), &[], dtype, Shape::default())
    }

    pub(crate) fn tensor(&self, tensor: &Tensor) -> Result<Node<'_>> {
        let value = if tensor.is_lazy() { tensor.clone() } else { tensor.to_host()? };
        self.push(Op::Constant(Constant(value)), &[], tensor.dtype(), tensor.shape().into())
    }

    /// Requires `smaller <= larger`. If that is neither proved nor disproved now, it becomes a guard.
    pub(crate) fn require(&self, smaller: Dim, larger: Dim, message: impl FnOnce() -> String) -> Result<()> {
        if smaller.at_most(larger) || self.store().required.contains(&(smaller, larger)) {
            return Ok(());
        }
        ensure!((larger - smaller).is_defined() && !(larger + 1).at_most(smaller), Graph, "{}", message());
        // Only a rewrite can lack an origin, and the op that it replaces has already added its guards.
        if let Some(origin) = ORIGINS.with_borrow(|origins| origins.first().cloned()) {
            let guard = Guard { smaller, larger, message: message().into(), origin };
            let mut store = self.store();
            store.required.insert((smaller, larger));
            store.dag.guards.push(guard);
        }
        Ok(())
    }

    /// Requires two sizes to be equal, and returns the simpler.
    pub(crate) fn require_equal(&self, a: Dim, b: Dim, message: impl Fn() -> String) -> Result<Dim> {
        self.require(a, b, &message)?;
        self.require(b, a, &message)?;
        Ok(if b.complexity() < a.complexity() { b } else { a })
    }

    /// Requires every size of a shape that the user gave to be at least 0.
    pub(crate) fn require_sizes(&self, shape: &Shape) -> Result<()> {
        shape
            .iter()
            .try_for_each(|&size| self.require(Dim::ZERO, size, || format!("{shape} has a negative size")))
    }
}

impl fmt::Debug for Graph {
    /// Lists the primitive nodes.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store().dag.fmt(f)
    }
}
