//! The ONNX importer. The standard's own cases of each operator are run by `tests/conformance/run`;
//! these are about files, named sizes, refusals, and the rules that those cases leave open.

mod cache;
mod control;
mod cut;
#[path = "../expect/mod.rs"]
#[expect(dead_code, reason = "models come with their inputs declared")]
mod expect;
mod files;
mod limits;
mod named;
mod operators;
mod random;
mod sizes;
mod vendor;
mod writer;

use fusegraph::Tensor;

/// 0, 1, 2 and so on.
fn counting(shape: &[usize]) -> Tensor {
    expect::tensor(shape, Vec::from_iter((0..shape.iter().product()).map(|index: usize| index as f32)))
}
