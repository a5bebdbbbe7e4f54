//! Sizes that may be unknown until a run: polynomials over named sizes, in one canonical form.
//!
//! Expressions are interned for the life of the process, which makes [`Dim`] `Copy` and equality a
//! pointer comparison. Their order is structural, so nothing depends on which was made first.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Add, Div, Mul, Neg, Rem, Sub};
use std::sync::Arc;

use fusegraph_codegen::cuda::Operation::{self, Max, Min, Product, Quotient, Sum};
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::fork::Mutex;

/// Expressions with more atoms than this, written out in full, are undefined. That bounds the time
/// and the stack that any walk over one takes.
const MAX_ATOMS: usize = 512;

/// The size of an axis: a number, or an expression over named sizes that is worked out at each run.
///
/// Make a named size with [`Graph::dim`](crate::Graph::dim). Sizes add, subtract and multiply;
/// `/` rounds down and `%` is its remainder. Overflow or division by zero gives an undefined size,
/// which is an error wherever it is used.
///
/// ```
/// # use fusegraph::Graph;
/// let length = Graph::new().dim("length");
/// assert_eq!((length * 6 + 3) / 3, length * 2 + 1);
/// assert_eq!((length - length).known(), Some(0));
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Dim(Repr);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Known(i64),
    Symbolic(Interned),
    Undefined,
}

/// A factor of a term that is not itself a sum or a product.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    Name(Arc<str>),
    Quotient(Repr, Repr),
    Min(Repr, Repr),
    Max(Repr, Repr),
}

/// Sorted factors, and the coefficient of their product. The constant term has no factors.
type Term = (Vec<Atom>, i64);

#[derive(PartialEq, Eq, Hash)]
struct Polynomial {
    terms: Vec<Term>,
    atoms: usize,
}

#[derive(Clone, Copy)]
struct Interned(&'static Polynomial);

impl PartialEq for Interned {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Interned {}

impl Hash for Interned {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

impl Ord for Interned {
    fn cmp(&self, other: &Self) -> Ordering {
        if self == other { Ordering::Equal } else { self.0.terms.cmp(&other.0.terms) }
    }
}

impl PartialOrd for Interned {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The outermost operation of a [`Dim`], for code that prints, stores or evaluates one.
pub(crate) enum DimForm {
    Known(i64),
    Name(Arc<str>),
    Binary(Operation, Dim, Dim),
    Undefined,
}

impl Dim {
    pub(crate) const ZERO: Self = Self(Repr::Known(0));
    pub(crate) const ONE: Self = Self(Repr::Known(1));
    const UNDEFINED: Self = Self(Repr::Undefined);

    /// A size that stands for any number from 0 up.
    pub(crate) fn named(name: &str) -> Self {
        Self::atom(Atom::Name(name.into()))
    }

    /// The number, if the size depends on no named size.
    pub fn known(self) -> Option<i64> {
        match self.0 {
            Repr::Known(value) => Some(value),
            _ => None,
        }
    }

    /// The smaller of two sizes.
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.extreme(other.into(), Ordering::Less)
    }

    /// The larger of two sizes.
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.extreme(other.into(), Ordering::Greater)
    }

    /// The result of `operation` on two sizes.
    pub(crate) fn combine(self, operation: Operation, other: Self) -> Self {
        match operation {
            Sum => self + other,
            Product => self * other,
            Quotient => self / other,
            Min => self.min(other),
            Max => self.max(other),
        }
    }

    fn extreme(self, other: Self, side: Ordering) -> Self {
        let (smaller, larger) = match () {
            () if !self.is_defined() || !other.is_defined() => return Self::UNDEFINED,
            () if self.at_most(other) => (self, other),
            () if other.at_most(self) => (other, self),
            () => {
                let atom = if side == Ordering::Less { Atom::Min } else { Atom::Max };
                return Self::atom(atom(self.0.min(other.0), self.0.max(other.0)));
            }
        };
        if side == Ordering::Less { smaller } else { larger }
    }

    /// How many atoms it takes to write this size out.
    pub(crate) fn complexity(self) -> usize {
        if let Repr::Symbolic(polynomial) = self.0 { polynomial.0.atoms } else { 0 }
    }

    pub(crate) fn is_defined(self) -> bool {
        self.0 != Repr::Undefined
    }

    /// Whether `self <= other` can be proved for all values of the named sizes.
    pub(crate) fn at_most(self, other: Self) -> bool {
        if let (Some(a), Some(b)) = (self.known(), other.known()) {
            return a <= b;
        }
        (other - self).is_nonnegative(3)
    }

    /// Tries the signs of the terms, then up to `depth` times puts a bound in place of an atom.
    fn is_nonnegative(self, depth: u32) -> bool {
        let Repr::Symbolic(Interned(polynomial)) = self.0 else {
            return self.known().is_some_and(|value| value >= 0);
        };
        let holds = |repr: &Repr| Self(*repr).is_nonnegative(depth.saturating_sub(1));
        let atom_holds = |atom: &Atom| match atom {
            Atom::Name(_) => true,
            Atom::Quotient(a, b) | Atom::Min(a, b) => holds(a) && holds(b),
            Atom::Max(a, b) => holds(a) || holds(b),
        };
        if polynomial.terms.iter().all(|(atoms, factor)| *factor > 0 && atoms.iter().all(atom_holds)) {
            return true;
        }
        depth > 0
            && polynomial.terms.iter().take(4).any(|(atoms, factor)| {
                let [atom] = &atoms[..] else { return false };
                let with =
                    |bound: &Repr| holds(&(self + (Self(*bound) - Self::atom(atom.clone())) * *factor).0);
                match (atom, *factor > 0) {
                    (Atom::Min(a, b), true) | (Atom::Max(a, b), false) => with(a) && with(b),
                    (Atom::Min(a, b), false) | (Atom::Max(a, b), true) => with(a) || with(b),
                    (Atom::Quotient(a, Repr::Known(1..)), false) => holds(a) && with(a),
                    _ => false,
                }
            })
    }

    /// The size that gives `self` when multiplied by `divisor`, if one can be found.
    pub(crate) fn exact_quotient(self, divisor: Self) -> Option<Self> {
        if let (Some(a), Some(b)) = (self.known(), divisor.known()) {
            return (a.checked_rem(b)? == 0).then(|| (a / b).into());
        }
        // Long division, by the term that is largest in an order that products preserve.
        let leading =
            |dim: Self| dim.terms()?.into_iter().max_by_key(|(atoms, _)| (atoms.len(), atoms.clone()));
        let (divisor_atoms, divisor_factor) = leading(divisor)?;
        let (mut rest, mut quotient) = (self, Self::ZERO);
        while rest != Self::ZERO {
            let (mut atoms, factor) = leading(rest)?;
            for atom in &divisor_atoms {
                atoms.remove(atoms.iter().position(|other| other == atom)?);
            }
            (factor.checked_rem(divisor_factor)? == 0).then_some(())?;
            let term = Self::from_terms([(atoms, factor / divisor_factor)]);
            (rest, quotient) = (rest - term * divisor, quotient + term);
        }
        quotient.is_defined().then_some(quotient)
    }

    /// The largest power of two up to `limit` that is known to divide this size.
    pub(crate) fn alignment(self, limit: i64) -> i64 {
        let bits = self.terms().unwrap_or_default().iter().fold(limit, |bits, (_, factor)| bits | factor);
        1 << bits.trailing_zeros()
    }

    pub(crate) fn form(self) -> DimForm {
        let terms = match self.0 {
            Repr::Known(value) => return DimForm::Known(value),
            Repr::Undefined => return DimForm::Undefined,
            Repr::Symbolic(polynomial) => &polynomial.0.terms[..],
        };
        match terms {
            [(atoms, 1)] if atoms.len() == 1 => match atoms[0].clone() {
                Atom::Name(name) => DimForm::Name(name),
                Atom::Quotient(a, b) => DimForm::Binary(Quotient, Self(a), Self(b)),
                Atom::Min(a, b) => DimForm::Binary(Min, Self(a), Self(b)),
                Atom::Max(a, b) => DimForm::Binary(Max, Self(a), Self(b)),
            },
            [(atoms, factor)] => DimForm::Binary(
                Product,
                Self::from_terms([(atoms[1..].to_vec(), *factor)]),
                Self::atom(atoms[0].clone()),
            ),
            _ => DimForm::Binary(
                Sum,
                Self::from_terms(terms[1..].to_vec()),
                Self::from_terms(terms[..1].to_vec()),
            ),
        }
    }

    /// This size with each name replaced by what `value_of` gives, where that is something.
    pub(crate) fn substitute(self, value_of: &impl Fn(&str) -> Option<Self>) -> Self {
        let Repr::Symbolic(Interned(polynomial)) = self.0 else { return self };
        let inner = |repr: &Repr| Self(*repr).substitute(value_of);
        let atom = |atom: &Atom| match atom {
            Atom::Name(name) => value_of(name).unwrap_or_else(|| Self::atom(atom.clone())),
            Atom::Quotient(a, b) => inner(a) / inner(b),
            Atom::Min(a, b) => inner(a).min(inner(b)),
            Atom::Max(a, b) => inner(a).max(inner(b)),
        };
        let term = |(atoms, factor): &Term| atoms.iter().map(atom).product::<Self>() * *factor;
        polynomial.terms.iter().map(term).sum()
    }

    /// The named sizes that this size depends on, each once.
    pub(crate) fn names(self) -> Vec<Arc<str>> {
        let mut names = Vec::new();
        for atom in self.terms().into_iter().flatten().flat_map(|(atoms, _)| atoms) {
            match atom {
                Atom::Name(name) => names.push(name),
                Atom::Quotient(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                    names.extend(Self(a).names().into_iter().chain(Self(b).names()));
                }
            }
        }
        names.sort();
        names.dedup();
        names
    }

    fn terms(self) -> Option<Vec<Term>> {
        match self.0 {
            Repr::Known(0) => Some(Vec::new()),
            Repr::Known(value) => Some(vec![(Vec::new(), value)]),
            Repr::Symbolic(polynomial) => Some(polynomial.0.terms.clone()),
            Repr::Undefined => None,
        }
    }

    fn atom(atom: Atom) -> Self {
        Self::from_terms([(vec![atom], 1)])
    }

    fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        static POLYNOMIALS: Mutex<FxHashSet<&'static Polynomial>> =
            Mutex::new(FxHashSet::with_hasher(FxBuildHasher));

        let mut sums = BTreeMap::<Vec<Atom>, i64>::new();
        for (atoms, factor) in terms {
            let sum = sums.entry(atoms).or_default();
            let Some(total) = sum.checked_add(factor) else { return Self::UNDEFINED };
            *sum = total;
        }
        let terms: Vec<Term> = sums.into_iter().filter(|(_, factor)| *factor != 0).collect();
        let count = |repr: &Repr| Self(*repr).complexity();
        let atoms = terms.iter().flat_map(|(atoms, _)| atoms).map(|atom| match atom {
            Atom::Name(_) => 1,
            Atom::Quotient(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => 1 + count(a) + count(b),
        });
        let polynomial = match atoms.sum() {
            0 => return terms.first().map_or(0, |term| term.1).into(),
            atoms @ ..=MAX_ATOMS => Polynomial { terms, atoms },
            _ => return Self::UNDEFINED,
        };
        let mut polynomials = POLYNOMIALS.lock();
        let interned =
            polynomials.get(&polynomial).copied().unwrap_or_else(|| Box::leak(Box::new(polynomial)));
        polynomials.insert(interned);
        Self(Repr::Symbolic(Interned(interned)))
    }

    fn checked(value: Option<i64>) -> Self {
        value.map_or(Self::UNDEFINED, Self::from)
    }
}

impl<T: Into<Dim>> Add<T> for Dim {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => Self::checked(a.checked_add(b)),
            (Some(0), _) => other,
            (_, Some(0)) => self,
            _ => match (self.terms(), other.terms()) {
                (Some(a), Some(b)) => Self::from_terms(a.into_iter().chain(b)),
                _ => Self::UNDEFINED,
            },
        }
    }
}

impl<T: Into<Dim>> Mul<T> for Dim {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        let expand = || {
            let (left, right) = (self.terms()?, other.terms()?);
            let mut terms = Vec::new();
            for ((a, x), (b, y)) in left.iter().flat_map(|a| right.iter().map(move |b| (a, b))) {
                let mut atoms = [&a[..], &b[..]].concat();
                atoms.sort();
                terms.push((atoms, x.checked_mul(*y)?));
            }
            Some(Self::from_terms(terms))
        };
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => Self::checked(a.checked_mul(b)),
            (Some(1), _) => other,
            (_, Some(1)) => self,
            _ => expand().unwrap_or(Self::UNDEFINED),
        }
    }
}

impl<T: Into<Dim>> Div<T> for Dim {
    type Output = Self;

    fn div(self, divisor: T) -> Self {
        let divisor = divisor.into();
        match (self.0, divisor.0) {
            (Repr::Undefined, _) | (_, Repr::Undefined | Repr::Known(0)) => Self::UNDEFINED,
            (_, Repr::Known(..0)) => -self / -divisor,
            (Repr::Known(a), Repr::Known(b)) => a.div_euclid(b).into(),
            (Repr::Symbolic(Interned(polynomial)), Repr::Known(by)) => {
                // Whole multiples of the divisor come out of the quotient.
                let part = |f: fn(i64, i64) -> i64| {
                    Self::from_terms(
                        polynomial.terms.iter().map(|(atoms, factor)| (atoms.clone(), f(*factor, by))),
                    )
                };
                let (whole, rest) = (part(i64::div_euclid), part(i64::rem_euclid));
                if rest.known().is_some() {
                    whole
                } else {
                    whole + Self::atom(Atom::Quotient(rest.0, divisor.0))
                }
            }
            _ => {
                self.exact_quotient(divisor).unwrap_or_else(|| Self::atom(Atom::Quotient(self.0, divisor.0)))
            }
        }
    }
}

impl<T: Into<Dim>> Rem<T> for Dim {
    type Output = Self;

    fn rem(self, divisor: T) -> Self {
        let divisor = divisor.into();
        self - self / divisor * divisor
    }
}

impl<T: Into<Dim>> Sub<T> for Dim {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.add(-other.into())
    }
}

impl Neg for Dim {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1
    }
}

impl std::iter::Sum for Dim {
    fn sum<I: Iterator<Item = Self>>(dims: I) -> Self {
        dims.fold(Self::ZERO, Add::add)
    }
}

impl std::iter::Product for Dim {
    fn product<I: Iterator<Item = Self>>(dims: I) -> Self {
        dims.fold(Self::ONE, Mul::mul)
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Repr::Known(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        Self::checked(value.try_into().ok())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.form() {
            DimForm::Known(value) => write!(f, "{value}"),
            DimForm::Name(name) => f.write_str(&name),
            DimForm::Binary(Sum, a, b) if b.known().is_some_and(|b| b < 0) => write!(f, "({a} - {})", -b),
            DimForm::Binary(Sum, a, b) => write!(f, "({a} + {b})"),
            DimForm::Binary(Product, a, b) => write!(f, "{a}*{b}"),
            DimForm::Binary(Quotient, a, b) if matches!(b.form(), DimForm::Binary(Product, ..)) => {
                write!(f, "({a} / ({b}))")
            }
            DimForm::Binary(Quotient, a, b) => write!(f, "({a} / {b})"),
            DimForm::Binary(Min, a, b) => write!(f, "min({a}, {b})"),
            DimForm::Binary(Max, a, b) => write!(f, "max({a}, {b})"),
            DimForm::Undefined => f.write_str("undefined"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_expressions_are_one_value() {
        let (a, b) = (Dim::named("a"), Dim::named("b"));
        assert_eq!((a + b) * (a - b), a * a - b * b);
        assert_eq!((a * b * 12).exact_quotient(b * 4), Some(a * 3));
        assert_eq!(((a + 1) * (b + 2)).exact_quotient(b + 2), Some(a + 1));
        assert_eq!((a * b + 1).exact_quotient(b), None);
        assert_eq!(a.min(512).min(a), a.min(512));
        assert_eq!(a.min(512).max(0), a.min(512));
    }

    #[test]
    fn rewriting_keeps_the_value() {
        let a = Dim::named("a");
        for value in 0..20_i64 {
            let at = |dim: Dim| dim.substitute(&|_| Some(value.into())).known();
            assert_eq!(at((a * 5 - 7) / 3), Some((value * 5 - 7).div_euclid(3)));
            assert_eq!(at((a - 4) / -3), Some((4 - value).div_euclid(3)));
            assert_eq!(at((a - 3).max(0).min(a / 2) % 4), Some((value - 3).max(0).min(value / 2) % 4));
        }
    }

    #[test]
    fn only_true_orderings_are_proved() {
        let a = Dim::named("a");
        assert!((a / 2).at_most(a) && (a - 1).max(0).at_most(a));
        assert!(!a.at_most(a.min(512)) && !Dim::ONE.at_most(a));
    }

    #[test]
    fn overflow_and_runaway_growth_are_undefined() {
        assert!(!(Dim::from(i64::MAX) + 1).is_defined());
        assert!(!(Dim::named("a") / 0).is_defined());
        assert!(!(0..100).fold(Dim::named("a") + Dim::named("b"), |dim, _| dim * dim).is_defined());
    }
}
