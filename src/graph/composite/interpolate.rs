//! Reading an image at coordinates that are data: the taps of an interpolation, as gathers.

use super::Filter;
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::tensor::{DType, Dim};

/// The most pixels that one sample may read, as each is a gather of its own. Cubic sampling in 5 axes has as many.
const MAX_TAPS: usize = 1 << 10;
const CUBIC: Filter = Filter { cubic: Some(-0.75), sharpness: 1.0, inside_only: false };

#[derive(Clone, Copy)]
pub(crate) enum Interpolation {
    Nearest,
    Linear,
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
    pub fn taps<'g>(self, axes: &[(Node<'g>, Dim)], border: Border) -> Result<Vec<Tap<'g>>> {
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
    /// Samples images that are flattened into `axis`. The taps broadcast to this node on the other axes.
    pub(crate) fn sample(self, axis: isize, taps: &[Tap<'g>]) -> Self {
        // A weight of 0 would let a NaN at the edge through.
        let terms =
            taps.iter().map(|tap| tap.is_inside.select(self.gather(axis, tap.position) * tap.weight, 0));
        terms.reduce(|sum, term| sum + term).unwrap_or(self)
    }
}
