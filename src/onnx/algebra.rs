//! Arithmetic on the elements of shape tensors: plain numbers, and expressions over named sizes.

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};

use crate::graph::{Graph, Guard, NodeId, arithmetic};
use crate::tensor::{DType, Dim, Number};

/// Floats are followed as exact fractions up to this denominator, where `f32` would not round them.
const MAX_DENOMINATOR: i64 = 1 << 10;

/// Offsets from the named sizes' minimums, at which an expression is sampled before its sign is assumed.
const PROBES: [i64; 12] = [0, 1, 2, 3, 4, 6, 7, 29, 62, 223, 1000, 65535];

/// How far the search for a named size's minimum goes.
const MAX_LOWER_BOUND: i64 = 128;

/// One element.
#[derive(Clone, Copy)]
pub enum Item {
    Number(Number),
    /// An expression over a denominator, which only for a float is not 1. A truth value is 0 or 1.
    Fraction(Dim, i64),
    /// What only a run can tell, with the element that first has this value, once the evaluator has noted that.
    Unknown(Option<Element>),
}

/// A node, and a row-major place in it.
pub type Element = (NodeId, usize);

impl From<Dim> for Item {
    fn from(size: Dim) -> Self {
        Self::new(size, 1, DType::I64)
    }
}

impl Item {
    fn new(numerator: Dim, denominator: i64, dtype: DType) -> Self {
        match numerator.known() {
            Some(value) if denominator == 1 => Self::Number(Number::Integer(value.into()).cast(dtype)),
            Some(value) => Self::Number(Number::Float(value as f64 / denominator as f64).cast(dtype)),
            None if denominator > MAX_DENOMINATOR => Self::Unknown(None),
            None => Self::Fraction(numerator, denominator),
        }
    }

    /// The item as a size, if it is a whole number.
    pub fn size(self) -> Option<Dim> {
        self.fraction().filter(|&(_, denominator)| denominator == 1).map(|(numerator, _)| numerator)
    }

    fn fraction(self) -> Option<(Dim, i64)> {
        match self {
            Self::Number(Number::Integer(value)) => Some((i64::try_from(value).ok()?.into(), 1)),
            Self::Number(Number::Float(value)) => (0..=MAX_DENOMINATOR.ilog2()).find_map(|shift| {
                let numerator = value * f64::from(1 << shift);
                Number::Float(numerator).fits(DType::I32).then(|| ((numerator as i64).into(), 1 << shift))
            }),
            Self::Fraction(numerator, denominator) => Some((numerator, denominator)),
            Self::Unknown(_) => None,
        }
    }

    fn or_unknown(known: Option<(Dim, i64)>, dtype: DType) -> Self {
        let known = known.filter(|(numerator, _)| numerator.is_defined());
        known.map_or(Self::Unknown(None), |(numerator, denominator)| Self::new(numerator, denominator, dtype))
    }
}

/// Computes as the graph's elementwise ops do. What it assumes of named sizes, each run checks.
#[derive(Clone, Copy)]
pub struct Algebra<'g>(pub &'g Graph);

impl Algebra<'_> {
    /// Whether `size` is at least 0. If that cannot be proved but holds at every sampled non-empty input, the usual
    /// graph assumes it, under a guard. That keeps `length - 1` from growing a case for each sign. A run that breaks
    /// the guard falls back to the general graph. Nothing is assumed of sizes from data, which are often 0.
    pub fn is_nonnegative(self, size: Dim) -> bool {
        let is_proved = Dim::ZERO.at_most(size);
        if is_proved
            || size.known().is_some()
            || !size.is_defined()
            || self.0.is_general()
            || self.0.is_derived_since(size, 0)
        {
            return is_proved;
        }
        let names = size.names();
        // Each name in turn takes each probe, while the others are all small or all larger.
        let holds_from = |min: &[i64]| {
            let holds = |probed: usize, probe: i64, others: i64| {
                let value = |number: usize| min[number] + if number == probed { probe } else { others };
                let number = |name: &str| names.iter().position(|own| **own == *name);
                Dim::ZERO.at_most(size.substitute(&|name| Some(value(number(name)?).into())))
            };
            (0..names.len())
                .all(|name| PROBES.iter().all(|&probe| holds(name, probe, 0) && holds(name, probe, 63)))
        };
        // Finding the minimums takes a search, which is skipped where they cannot change the answer.
        let holds = holds_from(&vec![1; names.len()])
            || holds_from(&vec![MAX_LOWER_BOUND; names.len()])
                && holds_from(&names.iter().map(|name| self.min(name)).collect::<Vec<_>>());
        let message = || format!("{size} is negative");
        holds && self.0.require(Dim::ZERO, size, message).is_ok()
    }

    /// A named size's minimum, from 1 up, under the guards so far, such as that a conv's filter must fit.
    fn min(self, name: &str) -> i64 {
        let margins: Vec<Dim> = self.0.store().dag.guards.iter().map(Guard::margin).collect();
        let is_its_own = |margin: &&Dim| matches!(&margin.names()[..], [only] if **only == *name);
        let own: Vec<Dim> = margins.iter().filter(is_its_own).copied().collect();
        let is_allowed = |&value: &i64| {
            own.iter().all(|margin| Dim::ZERO.at_most(margin.substitute(&|_| Some(value.into()))))
        };
        (1..=MAX_LOWER_BOUND).find(is_allowed).unwrap_or(1)
    }

    /// `max(size, 0)`.
    pub fn at_least_zero(self, size: Dim) -> Dim {
        if self.is_nonnegative(size) { size } else { size.max(0) }
    }

    /// 1 where `size` is below 0, and 0 elsewhere.
    pub fn negative(self, size: Dim) -> Dim {
        match () {
            () if self.is_nonnegative(size) => Dim::ZERO,
            () if self.is_nonnegative(-size - 1) => Dim::ONE,
            () => (-size).max(0).min(1),
        }
    }

    /// 1 where `size` is not 0, and 0 elsewhere. A count is not assumed to be above 0, so that a
    /// model's test for an empty input stays a test.
    fn nonzero(self, size: Dim) -> Dim {
        if Dim::ZERO.at_most(size) { size.min(1) } else { self.negative(size) + self.negative(-size) }
    }

    /// The quotient, rounded towards 0.
    fn truncated(self, dividend: Dim, divisor: Dim) -> Option<Dim> {
        if divisor.at_most((-1).into()) {
            return Some(-self.truncated(dividend, Some(-divisor).filter(|size| size.is_defined())?)?);
        }
        self.is_nonnegative(divisor).then(|| match dividend.exact_quotient(divisor) {
            Some(quotient) => quotient,
            // A roll takes its shift modulo the axis, which is longer.
            None if dividend.known() >= Some(0) && self.is_nonnegative(divisor - dividend - 1) => Dim::ZERO,
            None if self.is_nonnegative(dividend) => dividend / divisor,
            None => dividend.max(0) / divisor - (-dividend).max(0) / divisor,
        })
    }

    pub fn cast(self, item: Item, dtype: DType) -> Item {
        let (numerator, denominator) = match item {
            Item::Number(number) => return Item::Number(number.cast(dtype)),
            Item::Fraction(numerator, denominator) => (numerator, denominator),
            Item::Unknown(_) => return Item::Unknown(None),
        };
        let cast = match dtype {
            DType::Bool => Some((self.nonzero(numerator), 1)),
            DType::F32 | DType::F64 => Some((numerator, denominator)),
            DType::I32 | DType::I64 => self.truncated(numerator, denominator.into()).map(|size| (size, 1)),
            _ => None,
        };
        Item::or_unknown(cast, dtype)
    }

    pub fn select(self, condition: Item, if_true: Item, if_false: Item, dtype: DType) -> Item {
        if let Item::Number(number) = condition {
            return if number == Number::Integer(0) { if_false } else { if_true };
        }
        let mixed = || Some((if_false.size()? + condition.size()? * (if_true.size()? - if_false.size()?), 1));
        Item::or_unknown(mixed(), dtype)
    }

    pub fn unary(self, op: UnaryOp, item: Item, dtype: DType) -> Item {
        if let Item::Number(number) = item {
            return Item::Number(arithmetic::unary(op, number, dtype).cast(dtype));
        }
        let result = item.fraction().and_then(|(size, denominator)| match op {
            UnaryOp::Not if dtype == DType::Bool => Some((Dim::ONE - size, 1)),
            UnaryOp::Neg => Some((-size, denominator)),
            UnaryOp::Abs => Some((self.at_least_zero(size) * 2 - size, denominator)),
            UnaryOp::Floor => Some((size / denominator, 1)),
            UnaryOp::Ceil => Some(((size + (denominator - 1)) / denominator, 1)),
            _ => None,
        });
        Item::or_unknown(result, dtype)
    }

    /// `dtype` is the result's.
    pub fn binary(self, op: BinaryOp, left: Item, right: Item, dtype: DType) -> Item {
        if let (Item::Number(left), Item::Number(right)) = (left, right) {
            return Item::Number(arithmetic::binary(op, left, right).cast(dtype));
        }
        let result = || self.binary_fraction(op, left.fraction()?, right.fraction()?, dtype);
        Item::or_unknown(result(), dtype)
    }

    fn binary_fraction(
        self,
        op: BinaryOp,
        left: (Dim, i64),
        right: (Dim, i64),
        dtype: DType,
    ) -> Option<(Dim, i64)> {
        use BinaryOp::*;
        // Over a common denominator.
        let (a, b, common) = (left.0 * right.1, right.0 * left.1, left.1 * right.1);
        // A third times three need not be one in floats, so only exact values are scaled.
        let is_exact = common.count_ones() == 1;
        Some(match op {
            // Each side has been rounded, so a difference of thirds may fall short of a whole number.
            Add | Sub if left.1.count_ones() != 1 && right.1.count_ones() != 1 => return None,
            Add => (a + b, common),
            Sub => (a - b, common),
            Max => (a.max(b), common),
            Min => (a.min(b), common),
            Mul if is_exact => (left.0 * right.0, common),
            Div if dtype.is_float() && is_exact => match b.known() {
                Some(divisor) => {
                    (a * divisor.signum(), divisor.checked_abs().filter(|&divisor| divisor > 0)?)
                }
                None => (a.exact_quotient(b)?, 1),
            },
            Div if common == 1 => (self.truncated(a, b)?, 1),
            Rem if common == 1 => (a - self.truncated(a, b)? * b, 1),
            Pow if common == 1 && b.known() == Some(2) => (a * a, 1),
            And if dtype == DType::Bool => (a * b, 1),
            Or if dtype == DType::Bool => (a.max(b), 1),
            Xor if dtype == DType::Bool => (a + b - a * b * 2, 1),
            Less => (Dim::ONE - self.at_most(b, a), 1),
            LessEqual => (self.at_most(a, b), 1),
            Equal => (self.at_most(a, b) * self.at_most(b, a), 1),
            NotEqual => (Dim::ONE - self.at_most(a, b) * self.at_most(b, a), 1),
            _ => return None,
        })
    }

    /// 1 where `a <= b`, and 0 elsewhere. Only a test of a sign may rest on an assumption.
    fn at_most(self, a: Dim, b: Dim) -> Dim {
        let tests_sign =
            a.at_most(Dim::ZERO) && a.known().is_some() || b.known().is_some_and(i64::is_negative);
        if tests_sign { Dim::ONE - self.negative(b - a) } else { (b - a + 1).max(0).min(1) }
    }
}
