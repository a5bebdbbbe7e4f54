//! Constant right operands of products, packed once when the program is compiled.

use fusegraph_codegen::ir::{Size, Skeleton};
use rustc_hash::FxHashMap;

use super::context::Failure;
use super::contract::winograd::{self, Filters};
use super::contract::{Layout, Prepacked};
use super::{Context, Machine, Scratch};
use crate::device::HostMemory;
use crate::error::Result;
use crate::fuse::{Home, Launch, Work};

/// A weight as its kernel reads it.
struct Packed {
    buffer: usize,
    form: Prepacked,
    /// The side of Winograd's tiles, if the conv's shape suits them. Its weights may still not.
    side: Option<usize>,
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
            // The layout of a packable operand depends on none of the kernel's parameters.
            let kernel = work.kernels[launch.kernel].map_sizes(&mut |size: Size| size.fixed().unwrap_or(0));
            let Skeleton::Contract(contract) = &kernel.skeleton else { return None };
            let layout = Layout::new(&kernel, contract, machine.simd);
            let side = winograd::choose_side(&kernel, contract).filter(|_| winograd);
            Some(*numbers.entry((buffer, layout.clone(), side)).or_insert_with(|| {
                let (offset, room) =
                    (bytes, side.map_or(layout.bytes(), |side| Filters::bytes(&layout, side)));
                bytes = bytes.saturating_add(Scratch::bytes::<u8>(room));
                uses[buffer] += 1;
                packed.push(Packed { buffer, form: Prepacked { layout, winograd: None }, side, offset });
                packed.len() - 1
            }))
        };
        let of_launch = work.launches.iter().map(&mut number_of).collect();

        let mut memory = HostMemory::allocate(bytes)?;
        let (nothing, failure) = (std::ptr::null_mut(), &Failure::default());
        let threads = machine.threads;
        let context = Context {
            buffers: &[],
            shared: nothing,
            threads,
            scratch: nothing,
            scratch_bytes: 0,
            launch: 0,
            failure,
        };
        for &mut Packed { buffer, ref mut form, side, offset } in &mut packed {
            let home = &mut work.buffers[buffer].home;
            let Home::Constant(tensor) = home else {
                unreachable!("a weight is kept until its last packing")
            };
            let was_in_file = tensor.is_in_file();
            let target: &mut [f32] = bytemuck::cast_slice_mut(&mut memory.bytes_mut()[offset..]);
            // SAFETY: a packable operand lies within its constant, and the block has room for it.
            unsafe { form.layout.pack(&context, tensor.to_host()?.bytes()?.as_ptr(), target.as_mut_ptr()) };
            form.winograd = side.and_then(|side| Filters::transform(&context, &form.layout, side, target));
            if let Some(side) = side {
                tracing::debug!(side, suits = form.winograd.is_some(), "checked weights for Winograd");
            }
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

    /// The number of a launch's packed weight.
    pub fn of(&self, launch: usize) -> Option<usize> {
        self.of_launch[launch]
    }

    /// The form and the address of a packed weight.
    pub fn get(&self, number: usize) -> (&Prepacked, *const u8) {
        let Packed { form, offset, .. } = &self.packed[number];
        (form, self.memory.bytes()[*offset..].as_ptr())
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
