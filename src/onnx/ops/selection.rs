//! Operators that select as many elements as their data says.

use super::{Operator, many, one};
use crate::error::Result;
use crate::graph::{Extern, HostKind, Node};
use crate::onnx::call::Call;
use crate::tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("Compress", "axis", |call| {
        let (x, axis) = along_axis(call)?;
        Ok(x.take(axis, call.input_of_rank(1, 1)?.nonzero().squeeze(1)))
    }),
    one("NonMaxSuppression", "center_point_box=0|1", non_max_suppression),
    one("NonZero", "", |call| {
        let x = call.input(0)?;
        Ok(if x.rank() == 0 { x.reshape([1]) } else { x }.nonzero().transpose(0, 1))
    }),
    many("Unique", "axis sorted", |call| {
        let (x, axis) = along_axis(call)?;
        let rows = super::layout::flattened(x.move_axis(x.axis(axis)?, 0)?, 1)?;
        let [firsts, inverse, counts] = rows.unique_rows(call.integer("sorted", 1) != 0)?;
        Ok(vec![x.take(axis, firsts), firsts, inverse, counts])
    }),
];

/// The first input and the attribute `axis`; or without that, the input flattened.
fn along_axis<'g>(call: &Call<'_, '_, 'g>) -> Result<(Node<'g>, isize)> {
    let x = call.input(0)?;
    Ok(if call.node.attribute("axis").is_some() {
        (x, call.axis(0))
    } else {
        (x.reshape([x.shape().elements()]), 0)
    })
}

fn non_max_suppression<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (graph, scores) = (call.graph(), call.input_of_rank(1, 3)?.cast(DType::F32));
    let mut corners = call.shaped(0, (scores.dim(0), scores.dim(2), 4))?.cast(DType::F32);
    if call.flag("center_point_box") {
        let (center, half) = (corners.slice(2, ..2), corners.slice(2, 2..) / 2);
        corners = graph.concat(2, [center - half, center + half]);
    }
    let setting = |input: usize, dtype: DType, default: f64| {
        let given = call.optional(input).filter(|node| node.shape().elements().known() != Some(0));
        given.map_or_else(|| graph.full(dtype, (), default), |node| node.reshape(()).cast(dtype))
    };
    let settings =
        [setting(2, DType::I64, 0.0), setting(3, DType::F32, 0.0), setting(4, DType::F32, f64::NEG_INFINITY)];
    let (kind, results) =
        (HostKind::Extern(Extern::NonMaxSuppression), vec![(DType::I64, vec![None, Some(3.into())])]);
    Ok(graph.host(kind, &[&[corners, scores], &settings[..]].concat(), results, "boxes")?[0])
}
