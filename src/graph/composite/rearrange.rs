//! NumPy's ways to move elements along an axis: padding by a rule, rolling, sorting, and assignment to a slice.

use std::ops::RangeBounds;

use crate::graph::{Node, Operand};
use crate::tensor::Dim;

/// What [`Node::pad_with`] puts around `a b c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Padding {
    /// `a a | a b c | c c`
    Edge,
    /// `c b | a b c | b a`
    Reflect,
    /// `b c | a b c | a b`
    Wrap,
}

impl<'g> Node<'g> {
    /// As [`pad`](Self::pad), with the axis's own elements in place of a constant.
    #[track_caller]
    pub fn pad_with(
        self,
        axis: isize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        padding: Padding,
    ) -> Self {
        self.graph.op("pad", || {
            let (graph, before, after) = (self.graph, before.into(), after.into());
            let x = self.pad(axis, before.min(0), after.min(0), 0);
            let (size, before, after) = (x.dim(axis), before.max(0), after.max(0));
            // Margins that are slices of the axis need no gather.
            if [before, after].iter().all(|margin| (*margin + 1).at_most(size)) {
                let (along, end) = (x.axis(axis)?, size - 1);
                let [first, last] = match padding {
                    Padding::Edge => [(Dim::ZERO, before), (end, after)].map(|(at, length)| {
                        Ok(x.strided(along, at, 1, Dim::ONE)?.expand(x.shape().with(along, length)))
                    }),
                    Padding::Wrap => {
                        [x.strided(along, size - before, 1, before), x.strided(along, Dim::ZERO, 1, after)]
                    }
                    Padding::Reflect => {
                        [x.strided(along, before, -1, before), x.strided(along, end - 1, -1, after)]
                    }
                };
                return Ok(graph.concat(axis, [first?, x, last?]));
            }
            let places = graph.iota(before + size + after) - before;
            let places = match padding {
                Padding::Edge => places.clamp(0, size - 1),
                // A negative remainder counts from the end.
                Padding::Wrap => places % size,
                Padding::Reflect => {
                    let period = graph.constant((size - 1) * 2);
                    let phase = places.abs() % period;
                    phase.minimum(period - phase)
                }
            };
            Ok(x.take(axis, places))
        })
    }

    /// Moves each element `shift` places on along an axis. Those that leave at one end come back at the other.
    #[track_caller]
    pub fn roll(self, axis: isize, shift: impl Into<Dim>) -> Self {
        self.graph.op("roll", || {
            let (along, size) = (self.axis(axis)?, self.dim(axis));
            let moved = (shift.into() % size.max(1)).max(0).min(size);
            let pieces = [
                self.strided(along, size - moved, 1, moved)?,
                self.strided(along, Dim::ZERO, 1, size - moved)?,
            ];
            Ok(self.graph.concat(axis, pieces))
        })
    }

    /// The elements along an axis from the least to the greatest, and where each was. Equal ones keep their order, and
    /// NaN comes last. [`top_k`](Self::top_k) gives the other order.
    #[track_caller]
    pub fn sort(self, axis: isize) -> (Self, Self) {
        let sorted = self.graph.attempt("sort", || self.ranked(axis, self.dim(axis), false));
        sorted.unwrap_or_else(|| (self.graph.poisoned(), self.graph.poisoned()))
    }

    /// This value after `self[range] = value` along an axis. The range is as in [`slice`](Self::slice), and `value`
    /// broadcasts to it.
    ///
    /// ```
    /// # use fusegraph::{Graph, ndarray::array};
    /// let graph = Graph::new();
    /// graph.output("y", graph.iota(5).with_slice(0, 1..-1, 9));
    /// assert_eq!(graph.run(())?.get("y")?.to_vec::<i64>()?, [0, 9, 9, 9, 4]);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn with_slice<T: Into<Dim> + Copy>(
        self,
        axis: isize,
        range: impl RangeBounds<T>,
        value: impl Operand<'g>,
    ) -> Self {
        self.graph.op("with_slice", || {
            let (along, size) = (self.axis(axis)?, self.dim(axis));
            let [start, end] = self.bounds(along, range)?;
            let middle = self.alike(value)?.expand(self.shape().with(along, end - start));
            let [first, last] = [(Dim::ZERO, start), (end, size - end)]
                .map(|(from, length)| self.strided(along, from, 1, length));
            Ok(self.graph.concat(axis, [first?, middle, last?]))
        })
    }
}
