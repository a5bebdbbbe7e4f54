//! The steps that evaluate indices, and that load and store.

use fusegraph_codegen::ir::{Access, Atom, BinaryOp, Index, KernelKind, Scalar, Store, Value};

use super::assemble::Simple;
use super::builder::{Instruction, SlotInfo};
use super::chain::Operation;
use super::copy::MaskRows;
use super::lanewise::lanewise;
use super::program::{Affine, Slot, SlotLayout, Span, Step, Storage};
use super::shuffle::GatherWords;
use super::{Builder, memory, scalar};
use crate::DType;

impl Builder<'_> {
    /// The part of an index that is affine in the axes: at the tile's first point, and its strides over the tile.
    fn affine(&self, index: &Index<i64>) -> (Affine, [i64; 2], Span) {
        let strides = index.terms.iter().filter_map(|&(atom, stride)| match atom {
            Atom::Axis(axis) => Some((axis, stride)),
            Atom::Value(_) => None,
        });
        let along = |axis: Option<usize>, max: usize| match axis.and_then(|axis| index.stride(axis)) {
            Some(stride) if max > 1 && stride != 0 => (stride, max),
            _ => (0, 1),
        };
        let (row, rows) = along(self.tiling.row_axis, self.tiling.rows);
        let (lane, width) = along(self.tiling.lane_axis, self.tiling.width);
        (Affine { offset: index.offset, strides: strides.collect() }, [row, lane], Span { rows, width })
    }

    /// The parts of an index that come from computed values: the uniform one, the one that varies only
    /// along the rows, and the rest.
    fn displacements(&mut self, index: &Index<i64>) -> [Slot; 3] {
        let mut sums = [Self::ZERO; 3];
        for &(atom, stride) in &index.terms {
            let Atom::Value(value) = atom else { continue };
            let mut term = self.value(value);
            if stride != 1 {
                let stride = self.integer(stride);
                term = self.binary(BinaryOp::Mul, term, stride);
            }
            let span = self.info[term.0].span;
            let part = if span.width > 1 { 2 } else { usize::from(span.rows > 1) };
            sums[part] = self.sum([sums[part], term]);
        }
        sums
    }

    fn sum(&mut self, terms: impl IntoIterator<Item = Slot>) -> Slot {
        let terms = terms.into_iter().filter(|&term| term != Self::ZERO);
        terms.reduce(|sum, term| self.binary(BinaryOp::Add, sum, term)).unwrap_or(Self::ZERO)
    }

    pub(super) fn position(&mut self, index: &Index<i64>) -> Slot {
        let (origin, strides, span) = self.affine(index);
        let mut position = self.register(DType::I64, Span::POINT);
        self.push(Step::Evaluate { out: position, origin });
        if span != Span::POINT {
            let [row, lane] = strides.map(|stride| self.integer(stride));
            position = self.apply_over(span, scalar::count(self.simd), DType::I64, &[position, row, lane]);
        }
        let displacements = self.displacements(index);
        self.sum(displacements.into_iter().chain([position]))
    }

    pub(super) fn within(&mut self, position: Slot, size: i64) -> Slot {
        let size = self.integer(size.max(0));
        self.apply(scalar::binary(self.simd, BinaryOp::Less, DType::U64), DType::Bool, &[position, size])
    }

    fn guard(&mut self, guard: Option<Value>) -> Slot {
        match guard {
            Some(guard) => self.value(guard),
            None => self.constant(Scalar { dtype: DType::Bool, bits: 1 }),
        }
    }

    pub(super) fn lookup(&mut self, position: Value, size: i64, guard: Option<Value>, site: usize) -> Slot {
        let (position, count, guard) = (self.value(position), self.integer(size), self.guard(guard));
        // Where the guard holds the size is not 0, so 0 is in range and can stand for no fault.
        let fault = lanewise!(self.simd, |x: i64, size: i64, guard: u32| {
            if (guard == 0) | ((x >= -size) & (x < size)) { 0 } else { x }
        });
        let faults = self.apply(fault, DType::I64, &[position, count, guard]);
        self.push(Step::Check { faults, site, span: self.info[faults.0].span });
        let from_start = lanewise!(self.simd, |x: i64, size: i64| {
            let position = x.wrapping_add(x >> 63 & size);
            if (position as u64) < size as u64 { position } else { 0 }
        });
        self.apply(from_start, DType::I64, &[position, count])
    }

    /// A view of a buffer, and the elements that each point is yet to be displaced by: for its row, and for itself.
    fn locate(&mut self, access: &Access<i64>) -> (Slot, [Slot; 2]) {
        let (origin, strides, span) = self.affine(&access.index);
        let (buffer, dtype) = (access.buffer, self.kernel.buffers[access.buffer].dtype);
        let [row, lane] = strides.map(|stride| (stride as isize).wrapping_mul(dtype.size() as isize));
        let [shift, rest @ ..] = self.displacements(&access.index);
        let out = self.slot(dtype, span, SlotLayout { storage: Storage::Elsewhere, row, lane });
        self.push(Step::Locate { out, buffer, size: dtype.size(), origin, shift });
        (out, rest)
    }

    /// Whether a view of a buffer can stand in for a register.
    fn is_like_register(&self, view: Slot) -> bool {
        let SlotInfo { dtype, layout, .. } = self.info[view.0];
        matches!(dtype, DType::F32 | DType::F64 | DType::I32 | DType::I64 | DType::U64)
            && (layout.lane == 0 || layout.lane == dtype.size() as isize)
    }

    /// The links that load and store a view whose lanes are not as a register's, if a chain can.
    fn transfers(&self, view: Slot) -> [Option<Operation>; 2] {
        let SlotInfo { dtype, layout, .. } = self.info[view.0];
        match dtype {
            _ if layout.lane == dtype.size() as isize => Operation::transfers(dtype),
            // Two rows that interleave are stored together, in whole vectors.
            DType::F32 | DType::I32 if layout.lane == 8 => {
                [Some(Operation::LoadEven), Some(Operation::StoreEven).filter(|_| layout.row != 4)]
            }
            _ => [None; 2],
        }
    }

    pub(super) fn load(&mut self, source: &Access<i64>, guard: Option<Value>) -> Slot {
        let (view, displacements @ [by_row, rest]) = self.locate(source);
        let (dtype, span) = (self.info[view.0].dtype, |slot: Slot| self.info[slot.0].span);
        let is_separable = span(rest).rows == 1 && span(view).union(span(rest)).width > 1;
        if guard.is_none()
            && displacements != [Self::ZERO; 2]
            && matches!(dtype, DType::F32 | DType::I32)
            && is_separable
        {
            return self.apply(self.simd.compiled::<GatherWords>(), dtype, &[view, by_row, rest]);
        }
        let displacement = self.sum(displacements);
        if guard.is_some() || displacement != Self::ZERO {
            let (guard, zero) = (self.guard(guard), self.constant(Scalar { dtype: DType::F32, bits: 0 }));
            let masked =
                if displacement == Self::ZERO { self.masked_load([guard, view, zero]) } else { None };
            masked.unwrap_or_else(|| {
                self.apply(memory::gather(self.simd, dtype), dtype.widened(), &[view, displacement, guard])
            })
        } else if self.is_like_register(view) {
            view
        } else if let [Some(load), _] = self.transfers(view) {
            self.operate(load, dtype.widened(), view, None)
        } else {
            self.apply(memory::read(self.simd, dtype, dtype), dtype.widened(), &[view])
        }
    }

    /// A row-masked load, if `guard` selects whole rows of `source` or `fill`. It is free where no row is masked.
    pub(super) fn masked_load(&mut self, [guard, source, fill]: [Slot; 3]) -> Option<Slot> {
        let SlotInfo { dtype, span, layout, .. } = self.info[source.0];
        let is_by_row =
            |slot: Slot| self.info[slot.0].span.width == 1 && self.info[slot.0].span.rows <= span.rows;
        if dtype != DType::F32 || layout.lane != 4 || !is_by_row(guard) || !is_by_row(fill) {
            return None;
        }
        let (spare, out) = (
            self.register(dtype, span),
            self.slot(dtype, span, SlotLayout { storage: Storage::Elsewhere, ..layout }),
        );
        [source, spare].into_iter().for_each(|slot| self.info[slot.0].kept = true);
        self.push(Step::MaskedLoad {
            run: self.simd.compiled::<MaskRows>(),
            out,
            spare,
            inputs: [source, guard, fill],
        });
        Some(out)
    }

    /// Has the last sequence prefetch what an access will touch `distance` further along `axis`, if that is a
    /// whole tile of contiguous words.
    pub fn prefetch(&mut self, access: &Access<i64>, axis: usize, distance: usize) {
        let (_, [_, lane], span) = self.affine(&access.index);
        let is_plain =
            self.kernel.buffers[access.buffer].dtype.size() == 4 && access.index.values().next().is_none();
        if let Some(stride) =
            access.index.stride(axis).filter(|_| is_plain && lane == 1 && span == self.tile())
        {
            let mut ahead = access.clone();
            ahead.index.offset += stride * distance as i64;
            let (view, _) = self.locate(&ahead);
            self.ahead.push((view, span));
        }
    }

    /// Computes a value and stores it as the kernel's kind says.
    pub fn store(&mut self, store: &Store<i64>) {
        let mut value = self.value(store.value);
        let mut span = if store.per_row { self.outer() } else { self.tile() };
        if let KernelKind::CumSum | KernelKind::TopK { .. } = self.kernel.kind {
            (value, span) = self.whole_row(value);
        }
        let (target, displacements) = self.locate(&store.target);
        let dtype = self.info[target.0].dtype;
        if let KernelKind::Scatter(combiner) = self.kernel.kind {
            let displacement = self.sum(displacements);
            // A tile of whole rows at one position is stored as any other is.
            let is_plain = displacement == Self::ZERO
                && self.is_like_register(target)
                && self.info[target.0].span == span;
            let adds = combiner == Some(BinaryOp::Add) && !is_plain;
            if let Some(op) = combiner.filter(|_| !adds) {
                let inputs = [target, displacement, self.guard(None)];
                let old = if is_plain {
                    target
                } else {
                    self.apply(memory::gather(self.simd, dtype), dtype.widened(), &inputs)
                };
                value = self.binary(op, old, value);
            }
            match is_plain {
                true => self.copy_into(target, value, span),
                false => {
                    self.emit(memory::scatter(self.simd, dtype, adds), target, &[value, displacement], span)
                }
            }
        } else if let [_, operation @ Some(_)] = self.transfers(target) {
            self.steps().push(Instruction::Simple(Simple {
                operation,
                out: target,
                first: value,
                second: None,
                span,
            }));
        } else if !self.is_like_register(target) {
            self.emit(memory::write(self.simd, dtype), target, &[value], span);
        } else if !self.compute_in_place(value, target, span) {
            self.copy_into(target, value, span);
        }
    }

    /// Makes the steps that fill a register write to the target just located instead, if they can.
    fn compute_in_place(&mut self, value: Slot, target: Slot, span: Span) -> bool {
        let SlotInfo { layout, span: own, .. } = self.info[value.0];
        let is_scratch = matches!(layout.storage, Storage::Register(_)) && own == span;
        let earlier = &self.sequences[..self.sequences.len() - 1];
        if !is_scratch || earlier.iter().flatten().any(|step| step.slots().contains(&value)) {
            return false;
        }
        self.info[value.0].layout = self.info[target.0].layout;
        let steps = self.steps();
        let Some(Instruction::Step(Step::Locate { buffer, size, origin, shift, .. })) = steps.pop() else {
            unreachable!("the target has just been located")
        };
        let first = steps.iter().position(|step| step.slots().contains(&value)).unwrap_or(0);
        steps.insert(first, Instruction::Step(Step::Locate { out: value, buffer, size, origin, shift }));
        true
    }
}
