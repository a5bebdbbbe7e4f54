//! Bare numbers, and values that are made of nothing else, take the type of the node that they meet.
//!
//! `condition.select(0.1, 0.2)` has to be given a type when it is built, and gets `F32`. When it meets an `F64`, it
//! is built again from the same numbers in that type, so that 0.1 is rounded only once.

use fusegraph_codegen::ir::BinaryOp;

use super::dag::NodeData;
use super::node::Source;
use super::op::{Map, Op, View};
use super::{Node, Operand};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Number};

/// The maximum number of primitives of a value that takes another type.
const MAX_NODES: usize = 64;

impl<'g> Node<'g> {
    /// `other` as a node of this one's type.
    pub(crate) fn alike(self, other: impl Operand<'g>) -> Result<Self> {
        let other = self.graph.operand(other, Some(self.dtype()))?.retyped(self.dtype())?;
        ensure!(
            self.dtype() == other.dtype(),
            Graph,
            "{self:?} and {other:?} differ in type: cast one of them"
        );
        Ok(other)
    }

    /// This node and `other` in one type, which either may decide.
    pub(crate) fn unified(self, other: impl Operand<'g>) -> Result<[Self; 2]> {
        let other = match other.source() {
            float @ Source::Number(Number::Float(_), own)
                if self.dtype() == DType::I64 && self.is_bare(own) =>
            {
                self.graph.operand(float, None)?
            }
            other => self.graph.operand(other, Some(self.dtype()))?.retyped(self.dtype())?,
        };
        let this = self.retyped(other.dtype())?;
        Ok([this, this.alike(other)?])
    }

    /// As [`Self::unified`], for the operands of `op`. A float means float arithmetic, which integers do not do.
    pub(crate) fn operands_of(self, op: BinaryOp, other: impl Operand<'g>) -> Result<[Self; 2]> {
        use BinaryOp::*;
        let other = other.source();
        if let Source::Number(float @ Number::Float(_), own) = other {
            ensure!(
                !self.dtype().is_integer()
                    || !matches!(op, Add | Sub | Mul | Div | Rem | Pow)
                    || self.is_bare(own),
                Graph,
                "{self:?} holds integers and {float} is a float: cast the node to a float type, or write an \
                 integer for integer arithmetic"
            );
        }
        self.unified(other)
    }

    /// This value in `dtype` if it is made of bare numbers, and otherwise as it is.
    pub(crate) fn retyped(self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype || !self.is_bare(dtype) { Ok(self) } else { self.rebuilt(dtype) }
    }

    /// Whether this value is made of bare numbers, in a way that means the same in `dtype`.
    fn is_bare(self, dtype: DType) -> bool {
        let (own, store) = (self.dtype(), self.graph.store());
        if !(own == DType::F32 && dtype.is_float() || own == DType::I64 && dtype != DType::Bool) {
            return false;
        }
        let mut left = vec![self.id];
        for _ in 0..MAX_NODES {
            let Some(id) = left.pop() else { return true };
            let NodeData { op, operands, .. } = &store.dag[id];
            match op {
                Op::Literal(_) if store.bare_numbers.contains_key(&id) => {}
                Op::Map(Map::Select) => left.extend(&operands[1..]),
                Op::View(View::Expand | View::Reshape | View::Permute(_) | View::Slice { .. }) => {
                    left.extend(operands)
                }
                // Integer arithmetic truncates and wraps, each type in its own way.
                Op::Map(Map::Unary(_) | Map::Binary(_)) if own.is_float() => left.extend(operands),
                _ => return false,
            }
        }
        false
    }

    fn rebuilt(self, dtype: DType) -> Result<Self> {
        let (graph, (op, operands)) =
            (self.graph, self.read(|node| (node.op.clone(), node.operands.clone())));
        graph.store().retyped.insert(self.id);
        let number = graph.store().bare_numbers.get(&self.id).copied();
        if let Some(number) = number {
            return graph.operand(Source::Number(number, dtype), None);
        }
        let operand = |id| {
            Some(graph.at(id))
                .filter(|it| it.dtype() != DType::Bool)
                .map_or(Ok(graph.at(id)), |it| it.rebuilt(dtype))
        };
        graph.push(op, &operands.into_iter().map(operand).collect::<Result<Vec<_>>>()?, dtype, self.shape())
    }
}
