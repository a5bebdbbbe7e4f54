//! Builds a graph from primitives that come with their types and shapes, as a saved program's do.
//!
//! Later stages trust a node's type and shape, with raw pointers. So each primitive is checked for
//! all that the builder methods guarantee, and what cannot be proved of the sizes is checked at each run.

use std::sync::Arc;

use fusegraph_codegen::ir::{BinaryOp, ReduceOp, Scalar};
use rustc_hash::FxHashMap;

use super::builder::with_origins;
use super::dag::{NodeId, Origin, Origins, Port, State};
use super::elementwise::{binary_takes, unary_takes};
use super::limits::STRIDES;
use super::op::{Constant, Convolution, Map, Op, ScanId, View};
use super::{Graph, Node};
use crate::error::{Place, Result, ensure, error};
use crate::tensor::{DType, Dim, Shape, Tensor};

pub(crate) struct Assembler {
    graph: Graph,
    /// What a constraint is put down to if its node has no origin.
    fallback: Arc<Origin>,
    /// The carries and elements of each scan that has not ended.
    entries: FxHashMap<ScanId, Vec<NodeId>>,
}

/// Gives up on a primitive unless a condition holds.
macro_rules! need {
    ($condition:expr) => {
        if !$condition {
            return None;
        }
    };
}

impl Assembler {
    /// Scans are numbered below `scans`.
    pub fn new(scans: usize) -> Self {
        let graph = Graph::new();
        graph.store().open_scans = vec![true; scans];
        let place = Place::Saved("a saved program".into());
        let fallback = Arc::new(Origin { op: "an op".into(), place, rank: 0, precision: Default::default() });
        Self { graph, fallback, entries: FxHashMap::default() }
    }

    pub fn finish(self) -> Graph {
        self.graph
    }

    /// Adds an input, which with an initial value is a state.
    pub fn input(&mut self, port: Port, initial: Option<Tensor>) -> Result<()> {
        let Port { name, dtype, shape, pinned } = port;
        let fits = |value: &Tensor| (value.dtype(), Shape::from(value.shape())) == (dtype, shape.clone());
        ensure!(initial.iter().all(fits), Format, "the state {name:?} differs from its initial value");
        with_origins([self.fallback.clone()].into(), || self.graph.require_sizes(&shape))?;
        let input = self.graph.add_input(&name, dtype, shape)?;
        let dag = &mut self.graph.store().dag;
        dag.inputs[input].pinned = pinned;
        dag.states.extend(initial.map(|initial| State { input, initial, output: None }));
        Ok(())
    }

    pub fn require(&mut self, smaller: Dim, larger: Dim, complaint: &str, origin: Arc<Origin>) -> Result<()> {
        with_origins([origin].into(), || self.graph.require(smaller, larger, || complaint.into()))
    }

    /// Adds a node. Nodes are numbered in the order that they are added.
    pub fn node(
        &mut self,
        op: Op,
        operands: &[usize],
        dtype: DType,
        shape: Shape,
        origins: Origins,
    ) -> Result<()> {
        let operands = operands.iter().map(|&number| self.earlier(number)).collect::<Result<Vec<_>>>()?;
        let complaint = || format!("{op:?} of {operands:?} cannot give {dtype}{shape}");
        let mut needs =
            self.needs(&op, &operands, dtype, &shape).ok_or_else(|| error!(Format, "{}", complaint()))?;
        needs.extend(shape.iter().map(|&size| (Dim::ZERO, size)));
        with_origins([origins.first().unwrap_or(&self.fallback).clone()].into(), || {
            needs.into_iter().try_for_each(|(smaller, larger)| self.graph.require(smaller, larger, complaint))
        })?;

        let id = with_origins(origins, || self.graph.push(op.clone(), &operands, dtype, shape))?.id;
        self.graph.check()?;
        match op {
            Op::Carry { scan, .. } | Op::Element(scan) => self.entries.entry(scan).or_default().push(id),
            Op::Scan { scan, .. } => self.graph.store().open_scans[scan] = false,
            Op::Input(input) => {
                let name = self.graph.store().dag.inputs[input].name.clone();
                self.graph.name(&name, id);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn output(&mut self, name: &str, node: usize) -> Result<()> {
        self.graph.output(name, self.result(node)?);
        self.graph.check()
    }

    /// Gives the state that is the input with this number its next value.
    pub fn assign(&mut self, input: usize, node: usize) -> Result<()> {
        let (node, port) = (self.result(node)?, self.graph.store().dag.inputs[input].clone());
        let Port { name, dtype, shape, .. } = port;
        ensure!(
            (node.dtype(), node.shape()) == (dtype, shape),
            Format,
            "the state {name:?} cannot take {node:?}"
        );
        self.graph.store().assignments.insert(input, node.id);
        Ok(())
    }

    fn earlier(&self, number: usize) -> Result<Node<'_>> {
        ensure!(number < self.graph.store().dag.len(), Format, "there is no earlier node {number}");
        Ok(self.graph.at(NodeId::new(number)))
    }

    /// A node that has one value in a run.
    fn result(&self, number: usize) -> Result<Node<'_>> {
        let node = self.earlier(number)?;
        let is_value = node.read(|node| node.scopes.is_empty() && !matches!(node.op, Op::Scan { .. }));
        ensure!(is_value, Format, "node {number} is a scan or in one, so it cannot be a result");
        Ok(node)
    }

    /// What a primitive needs of the sizes, as pairs of a smaller and a larger; or none, if it is never right.
    fn needs(&self, op: &Op, operands: &[Node<'_>], dtype: DType, shape: &Shape) -> Option<Vec<(Dim, Dim)>> {
        let is =
            |node: &Node<'_>, dtype: DType, shape: &[Dim]| node.dtype() == dtype && *node.shape() == *shape;
        let reads_scan = operands.iter().any(|node| matches!(node.primitive(), Op::Scan { .. }));
        need!(reads_scan == matches!(op, Op::Result(_)));
        // A scan's own operands may be within it, and within those around it.
        let is_within = |scan: ScanId, last: ScanId| {
            let is_open = self.graph.store().open_scans.get(scan) == Some(&true);
            is_open && operands.iter().all(|node| node.read(|node| node.scope().is_none_or(|it| it < last)))
        };
        let is_number = dtype != DType::Bool;

        let mut needs = Vec::new();
        need!(match (op, operands) {
            (&Op::Input(input), []) => {
                self.graph
                    .store()
                    .dag
                    .inputs
                    .get(input)
                    .is_some_and(|port| port.dtype == dtype && port.shape == *shape)
            }
            (Op::Constant(Constant(value)), []) =>
                value.dtype() == dtype && Shape::from(value.shape()) == *shape,
            (&Op::Literal(value), []) => shape.is_empty() && is_valid(value),
            (Op::Size(_), []) => shape.is_empty() && dtype == DType::I64,
            (Op::Iota, []) => shape.len() == 1 && dtype == DType::I64,
            (Op::Map(Map::Cast), [x]) => x.shape() == *shape,
            (&Op::Map(Map::Unary(op)), [x]) => is(x, dtype, shape) && unary_takes(op, dtype).0,
            (&Op::Map(Map::Binary(op)), [a, b]) => {
                let own = a.dtype();
                let result = if op.compares() { DType::Bool } else { own };
                a.shape() == *shape && is(b, own, shape) && dtype == result && binary_takes(op, own).0
            }
            (Op::Map(Map::Select), [condition, a, b]) => {
                is(condition, DType::Bool, shape) && is(a, dtype, shape) && is(b, dtype, shape)
            }
            (Op::View(view), [x]) => {
                needs = view_needs(view, &x.shape(), shape)?;
                x.dtype() == dtype
            }
            (&Op::Concat(axis), [_, ..]) => {
                let sizes = operands
                    .iter()
                    .map(|node| node.shape().get(axis).copied())
                    .collect::<Option<Vec<_>>>()?;
                shape.get(axis) == Some(&sizes.iter().copied().sum())
                    && operands.iter().zip(sizes).all(|(node, size)| is(node, dtype, &shape.with(axis, size)))
            }
            (Op::Reduce(op, axes), [x]) => {
                need!(axes.is_sorted_by(|a, b| a < b) && *axes.last()? < x.rank());
                let reduced = axes.iter().fold(x.shape(), |shape, &axis| shape.with(axis, 1));
                x.dtype() == dtype
                    && reduced == *shape
                    && (is_number || matches!(op, ReduceOp::Max | ReduceOp::Min))
            }
            (&Op::Gather(axis), [data, positions]) => {
                needs.push(indexes(*data, *positions, axis)?);
                data.dtype() == dtype && positions.shape() == *shape
            }
            (&Op::Scatter(axis, by), [data, positions, updates]) => {
                needs.push(indexes(*data, *positions, axis)?);
                let combines = |by| match by {
                    BinaryOp::Add | BinaryOp::Mul => is_number,
                    by => matches!(by, BinaryOp::Max | BinaryOp::Min),
                };
                is(data, dtype, shape)
                    && is(updates, dtype, &positions.shape())
                    && by.is_none_or(|by| combines(by) && dtype == dtype.widened())
            }
            (&Op::CumSum(axis), [x]) => is(x, dtype, shape) && axis < shape.len() && is_number,
            (&Op::TopK { axis, .. }, [x]) => {
                let (count, size) = (*shape.get(axis)?, *x.shape().get(axis)?);
                needs.push((count, size));
                dtype == DType::I64 && x.dtype() != DType::Bool && x.shape() == shape.with(axis, size)
            }
            (Op::MatMul, [a, b]) => {
                let (rows, depth) = (shape.len().checked_sub(2)?, *a.shape().last()?);
                dtype.widened() == DType::F32
                    && is(a, dtype, &shape.with(rows + 1, depth))
                    && is(b, dtype, &shape.with(rows, depth))
            }
            (Op::Conv(conv), [image, filter]) => {
                needs = conv_needs(conv, &image.shape(), &filter.shape(), shape)?;
                dtype.widened() == DType::F32 && image.dtype() == dtype && filter.dtype() == dtype
            }
            (&Op::Carry { scan, .. }, [initial]) => is_within(scan, scan) && is(initial, dtype, shape),
            (&Op::Element(scan), [sequence]) => {
                is_within(scan, scan) && sequence.dtype() == dtype && sequence.shape().get(1..) == Some(shape)
            }
            (&Op::Scan { scan, steps, carries }, _) => {
                needs.push((Dim::ZERO, steps));
                let (carried, next) = operands.get(..carries.checked_mul(2)?)?.split_at(carries);
                let belongs = |&id: &NodeId| match self.graph.at(id).primitive() {
                    Op::Carry { slot, .. } => carried.get(slot).is_some_and(|carry| carry.id == id),
                    _ => self.graph.at(id).operand(0).shape()[0] == steps,
                };
                is_within(scan, scan.checked_add(1)?)
                    && (dtype, shape.len()) == (DType::Bool, 0)
                    && self.entries.get(&scan).into_iter().flatten().all(belongs)
                    && carried.iter().zip(next).enumerate().all(|(slot, (carry, next))| {
                        carry.primitive() == Op::Carry { scan, slot }
                            && is(next, carry.dtype(), &carry.shape())
                    })
            }
            (&Op::Result(number), [whole]) => {
                let Op::Scan { steps, carries, .. } = whole.primitive() else { return None };
                need!(number.checked_add(carries)? < whole.read(|node| node.operands.len()));
                let (value, stacked) = (whole.operand(carries + number), usize::from(number >= carries));
                shape.starts_with(&[steps][..stacked]) && is(&value, dtype, &shape[stacked..])
            }
            _ => false,
        });
        Some(needs)
    }
}

/// Whether a constant's bits are those of a value of its type.
fn is_valid(Scalar { dtype, bits }: Scalar) -> bool {
    bits <= if dtype == DType::Bool { 1 } else { u64::MAX >> (64 - 8 * dtype.size()) }
}

fn are_positive(numbers: &[i64]) -> bool {
    numbers.iter().all(|number| STRIDES.contains(number))
}

/// What `positions` needs in order to pick from `data` along an axis.
fn indexes(data: Node<'_>, positions: Node<'_>, axis: usize) -> Option<(Dim, Dim)> {
    let (size, count) = (*data.shape().get(axis)?, *positions.shape().get(axis)?);
    need!(positions.dtype() == DType::I64 && positions.shape() == data.shape().with(axis, count));
    Some((positions.shape().elements().min(1), size))
}

fn view_needs(view: &View, old: &Shape, new: &Shape) -> Option<Vec<(Dim, Dim)>> {
    // The sizes before and after along the only axis that changes.
    let along = |axis: usize, new: &[Dim]| {
        let sizes = (*old.get(axis)?, *new.get(axis)?);
        (*old.with(axis, sizes.1) == *new).then_some(sizes)
    };
    let holds = |condition: bool| condition.then(Vec::new);
    match *view {
        View::Reshape => Some(vec![(old.elements(), new.elements()), (new.elements(), old.elements())]),
        View::Permute(ref order) => {
            need!(order.len() == old.len() && (0..old.len()).all(|axis| order.contains(&axis)));
            holds(order.iter().map(|&axis| &old[axis]).eq(new.iter()))
        }
        View::Expand => holds(
            old.len() == new.len()
                && old.iter().zip(new.iter()).all(|(old, new)| old == new || *old == Dim::ONE),
        ),
        View::Slice { axis, start, step } => {
            let (size, length) = along(axis, new)?;
            need!(step != 0 && (old.elements() * step + start).is_defined());
            let last = start + (length - 1) * step;
            let (lowest, highest) = if step > 0 { (start, last) } else { (last, start) };
            // An empty slice may start anywhere.
            let open = [(Dim::ZERO, lowest), (highest + 1, size)].into_iter().filter(|&(a, b)| !a.at_most(b));
            Some(open.map(|(a, b)| (Dim::ZERO, length.min(1) * (b - a))).collect())
        }
        View::Pad { axis, before, value } => {
            holds(along(axis, new).is_some() && is_valid(value) && (old.elements() * before).is_defined())
        }
        View::Window { axis, stride, dilation } => {
            let (&taps, rest) = new.split_last()?;
            let (size, count) = along(axis, rest)?;
            need!(are_positive(&[stride, dilation]));
            Some(vec![(Dim::ONE, taps), (count, (size - (taps - 1) * dilation - 1) / stride + 1)])
        }
        View::Unwindow { axis, stride, dilation } => {
            holds(along(axis, new).is_some() && axis + 1 < new.len() && are_positive(&[stride, dilation]))
        }
    }
}

fn conv_needs(conv: &Convolution, image: &Shape, filter: &Shape, shape: &Shape) -> Option<Vec<(Dim, Dim)>> {
    let rank = conv.axes.len() + 2;
    need!(rank > 2 && [image.len(), filter.len(), shape.len()] == [rank; 3] && are_positive(&[conv.groups]));
    need!(shape[..2] == [image[0], filter[0]]);
    need!(
        conv.axes.iter().all(|axis| are_positive(&[axis.stride, axis.dilation])
            && (image.elements() * axis.padding).is_defined())
    );
    let channels = [(image[1], filter[1] * conv.groups), (filter[0], filter[0] / conv.groups * conv.groups)];
    Some(channels.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]).collect())
}
