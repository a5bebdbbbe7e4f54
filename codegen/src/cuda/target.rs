//! The classes of GPU that get different kernels, and the instructions that they multiply with.

use std::fmt;

use crate::Precision;

/// The kind of instruction that a kernel multiplies with, from the slowest to the fastest. The kernels of one
/// kind are called a family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MmaKind {
    /// SIMT: FMA, with no tensor cores.
    Plain,
    /// `mma.sync`, a warp at a time.
    Mma,
    /// `wgmma`, four warps at a time and asynchronously.
    Wgmma,
    /// `wgmma` on operands that TMA loads. The kernel takes tensor maps as arguments.
    Tma,
}

impl MmaKind {
    /// One lower-case word, as in the names of tiles.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Mma => "mma",
            Self::Wgmma => "wgmma",
            Self::Tma => "tma",
        }
    }

    /// The fastest kind that some PTX uses.
    pub fn in_ptx(ptx: &str) -> Self {
        let opcodes =
            [(Self::Tma, "cp.async.bulk.tensor"), (Self::Wgmma, "wgmma.mma_async"), (Self::Mma, "mma.sync")];
        opcodes.into_iter().find(|(_, opcode)| ptx.contains(opcode)).map_or(Self::Plain, |(kind, _)| kind)
    }

    /// This kind and then each slower one. A GPU that has a kind for some precision has those too.
    pub fn and_slower(self) -> impl Iterator<Item = Self> {
        [Self::Tma, Self::Wgmma, Self::Mma, Self::Plain].into_iter().filter(move |&mma| mma <= self)
    }
}

impl fmt::Display for MmaKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Plain => "plain",
            Self::Mma => "mma.sync",
            Self::Wgmma => "wgmma",
            Self::Tma => "TMA",
        })
    }
}

/// What kernels may assume of the GPU that runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// sm_75: `mma.sync` on `f16` alone, and no asynchronous copies.
    Turing,
    /// Ampere-class: sm_80 to sm_89, and everything after Hopper: `mma.sync` and `cp.async`.
    Ampere,
    /// sm_90: `wgmma` and TMA too. Its code runs on no other architecture, earlier or later.
    Hopper,
}

impl Target {
    /// The target for an architecture, given as the number in its name: 90 for `sm_90`.
    pub fn of(architecture: u32) -> Self {
        match architecture {
            ..80 => Self::Turing,
            90 => Self::Hopper,
            _ => Self::Ampere,
        }
    }

    /// What follows the architecture's number when a compiler is asked for it, as in `sm_90a`.
    pub fn suffix(self) -> &'static str {
        if self == Self::Hopper { "a" } else { "" }
    }

    /// The fastest instruction for a precision. `wgmma` truncates to TensorFloat-32, so those operands
    /// are rounded on their way through registers, and are not loaded by TMA.
    pub fn mma(self, precision: Precision) -> MmaKind {
        match (self, precision) {
            (_, Precision::F32) | (Self::Turing, Precision::TF32 | Precision::BF16 | Precision::INT8) => {
                MmaKind::Plain
            }
            (Self::Hopper, Precision::F16 | Precision::BF16) => MmaKind::Tma,
            (Self::Hopper, Precision::TF32) => MmaKind::Wgmma,
            _ => MmaKind::Mma,
        }
    }

    /// Whether kernels support programmatic dependent launch (PDL): each waits for its predecessors itself,
    /// so it may be launched before they end.
    pub fn supports_pdl(self) -> bool {
        self == Self::Hopper
    }

    /// Whether it has `cp.async`.
    pub(super) fn has_async_copies(self) -> bool {
        self != Self::Turing
    }

    /// The maximum shared memory per block that every GPU of the class has.
    pub fn shared_bytes(self) -> u32 {
        1024 * match self {
            Self::Turing => 64,
            Self::Ampere => 99,
            Self::Hopper => 227,
        }
    }
}
