//! Layers whose parameters are states with seeded initial values.

use std::f64::consts::TAU;

use super::filled_state;
use crate::error::{Result, ensure, error};
use crate::graph::composite::{GOLDEN, mix};
use crate::graph::{Attention, Conv, Graph, Node, PerAxis};
use crate::tensor::{DType, Dim, Number, Shape, Tensor};

const NORM_EPSILON: f64 = 1e-5;
/// How far each step moves a batch norm's running statistics towards the batch's.
const NORM_MOMENTUM: f64 = 0.1;

/// Builds layers and collects their parameters, which are states named `"layer.weight"` and so on.
///
/// The same calls on two graphs, one for [training](Self::training) and one not, give states that
/// [`Session::run_with`](crate::Session::run_with) matches by name. Initial values and the layers'
/// constants are PyTorch's. Unlike there, layers start out in evaluation.
///
/// ```
/// # use fusegraph::{DType, Device, Graph, Layers, Optimizer, Options, ndarray::array};
/// let compile = |training| {
///     let graph = Graph::new();
///     let mut layers = Layers::new(&graph, 0).training(training);
///     let y = layers.linear("line", graph.input("x", DType::F32, (1, 1)), 1);
///     if training {
///         Optimizer::sgd(0.25).minimize(y.mean_squared_error(3.0), layers.parameters());
///     }
///     graph.output("y", y);
///     graph.compile(&Device::cpu(), Options::new())
/// };
/// let (mut session, x) = (compile(true)?.session()?, array![[1.0_f32]]);
/// session.run([("x", &x)])?;
/// let y = session.run_with(&compile(false)?, [("x", &x)])?.get("y")?.item::<f32>()?;
/// assert!((y - 3.0).abs() < 1e-5);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Debug)]
pub struct Layers<'g> {
    graph: &'g Graph,
    seed: u64,
    training: bool,
    parameters: Vec<Node<'g>>,
}

impl<'g> Layers<'g> {
    /// Layers for evaluation, whose initial values and dropout masks depend on `seed` alone.
    pub fn new(graph: &'g Graph, seed: u64) -> Self {
        Self { graph, seed, training: false, parameters: Vec::new() }
    }

    /// In training, dropout drops, and batch norm uses the batch's statistics and updates its running ones.
    pub fn training(self, training: bool) -> Self {
        Self { training, ..self }
    }

    /// The parameters so far, for [`Optimizer::minimize`](crate::Optimizer::minimize).
    pub fn parameters(&self) -> &[Node<'g>] {
        &self.parameters
    }

    /// A parameter of `F32` values drawn uniformly from `-bound..bound`.
    #[track_caller]
    pub fn uniform(&mut self, name: &str, shape: impl Into<Shape>, bound: f64) -> Node<'g> {
        self.graph.op("uniform", || {
            let shape = shape.into();
            let sizes =
                shape.known().ok_or_else(|| error!(Graph, "a parameter cannot have the shape {shape}"))?;
            let draws = std::iter::repeat_with(|| 2.0 * self.unit() - 1.0);
            let values =
                Tensor::from_numbers(DType::F32, &sizes, draws.map(|draw| Number::Float(draw * bound)))?;
            Ok(self.keep(self.graph.state(name, values)))
        })
    }

    /// `x · weightᵀ + bias` along the last axis, with a weight of `[features, inputs]`.
    #[track_caller]
    pub fn linear(&mut self, name: &str, x: Node<'g>, features: usize) -> Node<'g> {
        self.graph.op("linear", || {
            let (weight, bias) = self.weight_and_bias(name, x, (features, x.dim(-1)).into());
            Ok(x.matmul(weight.transpose(0, 1)) + bias)
        })
    }

    /// The rows that `ids` pick from a table of `[count, features]`, which starts standard normal.
    #[track_caller]
    pub fn embedding(&mut self, name: &str, ids: Node<'g>, count: usize, features: usize) -> Node<'g> {
        self.graph.op("embedding", || {
            let mut normal =
                || Number::Float((-2.0 * (1.0 - self.unit()).ln()).sqrt() * (TAU * self.unit()).cos());
            let table =
                Tensor::from_numbers(DType::F32, &[count, features], std::iter::repeat_with(&mut normal))?;
            Ok(ids.embedding(self.keep(self.graph.state(&format!("{name}.weight"), table))))
        })
    }

    /// Multi-head self-attention on `[.., tokens, features]`, between the [`linear`](Self::linear) layers `"name.query"`,
    /// `"name.key"` and `"name.value"`, and `"name.output"`.
    #[track_caller]
    pub fn attention(&mut self, name: &str, x: Node<'g>, heads: usize, options: Attention<'g>) -> Node<'g> {
        self.graph.op("attention", || {
            let features =
                x.dim(-1).known().map(|it| it as usize).filter(|it| it.checked_rem(heads) == Some(0));
            let features =
                features.ok_or_else(|| error!(Graph, "{x:?} does not have {heads} equal heads"))?;
            let split = [&x.shape()[..x.axis(-1)?], &[heads.into(), (features / heads).into()]].concat();
            let [query, key, value] = ["query", "key", "value"].map(|part| {
                self.linear(&format!("{name}.{part}"), x, features).reshape(&split[..]).transpose(-2, -3)
            });
            let mixed = query.attention(key, value, options).transpose(-2, -3).reshape(x.shape());
            Ok(self.linear(&format!("{name}.output"), mixed, features))
        })
    }

    /// A [`conv`](Node::conv) to `filters` channels with windows of `size`, and a bias.
    #[track_caller]
    pub fn conv(
        &mut self,
        name: &str,
        x: Node<'g>,
        filters: usize,
        size: impl Into<PerAxis>,
        options: Conv,
    ) -> Node<'g> {
        self.graph.op("conv", || {
            let taps = size.into().spread("size", x.rank().saturating_sub(2))?.into_iter().map(Dim::from);
            let shape = [filters.into(), x.dim(1) / options.groups].into_iter().chain(taps).collect();
            let (weight, bias) = self.weight_and_bias(name, x, shape);
            Ok(x.conv(weight, options) + along_channels(bias, x))
        })
    }

    /// Batch norm over all axes but the channels, on axis 1.
    #[track_caller]
    pub fn batch_norm(&mut self, name: &str, x: Node<'g>) -> Node<'g> {
        self.graph.op("batch_norm", || {
            let (gamma, beta) = self.gain_and_shift(name, x.shape()[x.axis(1)?])?;
            let running_mean = gamma.state_like(&format!("{name}.running_mean"), 0.0)?;
            let running_variance = gamma.state_like(&format!("{name}.running_var"), 1.0)?;
            let (wide, axes) =
                (x.cast(DType::F32), (0..x.rank() as isize).filter(|&axis| axis != 1).collect::<Vec<_>>());
            if !self.training {
                return Ok(wide
                    .batch_norm(gamma, beta, running_mean, running_variance, NORM_EPSILON)
                    .cast(x.dtype()));
            }
            let mean = wide.mean_keepdims(&axes[..]);
            let centred = wide - mean;
            let variance = (centred * centred).mean_keepdims(axes);
            let count = x.shape().with(1, 1).elements();
            let unbiased = variance * count / (count - 1).max(1);
            for (running, batch) in [(running_mean, mean), (running_variance, unbiased)] {
                self.graph
                    .assign(running, running + (batch.reshape(running.shape()) - running) * NORM_MOMENTUM);
            }
            let scale = along_channels(gamma, x) / (variance + NORM_EPSILON).sqrt();
            Ok((centred * scale + along_channels(beta, x)).cast(x.dtype()))
        })
    }

    /// Layer norm along the last axis.
    #[track_caller]
    pub fn layer_norm(&mut self, name: &str, x: Node<'g>) -> Node<'g> {
        self.graph.op("layer_norm", || {
            let (gamma, beta) = self.gain_and_shift(name, x.dim(-1))?;
            Ok(x.layer_norm(gamma.cast(x.dtype()), beta.cast(x.dtype()), NORM_EPSILON))
        })
    }

    /// In training, zeroes each element with probability `rate` and scales the rest to make up for it.
    /// The mask is a hash of the position and of a state, `"name.seed"`, that moves on at each run.
    #[track_caller]
    pub fn dropout(&mut self, name: &str, x: Node<'g>, rate: f64) -> Node<'g> {
        self.graph.op("dropout", || {
            ensure!((0.0..1.0).contains(&rate), Graph, "the rate must be at least 0 and below 1, not {rate}");
            // Drawn in evaluation too, so that later layers start the same in both.
            let first_seed = self.draw();
            if !self.training {
                return Ok(x);
            }
            let (seed, count) =
                (self.graph.state(&format!("{name}.seed"), Tensor::scalar(first_seed)), x.shape().elements());
            self.graph.assign(seed, seed + seed.alike(count)? * GOLDEN);
            let hash = seed.random_bits(&x.shape());
            Ok(hash.less((rate * u64::MAX as f64) as u64).select(0, x * (1.0 / (1.0 - rate))))
        })
    }

    fn draw(&mut self) -> u64 {
        self.seed = self.seed.wrapping_add(GOLDEN);
        mix(self.seed)
    }

    /// From 0 to below 1.
    fn unit(&mut self) -> f64 {
        (self.draw() >> 11) as f64 / (1_u64 << 53) as f64
    }

    fn keep(&mut self, parameter: Node<'g>) -> Node<'g> {
        self.parameters.push(parameter);
        parameter
    }

    /// `F32` parameters, cast to the type of `x`.
    fn weight_and_bias(&mut self, name: &str, x: Node<'g>, shape: Shape) -> (Node<'g>, Node<'g>) {
        let inputs = shape.with(0, 1).elements().known().unwrap_or(1).max(1);
        let bound = (inputs as f64).sqrt().recip();
        let weight = self.uniform(&format!("{name}.weight"), &shape, bound);
        (weight.cast(x.dtype()), self.uniform(&format!("{name}.bias"), [shape[0]], bound).cast(x.dtype()))
    }

    fn gain_and_shift(&mut self, name: &str, size: Dim) -> Result<(Node<'g>, Node<'g>)> {
        let shape =
            Shape::from([size]).known().ok_or_else(|| error!(Graph, "a norm cannot have {size} features"))?;
        let gamma = filled_state(self.graph, &format!("{name}.weight"), DType::F32, &shape, 1.0)?;
        Ok((self.keep(gamma), self.keep(gamma.state_like(&format!("{name}.bias"), 0.0)?)))
    }
}

/// A vector in the shape that broadcasts along axis 1 of `x`.
fn along_channels<'g>(vector: Node<'g>, x: Node<'g>) -> Node<'g> {
    vector.reshape(Shape::from(vec![1; x.rank().max(2)]).with(1, vector.dim(0)))
}
