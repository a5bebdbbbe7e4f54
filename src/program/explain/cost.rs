//! The bytes, operations and memory of a plan, as formulas over the named sizes.

use fusegraph_codegen::ir::{Access, Atom, Kernel, KernelKind, Op, Role, Type};
use rustc_hash::FxHashSet;

use super::MemoryUse;
use crate::fuse::{Launch, StorageClass, Work};
use crate::schedule::{Plan, SLOT_ALIGNMENT};
use crate::tensor::{DType, Dim, Sizes};

/// For each score: the maximum, a subtraction, the exponential, the sum and a division.
const SOFTMAX_FLOPS: i64 = 5;

/// What a kernel, or one of the user's ops, does in a run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cost {
    pub launches: Dim,
    /// Of one launch.
    pub bytes: Dim,
    /// Of one launch.
    pub flops: Dim,
}

impl Cost {
    /// With `narrows_weights`, GEMMs keep their constant operands in the type that they round them to.
    pub fn of(work: &Work, launch: usize, narrows_weights: bool) -> Self {
        let Launch { kernel, arguments, params, scope, .. } = &work.launches[launch];
        let kernel = work.kernels[*kernel].map_sizes(&mut |size| size.get(params));
        let bytes = touched(&kernel).into_iter().enumerate().map(|(place, elements)| {
            let dtype = stored_type(&kernel, place, narrows_weights);
            elements.min(work.buffers[arguments[place].buffer].elements) * dtype.size()
        });
        let scans = std::iter::successors(*scope, |&scope| work.loops[scope].scope);
        let launches = scans.map(|scope| work.loops[scope].steps).product();
        Self { launches, bytes: bytes.sum(), flops: flops(&kernel) }
    }

    /// The bytes and the operations of all launches.
    pub fn at(&self, sizes: &Sizes) -> (u64, u64) {
        let launches = value(self.launches, sizes);
        [self.bytes, self.flops].map(|each| value(each, sizes).saturating_mul(launches)).into()
    }
}

/// Sizes that no run would take may make a formula negative, which counts as 0, or too large to hold.
pub(super) fn value(formula: Dim, sizes: &Sizes) -> u64 {
    sizes.apply(formula).known().map_or(u64::MAX, |value| value.try_into().unwrap_or(0))
}

fn stored_type<S>(kernel: &Kernel<S>, place: usize, narrows_weights: bool) -> DType {
    let buffer = kernel.buffers[place];
    match &kernel.kind {
        KernelKind::Contract(contract)
            if narrows_weights && buffer.packable && buffer.dtype == DType::F32 =>
        {
            contract.precision.storage()
        }
        _ => buffer.dtype,
    }
}

fn points(kernel: &Kernel<Dim>, includes: impl Fn(usize) -> bool) -> Dim {
    (0..kernel.axes.len()).filter(|&axis| includes(axis)).map(|axis| kernel.axes[axis].extent).product()
}

/// For each buffer, at most how many of its elements are read or written.
fn touched(kernel: &Kernel<Dim>) -> Vec<Dim> {
    let variation = kernel.variation();
    let elements = |access: &Access<Dim>| {
        points(kernel, |axis| {
            access.index.terms.iter().any(|&(atom, _)| match atom {
                Atom::Axis(other) => other == axis,
                Atom::Value(value) => variation[value.0].contains(axis),
            })
        })
    };
    let mut touched = vec![Dim::ZERO; kernel.buffers.len()];
    let mut touch =
        |access: &Access<Dim>, elements| touched[access.buffer] = touched[access.buffer] + elements;
    for inst in &kernel.body {
        if let Op::Load { source, .. } = &inst.op {
            touch(source, elements(source));
        }
    }
    for target in kernel.stores.iter().map(|store| &store.target) {
        match kernel.kind {
            KernelKind::TopK { count, .. } => {
                touch(target, points(kernel, |axis| kernel.axes[axis].role == Role::Outer) * count)
            }
            _ => touch(target, elements(target)),
        }
    }
    match &kernel.kind {
        KernelKind::Contract(contract) => {
            let windows: Dim = contract.windows.iter().map(|window| window.size).product();
            touch(&contract.lhs, elements(&contract.lhs) * windows);
            let parts = contract
                .encoding
                .map_or(vec![(contract.rhs.buffer, 1)], |it| it.parts(contract.rhs.buffer).collect());
            for (buffer, each) in parts {
                touch(&Access { buffer, ..contract.rhs.clone() }, elements(&contract.rhs) / each);
            }
        }
        KernelKind::Attention(it) => {
            [&it.query, &it.key, &it.value, &it.output].into_iter().for_each(|it| touch(it, elements(it)))
        }
        _ => {}
    }
    touched
}

fn flops(kernel: &Kernel<Dim>) -> Dim {
    let variation = kernel.variation();
    let is_float = |ty| matches!(ty, Type::Data(dtype) if dtype.is_float());
    let body = kernel.body.iter().enumerate().filter(|(_, inst)| is_float(inst.ty));
    let body = body.map(|(value, inst)| match inst.op {
        Op::Unary(..) | Op::Binary(..) => points(kernel, |axis| variation[value].contains(axis)),
        Op::Reduce(..) => points(kernel, |_| true),
        _ => Dim::ZERO,
    });
    let without = |roles: &[Role]| points(kernel, |axis| !roles.contains(&kernel.axes[axis].role));
    let kind = match kernel.kind {
        KernelKind::Contract(_) => without(&[]) * 2,
        KernelKind::Attention(_) => {
            (without(&[Role::Column]) + without(&[Role::Depth])) * 2
                + without(&[Role::Column, Role::Depth]) * SOFTMAX_FLOPS
        }
        KernelKind::Scatter(Some(_)) | KernelKind::CumSum
            if is_float(kernel.body[kernel.stores[0].value.0].ty) =>
        {
            without(&[])
        }
        _ => Dim::ZERO,
    };
    body.sum::<Dim>() + kind
}

/// The sizes of a plan's buffers, in bytes.
#[derive(Debug, Default)]
pub(super) struct Footprint {
    weights: Vec<Dim>,
    inputs_and_outputs: Vec<Dim>,
    /// Each slot of the workspace is as large as the largest of its sizes.
    slots: Vec<Vec<Dim>>,
}

impl Footprint {
    pub fn of(Plan { work, slots, .. }: &Plan, narrows_weights: bool) -> Self {
        // A buffer is as wide as the widest of its uses.
        let mut widths = vec![0; work.buffers.len()];
        for launch in &work.launches {
            for (place, argument) in launch.arguments.iter().enumerate() {
                let width = stored_type(&work.kernels[launch.kernel], place, narrows_weights).size();
                widths[argument.buffer] = width.max(widths[argument.buffer]);
            }
        }
        // A donated buffer is the same memory as the one that it is donated to.
        let donated: FxHashSet<usize> = work.donations.iter().map(|donation| donation.old).collect();
        let mut footprint =
            Self { slots: slots.iter().map(|slot| slot.bytes.clone()).collect(), ..Self::default() };
        let mut counted = rustc_hash::FxHashSet::default();
        for (_, (buffer, width)) in
            work.buffers.iter().zip(widths).enumerate().filter(|it| !donated.contains(&it.0))
        {
            match buffer.class {
                // One weight may be read in several shapes.
                StorageClass::Constant(ref tensor) if counted.insert(tensor.data_identity()) => {
                    footprint.weights.push(buffer.elements * width)
                }
                StorageClass::Input(_) | StorageClass::Output(_) => {
                    footprint.inputs_and_outputs.push(buffer.bytes())
                }
                StorageClass::Constant(_) | StorageClass::Workspace => {}
            }
        }
        footprint
    }

    pub fn extend(&mut self, other: &Self) {
        self.weights.extend(&other.weights);
        self.inputs_and_outputs.extend(&other.inputs_and_outputs);
        self.slots.extend_from_slice(&other.slots);
    }

    pub fn at(&self, sizes: &Sizes) -> MemoryUse {
        let total = |parts: &[Dim]| parts.iter().map(|&part| value(part, sizes)).fold(0, u64::saturating_add);
        let slots = self.slots.iter().map(|slot| {
            let largest = slot.iter().map(|&bytes| value(bytes, sizes)).max().unwrap_or(0);
            largest.checked_next_multiple_of(SLOT_ALIGNMENT as u64).unwrap_or(u64::MAX)
        });
        let (weights, inputs_and_outputs) = (total(&self.weights), total(&self.inputs_and_outputs));
        let workspace = slots.fold(0, u64::saturating_add);
        let peak = weights.saturating_add(inputs_and_outputs).saturating_add(workspace);
        MemoryUse { weights, inputs_and_outputs, workspace, peak }
    }
}
