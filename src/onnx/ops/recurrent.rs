//! `RNN`, `LSTM` and `GRU`: each direction is one [`Recurrent`] layer.

use super::elementwise::{elu, hard_sigmoid, softsign, thresholded};
use super::{Operator, many};
use crate::error::{Result, error};
use crate::graph::{Activation, Cell, Node, Recurrent};
use crate::onnx::call::Call;

/// The attributes that all of these operators have, and then those given.
macro_rules! attributes {
    ($more:literal) => {
        concat!(
            "activation_alpha:floats activation_beta:floats activations:strings=Relu|Tanh|Sigmoid|Affine|LeakyRelu|ThresholdedRelu|\
             ScaledTanh|HardSigmoid|Elu|Softsign|Softplus clip:float direction:string=forward|reverse|bidirectional \
             hidden_size layout=0|1 ",
            $more
        )
    };
}

pub(super) use attributes;

pub const OPERATORS: &[Operator] = &[
    many("RNN", attributes!(""), |call| {
        layer(call, 1, |functions, _| Ok(Cell::Single(functions.gate("Tanh")?)))
    }),
    many("GRU", attributes!("linear_before_reset"), |call| {
        layer(call, 1, |functions, _| {
            let activations = [functions.gate("Sigmoid")?, functions.gate("Tanh")?];
            Ok(Cell::Gru { order: [1, 0], activations, reset_first: !call.flag("linear_before_reset") })
        })
    }),
    many("LSTM", attributes!("input_forget"), lstm),
];

pub fn lstm<'g>(call: &Call<'_, '_, 'g>) -> Result<Vec<Node<'g>>> {
    layer(call, 2, |functions, direction| {
        let activations = [functions.gate("Sigmoid")?, functions.gate("Tanh")?, functions.next("Tanh")?];
        let peepholes = call.optional(7).map(|all| pick(all, direction).reshape((3, -1)));
        let peepholes = peepholes.map(|rows| [0, 2, 1].map(|gate| pick(rows, gate)));
        Ok(Cell::Lstm { order: [0, 2, 3, 1], activations, peepholes, coupled: call.flag("input_forget") })
    })
}

/// One element along axis 0.
fn pick(node: Node<'_>, index: i64) -> Node<'_> {
    node.slice(0, index..=index).squeeze(0)
}

/// Builds a layer whose state has `parts` parts, from the cell of each direction.
fn layer<'m, 'g>(
    call: &Call<'_, 'm, 'g>,
    parts: usize,
    cell: impl Fn(&mut Functions<'m>, i64) -> Result<Cell<'g>>,
) -> Result<Vec<Node<'g>>> {
    let (graph, is_batch_first) = (call.graph(), call.flag("layout"));
    let swap_batch = |node: Node<'g>| if is_batch_first { node.transpose(0, 1) } else { node };
    let (x, weight, state_weight) =
        (call.input_of_rank(0, 3)?, call.input_of_rank(1, 3)?, call.input_of_rank(2, 3)?);
    let reversals: &[bool] = match call.choice("direction", "forward") {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let message = || format!("the weight {weight:?} does not have {} direction(s)", reversals.len());
    graph.require_equal(weight.dim(0), reversals.len().into(), message)?;
    call.agrees("hidden_size", state_weight.dim(2))?;

    let mut functions = Functions::new(call);
    let (mut outputs, mut states) = (Vec::new(), Vec::new());
    for (direction, &reverse) in (0..).zip(reversals) {
        let cell = cell(&mut functions, direction)?;
        // Only a GRU's reset gate can tell the two biases apart; else both stay out of the loop.
        let keeps_biases_apart = matches!(cell, Cell::Gru { reset_first: false, .. });
        let initial = (5..5 + parts).map(|input| match call.optional(input) {
            Some(state) => pick(swap_batch(state), direction),
            None => graph.full(x.dtype(), (), 0),
        });
        let mut layer = Recurrent::new(cell, pick(weight, direction), pick(state_weight, direction))
            .initial(initial)
            .reverse(reverse);
        if let Some(biases) = call.optional(3) {
            let [own, state] = [0, 1].map(|half| pick(pick(biases, direction).reshape((2, -1)), half));
            layer =
                if keeps_biases_apart { layer.bias(own).state_bias(state) } else { layer.bias(own + state) };
        }
        if let Some(lengths) = call.optional(4) {
            layer = layer.lengths(lengths);
        }
        let (output, state) = layer.run(swap_batch(x))?;
        outputs.push(output);
        states.push(state);
    }
    // Joined as `[steps, batch, direction, hidden]`, which is what the next layer mostly reads.
    let output = graph.stack(2, outputs).permute(if is_batch_first { [1, 0, 2, 3] } else { [0, 2, 1, 3] });
    let state = (0..parts).map(|part| swap_batch(graph.stack(0, states.iter().map(|state| state[part]))));
    Ok([output].into_iter().chain(state).collect())
}

/// The activation functions that a node lists, each taking the parameters that it needs in turn.
struct Functions<'m> {
    names: Option<std::slice::Iter<'m, prost::bytes::Bytes>>,
    alphas: std::slice::Iter<'m, f32>,
    betas: std::slice::Iter<'m, f32>,
    clip: Option<f64>,
}

impl<'m> Functions<'m> {
    fn new(call: &Call<'_, 'm, '_>) -> Self {
        let floats = |name| call.node.attribute(name).map(|list| list.floats.iter()).unwrap_or_default();
        Self {
            names: call.node.attribute("activations").map(|list| list.texts.iter()),
            alphas: floats("activation_alpha"),
            betas: floats("activation_beta"),
            clip: call.node.attribute("clip").map(|clip| clip.float.into()),
        }
    }

    /// The next function, with its argument clipped as that of a gate is.
    fn gate<'g>(&mut self, default: &str) -> Result<Activation<'g>> {
        let function = self.next(default)?;
        let Some(limit) = self.clip else { return Ok(function) };
        Ok(Box::new(move |x| function(x.clamp(-limit, limit))))
    }

    fn next<'g>(&mut self, default: &str) -> Result<Activation<'g>> {
        let name = match &mut self.names {
            Some(names) => &names.next().ok_or_else(|| error!(Format, "it lists too few activations"))?[..],
            None => default.as_bytes(),
        };
        type Function = for<'g> fn(Node<'g>, f64, f64) -> Node<'g>;
        // With the defaults of the parameters that the function has.
        let (function, alpha, beta): (Function, _, _) = match &name.to_ascii_lowercase()[..] {
            b"relu" => (|x, _, _| x.relu(), None, None),
            b"tanh" => (|x, _, _| x.tanh(), None, None),
            b"sigmoid" => (|x, _, _| x.sigmoid(), None, None),
            b"affine" => (|x, alpha, beta| x * alpha + beta, Some(1.0), Some(0.0)),
            b"leakyrelu" => (|x, alpha, _| x.leaky_relu(alpha), Some(0.01), None),
            b"thresholdedrelu" => (|x, alpha, _| thresholded(x, alpha), Some(1.0), None),
            b"scaledtanh" => (|x, alpha, beta| (x * beta).tanh() * alpha, Some(1.0), Some(1.0)),
            b"hardsigmoid" => (hard_sigmoid, Some(0.2), Some(0.5)),
            b"elu" => (|x, alpha, _| elu(x, alpha), Some(1.0), None),
            b"softsign" => (|x, _, _| softsign(x), None, None),
            _ => (|x, _, _| x.softplus(), None, None),
        };
        let parameter = |listed: &mut std::slice::Iter<'m, f32>, default: Option<f32>| {
            default.map_or(0.0, |default| f64::from(*listed.next().unwrap_or(&default)))
        };
        let (alpha, beta) = (parameter(&mut self.alphas, alpha), parameter(&mut self.betas, beta));
        Ok(Box::new(move |x| function(x, alpha, beta)))
    }
}
