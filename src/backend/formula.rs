//! The numbers of a run plan, as formulas of the named sizes.
//!
//! Formulas are a list in which each refers only to earlier ones, so one pass evaluates them all. It is the
//! stored form of both the graph's [`Dim`]s and the kernels' [`Count`]s, and its arithmetic is [`Operation`]'s.
//! While the list is built, each formula has the range that the sizes' bounds give it, which settles
//! the conditions that hold always or never.

use std::sync::Arc;

use fusegraph_codegen::cuda::{Count, Operation};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::{Result, error};
use crate::tensor::{Dim, DimForm, ShapeEnv, Sizes};

/// A 64-bit integer of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Expr {
    Known(i64),
    /// The value of the formula at this place in the list.
    Computed {
        formula: usize,
    },
}

/// One operation. It has no value if it overflows or divides by zero, or if an operand has none.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Formula {
    /// The named size with this name.
    Size(String),
    Sum(Expr, Expr),
    Product(Expr, Expr),
    /// Rounded down.
    Quotient(Expr, Expr),
    Min(Expr, Expr),
    Max(Expr, Expr),
}

/// The condition that `value` is defined and at most `max`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    pub value: Expr,
    pub max: i64,
}

/// What the bounds on the sizes say of a condition.
pub(crate) enum Verdict {
    Always,
    Never,
    Depends(Limit),
}

/// A list of formulas in the making.
pub(crate) struct Formulas {
    env: ShapeEnv,
    list: Vec<Formula>,
    /// The minimum and the maximum of each formula. They saturate.
    ranges: Vec<(i64, i64)>,
    places: FxHashMap<Formula, usize>,
}

impl Formulas {
    pub fn new(env: ShapeEnv) -> Self {
        Self { env, list: Vec::new(), ranges: Vec::new(), places: FxHashMap::default() }
    }

    pub fn finish(self) -> Vec<Formula> {
        self.list
    }

    /// Whether every named size in the list has an upper bound.
    pub fn are_bounded(&self) -> bool {
        let is_open =
            |(formula, range): (_, &(_, i64))| matches!(formula, &Formula::Size(_)) && range.1 == i64::MAX;
        !self.list.iter().zip(&self.ranges).any(is_open)
    }

    pub fn dim(&mut self, dim: Dim) -> Expr {
        Formula::of(dim, |operand| self.dim(operand)).map_or_else(Expr::Known, |formula| self.push(formula))
    }

    /// A kernel's `count` in a launch whose arguments are `params`.
    pub fn count(&mut self, count: &Count, params: &[Expr]) -> Expr {
        self.substitute(count, params, &mut FxHashMap::default())
    }

    /// `shared` has the subtrees that were met before. Without it, nested quotients would take exponential time.
    fn substitute(
        &mut self,
        count: &Count,
        params: &[Expr],
        shared: &mut FxHashMap<*const [Count; 2], Expr>,
    ) -> Expr {
        let (operation, operands) = match count {
            Count::Size(size) => return size.get(params),
            Count::Binary(operation, operands) => (*operation, operands),
        };
        if let Some(&value) = shared.get(&Arc::as_ptr(operands)) {
            return value;
        }
        let [a, b] = operands.each_ref().map(|operand| self.substitute(operand, params, shared));
        let value = self.push(Formula::binary(operation, a, b));
        shared.extend((Arc::strong_count(operands) > 1).then_some((Arc::as_ptr(operands), value)));
        value
    }

    /// The value of `formula`, which joins the list unless it is there or something simpler will do.
    pub fn push(&mut self, formula: Formula) -> Expr {
        let range = match formula.parts() {
            Err(name) => self.env.range(name).into_inner(),
            Ok((operation, a, b)) => match self.simplified(operation, a, b) {
                Some(simpler) => return simpler,
                None => operation.range(self.range(a), self.range(b)),
            },
        };
        let place = *self.places.entry(formula).or_insert_with_key(|formula| {
            self.list.push(formula.clone());
            self.ranges.push(range);
            self.list.len() - 1
        });
        Expr::Computed { formula: place }
    }

    /// `value` rounded up to a multiple of `step`.
    pub fn round_up(&mut self, value: Expr, step: i64) -> Expr {
        let padded = self.push(Formula::Sum(value, Expr::Known(step - 1)));
        let steps = self.push(Formula::Quotient(padded, Expr::Known(step)));
        self.push(Formula::Product(steps, Expr::Known(step)))
    }

    /// Whether what `build` gives is at most `max`. If the bounds settle that, its formulas are dropped.
    pub fn at_most(&mut self, build: impl FnOnce(&mut Self) -> Expr, max: i64) -> Verdict {
        let before = self.list.len();
        let value = build(self);
        let verdict = match self.range(value) {
            (_, highest) if highest <= max => Verdict::Always,
            (lowest, _) if lowest > max => Verdict::Never,
            _ => return Verdict::Depends(Limit { value, max }),
        };
        self.ranges.truncate(before);
        self.list.drain(before..).for_each(|formula| _ = self.places.remove(&formula));
        verdict
    }

    /// The minimum and the maximum that the bounds allow. They saturate.
    pub fn range(&self, value: Expr) -> (i64, i64) {
        match value {
            Expr::Known(value) => (value, value),
            Expr::Computed { formula } => self.ranges[formula],
        }
    }

    fn simplified(&self, operation: Operation, a: Expr, b: Expr) -> Option<Expr> {
        let (x, y) = (a.get(&[]), b.get(&[]));
        if let Some(known) = x.zip(y).and_then(|(x, y)| operation.checked(x, y)) {
            return Some(Expr::Known(known));
        }
        let is_below = |a, b| a == b || self.range(a).1 < i64::MAX && self.range(a).1 <= self.range(b).0;
        match operation {
            Operation::Product if x == Some(0) || y == Some(0) => Some(Expr::Known(0)),
            Operation::Min if is_below(a, b) => Some(a),
            Operation::Min if is_below(b, a) => Some(b),
            Operation::Max if is_below(a, b) => Some(b),
            Operation::Max if is_below(b, a) => Some(a),
            _ => operation.passes_through(x, y).map(|operand| [a, b][operand]),
        }
    }
}

impl Formula {
    /// The outermost operation of `dim`, on what `operand` makes of its operands; or else its value.
    pub fn of(dim: Dim, mut operand: impl FnMut(Dim) -> Expr) -> Result<Self, i64> {
        Ok(match dim.form() {
            DimForm::Known(value) => return Err(value),
            DimForm::Name(name) => Self::Size(name.to_string()),
            DimForm::Binary(operation, a, b) => Self::binary(operation, operand(a), operand(b)),
            DimForm::Undefined => Self::Quotient(Expr::Known(0), Expr::Known(0)),
        })
    }

    fn binary(operation: Operation, a: Expr, b: Expr) -> Self {
        match operation {
            Operation::Sum => Self::Sum(a, b),
            Operation::Product => Self::Product(a, b),
            Operation::Quotient => Self::Quotient(a, b),
            Operation::Min => Self::Min(a, b),
            Operation::Max => Self::Max(a, b),
        }
    }

    /// The operation and its operands, or else the size's name.
    pub fn parts(&self) -> Result<(Operation, Expr, Expr), &str> {
        Ok(match *self {
            Self::Size(ref name) => return Err(name),
            Self::Sum(a, b) => (Operation::Sum, a, b),
            Self::Product(a, b) => (Operation::Product, a, b),
            Self::Quotient(a, b) => (Operation::Quotient, a, b),
            Self::Min(a, b) => (Operation::Min, a, b),
            Self::Max(a, b) => (Operation::Max, a, b),
        })
    }

    fn evaluate(&self, sizes: &Sizes, earlier: &[Option<i64>]) -> Option<i64> {
        match self.parts() {
            Ok((operation, a, b)) => operation.checked(a.get(earlier)?, b.get(earlier)?),
            Err(name) => sizes.get(name),
        }
    }
}

impl From<i64> for Expr {
    fn from(value: i64) -> Self {
        Self::Known(value)
    }
}

impl Expr {
    fn get(self, values: &[Option<i64>]) -> Option<i64> {
        match self {
            Self::Known(value) => Some(value),
            Self::Computed { formula } => *values.get(formula)?,
        }
    }
}

/// A plan's formulas at one set of sizes.
pub(crate) struct Values<'a> {
    sizes: &'a Sizes,
    values: Vec<Option<i64>>,
}

impl<'a> Values<'a> {
    pub fn new(formulas: &[Formula], sizes: &'a Sizes) -> Self {
        let mut values = Vec::with_capacity(formulas.len());
        formulas.iter().for_each(|formula| values.push(formula.evaluate(sizes, &values)));
        Self { sizes, values }
    }

    pub fn holds(&self, limit: &Limit) -> bool {
        limit.value.get(&self.values).is_some_and(|value| value <= limit.max)
    }

    /// The value of a stride or an offset.
    pub fn get(&self, value: Expr) -> Result<i64> {
        let undefined = || error!(Input, "a size overflows or is divided by zero when {}", self.sizes);
        value.get(&self.values).ok_or_else(undefined)
    }

    /// The value of an extent or a count.
    pub fn count(&self, value: Expr) -> Result<usize> {
        self.get(value)?.try_into().map_err(|_| error!(Input, "a size is negative when {}", self.sizes))
    }
}

#[cfg(test)]
mod tests {
    use fusegraph_codegen::ir::Size;

    use super::*;

    fn examples() -> [Dim; 7] {
        let (a, b) = (Dim::named("a"), Dim::named("b"));
        [a * b - 7, (a - 5) / 3, a.min(4) * -b, (a + 9) / (b + 1), a % 4, (a - 6).max(b), (a * 3) / (b - 20)]
    }

    #[test]
    fn formulas_agree_with_sizes_and_stay_in_their_ranges() {
        let env = ShapeEnv([("a".into(), 2..=9), ("b".into(), 0..=3)].into());
        for dim in examples() {
            let mut formulas = Formulas::new(env.clone());
            let expr = formulas.dim(dim);
            let (min, max) = formulas.range(expr);
            for (a, b) in (2..=9).flat_map(|a| (0..=3).map(move |b| (a, b))) {
                let sizes = Sizes::from_iter([("a".into(), a), ("b".into(), b)]);
                let value = Values::new(&formulas.list, &sizes).get(expr).unwrap();
                assert_eq!(value, sizes.eval(dim).unwrap(), "{dim} when {sizes}");
                assert!((min..=max).contains(&value), "{dim} when {sizes}");
            }
        }
    }

    #[test]
    fn a_count_with_shared_subtrees_is_substituted_in_linear_time() {
        let count = (0..100).fold(Count::from(Size::Param(0)), |count, _| (count.clone() + count) / 2);
        let mut formulas = Formulas::new(ShapeEnv::default());
        let params = [formulas.dim(Dim::named("a"))];
        let (value, sizes) = (formulas.count(&count, &params), Sizes::from_iter([("a".into(), 7)]));
        assert_eq!(Values::new(&formulas.list, &sizes).get(value).unwrap(), 7);
    }

    #[test]
    fn only_bounds_settle_a_condition() {
        let verdict = |range: std::ops::RangeInclusive<i64>, max| {
            let mut formulas = Formulas::new(ShapeEnv([("a".into(), range)].into()));
            let dim = (Dim::named("a") * 4096 + 1) / (1 << 20);
            match formulas.at_most(|formulas| formulas.dim(dim), max) {
                Verdict::Depends(_) => None,
                settled => formulas.list.is_empty().then_some(matches!(settled, Verdict::Always)),
            }
        };
        assert_eq!([0, 1, 3, 4].map(|max| verdict(256..=1024, max)), [Some(false), None, None, Some(true)]);
        assert_eq!(verdict(0..=i64::MAX, 1 << 60), None);
    }
}
