//! Optimisers: the nodes that turn gradients into assignments.

use super::filled_state;
use super::parallel::{Parallel, Spread};
use crate::error::{Result, bail, ensure};
use crate::graph::node::Source;
use crate::graph::{Graph, Node, Op, Operand};
use crate::tensor::{DType, Dim};
use crate::world::World;

/// The op that an optimiser's nodes belong to.
pub(in crate::graph) const MINIMIZE: &str = "minimize";
/// What the names of an optimiser's own states start with, before its number and a dot.
const PREFIX: &str = "optimizer";

const ADAM_EPSILON: f64 = 1e-8;
const FIRST_LOSS_SCALE: f64 = 65536.0;
/// The loss scale doubles after this many steps in a row without an overflow.
const LOSS_SCALE_PATIENCE: f64 = 2000.0;

/// Whether a state is an optimiser's own, by its name.
pub(crate) fn is_optimizers(name: &str) -> bool {
    let number = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('.'));
    number.is_some_and(|(number, _)| number.bytes().all(|digit| digit.is_ascii_digit()))
}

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
    accumulated: usize,
    /// The ranks, and this one's examples.
    data_parallel: Option<(World, Source<'g>)>,
    is_sharded: bool,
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
            accumulated: 1,
            data_parallel: None,
            is_sharded: false,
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

    /// Gradient accumulation: only every `runs`-th run takes a step, by the mean of those runs' gradients.
    pub fn accumulate(self, runs: usize) -> Self {
        Self { accumulated: runs, ..self }
    }

    /// Data parallelism: each step uses the gradient over the examples of all ranks, before it is clipped or tested.
    ///
    /// This rank's loss must be a mean over `examples`, such as its batch size. That may differ between ranks, and be 0. A
    /// session gives all ranks the parameters of rank 0 before its first run, and again after any state has been set.
    pub fn data_parallel(self, world: World, examples: impl Operand<'g>) -> Self {
        Self { data_parallel: Some((world, examples.source())), ..self }
    }

    /// With [`data_parallel`](Self::data_parallel), each rank keeps the optimiser's state for its share of each parameter
    /// only, and updates that share, as in ZeRO's first stage. The ranks send no more bytes than without.
    pub fn shard(self, is_sharded: bool) -> Self {
        Self { is_sharded, ..self }
    }

    /// Assigns to each of `parameters`, which are states, its value after one step down `loss`.
    #[track_caller]
    pub fn minimize(self, loss: Node<'g>, parameters: &[Node<'g>]) {
        loss.graph.attempt(MINIMIZE, || self.build(loss, parameters));
    }

    fn build(&self, loss: Node<'g>, parameters: &[Node<'g>]) -> Result<()> {
        let (graph, rate) = (loss.graph, loss.graph.operand(self.rate.clone(), None)?);
        ensure!(!parameters.is_empty(), Graph, "there are no parameters");
        ensure!(self.accumulated > 0, Graph, "a step needs one run at least");
        let ranks = self.data_parallel.clone().filter(|(world, _)| world.size() > 1);
        let states = States::new(
            graph,
            ranks.as_ref().map(|it| Parallel { world: it.0, is_sharded: self.is_sharded }),
        );

        let scale = self
            .loss_scaling
            .then(|| states.scalar("loss_scale", DType::F32, FIRST_LOSS_SCALE))
            .transpose()?;
        let mut gradients =
            graph.grad(scale.map_or(loss, |scale| loss * scale.cast(loss.dtype())), parameters.to_vec());
        graph.check()?;
        if let Some((parallel, (_, examples))) = states.parallel.zip(ranks) {
            gradients = parallel.averaged(&gradients, graph.operand(examples, None)?);
        }
        scale.into_iter().for_each(|scale| rescale(&mut gradients, 1.0 / scale));
        let is_due = self.accumulate_into(&states, parameters, &mut gradients)?;
        let norm = (self.loss_scaling || self.clip_norm.is_some()).then(|| states.norm(&gradients));
        norm.zip(self.clip_norm)
            .into_iter()
            .for_each(|(norm, limit)| rescale(&mut gradients, (limit / (norm + 1e-6)).minimum(1.0)));

        let is_finite = scale.and(norm).map(|norm| norm.less(f64::INFINITY));
        if let Some((scale, is_finite)) = scale.zip(is_finite) {
            let streak = states.scalar("good_steps", DType::F32, 0.0)?;
            let is_long = streak.greater_equal(LOSS_SCALE_PATIENCE - 1.0);
            let grown = is_long.select((scale * 2.0).minimum(f32::MAX / 4.0), scale);
            _ = assign_if(is_due, streak, (is_finite & !is_long).select(streak + 1.0, 0));
            _ = assign_if(is_due, scale, is_finite.select(grown, (scale * 0.5).maximum(f32::MIN_POSITIVE)));
        }
        let takes_step = is_due.into_iter().chain(is_finite).reduce(|a, b| a & b);
        let steps = states.scalar("steps", DType::I64, 0.0)?;
        let steps = assign_if(takes_step, steps, steps + 1);

        let updated = |(&whole, gradient): (&Node<'g>, Node<'g>)| {
            let (parameter, moment) = (states.shard(whole), |kind: &str| states.moment(kind, whole));
            let change = match self.square_decay {
                None if self.momentum == 0.0 => gradient + parameter * self.weight_decay,
                None => {
                    let velocity = moment("velocity")?;
                    assign_if(
                        takes_step,
                        velocity,
                        velocity * self.momentum + gradient + parameter * self.weight_decay,
                    )
                }
                Some(square_decay) => {
                    // A moving average of `value`, corrected for having started at 0.
                    let average = |state: Node<'g>, value: Node<'g>, decay: f64| {
                        let weight = -(steps.cast(DType::F32) * decay.ln()).expm1();
                        assign_if(takes_step, state, state * decay + value * (1.0 - decay))
                            / weight.cast(state.dtype())
                    };
                    let mean = average(moment("mean")?, gradient, self.momentum);
                    let square = average(moment("square")?, gradient * gradient, square_decay);
                    mean / (square.sqrt() + ADAM_EPSILON) + parameter * self.weight_decay
                }
            };
            Ok(parameter - rate.cast(parameter.dtype()) * change)
        };
        let shards = parameters.iter().zip(gradients).map(updated).collect::<Result<Vec<_>>>()?;
        let values =
            states.parallel.map_or(shards.clone(), |parallel| parallel.gathered(&shards, parameters));
        parameters.iter().zip(values).try_for_each(|(&parameter, value)| {
            _ = assign_if(takes_step, parameter, value);
            states.spread(parameter, None).map(drop)
        })
    }

    /// Replaces the gradients by their means over the runs of this step, and tells whether this run is the last of those.
    fn accumulate_into(
        &self,
        states: &States<'g>,
        parameters: &[Node<'g>],
        gradients: &mut [Node<'g>],
    ) -> Result<Option<Node<'g>>> {
        if self.accumulated == 1 {
            return Ok(None);
        }
        let (runs, count) = (states.scalar("runs", DType::I64, 0.0)?, Dim::from(self.accumulated));
        let is_due = (runs + 1).greater_equal(count);
        states.graph.assign(runs, is_due.select(0, runs + 1));
        for (&parameter, gradient) in parameters.iter().zip(gradients) {
            let sum = states.moment("gradient", parameter)?;
            *gradient = sum + *gradient / count;
            states.graph.assign(sum, is_due.select(0, *gradient));
        }
        Ok(Some(is_due))
    }
}

fn rescale<'g>(gradients: &mut [Node<'g>], factor: Node<'g>) {
    gradients.iter_mut().for_each(|gradient| *gradient = *gradient * factor.cast(gradient.dtype()));
}

/// Assigns `value` in the runs where `condition` holds, if there is one, and returns it.
fn assign_if<'g>(condition: Option<Node<'g>>, state: Node<'g>, value: Node<'g>) -> Node<'g> {
    state.graph.assign(state, condition.map_or(value, |condition| condition.select(value, state)));
    value
}

/// Makes the states of one optimiser.
struct States<'g> {
    graph: &'g Graph,
    prefix: String,
    parallel: Option<Parallel>,
}

impl<'g> States<'g> {
    fn new(graph: &'g Graph, parallel: Option<Parallel>) -> Self {
        let mut prefixes =
            [PREFIX.to_owned()].into_iter().chain((2..).map(|number| format!("{PREFIX}{number}")));
        let prefix = prefixes
            .find(|prefix| graph.find(&format!("{prefix}.steps")).is_none())
            .expect("they have no end");
        Self { graph, prefix, parallel }
    }

    fn sharded(&self) -> Option<Parallel> {
        self.parallel.filter(|parallel| parallel.is_sharded)
    }

    fn shard(&self, parameter: Node<'g>) -> Node<'g> {
        self.sharded().map_or(parameter, |parallel| parallel.shard(parameter))
    }

    /// The joint L2 norm of the whole gradients.
    fn norm(&self, shards: &[Node<'g>]) -> Node<'g> {
        let squares = shards.iter().map(|&shard| (shard * shard).sum(..).cast(DType::F32));
        let sum = squares.fold(self.graph.constant(0.0), |sum, square| sum + square);
        self.sharded().map_or(sum, |parallel| sum.all_reduce(parallel.world)).sqrt()
    }

    fn scalar(&self, name: &str, dtype: DType, value: f64) -> Result<Node<'g>> {
        self.spread(filled_state(self.graph, &format!("{}.{name}", self.prefix), dtype, &[], value)?, None)
    }

    /// Zeros for this rank's share of a parameter.
    fn moment(&self, kind: &str, parameter: Node<'g>) -> Result<Node<'g>> {
        let input = self.number(parameter)?;
        let name = format!("{}.{kind}.{}", self.prefix, self.graph.store().dag.inputs[input].name);
        let whole = self.sharded().map(|_| parameter.fixed_shape()).transpose()?;
        self.spread(self.shard(parameter).state_like(&name, 0.0)?, whole)
    }

    /// Records how the ranks hold a state.
    fn spread(&self, state: Node<'g>, sharded: Option<Vec<usize>>) -> Result<Node<'g>> {
        let (input, spread) =
            (self.number(state)?, self.parallel.map(|it| Spread { world: it.world, sharded }));
        self.graph
            .store()
            .dag
            .states
            .iter_mut()
            .filter(|it| it.input == input)
            .for_each(|it| it.spread = spread.clone());
        Ok(state)
    }

    /// A state's number as an input.
    fn number(&self, state: Node<'g>) -> Result<usize> {
        self.graph.check()?;
        let Op::Input(input) = self.graph.own(state)?.primitive() else {
            bail!(Graph, "the parameter {state:?} is not a state")
        };
        Ok(input)
    }
}
