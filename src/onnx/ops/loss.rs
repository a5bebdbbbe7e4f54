//! The classification losses.

use super::{Operator, many, one};
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::tensor::DType;

const ATTRIBUTES: &str = "ignore_index reduction:string=none|sum|mean";

pub const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", ATTRIBUTES, |call| {
        negative_log_likelihood(call, call.input(0)?.widened()?)
    }),
    many("SoftmaxCrossEntropyLoss", ATTRIBUTES, |call| {
        let scores = call.input(0)?;
        let log_probabilities = scores.widened()?.log_softmax(1);
        Ok(vec![negative_log_likelihood(call, log_probabilities)?, log_probabilities.cast(scores.dtype())])
    }),
];

fn negative_log_likelihood<'g>(call: &Call<'_, '_, 'g>, log_probabilities: Node<'g>) -> Result<Node<'g>> {
    let (graph, mut shape) = (call.graph(), log_probabilities.shape());
    let classes = shape.0.remove(log_probabilities.axis(1)?);
    let labels = call.shaped(1, &shape)?;
    ensure!(labels.dtype().is_integer(), Graph, "the labels must be integers, not {labels:?}");
    let counts = match call.node.attribute("ignore_index") {
        Some(ignored) => labels.cast(DType::I64).not_equal(ignored.integer),
        None => graph.full(DType::Bool, shape, true),
    };
    let (labels, mut weights) = (counts.select(labels, 0), counts.cast(log_probabilities.dtype()));
    if call.optional(2).is_some() {
        weights = counts.select(call.shaped(2, [classes])?.widened()?.take(0, labels), 0);
    }
    let losses = counts.select(-log_probabilities.gather(1, labels.unsqueeze(1)).squeeze(1) * weights, 0);
    let loss = match call.choice("reduction", "mean") {
        "none" => losses,
        "sum" => losses.sum(..),
        _ => losses.sum(..) / weights.sum(..),
    };
    Ok(loss.cast(call.input(0)?.dtype()))
}
