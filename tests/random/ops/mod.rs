//! The ops that random graphs are made of. Each applies itself to a value with random arguments and
//! works out the result's bounds and slope, or declines if the value does not suit it.

mod axes;
mod control;
mod elementwise;
mod layers;
mod loops;
mod norms;
mod training;

use fusegraph::DType;
pub use training::{assign_states, gradient};

use crate::generator::{Generator, Value};

pub type Op = for<'g> fn(&mut Generator<'g>, Value<'g>) -> Option<Value<'g>>;

/// Each op, with how often it is tried.
pub const OPS: [(usize, Op); 36] = [
    (6, elementwise::unary),
    (4, elementwise::smooth),
    (2, elementwise::steep),
    (14, elementwise::binary),
    (2, elementwise::compare),
    (3, elementwise::select),
    (3, elementwise::cast),
    (2, elementwise::position),
    (8, axes::reshape),
    (8, axes::restride),
    (4, axes::concat),
    (7, axes::reduce),
    (2, norms::softmax),
    (2, norms::normalize),
    (1, norms::batch_norm),
    (2, axes::rank),
    (1, axes::cumsum),
    (3, axes::gather),
    (2, axes::scatter),
    (7, layers::matmul),
    (1, layers::quantized_matmul),
    (1, layers::projections),
    (8, layers::conv),
    (1, layers::conv_transpose),
    (3, layers::pool),
    (3, layers::attention),
    (1, layers::upsample),
    (2, loops::scan),
    (1, loops::recurrent),
    (1, control::cond),
    (1, control::while_loop),
    (1, control::masked),
    (1, control::cropped),
    (2, training::gradient),
    (1, training::cache),
    (1, elementwise::detach),
];

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

fn is_number(x: Value<'_>) -> bool {
    x.node.dtype() != DType::Bool
}
