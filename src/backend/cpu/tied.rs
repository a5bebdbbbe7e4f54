//! Tied embeddings: a table that a gather reads, and that a GEMM reads transposed, is held only in packed form.
//!
//! The gather's loads are rewritten to find row `n` of the table as column `n` of the packed matrix.

use fusegraph_codegen::ir::{Access, Atom, Index, Inst, Kernel, KernelKind, Op, Size, Type, Value};
use rustc_hash::FxHashMap;

use super::Machine;
use super::contract::Layout;
use super::contract::pack::Matrix;
use super::weights::packing;
use crate::fuse::{Launch, StorageClass, Work};
use crate::tensor::{DType, DataIdentity, Tensor};

/// The layout of each tied table, by its [`Tensor::data_identity`].
pub(super) type Tables = FxHashMap<DataIdentity, Layout>;

/// Has kernels read tied tables from their packed form, wherever they can. Those buffers are marked as packed.
pub(super) fn read_packed(work: &mut Work, machine: Machine) -> Tables {
    let Work { kernels, buffers, launches, .. } = work;
    let constants = |launch: &Launch| -> Vec<(usize, &Tensor)> {
        let fixed = launch.arguments.iter().enumerate().filter(|(_, argument)| argument.cursors.is_empty());
        let classes = fixed.map(|(place, argument)| (place, &buffers[argument.buffer].class));
        classes
            .filter_map(
                |(place, class)| {
                    if let StorageClass::Constant(it) = class { Some((place, it)) } else { None }
                },
            )
            .collect()
    };
    let mut tables = Tables::default();
    for launch in launches.iter() {
        for (place, tensor) in constants(launch) {
            let layout = packing(&kernels[launch.kernel], place, machine).map(|(layout, _)| layout);
            let layout = layout
                .filter(|it| it.is_table() && it.matrix.columns.0 * it.matrix.depth.0 == tensor.elements());
            tables.extend(layout.map(|layout| (tensor.data_identity(), layout)));
        }
    }
    for launch in launches {
        for (place, tensor) in constants(launch) {
            let layout = tables.get(&tensor.data_identity());
            if let Some(kernel) = layout.and_then(|it| rewritten(&kernels[launch.kernel], place, &it.matrix))
            {
                launch.kernel = kernels.len();
                kernels.push(kernel);
            }
        }
    }
    tables
}

/// `kernel` reading its `buffer`, a table, in the packed form of `matrix`. `None` unless each load stays within a row.
fn rewritten(kernel: &Kernel, buffer: usize, matrix: &Matrix) -> Option<Kernel> {
    matches!(kernel.kind, KernelKind::Pointwise | KernelKind::Reduction).then_some(())?;
    let [rows, width, nr, group] =
        [matrix.columns.0, matrix.depth.0, matrix.panel_columns(), matrix.group].map(|it| it as i64);
    // The rows in whole panels, and the padded columns of the last panel if that is narrower.
    let (full, last) = (rows / nr * nr, matrix.padded((rows % nr) as usize) as i64);
    let (mut packed, mut is_readable) = (kernel.clone(), true);
    packed.buffers[buffer].packed = true;
    packed.rewrite_body(|body, _, Inst { op, ty }| {
        let parts = match &op {
            Op::Load { source, guard: None } => split(kernel, body, &source.index, width),
            _ => None,
        };
        let mut push = |op, ty| {
            body.push(Inst { op, ty });
            Value(body.len() - 1)
        };
        if !matches!(&op, Op::Load { source, .. } if source.buffer == buffer) {
            return Some(push(op, ty));
        }
        let Some((row, column)) = parts else {
            is_readable = false;
            return None;
        };
        let row = Atom::Value(push(Op::IndexValue(row), Type::Index));
        let panel = Atom::Value(push(Op::Quotient(index(0, [(row, 1)]), Size::Fixed(nr)), Type::Index));
        let packed_row =
            Atom::Value(push(Op::Quotient(index(0, column.clone()), Size::Fixed(group)), Type::Index));
        let in_full = push(Op::InBounds(index(0, [(row, 1)]), Size::Fixed(full)), Type::Data(DType::Bool));
        let in_last = push(Op::InBounds(index(-full, [(row, 1)]), Size::Fixed(nr)), Type::Data(DType::Bool));
        let load = |offset, per_panel: i64, columns: i64, guard| {
            let computed = [(row, group), (panel, per_panel), (packed_row, (columns - 1) * group)];
            Op::Load {
                source: Access { buffer, index: index(offset, column.iter().copied().chain(computed)) },
                guard: Some(guard),
            }
        };
        let from_full = push(load(0, nr * (width - group), nr, in_full), ty);
        let from_last = push(load(full * (width - group), 0, last, in_last), ty);
        Some(push(Op::Select(in_full, from_full, from_last), ty))
    });
    is_readable.then_some(packed)
}

/// An index into rows of `width` elements as the row, and the terms that stay within it. `body` has its values.
fn split(kernel: &Kernel, body: &[Inst], flat: &Index, width: i64) -> Option<(Index, Vec<(Atom, i64)>)> {
    let terms = flat.terms.iter().map(|&(atom, stride)| Some((atom, stride.fixed()?)));
    let (row, column): (Vec<_>, Vec<_>) =
        terms.collect::<Option<Vec<_>>>()?.into_iter().partition(|it| it.1 % width == 0);
    let offset = flat.offset.fixed().filter(|offset| offset % width == 0)?;
    let row = index(offset / width, row.into_iter().map(|(atom, stride)| (atom, stride / width)));
    (largest(kernel, body, &index(0, column.clone()))? < width).then_some((row, column))
}

/// The largest value of an index that is made of axes and their quotients, and is never negative.
fn largest(kernel: &Kernel, body: &[Inst], index: &Index) -> Option<i64> {
    index.terms.iter().try_fold(index.offset.fixed().filter(|&it| it >= 0)?, |sum, &(atom, stride)| {
        let most = match atom {
            Atom::Axis(axis) => kernel.axes[axis].extent.fixed()? - 1,
            Atom::Value(value) => match &body[value.0].op {
                Op::Quotient(index, divisor) => {
                    largest(kernel, body, index)?.checked_div(divisor.fixed()?)?
                }
                _ => return None,
            },
        };
        sum.checked_add(most.checked_mul(stride.fixed().filter(|&it| it > 0)?)?)
    })
}

fn index(offset: i64, terms: impl IntoIterator<Item = (Atom, i64)>) -> Index {
    let terms = terms.into_iter().map(|(atom, stride)| (atom, Size::Fixed(stride)));
    Index { offset: Size::Fixed(offset), terms: terms.collect() }
}
