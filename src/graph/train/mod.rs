//! The parts that training is built from: layers that own their parameters, losses and optimisers.

mod layers;
mod loss;
mod optimizer;
mod parallel;
mod weights;

pub use layers::Layers;
pub(super) use optimizer::MINIMIZE;
pub use optimizer::Optimizer;
pub(crate) use optimizer::is_optimizers;
pub(crate) use parallel::Spread;
pub use weights::Weight;

use super::Node;
use crate::tensor::{DType, Tensor};

impl<'g> Node<'g> {
    /// A state of this node's type and shape that starts as `value` everywhere.
    fn state_like(self, name: &str, value: f64) -> crate::Result<Self> {
        filled_state(self.graph, name, self.dtype(), &self.fixed_shape()?, value)
    }

    fn fixed_shape(self) -> crate::Result<Vec<usize>> {
        self.shape()
            .known()
            .ok_or_else(|| crate::error::error!(Graph, "a parameter of {self:?} must have a fixed shape"))
    }
}

fn filled_state<'g>(
    graph: &'g super::Graph,
    name: &str,
    dtype: DType,
    shape: &[usize],
    value: f64,
) -> crate::Result<Node<'g>> {
    let values = std::iter::repeat(crate::tensor::Number::Float(value));
    let initial =
        if value == 0.0 { Tensor::zeros(dtype, shape) } else { Tensor::from_numbers(dtype, shape, values) };
    Ok(graph.state(name, initial?))
}
