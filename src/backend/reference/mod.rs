//! The reference back end: evaluates the unoptimised graph one node at a time.
//!
//! It is the oracle of the tests and of `verify`, so it shares nothing with lowering and chooses
//! plainness over speed. Every value is a row-major tensor. Arithmetic is done in `f64` or `i128` and
//! converted to the node's type once for each result, so a sum is rounded only when it is complete.
//! A broadcast is held as its operand, and written out only for ops that cannot read it so.
//! 16-bit floats are held as `f32`: only casts, operands of matmul and conv, and outputs round to them.

mod along;
mod linear;
mod views;

use std::num::Wrapping;

use rustc_hash::FxHashMap;

use super::{Destination, Executable, Stopwatch};
use crate::error::{Result, bail, error};
use crate::graph::{Dag, Map, NodeData, NodeId, Op, ScanId, View, arithmetic};
use crate::tensor::{Location, Number, Sizes, Tensor};

pub(crate) fn compile(dag: Dag) -> Result<Box<dyn Executable>> {
    let is_live = dag.live();
    let live = || dag.ids().filter(|id| is_live[id.index()]);
    let (mut bodies, mut scans) = (FxHashMap::<_, Vec<_>>::default(), FxHashMap::default());
    for id in live() {
        bodies.entry(dag[id].scope()).or_default().push(id);
        if let Op::Scan { scan, .. } = dag[id].op {
            scans.insert(Some(scan), id);
        }
    }
    let mut last_reader = vec![None; dag.len()];
    for id in live() {
        for &operand in &dag[id].operands {
            // What a body reads from outside is needed until its scan has ended.
            let mut reader = id;
            while dag[reader].scope() > dag[operand].scope() {
                reader = scans[&dag[reader].scope()];
            }
            last_reader[operand.index()] = last_reader[operand.index()].max(Some(reader));
        }
    }
    dag.outputs.iter().for_each(|(_, id)| last_reader[id.index()] = None);
    let mut last_reads = vec![Vec::new(); dag.len()];
    for (id, reader) in live().filter_map(|id| Some((id, last_reader[id.index()]?))) {
        last_reads[reader.index()].push(id);
    }
    Ok(Box::new(Reference { dag, bodies, last_reads }))
}

struct Reference {
    dag: Dag,
    /// The nodes that outputs depend on, in order, by the scan whose steps compute them.
    bodies: FxHashMap<Option<ScanId>, Vec<NodeId>>,
    /// For each node, the values that are dead once it is computed.
    last_reads: Vec<Vec<NodeId>>,
}

impl Executable for Reference {
    fn run(
        &self,
        sizes: &Sizes,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        _: Option<&Stopwatch>,
    ) -> Result<()> {
        let mut run = Run { program: self, sizes, inputs, values: vec![Vec::new(); self.dag.len()] };
        run.body(None, 0, &[])?;
        for (&(_, id), destination) in self.dag.outputs.iter().zip(outputs) {
            let value = run.value(id)?.cast(self.dag[id].dtype)?;
            match destination {
                Destination::Host(bytes) => bytes.copy_from_slice(value.bytes()?),
                Destination::Device(memory) => memory.write(value.bytes()?)?,
            }
        }
        Ok(())
    }
}

struct Run<'a> {
    program: &'a Reference,
    sizes: &'a Sizes,
    inputs: &'a [Location<'a>],
    /// For each node, its value while it is needed. A scan has one for each of its results.
    values: Vec<Vec<Tensor>>,
}

impl Run<'_> {
    /// A node's value, or if it is a broadcast, what it is a broadcast of.
    fn held(&self, id: NodeId) -> &Tensor {
        &self.values[id.index()][0]
    }

    fn value(&self, id: NodeId) -> Result<Tensor> {
        views::expand(self.held(id), &self.sizes.shape(&self.program.dag[id].shape)?)
    }

    fn values(&self, ids: impl IntoIterator<Item = NodeId>) -> Result<Vec<Tensor>> {
        ids.into_iter().map(|id| self.value(id)).collect()
    }

    /// Computes one step of a scan, or with no `scope`, all that is outside every scan.
    fn body(&mut self, scope: Option<ScanId>, step: usize, carried: &[Tensor]) -> Result<()> {
        let program = self.program;
        for &id in program.bodies.get(&scope).into_iter().flatten() {
            let node = &program.dag[id];
            self.values[id.index()] = match node.op {
                Op::Scan { scan, steps, carries } => {
                    self.scan(node, scan, self.sizes.count(steps)?, carries)?
                }
                _ => vec![
                    self.evaluate(node, step, carried)
                        .map_err(|why| node.origins.iter().take(1).fold(why, |why, it| it.blame(why)))?,
                ],
            };
            program.last_reads[id.index()].iter().for_each(|dead| self.values[dead.index()].clear());
        }
        Ok(())
    }

    /// The final carries, and then the emitted values.
    fn scan(&mut self, node: &NodeData, scan: ScanId, steps: usize, carries: usize) -> Result<Vec<Tensor>> {
        let dag = &self.program.dag;
        let (current, rest) = node.operands.split_at(carries);
        let (next, emitted) = rest.split_at(carries);
        let mut results = self.values(current.iter().map(|&id| dag[id].operands[0]))?;
        let mut stacks = vec![Vec::new(); emitted.len()];
        for step in 0..steps {
            self.body(Some(scan), step, &results)?;
            results = self.values(next.iter().copied())?;
            let values = self.values(emitted.iter().copied())?;
            stacks.iter_mut().zip(values).for_each(|(stack, value)| stack.push(value));
        }
        for (stack, &id) in stacks.iter().zip(emitted) {
            let shape = [&[steps], &self.sizes.shape(&dag[id].shape)?[..]].concat();
            results.push(views::concat(stack, 0, dag[id].dtype.widened(), &shape)?);
        }
        Ok(results)
    }

    fn evaluate(&self, node: &NodeData, step: usize, carried: &[Tensor]) -> Result<Tensor> {
        let (dtype, shape) = (node.dtype.widened(), &self.sizes.shape(&node.shape)?[..]);
        if shape.contains(&0) {
            return Tensor::from_numbers(dtype, shape, []);
        }
        let operand = |number: usize| self.value(node.operands[number]);
        let held = |number: usize| self.held(node.operands[number]);
        match node.op {
            Op::Input(number) => match self.inputs[number] {
                Location::Host(bytes) => Tensor::from_bytes(node.dtype, shape, bytes)?.cast(dtype),
                Location::Device(..) => bail!(Internal, "the reference back end was given an input on a GPU"),
            },
            Op::Constant(ref constant) => constant.0.cast(dtype),
            Op::Literal(scalar) => Tensor::from_numbers(dtype, shape, [arithmetic::number(scalar)]),
            Op::Size(size) => Ok(Tensor::scalar(self.sizes.eval(size)?)),
            Op::Iota => Tensor::from_numbers(dtype, shape, (0..).map(Number::Integer)),
            Op::Map(map) => {
                let operand = |number| views::numbers(held(number), shape);
                let results: views::Numbers<'_> = match map {
                    Map::Unary(op) => Box::new(operand(0)?.map(move |x| arithmetic::unary(op, x, dtype))),
                    Map::Binary(op) => {
                        Box::new(operand(0)?.zip(operand(1)?).map(move |(a, b)| arithmetic::binary(op, a, b)))
                    }
                    Map::Select => {
                        let triples = operand(0)?.zip(operand(1)?.zip(operand(2)?));
                        Box::new(triples.map(|(test, (a, b))| if test == Number::Integer(0) { b } else { a }))
                    }
                    Map::Cast => Box::new(operand(0)?.map(|x| x.cast(node.dtype))),
                };
                Tensor::from_numbers(dtype, shape, results)
            }
            Op::View(View::Expand) => Ok(held(0).clone()),
            Op::View(ref view) => views::view(view, &operand(0)?, shape, self.sizes),
            Op::Concat(axis) => {
                views::concat(&self.values(node.operands.iter().copied())?, axis, dtype, shape)
            }
            Op::Reduce(op, ref axes) => along::reduce(op, axes, &operand(0)?, shape),
            Op::ArgReduce { axis, largest, last } => {
                along::arg_reduce(axis, largest, last, &operand(0)?, shape)
            }
            Op::Gather(axis) => along::gather(axis, &operand(0)?, &operand(1)?),
            Op::Scatter(axis, combiner) => {
                along::scatter(axis, combiner, &operand(0)?, &operand(1)?, &operand(2)?)
            }
            Op::CumSum(axis) => along::cumsum(axis, &operand(0)?),
            Op::TopK { axis, largest } => along::top_k(axis, largest, &operand(0)?, shape),
            Op::MatMul => {
                let depth = self.sizes.count(self.program.dag[node.operands[0]].shape[shape.len() - 1])?;
                let matmul =
                    if dtype.is_float() { linear::matmul::<f64> } else { linear::matmul::<Wrapping<i32>> };
                matmul(&held(0).cast(node.dtype)?, &held(1).cast(node.dtype)?, depth, shape)
            }
            Op::Conv(ref geometry) => {
                let (image, weight) = (operand(0)?.cast(node.dtype)?, operand(1)?.cast(node.dtype)?);
                let conv = if dtype.is_float() { linear::conv::<f64> } else { linear::conv::<Wrapping<i32>> };
                conv(geometry, &image, &weight, shape, self.sizes)
            }
            Op::Carry { slot, .. } => Ok(carried[slot].clone()),
            Op::Element(_) => views::element(held(0), step, shape),
            Op::Result(number) => Ok(self.values[node.operands[0].index()][number].clone()),
            Op::Scan { .. }
            | Op::Host(_)
            | Op::Parameter
            | Op::Attention(_)
            | Op::RawScores(_)
            | Op::Decode(_) => {
                bail!(Internal, "the reference back end has no value for {:?}", node.op)
            }
        }
    }
}

/// `count` items in a vector, or an error where the system has no room for them.
fn collected<T>(count: usize, items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let (mut all, bytes) = (Vec::new(), count.saturating_mul(size_of::<T>()));
    all.try_reserve_exact(count)
        .map_err(|_| error!(OutOfMemory, "could not allocate {bytes} bytes of host memory"))?;
    all.extend(items.take(count));
    Ok(all)
}
