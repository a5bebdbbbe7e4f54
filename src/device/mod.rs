//! Devices, and the memory and threads that belong to them.

mod accounting;
pub(crate) mod cuda;
mod file;
mod host;
mod locate;
mod pending;
pub(crate) mod threads;
mod weights;

use std::fmt;
use std::str::FromStr;

pub use accounting::PoolStats;
use cuda::{Gpu, GpuMemory};
pub(crate) use file::FileMemory;
pub(crate) use host::HostMemory;
pub(crate) use locate::Wanted;
pub(crate) use pending::InFlight;
pub(crate) use weights::{Arena, HostWeight, weight_on_gpu};

use crate::error::{Error, Result, bail, ensure, error};

/// Where a program runs and where a tensor lives.
///
/// ```
/// # use fusegraph::Device;
/// let device: Device = "cpu".parse()?;
/// assert_eq!(device, Device::cpu());
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device(pub(crate) DeviceKind);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum DeviceKind {
    Cpu,
    Cuda(Gpu),
    Reference,
}

/// How much memory a GPU has, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// What no process has allocated.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

impl Device {
    /// The [best GPU](Self::best_gpu) if there is one, and otherwise the CPU.
    pub fn best() -> Self {
        Self::best_gpu().unwrap_or_else(|why| {
            tracing::info!("using the CPU: {why}");
            Self::cpu()
        })
    }

    /// The first GPU that kernels can be compiled for. The error says why [`Device::best`] is the CPU.
    /// In a [`World`](crate::World) of several ranks, each starts with a GPU of its own.
    pub fn best_gpu() -> Result<Self> {
        let usable = |ordinal| {
            let gpu = Gpu::open(ordinal)?;
            gpu.compiler().map(|_| Self(DeviceKind::Cuda(gpu)))
        };
        usable(Gpu::preferred())
            .or_else(|why| (0..Gpu::count()?).find_map(|ordinal| usable(ordinal).ok()).ok_or(why))
    }

    /// The NVIDIA GPU with this number, counted from 0, or an error that says why it cannot be had.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Gpu::open(ordinal).map(|gpu| Self(DeviceKind::Cuda(gpu)))
    }

    /// The host's processor.
    pub fn cpu() -> Self {
        Self(DeviceKind::Cpu)
    }

    /// A slow, plain evaluator of the unoptimised graph that sums in `f64`, to check results against.
    pub fn reference() -> Self {
        Self(DeviceKind::Reference)
    }

    /// The CPU, and then each GPU that can be opened.
    pub fn list() -> Vec<Self> {
        let gpus = (0..Gpu::count().unwrap_or(0)).filter_map(|ordinal| Self::cuda(ordinal).ok());
        [Self::cpu()].into_iter().chain(gpus).collect()
    }

    /// What it is, for people: for a GPU, its model.
    pub fn name(&self) -> &str {
        match self.0 {
            DeviceKind::Cpu => "host processor",
            DeviceKind::Cuda(gpu) => gpu.name(),
            DeviceKind::Reference => "reference evaluator",
        }
    }

    /// A GPU's compute capability: `(9, 0)` for `sm_90`.
    pub fn compute_capability(&self) -> Option<(u32, u32)> {
        self.gpu().map(Gpu::capability)
    }

    /// A GPU's free and total memory. Other devices give an error.
    pub fn memory(&self) -> Result<DeviceMemory> {
        let gpu = self
            .gpu()
            .ok_or_else(|| error!(Input, "only a GPU reports its memory, and {self} is not one"))?;
        gpu.memory().map(|(free, total)| DeviceMemory { free, total })
    }

    pub(crate) fn gpu(&self) -> Option<Gpu> {
        if let DeviceKind::Cuda(gpu) = self.0 { Some(gpu) } else { None }
    }

    /// Memory of the caller's on this GPU, once the work on `stream` has ended, if there is one.
    ///
    /// # Safety
    /// As for [`Tensor::from_cuda`](crate::Tensor::from_cuda).
    pub(crate) unsafe fn borrow(
        &self,
        address: u64,
        bytes: usize,
        alignment: usize,
        stream: Option<*mut std::ffi::c_void>,
    ) -> Result<Memory> {
        let gpu = self.gpu().ok_or_else(|| error!(Input, "a CUDA pointer cannot be on {self}"))?;
        let is_usable = (address != 0 || bytes == 0) && address.is_multiple_of(alignment as u64);
        ensure!(is_usable, Input, "the CUDA pointer {address:#x} is null, or not a multiple of {alignment}");
        // SAFETY: the caller's promise.
        unsafe { GpuMemory::borrow(gpu, address, bytes, stream.map(<*mut _>::cast)) }.map(Memory::Cuda)
    }

    /// Memory on this device whose contents are unspecified.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Memory> {
        match self.gpu() {
            Some(gpu) => GpuMemory::allocate(gpu, bytes).map(Memory::Cuda),
            None => HostMemory::allocate(bytes).map(Memory::Host),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Parses `auto`, `cpu`, `cuda`, `cuda:N`, `reference`, or `cuda:` and a part of a GPU's name.
    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::best()),
            "cpu" => Ok(Self::cpu()),
            "reference" => Ok(Self::reference()),
            "cuda" => Self::cuda(Gpu::preferred()),
            _ => match text.strip_prefix("cuda:").map(|gpu| (gpu, gpu.parse())) {
                Some((_, Ok(ordinal))) => Self::cuda(ordinal),
                Some((part, _)) if part.contains(char::is_alphabetic) => {
                    let is_named = |device: &Self| {
                        device.gpu().is_some() && device.name().to_lowercase().contains(&part.to_lowercase())
                    };
                    Self::list()
                        .into_iter()
                        .find(is_named)
                        .ok_or_else(|| error!(Unavailable, "no GPU has {part:?} in its name"))
                }
                _ => bail!(Input, "unknown device {text:?}: expected auto, cpu, cuda, cuda:N or reference"),
            },
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            DeviceKind::Cpu => f.pad("cpu"),
            DeviceKind::Cuda(gpu) => f.pad(&format!("cuda:{}", gpu.ordinal())),
            DeviceKind::Reference => f.pad("reference"),
        }
    }
}

/// An allocation on some device.
pub(crate) enum Memory {
    Host(HostMemory),
    Cuda(GpuMemory),
    /// Host bytes that something else allocated, and that never change: a vector, or a whole file.
    Foreign(Box<dyn AsRef<[u8]> + Send + Sync>),
    /// Counts as the CPU's, but has to be read before it is used.
    File(FileMemory),
    /// The same, for any number of zeros. It takes no memory.
    Zeros,
    /// The same, for bytes that are computed whenever they are read.
    Deferred(Box<Reader>),
}

/// Fills a slice with the bytes from an offset on.
type Reader = dyn Fn(usize, &mut [u8]) -> Result<()> + Send + Sync;

impl Memory {
    pub fn device(&self) -> Device {
        match self {
            Self::Host(_) | Self::Foreign(_) | Self::File(_) | Self::Zeros | Self::Deferred(_) => {
                Device::cpu()
            }
            Self::Cuda(memory) => Device(DeviceKind::Cuda(memory.gpu())),
        }
    }

    /// The bytes, if the host can read them in place.
    pub fn host(&self) -> Option<&[u8]> {
        match self {
            Self::Host(memory) => Some(memory.bytes()),
            Self::Foreign(owner) => Some((**owner).as_ref()),
            Self::Cuda(_) | Self::File(_) | Self::Zeros | Self::Deferred(_) => None,
        }
    }

    /// Copies out the bytes from `offset` on.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        match self {
            Self::Host(memory) => target.copy_from_slice(&memory.bytes()[offset..][..target.len()]),
            Self::Foreign(owner) => target.copy_from_slice(&(**owner).as_ref()[offset..][..target.len()]),
            Self::Cuda(memory) => memory.read(offset, target)?,
            Self::File(memory) => memory.read(offset as u64, target)?,
            Self::Zeros => target.fill(0),
            Self::Deferred(read) => read(offset, target)?,
        }
        Ok(())
    }

    /// Overwrites the first bytes.
    pub fn write(&mut self, source: &[u8]) -> Result<()> {
        match self {
            Self::Host(memory) => memory.bytes_mut()[..source.len()].copy_from_slice(source),
            Self::Cuda(memory) => memory.write(0, source)?,
            Self::Foreign(_) | Self::File(_) | Self::Zeros | Self::Deferred(_) => {
                bail!(Internal, "read-only memory was to be written")
            }
        }
        Ok(())
    }
}
