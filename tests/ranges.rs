//! What the compiler does with the ranges of named sizes.

mod seeded;

use fusegraph::{DType, Device, Graph, Options};
use seeded::noise;

#[test]
fn a_size_with_one_value_is_a_constant_to_the_optimiser() {
    gpusim_harness::ensure_cuda();
    let graph = Graph::new();
    let (batch, length) = (graph.dim("batch"), graph.dim("length"));
    let x = graph.input("x", DType::F32, (batch, length));
    graph.output("y", x.sum(0) + graph.iota(length).cast(DType::F32).cumsum(0));
    graph.output("at", x.argmax(0));
    for device in [Device::cpu(), Device::cuda(0).unwrap()] {
        let fixed = Options::new().dim_range("batch", 1..=1).dim_range("length", 5..=5);
        let [general, fixed] =
            [Options::new(), fixed].map(|options| graph.compile(&device, options).unwrap());
        let kinds = |program: &fusegraph::Program| {
            program.explain().kernels.iter().map(|it| it.kind).collect::<Vec<_>>()
        };
        assert!(kinds(&general).contains(&"sweep") && kinds(&fixed).iter().all(|&kind| kind == "map"));
        assert_eq!((fixed.inputs(), fixed.outputs()), (general.inputs(), general.outputs()));
        assert!(fixed.verify([("x", noise([1, 5], 1))]).unwrap().is_none());
        assert!(fixed.run([("x", noise([2, 5], 1))]).is_err());
    }
}

#[test]
fn a_range_at_which_a_guard_always_fails_is_refused() {
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [graph.dim("n")]).reshape((2, 3)));
    let error = graph.compile(&Device::cpu(), Options::new().dim_range("n", 5..=5)).unwrap_err().to_string();
    assert!(error.contains("reshape") && error.contains("every size in the ranges"), "{error}");
}

#[test]
fn the_scheduler_reuses_memory_by_the_sizes_in_range() {
    let graph = Graph::new();
    let [a, b] = ["a", "b"].map(|name| graph.input(name, DType::F32, [graph.dim(name)]));
    let first = a.cumsum(0).cumsum(0).sum(0) + b.cumsum(0).cumsum(0).sum(0);
    graph.output("y", (b + first).cumsum(0).cumsum(0).sum(0) + (a + first).cumsum(0).cumsum(0).sum(0));
    let workspace = |options| {
        let explanation = graph.explain(&Device::cpu(), options).unwrap();
        explanation.at([("a", 1 << 20), ("b", 8)]).unwrap().memory.workspace
    };
    let ranged = workspace(Options::new().dim_range("a", 1 << 20..).dim_range("b", 1..=8));
    assert!(ranged <= workspace(Options::new()) && ranged < 9 << 20, "{ranged}");
}
