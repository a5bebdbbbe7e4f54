//! The instructions of a kernel's body, and what each means.

use smallvec::{SmallVec, smallvec};

use super::{Access, Index, Size};
use crate::DType;

/// The result of the body's instruction with this number.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// The type of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// A signed integer as wide as the back end needs for addresses. Used only in an [`Index`].
    Index,
    /// Never `F16` or `BF16`: those are widened by loads and narrowed by stores.
    Data(DType),
}

/// An operation and the type of its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Inst<S = Size> {
    pub op: Op<S>,
    pub ty: Type,
}

/// An operation of the body. Only `Load` and `CheckedIndex` need a guard: no other can fail or trap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op<S = Size> {
    Constant(Scalar),
    /// An element of a buffer. Where `guard` is false it is 0, and memory must not be touched.
    Load {
        source: Access<S>,
        guard: Option<Value>,
    },
    /// The value of an index expression, as an `I64` or as a [`Type::Index`].
    IndexValue(Index<S>),
    /// An index divided by a size; 0 if the size is 0. Where the index is negative, any result will do.
    Quotient(Index<S>, S),
    /// A bounds predicate: whether `0 <= index < size`.
    InBounds(Index<S>, S),
    /// A checked index: an `I64` from the user's data as an index below `size`, where a negative one counts
    /// from the end. If it is out of range the result is 0 and, where `guard` holds, the run fails. `size` is
    /// not 0 where `guard` holds.
    CheckedIndex {
        position: Value,
        size: S,
        guard: Option<Value>,
        /// Numbers the kernel's lookups from 0, so that a failure can name its own.
        site: usize,
    },
    Unary(UnaryOp, Value),
    /// Both operands have one type.
    Binary(BinaryOp, Value, Value),
    /// The second operand where the first is true, else the third.
    Select(Value, Value, Value),
    /// A conversion, as Rust's `as` does it: integers wrap, floats round to nearest, and a float
    /// becomes an integer by truncating and saturating, NaN as 0. To `Bool` it is `!= 0`.
    /// To `F16` or `BF16` it rounds to that format and gives an `F32`.
    Cast(DType, Value),
    /// In a reduction kernel: the operand combined over all `Inner` axes.
    Reduce(ReduceOp, Value),
    /// In a Contract kernel, the finished sum of products; in Attention, a query times a key, as an `F32`.
    Accumulator,
}

/// A constant, by its bits in a widened type, zero-extended.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scalar {
    pub dtype: DType,
    pub bits: u64,
}

/// Functions of one value. Those from `Floor` on take floats only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    /// Logical on `Bool`, bitwise on integers.
    Not,
    /// Wraps on integers.
    Neg,
    /// Wraps on integers.
    Abs,
    /// -1, 0 or 1; NaN for NaN.
    Sign,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sigmoid,
    Erf,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
}

/// Functions of two values. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Integers truncate, and give 0 when divided by 0.
    Div,
    /// The remainder with the dividend's sign, as C's `%` and `fmod`. Integers give 0 for a divisor of 0.
    Rem,
    /// C's `pow`. On integers a negative exponent gives the truncated result, and 0 for a base of 0.
    Pow,
    /// NaN if either is. Also takes `Bool`.
    Max,
    /// NaN if either is. Also takes `Bool`.
    Min,
    /// Logical on `Bool`, bitwise on integers; so are `Or` and `Xor`.
    And,
    Or,
    Xor,
    /// A count that is negative, or not below the width, shifts every bit out.
    ShiftLeft,
    /// Arithmetic on signed types. Counts are treated as in `ShiftLeft`.
    ShiftRight,
    Equal,
    NotEqual,
    Less,
    LessEqual,
}

impl BinaryOp {
    /// Whether the result is a `Bool` whatever the operands are.
    pub fn compares(self) -> bool {
        matches!(self, Self::Equal | Self::NotEqual | Self::Less | Self::LessEqual)
    }
}

/// Ways to combine many values, in any order that is the same on every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    Product,
    Max,
    Min,
}

impl ReduceOp {
    /// The function that combines two values.
    pub fn combiner(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Product => BinaryOp::Mul,
            Self::Max => BinaryOp::Max,
            Self::Min => BinaryOp::Min,
        }
    }

    /// The result of combining no values of the widened type `dtype`.
    pub fn identity(self, dtype: DType) -> Scalar {
        let float = match self {
            Self::Sum => 0.0,
            Self::Product => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        };
        let all_ones = if dtype == DType::Bool { 1 } else { u64::MAX >> (64 - 8 * dtype.size()) };
        let largest = all_ones >> u32::from(dtype.is_signed());
        let bits = match (dtype, self) {
            (DType::F32, _) => u64::from((float as f32).to_bits()),
            (DType::F64, _) => float.to_bits(),
            (_, Self::Sum) => 0,
            (_, Self::Product) => 1,
            (_, Self::Max) => all_ones - largest,
            (_, Self::Min) => largest,
        };
        Scalar { dtype, bits }
    }
}

impl<S: Copy> Op<S> {
    /// The index expression that the operation evaluates, if any.
    pub fn index(&self) -> Option<&Index<S>> {
        match self {
            Self::Load { source: Access { index, .. }, .. }
            | Self::IndexValue(index)
            | Self::Quotient(index, _)
            | Self::InBounds(index, _) => Some(index),
            _ => None,
        }
    }

    /// Every value that the operation uses, those in its index and its guard included.
    pub fn operands(&self) -> SmallVec<[Value; 4]> {
        let mut operands: SmallVec<_> = match *self {
            Self::Load { guard, .. } => guard.into_iter().collect(),
            Self::CheckedIndex { position, guard, .. } => [position].into_iter().chain(guard).collect(),
            Self::Unary(_, a) | Self::Cast(_, a) | Self::Reduce(_, a) => smallvec![a],
            Self::Binary(_, a, b) => smallvec![a, b],
            Self::Select(a, b, c) => smallvec![a, b, c],
            _ => SmallVec::new(),
        };
        operands.extend(self.index().into_iter().flat_map(Index::values));
        operands
    }

    /// As [`Self::index`], to change it.
    pub fn index_mut(&mut self) -> Option<&mut Index<S>> {
        match self {
            Self::Load { source: Access { index, .. }, .. }
            | Self::IndexValue(index)
            | Self::Quotient(index, _)
            | Self::InBounds(index, _) => Some(index),
            _ => None,
        }
    }

    /// As [`Self::operands`], to renumber them.
    pub fn operands_mut(&mut self) -> SmallVec<[&mut Value; 4]> {
        match self {
            Self::Load { source, guard } => guard.iter_mut().chain(source.index.values_mut()).collect(),
            Self::IndexValue(index) | Self::Quotient(index, _) | Self::InBounds(index, _) => {
                index.values_mut().collect()
            }
            Self::CheckedIndex { position, guard, .. } => [position].into_iter().chain(guard).collect(),
            Self::Unary(_, a) | Self::Cast(_, a) | Self::Reduce(_, a) => smallvec![a],
            Self::Binary(_, a, b) => smallvec![a, b],
            Self::Select(a, b, c) => smallvec![a, b, c],
            Self::Constant(_) | Self::Accumulator => SmallVec::new(),
        }
    }

    pub(super) fn map_sizes<T>(&self, f: &mut impl FnMut(S) -> T) -> Op<T> {
        match *self {
            Self::Constant(scalar) => Op::Constant(scalar),
            Self::Load { ref source, guard } => Op::Load { source: source.map_sizes(f), guard },
            Self::IndexValue(ref index) => Op::IndexValue(index.map_sizes(f)),
            Self::Quotient(ref index, size) => Op::Quotient(index.map_sizes(f), f(size)),
            Self::InBounds(ref index, size) => Op::InBounds(index.map_sizes(f), f(size)),
            Self::CheckedIndex { position, size, guard, site } => {
                Op::CheckedIndex { position, size: f(size), guard, site }
            }
            Self::Unary(op, a) => Op::Unary(op, a),
            Self::Binary(op, a, b) => Op::Binary(op, a, b),
            Self::Select(a, b, c) => Op::Select(a, b, c),
            Self::Cast(dtype, a) => Op::Cast(dtype, a),
            Self::Reduce(op, a) => Op::Reduce(op, a),
            Self::Accumulator => Op::Accumulator,
        }
    }
}
