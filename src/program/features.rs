//! A GPU's features, tried one at a time, as `fusegraph devices --check` does.

use super::Options;
use crate::Precision;
use crate::backend::cuda::{Switch, fastest_family, kernel_features};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::graph::Graph;
use crate::tensor::{DType, Tensor};

const REPLAY: &str = "graph-replay";
/// A run is recorded the second time, for two sets of buffers. Later ones update a graph.
const REPLAY_RUNS: usize = 8;

/// Something that fusegraph's kernels need of a GPU and its driver, as [`Device::features`] lists it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuFeature {
    /// What [`Device::check_feature`] takes, such as `wgmma` or `split-k`.
    pub name: &'static str,
    /// The word in `FUSEGRAPH_CUDA_DISABLE` that makes programs do without it, if they can.
    pub switch: Option<&'static str>,
    /// Whether programs do without it now, because it is disabled or has failed.
    pub is_disabled: bool,
}

impl Device {
    /// This GPU's features, from the most basic. Other devices have none.
    pub fn features(&self) -> Result<Vec<GpuFeature>> {
        let Some(gpu) = self.gpu() else { return Ok(Vec::new()) };
        let (fastest, mut features) = (fastest_family(gpu)?, Vec::new());
        for feature in kernel_features(gpu)? {
            let switch = Switch::ALL.into_iter().find(|&it| it == Switch::Family(feature.family));
            let is_disabled = feature.family > fastest;
            features.push(GpuFeature { name: feature.name, switch: switch.map(Switch::name), is_disabled });
        }
        let (switch, is_disabled) = (Some(Switch::Graphs.name()), !Switch::Graphs.is_on(gpu)?);
        features.push(GpuFeature { name: REPLAY, switch, is_disabled });
        Ok(features)
    }

    /// Tries a [feature](Self::features) on small problems, and compares with the CPU. It needs NVRTC.
    ///
    /// A feature that is broken may hang, or cost the process its GPU, so call this in a process of its own.
    pub fn check_feature(&self, name: &str) -> Result<()> {
        let unknown = || error!(Input, "{self} has no feature {name:?}");
        let gpu = self.gpu().ok_or_else(unknown)?;
        if name == REPLAY {
            check_replay(self)?;
            return [Switch::Graphs, Switch::Pdl]
                .into_iter()
                .find_map(|it| it.failure(gpu))
                .map_or(Ok(()), Err);
        }
        kernel_features(gpu)?.iter().find(|feature| feature.name == name).ok_or_else(unknown)?.check(gpu)
    }
}

/// Runs two matmuls again and again, on fresh data in buffers that have moved. Every value is a small whole
/// number, so the results are exact.
fn check_replay(device: &Device) -> Result<()> {
    let signs = |rows: usize, seed: usize| {
        let sign = |place: usize| ((place * (place + seed) + seed) % 251 % 3) as f32 - 1.0;
        Tensor::from_vec((0..rows * 64).map(sign).collect(), [rows, 64])
    };
    let graph = Graph::new();
    graph.output(
        "y",
        graph.input("x", DType::F32, [136, 64]).matmul(signs(64, 1)?).relu().matmul(signs(64, 2)?),
    );
    let options = Options::new().precision(Precision::F16);
    let (program, on_cpu) =
        (graph.compile(device, options.clone())?, graph.compile(&Device::cpu(), options)?);
    let mut kept = Vec::new();
    for run in 1..=REPLAY_RUNS {
        let x = signs(136, 2 + run)?;
        let uploaded = x.to_device(device)?;
        let (got, wanted) = (program.run([("x", &uploaded)])?, on_cpu.run([("x", &x)])?);
        let is_right = got.get("y")?.to_vec::<f32>()? == wanted.get("y")?.to_vec::<f32>()?;
        ensure!(is_right, Device, "run {run} of {REPLAY_RUNS} differs from the CPU's");
        kept.push((uploaded, got));
    }
    Ok(())
}
