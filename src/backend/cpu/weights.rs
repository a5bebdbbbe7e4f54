//! Constant right operands of products, packed once when the program is compiled.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fusegraph_codegen::ir::Skeleton;
use rustc_hash::FxHashMap;

use super::contract::Layout;
use super::{Context, Machine};
use crate::device::HostMemory;
use crate::error::Result;
use crate::fuse::{Home, Work};

/// A weight as its kernel reads it.
pub(super) struct Packed {
    pub layout: Layout,
    pub memory: HostMemory,
}

/// The packed weight of each launch that has one.
pub(super) struct Weights(Vec<Option<Arc<Packed>>>);

impl Weights {
    /// Packs each weight once for each layout, and lets go of the original as soon as nothing else needs it.
    pub fn take(work: &mut Work, machine: Machine, winograd: bool) -> Result<Self> {
        let mut uses = vec![0_usize; work.buffers.len()];
        work.launches
            .iter()
            .flat_map(|launch| &launch.arguments)
            .for_each(|argument| uses[argument.buffer] += 1);
        let mut made: FxHashMap<(usize, Layout), Arc<Packed>> = FxHashMap::default();
        let mut weights = vec![None; work.launches.len()];
        for (launch, weight) in work.launches.iter().zip(&mut weights) {
            let kernel = &work.kernels[launch.kernel];
            let Skeleton::Contract(contract) = &kernel.skeleton else { continue };
            let argument = &launch.arguments[contract.rhs.buffer];
            let home = &mut work.buffers[argument.buffer].home;
            let Home::Constant(tensor) = home else { continue };
            if !kernel.buffers[contract.rhs.buffer].packable || !argument.cursors.is_empty() {
                continue;
            }
            let layout = Layout::ahead(kernel, machine.simd, winograd);
            let key = (argument.buffer, layout.clone());
            if !made.contains_key(&key) {
                let memory = pack(&layout, tensor.bytes()?, machine)?;
                made.insert(key.clone(), Arc::new(Packed { layout, memory }));
            }
            *weight = made.get(&key).cloned();
            uses[argument.buffer] -= 1;
            if uses[argument.buffer] == 0 {
                // No slot holds it, so it takes no room there.
                *home = Home::Workspace;
            }
        }
        Ok(Self(weights))
    }

    pub fn of(&self, launch: usize) -> Option<&Packed> {
        self.0[launch].as_deref()
    }
}

fn pack(layout: &Layout, source: &[u8], machine: Machine) -> Result<HostMemory> {
    let mut memory = HostMemory::allocate(layout.bytes())?;
    let nothing = std::ptr::null_mut();
    let failed = &AtomicBool::new(false);
    let context = Context {
        buffers: &[],
        shared: nothing,
        threads: machine.threads,
        scratch: nothing,
        scratch_bytes: 0,
        failed,
    };
    // SAFETY: the layout's strides stay within the constant, and the target has its size.
    unsafe { layout.pack(&context, source.as_ptr(), memory.bytes_mut().as_mut_ptr().cast()) };
    Ok(memory)
}
