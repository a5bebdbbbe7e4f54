//! The CUDA back end against the reference, on a real GPU where there is one and else on the simulator.

mod attention;
mod cache;
mod containment;
mod enqueue;
mod environment;
mod faults;
mod gemm;
mod kernels;
#[path = "../planted/mod.rs"]
mod planted;
mod pointwise;
mod reduce;
mod runtime;
#[path = "../seeded/mod.rs"]
mod seeded;
mod tiles;
mod tma;
mod traffic;

use fusegraph::{DType, Device, Graph, Node, Options, Program, Tensor};
use seeded::data;

fn gpu() -> Device {
    gpusim_harness::ensure_cuda();
    Device::cuda(0).unwrap()
}

/// Asserts that floats are within `tolerance`, relative to their size or to 1, and all else is equal.
#[track_caller]
fn assert_close(name: &str, got: &Tensor, wanted: &Tensor, tolerance: f64) {
    assert_eq!((got.dtype(), got.shape()), (wanted.dtype(), wanted.shape()), "{name}");
    if !got.dtype().is_float() {
        let integers = |tensor: &Tensor| tensor.cast(DType::I64).unwrap().to_vec::<i64>().unwrap();
        return assert_eq!(integers(got), integers(wanted), "{name}");
    }
    let floats = |tensor: &Tensor| tensor.cast(DType::F64).unwrap().to_vec::<f64>().unwrap();
    for (at, (a, b)) in floats(got).into_iter().zip(floats(wanted)).enumerate() {
        let is_near = b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(1.0);
        assert!(is_near || a == b || a.is_nan() && b.is_nan(), "{name} {got:?} has {a} for {b} at {at}");
    }
}

/// A graph compiled for the GPU and for the reference.
struct Pair {
    program: Program,
    reference: Program,
    tolerance: f64,
}

impl Pair {
    fn new(graph: &Graph) -> Self {
        Self::with(graph, Options::new(), 2e-5)
    }

    fn with(graph: &Graph, options: Options, tolerance: f64) -> Self {
        let [program, reference] =
            [gpu(), Device::reference()].map(|it| graph.compile(&it, options.clone()).unwrap());
        Self { program, reference, tolerance }
    }

    /// Asserts that both give the same outputs for these inputs, which are in the graph's order.
    #[track_caller]
    fn check(&self, inputs: &[Tensor]) {
        let run = |program: &Program| {
            let names = program.inputs().iter().map(|port| port.name());
            program.run(names.zip(inputs).collect::<fusegraph::Inputs>()).unwrap()
        };
        for ((name, got), (_, wanted)) in run(&self.program).iter().zip(run(&self.reference).iter()) {
            assert_close(name, got, wanted, self.tolerance);
        }
        gpu().self_check().unwrap();
    }

    fn kinds(&self) -> Vec<&str> {
        self.program.explain().kernels.iter().map(|kernel| kernel.kind).collect()
    }
}

/// A graph whose inputs have fixed shapes, and the values of those inputs.
#[derive(Default)]
struct Case {
    graph: Graph,
    inputs: std::cell::RefCell<Vec<Tensor>>,
}

impl Case {
    fn given(&self, value: Tensor) -> Node<'_> {
        let mut inputs = self.inputs.borrow_mut();
        let node = self.graph.input(&format!("x{}", inputs.len()), value.dtype(), value.shape());
        inputs.push(value);
        node
    }

    fn input(&self, shape: &[usize]) -> Node<'_> {
        self.given(data(shape))
    }

    /// Adds an output named after the caller's line.
    #[track_caller]
    fn output(&self, node: Node<'_>) {
        let name = format!("output {} of {}", self.graph.outputs().len(), std::panic::Location::caller());
        self.graph.output(&name, node);
    }

    #[track_caller]
    fn check(&self) -> Pair {
        self.check_with(Options::new(), 2e-5)
    }

    #[track_caller]
    fn check_with(&self, options: Options, tolerance: f64) -> Pair {
        let pair = Pair::with(&self.graph, options, tolerance);
        pair.check(&self.inputs.borrow());
        pair
    }
}
