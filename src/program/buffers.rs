//! Memory of the caller's that a run writes its outputs into.

use std::ffi::c_void;

use smallvec::SmallVec;

use super::values::{check_filled, names};
use crate::backend::Destination;
use crate::backend::cuda::plan::PORT_ALIGNMENT;
use crate::device::{Device, Memory};
use crate::error::{Result, ensure, error};
use crate::graph::Port;
use crate::tensor::{DType, Element, byte_count};

/// Memory of the caller's for a run to write its outputs into, in row-major order: some for each output.
///
/// ```
/// # use fusegraph::{Buffers, DType, Device, Graph, Options};
/// let graph = Graph::new();
/// graph.output("y", graph.input("x", DType::I32, [3]) + 1);
/// let (program, mut y) = (graph.compile(&Device::cpu(), Options::new())?, [0_i32; 3]);
/// program.run_into([("x", (&vec![1, 2, 3], [3]))], Buffers::new().with("y", &mut y))?;
/// assert_eq!(y, [2, 3, 4]);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Default)]
pub struct Buffers<'a>(Vec<(&'a str, Lent<'a>)>);

pub(super) struct Lent<'a> {
    dtype: DType,
    bytes: usize,
    place: Place<'a>,
}

enum Place<'a> {
    Host(&'a mut [u8]),
    Device(Memory),
}

impl Lent<'_> {
    pub(super) fn is_on_gpu(&self) -> bool {
        matches!(self.place, Place::Device(_))
    }

    pub(super) fn destination(&mut self) -> Destination<'_> {
        match &mut self.place {
            Place::Host(bytes) => Destination::Host(bytes),
            Place::Device(memory) => Destination::Device(memory),
        }
    }
}

// A run that fails may leave any bytes behind, and not all of them are a `bool`.
impl Drop for Lent<'_> {
    fn drop(&mut self) {
        if let (DType::Bool, Place::Host(bytes)) = (self.dtype, &mut self.place) {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }
}

impl<'a> Buffers<'a> {
    /// No buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// These buffers and a slice.
    pub fn with<T: Element>(mut self, name: &'a str, buffer: &'a mut [T]) -> Self {
        let bytes = size_of_val(buffer);
        // SAFETY: elements have no padding, and any bytes are a valid one but for `bool`. Only a
        // run writes them, and it drops the `Lent`, which makes them valid again, before it returns.
        let place = Place::Host(unsafe { std::slice::from_raw_parts_mut(buffer.as_mut_ptr().cast(), bytes) });
        self.0.push((name, Lent { dtype: T::DTYPE, bytes, place }));
        self
    }

    /// These buffers and GPU memory at a multiple of 16. It waits for the work on `stream`, a
    /// `CUstream` or null. When the run returns, any stream may read the memory.
    ///
    /// # Safety
    /// `address` and `stream` must belong to the primary context of `device`. The memory must hold
    /// `elements` elements, and nothing else may use it, as an input either, until the run returns.
    pub unsafe fn with_cuda(
        self,
        name: &'a str,
        device: &Device,
        address: u64,
        dtype: DType,
        elements: usize,
        stream: *mut c_void,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { self.with_gpu_memory(name, device, address, dtype, elements, Some(stream)) }
    }

    /// As [`with_cuda`](Self::with_cuda), but with no wait, for [`Program::enqueue`](crate::Program::enqueue).
    ///
    /// # Safety
    /// `address` must belong to the primary context of `device`, and the memory must hold `elements` elements. The
    /// run must not have it as an input, and any other use of it must be ordered before or after the run.
    pub unsafe fn with_cuda_async(
        self,
        name: &'a str,
        device: &Device,
        address: u64,
        dtype: DType,
        elements: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { self.with_gpu_memory(name, device, address, dtype, elements, None) }
    }

    unsafe fn with_gpu_memory(
        mut self,
        name: &'a str,
        device: &Device,
        address: u64,
        dtype: DType,
        elements: usize,
        stream: Option<*mut c_void>,
    ) -> Result<Self> {
        let bytes = byte_count(dtype, &[elements])?;
        // SAFETY: both callers promise that the memory and any stream are this GPU's.
        let place = Place::Device(unsafe { device.borrow(address, bytes, PORT_ALIGNMENT, stream) }?);
        self.0.push((name, Lent { dtype, bytes, place }));
        Ok(self)
    }

    /// The buffers in the order of the outputs, each checked against its output.
    pub(super) fn ordered(
        mut self,
        ports: &[Port],
        shapes: &[SmallVec<[usize; 4]>],
        device: &Device,
    ) -> Result<Vec<Lent<'a>>> {
        let mut ordered = Vec::new();
        for (Port { name, dtype, .. }, shape) in ports.iter().zip(shapes) {
            let at = self.0.iter().position(|buffer| *buffer.0 == **name);
            let (_, lent) =
                self.0.swap_remove(at.ok_or_else(|| error!(Input, "the output {name:?} has no buffer"))?);
            ensure!(
                lent.dtype == *dtype,
                Input,
                "the buffer of {name:?} must hold {dtype}, not {}",
                lent.dtype
            );
            let is_elsewhere = matches!(&lent.place, Place::Device(memory) if memory.device() != *device);
            ensure!(!is_elsewhere, Input, "the buffer of {name:?} must be on the host or on {device}");
            check_filled(name, *dtype, shape, lent.bytes)?;
            ordered.push(lent);
        }
        let spare = self.0.first().map(|buffer| buffer.0);
        spare.map_or(Ok(ordered), |name| {
            Err(error!(Input, "the buffer {name:?} is spare; the outputs are {}", names(ports)))
        })
    }
}
