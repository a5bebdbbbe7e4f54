//! Lowering: a group's nodes become instructions, and its views index expressions with guards.

use std::sync::Arc;

use fusegraph_codegen::ir::{
    self, Access, Atom, Attention, BinaryOp, Contract, Encoding, Kernel, KernelKind, ReduceOp, Store, Type,
    Value,
};
use rustc_hash::FxHashMap;

use super::address::{Body, Inside, Position, fixed, variable};
use super::gemm::Gemm;
use super::group::{Group, Kind};
use super::layout::Direct;
use super::partition::Source;
use super::space::Mapping;
use super::storage::{Region, Storage};
use super::work::{Argument, Lookup, Notes, StorageClass};
use crate::Precision;
use crate::graph::{Dag, Map, NodeId, Op, Origin, View};
use crate::tensor::{DType, Dim, Number};

/// A group as a kernel whose axes are still those of the group's space.
pub(super) struct Lowered<'d> {
    /// With no axes or parameters yet.
    pub kernel: Kernel<Dim>,
    pub body: Body<'d>,
    pub arguments: Vec<Argument>,
    origins: Vec<Arc<Origin>>,
    pub stored: Vec<NodeId>,
    lookups: Vec<Lookup>,
    /// The groups whose results it reads.
    pub producers: Vec<usize>,
}

impl Lowered<'_> {
    /// What the kernel is to the user. `cut` is why fusion went no further.
    pub fn notes(&self, dag: &Dag, cut: &'static str) -> Notes {
        let mut origins = self.origins.clone();
        origins.sort_by_key(|origin| (origin.rank, Arc::as_ptr(origin)));
        origins.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let stored = || self.stored.iter().map(|&id| &dag[id]);
        Notes {
            ops: origins.iter().map(|origin| origin.op.clone()).collect(),
            origins,
            results: stored().map(|node| format!("{}{}", node.dtype, node.shape)).collect(),
            originals: stored().filter_map(|node| node.original).collect(),
            cut,
            lookups: self.lookups.clone(),
        }
    }
}

struct Lowering<'d> {
    dag: &'d Dag,
    storage: &'d Storage<'d>,
    sources: &'d [Source],
    group: &'d Group,
    lowered: Lowered<'d>,
    members: FxHashMap<NodeId, Value>,
    inlined: FxHashMap<(NodeId, Vec<Position>, Inside), Value>,
    /// The site of each lookup, by its position, its size and its guard.
    sites: FxHashMap<(Value, Dim, Option<Value>), usize>,
    slots: FxHashMap<(Argument, bool, bool), usize>,
}

/// Lowers a group, unless it has nothing to store.
pub(super) fn lower<'d>(
    dag: &'d Dag,
    storage: &'d Storage<'d>,
    sources: &'d [Source],
    group: &'d Group,
    is_stored: impl Fn(NodeId) -> bool,
) -> Option<Lowered<'d>> {
    let is_needed = |id: NodeId| dag[id].shape.elements() != Dim::ZERO;
    let wanted: Vec<_> = group.members.iter().filter(|(id, _)| is_stored(*id) && is_needed(*id)).collect();
    let destinations: Vec<_> =
        group.destinations.iter().filter(|destination| is_needed(destination.0)).collect();
    if wanted.is_empty() && destinations.is_empty() {
        return None;
    }
    let kernel = Kernel {
        axes: Vec::new(),
        buffers: Vec::new(),
        params: Vec::new(),
        body: Vec::new(),
        stores: Vec::new(),
        kind: KernelKind::Pointwise,
    };
    let (body, stored) = (Body::new(group.space.clone(), &dag.env), Vec::new());
    let lowered = Lowered {
        kernel,
        body,
        arguments: Vec::new(),
        origins: Vec::new(),
        stored,
        lookups: Vec::new(),
        producers: Vec::new(),
    };
    let (members, inlined, sites, slots) = Default::default();
    let mut lowering = Lowering { dag, storage, sources, group, lowered, members, inlined, sites, slots };

    lowering.lowered.kernel.kind = match &group.kind {
        Kind::Attention(gemm) => lowering.attention(gemm),
        Kind::Alone => lowering.sequential(),
        Kind::Contract(gemm) => lowering.contract(gemm),
        Kind::Reduction => KernelKind::Reduction,
        Kind::Pointwise | Kind::Barrier => KernelKind::Pointwise,
    };
    if group.is_open() {
        for (id, mapping) in &group.members {
            let value = lowering.member(*id, mapping);
            lowering.members.insert(*id, value);
        }
        for (id, mapping) in wanted {
            let region = lowering.storage.region(*id);
            lowering.store_node(*id, mapping, &region);
        }
        destinations.into_iter().for_each(|(id, mapping, region)| lowering.store_node(*id, mapping, region));
    }
    Some(lowering.lowered)
}

impl<'d> Lowering<'d> {
    fn body(&mut self) -> &mut Body<'d> {
        &mut self.lowered.body
    }

    fn emit(&mut self, op: ir::Op<Dim>, dtype: DType) -> Value {
        self.body().emit(op, Type::Data(dtype.widened()))
    }

    fn note(&mut self, id: NodeId) {
        self.lowered.origins.extend(self.dag[id].origins.iter().cloned());
    }

    fn contract(&mut self, gemm: &Gemm) -> KernelKind<Dim> {
        let Gemm { ref operands, ref windows, mut precision, rounds_lhs, .. } = *gemm;
        let (lhs, weights) = (self.direct(&operands[0], false), &self.dag[operands[1].base]);
        let (rhs, encoding) = if let Op::Decode(blocks) = weights.op {
            let regions: Vec<_> = weights.operands.iter().map(|&part| self.storage.region(part)).collect();
            let parts: Vec<_> = regions.iter().map(|region| self.slot(region, false, true)).collect();
            if rounds_lhs && precision == Precision::F32 {
                precision = Precision::TF32;
            }
            let encoding = Encoding { blocks, scales: parts[1], shifts: parts.get(2).copied(), rounds_lhs };
            (Access { buffer: parts[0], index: operands[1].address.clone() }, Some(encoding))
        } else {
            (self.direct(&operands[1], true), None)
        };
        if [&lhs, &rhs].map(|it| self.lowered.kernel.buffers[it.buffer].dtype) == [DType::U8, DType::I8] {
            precision = Precision::INT8;
        }
        KernelKind::Contract(Contract { lhs, rhs, windows: windows.clone(), precision, encoding })
    }

    fn attention(&mut self, gemm: &Gemm) -> KernelKind<Dim> {
        let (id, mapping) = &self.group.members[0];
        let [query, key, value] = [0, 1, 2].map(|operand| self.direct(&gemm.operands[operand], false));
        let mut at = self.body().positions(&gemm.scores);
        let score = self.value(self.dag[*id].operands[3], &at, Inside::Always);
        at.last_mut().into_iter().for_each(|key| *key = fixed(Dim::ZERO));
        let range = self.dag[*id].operands[4..]
            .first_chunk()
            .map(|bounds| bounds.map(|it| self.value(it, &at, Inside::Always)));
        let (at, region) = (self.body().positions(mapping), self.storage.region(*id));
        let output = self.target(*id, &region, &at);
        let Op::Attention(zeroed) = self.dag[*id].op else { unreachable!("the group is of attention") };
        self.note(*id);
        KernelKind::Attention(Attention {
            query,
            key,
            value,
            output,
            score,
            range,
            zeroed,
            precision: gemm.precision,
        })
    }

    /// A scatter, a running sum or a top-k.
    fn sequential(&mut self) -> KernelKind<Dim> {
        let (id, mapping) = &self.group.members[0];
        let (node, mut at) = (&self.dag[*id], self.body().positions(mapping));
        let value = self.value(node.operands[node.operands.len() - 1], &at, Inside::Always);
        let kind = match node.op {
            Op::Scatter(axis, combiner) => {
                at[axis] = self.lookup(*id, &at, node.shape[axis], Inside::Always);
                KernelKind::Scatter(combiner)
            }
            Op::TopK { axis, largest } => KernelKind::TopK { count: node.shape[axis], largest },
            _ => KernelKind::CumSum,
        };
        let region = self.storage.region(*id);
        let target = self.target(*id, &region, &at);
        self.lowered.kernel.stores.push(Store { target, value, per_row: false });
        self.note(*id);
        kind
    }

    fn member(&mut self, id: NodeId, mapping: &Mapping) -> Value {
        let node = &self.dag[id];
        match node.op {
            Op::MatMul | Op::Conv(_) => {
                self.note(id);
                self.emit(ir::Op::Accumulator, node.dtype)
            }
            Op::Reduce(op, _) => {
                let at = self.lowered.body.positions(&self.group.reduced[&id]);
                let operand = self.value(node.operands[0], &at, Inside::Always);
                self.note(id);
                self.emit(ir::Op::Reduce(op, operand), node.dtype)
            }
            Op::ArgReduce { axis, largest, last } => self.arg_reduce(id, axis, largest, last),
            _ => {
                let at = self.body().positions(mapping);
                self.compute(id, &at, Inside::Always)
            }
        }
    }

    /// Two passes over the row: one finds the extreme, and the next the first or the last position that has it.
    fn arg_reduce(&mut self, id: NodeId, axis: usize, largest: bool, last: bool) -> Value {
        let (operand, at) = (self.dag[id].operands[0], self.lowered.body.positions(&self.group.reduced[&id]));
        let (value, dtype) = (self.value(operand, &at, Inside::Always), self.dag[operand].dtype);
        let extreme =
            self.emit(ir::Op::Reduce(if largest { ReduceOp::Max } else { ReduceOp::Min }, value), dtype);
        let mut is_extreme = self.emit(ir::Op::Binary(BinaryOp::Equal, value, extreme), DType::Bool);
        if dtype.is_float() {
            let is_nan = self.emit(ir::Op::Binary(BinaryOp::NotEqual, value, value), DType::Bool);
            is_extreme = self.emit(ir::Op::Binary(BinaryOp::Or, is_extreme, is_nan), DType::Bool);
        }
        let (pick, worst) = if last {
            (ReduceOp::Max, Dim::ZERO)
        } else {
            (ReduceOp::Min, self.dag[operand].shape[axis] - 1)
        };
        let [position, worst] =
            [at[axis].clone(), fixed(worst)].map(|it| self.emit(ir::Op::IndexValue(it), DType::I64));
        let candidate = self.emit(ir::Op::Select(is_extreme, position, worst), DType::I64);
        self.note(id);
        self.emit(ir::Op::Reduce(pick, candidate), DType::I64)
    }

    /// The element of `id` at `at`. Outside `guard` any value will do, but no memory is touched.
    fn value(&mut self, id: NodeId, at: &[Position], guard: Inside) -> Value {
        // A member is only ever read at the point where it is computed.
        if let Some(&value) = self.members.get(&id) {
            return value;
        }
        if guard == Inside::Never {
            return self.zero(self.dag[id].dtype);
        }
        if self.sources[id.index()] != Source::Inline {
            let region = self.read(id);
            let source = Access { buffer: self.slot(&region, false, false), index: region.address(at) };
            return self.emit(ir::Op::Load { source, guard: condition(guard) }, self.dag[id].dtype);
        }
        let key = (id, at.to_vec(), guard);
        if let Some(&value) = self.inlined.get(&key) {
            return value;
        }
        let value = self.compute(id, at, guard);
        self.inlined.insert(key, value);
        value
    }

    fn compute(&mut self, id: NodeId, at: &[Position], guard: Inside) -> Value {
        let node = &self.dag[id];
        if !matches!(node.op, Op::View(_) | Op::Literal(_) | Op::Size(_)) {
            self.note(id);
        }
        let op = match node.op {
            Op::Literal(scalar) => ir::Op::Constant(scalar),
            Op::Size(size) => ir::Op::IndexValue(fixed(size)),
            Op::Iota => ir::Op::IndexValue(at[0].clone()),
            Op::RawScores(_) => ir::Op::Accumulator,
            Op::Map(map) => {
                let values: Vec<Value> =
                    node.operands.iter().map(|&operand| self.value(operand, at, guard)).collect();
                match map {
                    Map::Unary(op) => ir::Op::Unary(op, values[0]),
                    Map::Binary(op) => ir::Op::Binary(op, values[0], values[1]),
                    Map::Select => ir::Op::Select(values[0], values[1], values[2]),
                    Map::Cast if self.dag[node.operands[0]].dtype.widened() == node.dtype => {
                        return values[0];
                    }
                    Map::Cast => ir::Op::Cast(node.dtype, values[0]),
                }
            }
            Op::View(ref view) => {
                let operand = node.operands[0];
                let (source, inside) =
                    self.lowered.body.look_through(view, at, &node.shape, &self.dag[operand].shape);
                let filler = match *view {
                    View::Pad { value, .. } => self.emit(ir::Op::Constant(value), node.dtype),
                    _ => self.zero(node.dtype),
                };
                return self.value_or(operand, &source, guard, inside, filler);
            }
            Op::Concat(axis) => {
                let (mut source, mut value) = (at.to_vec(), self.zero(node.dtype));
                for &piece in &node.operands {
                    let size = self.dag[piece].shape[axis];
                    let inside = self.body().within(&source[axis], size);
                    value = self.value_or(piece, &source, guard, inside, value);
                    source[axis].offset = source[axis].offset - size;
                }
                return value;
            }
            Op::Gather(axis) => {
                let (data, mut source) = (node.operands[0], at.to_vec());
                source[axis] = self.lookup(id, at, self.dag[data].shape[axis], guard);
                return self.value(data, &source, guard);
            }
            ref other => unreachable!("{other:?} is never inlined"),
        };
        self.emit(op, node.dtype)
    }

    /// The element of `id` where the position is `inside` it, and `filler` elsewhere.
    fn value_or(
        &mut self,
        id: NodeId,
        at: &[Position],
        guard: Inside,
        inside: Inside,
        filler: Value,
    ) -> Value {
        let guard = self.body().both(guard, inside);
        let (value, dtype) = (self.value(id, at, guard), self.dag[id].dtype);
        let is_guarded_load = matches!(self.lowered.body.insts[value.0].op,
            ir::Op::Load { guard: own, .. } if own == condition(guard));
        match inside {
            Inside::Never => filler,
            Inside::Where(inside) if !is_guarded_load || filler != self.zero(dtype) => {
                self.emit(ir::Op::Select(inside, value, filler), dtype)
            }
            _ => value,
        }
    }

    fn zero(&mut self, dtype: DType) -> Value {
        self.emit(ir::Op::Constant(Number::Integer(0).to_scalar(dtype)), dtype)
    }

    /// The element at `at` of a gather's or a scatter's positions, as a checked position below `size`.
    fn lookup(&mut self, id: NodeId, at: &[Position], size: Dim, guard: Inside) -> Position {
        let (position, guard) = (self.value(self.dag[id].operands[1], at, guard), condition(guard));
        let lookups = &mut self.lowered.lookups;
        let site = *self.sites.entry((position, size, guard)).or_insert_with(|| {
            lookups.push(Lookup { origin: self.dag[id].origins.first().cloned(), size });
            lookups.len() - 1
        });
        variable(Atom::Value(
            self.body().emit(ir::Op::CheckedIndex { position, size, guard, site }, Type::Index),
        ))
    }

    fn read(&mut self, id: NodeId) -> Region {
        if let Source::Member(group, _) = self.sources[id.index()] {
            self.lowered.producers.push(group);
        }
        self.storage.region(id)
    }

    fn direct(&mut self, direct: &Direct, may_pack: bool) -> Access<Dim> {
        let region = self.read(direct.base);
        let index = Position { offset: direct.address.offset + region.offset, ..direct.address.clone() };
        let space = &self.lowered.body.space;
        // Packing comes before any run has checked the named sizes that the views may rest on.
        let is_within = || {
            let mut ends = [index.offset.known()?; 2];
            for &(atom, stride) in &index.terms {
                let Atom::Axis(axis) = atom else { return None };
                let span = (space[axis].extent.known()? - 1).max(0).checked_mul(stride.known()?)?;
                let end = &mut ends[usize::from(span > 0)];
                *end = end.checked_add(span)?;
            }
            Some(ends[0] >= 0 && ends[1] < self.dag[direct.base].shape.elements().known()?)
        };
        // An axis that a constant is broadcast along is not in its address, but is packed all the same.
        let packed_roles = [ir::Role::Batch, ir::Role::Column, ir::Role::Tap, ir::Role::Depth];
        let packed = space.all_leaves().into_iter().filter(|&leaf| packed_roles.contains(&space[leaf].role));
        let packable = may_pack
            && matches!(self.dag[direct.base].op, Op::Constant(_))
            && is_within() == Some(true)
            && packed.into_iter().all(|leaf| space[leaf].extent.known().is_some());
        Access { buffer: self.slot(&region, false, packable), index }
    }

    fn store_node(&mut self, id: NodeId, mapping: &Mapping, region: &Region) {
        let at = self.body().positions(mapping);
        let (value, target) = (self.value(id, &at, Inside::Always), self.target(id, region, &at));
        self.lowered.kernel.stores.push(Store { target, value, per_row: self.group.is_per_row(mapping) });
    }

    fn target(&mut self, id: NodeId, region: &Region, at: &[Position]) -> Access<Dim> {
        self.lowered.stored.push(id);
        Access { buffer: self.slot(region, true, false), index: region.address(at) }
    }

    /// The kernel's pointer argument for a region.
    fn slot(&mut self, region: &Region, written: bool, packable: bool) -> usize {
        let Lowered { kernel, arguments, .. } = &mut self.lowered;
        *self.slots.entry((region.argument.clone(), written, packable)).or_insert_with(|| {
            let buffer = self.storage.buffer(region.argument.buffer);
            debug_assert!(
                !written || !matches!(buffer.class, StorageClass::Input(_) | StorageClass::Constant(_))
            );
            let strides = region.argument.cursors.iter().map(|cursor| cursor.stride * buffer.dtype.size());
            let alignment = strides.fold(16, |max, bytes| bytes.alignment(max)) as usize;
            kernel.buffers.push(ir::Buffer {
                dtype: buffer.dtype,
                written,
                alignment,
                packable,
                packed: false,
            });
            arguments.push(region.argument.clone());
            arguments.len() - 1
        })
    }
}

fn condition(guard: Inside) -> Option<Value> {
    if let Inside::Where(value) = guard { Some(value) } else { None }
}
