//! One graph inside another: calling it, with any of its values replaced, and freezing what it has learnt.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::gradient::{Rule, RuleKind};
use super::train::MINIMIZE;
use super::{Dag, Graph, Guard, Host, HostKind, Node, NodeId, Op, Origins, with_origins};
use crate::error::{Result, ensure, error};
use crate::tensor::{Dim, DimForm, Tensors};

/// What stands for each named size of the callee.
type Sizes = FxHashMap<Arc<str>, Dim>;

impl Graph {
    /// Builds a copy of `other` in this graph, on `inputs`, and returns its outputs in order.
    ///
    /// An input that is not given becomes this graph's input of that name, and so do states. Calls share those, and the
    /// weights. Each named value of `other` has its name here too, for [`node`](Self::node) and
    /// [`make_trainable`](Self::make_trainable).
    ///
    /// ```no_run
    /// # use fusegraph::{DType, Graph, Interpolation};
    /// let (graph, model) = (Graph::new(), Graph::from_onnx("resnet18.onnx")?);
    /// let photo = graph.input("photo", DType::U8, (1, 3, graph.dim("height"), graph.dim("width")));
    /// let image = photo.cast(DType::F32).resize((224, 224), Interpolation::Linear) / 255.0;
    /// graph.output("class", graph.call(&model, [("image", image)])[0].argmax(-1));
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn call<'g, 'n>(
        &'g self,
        other: &Self,
        inputs: impl IntoIterator<Item = (&'n str, Node<'g>)>,
    ) -> Vec<Node<'g>> {
        self.call_with(other, inputs, |_, node| node)
    }

    /// As [`call`](Self::call), with each named value shown to `edit` as it is built, weights included. What `edit` returns
    /// takes its place, and must have its type and broadcast to its shape.
    ///
    /// ```no_run
    /// # use fusegraph::{Graph, Layers};
    /// let (graph, model) = (Graph::new(), Graph::from_onnx("model.onnx")?);
    /// let mut layers = Layers::new(&graph, 0);
    /// // LoRA: a product of two thin matrices is added to a weight.
    /// graph.call_with(&model, [], |name, value| match name {
    ///     "query.weight" => value + layers.uniform("down", (384, 8), 0.05).matmul(layers.uniform("up", (8, 384), 0.0)),
    ///     _ => value,
    /// });
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn call_with<'g, 'n>(
        &'g self,
        other: &Self,
        inputs: impl IntoIterator<Item = (&'n str, Node<'g>)>,
        edit: impl FnMut(&str, Node<'g>) -> Node<'g>,
    ) -> Vec<Node<'g>> {
        let (inputs, callee) = (Vec::from_iter(inputs), Callee::of(other));
        let outputs = self.attempt("call", || {
            other.check()?;
            let ports = Vec::from_iter(callee.dag.inputs.iter().map(|port| &*port.name));
            let number = |name| ports.iter().position(|port| *port == name);
            let unknown = |name| error!(Graph, "the graph has no input {name:?}; its inputs are {ports:?}");
            let given = inputs
                .into_iter()
                .map(|(name, node)| Ok((number(name).ok_or_else(|| unknown(name))?, self.own(node)?)));
            let usable = callee.dag.ids().filter(|&id| other.is_usable(other.at(id)));
            let copies =
                callee.copy(self, &usable.collect::<Vec<_>>(), given.collect::<Result<_>>()?, edit)?;
            Ok(callee.dag.outputs.iter().map(|(_, id)| copies[id]).collect())
        });
        outputs.unwrap_or_else(|| vec![self.poisoned(); callee.dag.outputs.len()])
    }

    /// A graph for deployment: it computes the named `outputs`, with this one's parameters as constants. Those then fold,
    /// fuse, quantise, save and export as an imported model's weights do.
    ///
    /// `states` has the values, from [`Session::parameters`](crate::Session::parameters) or from a file. A state that
    /// only an optimiser assigns, or nothing does, becomes a constant. Any other stays a state, and starts from its value.
    /// All that the outputs do not need is dropped.
    ///
    /// ```
    /// # use fusegraph::{DType, Device, Graph, Optimizer, Options, Tensor};
    /// let graph = Graph::new();
    /// let w = graph.state("w", Tensor::scalar(0.0_f32));
    /// let y = (graph.input("x", DType::F32, ()) * w).named("y");
    /// Optimizer::sgd(0.5).minimize(y.mean_squared_error(graph.input("target", DType::F32, ())), &[w]);
    /// let mut session = graph.compile(&Device::cpu(), Options::new())?.session()?;
    /// session.run([("x", 1.0), ("target", 3.0)])?;
    ///
    /// let frozen = graph.freeze(&session.parameters()?, ["y"])?;
    /// assert_eq!(frozen.run([("x", 2.0)])?.get("y")?.item::<f32>()?, 6.0);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    pub fn freeze(
        &self,
        states: &Tensors,
        outputs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        self.check()?;
        let (mut callee, frozen) = (Callee::of(self), Self::new());
        let find = |name: &str| {
            let declared = callee.dag.outputs.iter().find(|output| *output.0 == *name).map(|output| output.1);
            let id =
                declared.or_else(|| self.find(name)).ok_or_else(|| error!(Input, "{}", self.lacks(name)))?;
            self.store().require_usable(id).map(|()| (name.to_owned(), id))
        };
        let outputs = outputs.into_iter().map(|name| find(name.as_ref())).collect::<Result<Vec<_>>>()?;
        let Callee { dag, assignments, .. } = &mut callee;
        assignments.retain(|_, value| dag[*value].origins.iter().all(|origin| *origin.op != *MINIMIZE));

        // A state that stays needs its new value, which may need other states.
        let mut roots = Vec::from_iter(outputs.iter().map(|output| output.1));
        let (needed, read) = loop {
            let needed = dag.needed(0, &roots, &[]);
            let read = BTreeSet::from_iter(needed.iter().filter_map(|&id| input_number(dag, id)));
            let missing =
                read.iter().filter_map(|input| assignments.get(input)).filter(|id| !needed.contains(id));
            let missing = Vec::from_iter(missing.copied());
            if missing.is_empty() {
                break (needed, read);
            }
            roots.extend(missing);
        };
        // An input may be needed only for a named size, and a guard holds only of those that are left.
        let sizes_of = |input: usize| dag.inputs[input].shape.iter().flat_map(|size| size.names());
        let mut known = BTreeSet::from_iter(
            read.iter().flat_map(|&input| sizes_of(input)).chain(dag.binders(0).into_keys()),
        );
        let used = BTreeSet::from_iter(needed.iter().flat_map(|&id| dag[id].names()));
        for id in dag.ids() {
            let names = Vec::from_iter(input_number(dag, id).into_iter().flat_map(sizes_of));
            if names.iter().any(|name| used.contains(name) && !known.contains(name)) {
                known.extend(names);
                roots.push(id);
            }
        }
        let binders = dag.binders(0);
        known.retain(|name| binders.get(name).is_none_or(|id| needed.contains(id)));
        dag.guards.retain(|guard| guard.names().all(|name| known.contains(&name)));

        let mut given = FxHashMap::default();
        for state in dag.states.iter_mut().filter(|state| read.contains(&state.input)) {
            let (name, old) = (&dag.inputs[state.input].name, &state.initial);
            let value =
                states.get(name).map_err(|_| error!(Input, "no value is given for the state {name:?}"))?;
            let fits = (old.dtype(), old.shape()) == (value.dtype(), value.shape());
            ensure!(fits, Input, "the state {name:?} is {old:?}, and cannot take {value:?}");
            state.initial = value.to_host()?;
            if !assignments.contains_key(&state.input) {
                given.insert(state.input, frozen.constant(&state.initial));
            }
        }
        callee.gradients.clear();
        let copies = callee.copy(&frozen, &roots, given, |_, node| node)?;
        outputs.iter().for_each(|(name, id)| frozen.output(name, copies[id]));
        frozen.check().map(|()| frozen)
    }
}

fn input_number(dag: &Dag, id: NodeId) -> Option<usize> {
    if let Op::Input(input) = dag[id].op { Some(input) } else { None }
}

/// A graph as it stands, to be copied.
struct Callee {
    dag: Dag,
    names: FxHashMap<NodeId, BTreeSet<Arc<str>>>,
    assignments: FxHashMap<usize, NodeId>,
    detached: Vec<NodeId>,
    gradients: FxHashMap<NodeId, Rule>,
}

impl Callee {
    fn of(graph: &Graph) -> Self {
        let (store, mut names) = (graph.store(), FxHashMap::<_, BTreeSet<_>>::default());
        store.names.iter().for_each(|(name, id)| _ = names.entry(*id).or_default().insert(name.clone()));
        let (assignments, gradients) = (store.assignments.clone(), store.gradients.clone());
        Self {
            dag: store.dag.clone(),
            names,
            assignments,
            detached: store.detached.iter().copied().collect(),
            gradients,
        }
    }

    /// Builds in `graph` what `roots` need, with `given` for the inputs that have those numbers.
    fn copy<'g>(
        &self,
        graph: &'g Graph,
        roots: &[NodeId],
        given: FxHashMap<usize, Node<'g>>,
        mut edit: impl FnMut(&str, Node<'g>) -> Node<'g>,
    ) -> Result<FxHashMap<NodeId, Node<'g>>> {
        let (dag, mut sizes) = (&self.dag, Sizes::default());
        for (input, port) in dag.inputs.iter().enumerate() {
            let axes = given.get(&input).into_iter().flat_map(|node| port.shape.iter().zip(node.shape().0));
            for (size, actual) in axes {
                if let DimForm::Name(name) = size.form() {
                    sizes.entry(name).or_insert(actual);
                }
            }
        }
        sizes.extend(derived_names(dag).into_iter().map(|name| (name.clone(), graph.adopt_derived(&name))));
        let (needed, dag) = (dag.needed(0, roots, &dag.guards), resized(dag, &sizes)?);
        let scans = needed
            .iter()
            .filter_map(|&id| if let Op::Scan { scan, .. } = dag[id].op { Some(scan) } else { None });
        let scans = FxHashMap::from_iter(
            BTreeSet::from_iter(scans).into_iter().map(|scan| (scan, graph.open_scan())),
        );

        let mut copies = FxHashMap::<NodeId, Node<'g>>::default();
        for id in needed {
            let (node, mut op) = (&dag[id], dag[id].op.clone());
            if let Op::Carry { scan, .. } | Op::Element(scan) | Op::Scan { scan, .. } = &mut op {
                *scan = scans.get(scan).copied().unwrap_or(*scan);
            }
            let operands = Vec::from_iter(node.operands.iter().map(|operand| copies[operand]));
            let earlier =
                self.names.get(&id).and_then(|names| graph.find(names.first()?)).map(|id| graph.at(id));
            let mut copy = match op {
                Op::Input(input) => input_of(graph, &dag, input, given.get(&input).copied())?,
                // A weight that two calls share is one node, so that it is learnt as one.
                Op::Constant(_) if earlier.is_some_and(|it| it.primitive() == op) => {
                    earlier.expect("it has been found")
                }
                op => with_origins(node.origins.clone(), || {
                    graph.push(op, &operands, node.dtype, node.shape.clone())
                })?,
            };
            graph.check()?;
            if let Some(Rule { inputs, kind }) = self.gradients.get(&id) {
                let moved = |ids: &[NodeId]| ids.iter().map(|id| copies[id].id).collect();
                let kind = match kind {
                    RuleKind::Body(body, captured) => {
                        RuleKind::Body(resized(body, &sizes)?.into(), moved(captured))
                    }
                    other => other.clone(),
                };
                graph.store().gradients.insert(copy.id, Rule { inputs: moved(inputs), kind });
            }
            for name in self.names.get(&id).into_iter().flatten() {
                // This graph's own inputs keep their names.
                if !graph.find(name).is_some_and(|id| matches!(graph.at(id).primitive(), Op::Input(_))) {
                    graph.name(name, copy.id);
                }
                let edited = with_origins(Origins::new(), || edit(name, copy));
                copy = copy.alike(edited)?.expand(copy.shape());
            }
            copies.insert(id, copy);
        }
        scans.into_values().for_each(|scan| graph.store().open_scans[scan] = false);
        graph.store().detached.extend(self.detached.iter().filter_map(|id| Some(copies.get(id)?.id)));
        graph.require_all(&dag.guards)?;
        for state in dag.states.iter().filter(|state| !given.contains_key(&state.input)) {
            let value = self.assignments.get(&state.input).and_then(|value| copies.get(value));
            let name = &dag.inputs[state.input].name;
            value
                .zip(graph.find(name))
                .into_iter()
                .for_each(|(&value, state)| graph.assign(graph.at(state), value));
        }
        Ok(copies)
    }
}

/// What stands in `graph` for an input of `dag`: the node that is `given`, or else its own of that name, new or not.
fn input_of<'g>(graph: &'g Graph, dag: &Dag, input: usize, given: Option<Node<'g>>) -> Result<Node<'g>> {
    let port = &dag.inputs[input];
    let own =
        graph.find(&port.name).map(|id| graph.at(id)).filter(|node| matches!(node.primitive(), Op::Input(_)));
    let Some(node) = given.or(own) else {
        if let Some(state) = dag.state(input) {
            return Ok(graph.state(&port.name, &state.initial));
        }
        let node = graph.input(&port.name, port.dtype, &port.shape);
        graph.check()?;
        graph.store().dag.inputs.last_mut().into_iter().for_each(|new| *new = port.clone());
        return Ok(node);
    };
    let message =
        || format!("the input {:?} is {}{}, and cannot take {node:?}", port.name, port.dtype, port.shape);
    ensure!((node.dtype(), node.rank()) == (port.dtype, port.shape.len()), Graph, "{}", message());
    ensure!(
        given.is_none() || port.pinned.is_none(),
        Graph,
        "the input {:?} is pinned to an example",
        port.name
    );
    port.shape.iter().enumerate().try_fold(node, |node, (axis, &size)| node.conform(axis, size, message))
}

/// The sizes that the host ops of a graph and of its bodies derive.
fn derived_names(dag: &Dag) -> BTreeSet<Arc<str>> {
    let of = |host: &Host| {
        Vec::from_iter(
            host.kind.bodies().iter().flat_map(|body| derived_names(body)).chain(host.binds.clone()),
        )
    };
    dag.hosts().flat_map(|(_, host)| of(host)).collect()
}

/// `dag` with these sizes in place of its names, in its bodies too.
fn resized(dag: &Dag, sizes: &Sizes) -> Result<Dag> {
    let (mut dag, replaced) = (dag.clone(), |size: Dim| size.substitute(&|name| sizes.get(name).copied()));
    let replace = |size: &mut Dim| *size = replaced(*size);
    dag.sizes_mut().for_each(replace);
    dag.inputs.iter_mut().flat_map(|port| port.shape.iter_mut()).for_each(replace);
    dag.guards.iter_mut().flat_map(|Guard { smaller, larger, .. }| [smaller, larger]).for_each(replace);
    for (id, host) in Vec::from_iter(dag.hosts().map(|(id, host)| (id, host.clone()))) {
        let (mut kind, mut results) = (host.kind.clone(), host.results.clone());
        let is_renamed = |name: Arc<str>| replaced(Dim::named(&name)) != Dim::named(&name);
        let is_fixed =
            matches!(&kind, HostKind::Call(segment) if segment.names().into_iter().any(is_renamed));
        ensure!(!is_fixed, Unsupported, "other named sizes for a saved program that has control flow");
        kind.bodies_mut()
            .iter_mut()
            .try_for_each(|body| resized(body, sizes).map(|new| *body = new.into()))?;
        results.iter_mut().flat_map(|(_, shape)| shape.iter_mut()).for_each(replace);
        let binds = host.binds.iter().flat_map(|name| replaced(Dim::named(name)).names()).collect();
        dag.set_op(id, Op::Host(Host::new(kind, results, binds)));
    }
    Ok(dag)
}
