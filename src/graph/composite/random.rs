//! Random numbers as a hash of a seed and a position: SplitMix64, used as a counter-based generator.

use std::f64::consts::TAU;

use crate::error::{Result, ensure};
use crate::graph::{Graph, Node, Operand};
use crate::tensor::{DType, Shape};

/// What the generator's state grows by for each number.
pub(crate) const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
/// The shifts and multipliers of its mixing function.
const MIXING: [(u64, u64); 3] = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];

/// The random number that a state of the generator stands for.
pub(crate) fn mix(state: u64) -> u64 {
    MIXING.into_iter().fold(state, |bits, (shift, factor)| (bits ^ (bits >> shift)).wrapping_mul(factor))
}

impl Graph {
    /// Floats drawn uniformly from 0 to below 1. They depend on `seed`, one integer, and on their position alone, and are
    /// the same on every device. For new numbers at each run, make the seed an input, or a state that moves on.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// let graph = Graph::new();
    /// let points = graph.uniform(DType::F32, (100_000, 2), graph.input("seed", DType::I64, ()));
    /// graph.output("pi", (points * points).sum(1).less(1).cast(DType::F32).mean(0) * 4);
    /// assert!((graph.run([("seed", 7)])?.get("pi")?.item::<f32>()? - 3.14).abs() < 0.03);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn uniform<'g>(&'g self, dtype: DType, shape: impl Into<Shape>, seed: impl Operand<'g>) -> Node<'g> {
        self.op("uniform", || Ok(self.operand(seed, None)?.draw(0, dtype, &shape.into())?.cast(dtype)))
    }

    /// Floats of the standard normal distribution, by the Box-Muller transform. The seed is as in [`uniform`](Self::uniform).
    #[track_caller]
    pub fn normal<'g>(&'g self, dtype: DType, shape: impl Into<Shape>, seed: impl Operand<'g>) -> Node<'g> {
        self.op("normal", || {
            let (seed, shape) = (self.operand(seed, None)?, shape.into());
            let [radius, angle] = [1, 2].map(|stream| seed.draw(stream, dtype.widened(), &shape));
            Ok((((1 - radius?).log() * -2).sqrt() * (angle? * TAU).cos()).cast(dtype))
        })
    }
}

/// The bits of a float type after its leading 1.
pub(crate) fn mantissa_bits(dtype: DType) -> i32 {
    match dtype {
        DType::BF16 => 7,
        DType::F16 => 10,
        DType::F32 => 23,
        _ => 52,
    }
}

impl Node<'_> {
    /// Uniform numbers that `dtype` holds exactly, in its widened type. Each `stream` of this seed is independent.
    fn draw(self, stream: u64, dtype: DType, shape: &Shape) -> Result<Self> {
        ensure!(dtype.is_float(), Graph, "it draws floats, not {dtype}");
        ensure!(self.dtype().is_integer(), Graph, "a seed is one integer, not {self:?}");
        self.graph.require_sizes(shape)?;
        let start = (self.reshape(()).cast(DType::U64) ^ mix(!stream)).random_bits(&Shape::default());
        let digits = mantissa_bits(dtype) + 1;
        Ok((start.random_bits(shape) >> (64 - digits)).cast(dtype.widened()) * 0.5_f64.powi(digits))
    }

    /// The random `U64`s that follow from this `U64` seed, in row-major order.
    pub(crate) fn random_bits(self, shape: &Shape) -> Self {
        let states = self + self.graph.iota(shape.elements()).reshape(shape).cast(DType::U64) * GOLDEN;
        MIXING.into_iter().fold(states, |bits, (shift, factor)| (bits ^ (bits >> shift)) * factor)
    }
}
