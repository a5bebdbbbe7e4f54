//! Reads a value as `(codes - zero_point) * scale + offset`, through any views and casts.

use std::ops::RangeInclusive;

use fusegraph_codegen::ir::BinaryOp;

use crate::error::Result;
use crate::graph::{Constant, Map, Node, Op, View, arithmetic};
use crate::tensor::{DType, Number};

/// The most nodes that are searched under a GEMM's operand.
pub(super) const MAX_SEARCH: usize = 16;

/// Each part has the value's shape.
#[derive(Clone, Copy)]
pub(super) struct Affine<'g> {
    /// `U8` or `I8`.
    pub codes: Node<'g>,
    pub zero_point: Option<Node<'g>>,
    pub scale: Option<Node<'g>>,
    pub offset: Option<Node<'g>>,
}

impl<'g> Affine<'g> {
    pub fn of(node: Node<'g>) -> Result<Option<Self>> {
        Self::search(node, MAX_SEARCH)
    }

    fn search(node: Node<'g>, depth: usize) -> Result<Option<Self>> {
        let inner =
            |number| if depth == 0 { Ok(None) } else { Self::search(node.operand(number), depth - 1) };
        let (other, is_float) = (|| Some(node.operand(1)), node.dtype().is_float());
        Ok(match node.primitive() {
            Op::View(view @ (View::Reshape | View::Permute(_) | View::Expand | View::Slice { .. })) => {
                inner(0)?.map(|it| it.map(|part| part.view(view.clone(), node.shape()))).transpose()?
            }
            Op::Map(Map::Cast) if is_float || node.dtype() == DType::I32 => match node.operand(0) {
                codes if matches!(codes.dtype(), DType::U8 | DType::I8) => {
                    Some(Self { codes, zero_point: None, scale: None, offset: None })
                }
                operand if is_float || !operand.dtype().is_float() => inner(0)?,
                _ => None,
            },
            Op::Map(Map::Binary(BinaryOp::Sub)) => inner(0)?
                .filter(|it| it.zero_point.or(it.scale).is_none())
                .map(|it| Self { zero_point: other(), ..it }),
            Op::Map(Map::Binary(BinaryOp::Mul)) if is_float => {
                inner(0)?.filter(|it| it.scale.is_none()).map(|it| Self { scale: other(), ..it })
            }
            Op::Map(Map::Binary(BinaryOp::Add)) => inner(0)?
                .filter(|it| it.scale.is_some() && it.zero_point.or(it.offset).is_none())
                .map(|it| Self { offset: other(), ..it }),
            _ => None,
        })
    }

    pub fn map(self, change: impl Fn(Node<'g>) -> Result<Node<'g>>) -> Result<Self> {
        let [zero_point, scale, offset] =
            [self.zero_point, self.scale, self.offset].map(|it| it.map(&change).transpose());
        Ok(Self { codes: change(self.codes)?, zero_point: zero_point?, scale: scale?, offset: offset? })
    }

    /// The zero point's least and greatest values, if they are all whole numbers that a code could be.
    pub fn zero_points(self) -> Option<RangeInclusive<i64>> {
        let Some(zero_point) = self.zero_point.map(source) else { return Some(0..=0) };
        let numbers: Vec<Number> = match zero_point.primitive() {
            Op::Literal(scalar) => vec![arithmetic::number(scalar)],
            Op::Constant(Constant(tensor)) if !tensor.is_lazy() => tensor.numbers().ok()?.collect(),
            _ => code_range(zero_point)
                .map(|it| [*it.start(), *it.end()].map(|end| Number::Integer(end.into())))?
                .into(),
        };
        let (codes, numbers) = (code_range(self.codes)?, numbers.into_iter().map(Number::to_f64));
        let whole =
            numbers.map(|it| Some(it as i64).filter(|whole| *whole as f64 == it && codes.contains(whole)));
        let whole: Vec<i64> = whole.collect::<Option<_>>()?;
        Some(*whole.iter().min()?..=*whole.iter().max()?)
    }
}

/// Whether a node is a cast that changes no value.
pub(super) fn is_exact_cast(node: Node<'_>) -> bool {
    node.primitive() == Op::Map(Map::Cast) && {
        let (from, to) = (node.operand(0).dtype(), node.dtype());
        from.size() < to.size()
            && from != DType::Bool
            && (to.is_float() || to.is_signed() && from.is_integer())
    }
}

/// The node under any views that only move its elements, and any exact casts.
pub(super) fn source(node: Node<'_>) -> Node<'_> {
    let moves = |node: Node<'_>| {
        matches!(
            node.primitive(),
            Op::View(View::Reshape | View::Permute(_) | View::Expand | View::Slice { .. })
        )
    };
    let chain =
        std::iter::successors(Some(node), |&it| (moves(it) || is_exact_cast(it)).then(|| it.operand(0)));
    chain.take(4 * MAX_SEARCH).last().unwrap_or(node)
}

/// The values that some bytes can have, which are fewer if they were unpacked from nibbles.
pub(super) fn code_range(codes: Node<'_>) -> Option<RangeInclusive<i64>> {
    let codes = source(codes);
    let literal = || {
        if let Op::Literal(scalar) = source(codes.operand(1)).primitive() { Some(scalar.bits) } else { None }
    };
    Some(match (codes.dtype(), codes.primitive()) {
        (DType::U8, Op::Map(Map::Binary(BinaryOp::And))) if literal().is_some_and(|mask| mask < 16) => 0..=15,
        (DType::I8, Op::Map(Map::Binary(BinaryOp::ShiftRight))) if literal() == Some(4) => -8..=7,
        (DType::U8, _) => 0..=255,
        (DType::I8, _) => -128..=127,
        _ => return None,
    })
}
