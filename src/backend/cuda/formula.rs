//! The numbers of a launch plan, as formulas of the named sizes.
//!
//! Formulas are a list in which each refers only to earlier ones, so one pass works them all out.
//! While the list is built, each formula has the range that the sizes' bounds give it, which settles
//! the conditions that hold always or never.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::{Result, error};
use crate::tensor::{Bounds, Dim, DimForm, Sizes};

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
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Limit {
    pub value: Expr,
    #[serde(rename = "most")]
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
    bounds: Bounds,
    list: Vec<Formula>,
    /// The minimum and the maximum of each formula. They saturate.
    ranges: Vec<(i64, i64)>,
    places: FxHashMap<Formula, usize>,
}

impl Formulas {
    pub fn new(bounds: Bounds) -> Self {
        Self { bounds, list: Vec::new(), ranges: Vec::new(), places: FxHashMap::default() }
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

    /// The value of `formula`, which joins the list unless it is there or something simpler will do.
    pub fn push(&mut self, formula: Formula) -> Expr {
        if let Some(known) = formula.evaluate(&Sizes::default(), &[]) {
            return Expr::Known(known);
        }
        let is_below = |a, b| a == b || self.range(a).1 < i64::MAX && self.range(a).1 <= self.range(b).0;
        match formula {
            Formula::Sum(kept, Expr::Known(0))
            | Formula::Sum(Expr::Known(0), kept)
            | Formula::Product(kept, Expr::Known(1))
            | Formula::Product(Expr::Known(1), kept)
            | Formula::Quotient(kept, Expr::Known(1)) => return kept,
            Formula::Product(_, zero @ Expr::Known(0)) | Formula::Product(zero @ Expr::Known(0), _) => {
                return zero;
            }
            Formula::Min(a, b) if is_below(a, b) => return a,
            Formula::Min(a, b) if is_below(b, a) => return b,
            Formula::Max(a, b) if is_below(a, b) => return b,
            Formula::Max(a, b) if is_below(b, a) => return a,
            _ => {}
        }
        let range = self.range_of(&formula);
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

    fn range_of(&self, formula: &Formula) -> (i64, i64) {
        // Where an operation is monotonic in each operand, its extremes are at the corners.
        let corners = |a, b, operation: fn(i64, i64) -> i64| {
            let ((a0, a1), (b0, b1)) = (self.range(a), self.range(b));
            let values = [operation(a0, b0), operation(a0, b1), operation(a1, b0), operation(a1, b1)];
            values
                .into_iter()
                .fold((i64::MAX, i64::MIN), |(low, high), value| (low.min(value), high.max(value)))
        };
        match *formula {
            Formula::Size(ref name) => RangeInclusive::into_inner(self.bounds.range(name)),
            Formula::Sum(a, b) => {
                corners(a, b, |a, b| if a.max(b) == i64::MAX { i64::MAX } else { a.saturating_add(b) })
            }
            Formula::Product(a, b) => corners(a, b, i64::saturating_mul),
            Formula::Quotient(a, b) if self.range(b).0 >= 0 => {
                corners(a, b, |a, b| if a == i64::MAX { a } else { a.div_euclid(b.max(1)) })
            }
            Formula::Quotient(..) => (i64::MIN, i64::MAX),
            Formula::Min(a, b) => corners(a, b, i64::min),
            Formula::Max(a, b) => corners(a, b, i64::max),
        }
    }
}

impl Formula {
    /// The outermost operation of `dim`, on what `operand` makes of its operands; or else its value.
    pub fn of(dim: Dim, mut operand: impl FnMut(Dim) -> Expr) -> Result<Self, i64> {
        Ok(match dim.form() {
            DimForm::Known(value) => return Err(value),
            DimForm::Name(name) => Self::Size(name.to_string()),
            DimForm::Sum(a, b) => Self::Sum(operand(a), operand(b)),
            DimForm::Product(a, b) => Self::Product(operand(a), operand(b)),
            DimForm::Quotient(a, b) => Self::Quotient(operand(a), operand(b)),
            DimForm::Min(a, b) => Self::Min(operand(a), operand(b)),
            DimForm::Max(a, b) => Self::Max(operand(a), operand(b)),
            DimForm::Undefined => Self::Quotient(Expr::Known(0), Expr::Known(0)),
        })
    }

    /// The operands, of which a named size has none.
    pub fn operands(&self) -> Option<[Expr; 2]> {
        match *self {
            Self::Size(_) => None,
            Self::Sum(a, b)
            | Self::Product(a, b)
            | Self::Quotient(a, b)
            | Self::Min(a, b)
            | Self::Max(a, b) => Some([a, b]),
        }
    }

    fn evaluate(&self, sizes: &Sizes, earlier: &[Option<i64>]) -> Option<i64> {
        let operands = || self.operands().and_then(|[a, b]| Some((a.get(earlier)?, b.get(earlier)?)));
        match self {
            Self::Size(name) => sizes.get(name),
            Self::Sum(..) => operands().and_then(|(a, b)| a.checked_add(b)),
            Self::Product(..) => operands().and_then(|(a, b)| a.checked_mul(b)),
            Self::Quotient(..) => operands().and_then(|(a, b)| (Dim::from(a) / b).known()),
            Self::Min(..) => operands().map(|(a, b)| a.min(b)),
            Self::Max(..) => operands().map(|(a, b)| a.max(b)),
        }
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
    use super::*;

    fn examples() -> [Dim; 7] {
        let (a, b) = (Dim::named("a"), Dim::named("b"));
        [a * b - 7, (a - 5) / 3, a.min(4) * -b, (a + 9) / (b + 1), a % 4, (a - 6).max(b), (a * 3) / (b - 20)]
    }

    #[test]
    fn formulas_agree_with_sizes_and_stay_in_their_ranges() {
        let bounds = Bounds([("a".into(), 2..=9), ("b".into(), 0..=3)].into());
        for dim in examples() {
            let mut formulas = Formulas::new(bounds.clone());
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
    fn only_bounds_settle_a_condition() {
        let verdict = |range: RangeInclusive<i64>, max| {
            let mut formulas = Formulas::new(Bounds([("a".into(), range)].into()));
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
