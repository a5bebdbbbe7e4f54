//! Constant right operands of products, packed once when the program is compiled.

use std::sync::atomic::AtomicBool;

use fusegraph_codegen::ir::Skeleton;
use rustc_hash::FxHashMap;

use super::contract::Layout;
use super::{Context, Machine, Scratch};
use crate::device::HostMemory;
use crate::error::Result;
use crate::fuse::{Home, Launch, Work};

/// A weight as its kernel reads it.
struct Packed {
    buffer: usize,
    layout: Layout,
    offset: usize,
}

/// The packed weights. They lie in one block, which suits huge pages and lets a prefetch run on into the next.
pub(super) struct Weights {
    memory: HostMemory,
    packed: Vec<Packed>,
    /// Which of them each launch uses.
    of_launch: Vec<Option<usize>>,
}

impl Weights {
    /// Packs each weight once for each layout, and lets go of the original as soon as nothing else needs it.
    pub fn take(work: &mut Work, machine: Machine, winograd: bool) -> Result<Self> {
        // For each buffer, the launches that read it as it is and the packings yet to be made of it.
        let mut uses = vec![0_usize; work.buffers.len()];
        work.launches
            .iter()
            .flat_map(|launch| &launch.arguments)
            .for_each(|argument| uses[argument.buffer] += 1);
        let (mut packed, mut numbers, mut bytes) = (Vec::new(), FxHashMap::default(), 0_usize);
        let mut number_of = |launch: &Launch| {
            let buffer = packable(work, launch)?;
            uses[buffer] -= 1;
            let layout = Layout::ahead(&work.kernels[launch.kernel], machine.simd, winograd);
            Some(*numbers.entry((buffer, layout.clone())).or_insert_with(|| {
                let offset = bytes;
                bytes = bytes.saturating_add(Scratch::bytes::<u8>(layout.bytes()));
                uses[buffer] += 1;
                packed.push(Packed { buffer, layout, offset });
                packed.len() - 1
            }))
        };
        let of_launch = work.launches.iter().map(&mut number_of).collect();

        let mut memory = HostMemory::allocate(bytes)?;
        let (nothing, failed) = (std::ptr::null_mut(), &AtomicBool::new(false));
        let threads = machine.threads;
        let context =
            Context { buffers: &[], shared: nothing, threads, scratch: nothing, scratch_bytes: 0, failed };
        for &Packed { buffer, ref layout, offset } in &packed {
            let home = &mut work.buffers[buffer].home;
            let Home::Constant(tensor) = home else {
                unreachable!("a weight is kept until its last packing")
            };
            let was_in_file = tensor.is_in_file();
            let target = memory.bytes_mut()[offset..].as_mut_ptr().cast();
            // SAFETY: a packable operand lies within its constant, and the block has room for it.
            unsafe { layout.pack(&context, tensor.to_host()?.bytes()?.as_ptr(), target) };
            uses[buffer] -= 1;
            if uses[buffer] == 0 {
                // No slot holds it, so it takes no room there.
                *home = Home::Workspace;
            }
            // The block that a weight was read into serves the next one.
            if !was_in_file {
                HostMemory::empty_pool();
            }
        }
        HostMemory::empty_pool();
        for buffer in &mut work.buffers {
            if let Home::Constant(tensor) = &mut buffer.home {
                *tensor = tensor.to_host()?;
            }
        }
        Ok(Self { memory, packed, of_launch })
    }

    /// The layout and the address of a launch's packed weight.
    pub fn of(&self, launch: usize) -> Option<(&Layout, *const u8)> {
        let Packed { layout, offset, .. } = &self.packed[self.of_launch[launch]?];
        Some((layout, self.memory.bytes()[*offset..].as_ptr()))
    }
}

/// The buffer of a launch's right operand, if that can be packed ahead.
fn packable(work: &Work, launch: &Launch) -> Option<usize> {
    let kernel = &work.kernels[launch.kernel];
    let Skeleton::Contract(contract) = &kernel.skeleton else { return None };
    let argument = &launch.arguments[contract.rhs.buffer];
    let is_fixed =
        argument.cursors.is_empty() && matches!(work.buffers[argument.buffer].home, Home::Constant(_));
    (is_fixed && kernel.buffers[contract.rhs.buffer].packable).then_some(argument.buffer)
}
