//! What the choice of tiles knows about a GPU: its size, and estimates of its speed.

use super::target::Target;

/// The GPU that kernels are chosen for. They give right results on any other of the same [`Target`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hardware {
    pub target: Target,
    pub sm_count: i64,
    pub shared_bytes_per_sm: i64,
    pub rates: Rates,
}

/// What one SM is estimated to do in a clock cycle. These come from published peaks, not from measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rates {
    /// Multiply-adds without tensor cores.
    pub(super) fma: i64,
    /// Multiply-adds of 16-bit operands into `f32`, with `mma.sync`.
    pub(super) mma: i64,
    /// Bytes from L2, while all SMs load at once.
    pub(super) l2_bytes: i64,
}

impl Hardware {
    /// The flagship of an architecture, given as the number in its name: 90 for `sm_90`.
    pub fn flagship(architecture: u32) -> Self {
        let (sm_count, shared_kib, fma, mma, l2_bytes) = match architecture {
            ..80 => (40, 64, 64, 512, 24),         // T4
            80 => (108, 164, 64, 1024, 32),        // A100
            87 => (16, 164, 128, 1024, 24),        // Jetson AGX Orin
            81..89 => (82, 100, 128, 256, 20),     // RTX 3090
            89 => (128, 100, 128, 256, 16),        // RTX 4090
            90..100 => (132, 228, 128, 1280, 47),  // H100 SXM
            100..110 => (148, 228, 128, 1024, 47), // B200
            110..120 => (20, 228, 128, 1024, 24),  // Jetson Thor
            121 => (48, 100, 128, 256, 16),        // GB10
            120.. => (170, 100, 128, 256, 16),     // RTX 5090
        };
        let (target, rates) = (Target::of(architecture), Rates { fma, mma, l2_bytes });
        Self { target, sm_count, shared_bytes_per_sm: 1024 * shared_kib, rates }
    }

    /// The shared memory that the GPU takes from each block for itself.
    fn reserved_bytes(self) -> i64 {
        if self.target.has_async_copies() { 1024 } else { 0 }
    }

    /// The shared memory that each block can have if `blocks` of them share an SM.
    pub(super) fn shared_budget(self, blocks: i64) -> i64 {
        (self.shared_bytes_per_sm / blocks - self.reserved_bytes()).min(self.target.shared_bytes().into())
    }

    /// How many blocks with this much shared memory fit on an SM.
    pub(super) fn blocks_that_fit(self, shared_bytes: i64) -> i64 {
        (self.shared_bytes_per_sm / (shared_bytes + self.reserved_bytes()).max(1)).max(1)
    }
}
