//! Few rows times a right operand that is read in place, as each of its elements is used too seldom to repay packing.
//!
//! If it is contiguous along K, each sum is a dot product. If it is contiguous along N, each of its rows is added to the
//! sums, as in `axpy`. Attention with few queries takes the first for its keys and the second for its values.

use std::marker::PhantomData;

use fusegraph_codegen::ir::{Contract, Kernel, Role};
use half::{bf16, f16};

use super::epilogue::Epilogue;
use super::micro::{MicroArgs, MicroKernel};
use super::{Axes, Strides, TASK_WORK, extent, stride};
use crate::DType;
use crate::backend::cpu::simd::{Compiled, MAX_LANES, Routine, Simd, Vector, prefetch};
use crate::backend::cpu::tile::{Combine, Sum, View};
use crate::backend::cpu::{Context, Machine, Needs, Runnable, Scratch};

/// The most rows of a matmul, and its longest sums, which are kept in `f32`.
const MAX_ROWS: usize = 8;
const MAX_DEPTH: usize = 16 << 10;
/// The most columns of a task.
const TASK_COLUMNS: usize = 512;
/// The rows of the right operand that are summed in registers. They are as many streams of memory.
const STREAMS: usize = 8;

/// `out = lhs · rhs`. The first two are `f32` with contiguous lanes, and `out` has room for whole vectors.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Product {
    pub out: View,
    pub lhs: View,
    pub rhs: View,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// The routine for a right operand whose K and N have these extents and strides, if there is one.
pub(in crate::backend::cpu) fn routine(
    simd: Simd,
    dtype: DType,
    depth: (usize, isize),
    columns: (usize, isize),
) -> Option<Compiled<Product>> {
    let is_dense = |(extent, stride): (usize, isize)| {
        stride == 1 && (dtype == DType::F32 || extent.is_multiple_of(simd.lanes()))
    };
    Some(match (dtype, is_dense(columns), is_dense(depth)) {
        (DType::F32, true, _) => simd.compiled::<Axpys<f32>>(),
        (DType::F16, true, _) => simd.compiled::<Axpys<f16>>(),
        (DType::BF16, true, _) => simd.compiled::<Axpys<bf16>>(),
        (DType::F32, _, true) => simd.compiled::<Dots<f32>>(),
        (DType::F16, _, true) => simd.compiled::<Dots<f16>>(),
        (DType::BF16, _, true) => simd.compiled::<Dots<bf16>>(),
        _ => return None,
    })
}

trait Element {
    /// # Safety
    /// `count` elements can be read. Unless they are `f32`, that is a whole vector.
    unsafe fn load<V: Vector>(source: *const Self, count: usize) -> V;
}

macro_rules! elements {
    (|$source:ident, $count:ident| $($type:ty => $load:expr),*) => {$(
        impl Element for $type {
            #[inline(always)]
            unsafe fn load<V: Vector>($source: *const Self, $count: usize) -> V {
                // SAFETY: the caller's promise.
                unsafe { $load }
            }
        }
    )*};
}

elements!(|source, _count| f32 => V::load_first(source, _count), f16 => V::load_half(source.cast()), bf16 => V::splat(0.0).load_bf16(source.cast()));

struct Dots<T>(PhantomData<T>);

impl<T: Element> Routine for Dots<T> {
    type Arguments = Product;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Product { out, lhs, rhs, rows, depth, columns }: &Product) {
        for first in (0..columns).step_by(V::LANES) {
            for row in 0..rows {
                // SAFETY: the caller's promise. Columns past the last repeat it.
                unsafe {
                    let mut sums = [V::splat(0.0); MAX_LANES];
                    for at in (0..depth).step_by(V::LANES) {
                        let count = V::LANES.min(depth - at);
                        let x = V::load_first(lhs.at(row, at), count);
                        for (column, sum) in (first..).zip(&mut sums[..V::LANES]) {
                            let source = rhs.at::<T>(at, column.min(columns - 1));
                            prefetch(source.wrapping_byte_offset(rhs.lane * V::LANES as isize).cast());
                            *sum = x.mul_add(T::load(source, count), *sum);
                        }
                    }
                    Sum::across_each(sums).store(out.at(row, first));
                }
            }
        }
    }
}

struct Axpys<T>(PhantomData<T>);

impl<T: Element> Routine for Axpys<T> {
    type Arguments = Product;

    #[inline(always)]
    unsafe fn run<V: Vector>(product: &Product) {
        for first in (0..product.depth.max(1)).step_by(STREAMS) {
            let mut row = 0;
            while row < product.rows {
                // SAFETY: the caller's promise.
                row += unsafe {
                    match product.rows - row {
                        4.. => Self::add::<V, 4>(product, row, first),
                        _ => Self::add::<V, 1>(product, row, first),
                    }
                };
            }
        }
    }
}

impl<T: Element> Axpys<T> {
    /// Adds the [`STREAMS`] terms from `first` on to `HEIGHT` rows of sums, and returns that number.
    ///
    /// # Safety
    /// As for `run`, and the rows lie in `product`.
    #[inline(always)]
    unsafe fn add<V: Vector, const HEIGHT: usize>(product: &Product, row: usize, first: usize) -> usize {
        let Product { out, lhs, rhs, depth, columns, .. } = *product;
        for column in (0..columns).step_by(V::LANES) {
            // SAFETY: the caller's promise.
            unsafe {
                let (mut sums, count) = ([V::splat(0.0); HEIGHT], V::LANES.min(columns - column));
                for at in first..depth.min(first + STREAMS) {
                    prefetch(rhs.at(at + STREAMS, column));
                    let terms: V = T::load(rhs.at(at, column), count);
                    for (row, sum) in (row..).zip(&mut sums) {
                        *sum = V::splat(*lhs.at(row, at)).mul_add(terms, *sum);
                    }
                }
                for (row, sum) in (row..).zip(sums) {
                    (if first == 0 { sum } else { sum + V::load(out.at(row, column)) })
                        .store(out.at(row, column));
                }
            }
        }
        HEIGHT
    }
}

/// A matrix for each point of the batch. Its offset and strides are in elements of `size` bytes.
struct Operand {
    buffer: usize,
    offset: isize,
    batch: Strides,
    strides: [isize; 2],
    size: isize,
}

impl Operand {
    fn view(&self, context: &Context<'_>, batch: usize) -> View {
        let start =
            context.buffer(self.buffer).wrapping_offset((self.offset + self.batch.offset(batch)) * self.size);
        View { start, row: self.strides[0] * self.size, lane: self.strides[1] * self.size }
    }
}

/// A matmul of this kind.
pub(in crate::backend::cpu) struct Unpacked {
    operands: [Operand; 2],
    /// M, K and N.
    extents: [usize; 3],
    multiply: Compiled<Product>,
    /// The micro-kernel, which runs the register epilogue.
    finish: Compiled<MicroArgs>,
    epilogue: Epilogue,
}

impl Unpacked {
    pub fn new(kernel: &Kernel<i64>, contract: &Contract<i64>, machine: Machine) -> Option<Self> {
        let (axes, [lhs, rhs]) = (Axes::new(kernel, contract), [&contract.lhs, &contract.rhs]);
        let mut long_rows = kernel.axes_with(Role::Row).filter(|&axis| extent(kernel, axis) > 1);
        let row = long_rows.next();
        let extents @ [rows, depth, columns] = [
            row.map_or(1, |axis| extent(kernel, axis)),
            extent(kernel, axes.depth),
            extent(kernel, axes.column),
        ];
        let is_suited = rows <= MAX_ROWS
            && long_rows.next().is_none()
            && depth <= MAX_DEPTH
            && columns > 1
            && !axes.depthwise
            && contract.windows.is_empty()
            && contract.encoding.is_none()
            && !kernel.buffers[rhs.buffer].packable
            && (kernel.buffers[lhs.buffer].dtype, contract.precision.storage()) == (DType::F32, DType::F32)
            && stride(&lhs.index, axes.depth) == 1;
        is_suited.then_some(())?;
        let operands = [(lhs, [row, Some(axes.depth)]), (rhs, [Some(axes.depth), Some(axes.column)])].map(
            |(access, own)| Operand {
                buffer: access.buffer,
                offset: access.index.offset as isize,
                batch: Strides::of(kernel, &access.index, axes.batch.iter().copied()),
                strides: own.map(|axis| axis.map_or(0, |axis| stride(&access.index, axis))),
                size: kernel.buffers[access.buffer].dtype.size() as isize,
            },
        );
        let [along, across] = operands[1].strides;
        Some(Self {
            multiply: routine(
                machine.simd,
                kernel.buffers[rhs.buffer].dtype,
                (depth, along),
                (columns, across),
            )?,
            finish: machine.simd.compiled::<MicroKernel>(),
            epilogue: Epilogue::new(kernel, &axes, (rows, columns.min(TASK_COLUMNS)), machine),
            operands,
            extents,
        })
    }
}

impl Runnable for Unpacked {
    fn needs(&self) -> Needs {
        let work = self.extents.into_iter().fold(self.operands[0].batch.count(), usize::saturating_mul);
        Needs {
            scratch: Scratch::bytes::<f32>(MAX_ROWS * TASK_COLUMNS) + self.epilogue.scratch_bytes(),
            shared: 0,
            work,
        }
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let [rows, depth, columns] = self.extents;
        let (groups, width) =
            (columns.div_ceil(TASK_COLUMNS), columns.min(TASK_COLUMNS).next_multiple_of(MAX_LANES));
        let grain = TASK_WORK.div_ceil(MAX_ROWS * width * (depth + 8));
        context.split(self.operands[0].batch.count() * groups, grain, &|tasks, mut scratch| {
            let out = View::floats(scratch.take(rows * width), width as isize);
            let mut runner = self.epilogue.start(context, &mut scratch);
            for (batch, first) in tasks.map(|task| (task / groups, task % groups * TASK_COLUMNS)) {
                let ([lhs, rhs], own) = (
                    self.operands.each_ref().map(|it| it.view(context, batch)),
                    first..columns.min(first + TASK_COLUMNS),
                );
                let epilogue = runner.in_registers(batch, 0, first, out).after(Some(out));
                // SAFETY: the caller's promise; the tasks have different results, and `out` has room for one's.
                unsafe {
                    (self.multiply)(&Product {
                        out,
                        lhs,
                        rhs: rhs.from(0, first),
                        rows,
                        depth,
                        columns: own.len(),
                    });
                    (self.finish)(&MicroArgs::dense(
                        &[out.at(0, 0); MAX_ROWS].map(<*mut f32>::cast_const)[..rows],
                        0,
                        out.at(0, 0),
                        own.len(),
                        epilogue,
                    ));
                    runner.flush(batch, 0..rows, own, out);
                }
            }
        });
    }
}
