//! A plan's constants on the GPU: each uploaded once, in each layout that a kernel reads it in.

use fusegraph_codegen::cuda::{PackedAxis, Packing};
use rustc_hash::FxHashMap;

use super::kernels::Kernels;
use crate::device::cuda::{Address, Gpu, GpuMemory};
use crate::error::{Result, ensure};
use crate::fuse::{Home, Work};
use crate::schedule::SLOT_ALIGNMENT;
use crate::tensor::{Number, Sealed, Tensor, with_element};

pub(super) struct Weights {
    memory: GpuMemory,
    /// By launch and argument.
    offsets: FxHashMap<(usize, usize), usize>,
}

impl Weights {
    /// Takes the constants out of `work`, so that the host need not keep them.
    pub fn upload(work: &mut Work, kernels: &Kernels, gpu: Gpu) -> Result<Self> {
        let (mut offsets, mut copies, mut bytes) = (FxHashMap::default(), FxHashMap::default(), 0);
        for (number, launch) in work.launches.iter().enumerate() {
            for (place, argument) in launch.arguments.iter().enumerate() {
                let packing =
                    kernels.recipes[launch.kernel].packing.as_ref().filter(|packing| packing.buffer == place);
                let is_constant = matches!(work.buffers[argument.buffer].home, Home::Constant(_));
                let can_be_packed = is_constant && argument.cursors.is_empty();
                ensure!(
                    packing.is_none() || can_be_packed,
                    Internal,
                    "a packable buffer is not a fixed constant"
                );
                let Home::Constant(tensor) = &work.buffers[argument.buffer].home else { continue };
                let (offset, _) = *copies.entry((argument.buffer, packing)).or_insert_with(|| {
                    let offset = bytes;
                    let size =
                        packing.map_or(tensor.byte_len(), |packing| packing.elements * packing.dtype.size());
                    bytes += size.next_multiple_of(SLOT_ALIGNMENT);
                    (offset, tensor)
                });
                offsets.insert((number, place), offset);
            }
        }

        let mut memory = GpuMemory::allocate(gpu, bytes)?;
        for ((_, packing), (offset, tensor)) in copies {
            let host = tensor.to_host()?;
            memory
                .write(offset, packing.map_or(Ok(host.clone()), |packing| pack(&host, packing))?.bytes()?)?;
        }
        for buffer in &mut work.buffers {
            if let Home::Constant(tensor) = &mut buffer.home {
                *tensor = Tensor::from_bytes(tensor.dtype(), &[0], &[])?;
            }
        }
        Ok(Self { memory, offsets })
    }

    /// Where a launch's argument is, if it is a constant.
    pub fn address(&self, launch: usize, argument: usize) -> Option<Address> {
        self.offsets.get(&(launch, argument)).map(|&offset| self.memory.address() + offset as Address)
    }
}

fn pack(source: &Tensor, packing: &Packing) -> Result<Tensor> {
    let source = source.cast(packing.dtype)?;
    with_element!(packing.dtype, T => {
        let mut target = vec![T::from_number(Number::Integer(0)); packing.elements];
        copy(source.as_slice::<T>()?, packing.offset, &mut target, 0, &packing.axes);
        Tensor::from_vec(target, [packing.elements])
    })
}

/// Recurses once for each axis, of which a kernel has at most 64.
fn copy<T: Copy>(source: &[T], from: i64, target: &mut [T], to: i64, axes: &[PackedAxis]) {
    let Some((axis, inner)) = axes.split_first() else { return target[to as usize] = source[from as usize] };
    for step in 0..axis.extent {
        let (from, to) = (from + step * axis.source_stride, to + step * axis.target_stride);
        match inner {
            [] => target[to as usize] = source[from as usize],
            _ => copy(source, from, target, to, inner),
        }
    }
}
