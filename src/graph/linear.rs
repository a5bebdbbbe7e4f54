//! Matmuls and convolutions.

use super::op::{Convolution, Op, Sliding};
use super::views::positive;
use super::{Node, Operand};
use crate::Precision;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Dim, Shape};

/// A setting for each spatial axis: one number for all of them, or an array, slice or vector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerAxis(Vec<usize>);

impl PerAxis {
    /// The setting of each of `count` axes.
    pub(crate) fn spread(&self, what: &str, count: usize) -> Result<Vec<usize>> {
        match self.0[..] {
            [all] => Ok(vec![all; count]),
            _ if self.0.len() == count => Ok(self.0.clone()),
            _ => bail!(Graph, "the {what} {:?} does not fit {count} spatial axes", self.0),
        }
    }
}

impl From<usize> for PerAxis {
    fn from(all: usize) -> Self {
        Self(vec![all])
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis {
    fn from(each: [usize; N]) -> Self {
        Self(each.into())
    }
}

impl From<&[usize]> for PerAxis {
    fn from(each: &[usize]) -> Self {
        Self(each.into())
    }
}

impl From<Vec<usize>> for PerAxis {
    fn from(each: Vec<usize>) -> Self {
        Self(each)
    }
}

/// The options of [`Node::conv`]: by default stride 1, no padding, no dilation and one group.
///
/// ```
/// # use fusegraph::{Conv, DType, Graph, ndarray::Array4};
/// # let graph = Graph::new();
/// let image = graph.input("image", DType::F32, (1, 3, 32, 32));
/// let features = image.conv(Array4::<f32>::ones((8, 3, 3, 3)), Conv::new().pad(1).stride([2, 1]));
/// assert_eq!(features.shape(), [1, 8, 16, 32].into());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Conv {
    pub(crate) stride: PerAxis,
    pub(crate) dilation: PerAxis,
    pub(crate) before: PerAxis,
    pub(crate) after: PerAxis,
    pub(crate) groups: usize,
}

impl Default for Conv {
    fn default() -> Self {
        Self { stride: 1.into(), dilation: 1.into(), before: 0.into(), after: 0.into(), groups: 1 }
    }
}

impl Conv {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// How far the filter moves from one output to the next.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// How far apart the filter's taps are.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Zeros at both ends of each spatial axis.
    pub fn pad(self, padding: impl Into<PerAxis>) -> Self {
        let padding = padding.into();
        self.pad_ends(padding.clone(), padding)
    }

    /// Different numbers of zeros before and after each spatial axis.
    pub fn pad_ends(self, before: impl Into<PerAxis>, after: impl Into<PerAxis>) -> Self {
        Self { before: before.into(), after: after.into(), ..self }
    }

    /// Splits channels and filters into groups that are convolved apart.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// For each of `count` spatial axes, how the filter slides and the padding after the input.
    pub(crate) fn axes(&self, count: usize) -> Result<Vec<(Sliding, Dim)>> {
        let (strides, dilations) =
            (self.stride.spread("stride", count)?, self.dilation.spread("dilation", count)?);
        let (before, after) = (self.before.spread("padding", count)?, self.after.spread("padding", count)?);
        let axis = |axis: usize| {
            let (stride, dilation) =
                (positive("stride", strides[axis])?, positive("dilation", dilations[axis])?);
            Ok((Sliding { stride, dilation, padding: before[axis].into() }, after[axis].into()))
        };
        (0..count).map(axis).collect()
    }
}

impl<'g> Node<'g> {
    /// Holds the op that made this node, and its gradient, at `precision` whatever the
    /// [`Options`](crate::Options::precision) say. It bears on the matmuls and convs in that op.
    #[track_caller]
    pub fn hold(self, precision: Precision) -> Self {
        self.graph.op("hold", || {
            let Some(origin) = self.read(|node| node.origins.first().cloned()) else { return Ok(self) };
            let is_free = origin.precision.is_none_or(|held| held == precision);
            ensure!(is_free, Graph, "{self:?} is already held at another precision");
            let mut store = self.graph.store();
            store.dag.hold(&origin, precision);
            store.touch();
            Ok(self)
        })
    }

    /// The matrix product, as NumPy's `matmul`: leading axes broadcast, and a vector is taken as
    /// one row on the left or one column on the right.
    #[track_caller]
    pub fn matmul(self, other: impl Operand<'g>) -> Self {
        self.graph.op("matmul", || {
            let other = self.alike(other)?;
            let message = || format!("cannot multiply {self:?} by {other:?}");
            ensure!(
                self.rank() > 0 && other.rank() > 0 && self.dtype() != DType::Bool,
                Graph,
                "{}",
                message()
            );
            let lhs = if self.rank() == 1 { self.unsqueeze(0) } else { self };
            let rhs = if other.rank() == 1 { other.unsqueeze(1) } else { other };
            let depth = self.graph.require_equal(lhs.dim(-1), rhs.dim(-2), message)?;
            let batch = self
                .graph
                .broadcast_shape(&[&lhs.shape()[..lhs.rank() - 2], &rhs.shape()[..rhs.rank() - 2]])?;
            let matrices = |rows: Dim, columns: Dim| Shape::from([&batch[..], &[rows, columns]].concat());
            let (rows, columns) = (lhs.dim(-2), rhs.dim(-1));
            let lhs = lhs.conform(lhs.rank() - 1, depth, message)?.expand(matrices(rows, depth));
            let rhs = rhs.conform(rhs.rank() - 2, depth, message)?.expand(matrices(depth, columns));
            let result = match self.require_type_for(&Op::MatMul) {
                Ok(()) => self.graph.apply(Op::MatMul, &[lhs, rhs])?,
                Err(_) => (lhs.unsqueeze(-1) * rhs.unsqueeze(-3)).sum(-2),
            };
            let result = if self.rank() == 1 { result.squeeze(-2) } else { result };
            Ok(if other.rank() == 1 { result.squeeze(-1) } else { result })
        })
    }

    /// Convolves `[batch, channels, ..]` with a `weight` of `[filters, channels / groups, ..]`, over
    /// any number of spatial axes. As in every deep-learning library, the filter is not flipped.
    #[track_caller]
    pub fn conv(self, weight: impl Operand<'g>, options: Conv) -> Self {
        self.graph.op("conv", || {
            let axes = options.axes(self.spatial()?.len())?;
            self.convolve(self.alike(weight)?, &axes, positive("groups", options.groups)?)
        })
    }

    /// A conv whose paddings are sizes, and may be negative. With each axis comes the padding after it.
    pub(crate) fn convolve(self, weight: Self, axes: &[(Sliding, Dim)], groups: i64) -> Result<Self> {
        let (input, filter) = (self.shape(), self.alike(weight)?.shape());
        let message = || format!("the weight {filter} does not fit the input {input} in {groups} group(s)");
        let ranks_fit = input.len() == axes.len() + 2 && filter.len() == input.len();
        ensure!(ranks_fit && self.dtype() != DType::Bool, Graph, "{}", message());
        let (depth, columns) = (filter[1], filter[0] / groups);
        let (image, weight) =
            (self.conform(1, depth * groups, message)?, weight.conform(0, columns * groups, message)?);
        let mut shape = vec![input[0], columns * groups];
        for (axis, (Sliding { stride, dilation, padding }, after)) in (2..).zip(axes) {
            shape.push(self.window_count(
                input[axis] + *padding + *after,
                filter[axis],
                *stride,
                *dilation,
            )?);
        }
        if self.require_type_for(&Op::MatMul).is_ok() {
            let op = Op::Conv(Convolution { axes: axes.iter().map(|axis| axis.0).collect(), groups });
            return self.graph.push(op, &[image, weight], self.dtype(), shape.into());
        }
        // Other integers are rare enough to be a sum over [batch, group, column, depth, places.., taps..].
        let patches = (2..).zip(axes).fold(image, |image, (axis, (sliding, after))| {
            let padded = image.pad(axis as isize, sliding.padding, *after, 0);
            padded.windows(axis as isize, filter[axis], sliding.stride as usize, sliding.dilation as usize)
        });
        let (groups, ones) = (Dim::from(groups), vec![Dim::ONE; axes.len()]);
        let patches =
            patches.reshape([&[input[0], groups, Dim::ONE, depth], &shape[2..], &filter[2..]].concat());
        let weight = weight.reshape([&[groups, columns, depth], &ones[..], &filter[2..]].concat());
        let summed: Vec<isize> = [3].into_iter().chain(-(axes.len() as isize)..0).collect();
        Ok((patches * weight).sum(summed).reshape(shape))
    }
}
