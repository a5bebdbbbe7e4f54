//! Facts about a kernel that every back end needs: which axes a value varies along, which
//! reductions it waits for, and what it depends on.

use std::ops::Range;

use super::{Atom, Kernel, Op, Role, Value};

/// A set of a kernel's axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisSet(u64);

impl AxisSet {
    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl FromIterator<usize> for AxisSet {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        Self(axes.into_iter().fold(0, |set, axis| set | 1 << axis))
    }
}

impl<S: Copy> Kernel<S> {
    /// The axes that have `role`. They are always neighbours.
    pub fn axes_with(&self, role: Role) -> Range<usize> {
        self.axes.partition_point(|axis| axis.role < role)
            ..self.axes.partition_point(|axis| axis.role <= role)
    }

    /// The axes that have one of `roles`, in the order of those.
    pub fn axes_among(&self, roles: &[Role]) -> Vec<usize> {
        roles.iter().flat_map(|&role| self.axes_with(role)).collect()
    }

    /// For each value, the axes that it may vary along.
    pub fn variation(&self) -> Vec<AxisSet> {
        let with = |roles: &[Role]| roles.iter().flat_map(|&role| self.axes_with(role)).collect::<AxisSet>();
        let last = if self.axes_with(Role::Key).is_empty() { Role::Column } else { Role::Key };
        let mut sets: Vec<AxisSet> = Vec::with_capacity(self.body.len());
        for inst in &self.body {
            let direct = inst
                .op
                .index()
                .into_iter()
                .flat_map(|index| &index.terms)
                .filter_map(|term| if let Atom::Axis(axis) = term.0 { Some(axis) } else { None });
            let all =
                inst.op.operands().iter().fold(AxisSet::from_iter(direct).0, |set, v| set | sets[v.0].0);
            sets.push(match inst.op {
                Op::Reduce(..) => AxisSet(all & !with(&[Role::Inner]).0),
                Op::Accumulator => with(&[Role::Batch, Role::Row, last]),
                _ => AxisSet(all),
            });
        }
        sets
    }

    /// For each value, the number of passes over a row that must end before it is known. A `Reduce` of stage
    /// `n` is accumulated during pass `n - 1`.
    pub fn stages(&self) -> Vec<usize> {
        let mut stages: Vec<usize> = Vec::with_capacity(self.body.len());
        for inst in &self.body {
            let latest = inst.op.operands().iter().map(|value| stages[value.0]).max().unwrap_or(0);
            stages.push(latest + usize::from(matches!(inst.op, Op::Reduce(..))));
        }
        stages
    }

    /// The values that must be computed, in order, to get `roots` when those that are `known` are at hand.
    pub fn needed(
        &self,
        roots: impl IntoIterator<Item = Value>,
        known: impl Fn(Value) -> bool,
    ) -> Vec<Value> {
        let mut wanted = vec![false; self.body.len()];
        roots.into_iter().for_each(|root| wanted[root.0] = true);
        let mut order = Vec::new();
        for value in (0..self.body.len()).rev().map(Value) {
            if wanted[value.0] && !known(value) {
                self.body[value.0].op.operands().iter().for_each(|operand| wanted[operand.0] = true);
                order.push(value);
            }
        }
        order.reverse();
        order
    }

    /// The places at which a run of the kernel can fail on an index from the user's data.
    pub fn lookups(&self) -> usize {
        self.body.iter().filter(|inst| matches!(inst.op, Op::CheckedIndex { .. })).count()
    }
}
