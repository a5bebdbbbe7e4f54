//! Optimisers: the nodes that turn gradients into assignments.

use super::filled_state;
use crate::error::{Result, bail, ensure};
use crate::graph::node::Source;
use crate::graph::{Node, Op, Operand};
use crate::tensor::DType;

const ADAM_EPSILON: f64 = 1e-8;
const FIRST_LOSS_SCALE: f64 = 65536.0;
/// The loss scale doubles after this many steps in a row without an overflow.
const LOSS_SCALE_PATIENCE: f64 = 2000.0;

/// Adds a training step's backward pass and update to a graph, by the formulas that PyTorch uses.
///
/// Its own states are named `"optimizer.…"`, or `"optimizer2.…"` if it is a graph's second, and so on.
/// The learning rate is a number, or an input or a state to change it with no recompile.
///
/// ```
/// # use fusegraph::{DType, Device, Graph, Optimizer, Options, Tensor};
/// let graph = Graph::new();
/// let w = graph.state("w", Tensor::scalar(0.0_f32));
/// Optimizer::sgd(graph.input("rate", DType::F32, ())).minimize(w.mean_squared_error(4.0), &[w]);
/// let mut session = graph.compile(&Device::cpu(), Options::new())?.session()?;
/// session.run([("rate", 0.25)])?;
/// assert_eq!(session.state("w")?.item::<f32>()?, 2.0);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Optimizer<'g> {
    rate: Source<'g>,
    momentum: f64,
    /// AdamW's second beta. Without it, this is SGD.
    square_decay: Option<f64>,
    weight_decay: f64,
    clip_norm: Option<f64>,
    loss_scaling: bool,
}

impl<'g> Optimizer<'g> {
    /// Stochastic gradient descent, with no momentum.
    pub fn sgd(rate: impl Operand<'g>) -> Self {
        Self {
            rate: rate.source(),
            momentum: 0.0,
            square_decay: None,
            weight_decay: 0.0,
            clip_norm: None,
            loss_scaling: false,
        }
    }

    /// AdamW, with betas of 0.9 and 0.999 and a weight decay of 0.01.
    pub fn adamw(rate: impl Operand<'g>) -> Self {
        Self { momentum: 0.9, square_decay: Some(0.999), weight_decay: 0.01, ..Self::sgd(rate) }
    }

    /// SGD's momentum, or AdamW's first beta.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// AdamW's second beta. SGD has none, and ignores it.
    pub fn square_decay(self, beta: f64) -> Self {
        Self { square_decay: self.square_decay.and(Some(beta)), ..self }
    }

    /// SGD adds this much of each parameter to its gradient; AdamW shrinks the parameter itself.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Scales the gradients down where their joint L2 norm is above `norm`.
    pub fn clip_norm(self, norm: f64) -> Self {
        Self { clip_norm: Some(norm), ..self }
    }

    /// Dynamic loss scaling, for [`Precision::F16`](crate::Precision::F16): gradients are computed
    /// for the loss times the state `"optimizer.loss_scale"`. A step whose gradients are not all finite
    /// changes no parameter and halves the scale; 2,000 good steps in a row double it.
    pub fn loss_scaling(self, loss_scaling: bool) -> Self {
        Self { loss_scaling, ..self }
    }

    /// Assigns to each of `parameters`, which are states, its value after one step down `loss`.
    #[track_caller]
    pub fn minimize(self, loss: Node<'g>, parameters: &[Node<'g>]) {
        loss.graph.attempt("minimize", || self.build(loss, parameters));
    }

    fn build(&self, loss: Node<'g>, parameters: &[Node<'g>]) -> Result<()> {
        let (graph, rate) = (loss.graph, loss.graph.operand(self.rate.clone(), None)?);
        ensure!(!parameters.is_empty(), Graph, "there are no parameters");
        let (mut prefix, mut number) = ("optimizer".to_owned(), 2);
        while graph.find(&format!("{prefix}.steps")).is_some() {
            (prefix, number) = (format!("optimizer{number}"), number + 1);
        }
        let scalar =
            |name: &str, value| filled_state(graph, &format!("{prefix}.{name}"), DType::F32, &[], value);
        let scale = self.loss_scaling.then(|| scalar("loss_scale", FIRST_LOSS_SCALE)).transpose()?;
        let scaled = scale.map_or(loss, |scale| loss * scale.cast(loss.dtype()));
        let mut gradients = graph.grad(scaled, parameters.to_vec());
        let rescale = |gradients: &mut Vec<Node<'g>>, factor: Node<'g>| {
            gradients.iter_mut().for_each(|gradient| *gradient = *gradient * factor.cast(gradient.dtype()));
        };
        scale.into_iter().for_each(|scale| rescale(&mut gradients, 1.0 / scale));
        let squares = gradients.iter().map(|&gradient| (gradient * gradient).sum(..).cast(DType::F32));
        let norm = squares.fold(graph.constant(0.0), |sum, square| sum + square).sqrt();
        self.clip_norm
            .into_iter()
            .for_each(|limit| rescale(&mut gradients, (limit / (norm + 1e-6)).minimum(1.0)));

        let is_finite = norm.less(f64::INFINITY);
        let update = |state: Node<'g>, value: Node<'g>| {
            graph.assign(state, if self.loss_scaling { is_finite.select(value, state) } else { value });
            value
        };
        if let Some(scale) = scale {
            let streak = scalar("good_steps", 0.0)?;
            let is_due = streak.greater_equal(LOSS_SCALE_PATIENCE - 1.0);
            graph.assign(streak, (is_finite & !is_due).select(streak + 1.0, 0));
            let grown = is_due.select((scale * 2.0).minimum(f32::MAX / 4.0), scale);
            graph.assign(scale, is_finite.select(grown, (scale * 0.5).maximum(f32::MIN_POSITIVE)));
        }
        let steps = filled_state(graph, &format!("{prefix}.steps"), DType::I64, &[], 0.0)?;
        let steps = update(steps, steps + 1);

        for (&parameter, gradient) in parameters.iter().zip(gradients) {
            let Op::Input(input) = graph.own(parameter)?.primitive() else {
                bail!(Graph, "the parameter {parameter:?} is not a state")
            };
            let name = graph.store().dag.inputs[input].name.clone();
            let moment = |kind: &str| parameter.state_like(&format!("{prefix}.{kind}.{name}"), 0.0);
            let rate = rate.cast(parameter.dtype());
            let change = match self.square_decay {
                None if self.momentum == 0.0 => gradient + parameter * self.weight_decay,
                None => {
                    let velocity = moment("velocity")?;
                    update(velocity, velocity * self.momentum + gradient + parameter * self.weight_decay)
                }
                Some(square_decay) => {
                    // A moving average of `value`, corrected for having started at 0.
                    let average = |state: Node<'g>, value: Node<'g>, decay: f64| {
                        let weight = -(steps.cast(DType::F32) * decay.ln()).expm1();
                        update(state, state * decay + value * (1.0 - decay)) / weight.cast(state.dtype())
                    };
                    let mean = average(moment("mean")?, gradient, self.momentum);
                    let square = average(moment("square")?, gradient * gradient, square_decay);
                    mean / (square.sqrt() + ADAM_EPSILON) + parameter * self.weight_decay
                }
            };
            _ = update(parameter, parameter - rate * change);
        }
        Ok(())
    }
}
