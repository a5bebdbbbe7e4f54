//! The shape environment: what is known of the named sizes before a run.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use fusegraph_codegen::cuda::Operation;

use super::{Dim, DimForm, Sizes};

/// A named size's typical value, as far as its range allows.
const TYPICAL_SIZE: i64 = 64;

/// The ranges that named sizes are promised to stay in. Each run checks them, so every stage may rely on them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShapeEnv(pub BTreeMap<Arc<str>, RangeInclusive<i64>>);

impl ShapeEnv {
    pub fn range(&self, name: &str) -> RangeInclusive<i64> {
        self.0.get(name).cloned().unwrap_or(0..=i64::MAX)
    }

    /// Whether `a <= b` can be proved for all sizes within the ranges.
    pub fn at_most(&self, a: Dim, b: Dim) -> bool {
        // Interval arithmetic cannot see that terms cancel. Counting each name from its minimum can.
        let from_minimum = |name: &str| Some(Dim::named(name) + *self.0.get(name)?.start());
        let in_ranges =
            |margin: Dim| self.interval(margin).0 >= 0 || Dim::ZERO.at_most(margin.substitute(&from_minimum));
        a.at_most(b) || !self.0.is_empty() && in_ranges(b - a)
    }

    /// `dim` without the names that have only one value, and the minima and maxima that the ranges decide.
    pub fn simplify(&self, dim: Dim) -> Dim {
        match dim.form() {
            DimForm::Name(name) => match self.range(&name).into_inner() {
                (min, max) if min == max => min.into(),
                _ => dim,
            },
            DimForm::Binary(operation, a, b) => match (operation, self.simplify(a), self.simplify(b)) {
                (Operation::Min, a, b) if self.at_most(a, b) => a,
                (Operation::Min, a, b) if self.at_most(b, a) => b,
                (Operation::Max, a, b) if self.at_most(a, b) => b,
                (Operation::Max, a, b) if self.at_most(b, a) => a,
                (_, a, b) => a.combine(operation, b),
            },
            DimForm::Known(_) | DimForm::Undefined => dim,
        }
    }

    /// The minimum and the maximum of `dim`. They saturate.
    fn interval(&self, dim: Dim) -> (i64, i64) {
        match dim.form() {
            DimForm::Known(value) => (value, value),
            DimForm::Name(name) => self.range(&name).into_inner(),
            DimForm::Binary(operation, a, b) => operation.range(self.interval(a), self.interval(b)),
            DimForm::Undefined => (i64::MIN, i64::MAX),
        }
    }

    /// A typical value of `dim`, for choices that bear only on speed or memory.
    pub fn typical(&self, dim: Dim) -> i64 {
        dim.substitute(&|name| Some(self.typical_of(name).into())).known().unwrap_or(i64::MAX)
    }

    pub fn typical_sizes(&self, names: impl IntoIterator<Item = Arc<str>>) -> Sizes {
        names.into_iter().map(|name| (name.clone(), self.typical_of(&name))).collect()
    }

    fn typical_of(&self, name: &str) -> i64 {
        let (min, max) = self.range(name).into_inner();
        TYPICAL_SIZE.clamp(min, max)
    }

    /// The ranges as users write them. One with no upper bound ends at `usize::MAX`.
    pub fn iter(&self) -> impl Iterator<Item = (&str, RangeInclusive<usize>)> {
        let size = |&size: &i64| {
            if size == i64::MAX { usize::MAX } else { size.max(0).try_into().unwrap_or(usize::MAX) }
        };
        self.0.iter().map(move |(name, range)| (&**name, size(range.start())..=size(range.end())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_proved_or_simplified_holds_at_every_size_in_range() {
        let env = ShapeEnv([("a".into(), 2..=9), ("b".into(), 1..=3), ("c".into(), 4..=4)].into());
        let [a, b, c] = ["a", "b", "c"].map(Dim::named);
        let dims =
            [a, b, c, a * b, a.min(9), a.min(8), (a - 2).max(0), a / b, a % c, b - a, a * b - a, 0.into()];
        for (x, y) in dims.into_iter().flat_map(|x| dims.map(|y| (x, y))) {
            for (a, b) in (2..=9).flat_map(|a| (1..=3).map(move |b| (a, b))) {
                let sizes = Sizes::from_iter([("a".into(), a), ("b".into(), b), ("c".into(), 4)]);
                let value = |dim| sizes.eval(dim).unwrap();
                assert!(!env.at_most(x, y) || value(x) <= value(y), "{x} <= {y} when {sizes}");
                assert_eq!(value(env.simplify(x.max(y))), value(x).max(value(y)));
            }
        }
        assert!(env.at_most(a, a * b) && env.at_most(b, c));
        assert_eq!(env.simplify(a.min(9) * c), a * 4);
    }
}
