//! ONNX Runtime's own operators, which its optimisers, quantisers and model builders write.
//!
//! Each is a fusion of standard operators. It is expanded again here, and left to the general fuser.

mod activation;
mod attention;
mod blocks;
mod gates;
mod group_query;
mod linear;
mod norm;
mod qlinear;
mod rotary;

use super::Operator;
use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim};

pub const FAMILIES: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    blocks::OPERATORS,
    gates::OPERATORS,
    group_query::OPERATORS,
    linear::OPERATORS,
    norm::OPERATORS,
    qlinear::OPERATORS,
    rotary::OPERATORS,
];

/// `x` plus an optional input, such as a bias, which broadcasts to it.
fn plus_input<'g>(call: &Call<'_, '_, 'g>, x: Node<'g>, input: usize) -> Node<'g> {
    call.optional(input).map_or(x, |addend| x + addend.cast(x.dtype()).expand(x.shape()))
}

/// An input of positions or lengths.
fn integer_input<'g>(call: &Call<'_, '_, 'g>, input: usize) -> Result<Node<'g>> {
    let x = call.input(input)?;
    ensure!(x.dtype().is_integer(), Graph, "input {input} must be integers, but is {x:?}");
    Ok(x.cast(DType::I64))
}

/// A required attribute that counts heads or groups.
fn count(call: &Call<'_, '_, '_>, name: &str) -> Result<i64> {
    let count = call.required(name)?.integer;
    ensure!((1..1 << 31).contains(&count), Graph, "{name} is {count}");
    Ok(count)
}

/// Splits the last axis into three parts, of which the first two have these sizes.
fn split_qkv(packed: Node<'_>, query: Dim, key: Dim) -> [Node<'_>; 3] {
    [packed.slice(-1, ..query), packed.slice(-1, query..query + key), packed.slice(-1, query + key..)]
}

/// `[batch, tokens, heads * length]` as `[batch, heads, tokens, length]`.
fn split_heads(x: Node<'_>, heads: impl Into<Dim>) -> Node<'_> {
    let heads = heads.into();
    x.reshape((x.dim(0), x.dim(1), heads, x.dim(2) / heads)).transpose(1, 2)
}

/// Moves the last axis to be axis 1.
fn channels_first(x: Node<'_>) -> Node<'_> {
    (1..x.rank() as isize - 1).rev().fold(x, |x, axis| x.transpose(axis, axis + 1))
}

/// Moves axis 1 to be the last.
fn channels_last(x: Node<'_>) -> Node<'_> {
    (1..x.rank() as isize - 1).fold(x, |x, axis| x.transpose(axis, axis + 1))
}
