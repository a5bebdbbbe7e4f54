//! The classes of GPU that get different kernels.

/// What kernels may assume of the GPU that runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// sm_75: `mma.sync` on `f16` alone, and no asynchronous copies.
    Turing,
    /// sm_80 to sm_89, and everything after Hopper: `mma.sync` and `cp.async`.
    Portable,
    /// sm_90: `wgmma` too. Its code runs on no other architecture, earlier or later.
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

    /// The most shared memory that a block can have on every GPU of the class.
    pub fn shared_bytes(self) -> u32 {
        1024 * match self {
            Self::Turing => 64,
            Self::Portable => 99,
            Self::Hopper => 227,
        }
    }
}
