//! Loop transformations, which turn one kernel at known sizes into several that suit the tile interpreter.
//!
//! A reduction's loops are [interchanged](interchange). Then come [fission] and [peeling](peel), and then each piece may be [unrolled](unroll). None depends on
//! the number of threads, so neither does the order of any sum.

mod fission;
mod interchange;
mod peel;
mod unroll;

use fusegraph_codegen::ir::{Atom, Index, Kernel, KernelKind, Role, Value};
use smallvec::SmallVec;

use super::nest::{Nest, roots};
use super::{Context, Machine, Needs, Runnable};

/// Nests that run one after another, and pass values on through temporary buffers.
pub(super) struct Nests {
    nests: Vec<Nest>,
    /// Where each temporary ends in the shared memory. They follow the kernel's own buffers.
    temporaries: Vec<usize>,
}

impl Nests {
    /// `kernel` has been [pruned], and is of any kind but a GEMM or attention.
    pub fn new(kernel: Kernel<i64>, machine: Machine) -> Self {
        let kernel = match kernel.kind {
            KernelKind::Reduction => interchange::merged(interchange::in_memory_order(kernel, Role::Inner)),
            _ => kernel,
        };
        let (kernels, temporaries) = fission::stages(&kernel).unwrap_or_else(|| (vec![kernel], Vec::new()));
        let pieces = kernels.into_iter().flat_map(peel::pieces);
        let nests = pieces.map(|piece| Nest::new(&unroll::unrolled(&piece).unwrap_or(piece), machine));
        Self { nests: nests.collect(), temporaries }
    }
}

impl Runnable for Nests {
    fn needs(&self) -> Needs {
        Needs { shared: self.temporaries.last().copied().unwrap_or(0), ..self.nests.needs() }
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let mut buffers = SmallVec::<[_; 16]>::from_slice(context.buffers);
        buffers.extend([0].iter().chain(&self.temporaries).map(|&start| context.shared.wrapping_add(start)));
        // SAFETY: the caller's promise, and the shared memory has room for the temporaries.
        unsafe { self.nests.run(&Context { buffers: &buffers, ..*context }) }
    }
}

/// Drops the terms that turn out to be 0, which would hide that a value is uniform.
pub(super) fn pruned(mut kernel: Kernel<i64>) -> Kernel<i64> {
    let axes = kernel.axes.clone();
    for index in indices(&mut kernel) {
        index.terms.retain(|&(atom, stride)| match atom {
            Atom::Axis(axis) => axes[axis].extent != 1 && stride != 0,
            Atom::Value(_) => true,
        });
    }
    kernel
}

/// The index expressions of the body and the stores.
pub(super) fn indices(kernel: &mut Kernel<i64>) -> impl Iterator<Item = &mut Index<i64>> {
    let targets = kernel.stores.iter_mut().map(|store| &mut store.target.index);
    kernel.body.iter_mut().filter_map(|inst| inst.op.index_mut()).chain(targets)
}

/// The product of the extents of the axes with this role.
fn points(kernel: &Kernel<i64>, role: Role) -> i64 {
    kernel.axes_with(role).fold(1, |points, axis| points.saturating_mul(kernel.axes[axis].extent))
}

/// Dead code elimination. What is dead would still sway the choice of a tiling.
fn without_dead_values(mut kernel: Kernel<i64>) -> Kernel<i64> {
    let live = kernel.needed(kernel.stores.iter().flat_map(roots), |_| false);
    kernel.rewrite_body(|body, value, inst| {
        live.binary_search(&value).ok()?;
        body.push(inst);
        Some(Value(body.len() - 1))
    });
    kernel
}
