//! Elementwise ops, and the broadcasting that they share.

use std::f64::consts::{FRAC_PI_2, PI};

use fusegraph_codegen::ir::{BinaryOp, UnaryOp};

use super::node::Source;
use super::op::{Map, Op};
use super::{Graph, Node, Operand};
use crate::error::{Result, ensure};
use crate::tensor::DType;

impl Graph {
    fn map<'g, const N: usize>(&'g self, map: Map, operands: [Node<'g>; N]) -> Result<Node<'g>> {
        operands[0].require_type_for(&Op::Map(map))?;
        let shapes = operands.map(Node::shape);
        let shape = self.broadcast_shape(&shapes.each_ref().map(|shape| &shape[..]))?;
        self.apply(Op::Map(map), &operands.map(|node| node.expand(&shape)))
    }
}

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $name:ident: $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self) -> Self {
            self.graph.op(stringify!($name), || self.unary(UnaryOp::$op))
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident: |$a:ident, $b:ident| $build:expr,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(self, other: impl Operand<'g>) -> Self {
            self.graph.op(stringify!($name), || {
                let ($a, $b) = (self, other);
                $build
            })
        }
    )*};
}

impl<'g> Node<'g> {
    pub(crate) fn unary(self, op: UnaryOp) -> Result<Self> {
        if matches!(op, UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round) && self.dtype().is_integer() {
            return Ok(self);
        }
        self.graph.map(Map::Unary(op), [self])
    }

    pub(crate) fn binary(self, op: BinaryOp, other: impl Operand<'g>) -> Result<Self> {
        self.graph.map(Map::Binary(op), self.operands_of(op, other)?)
    }

    /// As [`Self::binary`], with this node as the second operand.
    fn reversed(self, op: BinaryOp, other: impl Operand<'g>) -> Result<Self> {
        let [second, first] = self.operands_of(op, other)?;
        first.binary(op, second)
    }

    unary_methods! {
        /// The absolute value.
        abs: Abs,
        /// -1, 0 or 1, and NaN for NaN.
        sign: Sign,
        /// Rounds down.
        floor: Floor,
        /// Rounds up.
        ceil: Ceil,
        /// Rounds to the nearest integer, ties to even.
        round: Round,
        /// The square root.
        sqrt: Sqrt,
        /// `e^x`.
        exp: Exp,
        /// `e^x - 1`, accurate near 0.
        expm1: Expm1,
        /// The natural logarithm.
        log: Log,
        /// `log(1 + x)`, accurate near 0.
        log1p: Log1p,
        /// `1 / (1 + e^-x)`.
        sigmoid: Sigmoid,
        /// The error function.
        erf: Erf,
        /// The sine.
        sin: Sin,
        /// The cosine.
        cos: Cos,
        /// The tangent.
        tan: Tan,
        /// The inverse sine.
        asin: Asin,
        /// The inverse cosine.
        acos: Acos,
        /// The inverse tangent.
        atan: Atan,
        /// The hyperbolic sine.
        sinh: Sinh,
        /// The hyperbolic cosine.
        cosh: Cosh,
        /// The hyperbolic tangent.
        tanh: Tanh,
        /// The inverse hyperbolic sine.
        asinh: Asinh,
        /// The inverse hyperbolic cosine.
        acosh: Acosh,
        /// The inverse hyperbolic tangent.
        atanh: Atanh,
    }

    binary_methods! {
        /// `self` to the power of `other`.
        pow: |a, b| a.binary(BinaryOp::Pow, b),
        /// The larger of each pair, and NaN if either is.
        maximum: |a, b| a.binary(BinaryOp::Max, b),
        /// The smaller of each pair, and NaN if either is.
        minimum: |a, b| a.binary(BinaryOp::Min, b),
        /// Where `self == other`.
        equal: |a, b| a.binary(BinaryOp::Equal, b),
        /// Where `self != other`.
        not_equal: |a, b| a.binary(BinaryOp::NotEqual, b),
        /// Where `self < other`.
        less: |a, b| a.binary(BinaryOp::Less, b),
        /// Where `self <= other`.
        less_equal: |a, b| a.binary(BinaryOp::LessEqual, b),
        /// Where `self > other`.
        greater: |a, b| a.reversed(BinaryOp::Less, b),
        /// Where `self >= other`.
        greater_equal: |a, b| a.reversed(BinaryOp::LessEqual, b),
    }

    /// The angle of the point `(x, self)`, from -π to π, as C's `atan2` gives it.
    #[track_caller]
    pub fn atan2(self, x: impl Operand<'g>) -> Self {
        self.graph.op("atan2", || {
            let (y, x) = (self.widened()?, self.alike(x)?.widened()?);
            let is_negative = |node: Self| node.less(0) | (1 / node).less(0);
            // The smaller side is divided by the larger, and never by 0, so that the gradient stays finite.
            let (is_steep, is_diagonal) = (y.abs().greater(x.abs()), y.abs().equal(x.abs()));
            let (small, large) = (is_steep.select(x, y), is_steep.select(y, x));
            let is_undefined = is_diagonal & (large.equal(0) | large.abs().equal(f64::INFINITY));
            let [side, turn] = [x, y].map(|node| is_negative(node).select(-1, 1).cast(y.dtype()));
            let ratio = is_undefined.select(0, small) / is_undefined.select(1, large);
            let angle = is_undefined.select(large.abs().minimum(1).detach() * side * turn, ratio).atan();
            let flat = side.less(0).select(angle + turn * PI, angle);
            Ok(is_steep.select(turn * FRAC_PI_2 - angle, flat).cast(self.dtype()))
        })
    }

    /// Where the value is NaN.
    #[track_caller]
    pub fn is_nan(self) -> Self {
        self.graph.op("is_nan", || self.binary(BinaryOp::NotEqual, self))
    }

    /// `max(x, 0)`.
    #[track_caller]
    pub fn relu(self) -> Self {
        self.graph.op("relu", || self.binary(BinaryOp::Max, 0))
    }

    /// Limits each element to the range from `low` to `high`. NaN stays NaN.
    #[track_caller]
    pub fn clamp(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        self.graph.op("clamp", || Ok(self.maximum(low).minimum(high)))
    }

    /// Takes `if_true` where this `Bool` node is true, and `if_false` elsewhere.
    #[track_caller]
    pub fn select(self, if_true: impl Operand<'g>, if_false: impl Operand<'g>) -> Self {
        self.graph.op("select", || {
            ensure!(self.dtype() == DType::Bool, Graph, "the condition must be bool, not {self:?}");
            let (if_true, if_false) = match (if_true.source(), if_false.source()) {
                (
                    typeless @ (Source::Number(..) | Source::Size(_)),
                    typed @ (Source::Node(_) | Source::Tensor(_)),
                ) => {
                    let [typed, typeless] = self.graph.operand(typed, None)?.unified(typeless)?;
                    (typeless, typed)
                }
                (first, second) => self.graph.operand(first, None)?.unified(second)?.into(),
            };
            self.graph.map(Map::Select, [self, if_true, if_false])
        })
    }

    /// Converts to another type as Rust's `as` does: integers wrap, floats round to nearest, and a
    /// float becomes an integer by truncating and saturating, NaN as 0. Anything but 0 is true.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self;
        }
        self.graph.op("cast", || {
            let is_widened = (self.dtype(), dtype) == (DType::F32, DType::F64);
            let node = if is_widened { self.retyped(dtype)? } else { self };
            if node.dtype() == dtype {
                Ok(node)
            } else {
                self.graph.push(Op::Map(Map::Cast), &[node], dtype, node.shape())
            }
        })
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident $(for $left:ty)*;)*) => {$(
        impl<'g, T: Operand<'g>> std::ops::$trait<T> for Node<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.graph.op(stringify!($method), || self.binary(BinaryOp::$op, other))
            }
        }

        $(impl<'g> std::ops::$trait<Node<'g>> for $left {
            type Output = Node<'g>;

            #[track_caller]
            fn $method(self, node: Node<'g>) -> Node<'g> {
                node.graph.op(stringify!($method), || node.reversed(BinaryOp::$op, self))
            }
        })*
    )*};
}

// With more types on the left, `(2.0 * x).relu()` would not infer.
operators! {
    Add add Add for f64 for i64;
    Sub sub Sub for f64 for i64;
    Mul mul Mul for f64 for i64;
    Div div Div for f64 for i64;
    Rem rem Rem for f64 for i64;
    BitAnd bitand And;
    BitOr bitor Or;
    BitXor bitxor Xor;
    Shl shl ShiftLeft;
    Shr shr ShiftRight;
}

impl std::ops::Neg for Node<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.graph.op("neg", || self.unary(UnaryOp::Neg))
    }
}

impl std::ops::Not for Node<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.graph.op("not", || self.unary(UnaryOp::Not))
    }
}
