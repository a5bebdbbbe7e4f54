//! A small graph with every primitive. `version-1.fgp` holds it, so what it computes must not change.

use fusegraph::{Conv, DType, Device, Graph, Options, Precision, Scan, Tensor};

use crate::data;

pub fn graph() -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("n"), 2, 6));
    let at = graph.input("at", DType::I64, [2]);
    let features = x.conv(data(&[3, 2, 3]), Conv::new().stride(2).pad(1)).relu();
    let scores = features.transpose(1, 2).matmul(data(&[3, 4]));
    graph.output("best", (scores + graph.iota(4).cast(DType::F32) / 1024.0).top_k(-1, 2).0.cumsum(1));

    let windows = x.pad(2, 1, 0, 0.5).windows(2, 2, 2, 1);
    let ramp = graph.iota(x.dim(0)).reshape((-1, 1, 1)).cast(DType::F32) / x.dim(0);
    let slopes = graph.grad((windows * windows).sum(..), [x])[0];
    graph.output("joined", graph.concat(2, [slopes.flip(2), x.less(0.0).select(x.abs(), ramp).take(2, at)]));

    let (last, _) =
        graph.scan(graph.constant(data(&[2, 6])), x, Scan::new(), |sum, row| (sum * 0.5 + row, ()));
    let (cache, runs) = (graph.state("cache", data(&[4, 6])), graph.state("runs", Tensor::scalar(0_i32)));
    let updated = cache.scatter_add(0, at.unsqueeze(1), last);
    graph.assign(cache, updated);
    graph.assign(runs, runs + 1);
    graph.output("seen", updated.max(0) + runs.cast(DType::F32));
    graph
}

pub fn runs() -> Vec<Vec<Tensor>> {
    let run = |n, at: [i64; 2]| vec![data(&[n, 2, 6]), Tensor::from_vec(at.into(), [2]).unwrap()];
    vec![run(1, [0, 3]), run(4, [2, 2]), run(4, [-1, 1]), run(4, [1, 0])]
}

#[test]
#[ignore = "it writes the file to commit for a new version of the format"]
fn write_a_file_of_the_present_version() {
    gpusim_harness::ensure_cuda();
    let program = graph().compile(&Device::cpu(), Options::new().targets(["sm_75"]).dim_range("n", 1..=4));
    program.unwrap().save(concat!(env!("CARGO_TARGET_TMPDIR"), "/sampler.fgp")).unwrap();
}

#[test]
#[ignore = "it writes the file to commit for a new version of the format"]
fn write_a_file_with_tensor_maps() {
    gpusim_harness::ensure_cuda();
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("n"), 16, 5, 4));
    let rows = graph.input("rows", DType::F16, (graph.dim("n") * 2, 16));
    graph.output("conv", x.relu().conv(data(&[8, 16, 3, 2]), Conv::new().stride([2, 1]).pad([1, 0])));
    graph.output("product", rows.slice(1, 8..).matmul(graph.constant(data(&[8, 8])).cast(DType::F16)));
    let options = Options::new().targets(["sm_90"]).precision(Precision::F16).dim_range("n", 2..=4);
    let program = graph.compile(&Device::cpu(), options).unwrap();
    program.save(concat!(env!("CARGO_TARGET_TMPDIR"), "/hopper.fgp")).unwrap();
}
