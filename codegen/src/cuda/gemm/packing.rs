//! Weight packing: the layout that a GEMM's constant operand is put in, once, for all of the kernel's
//! variants.

use super::problem::is_small_n;
use crate::DType;
use crate::cuda::vector::VECTOR_BYTES;
use crate::ir::{Atom, Contract, Index, Kernel, KernelKind, Role, Size};

/// A strided copy of a kernel's buffer into zeroed memory, with a conversion.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// The type and the number of the packed elements.
    pub dtype: DType,
    pub elements: usize,
    /// Where the first element is in the source.
    pub offset: i64,
    /// Outermost first.
    pub axes: Vec<PackedAxis>,
}

/// A loop of a [`Packing`], with its strides in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PackedAxis {
    pub extent: i64,
    pub source_stride: i64,
    pub target_stride: i64,
}

/// Makes the kernel read its weights packed, if it may. Gives the number of their buffer, and the packing.
pub(crate) fn pack(kernel: &mut Kernel) -> Option<(usize, Packing)> {
    let (packing, index) = plan(kernel)?;
    let KernelKind::Contract(Contract { rhs, .. }) = &mut kernel.kind else { return None };
    let buffer = &mut kernel.buffers[rhs.buffer];
    (buffer.dtype, buffer.alignment, buffer.packed) = (packing.dtype, VECTOR_BYTES, true);
    rhs.index = index;
    Some((rhs.buffer, packing))
}

/// Each column becomes contiguous along K, padded to whole vectors. In a grouped conv with one thread per
/// output the channels are contiguous instead, as its threads are.
fn plan(kernel: &Kernel) -> Option<(Packing, Index)> {
    let KernelKind::Contract(contract) = &kernel.kind else { return None };
    let (source, buffer) = (&contract.rhs.index, kernel.buffers[contract.rhs.buffer]);
    // Encoded weights are contiguous along K already.
    (buffer.packable && contract.encoding.is_none()).then_some(())?;
    let dtype =
        Some(contract.precision.storage()).filter(|&dtype| dtype != DType::F32).unwrap_or(buffer.dtype);

    let batch = kernel.axes_with(Role::Batch).filter(|&axis| source.stride(axis).is_some());
    let lines: Vec<usize> = batch.clone().chain(kernel.axes_with(Role::Column)).collect();
    let summed: Vec<usize> = kernel.axes_with(Role::Tap).chain(kernel.axes_with(Role::Depth)).collect();
    let (outer, inner) =
        if is_small_n(kernel) && batch.count() > 0 { (summed, lines) } else { (lines, summed) };

    let (mut axes, mut terms, mut elements) = (Vec::new(), Vec::new(), 1_usize);
    for group in [inner, outer] {
        for &axis in group.iter().rev() {
            let (extent, target_stride) = (kernel.axes[axis].extent.fixed()?, elements as i64);
            let source_stride = source.stride(axis).map_or(Some(0), Size::fixed)?;
            axes.insert(0, PackedAxis { extent, source_stride, target_stride });
            terms.push((Atom::Axis(axis), Size::Fixed(target_stride)));
            elements = elements.checked_mul(extent as usize)?;
        }
        elements = elements.next_multiple_of(VECTOR_BYTES / dtype.size());
    }
    terms.sort_by_key(|&(atom, _)| atom);
    let packing = Packing { dtype, elements, offset: source.offset.fixed()?, axes };
    Some((packing, Index { offset: Size::Fixed(0), terms }))
}
