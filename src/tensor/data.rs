//! `Tensor`: immutable row-major data on some device.

use std::fmt;
use std::sync::Arc;

use ndarray::{ArrayBase, ArrayD, ArrayViewD, Data, Dimension};
use smallvec::SmallVec;

use super::{DType, Element, Number, Sealed, with_element};
use crate::device::{Device, HostMemory, Memory};
use crate::error::{Result, ensure, error};

/// An immutable array of one element type, on any device. Cloning it shares the data.
///
/// ```
/// # use fusegraph::Tensor;
/// let tensor = Tensor::from_vec(vec![1.0_f32, 2.0, 3.0, 4.0], [2, 2])?;
/// assert_eq!(tensor.to_array::<f32>()?[[1, 0]], 3.0);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
    storage: Arc<Memory>,
    /// Where the elements start in `storage`, in bytes. Always aligned for `dtype`.
    offset: usize,
}

/// Where a tensor's elements are.
#[derive(Clone, Copy)]
pub(crate) enum Location<'a> {
    /// Aligned for the element type, and no more.
    Host(&'a [u8]),
    /// Memory that the host cannot read in place, and an offset into it in bytes.
    Device(&'a Memory, usize),
}

/// The storage, the offset, the type and the number of elements.
pub(crate) type DataIdentity = (usize, usize, DType, usize);

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// The bytes that a tensor of this type and shape takes.
pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    // Zeros are left out, as ndarray also limits the other axes of an empty array.
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    let bytes = bytes.filter(|&bytes| bytes <= isize::MAX as usize);
    let bytes = bytes.ok_or_else(|| error!(OutOfMemory, "a tensor of {dtype}{shape:?} is too large"))?;
    Ok(if shape.contains(&0) { 0 } else { bytes })
}

impl Tensor {
    /// Takes over a vector of elements in row-major order, with no copy.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: impl AsRef<[usize]>) -> Result<Self> {
        let (shape, count) = (shape.as_ref(), elements.len());
        let fits = byte_count(T::DTYPE, shape).is_ok_and(|bytes| bytes == size_of_val(&elements[..]));
        ensure!(fits, Input, "{count} elements do not fill the shape {shape:?}");
        Ok(Self::from_memory(T::DTYPE, shape, Memory::Foreign(Box::new(Elements(elements)))))
    }

    /// A tensor whose element at each position is what `element` gives for it.
    pub fn from_fn<T: Element>(
        shape: impl AsRef<[usize]>,
        mut element: impl FnMut(&[usize]) -> T,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        byte_count(T::DTYPE, shape)?;
        let elements =
            ndarray::indices(shape).into_iter().map(|position| element(position.slice()).to_number());
        Self::from_numbers(T::DTYPE, shape, elements)
    }

    /// A tensor with no axes and one element.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_memory(T::DTYPE, &[], Memory::Foreign(Box::new(Elements(vec![value]))))
    }

    /// A tensor over row-major GPU memory of the caller's, with no copy. It waits for the work on
    /// `stream`, a `CUstream` or null, which is what may still be writing the memory.
    ///
    /// # Safety
    /// `address` and `stream` must belong to the primary context of `device`, which is the one that
    /// the CUDA runtime uses. The memory must hold the whole tensor, and stay allocated and unchanged
    /// for as long as this tensor, a clone of it, or a session that took it as a state lives.
    pub unsafe fn from_cuda(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        stream: *mut std::ffi::c_void,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        // SAFETY: the caller's promise.
        let memory =
            unsafe { device.borrow(address, byte_count(dtype, shape)?, dtype.size(), Some(stream)) }?;
        Ok(Self::from_memory(dtype, shape, memory))
    }

    /// As [`from_cuda`](Self::from_cuda), but with no wait, for an input of [`Program::enqueue`](crate::Program::enqueue).
    ///
    /// # Safety
    /// `address` must belong to the primary context of `device`. The memory must hold the whole tensor. Whenever the
    /// tensor is used, the memory must be allocated, and the work that writes it must be ordered before that use.
    pub unsafe fn from_cuda_async(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        // SAFETY: the caller promises that the memory is this GPU's, and large enough.
        let memory = unsafe { device.borrow(address, byte_count(dtype, shape)?, dtype.size(), None) }?;
        Ok(Self::from_memory(dtype, shape, memory))
    }

    /// The `CUdeviceptr` of a tensor on a GPU. It may be read, on any stream, while the tensor lives.
    pub fn cuda_address(&self) -> Option<u64> {
        match self.location() {
            Location::Device(Memory::Cuda(memory), offset) => Some(memory.address() + offset as u64),
            _ => None,
        }
    }

    /// A vector of `U8` over bytes that never move or change.
    pub(crate) fn over_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::from_memory(DType::U8, &[bytes.as_ref().len()], Memory::Foreign(Box::new(bytes)))
    }

    /// The elements that start `offset` bytes into this tensor. They are copied only if they are not
    /// aligned, or are of a type that some bytes are no value of.
    pub(crate) fn part(&self, offset: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        let length = byte_count(dtype, shape)
            .ok()
            .filter(|&it| offset <= self.byte_len() && it <= self.byte_len() - offset);
        let length =
            length.ok_or_else(|| error!(Format, "{dtype}{shape:?} at byte {offset} is past the end"))?;
        let bytes = Self {
            dtype: DType::U8,
            shape: [length][..].into(),
            offset: self.offset + offset,
            ..self.clone()
        };
        let is_misaligned =
            matches!(bytes.location(), Location::Host(it) if it.as_ptr().addr() % dtype.size() != 0);
        if is_misaligned || dtype == DType::Bool {
            return Self::from_bytes(dtype, shape, bytes.to_host()?.bytes()?);
        }
        Ok(Self { dtype, shape: shape.into(), ..bytes })
    }

    /// Wraps memory that holds at least this many valid elements.
    pub(crate) fn from_memory(dtype: DType, shape: &[usize], memory: Memory) -> Self {
        Self { dtype, shape: shape.into(), storage: Arc::new(memory), offset: 0 }
    }

    /// A [lazy](Self::is_lazy) tensor of zeros.
    pub(crate) fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        byte_count(dtype, shape).map(|_| Self::from_memory(dtype, shape, Memory::Zeros))
    }

    /// A [lazy](Self::is_lazy) tensor whose bytes, all of them, `fill` writes each time that it is read.
    pub(crate) fn filled_later(
        dtype: DType,
        shape: &[usize],
        fill: impl Fn(&mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let length = byte_count(dtype, shape)?;
        let read = move |offset: usize, target: &mut [u8]| match target.len() == length {
            true => fill(target),
            false => Self::build(DType::U8, &[length], &fill)?
                .part(offset, DType::U8, &[target.len()])?
                .read(target),
        };
        Ok(Self::from_memory(dtype, shape, Memory::Deferred(Box::new(read))))
    }

    pub(crate) fn is_in_file(&self) -> bool {
        matches!(*self.storage, Memory::File(_))
    }

    pub(crate) fn is_zeros(&self) -> bool {
        matches!(*self.storage, Memory::Zeros)
    }

    /// A host tensor whose bytes, all of them, `fill` writes.
    pub(crate) fn build(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let mut memory = HostMemory::allocate(byte_count(dtype, shape)?)?;
        fill(memory.bytes_mut())?;
        if dtype == DType::Bool {
            memory.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(Self::from_memory(dtype, shape, Memory::Host(memory)))
    }

    /// Copies elements from their bytes, in the host's byte order and at any alignment.
    pub(crate) fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let (have, need) = (bytes.len(), byte_count(dtype, shape)?);
        ensure!(have == need, Format, "{dtype}{shape:?} takes {need} bytes, but there are {have}");
        Self::build(dtype, shape, |target| {
            target.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// A host tensor of `numbers`, each cast to `dtype`. There must be enough to fill it.
    pub(crate) fn from_numbers(
        dtype: DType,
        shape: &[usize],
        numbers: impl IntoIterator<Item = Number>,
    ) -> Result<Self> {
        with_element!(dtype, T => Self::from_elements(shape, numbers.into_iter().map(T::from_number)))
    }

    /// A host tensor of `elements`. There must be enough to fill it.
    pub(crate) fn from_elements<T: Element>(
        shape: &[usize],
        elements: impl Iterator<Item = T>,
    ) -> Result<Self> {
        Self::build(T::DTYPE, shape, |bytes| {
            for (target, element) in bytes.chunks_exact_mut(size_of::<T>()).zip(elements) {
                target.copy_from_slice(bytemuck::bytes_of(&element));
            }
            Ok(())
        })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The device that holds the data.
    pub fn device(&self) -> Device {
        self.storage.device()
    }

    /// The same data in another shape with as many elements. Nothing is copied.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let fits = byte_count(self.dtype, shape).is_ok_and(|bytes| bytes == self.byte_len());
        ensure!(fits, Input, "cannot reshape {:?} to {shape:?}", self.shape);
        Ok(Self { shape: shape.into(), ..self.clone() })
    }

    /// This tensor on `device`. It is copied only if it is elsewhere.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if self.device() == *device && !self.is_lazy() { Ok(self.clone()) } else { self.copy_to(device) }
    }

    /// A copy on `device` that shares nothing with this tensor.
    pub fn copy_to(&self, device: &Device) -> Result<Self> {
        if self.is_zeros() && *device == Device::cpu() {
            return Ok(Self::from_memory(
                self.dtype,
                &self.shape,
                Memory::Host(HostMemory::zeros(self.byte_len())?),
            ));
        }
        let mut memory = device.allocate(self.byte_len())?;
        match (self.location(), &mut memory) {
            (Location::Host(bytes), memory) => memory.write(bytes)?,
            (Location::Device(..), Memory::Host(host)) => self.read(host.bytes_mut())?,
            (Location::Device(..), memory) => memory.write(self.to_host()?.bytes()?)?,
        }
        Ok(Self::from_memory(self.dtype, &self.shape, memory))
    }

    /// Copies its bytes, from wherever they are.
    pub(crate) fn read(&self, target: &mut [u8]) -> Result<()> {
        match self.location() {
            Location::Host(bytes) => target.copy_from_slice(bytes),
            Location::Device(memory, offset) => memory.read(offset, target)?,
        }
        Ok(())
    }

    /// Whether it takes no memory until [`to_host`](Self::to_host) reads it: it is in a file, is all zeros,
    /// or is yet to be computed.
    /// Users never see one.
    pub(crate) fn is_lazy(&self) -> bool {
        matches!(*self.storage, Memory::File(_) | Memory::Zeros | Memory::Deferred(_))
    }

    pub(crate) fn to_host(&self) -> Result<Self> {
        self.to_device(&Device::cpu())
    }

    /// Borrows the elements of a tensor on the host, in row-major order.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        ensure!(self.dtype == T::DTYPE, Input, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        match self.bytes()? {
            [] => Ok(&[]),
            bytes => bytemuck::checked::try_cast_slice(bytes)
                .map_err(|why| error!(Internal, "a tensor's bytes are not {}: {why}", self.dtype)),
        }
    }

    /// Borrows a tensor on the host as an array.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?).map_err(|why| error!(Internal, "{why}"))
    }

    /// Copies the elements, from any device, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(self.to_host()?.as_slice()?.to_vec())
    }

    /// Copies the elements, from any device, into an array.
    pub fn to_array<T: Element>(&self) -> Result<ArrayD<T>> {
        Ok(self.to_host()?.view()?.to_owned())
    }

    /// The element of a tensor that has exactly one.
    pub fn item<T: Element>(&self) -> Result<T> {
        ensure!(self.elements() == 1, Input, "a tensor of shape {:?} is not a single item", self.shape);
        Ok(self.to_host()?.as_slice()?[0])
    }

    /// A host tensor with each element converted as [`Node::cast`](crate::Node::cast) does.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        let host = self.to_host()?;
        if dtype == self.dtype {
            return Ok(host);
        }
        Self::from_numbers(dtype, &self.shape, host.numbers()?)
    }

    /// The elements of a tensor on the host, whatever their type.
    pub(crate) fn numbers(&self) -> Result<Box<dyn Iterator<Item = Number> + '_>> {
        with_element!(self.dtype, T => Ok(Box::new(self.as_slice::<T>()?.iter().map(|x| x.to_number()))))
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    pub(crate) fn location(&self) -> Location<'_> {
        match self.storage.host() {
            Some(bytes) => Location::Host(&bytes[self.offset..][..self.byte_len()]),
            None => Location::Device(&self.storage, self.offset),
        }
    }

    /// The bytes of a tensor on the host.
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        match self.location() {
            Location::Host(bytes) => Ok(bytes),
            Location::Device(..) if self.is_lazy() => Err(error!(Internal, "a weight has not been read")),
            Location::Device(..) => {
                Err(error!(Input, "the tensor is on {}: copy it with `to_vec` or `to_device`", self.device()))
            }
        }
    }

    /// Makes this the only handle to its memory, on `device`, by a copy if need be.
    pub(crate) fn make_unique(&mut self, device: &Device) -> Result<()> {
        let is_own = match Arc::get_mut(&mut self.storage) {
            Some(Memory::Cuda(memory)) => !memory.is_borrowed(),
            storage => matches!(storage, Some(Memory::Host(_))),
        };
        if !is_own || self.device() != *device {
            *self = self.copy_to(device)?;
        }
        Ok(())
    }

    /// The memory, if this is the only handle to it.
    pub(crate) fn into_memory(self) -> Option<Memory> {
        Arc::into_inner(self.storage)
    }

    /// A key that is equal for live tensors that are the same data, in any shape.
    pub(crate) fn data_identity(&self) -> DataIdentity {
        (Arc::as_ptr(&self.storage).addr(), self.offset, self.dtype, self.elements())
    }

    /// A key that is equal for live tensors that are the same data in the same shape.
    pub(crate) fn identity(&self) -> (usize, usize, DType, &[usize]) {
        (Arc::as_ptr(&self.storage).addr(), self.offset, self.dtype, &self.shape)
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> From<ArrayBase<S, D>> for Tensor {
    /// Takes over an owned array in row-major order with no copy, and copies any other.
    fn from(array: ArrayBase<S, D>) -> Self {
        if !array.is_standard_layout() {
            return Self::from(&array);
        }
        let shape = array.raw_dim();
        let (elements, first) = array.into_owned().into_raw_vec_and_offset();
        let tensor =
            Self::from_memory(T::DTYPE, shape.slice(), Memory::Foreign(Box::new(Elements(elements))));
        Self { offset: first.unwrap_or(0) * size_of::<T>(), ..tensor }
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Tensor {
    fn from(array: &ArrayBase<S, D>) -> Self {
        let elements = Elements(array.iter().copied().collect());
        Self::from_memory(T::DTYPE, array.shape(), Memory::Foreign(Box::new(elements)))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}{:?} on {})", self.dtype, self.shape, self.device())
    }
}

impl fmt::Display for Tensor {
    /// The elements, as ndarray prints them: a large tensor has its middle left out, unless the format is `{:#}`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        with_element!(self.dtype, T => match self.to_array::<T>() {
            Ok(array) => fmt::Display::fmt(&array, f),
            Err(error) => write!(f, "{self:?}, which cannot be read: {error}"),
        })
    }
}

impl From<&Tensor> for Tensor {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone()
    }
}
