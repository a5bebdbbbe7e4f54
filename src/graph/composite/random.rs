//! Random numbers as a hash of a seed and a position: SplitMix64, used as a counter-based generator.

use crate::graph::Node;
use crate::tensor::{DType, Shape};

/// What the generator's state grows by for each number.
pub(crate) const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
/// The shifts and multipliers of its mixing function.
const MIXING: [(u64, u64); 3] = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];

/// The random number that a state of the generator stands for.
pub(crate) fn mix(state: u64) -> u64 {
    MIXING.into_iter().fold(state, |bits, (shift, factor)| (bits ^ (bits >> shift)).wrapping_mul(factor))
}

impl Node<'_> {
    /// The random `U64`s that follow from this `U64` seed, in row-major order.
    pub(crate) fn random_bits(self, shape: &Shape) -> Self {
        let states = self + self.graph.iota(shape.elements()).reshape(shape).cast(DType::U64) * GOLDEN;
        MIXING.into_iter().fold(states, |bits, (shift, factor)| (bits ^ (bits >> shift)) * factor)
    }
}
