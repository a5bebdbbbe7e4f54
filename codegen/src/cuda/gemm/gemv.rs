//! Rewrites a GEMM as a reduction with one row for each element of the result.
//!
//! That covers GEMV (a group of threads per output), convs with small groups (a thread per output) and long
//! dot products (many blocks), with no kernel code of their own.

use std::cmp::Reverse;

use crate::DType;
use crate::ir::{
    Access, Atom, Axis, BinaryOp, Contract, Encoding, Index, Inst, Kernel, KernelKind, Op, ReduceOp, Role,
    Scalar, Shift, Size, Store, Type, Value,
};

const FLOAT: Type = Type::Data(DType::F32);
const BOOL: Type = Type::Data(DType::Bool);

struct Rewriter {
    body: Vec<Inst>,
    /// The new number of each axis. Those of extent 1 are left out.
    axes: Vec<Option<usize>>,
    /// The new number of each value of the epilogue so far.
    values: Vec<Value>,
}

pub(crate) fn lower(kernel: &Kernel, contract: &Contract) -> Kernel {
    let is_summed = |axis: usize| kernel.axes[axis].role >= Role::Tap;
    // Neighbouring rows are neighbours in the first result.
    let pace = |axis: usize| {
        let stride = kernel.stores.first().and_then(|store| store.target.index.stride(axis));
        stride.and_then(Size::fixed).map_or(u64::MAX, i64::unsigned_abs)
    };
    let mut order: Vec<usize> = (0..kernel.axes.len()).collect();
    order.retain(|&axis| kernel.axes[axis].extent != Size::Fixed(1));
    order.sort_by_key(|&axis| (is_summed(axis), Reverse(pace(axis))));

    let axes = (0..kernel.axes.len()).map(|axis| order.iter().position(|&other| other == axis)).collect();
    let mut rewriter = Rewriter { body: Vec::new(), axes, values: Vec::new() };
    let sum = rewriter.sum_of_products(kernel, contract);
    for inst in &kernel.body {
        let value =
            if inst.op == Op::Accumulator { sum } else { rewriter.push(rewriter.op(&inst.op), inst.ty) };
        rewriter.values.push(value);
    }
    let store = |store: &Store| Store {
        target: rewriter.access(&store.target),
        value: rewriter.values[store.value.0],
        per_row: true,
    };
    let axis = |&axis: &usize| Axis {
        extent: kernel.axes[axis].extent,
        role: if is_summed(axis) { Role::Inner } else { Role::Outer },
    };
    Kernel {
        axes: order.iter().map(axis).collect(),
        buffers: kernel.buffers.clone(),
        params: kernel.params.clone(),
        stores: kernel.stores.iter().map(store).collect(),
        body: rewriter.body,
        kind: KernelKind::Reduction,
    }
}

impl Rewriter {
    fn push(&mut self, op: Op, ty: Type) -> Value {
        self.body.push(Inst { op, ty });
        Value(self.body.len() - 1)
    }

    /// Makes an index expression into a variable that other indices can use.
    fn bind(&mut self, index: Index) -> Atom {
        Atom::Value(self.push(Op::IndexValue(index), Type::Index))
    }

    fn sum_of_products(&mut self, kernel: &Kernel, contract: &Contract) -> Value {
        let (mut lhs, mut guard) = (self.access(&contract.lhs), None);
        for window in &contract.windows {
            let terms = [(window.row, window.stride), (window.tap, window.dilation)];
            let terms = terms.map(|(axis, step)| (Atom::Axis(axis), Size::Fixed(step))).into();
            let mut position = self.index(&Index { offset: Size::Fixed(0), terms });
            match window.padding {
                Size::Fixed(padding) => position.offset = Size::Fixed(-padding),
                offset => {
                    position.terms.push((self.bind(Index { offset, terms: Vec::new() }), Size::Fixed(-1)))
                }
            }
            let inside = self.push(Op::InBounds(position.clone(), window.size), BOOL);
            guard =
                Some(guard.map_or(inside, |guard| self.push(Op::Binary(BinaryOp::And, guard, inside), BOOL)));
            lhs.index.terms.push((self.bind(position), window.step));
        }
        let (dtype, rhs) = (contract.accumulator(&kernel.buffers), self.access(&contract.rhs));
        let (rounding, ty) =
            (Some(contract.precision.storage()).filter(|it| it.size() == 2), Type::Data(dtype));
        let mut operand = |source: Access, guard| {
            let stored = kernel.buffers[source.buffer].dtype;
            let element = self.push(Op::Load { source, guard }, Type::Data(stored.widened()));
            let wanted = rounding.unwrap_or(dtype);
            if [stored, stored.widened()].contains(&wanted) {
                element
            } else {
                self.push(Op::Cast(wanted, element), ty)
            }
        };
        let lhs = operand(lhs, guard);
        let rhs = match contract.encoding {
            Some(encoding) => self.decode(kernel, rhs, encoding),
            None => operand(rhs, None),
        };
        let product = self.push(Op::Binary(BinaryOp::Mul, lhs, rhs), ty);
        self.push(Op::Reduce(ReduceOp::Sum, product), ty)
    }

    /// The element of an encoded operand.
    fn decode(&mut self, kernel: &Kernel, rhs: Access, encoding: Encoding) -> Value {
        const BYTE: Type = Type::Data(DType::U8);
        let parts = encoding.parts(rhs.buffer).map(|(buffer, each)| {
            let place = self.push(Op::Quotient(rhs.index.clone(), Size::Fixed(each)), Type::Index);
            let index = Index { offset: Size::Fixed(0), terms: vec![(Atom::Value(place), Size::Fixed(1))] };
            self.push(
                Op::Load { source: Access { buffer, index }, guard: None },
                Type::Data(kernel.buffers[buffer].dtype.widened()),
            )
        });
        let parts: Vec<Value> = parts.collect();
        let mut code = parts[0];
        if encoding.blocks.bits == 4 {
            let [two, four, mask] =
                [2, 4, 15].map(|bits| self.push(Op::Constant(Scalar { dtype: DType::U8, bits }), BYTE));
            let place = self.push(Op::IndexValue(rhs.index), Type::Data(DType::I64));
            let mut shift = self.push(Op::Cast(DType::U8, place), BYTE);
            for (op, by) in [(BinaryOp::ShiftLeft, two), (BinaryOp::And, four)] {
                shift = self.push(Op::Binary(op, shift, by), BYTE);
            }
            for (op, by) in [(BinaryOp::ShiftRight, shift), (BinaryOp::And, mask)] {
                code = self.push(Op::Binary(op, code, by), BYTE);
            }
        }
        let code = self.push(Op::Cast(DType::F32, code), FLOAT);
        let zero_point =
            |number: i32| Op::Constant(Scalar { dtype: DType::F32, bits: (number as f32).to_bits().into() });
        let steps = match encoding.blocks.shift {
            Shift::Constant(number) => {
                [(BinaryOp::Sub, self.push(zero_point(number), FLOAT)), (BinaryOp::Mul, parts[1])]
            }
            Shift::ZeroPoints => {
                [(BinaryOp::Sub, self.push(Op::Cast(DType::F32, parts[2]), FLOAT)), (BinaryOp::Mul, parts[1])]
            }
            Shift::Offsets => [(BinaryOp::Mul, parts[1]), (BinaryOp::Add, parts[2])],
        };
        steps.into_iter().fold(code, |value, (op, by)| self.push(Op::Binary(op, value, by), FLOAT))
    }

    fn index(&self, index: &Index) -> Index {
        let term = |&(atom, stride): &(Atom, Size)| match atom {
            Atom::Axis(axis) => Some((Atom::Axis(self.axes[axis]?), stride)),
            Atom::Value(_) => Some((atom, stride)),
        };
        let mut terms: Vec<_> = index.terms.iter().filter_map(term).collect();
        terms.sort_by_key(|&(atom, _)| atom);
        Index { offset: index.offset, terms }
    }

    fn access(&self, access: &Access) -> Access {
        Access { buffer: access.buffer, index: self.index(&access.index) }
    }

    fn op(&self, op: &Op) -> Op {
        let mut op = op.clone();
        op.operands_mut().into_iter().for_each(|operand| *operand = self.values[operand.0]);
        op.index_mut().into_iter().for_each(|index| *index = self.index(index));
        op
    }
}
