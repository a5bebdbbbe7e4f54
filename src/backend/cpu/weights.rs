//! A program's constants on the host. The right operands of GEMMs are packed once, when it is compiled.

use std::sync::Arc;

use fusegraph_codegen::ir::{Kernel, KernelKind, Size};
use rustc_hash::FxHashMap;

use super::context::Failure;
use super::contract::winograd::{self, Filters};
use super::contract::{Layout, Prepacked, gemv};
use super::tied::Tables;
use super::{Context, Machine};
use crate::backend::plan::WeightForm;
use crate::device::{Arena, HostMemory, HostWeight};
use crate::error::Result;
use crate::fuse::{Launch, Work};
use crate::tensor::{DataIdentity, Tensor};

/// How a GEMM reads a weight, and the side of Winograd's tiles if its shape suits them. Its values may still not.
type Packing = (Layout, Option<usize>);

/// The weights that a plan asks for: each constant once in each layout.
pub(super) struct Requests {
    tied: Tables,
    list: Vec<(Tensor, Option<Packing>)>,
    numbers: FxHashMap<(DataIdentity, Option<Packing>), usize>,
}

/// How a kernel has its buffer `place` packed, if it does.
pub(super) fn packing(kernel: &Kernel, place: usize, machine: Machine) -> Option<Packing> {
    // The layout of a packable operand depends on none of the kernel's parameters.
    let kernel = kernel.buffers[place]
        .packable
        .then(|| kernel.map_sizes(&mut |size: Size| size.fixed().unwrap_or(0)))?;
    let KernelKind::Contract(contract) = &kernel.kind else { return None };
    let side = winograd::choose_side(&kernel, contract).filter(|_| machine.winograd);
    (!gemv::suits(&kernel, contract)).then(|| (Layout::new(&kernel, contract, place, machine.simd), side))
}

/// A constant as its kernels read it.
pub(super) enum Weight {
    /// Read where the graph has it.
    Tensor(Tensor),
    /// In the weight store, with its form if it is packed.
    Stored(Arc<HostWeight>, Option<Box<Prepacked>>),
}

impl Requests {
    pub fn new(tied: Tables) -> Self {
        Self { tied, list: Vec::new(), numbers: FxHashMap::default() }
    }

    /// Asks for the constant that is argument `place` of `launch`.
    pub fn add(
        &mut self,
        work: &Work,
        launch: &Launch,
        place: usize,
        tensor: &Tensor,
        machine: Machine,
    ) -> WeightForm {
        let kernel = &work.kernels[launch.kernel];
        let tied = kernel.buffers[place].packed.then(|| (self.tied[&tensor.data_identity()].clone(), None));
        let key = (tensor.data_identity(), tied.or_else(|| packing(kernel, place, machine)));
        let number = *self.numbers.entry(key).or_insert_with_key(|(_, packing)| {
            self.list.push((tensor.clone(), packing.clone()));
            self.list.len() - 1
        });
        WeightForm { number, dtype: tensor.dtype(), elements: tensor.elements().into() }
    }

    /// Makes the weights one at a time, and lets go of each original once it has been packed.
    pub fn make(self, threads: usize) -> Result<Vec<Weight>> {
        let room = |(tensor, packing): &(Tensor, Option<Packing>)| match packing {
            Some((layout, side)) => side.map_or(layout.bytes(), |side| Filters::bytes(layout, side)),
            None if tensor.is_lazy() => tensor.byte_len(),
            None => 0,
        };
        let mut arena = Arena::new(self.list.iter().map(room))?;
        let make = |request| {
            let (room, (tensor, packing)) = (room(&request), request);
            let Some((layout, side)) = packing else {
                return match tensor.is_lazy() {
                    true => {
                        Ok(Weight::Stored(arena.add(room, |bytes| tensor.read(bytes).map(|()| room))?, None))
                    }
                    false => tensor.to_host().map(Weight::Tensor),
                };
            };
            let mut form = Prepacked { winograd: None };
            let weight =
                arena.add(room, |bytes| pack(&tensor, (&layout, side), &mut form, bytes, threads))?;
            // The block that a weight was read into serves the next one, but a folded constant's would lie idle.
            if !tensor.is_lazy() {
                drop(tensor);
                HostMemory::empty_pool();
            }
            Ok(Weight::Stored(weight, Some(form.into())))
        };
        let weights = self.list.into_iter().map(make).collect();
        HostMemory::empty_pool();
        weights
    }
}

/// Packs a weight into `bytes`, and returns how many it takes.
fn pack(
    tensor: &Tensor,
    (layout, side): (&Layout, Option<usize>),
    form: &mut Prepacked,
    bytes: &mut [u8],
    threads: usize,
) -> Result<usize> {
    let (nothing, failure, room) = (std::ptr::null_mut(), &Failure::default(), bytes.len());
    let context = Context {
        buffers: &[],
        shared: nothing,
        threads,
        scratch: nothing,
        scratch_bytes: 0,
        launch: 0,
        failure,
    };
    // SAFETY: a packable operand lies within its constant, and the target has room for it.
    unsafe { layout.pack(&context, tensor.to_host()?.bytes()?.as_ptr(), bytes.as_mut_ptr()) };
    form.winograd =
        side.and_then(|side| Filters::transform(&context, layout, side, bytemuck::cast_slice_mut(bytes)));
    if let Some(side) = side {
        tracing::debug!(side, suits = form.winograd.is_some(), "checked weights for Winograd");
    }
    Ok(if form.winograd.is_some() { room } else { layout.bytes() })
}

impl Weight {
    pub fn address(&self) -> *const u8 {
        match self {
            Self::Tensor(tensor) => tensor.bytes().expect("the tensor is on the host").as_ptr(),
            Self::Stored(weight, _) => weight.bytes().as_ptr(),
        }
    }

    pub fn packed(&self) -> Option<&Prepacked> {
        if let Self::Stored(_, form) = self { form.as_deref() } else { None }
    }
}
