//! Index arithmetic: from a position in a view to the position in what it views.
//!
//! Positions stay affine in the loop axes wherever they can. Before a division is emitted, the
//! axis that it would divide is split. Say that a loop `i` of 12 reads a transposed `[3, 4]` matrix, flattened. The
//! address is `i % 3 * 4 + i / 3`. With `i` split into `a` of 4 and `b` of 3, it is `b * 4 + a`.

use fusegraph_codegen::ir::{Atom, BinaryOp, Index, Inst, Op, Type, Value};
use rustc_hash::FxHashMap;

use super::space::{Factor, Mapping, Space};
use crate::graph::View;
use crate::tensor::{DType, Dim, ShapeEnv};

/// A position along one axis of a node, or in a buffer.
pub(super) type Position = Index<Dim>;

pub(super) fn fixed(offset: Dim) -> Position {
    Index { offset, terms: Vec::new() }
}

pub(super) fn variable(atom: Atom) -> Position {
    Index { offset: Dim::ZERO, terms: vec![(atom, Dim::ONE)] }
}

/// `offset + Σ position * factor`.
pub(super) fn combine<'a>(offset: Dim, parts: impl IntoIterator<Item = (&'a Position, Dim)>) -> Position {
    let mut sum = fixed(offset);
    for (position, factor) in parts {
        sum.offset = sum.offset + position.offset * factor;
        for &(atom, stride) in &position.terms {
            match sum.terms.binary_search_by_key(&atom, |term| term.0) {
                Ok(at) => sum.terms[at].1 = sum.terms[at].1 + stride * factor,
                Err(at) => sum.terms.insert(at, (atom, stride * factor)),
            }
        }
    }
    sum.terms.retain(|term| term.1 != Dim::ZERO);
    sum
}

/// The strides of a row-major box.
pub(super) fn row_major(sizes: &[Dim]) -> impl Iterator<Item = Dim> {
    (1..=sizes.len()).map(|axis| sizes[axis..].iter().copied().product())
}

/// Whether a position is inside a view's operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Inside {
    Always,
    Never,
    Where(Value),
}

/// A kernel's axes and instructions, as they are being built.
pub(super) struct Body<'d> {
    pub space: Space,
    pub insts: Vec<Inst<Dim>>,
    pub env: &'d ShapeEnv,
    known: FxHashMap<Inst<Dim>, Value>,
}

impl<'d> Body<'d> {
    pub fn new(space: Space, env: &'d ShapeEnv) -> Self {
        Self { space, insts: Vec::new(), env, known: FxHashMap::default() }
    }

    /// The value of an instruction, which is added unless the body has it already.
    pub fn emit(&mut self, op: Op<Dim>, ty: Type) -> Value {
        *self.known.entry(Inst { op, ty }).or_insert_with_key(|inst| {
            self.insts.push(inst.clone());
            Value(self.insts.len() - 1)
        })
    }

    pub fn both(&mut self, a: Inside, b: Inside) -> Inside {
        match (a, b) {
            (Inside::Never, _) | (_, Inside::Never) => Inside::Never,
            (Inside::Always, other) | (other, Inside::Always) => other,
            (Inside::Where(a), Inside::Where(b)) => {
                Inside::Where(self.emit(Op::Binary(BinaryOp::And, a, b), Type::Data(DType::Bool)))
            }
        }
    }

    /// The position along each axis of a node.
    pub fn positions(&self, mapping: &Mapping) -> Vec<Position> {
        let along = |digits: &super::space::Digits| {
            digits.iter().fold(fixed(Dim::ZERO), |major, &factor| {
                let minor = if let Factor::Axis(axis) = factor {
                    variable(Atom::Axis(axis))
                } else {
                    fixed(Dim::ZERO)
                };
                combine(Dim::ZERO, [(&major, self.space.extent(factor)), (&minor, Dim::ONE)])
            })
        };
        mapping.iter().map(along).collect()
    }

    /// `position` in terms of leaves.
    pub fn resolve(&self, position: &Position) -> Position {
        let mut resolved = fixed(position.offset);
        for &(atom, mut stride) in &position.terms {
            let Atom::Axis(axis) = atom else {
                resolved = combine(Dim::ZERO, [(&resolved, Dim::ONE), (&variable(atom), stride)]);
                continue;
            };
            for leaf in self.space.leaves(axis).into_iter().rev() {
                resolved = combine(Dim::ZERO, [(&resolved, Dim::ONE), (&variable(Atom::Axis(leaf)), stride)]);
                stride = stride * self.space[leaf].extent;
            }
        }
        resolved
    }

    /// The minimum and the maximum of a position, where they are known.
    fn range(&self, position: &Position) -> Option<(Dim, Dim)> {
        position.terms.iter().try_fold((position.offset, position.offset), |(low, high), &(atom, stride)| {
            let Atom::Axis(axis) = atom else { return None };
            let span = (self.space[axis].extent - 1) * stride;
            match () {
                () if self.env.at_most(Dim::ZERO, stride) => Some((low, high + span)),
                () if self.env.at_most(stride, Dim::ZERO) => Some((low + span, high)),
                () => None,
            }
        })
    }

    fn is_below(&self, position: &Position, size: Dim) -> bool {
        self.range(position)
            .is_some_and(|(low, high)| self.env.at_most(Dim::ZERO, low) && self.env.at_most(high + 1, size))
    }

    pub fn within(&mut self, position: &Position, size: Dim) -> Inside {
        match self.range(position) {
            _ if self.is_below(position, size) => Inside::Always,
            Some((low, high)) if self.env.at_most(size, low) || self.env.at_most(high + 1, Dim::ZERO) => {
                Inside::Never
            }
            _ => Inside::Where(self.emit(Op::InBounds(position.clone(), size), Type::Data(DType::Bool))),
        }
    }

    /// The quotient and the remainder. The remainder is written as `position - quotient * divisor`,
    /// so that a division cancels out of an address that is contiguous across it.
    fn divide(&mut self, position: &Position, divisor: Dim) -> (Position, Position) {
        let less = |quotient: &Position, whole: &Position| {
            combine(Dim::ZERO, [(whole, Dim::ONE), (quotient, -divisor)])
        };
        loop {
            let position = self.resolve(position);
            let offset = match (position.offset.known(), divisor.known()) {
                (Some(_), Some(1..)) => position.offset / divisor,
                _ => position.offset.exact_quotient(divisor).unwrap_or(Dim::ZERO),
            };
            let whole = position
                .terms
                .iter()
                .filter_map(|&(atom, stride)| Some((atom, stride.exact_quotient(divisor)?)));
            let quotient = Index { offset, terms: whole.collect() };
            let rest = less(&quotient, &position);
            if self.is_below(&rest, divisor) {
                return (quotient, rest);
            }
            let mut split = |&(atom, stride): &(Atom, Dim)| match atom {
                Atom::Axis(axis) => self.space.split(axis, divisor.exact_quotient(stride)?),
                Atom::Value(_) => None,
            };
            if !rest.terms.iter().any(|term| split(term).is_some()) {
                let quotient =
                    variable(Atom::Value(self.emit(Op::Quotient(position.clone(), divisor), Type::Index)));
                let rest = less(&quotient, &position);
                return (quotient, rest);
            }
        }
    }

    /// The position in a box of the sizes `from` that has the same row-major rank as `at` in `to`.
    fn reshape(&mut self, at: &[Position], to: &[Dim], from: &[Dim]) -> Vec<Position> {
        let mut source = vec![fixed(Dim::ZERO); from.len()];
        let (mut to_end, mut from_end) = (to.len(), from.len());
        // From the last axis on, take the shortest runs of axes that hold equally many elements.
        while from_end > 0 {
            let count = |sizes: &[Dim]| sizes.iter().copied().product::<Dim>();
            let runs = (0..from_end).rev().find_map(|from_start| {
                let wanted = count(&from[from_start..from_end]);
                Some(((0..=to_end).rev().find(|&start| count(&to[start..to_end]) == wanted)?, from_start))
            });
            let (to_start, from_start) = runs.filter(|runs| runs.1 > 0).unwrap_or((0, 0));
            let mut rank =
                combine(Dim::ZERO, at[to_start..to_end].iter().zip(row_major(&to[to_start..to_end])));
            let mut axes = (from_start..from_end).filter(|&axis| from[axis] != Dim::ONE);
            if let Some(major) = axes.next() {
                axes.rev().for_each(|axis| (rank, source[axis]) = self.divide(&rank, from[axis]));
                source[major] = rank;
            }
            (to_end, from_end) = (to_start, from_start);
        }
        source
    }

    /// Where the element `at` of a view of shape `to` is in its operand of shape `from`.
    pub fn look_through(
        &mut self,
        view: &View,
        at: &[Position],
        to: &[Dim],
        from: &[Dim],
    ) -> (Vec<Position>, Inside) {
        let (mut source, mut inside) = (at.to_vec(), Inside::Always);
        match *view {
            View::Reshape => source = self.reshape(at, to, from),
            View::Permute(ref order) => {
                order.iter().zip(at).for_each(|(&axis, at)| source[axis] = at.clone())
            }
            View::Expand => {}
            View::Stretch(axis) => source[axis] = combine(Dim::ZERO, [(&at[axis], from[axis].min(2) / 2)]),
            View::Slice { axis, start, step } => source[axis] = combine(start, [(&at[axis], step.into())]),
            View::Pad { axis, before, .. } => {
                source[axis].offset = at[axis].offset - before;
                inside = self.within(&source[axis], from[axis]);
            }
            View::Window { axis, stride, dilation } => {
                source[axis] =
                    combine(Dim::ZERO, [(&at[axis], stride.into()), (&at[from.len()], dilation.into())]);
                source.truncate(from.len());
            }
            View::Col2Im { axis, stride, dilation } => {
                let start =
                    combine(Dim::ZERO, [(&at[axis], Dim::ONE), (&at[at.len() - 1], (-dilation).into())]);
                let (window, rest) = self.divide(&start, stride.into());
                let (in_range, is_whole) =
                    (self.within(&start, from[axis] * stride), self.within(&rest, Dim::ONE));
                (source[axis], inside) = (window, self.both(in_range, is_whole));
            }
        }
        for (position, _) in source.iter_mut().zip(from).filter(|(_, size)| **size == Dim::ONE) {
            *position = fixed(Dim::ZERO);
        }
        (source, inside)
    }
}
