//! What GEMM and attention kernels share: tiles, operand loads, pipelines and epilogues.

pub(crate) mod epilogue;
pub(crate) mod operand;
pub(crate) mod tile;
pub(crate) mod tma;
pub(crate) mod warp_specialized;
