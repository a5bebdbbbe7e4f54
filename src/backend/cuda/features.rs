//! The GPU features that kernels rely on, each with the probes that try it and as little else as they can.

use fusegraph_codegen::cuda::{MmaKind, Probe, Problem, TileShape};

use super::health::fastest_family;
use super::self_check::{Waits, run_probes};
use crate::Precision::{self, BF16, F16, F32, INT8, TF32};
use crate::device::cuda::Gpu;
use crate::error::Result;

pub(crate) struct KernelFeature {
    pub name: &'static str,
    pub family: MmaKind,
    probes: Vec<Probe>,
}

const MATMUL: Problem = Problem::Matmul { transposed: [false; 2], is_small_k: false };

/// The features that `gpu` has, from the most basic. Those that several families have are tried in the fastest
/// that is not disabled.
pub(crate) fn kernel_features(gpu: Gpu) -> Result<Vec<KernelFeature>> {
    use MmaKind::{Mma, Plain, Tma, Wgmma};
    let target = gpu.hardware().target;
    let best = fastest_family(gpu)?.min(target.mma(F16));
    let precisions = |mma| [F16, BF16, TF32].map(|precision| probe(MATMUL, precision, mma, [128, 128]));
    let conv = |spatial_axes, is_one_image, is_small_k| {
        probe(Problem::Im2col { spatial_axes, is_one_image, is_small_k }, F16, Tma, [64, 64])
    };
    let small_k = Problem::Matmul { transposed: [false; 2], is_small_k: true };
    let transposed = Problem::Matmul { transposed: [true; 2], is_small_k: false };
    let attention = |head_size, rows| {
        let problem = Problem::Attention { head_size, transposed: [false, false, true], is_small_k: false };
        Probe { has_one_block: true, ..probe(problem, F16, best, [rows, head_size]) }
    };
    let persistent = |tile| Probe { has_one_block: true, ..probe(MATMUL, F16, Tma, tile) };
    let (mut ping_pong, mut split) = (persistent([128, 128]), probe(MATMUL, F16, best, [64, 64]));
    (ping_pong.tile.is_ping_pong, split.tile.splits) = (true, 2);

    let table = [
        ("plain", vec![probe(MATMUL, F32, Plain, [64, 64])]),
        ("mma.sync", precisions(Mma).into()),
        ("mma.sync-int8", vec![probe(MATMUL, INT8, Mma, [128, 128])]),
        ("wgmma", precisions(Wgmma).into()),
        ("tma-swizzle-128", vec![probe(MATMUL, F16, Tma, [64, 64])]),
        ("tma-swizzle-64", vec![probe(small_k, F16, Tma, [64, 64])]),
        ("im2col-one-image", vec![conv(2, true, false)]),
        ("im2col-several-images", vec![conv(1, false, false), conv(2, false, true), conv(3, false, false)]),
        ("transposed-operands", [64, 32].map(|columns| probe(transposed, F16, best, [64, columns])).into()),
        ("second-tile", vec![persistent([64, 64])]),
        ("both-consumers", vec![persistent([128, 256]), ping_pong]),
        ("split-k", vec![split]),
        ("attention", vec![attention(32, 64), attention(64, 128), attention(128, 128)]),
    ];
    let feature = |(name, mut probes): (&'static str, Vec<Probe>)| {
        probes.retain(|probe| probe.tile.mma <= target.mma(probe.precision));
        Some(KernelFeature { name, family: probes.first()?.tile.mma, probes })
    };
    Ok(table.into_iter().filter_map(feature).collect())
}

fn probe(problem: Problem, precision: Precision, mma: MmaKind, [rows, columns]: [i64; 2]) -> Probe {
    let tile = TileShape { mma, rows, columns, is_ping_pong: false, splits: 1 };
    Probe { problem, precision, tile, has_one_block: false }
}

impl KernelFeature {
    /// Runs the probes as the self-check does, and then with the waits that programs have, which may hang.
    pub fn check(&self, gpu: Gpu) -> Result<()> {
        run_probes(gpu, &self.probes, Waits::Bounded)?;
        if self.family == MmaKind::Tma {
            run_probes(gpu, &self.probes, Waits::Unbounded)?;
        }
        Ok(())
    }
}
