//! Matmul and conv kernels: tiled implicit GEMM, GEMV and depthwise conv, and the packing of their weights.

pub(crate) mod blocks;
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
use crate::{DType, Precision};

/// Up to this M, a GEMM runs as a GEMV.
const GEMV_ROWS: i64 = 2;

/// Tiles multiply floats of up to 32 bits, and bytes. A GEMM of small N has none, as its weights may be
/// packed for one thread per output.
fn has_tiles(kernel: &Kernel, contract: &Contract) -> bool {
    !problem::is_small_n(kernel)
        && (contract.accumulator(&kernel.buffers) == DType::F32 || contract.precision == Precision::INT8)
}

/// Every tiled configuration that multiplies with `mma`.
pub(crate) fn tiles(kernel: &Kernel, contract: &Contract, hardware: Hardware, mma: MmaKind) -> Vec<Config> {
    match mma {
        _ if !has_tiles(kernel, contract) => Vec::new(),
        MmaKind::Tma if contract.encoding.is_some() => Vec::new(),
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
    let sums_floats = contract.accumulator(&kernel.buffers) == DType::F32;
    if let Some(depthwise) = sums_floats.then(|| depthwise::configs(kernel, contract)).flatten() {
        return depthwise;
    }
    let reductions = blocks::config(kernel, contract, hardware)
        .map_or_else(|| reduce::configs(reduction), |gemv| vec![gemv]);
    if !has_tiles(kernel, contract) {
        return reductions;
    }
    let rows = Count::points(kernel, &[Role::Row]);
    let mut configs: Vec<_> = reductions.into_iter().map(|config| config.up_to(&rows, GEMV_ROWS)).collect();
    let best = |mma| shortlist(kernel, ranges, &tiles(kernel, contract, hardware, mma));
    if mma == MmaKind::Tma && contract.encoding.is_none() {
        configs.extend(best(mma));
    }
    // Where TMA cannot load the operands, the multistage kernel takes over.
    configs.extend(best(mma.min(MmaKind::Wgmma)));
    configs
}
