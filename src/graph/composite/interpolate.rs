//! Reading an image at coordinates that are data: the taps of an interpolation, as gathers.

use super::{Filter, Padding};
use crate::error::{Result, bail, ensure};
use crate::graph::{Node, Operand};
use crate::tensor::{DType, Dim, Shape};

/// The most pixels that one sample may read, as each is a gather of its own. Cubic sampling in 5 axes has as many.
const MAX_TAPS: usize = 1 << 10;
const CUBIC: Filter = Filter { cubic: Some(-0.75), sharpness: 1.0, shrinking: None, inside_only: false };

/// How a value between the elements of an image is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// That of the nearest element.
    Nearest,
    /// From the two nearest along each axis: bilinear in an image.
    Linear,
    /// From the four nearest along each axis, by Keys' cubic.
    Cubic,
}

/// What lies outside an image.
#[derive(Clone, Copy)]
pub(crate) enum Border {
    Zeros,
    /// The nearest pixel.
    Clamp,
    /// The image mirrored about its outer edges, or about the centres of its outer pixels.
    Reflect {
        about_centers: bool,
    },
}

/// One of the pixels that each sample reads.
#[derive(Clone, Copy)]
pub(crate) struct Tap<'g> {
    /// The row-major position among the spatial axes, which is always in range.
    pub position: Node<'g>,
    pub weight: Node<'g>,
    pub is_inside: Node<'g>,
}

impl Interpolation {
    /// The taps of samples in an image, given the coordinates along each axis, in pixels, and the axis's size.
    pub(crate) fn taps<'g>(self, axes: &[(Node<'g>, Dim)], border: Border) -> Result<Vec<Tap<'g>>> {
        let mut all: Vec<Tap<'g>> = Vec::new();
        for &(coordinates, size) in axes {
            let along = self.taps_along(coordinates, size, border);
            ensure!(all.len() * along.len() <= MAX_TAPS, Unsupported, "interpolation in {} axes", axes.len());
            let joined = |outer: Tap<'g>| {
                along.iter().map(move |inner| Tap {
                    position: outer.position * size + inner.position,
                    weight: outer.weight * inner.weight,
                    is_inside: outer.is_inside & inner.is_inside,
                })
            };
            all = if all.is_empty() { along } else { all.into_iter().flat_map(joined).collect() };
        }
        Ok(all)
    }

    fn taps_along(self, coordinates: Node<'_>, size: Dim, border: Border) -> Vec<Tap<'_>> {
        let graph = coordinates.graph;
        // Nothing changes further out, and an infinity would have no fraction.
        let x =
            if let Border::Reflect { .. } = border { coordinates } else { coordinates.clamp(-3, size + 2) };
        let (below, fraction) = (x.floor(), x - x.floor());
        let weighted = match self {
            Self::Nearest => vec![(x.round(), graph.full(x.dtype(), (), 1))],
            Self::Linear => vec![(below, 1 - fraction), (below + 1, fraction)],
            Self::Cubic => (-1..=2).map(|step| (below + step, CUBIC.weights(fraction - step))).collect(),
        };
        let tap = |(place, weight)| {
            let (place, is_inside) = border.resolve(place, size);
            Tap { position: place.cast(DType::I64).clamp(0, size - 1), weight, is_inside }
        };
        weighted.into_iter().map(tap).collect()
    }
}

impl Border {
    /// The place that stands for a whole `place`, but for clamping, and whether its pixel counts.
    fn resolve(self, place: Node<'_>, size: Dim) -> (Node<'_>, Node<'_>) {
        let always = place.graph.constant(true);
        match self {
            Self::Zeros => (place, place.greater_equal(0) & place.less(size)),
            Self::Clamp => (place, always),
            Self::Reflect { about_centers } => {
                let (margin, period) = if about_centers { (0.0, size * 2 - 2) } else { (0.5, size * 2) };
                let phase = (place + margin).abs() % period;
                (phase.minimum(-phase + period) - margin, always)
            }
        }
    }
}

impl<'g> Node<'g> {
    /// Samples `[batch, channels, height, width]` at the points of `grid`, which is `[batch, rows, columns, 2]`, as PyTorch's
    /// `grid_sample` does with `align_corners=False`. It takes any number of spatial axes.
    ///
    /// A point is `(x, y)`, each from -1 to 1 between the image's edges. Outside is `Edge`, `Reflect`, or with `None`, zeros.
    #[track_caller]
    pub fn grid_sample(
        self,
        grid: impl Operand<'g>,
        interpolation: Interpolation,
        outside: Option<Padding>,
    ) -> Self {
        self.graph.op("grid_sample", || {
            let border = match outside {
                None => Border::Zeros,
                Some(Padding::Edge) => Border::Clamp,
                Some(Padding::Reflect) => Border::Reflect { about_centers: false },
                Some(Padding::Wrap) => bail!(Unsupported, "sampling an image that wraps around"),
            };
            let grid = self.graph.operand(grid, None)?;
            Ok(self.widened()?.sample_grid(grid, interpolation, border, false)?.cast(self.dtype()))
        })
    }

    /// If the corners are aligned, -1 and 1 are the centres of the outer pixels.
    pub(crate) fn sample_grid(
        self,
        grid: Self,
        interpolation: Interpolation,
        border: Border,
        is_aligned: bool,
    ) -> Result<Self> {
        let (sizes, batch) = (self.spatial()?, self.dim(0));
        let message = || format!("{grid:?} is not a grid of points in {self:?}");
        ensure!(grid.rank() == self.rank(), Graph, "{}", message());
        let grid = grid
            .conform(0, batch, message)?
            .conform(grid.rank() - 1, sizes.len().into(), message)?
            .widened()?;
        let places = Shape::from(&grid.shape()[1..=sizes.len()]);
        let grid = grid.reshape((batch, 1, places.elements(), sizes.len()));
        let in_pixels = |(&size, number): (&Dim, usize)| {
            let doubled = grid.slice(-1, number..=number).squeeze(-1) + 1;
            (if is_aligned { doubled * 0.5 * (size - 1) } else { (doubled * size - 1) * 0.5 }, size)
        };
        let axes: Vec<_> = sizes.iter().zip((0..sizes.len()).rev()).map(in_pixels).collect();
        let mut taps = interpolation.taps(&axes, border)?;
        taps.iter_mut().for_each(|tap| tap.weight = tap.weight.cast(self.dtype()));
        Ok(self.flatten(2).sample(2, &taps).reshape([&self.shape()[..2], &places].concat()))
    }

    /// Samples images that are flattened into `axis`. The taps broadcast to this node on the other axes.
    pub(crate) fn sample(self, axis: isize, taps: &[Tap<'g>]) -> Self {
        // A weight of 0 would let a NaN at the edge through.
        let terms =
            taps.iter().map(|tap| tap.is_inside.select(self.gather(axis, tap.position) * tap.weight, 0));
        terms.reduce(|sum, term| sum + term).unwrap_or(self)
    }
}
