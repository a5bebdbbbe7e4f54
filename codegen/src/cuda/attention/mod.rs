//! Fused attention kernels, which never store the matrix of scores.

pub(crate) mod multistage;
mod score;
pub(crate) mod warp_specialized;
