//! The primitives that are not elementwise: sources, views, reductions, indexing and GEMMs.

use fusegraph_codegen::ir::{BinaryOp, ReduceOp};

use super::file::Attribute;
use super::patterns::unbroadcast;
use super::{Source, Writer, axis, borrowed, held};
use crate::error::{Result, bail};
use crate::graph::arithmetic::number;
use crate::graph::{Convolution, NodeId, Op, Sliding, View};
use crate::tensor::{DType, Dim, Number, Shape};

impl Writer {
    pub(super) fn primitive(&mut self, source: &Source<'_>, id: NodeId) -> Result<String> {
        let (dag, node) = (source.dag, &source.dag[id]);
        let (dtype, operand) = (node.dtype, |number: usize| source.operand(id, number));
        Ok(match node.op {
            Op::Literal(scalar) => self.constant(held(dtype), &[], [number(scalar).cast(dtype)]),
            Op::Size(size) => self.scalar_size(size)?,
            Op::Iota => self.range(Dim::ZERO, 1, node.shape[0])?,
            Op::Map(map) => self.map(source, id, map)?,
            Op::View(ref view) => {
                self.view(view, operand(0), dtype, [&dag[node.operands[0]].shape, &node.shape])?
            }
            Op::Concat(along) => {
                self.op_with("Concat", &Vec::from_iter((0..node.operands.len()).map(operand)), [axis(along)])
            }
            Op::Reduce(op, ref axes) => {
                let (axes, is_ordered) = (
                    self.integers(axes.iter().map(|&axis| axis as i64)),
                    matches!(op, ReduceOp::Max | ReduceOp::Min),
                );
                let kind =
                    if op == ReduceOp::Product { "ReduceProd".into() } else { format!("Reduce{op:?}") };
                let order = if is_ordered { dtype } else { held(dtype) };
                let values = self.ordered(operand(0), order);
                let reduced = self.as_numbers(dtype, [&values], |writer, [values]| {
                    Ok(writer.op(&kind, &[values, &axes]))
                })?;
                let reduced = self.ordered(&reduced, order);
                self.wrapped(&reduced, dtype)
            }
            Op::ArgReduce { axis: along, largest, last } => {
                let keys = self.keys(source, node.operands[0]);
                let attributes = [axis(along), ("select_last_index", Attribute::Integer(last.into()))];
                self.op_with(if largest { "ArgMax" } else { "ArgMin" }, &[&keys], attributes)
            }
            Op::TopK { axis: along, largest } => {
                let (keys, count, results) = (
                    self.keys(source, node.operands[0]),
                    self.size(node.shape[along])?,
                    [self.fresh(), self.fresh()],
                );
                self.push(
                    "TopK",
                    &[&keys, &count],
                    results.to_vec(),
                    [axis(along), ("largest", Attribute::Integer(largest.into()))],
                );
                results[1].clone()
            }
            Op::Gather(along) => {
                let (positions, rank) = (unbroadcast(dag, node.operands[1]), node.shape.len());
                let (shape, length) = (&dag[positions].shape, node.shape[along]);
                let own = (along + shape.len()).checked_sub(rank).filter(|&own| shape[own] == length);
                match own.filter(|&own| shape.with(own, 1).iter().all(|&size| size == Dim::ONE)) {
                    Some(_) => {
                        let vector = self.reshape(&source.names[&positions], &[length])?;
                        self.op_with("Gather", &[operand(0), &vector], [axis(along)])
                    }
                    None => self.op_with("GatherElements", &[operand(0), operand(1)], [axis(along)]),
                }
            }
            Op::Scatter(along, combiner) => {
                let (reduction, order) = match combiner {
                    None => ("none", held(dtype)),
                    Some(BinaryOp::Add) => ("add", held(dtype)),
                    Some(BinaryOp::Mul) => ("mul", held(dtype)),
                    Some(op) => (if op == BinaryOp::Max { "max" } else { "min" }, dtype),
                };
                let [data, updates] = [0, 2].map(|number| self.ordered(operand(number), order));
                let attributes = [axis(along), ("reduction", Attribute::Text(reduction))];
                let scattered = self.op_with("ScatterElements", &[&data, operand(1), &updates], attributes);
                let scattered = self.ordered(&scattered, order);
                self.wrapped(&scattered, dtype)
            }
            Op::CumSum(along) => {
                let along = self.scalar(DType::I64, along as i64);
                let sums = self.op("CumSum", &[operand(0), &along]);
                self.wrapped(&sums, dtype)
            }
            Op::MatMul => {
                let (lhs, rhs) = (node.operands[0], unbroadcast(dag, node.operands[1]));
                let is_matrix = dag[rhs].shape.last_chunk::<2>() == dag[node.operands[1]].shape.last_chunk();
                self.op(
                    "MatMul",
                    &[&source.names[&lhs], if is_matrix { &source.names[&rhs] } else { operand(1) }],
                )
            }
            Op::Conv(ref conv) => self.conv(source, id, conv)?,
            Op::Carry { .. } | Op::Element(_) => self.fresh(),
            ref op => bail!(Internal, "{op:?} is no primitive of a user's graph"),
        })
    }

    /// The values of a node in a form that can be ranked.
    fn keys(&mut self, source: &Source<'_>, id: NodeId) -> String {
        match source.dag[id].dtype {
            DType::Bool => self.cast(&source.names[&id], DType::Bool, DType::I32),
            dtype => self.ordered(&source.names[&id], dtype),
        }
    }

    /// `start`, `start + step` and so on.
    fn range(&mut self, start: Dim, step: i64, length: Dim) -> Result<String> {
        let bounds = [start, start + length * step, step.into()].map(|size| self.scalar_size(size));
        Ok(self.op("Range", &borrowed(&bounds.into_iter().collect::<Result<Vec<_>>>()?)))
    }

    pub(super) fn reshape(&mut self, value: &str, shape: &[Dim]) -> Result<String> {
        self.sizes(shape)
            .map(|sizes| self.op_with("Reshape", &[value, &sizes], [("allowzero", Attribute::Integer(1))]))
    }

    pub(super) fn expand(&mut self, value: &str, shape: &[Dim]) -> Result<String> {
        self.sizes(shape).map(|sizes| self.op("Expand", &[value, &sizes]))
    }

    fn transpose(&mut self, value: &str, order: impl Iterator<Item = usize>) -> String {
        self.op_with(
            "Transpose",
            &[value],
            [("perm", Attribute::Integers(order.map(|axis| axis as i64).collect()))],
        )
    }

    fn slice(&mut self, value: &str, along: usize, start: Dim, step: i64, length: Dim) -> Result<String> {
        let arguments = [
            self.size(start)?,
            self.size(start + length * step)?,
            self.integers([along as i64]),
            self.integers([step]),
        ];
        Ok(self.op("Slice", &[&[value], &borrowed(&arguments)[..]].concat()))
    }

    /// Moves the elements `before` places into an axis that is `length` long, where it was `old`. It may crop them.
    pub(super) fn pad(
        &mut self,
        value: &str,
        dtype: DType,
        along: usize,
        [before, old, length]: [Dim; 3],
        fill: Number,
    ) -> Result<String> {
        let added = [before.max(0), (length - before - old).max(0)];
        let mut padded = value.to_owned();
        if added != [Dim::ZERO; 2] {
            let arguments =
                [self.sizes(&added)?, self.constant(held(dtype), &[], [fill]), self.integers([along as i64])];
            padded = self.op("Pad", &[&[value], &borrowed(&arguments)[..]].concat());
        }
        if added[0] + old + added[1] == length {
            Ok(padded)
        } else {
            self.slice(&padded, along, (-before).max(0), 1, length)
        }
    }

    fn view(&mut self, view: &View, value: &str, dtype: DType, [old, shape]: [&Shape; 2]) -> Result<String> {
        let last = shape.len().saturating_sub(1);
        match *view {
            View::Reshape if old == shape => Ok(value.to_owned()),
            View::Reshape => self.reshape(value, shape),
            View::Permute(ref order) => Ok(self.transpose(value, order.iter().copied())),
            View::Expand | View::Stretch(_) => self.expand(value, shape),
            View::Slice { axis: along, start, step: step @ 1.. } => {
                self.slice(value, along, start, step, shape[along])
            }
            View::Slice { axis: along, start, step } => self
                .range(start, step, shape[along])
                .map(|places| self.op_with("Gather", &[value, &places], [axis(along)])),
            View::Pad { axis: along, before, value: fill } => {
                self.pad(value, dtype, along, [before, old[along], shape[along]], number(fill))
            }
            View::Window { axis: along, stride, dilation } => {
                let (starts, taps) = (
                    self.range(Dim::ZERO, stride, shape[along])?,
                    self.range(Dim::ZERO, dilation, shape[last])?,
                );
                let starts = self.reshape(&starts, &[shape[along], Dim::ONE])?;
                let places = self.op("Add", &[&starts, &taps]);
                let windows = self.op_with("Gather", &[value, &places], [axis(along)]);
                Ok(self.transpose(&windows, (0..=last).filter(|&axis| axis != along + 1).chain([along + 1])))
            }
            // An element that no window has is read from one more window, of zeros.
            View::Col2Im { axis: along, stride, dilation } => {
                let (places, taps) =
                    (self.range(Dim::ZERO, 1, shape[along])?, self.range(Dim::ZERO, dilation, shape[last])?);
                let places =
                    self.reshape(&places, &Shape::from(vec![1; shape.len()]).with(along, shape[along]))?;
                let (starts, windows) = (self.op("Sub", &[&places, &taps]), self.scalar_size(old[along])?);
                let (stride, zero) = (self.scalar(DType::I64, stride), self.scalar(DType::I64, 0));
                let window = self.op("Div", &[&starts, &stride]);
                let window = self.op("Clip", &[&window, &zero, &windows]);
                let start = self.op("Mul", &[&window, &stride]);
                let is_whole = self.op("Equal", &[&start, &starts]);
                let window = self.op("Where", &[&is_whole, &window, &windows]);
                let window = self.expand(&window, shape)?;
                let padded = self.pad(
                    value,
                    dtype,
                    along,
                    [Dim::ZERO, old[along], old[along] + 1],
                    Number::Integer(0),
                )?;
                Ok(self.op_with("GatherElements", &[&padded, &window], [axis(along)]))
            }
        }
    }

    fn conv(&mut self, source: &Source<'_>, id: NodeId, conv: &Convolution) -> Result<String> {
        let (dag, node) = (source.dag, &source.dag[id]);
        let ([image, filter], count) =
            ([0, 1].map(|number| &dag[node.operands[number]].shape), conv.axes.len());
        let (mut padded, mut pads) = (source.operand(id, 0).to_owned(), vec![0; 2 * count]);
        for (number, &Sliding { stride, dilation, padding }) in conv.axes.iter().enumerate() {
            let along = number + 2;
            let reach = (node.shape[along] - 1) * stride + (filter[along] - 1) * dilation + 1;
            // Padding as much after as before often gives the same windows, and is a constant where the reach is not.
            let gives_shape = |after: Dim| (image[along] + padding + after - reach) / stride == Dim::ZERO;
            let after = [padding, Dim::ZERO, reach - padding - image[along]]
                .into_iter()
                .find(|&after| gives_shape(after));
            match (padding.known(), after.and_then(Dim::known)) {
                (Some(before @ 0..), Some(after @ 0..)) => {
                    (pads[number], pads[count + number]) = (before, after)
                }
                _ => {
                    padded = self.pad(
                        &padded,
                        node.dtype,
                        along,
                        [padding, image[along], reach],
                        Number::Integer(0),
                    )?
                }
            }
        }
        let each = |part: fn(&Sliding) -> i64| Attribute::Integers(conv.axes.iter().map(part).collect());
        let convolve = |writer: &mut Self, operands: [&str; 2]| {
            let attributes = [
                ("group", Attribute::Integer(conv.groups)),
                ("strides", each(|axis| axis.stride)),
                ("dilations", each(|axis| axis.dilation)),
                ("pads", Attribute::Integers(pads.clone())),
            ];
            writer.op_with("Conv", &operands, attributes)
        };
        let operands = [&padded[..], source.operand(id, 1)];
        Ok(if node.dtype.is_float() {
            convolve(self, operands)
        } else {
            self.in_limbs(operands, node.dtype, convolve)
        })
    }
}
