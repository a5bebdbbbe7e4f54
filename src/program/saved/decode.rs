//! From the schema to a graph. Every number in a file is doubted: places are looked up here, and the
//! graph's [`Assembler`] checks each node against its operands.

use std::sync::Arc;

use fusegraph_codegen::ir::Scalar;
use rustc_hash::FxHashMap;

use super::schema::{self, Expr, Formula};
use crate::error::{Result, ensure, error};
use crate::graph::{
    Assembler, Constant, Convolution, Dag, Extern, Graph, Host, HostKind, MAX_DEPTH, MAX_RANK, Map, Op,
    Origin, Place, Port, Sliding, View,
};
use crate::tensor::{DType, Dim, Shape, Tensor};

/// The item that a file refers to by its place in a list.
pub(super) fn item<'a, T>(list: &'a [T], place: usize, what: &str) -> Result<&'a T> {
    list.get(place).ok_or_else(|| error!(Format, "there is no {what} {place}"))
}

/// The bodies that have been read and that no host op has taken yet, each with how deep others lie within it.
type Bodies = Vec<Option<(Arc<Dag>, usize)>>;

pub(super) fn graph(saved: &schema::Graph, tensors: &[Tensor]) -> Result<Graph> {
    let mut bodies = Bodies::new();
    for body in &saved.bodies {
        let (graph, depth) = one_graph(body, tensors, &mut bodies)?;
        let dag = graph.into_dag()?;
        ensure!(
            dag.states.is_empty() && depth <= MAX_DEPTH,
            Format,
            "a body has a state, or is nested too deep"
        );
        bodies.push(Some((Arc::new(dag), depth)));
    }
    Ok(one_graph(saved, tensors, &mut bodies)?.0)
}

fn one_graph(saved: &schema::Graph, tensors: &[Tensor], bodies: &mut Bodies) -> Result<(Graph, usize)> {
    let origins: Vec<_> = saved.origins.iter().enumerate().map(origin).collect();
    let origin = |&place: &usize| item(&origins, place, "origin").cloned();
    let mut decoder = Decoder { tensors, sizes: Vec::new() };
    for formula in &saved.formulas {
        decoder.sizes.push(decoder.formula(formula)?);
    }

    let mut assembler = Assembler::new(saved.nodes.len());
    // Inputs that share a tensor share its copy too.
    let mut copies = FxHashMap::<usize, Tensor>::default();
    let mut tensor = |place: usize| -> Result<Tensor> {
        let copy = copies.get(&place).map_or_else(|| decoder.tensor(place), Ok)?.to_host()?;
        copies.insert(place, copy.clone());
        Ok(copy)
    };
    for input in &saved.inputs {
        let port = Port {
            name: input.name.as_str().into(),
            dtype: input.dtype,
            shape: decoder.shape(&input.shape)?,
            pinned: input.pinned.map(&mut tensor).transpose()?.map(Constant),
            default: input.default.map(|place| decoder.tensor(place).cloned()).transpose()?.map(Constant),
        };
        let zeros = || {
            let shape = port.shape.known().ok_or_else(|| error!(Format, "a state's shape is not fixed"))?;
            Tensor::zeros(port.dtype, &shape)
        };
        let initial = input.state.as_ref().map(|state| state.initial.map_or_else(zeros, &mut tensor));
        assembler.input(port, initial.transpose()?)?;
    }
    for guard in &saved.constraints {
        let (smaller, larger) = (decoder.size(guard.smaller)?, decoder.size(guard.larger)?);
        assembler.require(smaller, larger, &guard.complaint, origin(&guard.origin)?)?;
    }
    let mut depth = 0;
    let mut body = |place: usize| {
        let (dag, within) = bodies
            .get_mut(place)
            .and_then(Option::take)
            .ok_or_else(|| error!(Format, "there is no body {place}"))?;
        depth = depth.max(within + 1);
        Ok(dag)
    };
    for (number, node) in saved.nodes.iter().enumerate() {
        let mut add = || {
            let (op, shape) = (decoder.op(&node.op, node.dtype, &mut body)?, decoder.shape(&node.shape)?);
            assembler.node(
                op,
                &node.operands,
                node.dtype,
                shape,
                node.origins.iter().map(origin).collect::<Result<_>>()?,
            )
        };
        add().map_err(|error| error.within(format_args!("node {number}")))?;
    }
    saved.outputs.iter().try_for_each(|output| assembler.output(&output.name, output.node))?;
    for (number, input) in saved.inputs.iter().enumerate() {
        input
            .state
            .as_ref()
            .and_then(|state| state.next)
            .map(|next| assembler.assign(number, next))
            .transpose()?;
    }
    Ok((assembler.finish(), depth))
}

fn origin((rank, origin): (usize, &schema::Origin)) -> Arc<Origin> {
    let place = match &origin.place {
        schema::Place::Code(location) => Place::Saved(location.clone()),
        schema::Place::Model(name) => Place::Model(name.clone()),
    };
    let precision = origin.precision.map(Into::into);
    Arc::new(Origin { op: origin.op.as_str().into(), place, rank, precision })
}

struct Decoder<'a> {
    tensors: &'a [Tensor],
    /// The value of each formula so far.
    sizes: Vec<Dim>,
}

impl Decoder<'_> {
    fn tensor(&self, place: usize) -> Result<&Tensor> {
        item(self.tensors, place, "tensor")
    }

    fn formula(&self, formula: &Formula) -> Result<Dim> {
        let size = match formula.parts() {
            Ok((operation, a, b)) => self.size(a)?.combine(operation, self.size(b)?),
            Err(name) => Dim::named(name),
        };
        size.is_defined()
            .then_some(size)
            .ok_or_else(|| error!(Format, "formula {} has no value", self.sizes.len()))
    }

    fn size(&self, size: Expr) -> Result<Dim> {
        match size {
            Expr::Known(value) => Ok(value.into()),
            Expr::Computed { formula } => item(&self.sizes, formula, "formula").copied(),
        }
    }

    fn shape(&self, shape: &[Expr]) -> Result<Shape> {
        ensure!(shape.len() <= MAX_RANK, Format, "a shape has more than {MAX_RANK} axes");
        shape.iter().map(|&size| self.size(size)).collect()
    }

    fn op(
        &self,
        op: &schema::Op,
        dtype: DType,
        mut body: impl FnMut(usize) -> Result<Arc<Dag>>,
    ) -> Result<Op> {
        use schema::Op as Saved;
        let scalar = |bits| Scalar { dtype: dtype.widened(), bits };
        Ok(match *op {
            Saved::Input(input) => Op::Input(input),
            Saved::Constant(tensor) => Op::Constant(Constant(self.tensor(tensor)?.clone())),
            Saved::Literal(bits) => Op::Literal(scalar(bits)),
            Saved::Size(size) => Op::Size(self.size(size)?),
            Saved::Iota => Op::Iota,
            Saved::Unary(op) => Op::Map(Map::Unary(op)),
            Saved::Binary(op) => Op::Map(Map::Binary(op.0)),
            Saved::Select => Op::Map(Map::Select),
            Saved::Cast => Op::Map(Map::Cast),
            Saved::Reshape => Op::View(View::Reshape),
            Saved::Permute(ref order) => Op::View(View::Permute(order[..].into())),
            Saved::Expand => Op::View(View::Expand),
            Saved::Stretch { axis } => Op::View(View::Stretch(axis)),
            Saved::Slice { axis, start, step } => {
                Op::View(View::Slice { axis, start: self.size(start)?, step })
            }
            Saved::Pad { axis, before, value } => {
                Op::View(View::Pad { axis, before: self.size(before)?, value: scalar(value) })
            }
            Saved::Window { axis, stride, dilation } => Op::View(View::Window { axis, stride, dilation }),
            Saved::Unwindow { axis, stride, dilation } => Op::View(View::Col2Im { axis, stride, dilation }),
            Saved::Concat { axis } => Op::Concat(axis),
            Saved::Reduce { by, ref axes } => Op::Reduce(by, axes[..].into()),
            Saved::ArgReduce { axis, largest, last } => Op::ArgReduce { axis, largest, last },
            Saved::Gather { axis } => Op::Gather(axis),
            Saved::Scatter { axis, by } => Op::Scatter(axis, by.map(|by| by.0)),
            Saved::Cumsum { axis } => Op::CumSum(axis),
            Saved::TopK { axis, largest } => Op::TopK { axis, largest },
            Saved::Matmul => Op::MatMul,
            Saved::Conv { ref axes, groups } => {
                let axis = |&schema::Sliding { stride, dilation, padding }| {
                    Ok(Sliding { stride, dilation, padding: self.size(padding)? })
                };
                Op::Conv(Convolution { axes: axes.iter().map(axis).collect::<Result<_>>()?, groups })
            }
            Saved::Carry { scan, slot } => Op::Carry { scan, slot },
            Saved::Element { scan } => Op::Element(scan),
            Saved::Scan { scan, steps, carries } => Op::Scan { scan, steps: self.size(steps)?, carries },
            Saved::Result(number) => Op::Result(number),
            Saved::Host { ref kind, ref results, ref binds } => {
                let kind = match *kind {
                    schema::HostKind::Size => HostKind::Extern(Extern::Size),
                    schema::HostKind::Nonzero => HostKind::Extern(Extern::NonZero),
                    schema::HostKind::Unique { sorted } => HostKind::Extern(Extern::Unique { sorted }),
                    schema::HostKind::NonMaxSuppression => HostKind::Extern(Extern::NonMaxSuppression),
                    schema::HostKind::If([a, b]) => HostKind::If([body(a)?, body(b)?]),
                    schema::HostKind::While { body: step, carries } => {
                        HostKind::While { body: body(step)?, carries }
                    }
                    schema::HostKind::Call(segment) => HostKind::Call(body(segment)?),
                };
                let results =
                    results.iter().map(|it| Ok((it.dtype, self.shape(&it.shape)?))).collect::<Result<_>>()?;
                Op::Host(Host::new(kind, results, binds.iter().map(|name| name.as_str().into()).collect()))
            }
        })
    }
}
