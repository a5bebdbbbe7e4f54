//! Max and average pooling: padding, windows and a reduction.

use super::last_axes;
use crate::error::{Result, ensure};
use crate::graph::views::positive;
use crate::graph::{Conv, Node, PerAxis, Sliding};
use crate::tensor::{DType, Dim, Element};

/// The options of [`Node::max_pool`] and [`Node::avg_pool`].
///
/// ```
/// # use fusegraph::{DType, Graph, Pool};
/// # let graph = Graph::new();
/// let image = graph.input("image", DType::F32, (1, 3, 32, 32));
/// assert_eq!(image.max_pool(Pool::new(3).stride(2).pad(1)).shape(), [1, 3, 16, 16].into());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Pool {
    size: PerAxis,
    sliding: Conv,
    ceil: bool,
    count_padding: bool,
}

impl Pool {
    /// Windows of `size` that lie side by side, with no padding.
    pub fn new(size: impl Into<PerAxis>) -> Self {
        let size = size.into();
        Self { sliding: Conv::new().stride(size.clone()), size, ceil: false, count_padding: false }
    }

    /// How far the window moves from one output to the next. By default, its own size.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { sliding: self.sliding.stride(stride), ..self }
    }

    /// How far apart the window's elements are.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { sliding: self.sliding.dilation(dilation), ..self }
    }

    /// How far windows reach past both ends of each spatial axis.
    pub fn pad(self, padding: impl Into<PerAxis>) -> Self {
        Self { sliding: self.sliding.pad(padding), ..self }
    }

    /// Different paddings before and after each spatial axis.
    pub fn pad_ends(self, before: impl Into<PerAxis>, after: impl Into<PerAxis>) -> Self {
        Self { sliding: self.sliding.pad_ends(before, after), ..self }
    }

    /// Keeps a last window that overhangs the padding, if it starts before the input's end.
    pub fn ceil(self, ceil: bool) -> Self {
        Self { ceil, ..self }
    }

    /// Makes an average count the padding as zeros. By default it is left out.
    pub fn count_padding(self, count_padding: bool) -> Self {
        Self { count_padding, ..self }
    }

    fn axes(&self, input: Node<'_>) -> Result<Vec<PoolAxis>> {
        let count = input.spatial()?.len();
        let axis = |(taps, (sliding, after))| {
            Ok(PoolAxis { taps: positive("size", taps)?.into(), sliding, after, ceil: self.ceil })
        };
        self.size.spread("size", count)?.into_iter().zip(self.sliding.axes(count)?).map(axis).collect()
    }
}

/// How windows move along one spatial axis.
#[derive(Clone, Copy)]
pub(crate) struct PoolAxis {
    pub taps: Dim,
    pub sliding: Sliding,
    /// The padding after the input.
    pub after: Dim,
    pub ceil: bool,
}

impl PoolAxis {
    /// How far past the input's end a window may reach.
    pub fn overhang(self) -> Dim {
        let Sliding { stride, dilation, .. } = self.sliding;
        if self.ceil { (self.after + (stride - 1)).min((self.taps - 1) * dilation) } else { self.after }
    }
}

impl<'g> Node<'g> {
    /// The largest value in each window of `[batch, channels, ..]`, over any number of spatial axes.
    #[track_caller]
    pub fn max_pool(self, options: Pool) -> Self {
        self.graph.op("max_pool", || {
            let axes = options.axes(self)?;
            Ok(self.lowest_padded_windows(&axes)?.max(last_axes(axes.len())))
        })
    }

    /// The mean of each window of `[batch, channels, ..]`, over any number of spatial axes.
    #[track_caller]
    pub fn avg_pool(self, options: Pool) -> Self {
        self.graph.op("avg_pool", || self.window_means(&options.axes(self)?, options.count_padding))
    }

    /// `[batch, channels, places.., taps..]`, with `fill` where a window leaves the input.
    pub(crate) fn padded_windows(self, axes: &[PoolAxis], fill: impl Element) -> Self {
        (2..).zip(axes).fold(self, |node, (number, axis)| {
            let Sliding { stride, dilation, padding } = axis.sliding;
            let padded = node.pad(number, padding, axis.overhang(), fill);
            padded.windows(number, axis.taps, stride as usize, dilation as usize)
        })
    }

    /// [`Self::padded_windows`], filled with a value that no maximum takes.
    pub(crate) fn lowest_padded_windows(self, axes: &[PoolAxis]) -> Result<Self> {
        let dtype = self.dtype();
        ensure!(dtype != DType::Bool, Graph, "it takes numbers, not {self:?}");
        Ok(match (dtype.is_float(), dtype.is_signed()) {
            (true, _) => self.padded_windows(axes, f64::NEG_INFINITY),
            (false, true) => self.padded_windows(axes, i64::MIN >> (64 - 8 * dtype.size())),
            (false, false) => self.padded_windows(axes, 0),
        })
    }

    pub(crate) fn window_means(self, axes: &[PoolAxis], count_padding: bool) -> Result<Self> {
        let (x, taps) = (self.widened()?, &last_axes(axes.len())[..]);
        // The divisor is the same pooling of ones, which cover the padding too if that counts.
        let mut covered = vec![Dim::ONE; 2];
        let mut uncovered = axes.to_vec();
        for (size, axis) in self.spatial()?.into_iter().zip(&mut uncovered) {
            let (before, after) =
                if count_padding { (axis.sliding.padding, axis.after) } else { (Dim::ZERO, Dim::ZERO) };
            covered.push(size + before + after);
            (axis.after, axis.ceil) = (axis.overhang() - after, false);
            axis.sliding.padding = axis.sliding.padding - before;
        }
        let windows = x.padded_windows(axes, 0);
        let means = if uncovered.iter().all(|axis| [axis.sliding.padding, axis.after] == [Dim::ZERO; 2]) {
            windows.mean(taps)
        } else {
            windows.sum(taps) / self.graph.full(x.dtype(), covered, 1).padded_windows(&uncovered, 0).sum(taps)
        };
        Ok(means.cast(self.dtype()))
    }
}
