//! Contract kernels: matmuls and convs, as a BLIS-style GEMM with XNNPACK's indirection buffer.
//!
//! The right operand is [packed](Layout) into panels of NR columns. The left is read in place through an
//! [indirection buffer](indirection), or from a [staging copy](stage) if its rows are not contiguous or have another type. A
//! [micro-kernel](micro) multiplies MR rows by a panel in registers, and the [epilogue](epilogue) follows while
//! the result is in L1. [Depthwise](depthwise) convs have their own kernels, and 3x3 convs may use
//! [Winograd](winograd). The [format](dot) says what is multiplied, and [quantised blocks](blocks) have kernels of their own, as
//! do [narrow groups](grouped) and [few rows against an operand that is not constant](unpacked).

mod blocks;
mod depthwise;
mod dot;
mod epilogue;
mod gemm;
pub(super) mod gemv;
mod grouped;
mod indirection;
pub(super) mod micro;
pub(super) mod pack;
pub(super) mod register_epilogue;
mod stage;
pub(super) mod unpacked;
pub(super) mod winograd;

use fusegraph_codegen::ir::{Contract, Index, Kernel, Role};
use smallvec::SmallVec;

use self::dot::Format;
use self::epilogue::EpilogueRunner;
pub(super) use self::pack::Layout;
use self::winograd::Filters;
use super::{Context, Machine, Needs, Runnable, Scratch};
use crate::DType;

/// The multiply-adds that make a task worth handing to another thread.
const TASK_WORK: usize = 96 << 10;

/// How many elements of the right operand to keep in L2 for reuse. They share it with the block that is being
/// prefetched and with the left operand. An eighth of L2 was as fast as a half on Zen 3, and gives more tasks.
fn l2_block(machine: Machine) -> usize {
    machine.caches.second / 8 / size_of::<f32>()
}

/// How a constant right operand was packed, ahead of all runs.
pub(super) struct Prepacked {
    /// Winograd's form of the same weights, which follows them in memory.
    pub winograd: Option<Filters>,
}

/// Binds a Contract kernel.
pub(super) fn bind(
    kernel: &Kernel<i64>,
    contract: &Contract<i64>,
    packed: Option<&Prepacked>,
    machine: Machine,
) -> Box<dyn Runnable> {
    let (layout, format) = (
        Layout::new(kernel, contract, contract.rhs.buffer, machine.simd),
        Format::of(kernel, contract, machine.simd),
    );
    let axes = Axes::new(kernel, contract).in_format(format);
    let problem = Problem { kernel, contract, axes: &axes, machine };
    let (stage, contract) = stage::Stage::new(problem, format);
    let problem = Problem { contract: &contract, ..problem };
    let algorithm: Box<dyn Multiply> = match packed.and_then(|packed| packed.winograd.as_ref()) {
        Some(filters) => Box::new(winograd::Winograd::new(problem, filters)),
        None if axes.depthwise => Box::new(depthwise::Depthwise::new(problem, &layout)),
        None => Box::new(gemm::Gemm::new(problem, &layout, format)),
    };
    let operands = [contract.lhs.buffer, contract.rhs.buffer];
    Box::new(Prepared { algorithm, operands, stage, packing: packed.is_none().then_some(layout) })
}

/// A matmul or conv at known sizes, and the machine that it runs on.
#[derive(Clone, Copy)]
struct Problem<'a> {
    kernel: &'a Kernel<i64>,
    contract: &'a Contract<i64>,
    axes: &'a Axes,
    machine: Machine,
}

/// A Contract's axes by their role in the GEMM: the batch, M (rows), N (column) and K (depth).
struct Axes {
    batch: Vec<usize>,
    rows: Vec<usize>,
    /// What the lanes run along: in a depthwise conv, the channels.
    column: usize,
    depth: usize,
    /// Each column has a left operand of its own.
    depthwise: bool,
    /// The axis of groups whose columns share the lanes. It is not among the batch.
    groups: Option<usize>,
}

impl Axes {
    fn new(kernel: &Kernel<i64>, contract: &Contract<i64>) -> Self {
        let (column, depth) = (kernel.axes_with(Role::Column).start, kernel.axes_with(Role::Depth).start);
        let is_single = kernel.axes[column].extent == 1
            && kernel.axes[depth].extent == 1
            && contract.accumulator(&kernel.buffers) == DType::F32;
        let channels = kernel
            .axes_with(Role::Batch)
            .rfind(|&axis| is_single && contract.rhs.index.stride(axis).is_some());
        Self {
            batch: kernel.axes_with(Role::Batch).filter(|&axis| Some(axis) != channels).collect(),
            rows: kernel.axes_with(Role::Row).collect(),
            column: channels.unwrap_or(column),
            depth,
            depthwise: channels.is_some(),
            groups: None,
        }
    }

    fn in_format(mut self, format: Format) -> Self {
        if let Format::Grouped(groups) = format {
            self.batch.retain(|&axis| axis != groups);
            self.groups = Some(groups);
        }
        self
    }

    fn group_count(&self, kernel: &Kernel<i64>) -> usize {
        self.groups.map_or(1, |axis| extent(kernel, axis))
    }
}

/// The extents and strides of several axes that are flattened into one index, in row-major order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Strides(SmallVec<[(usize, isize); 3]>);

impl Strides {
    pub fn of(kernel: &Kernel<i64>, index: &Index<i64>, axes: impl IntoIterator<Item = usize>) -> Self {
        Self(axes.into_iter().map(|axis| (extent(kernel, axis), stride(index, axis))).collect())
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|&(extent, _)| extent).product()
    }

    /// The offset of the point with this number.
    pub fn offset(&self, mut point: usize) -> isize {
        let mut offset = 0;
        for &(extent, stride) in self.0.iter().rev().filter(|(extent, _)| *extent > 1) {
            offset += (point % extent) as isize * stride;
            point /= extent;
        }
        offset
    }
}

pub(super) fn extent(kernel: &Kernel<i64>, axis: usize) -> usize {
    kernel.axes[axis].extent.max(0) as usize
}

pub(super) fn stride(index: &Index<i64>, axis: usize) -> isize {
    index.stride(axis).unwrap_or(0) as isize
}

/// Sets the position along `axes` to the point with this number.
pub(super) fn seek(position: &mut [i64], axes: &[(usize, usize)], mut point: usize) {
    for &(axis, extent) in axes.iter().rev() {
        (position[axis], point) = ((point % extent) as i64, point / extent);
    }
}

/// An algorithm for a matmul or conv whose operands are already staged and packed.
trait Multiply: Send + Sync {
    fn needs(&self) -> Needs;

    /// # Safety
    /// As [`Runnable::run`], with the left operand contiguous and of its format's type, and the right one packed.
    unsafe fn run(&self, context: &Context<'_>, operands: Operands);
}

#[derive(Clone, Copy)]
struct Operands {
    lhs: *const f32,
    rhs: *const f32,
}

// SAFETY: neither operand is written while the kernel runs.
unsafe impl Sync for Operands {}

/// A thread's memory in a GEMM or a depthwise conv.
struct Worker<'a> {
    pointers: &'a mut [*const f32],
    sums: *mut f32,
    runner: EpilogueRunner<'a>,
}

/// An algorithm, and the staging and packing that it needs at each run.
struct Prepared {
    algorithm: Box<dyn Multiply>,
    /// The kernel's buffers of the left and right operands.
    operands: [usize; 2],
    stage: Option<stage::Stage>,
    /// The layout of a right operand that is packed at each run.
    packing: Option<Layout>,
}

impl Runnable for Prepared {
    fn needs(&self) -> Needs {
        let stage = self.stage.as_ref().map(stage::Stage::needs).unwrap_or_default();
        let algorithm = self.algorithm.needs();
        let packed = self.packing.as_ref().map_or(0, |layout| Scratch::bytes::<u8>(layout.bytes()));
        Needs { shared: stage.shared + packed + algorithm.shared, ..stage.then(algorithm) }
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let [mut lhs, mut rhs] = self.operands.map(|buffer| context.buffer(buffer));
        let mut shared = context.shared;
        // SAFETY: the caller's promise; the shared memory is cut up as `needs` counted it.
        unsafe {
            if let Some(stage) = &self.stage {
                stage.run(&Context { buffers: &[lhs, shared], ..*context });
                (lhs, shared) = (shared, shared.add(stage.needs().shared));
            }
            if let Some(layout) = &self.packing {
                layout.pack(context, rhs, shared);
                (rhs, shared) = (shared, shared.add(Scratch::bytes::<u8>(layout.bytes())));
            }
            self.algorithm
                .run(&Context { shared, ..*context }, Operands { lhs: lhs.cast(), rhs: rhs.cast() });
        }
    }
}
