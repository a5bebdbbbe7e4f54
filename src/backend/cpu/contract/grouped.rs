//! Convs whose groups are narrower than a vector. The lanes run along the filters of several groups, and each lane takes its
//! own group's input by a permute. So no lane is idle, and no group's weights meet another's inputs.

use fusegraph_codegen::ir::{Atom, Contract, Kernel};

use super::micro::{MR, MicroArgs};
use super::{Axes, extent, stride};
use crate::backend::cpu::loops::indices;
use crate::backend::cpu::simd::{Routine, Simd, Vector};

/// The axis of the groups, if they are of this kind. That depends only on the weights.
pub(super) fn axis(kernel: &Kernel<i64>, contract: &Contract<i64>, axes: &Axes, simd: Simd) -> Option<usize> {
    let (columns, weights) = (extent(kernel, axes.column), &contract.rhs.index);
    let is_narrow = columns.is_power_of_two()
        && (2..simd.lanes()).contains(&columns)
        && extent(kernel, axes.depth) <= columns;
    let continues = |axis: usize| stride(weights, axis) == stride(weights, axes.column) * columns as isize;
    let groups = axes.batch.iter().copied().rfind(|&axis| stride(weights, axis) != 0)?;
    (is_narrow && continues(groups) && extent(kernel, groups) * columns >= simd.lanes()).then_some(groups)
}

/// The kernel with all the filters along `column`, unless its body tells the groups apart.
pub(super) fn merged(kernel: &Kernel<i64>, groups: usize, column: usize) -> Option<Kernel<i64>> {
    let (mut merged, columns) = (kernel.clone(), extent(kernel, column) as isize);
    for index in indices(&mut merged) {
        (stride(index, groups) == stride(index, column).wrapping_mul(columns)).then_some(())?;
        index.terms.retain(|term| term.0 != Atom::Axis(groups));
    }
    merged.axes[column].extent *= std::mem::replace(&mut merged.axes[groups].extent, 1);
    Some(merged)
}

/// Where a micro-kernel's columns lie among the groups.
#[derive(Clone, Copy, Default)]
pub(in crate::backend::cpu) struct Groups {
    /// Of one group.
    pub columns: usize,
    pub depth: usize,
    pub first_column: usize,
}

/// The micro-kernel. Each segment has the inputs of all groups.
pub(super) struct Permuting;

impl Routine for Permuting {
    type Arguments = MicroArgs;

    #[inline(always)]
    unsafe fn run<V: Vector>(args: &MicroArgs) {
        let (Groups { columns, depth, first_column }, panel) = (args.groups, V::LANES * V::PANEL_VECTORS);
        // SAFETY: the caller's promise. Rows past the last repeat it, and are not stored.
        unsafe {
            let zero = V::splat(0.0);
            let (firsts, one) =
                (zero.with_words(|lane| (lane / columns * depth + args.skip) as i32), zero.with_words(|_| 1));
            for first in (0..args.rows).step_by(MR) {
                for column in (0..args.columns).step_by(V::LANES) {
                    let (left, count) = (column / panel * panel, V::LANES.min(args.columns - column));
                    let width = panel.min(args.columns.next_multiple_of(V::LANES) - left);
                    let mut weights =
                        args.rhs.add(left * args.rhs_rows + args.first_row * width + column - left);
                    let [start, inputs] =
                        [first_column + column, count].map(|it| (it >> columns.ilog2()) * depth);
                    let (mut sums, mut pixels) = ([[zero]; MR], [zero; MR]);
                    for segment in 0..args.segments {
                        for (row, pixel) in (first..).zip(&mut pixels) {
                            *pixel = V::load_first(
                                (*args.pointers.add(segment * args.rows + row.min(args.rows - 1))).add(start),
                                inputs,
                            );
                        }
                        let mut lanes = firsts;
                        for _ in 0..args.depth {
                            for ([sum], pixel) in sums.iter_mut().zip(pixels) {
                                *sum = pixel.permute(lanes).mul_add(V::load(weights), *sum);
                            }
                            (lanes, weights) = (lanes.add_integer(one), weights.wrapping_add(width));
                        }
                    }
                    args.epilogue.apply(sums, args.rows - first, (first, column), count);
                }
            }
        }
    }
}
