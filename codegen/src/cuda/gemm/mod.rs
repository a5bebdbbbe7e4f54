//! Matmul and conv kernels: tiled implicit GEMM, GEMV and depthwise conv, and the packing of their weights.

mod cost;
pub(crate) mod depthwise;
pub(crate) mod gemv;
pub(crate) mod multistage;
pub(crate) mod packing;
pub(crate) mod problem;
#[cfg(test)]
mod tests;
pub(crate) mod warp_specialized;

use std::ops::RangeInclusive;

use super::config::{Config, Count, shortlist};
use super::hardware::Hardware;
use super::reduce;
use super::target::MmaKind;
use crate::ir::{Contract, Kernel, Role};

/// Up to this M, a GEMM runs as a GEMV.
const GEMV_ROWS: i64 = 2;

/// Every tiled configuration that multiplies with `mma`. A GEMM of small N has none, as its weights may be
/// packed for one thread per output.
pub(crate) fn tiles(kernel: &Kernel, contract: &Contract, hardware: Hardware, mma: MmaKind) -> Vec<Config> {
    match mma {
        _ if problem::is_small_n(kernel) => Vec::new(),
        MmaKind::Tma => warp_specialized::configs(kernel, contract, hardware),
        _ => multistage::configs(kernel, contract, hardware, mma),
    }
}

/// The default configurations, for parameters within `ranges`. `reduction` is the kernel's [GEMV form](gemv).
pub(crate) fn configs(
    [kernel, reduction]: [&Kernel; 2],
    contract: &Contract,
    hardware: Hardware,
    mma: MmaKind,
    ranges: &[RangeInclusive<i64>],
) -> Vec<Config> {
    if let Some(depthwise) = depthwise::configs(kernel, contract) {
        return depthwise;
    }
    let reductions = reduce::configs(reduction);
    if problem::is_small_n(kernel) {
        return reductions;
    }
    let rows = Count::points(kernel, &[Role::Row]);
    let mut configs: Vec<_> = reductions.into_iter().map(|config| config.up_to(&rows, GEMV_ROWS)).collect();
    let best = |mma| shortlist(kernel, ranges, &tiles(kernel, contract, hardware, mma));
    if mma == MmaKind::Tma {
        configs.extend(best(mma));
    }
    // Where TMA cannot load the operands, the multistage kernel takes over.
    configs.extend(best(mma.min(MmaKind::Wgmma)));
    configs
}
