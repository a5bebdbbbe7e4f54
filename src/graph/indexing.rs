//! Ops that move elements by position: concat, gather and scatter.

use fusegraph_codegen::ir::BinaryOp;

use super::op::Op;
use super::{Graph, Node, Operand};
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Dim, Shape};

impl Graph {
    /// Joins nodes along an axis. Their other axes must be equal.
    #[track_caller]
    pub fn concat<'g>(&'g self, axis: isize, nodes: impl IntoIterator<Item = Node<'g>>) -> Node<'g> {
        let nodes: Vec<_> = nodes.into_iter().collect();
        self.op("concat", || {
            let Some(&first) = nodes.first() else { bail!(Graph, "there is nothing to join") };
            let (axis, shape) = (self.own(first)?.axis(axis)?, first.shape());
            let mut pieces = Vec::new();
            for &node in &nodes {
                let piece = first.alike(node)?.conform_around(axis, &shape)?;
                pieces.extend((piece.shape()[axis] != Dim::ZERO).then_some(piece));
            }
            match pieces[..] {
                [] => Ok(first),
                [only] => Ok(only),
                _ => self.apply(Op::Concat(axis), &pieces),
            }
        })
    }

    /// Joins nodes of one shape along a new axis.
    #[track_caller]
    pub fn stack<'g>(&'g self, axis: isize, nodes: impl IntoIterator<Item = Node<'g>>) -> Node<'g> {
        let nodes: Vec<_> = nodes.into_iter().collect();
        self.op("stack", || Ok(self.concat(axis, nodes.iter().map(|node| node.unsqueeze(axis)))))
    }
}

impl<'g> Node<'g> {
    /// This node, which must have `shape` on every axis but one.
    fn conform_around(self, axis: usize, shape: &Shape) -> Result<Self> {
        let message = || format!("{} and {shape} must be equal but for axis {axis}", self.shape());
        ensure!(self.rank() == shape.len(), Graph, "{}", message());
        let mut others = (0..shape.len()).filter(|&other| other != axis);
        others.try_fold(self, |node, other| node.conform(other, shape[other], message))
    }

    /// `positions` as `I64`, with this node's shape on every axis but the one that they index.
    fn indexer(self, axis: usize, positions: impl Operand<'g>) -> Result<Self> {
        let (positions, shape) = (self.graph.operand(positions, None)?, self.shape());
        ensure!(positions.dtype().is_integer(), Graph, "positions must be integers, not {positions:?}");
        ensure!(positions.rank() == shape.len(), Graph, "{positions:?} and {self:?} must have as many axes");
        // A huge unsigned position must not wrap into one that counts from the end.
        let positions = if positions.dtype() == DType::U64 { positions.minimum(i64::MAX) } else { positions };
        let wanted = shape.with(axis, positions.shape()[axis]);
        let message = || format!("axis {axis} of {shape} is empty, so no position is in range");
        self.graph.require(wanted.elements().min(1), shape[axis], message)?;
        Ok(positions.cast(DType::I64).expand(wanted))
    }

    /// Picks single elements along an axis: for axis 0, `result[i, j] = self[positions[i, j], j]`.
    ///
    /// `positions` has as many axes as `self`, and broadcasts to it on the others. A negative
    /// position counts from the end, and one that is out of range fails the run.
    #[track_caller]
    pub fn gather(self, axis: isize, positions: impl Operand<'g>) -> Self {
        self.graph.op("gather", || {
            let axis = self.axis(axis)?;
            self.graph.apply(Op::Gather(axis), &[self, self.indexer(axis, positions)?])
        })
    }

    /// Picks whole slices along an axis, which the axes of `positions` replace, as NumPy's `take`.
    #[track_caller]
    pub fn take(self, axis: isize, positions: impl Operand<'g>) -> Self {
        self.graph.op("take", || {
            let (along, shape) = (self.axis(axis)?, self.shape());
            let positions = self.graph.operand(positions, None)?;
            let line = Shape::from(vec![1; shape.len()]).with(along, positions.shape().elements());
            let taken = self.gather(axis, positions.reshape(line));
            Ok(taken.reshape([&shape[..along], &positions.shape(), &shape[along + 1..]].concat()))
        })
    }

    /// The rows of `table` that these integers name. One that is out of range fails the run.
    #[track_caller]
    pub fn embedding(self, table: impl Operand<'g>) -> Self {
        self.graph.op("embedding", || Ok(self.graph.operand(table, None)?.take(0, self)))
    }

    /// A copy of `self` with `updates` written where [`gather`](Self::gather) would read them.
    /// Of updates to one element, the last along the axis wins.
    #[track_caller]
    pub fn scatter(self, axis: isize, positions: impl Operand<'g>, updates: impl Operand<'g>) -> Self {
        self.graph.op("scatter", || self.scatter_with(None, axis, positions, updates))
    }

    /// As [`scatter`](Self::scatter), but every update is added to the element that it reaches.
    #[track_caller]
    pub fn scatter_add(self, axis: isize, positions: impl Operand<'g>, updates: impl Operand<'g>) -> Self {
        self.graph.op("scatter_add", || self.scatter_with(Some(BinaryOp::Add), axis, positions, updates))
    }

    pub(crate) fn scatter_with(
        self,
        combiner: Option<BinaryOp>,
        axis: isize,
        positions: impl Operand<'g>,
        updates: impl Operand<'g>,
    ) -> Result<Self> {
        let (axis, dtype) = (self.axis(axis)?, self.dtype());
        self.require_type_for(&Op::Scatter(axis, combiner))?;
        let positions = self.indexer(axis, positions)?;
        // Updates pile up in memory, which must not round after each.
        let wide = if combiner.is_some() { dtype.widened() } else { dtype };
        let updates = self.alike(updates)?.cast(wide).expand(positions.shape());
        Ok(self.graph.apply(Op::Scatter(axis, combiner), &[self.cast(wide), positions, updates])?.cast(dtype))
    }
}
