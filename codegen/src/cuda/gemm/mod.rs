//! Matmul and conv kernels: tiled implicit GEMM, GEMV and depthwise conv, and the packing of their weights.

pub(crate) mod depthwise;
pub(crate) mod gemv;
pub(crate) mod multistage;
pub(crate) mod packing;
pub(crate) mod warp_specialized;
