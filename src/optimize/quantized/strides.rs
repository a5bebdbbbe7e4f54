//! Where the elements of a view of known sizes are in its source: enough to see which of them share a scale.
//!
//! An axis is a mixed-radix number. Scales of `[4, 2]` that are repeated for blocks of 32, as `[4, 64]`, have the digits
//! `[(4, 2)]` and `[(2, 1), (32, 0)]`: each an extent and a stride.

use super::affine::{MAX_SEARCH, is_exact_cast};
use crate::graph::{Node, Op, View};

type Digits = Vec<(i64, i64)>;

pub(super) struct Strides<'g> {
    /// What is under the views and exact casts.
    pub source: Node<'g>,
    /// Of each axis, the major digit first, with none of extent 1. They may count past the axis's end.
    axes: Vec<Digits>,
}

impl<'g> Strides<'g> {
    pub fn of(node: Node<'g>) -> Option<Self> {
        Self::search(node, 4 * MAX_SEARCH)
    }

    fn search(node: Node<'g>, depth: usize) -> Option<Self> {
        let sizes = |node: Node<'_>| {
            node.shape().iter().map(|size| size.known().filter(|&it| it > 0)).collect::<Option<Vec<_>>>()
        };
        let (shape, inner) = (sizes(node)?, || Self::search(node.operand(0), depth.checked_sub(1)?));
        let (source, axes) = match node.primitive() {
            _ if is_exact_cast(node) => return inner(),
            Op::View(View::Permute(order)) => {
                inner().map(|it| (it.source, order.iter().map(|&axis| it.axes[axis].clone()).collect()))?
            }
            Op::View(View::Expand) => {
                let (Self { source, axes }, old) = (inner()?, sizes(node.operand(0))?);
                let axis = |(axis, digits)| if old[axis] == 1 { vec![(shape[axis], 0)] } else { digits };
                (source, axes.into_iter().enumerate().map(axis).collect())
            }
            Op::View(View::Slice { axis, start, step: 1 }) => {
                let Self { source, mut axes } = inner()?;
                let minor: i64 = axes[axis].iter().skip(1).map(|digit| digit.0).product();
                (start.known()? % minor == 0).then_some(())?;
                axes[axis].first_mut()?.0 = (shape[axis] + minor - 1) / minor;
                (source, axes)
            }
            Op::View(View::Reshape) => {
                let Self { source, axes } = inner()?;
                (source, regrouped(axes, &sizes(node.operand(0))?, &shape)?)
            }
            _ => (
                node,
                (0..shape.len())
                    .map(|axis| vec![(shape[axis], shape[axis + 1..].iter().product())])
                    .collect::<Vec<_>>(),
            ),
        };
        Some(Self { source, axes: axes.into_iter().map(merged).collect() })
    }

    /// How many neighbours along the last axis are one element of the source. `None` if all of them are.
    pub fn run(&self) -> Option<i64> {
        match self.axes.last()?[..] {
            [] | [(_, 0)] => None,
            [.., (extent, 0)] => Some(extent),
            _ => Some(1),
        }
    }

    /// Whether each row of a matrix is the source's first two elements.
    pub fn alternates(&self) -> bool {
        matches!(&self.axes[..], [rows, columns] if rows.iter().all(|digit| digit.1 == 0) && *columns == [(2, 1)])
    }

    /// Whether a matrix is its whole source in row-major order, with each element there repeated for a `run`.
    pub fn is_row_major(&self, [rows, columns]: [i64; 2], run: i64) -> bool {
        let wanted = [vec![(rows, columns)], vec![(columns, 1), (run, 0)]].map(merged);
        self.axes == wanted && self.source.shape().elements().known() == Some(rows * columns)
    }
}

fn merged(digits: Digits) -> Digits {
    let mut merged = Digits::new();
    for (extent, stride) in digits.into_iter().filter(|digit| digit.0 != 1) {
        let major = merged.pop_if(|major| major.1 == extent * stride).map_or(1, |major| major.0);
        merged.push((major * extent, stride));
    }
    merged
}

/// Deals the digits of axes of the sizes `from` out to axes of the sizes `to`.
fn regrouped(axes: Vec<Digits>, from: &[i64], to: &[i64]) -> Option<Vec<Digits>> {
    let long = |sizes: &[i64]| Vec::from_iter(sizes.iter().copied().filter(|&size| size != 1));
    if long(from) == long(to) {
        let mut kept = axes.into_iter().zip(from).filter(|(_, size)| **size != 1).map(|(digits, _)| digits);
        return to.iter().map(|&size| if size == 1 { Some(Digits::new()) } else { kept.next() }).collect();
    }
    let is_exact =
        |(digits, &size): (&Digits, &i64)| digits.iter().map(|digit| digit.0).product::<i64>() == size;
    axes.iter().zip(from).all(is_exact).then_some(())?;
    let (mut rest, mut dealt) = (merged(axes.concat()), vec![Digits::new(); to.len()]);
    for (digits, mut size) in dealt.iter_mut().zip(to.iter().copied()).rev() {
        while size > 1 {
            let (extent, stride) = rest.pop()?;
            let taken = extent.min(size);
            (extent % taken == 0 && size % taken == 0).then_some(())?;
            rest.extend((taken < extent).then_some((extent / taken, stride * taken)));
            digits.insert(0, (taken, stride));
            size /= taken;
        }
    }
    Some(dealt)
}
