//! What the tests of the compiler share: seeded data, and comparison with the reference.

#[path = "../seeded/mod.rs"]
mod seeded;

use fusegraph::{DType, Device, Graph, Node, Options, Program, Shape};
pub use seeded::noise;

pub fn input<'g>(graph: &'g Graph, name: &str, shape: impl Into<Shape>) -> Node<'g> {
    graph.input(name, DType::F32, shape)
}

/// The CPU, and a GPU or its simulator.
pub fn devices() -> [Device; 2] {
    gpusim_harness::ensure_cuda();
    [Device::cpu(), Device::cuda(0).unwrap()]
}

/// Checks a graph of `F32` inputs against the reference on every device, with each named size 5.
/// Returns the CUDA program.
#[track_caller]
pub fn verified(graph: &Graph) -> Program {
    let ports = graph.inputs();
    let values = (1..).zip(&ports).map(|(seed, port)| {
        let shape: Vec<usize> = port.shape().iter().map(|size| size.known().unwrap_or(5) as usize).collect();
        (port.name(), noise(shape, seed))
    });
    let inputs: fusegraph::Inputs<'_> = values.collect();
    let programs = devices().map(|device| {
        if let Some(difference) = graph.verify(&device, Options::new(), inputs.clone()).unwrap() {
            panic!("on {device}, {difference}");
        }
        graph.compile(&device, Options::new()).unwrap()
    });
    let [cpu, cuda] = programs;
    assert_eq!(cpu.explain().kernels.len(), cuda.explain().kernels.len());
    cuda
}
