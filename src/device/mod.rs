//! Devices, and the memory and threads that belong to them.

mod host;

use std::fmt;
use std::str::FromStr;

pub(crate) use host::HostMemory;

use crate::error::{Error, Result, bail};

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
    Reference,
}

impl Device {
    /// The first GPU if it can be used, and otherwise the CPU.
    pub fn best() -> Self {
        Self::cpu()
    }

    /// The host's processor.
    pub fn cpu() -> Self {
        Self(DeviceKind::Cpu)
    }

    /// A slow, plain evaluator of the unoptimised graph that sums in `f64`, to check results against.
    pub fn reference() -> Self {
        Self(DeviceKind::Reference)
    }

    /// Memory on this device whose contents are unspecified.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Memory> {
        HostMemory::allocate(bytes).map(Memory::Host)
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Parses `auto`, `cpu`, `cuda`, `cuda:N` or `reference`.
    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::best()),
            "cpu" => Ok(Self::cpu()),
            "reference" => Ok(Self::reference()),
            _ => bail!(Input, "unknown device {text:?}: expected auto, cpu, cuda, cuda:N or reference"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            DeviceKind::Cpu => "cpu",
            DeviceKind::Reference => "reference",
        })
    }
}

/// An allocation on some device.
pub(crate) enum Memory {
    Host(HostMemory),
}

impl Memory {
    pub fn device(&self) -> Device {
        match self {
            Self::Host(_) => Device::cpu(),
        }
    }

    /// The bytes, if the host can read them in place.
    pub fn host(&self) -> Option<&[u8]> {
        match self {
            Self::Host(memory) => Some(memory.bytes()),
        }
    }

    /// Copies out the bytes from `offset` on.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        match self {
            Self::Host(memory) => target.copy_from_slice(&memory.bytes()[offset..][..target.len()]),
        }
        Ok(())
    }

    /// Overwrites the first bytes.
    pub fn write(&mut self, source: &[u8]) -> Result<()> {
        match self {
            Self::Host(memory) => memory.bytes_mut()[..source.len()].copy_from_slice(source),
        }
        Ok(())
    }
}
