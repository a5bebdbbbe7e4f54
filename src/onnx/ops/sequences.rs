//! Operators on sequences and optional values.

use super::{Operator, on_values};
use crate::error::{Result, ensure, error};
use crate::onnx::call::Call;
use crate::onnx::sequence::Value;
use crate::tensor::{DType, Dim};

/// A split into more pieces than this is ragged, and not a node for each.
const MAX_LISTED: i64 = 1 << 12;

pub const OPERATORS: &[Operator] = &[
    on_values("ConcatFromSequence", "axis new_axis", |call, sequence| {
        sequence?
            .concat(call.graph(), call.required("axis")?.integer as isize, call.flag("new_axis"))
            .map(Value::Tensor)
    }),
    on_values("Identity", "", |_, value| value),
    on_values("Optional", "type:type", |_, value| Ok(value.unwrap_or(Value::Absent))),
    on_values("OptionalGetElement", "", |_, value| match value? {
        Value::Absent => Err(error!(Graph, "the value is absent")),
        value => Ok(value),
    }),
    on_values("OptionalHasElement", "", |call, value| {
        Ok(Value::Tensor(call.graph().constant(!matches!(value, Ok(Value::Absent) | Err(_)))))
    }),
    on_values("SequenceAt", "", |call, sequence| sequence?.at(call, call.input(1)?).map(Value::Tensor)),
    on_values("SequenceConstruct", "", |call, _| call.all_inputs().map(Value::List)),
    on_values("SequenceEmpty", "dtype=type", |_, _| Ok(Value::List(Vec::new()))),
    on_values("SequenceErase", "", |call, sequence| {
        sequence?.erase(call, call.optional(1).unwrap_or(call.graph().constant(-1)))
    }),
    on_values("SequenceInsert", "", |call, sequence| {
        sequence?.insert(call, call.input(1)?, call.optional(2))
    }),
    on_values("SequenceLength", "", |call, sequence| {
        Ok(Value::Tensor(call.graph().constant(sequence?.length()?)))
    }),
    on_values("SplitToSequence", "axis keepdims", |call, _| split(call)),
];

fn split<'g>(call: &Call<'_, '_, 'g>) -> Result<Value<'g>> {
    let (graph, x, given) = (call.graph(), call.input(0)?, call.optional(1));
    let (axis, keeps_axis) = (x.axis(call.axis(0))?, given.is_some() || call.integer("keepdims", 1) != 0);
    let total = x.shape()[axis];
    let (lengths, common) = match given {
        Some(lengths) if lengths.rank() > 0 => (lengths.cast(DType::I64), None),
        _ => {
            let each = given.map_or(Ok(Dim::ONE), |each| call.size(each))?;
            graph.require(Dim::ONE, each, || format!("the parts have the length {each}"))?;
            let starts = graph.iota((total + each - 1) / each) * each;
            ((-starts + total).minimum(each), total.exact_quotient(each).map(|_| each))
        }
    };
    ensure!(lengths.rank() == 1, Graph, "the lengths of the parts are {lengths:?}");
    if lengths.dim(0).known().is_none_or(|count| count > MAX_LISTED) {
        return Value::split(x, axis, lengths, common, keeps_axis);
    }
    let pieces = super::layout::pieces(x, axis as isize, &call.sizes(lengths)?)?;
    Ok(Value::List(
        pieces.into_iter().map(|it| if keeps_axis { it } else { it.squeeze(axis as isize) }).collect(),
    ))
}
