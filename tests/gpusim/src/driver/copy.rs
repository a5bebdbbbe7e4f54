//! Copies and memsets, and how far each makes the host wait.

use super::stream::Stream;
use super::work::{Segment, Work};
use super::{Current, Handle, in_context};
use crate::fault::{Result, Status, ensure};
use crate::machine::global::FIRST_ADDRESS;

const HOST_MEMORY: u32 = 1;

/// Copies in a stream, or else synchronously. Only some of a synchronous copy is sure to be done on
/// return: an upload from pageable memory, and a copy on the device, may still be under way.
fn transfer(current: &mut Current, segments: Vec<Segment>, stream: Option<Handle>) -> Result {
    let Some(&Segment { to, from, size }) = segments.first().filter(|segment| segment.size > 0) else {
        return Ok(());
    };
    let is_pinned = |address| current.context.is_pinned(address, size).unwrap_or(true);
    let (is_download, from_pinned, to_pinned) = (to < FIRST_ADDRESS, is_pinned(from), is_pinned(to));
    let queue = stream.unwrap_or(Stream::DEFAULT);
    if stream.is_none() && from < FIRST_ADDRESS {
        current.synchronize(queue)?;
    }
    current.submit(queue, Work::Copy(segments))?;
    let waits = if stream.is_none() { is_download || from_pinned } else { is_download && !to_pinned };
    if waits && current.stream(queue)?.capture.is_none() { current.synchronize(queue) } else { Ok(()) }
}

fn linear(to: u64, from: u64, size: usize, stream: Option<Handle>, on_device: [Option<bool>; 2]) -> Status {
    in_context(|current| {
        for (address, on_device) in [to, from].into_iter().zip(on_device) {
            let fits = size == 0 || on_device.is_none_or(|on_device| on_device == (address >= FIRST_ADDRESS));
            ensure!(fits, InvalidValue, "a copy's pointer {address:#x} is to the wrong kind of memory");
        }
        transfer(current, vec![Segment { to, from, size }], stream)
    })
}

macro_rules! copies {
    ($($synchronous:ident, $asynchronous:ident: $on_device:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $synchronous(to: u64, from: u64, size: usize) -> Status {
            linear(to, from, size, None, $on_device)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $asynchronous(to: u64, from: u64, size: usize, stream: Handle) -> Status {
            linear(to, from, size, Some(stream), $on_device)
        }
    )*};
}

copies! {
    cuMemcpy, cuMemcpyAsync: [None, None];
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: [Some(true), Some(false)];
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: [Some(false), Some(true)];
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: [Some(true), Some(true)];
}

/// One end of a `CUDA_MEMCPY3D`.
#[repr(C)]
#[derive(Default)]
struct End3d {
    origin: [u64; 3],
    level: u64,
    memory_type: u32,
    host: u64,
    device: u64,
    array_and_reserved: [u64; 2],
    pitch: u64,
    height: u64,
}

impl End3d {
    fn row(&self, y: u64, z: u64) -> u64 {
        let base = if self.memory_type == HOST_MEMORY { self.host } else { self.device };
        base + self.origin[0] + self.pitch * (self.origin[1] + y + self.height * (self.origin[2] + z))
    }
}

#[repr(C)]
pub struct Copy3d {
    from: End3d,
    to: End3d,
    extent: [u64; 3],
}

impl Copy3d {
    fn segments(&self) -> Result<Vec<Segment>> {
        let [width, height, depth] = self.extent;
        let fits = height * depth <= 1 || self.from.pitch.min(self.to.pitch) >= width;
        ensure!(fits, InvalidValue, "a copy's pitch is less than its width");
        let segment =
            |y, z| Segment { to: self.to.row(y, z), from: self.from.row(y, z), size: width as usize };
        Ok((0..depth).flat_map(|z| (0..height).map(move |y| segment(y, z))).collect())
    }

    /// # Safety
    /// Host pointers stay valid for as long as the work may run.
    pub(super) unsafe fn work(&self, _: &mut Current) -> Result<Work> {
        ensure!(!self.extent.contains(&0), InvalidValue, "a copy node is empty");
        self.segments().map(Work::Copy)
    }
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct End2d {
    origin: [u64; 2],
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: u64,
}

#[repr(C)]
struct Copy2d {
    from: End2d,
    to: End2d,
    extent: [u64; 2],
}

impl Copy2d {
    fn in_depth(&self) -> Copy3d {
        let end = |&End2d { origin: [x, y], memory_type, host, device, pitch, .. }| End3d {
            origin: [x, y, 0],
            memory_type,
            host,
            device,
            pitch,
            ..End3d::default()
        };
        Copy3d { from: end(&self.from), to: end(&self.to), extent: [self.extent[0], self.extent[1], 1] }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2D_v2(copy: &Copy2d) -> Status {
    in_context(|current| transfer(current, copy.in_depth().segments()?, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: &Copy2d, stream: Handle) -> Status {
    in_context(|current| transfer(current, copy.in_depth().segments()?, Some(stream)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy3D_v2(copy: &Copy3d) -> Status {
    in_context(|current| transfer(current, copy.segments()?, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy3DAsync_v2(copy: &Copy3d, stream: Handle) -> Status {
    in_context(|current| transfer(current, copy.segments()?, Some(stream)))
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub struct Memset {
    address: u64,
    pitch: u64,
    value: u32,
    element_bytes: u32,
    width: usize,
    height: u64,
}

impl Memset {
    fn fill(&self) -> Result<Work> {
        let element_bytes = self.element_bytes as usize;
        ensure!(matches!(element_bytes, 1 | 2 | 4), InvalidValue, "a memset's element has 1, 2 or 4 bytes");
        Ok(Work::Fill {
            rows: (0..self.height).map(|row| self.address + row * self.pitch).collect(),
            size: self.width * element_bytes,
            pattern: self.value.to_le_bytes()[..element_bytes].to_vec(),
        })
    }

    pub(super) fn work(&self, _: &mut Current) -> Result<Work> {
        ensure!(self.width > 0 && self.height > 0, InvalidValue, "a memset node is empty");
        self.fill()
    }
}

macro_rules! memsets {
    ($($type:ty: $linear:ident, $linear_in_stream:ident, $rows:ident, $rows_in_stream:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $rows_in_stream(
            address: u64, pitch: u64, value: $type, width: usize, height: u64, stream: Handle,
        ) -> Status {
            let memset = Memset { address, pitch, value: value.into(), element_bytes: <$type>::BITS / 8, width, height };
            in_context(|current| current.submit(stream, memset.fill()?))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $rows(address: u64, pitch: u64, value: $type, width: usize, height: u64) -> Status {
            $rows_in_stream(address, pitch, value, width, height, Stream::DEFAULT)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $linear_in_stream(address: u64, value: $type, count: usize, stream: Handle) -> Status {
            $rows_in_stream(address, 0, value, count, 1, stream)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $linear(address: u64, value: $type, count: usize) -> Status {
            $linear_in_stream(address, value, count, Stream::DEFAULT)
        }
    )*};
}

memsets! {
    u8: cuMemsetD8_v2, cuMemsetD8Async, cuMemsetD2D8_v2, cuMemsetD2D8Async;
    u16: cuMemsetD16_v2, cuMemsetD16Async, cuMemsetD2D16_v2, cuMemsetD2D16Async;
    u32: cuMemsetD32_v2, cuMemsetD32Async, cuMemsetD2D32_v2, cuMemsetD2D32Async;
}
