//! Recurrent layers: one transform of the whole sequence, then a scan whose step is the cell.

use crate::error::{Result, ensure};
use crate::graph::node::Source;
use crate::graph::{Node, Operand, Scan, Sliding, with_origins};
use crate::tensor::{DType, Dim};

pub(crate) type Activation<'g> = Box<dyn Fn(Node<'g>) -> Node<'g> + 'g>;

/// A layer for [`Node::recurrent`]: its cell, its weights, and how it runs along the sequence.
///
/// Weights are laid out as in PyTorch: `[gates * hidden, inputs]` for the input and
/// `[gates * hidden, hidden]` for the state. Over a sequence of images they are conv filters,
/// `[gates * hidden, channels, height, width]`, and each conv is padded to keep the image's size.
///
/// ```
/// # use fusegraph::{DType, Graph, Recurrent, ndarray::Array2};
/// # let graph = Graph::new();
/// # let weight = |rows, columns| Array2::<f32>::zeros((rows, columns));
/// let frames = graph.input("frames", DType::F32, (graph.dim("steps"), 1, 40));
/// let (hidden, _) = frames.recurrent(Recurrent::lstm(weight(4 * 64, 40), weight(4 * 64, 64)));
/// let (hidden, state) = hidden.recurrent(Recurrent::gru(weight(3 * 32, 64), weight(3 * 32, 32)));
/// assert_eq!(hidden.shape(), (graph.dim("steps"), 1, 32).into());
/// assert_eq!(state[0].shape(), (1, 32).into());
/// ```
#[must_use]
pub struct Recurrent<'g> {
    cell: Cell<'g>,
    input_weight: Option<Source<'g>>,
    state_weight: Source<'g>,
    bias: Option<Source<'g>>,
    state_bias: Option<Source<'g>>,
    initial: Vec<Source<'g>>,
    lengths: Option<Source<'g>>,
    reverse: bool,
}

/// What a step computes from the transformed input and the state.
pub(crate) enum Cell<'g> {
    Single(Activation<'g>),
    Lstm {
        /// Where the input, forget, candidate and output gates are in the weights.
        order: [i64; 4],
        /// For the gates, the candidate and the output.
        activations: [Activation<'g>; 3],
        /// What the cell's memory is multiplied by and added to the input, forget and output gates.
        peepholes: Option<[Node<'g>; 3]>,
        /// Whether the forget gate is one minus the input gate.
        coupled: bool,
    },
    Gru {
        /// Where the reset and update gates are in the weights. The candidate is last.
        order: [i64; 2],
        /// For the gates and the candidate.
        activations: [Activation<'g>; 2],
        /// Whether the reset gate scales the state before its transform, not after.
        reset_first: bool,
    },
}

impl<'g> Recurrent<'g> {
    pub(crate) fn new(
        cell: Cell<'g>,
        input_weight: impl Operand<'g>,
        state_weight: impl Operand<'g>,
    ) -> Self {
        Self {
            cell,
            input_weight: Some(input_weight.source()),
            state_weight: state_weight.source(),
            bias: None,
            state_bias: None,
            initial: Vec::new(),
            lengths: None,
            reverse: false,
        }
    }

    /// The single-gate layer: `h = activation(input_weight · x + state_weight · h + bias)`.
    pub fn rnn(
        input_weight: impl Operand<'g>,
        state_weight: impl Operand<'g>,
        activation: impl Fn(Node<'g>) -> Node<'g> + 'g,
    ) -> Self {
        Self::new(Cell::Single(Box::new(activation)), input_weight, state_weight)
    }

    /// The single-gate layer on an input as it is: `h = activation(x + state_weight · h + bias)`.
    pub fn identity_rnn(
        state_weight: impl Operand<'g>,
        activation: impl Fn(Node<'g>) -> Node<'g> + 'g,
    ) -> Self {
        Self { input_weight: None, ..Self::rnn(1, state_weight, activation) }
    }

    /// An LSTM, with gates in the order input, forget, candidate, output. Its state is `[h, c]`.
    pub fn lstm(input_weight: impl Operand<'g>, state_weight: impl Operand<'g>) -> Self {
        let activations = [Node::sigmoid, Node::tanh, Node::tanh].map(|f| Box::new(f) as Activation<'g>);
        let cell = Cell::Lstm { order: [0, 1, 2, 3], activations, peepholes: None, coupled: false };
        Self::new(cell, input_weight, state_weight)
    }

    /// A GRU, with gates in the order reset, update, candidate. The reset gate scales the state's
    /// transform, [`state_bias`](Self::state_bias) included, as in PyTorch.
    pub fn gru(input_weight: impl Operand<'g>, state_weight: impl Operand<'g>) -> Self {
        let activations = [Node::sigmoid, Node::tanh].map(|f| Box::new(f) as Activation<'g>);
        Self::new(Cell::Gru { order: [0, 1], activations, reset_first: false }, input_weight, state_weight)
    }

    /// A vector of `gates * hidden` that is added to the input's transform.
    pub fn bias(self, bias: impl Operand<'g>) -> Self {
        Self { bias: Some(bias.source()), ..self }
    }

    /// A vector of `gates * hidden` that is added to the state's transform.
    pub fn state_bias(self, bias: impl Operand<'g>) -> Self {
        Self { state_bias: Some(bias.source()), ..self }
    }

    /// The state before the first step, in the form that the layer returns it. By default, zeros.
    pub fn initial(self, state: impl IntoIterator<Item = impl Operand<'g>>) -> Self {
        Self { initial: state.into_iter().map(Operand::source).collect(), ..self }
    }

    /// How many steps each sequence of the batch has. Past them, its state stays and its output is 0.
    pub fn lengths(self, lengths: impl Operand<'g>) -> Self {
        Self { lengths: Some(lengths.source()), ..self }
    }

    /// Runs from each sequence's last step to its first. Outputs stay at their steps' places.
    pub fn reverse(self, reverse: bool) -> Self {
        Self { reverse, ..self }
    }

    pub(crate) fn run(self, sequence: Node<'g>) -> Result<(Node<'g>, Vec<Node<'g>>)> {
        let (graph, shape) = (sequence.graph, sequence.shape());
        let fits = shape.len() >= 3 && sequence.dtype().is_float();
        ensure!(fits, Graph, "the input must be floats of [steps, batch, features, ..], not {sequence:?}");
        let (steps, batch, places) = (shape[0], shape[1], &shape[3..]);
        let node = |source: Option<Source<'g>>| source.map(|source| sequence.alike(source)).transpose();
        let state_transform =
            Transform { weight: sequence.alike(self.state_weight)?, bias: node(self.state_bias)? };
        let (gates, parts) = self.cell.gates_and_state_parts();
        let (width, hidden) = (state_transform.weight.dim(0), state_transform.weight.dim(1));
        let message = || format!("the state's weight must have {gates} x {hidden} rows, not {width}");
        graph.require_equal(width, hidden * gates, message)?;

        let mut inputs = sequence.reshape([&[steps * batch], &shape[2..]].concat());
        if let Some(weight) = node(self.input_weight)? {
            inputs = Transform { weight, bias: None }.apply(inputs)?;
        }
        let message = || format!("the input gives {} values for {width} gate values", inputs.dim(1));
        graph.require_equal(inputs.dim(1), width, message)?;
        if let Some(bias) = node(self.bias)? {
            inputs = inputs + inputs.per_channel(bias)?;
        }
        let inputs = inputs.reshape([&[steps, batch, width], places].concat());

        let mut initial = self.initial;
        if initial.is_empty() {
            initial.resize_with(parts, || 0.source());
        }
        ensure!(initial.len() == parts, Graph, "the state has {parts} part(s), not {}", initial.len());
        let state_shape = [&[batch, hidden], places].concat();
        let initial = initial.into_iter().map(|part| Ok(sequence.alike(part)?.expand(&state_shape[..])));
        let initial = initial.collect::<Result<Vec<_>>>()?;

        let mut is_running = Vec::new();
        if let Some(lengths) = self.lengths {
            let lengths = graph.operand(lengths, None)?.expand([batch]);
            ensure!(lengths.dtype().is_integer(), Graph, "lengths must be integers, not {lengths:?}");
            let within = graph.iota(steps).trailed(1).less(lengths.cast(DType::I64));
            is_running.push(within.trailed(1 + places.len()));
        }

        // A scan's body is otherwise attributed to the lines that build it, which here are not the user's.
        let origins = inputs.read(|node| node.origins.clone());
        let order = Scan::new().reverse(self.reverse);
        let (state, outputs) =
            graph.scan(initial, (inputs, is_running), order, |state, (input, is_running)| {
                let step = || graph.attempt("recurrent", || self.cell.step(input, &state, state_transform));
                with_origins(origins, || {
                    let next = step().unwrap_or_else(|| state.clone());
                    let Some(&running) = is_running.first() else { return (next.clone(), next[0]) };
                    let kept = next.iter().zip(&state).map(|(&next, &old)| running.select(next, old));
                    (kept.collect(), running.select(next[0], 0))
                })
            });
        Ok((outputs, state))
    }
}

/// A linear map of axis 1: a matmul, or over images a conv that keeps their size.
#[derive(Clone, Copy)]
struct Transform<'g> {
    weight: Node<'g>,
    bias: Option<Node<'g>>,
}

impl<'g> Transform<'g> {
    fn apply(self, x: Node<'g>) -> Result<Node<'g>> {
        let weight = self.weight;
        ensure!(weight.rank() == x.rank(), Graph, "the weight {weight:?} does not fit steps of {x:?}");
        let centered = |&taps: &Dim| (Sliding { stride: 1, dilation: 1, padding: (taps - 1) / 2 }, taps / 2);
        let mapped = match weight.shape().get(2..) {
            None | Some([]) => x.matmul(weight.transpose(0, 1)),
            Some(taps) => x.convolve(weight, &taps.iter().map(centered).collect::<Vec<_>>(), 1)?,
        };
        self.bias.map_or(Ok(mapped), |bias| Ok(mapped + mapped.per_channel(bias)?))
    }

    /// The part that gives some of the outputs.
    fn rows(self, rows: std::ops::Range<Dim>) -> Self {
        let bias = self.bias.map(|bias| bias.expand([self.weight.dim(0)]).slice(0, rows.clone()));
        Self { weight: self.weight.slice(0, rows), bias }
    }
}

impl<'g> Cell<'g> {
    fn gates_and_state_parts(&self) -> (i64, usize) {
        match self {
            Self::Single(_) => (1, 1),
            Self::Lstm { .. } => (4, 2),
            Self::Gru { .. } => (3, 1),
        }
    }

    /// The next state, whose first part is the output.
    fn step(&self, input: Node<'g>, state: &[Node<'g>], transform: Transform<'g>) -> Result<Vec<Node<'g>>> {
        let (output, hidden) = (state[0], state[0].dim(1));
        let gate = |gates: Node<'g>, number: i64| gates.slice(1, hidden * number..hidden * (number + 1));
        Ok(match self {
            Self::Single(activation) => vec![activation(input + transform.apply(output)?)],
            Self::Lstm { order, activations: [gating, squashing, emitting], peepholes, coupled } => {
                let gates = input + transform.apply(output)?;
                let [admit, forget, candidate, emit] = order.map(|number| gate(gates, number));
                let open = |gate: Node<'g>, peephole: usize, memory: Node<'g>| {
                    gating(peepholes.map_or(gate, |peepholes| gate + peepholes[peephole] * memory))
                };
                let admit = open(admit, 0, state[1]);
                let forget = if *coupled { 1.0 - admit } else { open(forget, 1, state[1]) };
                let memory = forget * state[1] + admit * squashing(candidate);
                vec![open(emit, 2, memory) * emitting(memory), memory]
            }
            Self::Gru { order, activations: [gating, squashing], reset_first } => {
                let at_once = if *reset_first { transform.rows(Dim::ZERO..hidden * 2) } else { transform };
                let mapped = at_once.apply(output)?;
                let [reset, update] = order.map(|number| gating(gate(input, number) + gate(mapped, number)));
                let recalled = match reset_first {
                    true => transform.rows(hidden * 2..hidden * 3).apply(reset * output)?,
                    false => reset * gate(mapped, 2),
                };
                vec![(1.0 - update) * squashing(gate(input, 2) + recalled) + update * output]
            }
        })
    }
}

impl<'g> Node<'g> {
    /// Runs a layer along `[steps, batch, features]`, or `[steps, batch, channels, spatial..]`.
    ///
    /// Gives the output of every step, `[steps, batch, hidden, ..]`, which another layer can take,
    /// and the final state, whose parts are `[batch, hidden, ..]`. With that as the next
    /// [`initial`](Recurrent::initial) state, a sequence fed in pieces gives what it does whole.
    #[track_caller]
    pub fn recurrent(self, layer: Recurrent<'g>) -> (Self, Vec<Self>) {
        let parts = layer.cell.gates_and_state_parts().1;
        let built = self.graph.attempt("recurrent", || layer.run(self));
        built.unwrap_or_else(|| (self.graph.poisoned(), vec![self.graph.poisoned(); parts]))
    }

    /// Runs one layer forward and one in reverse. Gives their outputs joined along axis 2, and the
    /// final state of each.
    #[track_caller]
    pub fn bidirectional(self, forward: Recurrent<'g>, backward: Recurrent<'g>) -> (Self, [Vec<Self>; 2]) {
        let (ahead, behind) =
            (self.recurrent(forward.reverse(false)), self.recurrent(backward.reverse(true)));
        (self.graph.concat(2, [ahead.0, behind.0]), [ahead.1, behind.1])
    }
}
