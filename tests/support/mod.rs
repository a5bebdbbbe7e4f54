//! What the tests of the compiler share: seeded data, and comparison with the reference.

use fusegraph::{DType, Device, Graph, Node, Options, Program, Shape, Tensor};

/// Values in -1..1 that depend on the seed alone.
pub fn noise(shape: impl AsRef<[usize]>, seed: u64) -> Tensor {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let values = (0..shape.as_ref().iter().product()).map(|_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    });
    Tensor::from_vec(values.collect(), shape).unwrap()
}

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
