//! The classes of GPU that get different kernels, and the instructions that they multiply with.

use std::fmt;

use crate::Precision;

/// The instructions that a kernel multiplies with, from the slowest to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// No tensor cores.
    Plain,
    /// `mma.sync`, a warp at a time.
    Mma,
    /// `wgmma`, four warps at a time and asynchronously.
    Wgmma,
    /// `wgmma` on operands that the copy engine brings, which takes tensor maps as arguments.
    Tma,
}

impl Family {
    /// This family and then each slower one. A GPU that has a family for some precision has those too.
    pub fn and_slower(self) -> impl Iterator<Item = Self> {
        [Self::Tma, Self::Wgmma, Self::Mma, Self::Plain].into_iter().filter(move |&family| family <= self)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Plain => "plain",
            Self::Mma => "mma.sync",
            Self::Wgmma => "wgmma",
            Self::Tma => "wgmma and TMA",
        })
    }
}

/// What kernels may assume of the GPU that runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// sm_75: `mma.sync` on `f16` alone, and no asynchronous copies.
    Turing,
    /// sm_80 to sm_89, and everything after Hopper: `mma.sync` and `cp.async`.
    Portable,
    /// sm_90: `wgmma` and TMA too. Its code runs on no other architecture, earlier or later.
    Hopper,
}

impl Target {
    /// The target for an architecture, given as the number in its name: 90 for `sm_90`.
    pub fn of(architecture: u32) -> Self {
        match architecture {
            ..80 => Self::Turing,
            90 => Self::Hopper,
            _ => Self::Portable,
        }
    }

    /// What follows the architecture's number when a compiler is asked for it, as in `sm_90a`.
    pub fn suffix(self) -> &'static str {
        if self == Self::Hopper { "a" } else { "" }
    }

    /// The fastest family for a precision. `wgmma` would truncate to TensorFloat-32 instead of rounding.
    pub fn family(self, precision: Precision) -> Family {
        match (self, precision) {
            (_, Precision::F32) | (Self::Turing, Precision::TF32 | Precision::BF16) => Family::Plain,
            (Self::Hopper, Precision::F16 | Precision::BF16) => Family::Tma,
            _ => Family::Mma,
        }
    }

    /// Whether each kernel waits for those before it by itself, so that it may be launched before they end.
    pub fn overlaps_kernels(self) -> bool {
        self == Self::Hopper
    }

    /// The most shared memory that a block can have on every GPU of the class.
    pub fn shared_bytes(self) -> u32 {
        1024 * match self {
            Self::Turing => 64,
            Self::Portable => 99,
            Self::Hopper => 227,
        }
    }
}
