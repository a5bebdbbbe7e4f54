//! The forward pass: each node joins a group, starts one, or is left to be inlined.
//!
//! Groups are numbered as they start. A node may only join the latest group that it depends on, so
//! every group reads from earlier ones alone, and no cycle can form.

use fusegraph_codegen::ir::Role;
use rustc_hash::FxHashMap;

use super::gemm::{Gemms, Prepared};
use super::group::{Budget, Group, Kind, repeats};
use super::materialize::{Decision, Readers};
use super::space::{Digits, Mapping, Space};
use super::storage::{Region, Storage};
use crate::graph::{AxisList, Dag, Map, NodeId, Op, ScanId, View};
use crate::tensor::Shape;

/// The most nodes in an inlined expression, counted as a tree. It bounds the lowering's recursion.
const MAX_INLINE_SIZE: usize = 96;
/// A zero point, a scale, a cast, and the sum.
const MAX_RESIDUAL_STEPS: usize = 4;

/// Where a node's value comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// Each reader computes it.
    Inline,
    /// A group computes it, as its member with this number.
    Member(usize, usize),
    /// It is in memory, and no one group put it there.
    Memory,
}

pub(super) struct Partition {
    pub groups: Vec<Group>,
    pub sources: Vec<Source>,
}

/// What is known of a node that has been placed.
#[derive(Clone, Copy, Default)]
struct Placed {
    /// The latest group that it depends on.
    latest: Option<usize>,
    /// What it adds to a group that reads it.
    budget: Budget,
    /// How many of its users have not joined its group.
    outside_users: usize,
    /// The value in memory that it is mainly a function of.
    root: Option<NodeId>,
}

struct Partitioner<'d> {
    dag: &'d Dag,
    storage: &'d Storage<'d>,
    decisions: &'d [Decision],
    fuse: bool,
    /// How many GEMMs lie before each node.
    depths: Vec<usize>,
    groups: Vec<Group>,
    sources: Vec<Source>,
    placed: Vec<Placed>,
    /// For a root, a shape and axes: the last group to reduce so, and its operand's mapping.
    reductions: FxHashMap<(NodeId, Shape, AxisList), (usize, Mapping)>,
}

pub(super) fn partition(
    dag: &Dag,
    storage: &Storage<'_>,
    decisions: &[Decision],
    mut gemms: Gemms,
    fuse: bool,
) -> Partition {
    // Nodes are taken by how many GEMMs lie before them, so that a side operand such as a
    // residual is placed before the GEMM whose epilogue reads it.
    let mut depths = vec![0; dag.len()];
    for id in dag.ids() {
        let deepest = dag[id].operands.iter().map(|operand| depths[operand.index()]).max().unwrap_or(0);
        depths[id.index()] = deepest + usize::from(gemms.contains_key(&id));
    }
    let mut order: Vec<NodeId> = dag.ids().collect();
    order.sort_by_key(|id| depths[id.index()]);

    let mut partitioner = Partitioner {
        dag,
        storage,
        decisions,
        fuse,
        depths,
        groups: Vec::new(),
        sources: vec![Source::Memory; dag.len()],
        placed: vec![Placed::default(); dag.len()],
        reductions: FxHashMap::default(),
    };
    for id in order {
        partitioner.place(id, gemms.remove(&id));
        partitioner.note_reads(id);
    }
    for &number in &storage.outputs.copied {
        partitioner.store_into(dag.outputs[number].1, storage.output_region(number), None);
    }
    Partition { groups: partitioner.groups, sources: partitioner.sources }
}

impl Partitioner<'_> {
    fn place(&mut self, id: NodeId, gemm: Option<Prepared>) {
        let (node, decision) = (&self.dag[id], self.decisions[id.index()]);
        let operands = || node.operands.iter().map(|operand| self.placed[operand.index()]);
        let latest = operands().map(|operand| operand.latest).max().flatten();
        let budget = operands().fold(Budget::OP, |budget, operand| budget + operand.budget);
        let root = operands().find_map(|operand| operand.root).filter(|_| node.op != Op::View(View::Expand));
        self.placed[id.index()] = Placed { latest, budget, root, outside_users: 0 };
        let materialize = decision.materialize || budget.ops > MAX_INLINE_SIZE && !decision.pinned;

        if let Some((gemm, space, mapping)) = gemm {
            let kind =
                if let Op::Attention(_) = node.op { Kind::Attention(gemm) } else { Kind::Contract(gemm) };
            let group = self.start(
                kind,
                space,
                node.scope(),
                "a matmul, conv or attention reads its operands from memory",
            );
            return self.enter(id, group, mapping);
        }
        match node.op {
            Op::Input(_)
            | Op::Constant(_)
            | Op::Decode(_)
            | Op::Carry { .. }
            | Op::Element(_)
            | Op::Result(_) => self.in_memory(id, latest),
            Op::Reduce(_, ref axes) => self.place_reduction(id, axes),
            Op::ArgReduce { axis, .. } => self.place_reduction(id, &AxisList::from_slice(&[axis])),
            Op::Scan { scan, carries, .. } => self.close_scan(id, scan, carries),
            Op::Concat(axis) if materialize => {
                let mut region = self.storage.region(id);
                for &piece in &node.operands {
                    self.store_into(piece, region.clone(), node.scope());
                    region.offset = region.offset + self.dag[piece].shape[axis] * region.strides[axis];
                }
                self.after_barrier(id);
            }
            Op::Scatter(axis, _) => {
                if !self.storage.outputs.is_in_place(id) {
                    let region = self.storage.region(id);
                    self.store_into(node.operands[0], region, node.scope());
                }
                self.start_sequential(id, node.operands[1], axis, "a scatter updates memory in place");
            }
            Op::CumSum(axis) | Op::TopK { axis, .. } => self.start_sequential(
                id,
                node.operands[0],
                axis,
                "a running sum or a top-k is a kernel of its own",
            ),
            _ if decision.pinned || !materialize && matches!(node.op, Op::View(_)) => {
                self.sources[id.index()] = Source::Inline
            }
            // Bytes that are stored anyway, or in place of what they are widened to, are widened by each reader.
            Op::Map(Map::Cast)
                if !materialize
                    && self.dag[node.operands[0]].dtype.size() == 1
                    && (self.is_operand(node.operands[0]) || self.is_residual(id)) =>
            {
                self.sources[id.index()] = Source::Inline
            }
            _ => match self.try_join(id, materialize) {
                Ok((group, mapping)) => {
                    if let Op::Map(_) = node.op {
                        node.operands
                            .iter()
                            .for_each(|&operand| self.absorb(operand, group, &mapping, budget));
                    }
                    self.enter(id, group, mapping);
                }
                Err(reason) if materialize => {
                    let (group, mapping) = self.start_pointwise(id, node.scope(), reason);
                    self.enter(id, group, mapping);
                }
                Err(_) => self.sources[id.index()] = Source::Inline,
            },
        }
    }

    /// Whether a GEMM of integers reads these bytes.
    fn is_operand(&self, id: NodeId) -> bool {
        let is_gemm = |user: NodeId| matches!(self.dag[user].op, Op::MatMul | Op::Conv(_));
        self.dag
            .users(id)
            .any(|cast| self.dag.widened_from(cast).is_some() && self.dag.users(cast).any(is_gemm))
    }

    /// Whether a value is only scaled and shifted on its way to the epilogue of a later GEMM.
    fn is_residual(&self, mut id: NodeId) -> bool {
        let depth = |id: NodeId| self.depths[id.index()];
        for _ in 0..MAX_RESIDUAL_STEPS {
            let mut users = self.dag.users(id);
            let (Some(user), None) = (users.next(), users.next()) else { break };
            if self.decisions[id.index()].materialize || !matches!(self.dag[user].op, Op::Map(_)) {
                break;
            }
            let others = self.dag[user].operands.iter().filter(|&&operand| operand != id);
            match others.map(|&other| depth(other)).max() {
                Some(other) if other >= depth(id) => return other > depth(id),
                _ => id = user,
            }
        }
        false
    }

    /// The latest group that `id` depends on, if there is room in it for `id`.
    fn fusion_target(&self, id: NodeId) -> Result<usize, &'static str> {
        let Placed { latest, budget, .. } = self.placed[id.index()];
        let is_update = |id: NodeId| self.decisions[id.index()].is_update;
        let number = latest.ok_or("its reader had already begun a kernel")?;
        match &self.groups[number] {
            _ if !self.fuse => Err("fusion is off"),
            group if !group.is_open() => Err("this kind of kernel takes no epilogue"),
            group if group.scope != self.dag[id].scope() => Err("it is hoisted out of a loop"),
            group if group.members.first().is_some_and(|first| is_update(first.0)) != is_update(id) => {
                Err("a state is updated in place, in a kernel of its own")
            }
            group if !(group.budget + budget).fits() => Err("the kernel is full"),
            _ => Ok(number),
        }
    }

    /// The group and the mapping with which an elementwise node, a gather or a view can be a member.
    fn try_join(&mut self, id: NodeId, materialize: bool) -> Result<(usize, Mapping), &'static str> {
        const ELSEWHERE: &str = "the next op reads it at other positions";
        let (node, group) = (&self.dag[id], self.fusion_target(id)?);
        let inside = |operand: &NodeId| self.placed[operand.index()].latest == Some(group);
        let operands: Vec<NodeId> = match node.op {
            Op::Map(_) => node.operands.iter().copied().filter(inside).collect(),
            Op::Gather(_) if !inside(&node.operands[0]) => vec![node.operands[1]],
            Op::View(_) => vec![id],
            _ => return Err(ELSEWHERE),
        };
        // Work that only a reduction reads is left to it, if its operands are stored anyway.
        if let (Kind::Contract(_), Readers::One(reader)) =
            (&self.groups[group].kind, self.decisions[id.index()].readers)
            && !materialize
            && matches!(self.dag[reader].op, Op::Reduce(..) | Op::ArgReduce { .. })
            && operands.iter().all(|operand| self.decisions[operand.index()].readers == Readers::Many)
        {
            return Err(ELSEWHERE);
        }
        let mappings: Option<Vec<_>> =
            operands.iter().map(|&operand| self.trace(operand, id, group)).collect();
        mappings
            .and_then(|mappings| self.groups[group].meet(&mappings))
            .map(|mapping| (group, mapping))
            .ok_or(ELSEWHERE)
    }

    /// Moves the group that computes `operand` into group `number`, where `operand` is read with
    /// `mapping`, if it is plain elementwise work that nothing else has read so far.
    fn absorb(&mut self, operand: NodeId, number: usize, mapping: &Mapping, reader: Budget) {
        let Source::Member(other, _) = self.sources[operand.index()] else { return };
        let Ok([group, target]) = self.groups.get_disjoint_mut([other, number]) else { return };
        let is_update = |id: &NodeId| self.decisions[id.index()].is_update;
        let updates = target.members.first().is_some_and(|(id, _)| is_update(id));
        let is_plain = |(id, own): &(NodeId, Mapping)| {
            matches!(self.dag[*id].op, Op::Map(_)) && *own == group.members[0].1 && is_update(id) == updates
        };
        let is_free =
            matches!(group.kind, Kind::Pointwise) && !group.is_read && group.destinations.is_empty();
        let fits = group.scope == target.scope && (group.budget + target.budget + reader).fits();
        if is_free && fits && group.members.iter().all(is_plain) {
            target.budget = target.budget + group.budget;
            group.kind = Kind::Barrier;
            for (id, _) in std::mem::take(&mut group.members) {
                self.sources[id.index()] = Source::Member(number, target.members.len());
                self.placed[id.index()].latest = Some(number);
                target.members.push((id, mapping.clone()));
            }
        }
    }

    fn note_reads(&mut self, id: NodeId) {
        let group_of = |id: NodeId| {
            if let Source::Member(group, _) = self.sources[id.index()] { Some(group) } else { None }
        };
        for group in self.dag[id].operands.iter().filter_map(|&operand| group_of(operand)) {
            self.groups[group].is_read |= group_of(id) != Some(group);
        }
    }

    /// The mapping of `id` in a group, if it is a member or a view of one. `joining` is being placed.
    fn trace(&mut self, id: NodeId, joining: NodeId, group: usize) -> Option<Mapping> {
        let node = &self.dag[id];
        match (self.sources[id.index()], &node.op) {
            (Source::Member(owner, number), _) => {
                (owner == group).then(|| self.groups[group].members[number].1.clone())
            }
            (source, Op::View(view)) if source == Source::Inline || id == joining => {
                let mapping = self.trace(node.operands[0], joining, group)?;
                self.groups[group].follow(view, mapping, &node.shape)
            }
            _ => None,
        }
    }

    fn place_reduction(&mut self, id: NodeId, axes: &AxisList) {
        let (operand, scope) = (self.dag[id].operands[0], self.dag[id].scope());
        let Placed { latest, budget, root, .. } = self.placed[id.index()];
        let key =
            root.filter(|_| self.fuse).map(|root| (root, self.dag[operand].shape.clone(), axes.clone()));
        let joined = self.fusion_target(id).and_then(|group| {
            let mapping =
                self.trace(operand, id, group).and_then(|mapping| self.groups[group].meet(&[mapping]));
            let mapping = mapping.filter(|mapping| self.groups[group].reduce_along(mapping, axes));
            mapping.map(|mapping| (group, mapping)).ok_or("a reduction needs whole rows of it")
        });
        // Reductions of one value, such as its mean and the mean of its square, share their loads.
        let sibling = key.as_ref().and_then(|key| self.reductions.get(key)).filter(|&&(number, _)| {
            let group = &self.groups[number];
            Some(number) > latest && group.scope == scope && (group.budget + budget).fits()
        });
        let (group, mut mapping) = match (joined, sibling.cloned()) {
            (Ok(found), _) | (_, Some(found)) => found,
            (Err(reason), None) => {
                let (group, mapping) = self.start_pointwise(operand, scope, reason);
                self.groups[group].reduce_along(&mapping, axes);
                (group, mapping)
            }
        };
        self.reductions.extend(key.map(|key| (key, (group, mapping.clone()))));
        self.groups[group].reduced.insert(id, mapping.clone());
        axes.iter().for_each(|&axis| mapping[axis] = Digits::new());
        self.enter(id, group, mapping);
    }

    /// Has a scan's carries and emitted values written where the next step and its results find them.
    fn close_scan(&mut self, id: NodeId, scan: ScanId, carries: usize) {
        let (dag, node) = (self.dag, &self.dag[id]);
        for (&carry, &next) in node.operands[..carries].iter().zip(&node.operands[carries..]) {
            let (first, second) = self.storage.carry_targets(carry, scan);
            self.store_into(dag[carry].operands[0], first, node.scope());
            self.store_into(next, second, Some(scan));
        }
        for result in dag.users(id) {
            if let Op::Result(number) = dag[result].op
                && number >= carries
            {
                let region = self.storage.region(result).at_step(self.storage.scope(scan));
                self.store_into(node.operands[carries + number], region, Some(scan));
            }
        }
        self.after_barrier(id);
    }

    /// Has `id` written to `region`: by the group that computes it if possible, and else by a new one.
    fn store_into(&mut self, id: NodeId, region: Region, scope: Option<ScanId>) {
        let target = self.fusion_target(id).ok().filter(|&group| self.groups[group].scope == scope);
        let found = target
            .and_then(|group| Some((group, self.trace(id, id, group).filter(|mapping| !repeats(mapping))?)));
        let (group, mapping) =
            found.unwrap_or_else(|| self.start_pointwise(id, scope, "it is copied into place"));
        let group = &mut self.groups[group];
        group.budget = group.budget + self.placed[id.index()].budget + Budget::ACCESS;
        group.destinations.push((id, mapping, region));
    }

    fn start(&mut self, kind: Kind, space: Space, scope: Option<ScanId>, reason: &'static str) -> usize {
        self.groups.push(Group::new(kind, space, scope, reason));
        self.groups.len() - 1
    }

    /// Starts a group with a point for each element of `id`.
    fn start_pointwise(
        &mut self,
        id: NodeId,
        scope: Option<ScanId>,
        reason: &'static str,
    ) -> (usize, Mapping) {
        let mut space = Space::default();
        let mapping =
            self.dag[id].shape.iter().map(|&size| space.add_digits(size, Role::Outer, false)).collect();
        (self.start(Kind::Pointwise, space, scope, reason), mapping)
    }

    /// Starts a group in which `id` runs in order along an axis of `operand`.
    fn start_sequential(&mut self, id: NodeId, operand: NodeId, along: usize, reason: &'static str) {
        let mut space = Space::default();
        let role = |axis| if axis == along { Role::Inner } else { Role::Outer };
        let axes = self.dag[operand].shape.iter().enumerate();
        let mapping = axes.map(|(axis, &size)| space.add_digits(size, role(axis), axis == along)).collect();
        let group = self.start(Kind::Alone, space, self.dag[id].scope(), reason);
        self.enter(id, group, mapping);
    }

    fn enter(&mut self, id: NodeId, number: usize, mapping: Mapping) {
        let group = &mut self.groups[number];
        group.budget = group.budget + self.placed[id.index()].budget + Budget::ACCESS;
        for &operand in &self.dag[id].operands {
            // A fellow member is not loaded, and is not stored either once all its users are members.
            if matches!(self.sources[operand.index()], Source::Member(owner, _) if owner == number) {
                let outside_users = &mut self.placed[operand.index()].outside_users;
                *outside_users -= 1;
                group.budget.pointers -=
                    1 + usize::from(*outside_users == 0 && !self.storage.outputs.has(operand));
            }
        }
        group.members.push((id, mapping));
        self.sources[id.index()] = Source::Member(number, group.members.len() - 1);
        self.in_memory(id, Some(number));
    }

    fn in_memory(&mut self, id: NodeId, latest: Option<usize>) {
        let outside_users = self.dag.users(id).count();
        self.placed[id.index()] = Placed { latest, budget: Budget::ACCESS, root: Some(id), outside_users };
    }

    fn after_barrier(&mut self, id: NodeId) {
        let barrier = self.start(Kind::Barrier, Space::default(), None, "");
        self.in_memory(id, Some(barrier));
    }
}
