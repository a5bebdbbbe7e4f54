//! Segmentation: a graph with host ops is cut into *segments*, which are compiled like whole graphs.
//!
//! A host op's level is the number of host ops that must run before it, one after another. The ops of one level share
//! a segment, which computes what they need and no earlier segment has. All else waits for a later one, so that it
//! fuses with its readers. In `x.masked(x.greater(0)) * y.exp()`, the first segment is the comparison alone. Then
//! `nonzero` runs, and the second segment is one kernel with the gather, the exponential and the multiplication.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::graph::{Dag, Guard, Host, HostKind, NodeData, NodeId, Op, Origins, Port};
use crate::tensor::{DType, Dim, Shape};

/// `dag` as inputs, host ops and their results; or as it is, if it needs no host op.
pub(crate) fn segment(dag: Dag) -> Dag {
    let needs_host =
        || dag.needed(0, &dag.output_ids(), &dag.guards).iter().any(|&id| matches!(dag[id].op, Op::Host(_)));
    if dag.hosts().next().is_some() && needs_host() { cut(&dag, &[]) } else { dag }
}

struct Cutter<'d> {
    dag: &'d Dag,
    live: BTreeSet<NodeId>,
    /// Whether a node depends on constants and sizes alone. Like a view, it is computed by each segment that reads it.
    is_free: Vec<bool>,
    /// The segment that computes each other node.
    homes: FxHashMap<NodeId, usize>,
    /// The guards of the graph, and of those around it.
    guards: Vec<Guard>,
}

fn cut(dag: &Dag, outer_guards: &[Guard]) -> Dag {
    let (live, binders) = (dag.needed(0, &dag.output_ids(), &dag.guards), dag.binders(0));
    let (mut levels, mut is_free) = (vec![0; dag.len()], vec![false; dag.len()]);
    let mut hosts = BTreeMap::<usize, Vec<NodeId>>::new();
    for &id in &live {
        let node = &dag[id];
        let binders =
            node.names().into_iter().filter_map(|name| binders.get(&name).copied()).filter(|&it| it < id);
        let after =
            |earlier: NodeId| levels[earlier.index()] + usize::from(matches!(dag[earlier].op, Op::Host(_)));
        levels[id.index()] = node.operands.iter().copied().chain(binders).map(after).max().unwrap_or(0);
        is_free[id.index()] = !matches!(node.op, Op::Input(_) | Op::Host(_))
            && node.operands.iter().all(|it| is_free[it.index()]);
        if let Op::Host(_) = node.op {
            hosts.entry(levels[id.index()]).or_default().push(id);
        }
    }
    let guards = [outer_guards, &dag.guards].concat();
    let cutter = Cutter { dag, live, is_free, homes: FxHashMap::default(), guards };
    cutter.run(hosts.into_values().chain([Vec::new()]).collect())
}

impl Cutter<'_> {
    /// `levels` has the host ops that follow each segment.
    fn run(mut self, levels: Vec<Vec<NodeId>>) -> Dag {
        let dag = self.dag;
        let closed =
            |ids: Vec<NodeId>| ids.into_iter().map(|id| (id, self.close_over_free(id))).collect::<Vec<_>>();
        let levels: Vec<_> = levels.into_iter().map(closed).collect();
        let mut exports = vec![BTreeSet::new(); levels.len()];
        for (number, hosts) in levels.iter().enumerate() {
            let operands = hosts.iter().flat_map(|(_, (_, operands))| operands.clone());
            let roots: Vec<_> = if hosts.is_empty() { dag.output_ids() } else { operands.collect() };
            let roots: Vec<_> = roots.into_iter().filter(|&id| !self.is_given(id)).collect();
            let members = self.members(number, &roots);
            let read = members.iter().flat_map(|&id| &dag[id].operands).filter(|id| !members.contains(id));
            for &id in read.chain(&roots).filter(|&&id| !self.is_given(id)) {
                exports[self.homes.get(&id).copied().unwrap_or(number)].insert(id);
            }
        }

        let mut program = dag.emptied();
        (program.is_segmented, program.fallbacks) = (true, dag.fallbacks.clone());
        let inputs = self.live.iter().filter(|&&id| matches!(dag[id].op, Op::Input(_)));
        let mut values: FxHashMap<_, _> = inputs.map(|&id| (id, program.push(dag[id].clone()))).collect();
        for (number, (hosts, exports)) in levels.into_iter().zip(exports).enumerate() {
            if !exports.is_empty() {
                let exports = Vec::from_iter(exports);
                let (call, operands) = self.call(number, &exports);
                push(
                    &mut program,
                    &mut values,
                    call,
                    &operands,
                    Origins::new(),
                    exports.into_iter().enumerate(),
                );
            }
            for (id, (host, operands)) in hosts {
                let results = dag.users(id).filter(|user| self.live.contains(user)).filter_map(|user| {
                    match dag[user].op {
                        Op::Result(number) => Some((number, user)),
                        _ => None,
                    }
                });
                push(
                    &mut program,
                    &mut values,
                    host,
                    &operands,
                    dag[id].origins.clone(),
                    BTreeSet::from_iter(results),
                );
            }
        }
        program.outputs = dag.outputs.iter().map(|(name, id)| (name.clone(), values[id])).collect();
        program
    }

    /// Whether no segment computes it.
    fn is_given(&self, id: NodeId) -> bool {
        let node = &self.dag[id];
        matches!(node.op, Op::Input(_))
            || node.operands.first().is_some_and(|&it| matches!(self.dag[it].op, Op::Host(_)))
    }

    /// The nodes that segment `number` computes for `roots`. It becomes the home of those that have none.
    fn members(&mut self, number: usize, roots: &[NodeId]) -> BTreeSet<NodeId> {
        let (dag, mut members, mut pending) = (self.dag, BTreeSet::new(), roots.to_vec());
        while let Some(id) = pending.pop() {
            let is_repeated = self.is_free[id.index()] || matches!(dag[id].op, Op::View(_));
            if !self.is_given(id)
                && (is_repeated || *self.homes.entry(id).or_insert(number) == number)
                && members.insert(id)
            {
                pending.extend(&dag[id].operands);
                if !is_repeated && dag[id].op.has_results() {
                    pending.extend(dag.users(id).filter(|user| self.live.contains(user)));
                }
            }
        }
        members
    }

    fn call(&mut self, number: usize, exports: &[NodeId]) -> (Host, Vec<NodeId>) {
        let members = self.members(number, exports);
        let (mut body, operands) = self.dag.extract(&members, &[], exports);
        let names = body.names();
        body.guards = self
            .guards
            .iter()
            .filter(|guard| guard.names().all(|name| names.contains(&name)))
            .cloned()
            .collect();
        let carrier = |name: &Arc<str>| {
            Port::new(format!("size {name}").into(), DType::U8, [Dim::named(name), Dim::ZERO].into())
        };
        body.inputs.extend(names.iter().map(carrier));
        let results = exports.iter().map(|&id| (self.dag[id].dtype, self.dag[id].shape.clone())).collect();
        (Host::new(HostKind::Call(Arc::new(body)), results, Vec::new()), operands)
    }

    /// A host op with its bodies cut, and its operands. The free nodes that a body reads move into it, so that
    /// weights are constants there.
    fn close_over_free(&self, id: NodeId) -> (Host, Vec<NodeId>) {
        let (Op::Host(host), operands) = (&self.dag[id].op, &self.dag[id].operands) else {
            unreachable!("it is a host op")
        };
        let carries = match host.kind {
            HostKind::If(_) => 0,
            HostKind::While { carries, .. } => carries,
            _ => return (host.clone(), operands.to_vec()),
        };
        let (mut kind, mut kept, mut rest) = (host.kind.clone(), vec![operands[0]], &operands[1..]);
        for body in kind.bodies_mut() {
            let arguments;
            (arguments, rest) = rest.split_at(body.inputs.len());
            let moves = |input: usize| input >= carries && self.is_free[arguments[input].index()];
            let free: Vec<_> =
                (0..arguments.len()).filter(|&input| moves(input)).map(|input| arguments[input]).collect();
            let mut cone = self.dag.needed(0, &free, &[]);
            cone.retain(|id| self.is_free[id.index()]);
            let (mut whole, _) = self.dag.extract(&cone, &[], &free);
            let mut moved = whole.output_ids().into_iter();
            let inputs =
                body.inputs.iter().enumerate().filter_map(|(input, Port { name, dtype, shape, .. })| {
                    if moves(input) {
                        return moved.next();
                    }
                    kept.push(arguments[input]);
                    Some(whole.push_input(
                        name.clone(),
                        &body.node(Op::Parameter, &[], *dtype, shape.clone(), Origins::new()),
                    ))
                });
            let (inputs, mut copies) = (inputs.collect::<Vec<_>>(), Vec::<NodeId>::new());
            for node in body.ids().map(|id| &body[id]) {
                let operands = node.operands.iter().map(|operand| copies[operand.index()]).collect();
                copies.push(match node.op {
                    Op::Input(input) => inputs[input],
                    _ => whole.push(NodeData { operands, ..node.clone() }),
                });
            }
            whole.set_outputs(body.outputs.iter().map(|(_, id)| copies[id.index()]));
            whole.guards = body.guards.clone();
            *body = Arc::new(cut(&whole, &self.guards));
        }
        (host.with_kind(kind), kept)
    }
}

/// Adds a host op to `program`, and a `Result` for each of the old nodes in `results`.
fn push(
    program: &mut Dag,
    values: &mut FxHashMap<NodeId, NodeId>,
    host: Host,
    operands: &[NodeId],
    origins: Origins,
    results: impl IntoIterator<Item = (usize, NodeId)>,
) {
    let operands: Vec<_> = operands.iter().map(|id| values[id]).collect();
    let whole = program.push(program.node(
        Op::Host(host.clone()),
        &operands,
        DType::Bool,
        Shape::default(),
        origins.clone(),
    ));
    for (number, old) in results {
        let (dtype, shape) = host.results[number].clone();
        values.insert(
            old,
            program.push(program.node(Op::Result(number), &[whole], dtype, shape, origins.clone())),
        );
    }
}
