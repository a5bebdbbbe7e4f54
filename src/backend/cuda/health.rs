//! Which optional features each GPU may use: all but those that the user has disabled, and those that have
//! failed on it in this process.

use std::fmt;

use fusegraph_codegen::cuda::MmaKind;
use parking_lot::Mutex;

use super::settings::Settings;
use crate::device::cuda::Gpu;
use crate::error::{Error, ErrorKind, Result};

/// A feature that programs can do without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Switch {
    /// A family of tensor-core kernels. Turning one off turns off the faster ones too.
    Family(MmaKind),
    /// Programmatic dependent launch, between the nodes of a CUDA graph.
    Pdl,
    Graphs,
}

/// An error, and the family of the kernel that caused it. That is the plain one if no other is to blame.
pub(crate) struct Fault {
    pub family: MmaKind,
    pub error: Error,
}

static FAILURES: Mutex<Vec<(Gpu, Switch, Error)>> = Mutex::new(Vec::new());

impl Switch {
    pub const ALL: [Self; 5] = [
        Self::Family(MmaKind::Tma),
        Self::Family(MmaKind::Wgmma),
        Self::Family(MmaKind::Mma),
        Self::Pdl,
        Self::Graphs,
    ];

    /// Its word in `FUSEGRAPH_CUDA_DISABLE`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Family(family) => family.name(),
            Self::Pdl => "pdl",
            Self::Graphs => "graphs",
        }
    }

    pub fn is_on(self, gpu: Gpu) -> Result<bool> {
        Ok(!Settings::get()?.disabled.contains(&self) && self.failure(gpu).is_none())
    }

    /// Why it has been given up on `gpu`.
    pub fn failure(self, gpu: Gpu) -> Option<Error> {
        FAILURES.lock().iter().find(|it| (it.0, it.1) == (gpu, self)).map(|it| it.2.clone())
    }

    /// Turns the feature off after `error`, with a warning. Fails if doing without it cannot help: the cause is
    /// elsewhere, as a lack of memory is, or the GPU's context is lost.
    pub fn give_up(self, gpu: Gpu, error: Error) -> Result<()> {
        if !matches!(error.kind(), ErrorKind::Device | ErrorKind::Internal) {
            return Err(error);
        }
        let error =
            Error::new(ErrorKind::Device, format_args!("{self} failed on the {}: {error}", gpu.name()));
        if gpu.is_lost() {
            let advice = format_args!("FUSEGRAPH_CUDA_DISABLE={} does without them", self.name());
            return Err(Error::new(ErrorKind::Device, format_args!("{error}; {advice}")));
        }
        if self.failure(gpu).is_none() {
            tracing::warn!("{error}; going on without them");
            FAILURES.lock().push((gpu, self, error));
        }
        Ok(())
    }
}

impl fmt::Display for Switch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Family(family) => write!(f, "the {family} kernels"),
            Self::Pdl => f.pad("programmatic dependent launches"),
            Self::Graphs => f.pad("CUDA graphs"),
        }
    }
}

impl Fault {
    /// Blames errors on a family.
    pub fn of(family: MmaKind) -> impl Fn(Error) -> Self {
        move |error| Self { family, error }
    }

    /// [Gives up](Switch::give_up) on the family, unless it is the plain one, which nothing can replace.
    pub fn contain(self, gpu: Gpu) -> Result<()> {
        match self.family {
            MmaKind::Plain => Err(self.error),
            family => Switch::Family(family).give_up(gpu, self.error),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { family: MmaKind::Plain, error }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.error
    }
}

/// The fastest family that `gpu` may use, if it has it.
pub(crate) fn fastest_family(gpu: Gpu) -> Result<MmaKind> {
    let mut fastest = MmaKind::Plain;
    for family in [MmaKind::Mma, MmaKind::Wgmma, MmaKind::Tma] {
        if !Switch::Family(family).is_on(gpu)? {
            break;
        }
        fastest = family;
    }
    Ok(fastest)
}

/// An error if any family has failed on this GPU.
pub(crate) fn self_check_verdict(gpu: Gpu) -> Result<()> {
    MmaKind::Tma.and_slower().find_map(|family| Switch::Family(family).failure(gpu)).map_or(Ok(()), Err)
}
