//! Data that depends on its seed alone.
#![allow(dead_code, reason = "each test program uses only some of this")]

use fusegraph::Tensor;

fn states(seed: u64) -> impl Iterator<Item = u64> {
    let next = |state: &u64| {
        Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407))
    };
    std::iter::successors(Some(seed), next).skip(1)
}

fn tensor(shape: &[usize], values: impl Iterator<Item = f32>) -> Tensor {
    Tensor::from_vec(values.take(shape.iter().product()).collect(), shape).unwrap()
}

/// Values in -1..1.
pub fn noise(shape: impl AsRef<[usize]>, seed: usize) -> Tensor {
    let states = states((seed as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1);
    tensor(shape.as_ref(), states.map(|state| (state >> 40) as f32 / (1 << 23) as f32 - 1.0))
}

/// Multiples of 1/16 in -1..1, seeded by the shape. Every precision holds them exactly, and `f32` their
/// sums of products.
pub fn data(shape: &[usize]) -> Tensor {
    let states = states(shape.iter().fold(1, |seed, &size| seed * 31 + size as u64));
    tensor(shape, states.map(|state| (state >> 59) as f32 / 16.0 - 1.0))
}
