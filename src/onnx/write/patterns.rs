//! Groups of primitives that are written as the one operator which other engines know: means, softmax, layer norm and pools.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, UnaryOp};

use super::file::Attribute;
use super::{Source, Writer, axis, held};
use crate::error::Result;
use crate::graph::arithmetic::number;
use crate::graph::{Dag, Map, NodeId, Op, View};
use crate::tensor::{DType, Dim, Number, Shape};

/// The node under a broadcast, and under any axes of size 1 that were put in front for it.
pub(super) fn unbroadcast(dag: &Dag, mut id: NodeId) -> NodeId {
    loop {
        let (node, Some(&operand)) = (&dag[id], dag[id].operands.first()) else { return id };
        let added = node.shape.strip_suffix(&dag[operand].shape[..]);
        match node.op {
            Op::View(View::Expand) => id = operand,
            Op::View(View::Reshape)
                if added.is_some_and(|added| added.iter().all(|&size| size == Dim::ONE)) =>
            {
                id = operand
            }
            _ => return id,
        }
    }
}

/// The number that every element of a node is, if that is written in the graph.
pub(super) fn literal(dag: &Dag, id: NodeId) -> Option<f64> {
    match &dag[unbroadcast(dag, id)].op {
        Op::Literal(scalar) => Some(number(*scalar).to_f64()),
        Op::Constant(constant) if constant.0.elements() == 1 => {
            constant.0.to_host().ok()?.numbers().ok()?.next().map(Number::to_f64)
        }
        _ => None,
    }
}

/// A layer norm's operand, its first axis and its epsilon.
type Norm = (NodeId, usize, f64);

/// Finds ops by what they compute. Each method sees through broadcasts.
#[derive(Clone, Copy)]
struct Matcher<'d>(&'d Dag);

impl<'d> Matcher<'d> {
    fn operands<const N: usize>(self, id: NodeId, map: Map) -> Option<[NodeId; N]> {
        let node = &self.0[unbroadcast(self.0, id)];
        node.operands[..].try_into().ok().filter(|_| node.op == Op::Map(map))
    }

    fn unary(self, id: NodeId, op: UnaryOp) -> Option<NodeId> {
        self.operands(id, Map::Unary(op)).map(|[operand]| operand)
    }

    fn binary(self, id: NodeId, op: BinaryOp) -> Option<[NodeId; 2]> {
        self.operands(id, Map::Binary(op))
    }

    /// What is reduced, and along which axes.
    fn reduction(self, id: NodeId, op: ReduceOp) -> Option<(NodeId, &'d [usize])> {
        let node = &self.0[unbroadcast(self.0, id)];
        if let Op::Reduce(own, axes) = &node.op {
            (*own == op).then(|| (node.operands[0], &axes[..]))
        } else {
            None
        }
    }

    fn mean(self, id: NodeId) -> Option<(NodeId, &'d [usize])> {
        let [sum, count] = self.binary(id, BinaryOp::Div)?;
        let (x, axes) =
            self.reduction(sum, ReduceOp::Sum).filter(|_| matches!(self.0[sum].op, Op::Reduce(..)))?;
        let elements = axes
            .iter()
            .map(|&axis| self.0[x].shape[axis])
            .product::<Dim>()
            .known()
            .filter(|&count| count > 0)?;
        (literal(self.0, count)? == elements as f64).then_some((x, axes))
    }

    /// The scores and the axis. The last is their maximum, if scores that are all -∞ give zeros.
    fn softmax(self, id: NodeId) -> Option<(NodeId, usize, Option<NodeId>)> {
        let [exponentials, sum] = self.binary(id, BinaryOp::Div)?;
        let [x, max] = self.binary(self.unary(exponentials, UnaryOp::Exp)?, BinaryOp::Sub)?;
        let floored = |id, floor: f64| {
            self.binary(id, BinaryOp::Max).filter(|it| literal(self.0, it[1]) == Some(floor)).map(|it| it[0])
        };
        let (sum, max, is_safe) = match floored(sum, 0.5).zip(floored(max, f32::MIN.into())) {
            Some((sum, max)) => (sum, max, true),
            None => (sum, max, false),
        };
        let (summed, &[axis]) = self.reduction(sum, ReduceOp::Sum)? else { return None };
        let is_softmax = summed == exponentials && self.reduction(max, ReduceOp::Max)? == (x, &[axis]);
        (is_softmax && self.0[x].shape == self.0[id].shape).then_some((x, axis, is_safe.then_some(max)))
    }

    /// A layer norm with no gain and no shift.
    fn standardized(self, id: NodeId) -> Option<Norm> {
        let by_inverse = || {
            let [centered, inverse] = self.binary(id, BinaryOp::Mul)?;
            self.binary(inverse, BinaryOp::Div)
                .filter(|it| literal(self.0, it[0]) == Some(1.0))
                .map(|it| [centered, it[1]])
        };
        let [centered, root] = self.binary(id, BinaryOp::Div).or_else(by_inverse)?;
        let [variance, epsilon] = self.binary(self.unary(root, UnaryOp::Sqrt)?, BinaryOp::Add)?;
        let ((squares, axes), [x, mean]) = (self.mean(variance)?, self.binary(centered, BinaryOp::Sub)?);
        let is_square = self.binary(squares, BinaryOp::Mul) == Some([centered; 2])
            || self
                .binary(squares, BinaryOp::Pow)
                .is_some_and(|it| it[0] == centered && literal(self.0, it[1]) == Some(2.0));
        let (shape, epsilon) = (&self.0[x].shape, literal(self.0, epsilon)?);
        let fits = axes.iter().copied().eq(axes[0]..shape.len())
            && *shape == self.0[id].shape
            && self.0[x].dtype == DType::F32;
        (is_square && fits && self.mean(mean)? == (x, axes)).then_some((x, axes[0], epsilon))
    }

    /// The same, and then its gain and its shift, if it has both.
    fn layer_norm(self, id: NodeId) -> Option<(Norm, Option<[NodeId; 2]>)> {
        let affine = || {
            let [scaled, shift] = self.binary(id, BinaryOp::Add)?;
            let [normal, gain] = self.binary(scaled, BinaryOp::Mul)?;
            let (norm, vectors) =
                (self.standardized(normal)?, [gain, shift].map(|it| unbroadcast(self.0, it)));
            let fits = vectors.iter().all(|&it| self.0[it].shape[..] == self.0[id].shape[norm.1..])
                && self.0[norm.0].shape == self.0[id].shape;
            fits.then_some((norm, Some(vectors)))
        };
        affine().or_else(|| Some((self.standardized(id)?, None)))
    }
}

impl Writer {
    /// Writes a node as a pattern, if it ends one.
    pub(super) fn pattern(&mut self, source: &Source<'_>, id: NodeId) -> Result<Option<String>> {
        let (matcher, node) = (Matcher(source.dag), &source.dag[id]);
        if !node.dtype.is_float() || !matches!(node.op, Op::Map(_) | Op::Reduce(..)) {
            return Ok(None);
        }
        Ok(if let Some((x, along, max)) = matcher.softmax(id) {
            let weights = self.op_with("Softmax", &[&source.names[&x]], [axis(along)]);
            Some(max.into_iter().fold(weights, |weights, max| {
                let [lowest, zero] = [f64::NEG_INFINITY, 0.0]
                    .map(|it| self.constant(held(node.dtype), &[], [Number::Float(it)]));
                let sees_nothing = self.op("Equal", &[&source.names[&max], &lowest]);
                self.op("Where", &[&sees_nothing, &zero, &weights])
            }))
        } else if let Some(((x, along, epsilon), vectors)) = matcher.layer_norm(id) {
            let mut inputs = vec![source.names[&x].clone()];
            match vectors {
                Some(vectors) => inputs.extend(vectors.map(|id| source.names[&id].clone())),
                None => {
                    let one = self.scalar(node.dtype, 1);
                    inputs.push(self.expand(&one, &node.shape[along..])?);
                }
            }
            Some(self.op_with(
                "LayerNormalization",
                &super::borrowed(&inputs),
                [axis(along), ("epsilon", Attribute::Float(epsilon as f32))],
            ))
        } else if let Some(pooled) = self.pool(source, id)? {
            Some(pooled)
        } else {
            matcher.mean(id).map(|(x, axes)| {
                let axes = self.integers(axes.iter().map(|&axis| axis as i64));
                self.op("ReduceMean", &[&source.names[&x], &axes])
            })
        })
    }

    /// The maximum or the mean of windows along every spatial axis, with any pads among them moved in front.
    fn pool(&mut self, source: &Source<'_>, id: NodeId) -> Result<Option<String>> {
        let (dag, matcher) = (source.dag, Matcher(source.dag));
        let (kind, mut x, axes) = match (matcher.reduction(id, ReduceOp::Max), matcher.mean(id)) {
            (Some((x, axes)), _) => ("MaxPool", x, axes),
            (_, Some((x, axes))) => ("AveragePool", x, axes),
            _ => return Ok(None),
        };
        let (windows, count) = (&dag[x].shape, axes.len());
        let is_pool = axes.iter().copied().eq(2 + count..windows.len())
            && count <= 3
            && held(dag[x].dtype) == DType::F32;
        let Some(taps) = Shape::from(&windows[axes[0]..]).known().filter(|_| is_pool) else {
            return Ok(None);
        };
        let (mut steps, mut pads) = (vec![[1; 2]; count], Vec::new());
        for along in (2..2 + count).rev() {
            let Op::View(View::Window { axis, stride, dilation }) = dag[x].op else { return Ok(None) };
            let (operand, reach) = (dag[x].operands[0], (Dim::from(taps[along - 2]) - 1) * dilation + 1);
            if axis != along || dag[x].shape[along] != (dag[operand].shape[along] - reach) / stride + 1 {
                return Ok(None);
            }
            (steps[along - 2], x) = ([stride, dilation], operand);
            if let Op::View(View::Pad { axis, before, value }) = dag[x].op
                && axis == along
            {
                let inner = dag[x].operands[0];
                pads.push((along, [before, dag[inner].shape[along], dag[x].shape[along]], number(value)));
                x = inner;
            }
        }
        let mut image = source.names[&x].clone();
        for (along, sizes, fill) in pads.into_iter().rev() {
            image = self.pad(&image, dag[x].dtype, along, sizes, fill)?;
        }
        let [strides, dilations] =
            [0, 1].map(|part| Attribute::Integers(steps.iter().map(|step| step[part]).collect()));
        let taps = Attribute::Integers(taps.into_iter().map(|size| size as i64).collect());
        let pooled = self.op_with(
            kind,
            &[&image],
            [("kernel_shape", taps), ("strides", strides), ("dilations", dilations)],
        );
        self.reshape(&pooled, &dag[id].shape).map(Some)
    }
}
