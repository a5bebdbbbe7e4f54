//! The reference back end: evaluates the unoptimised graph one node at a time.
//!
//! It is the oracle of the tests and of `verify`, so it shares nothing with lowering and chooses
//! plainness over speed. Every value is a row-major tensor. Arithmetic is done in `f64` or `i128` and
//! converted to the node's type once for each result, so a sum is rounded only when it is complete.
//! 16-bit floats are held as `f32`: only casts, operands of matmul and conv, and outputs round to them.

mod along;
mod arithmetic;
mod linear;
mod views;

use rustc_hash::FxHashMap;

use super::{Destination, Executable, Stopwatch};
use crate::error::{Result, bail};
use crate::graph::{Dag, NodeData, NodeId, Op, ScanId};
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
            let value = run.value(id).cast(self.dag[id].dtype)?;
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
    fn value(&self, id: NodeId) -> &Tensor {
        &self.values[id.index()][0]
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
                _ => vec![self.evaluate(node, step, carried)?],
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
        let mut results: Vec<_> = current.iter().map(|&id| self.value(dag[id].operands[0]).clone()).collect();
        let mut stacks = vec![Vec::new(); emitted.len()];
        for step in 0..steps {
            self.body(Some(scan), step, &results)?;
            results = next.iter().map(|&id| self.value(id).clone()).collect();
            stacks.iter_mut().zip(emitted).for_each(|(stack, &id)| stack.push(self.value(id).clone()));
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
        let operands = || node.operands.iter().map(|&id| self.value(id).clone()).collect::<Vec<_>>();
        let rounded = |number: usize| operand(number).cast(node.dtype);
        match node.op {
            Op::Input(number) => match self.inputs[number] {
                Location::Host(bytes) => Tensor::from_bytes(node.dtype, shape, bytes)?.cast(dtype),
                Location::Device(..) => bail!(Internal, "the reference back end was given an input on a GPU"),
            },
            Op::Constant(ref constant) => constant.0.cast(dtype),
            Op::Literal(scalar) => Tensor::from_numbers(dtype, shape, [arithmetic::number(scalar)]),
            Op::Size(size) => Ok(Tensor::scalar(self.sizes.eval(size)?)),
            Op::Iota => Tensor::from_numbers(dtype, shape, (0..).map(Number::Integer)),
            Op::Map(map) => arithmetic::map(map, &operands(), node.dtype, shape),
            Op::View(ref view) => views::view(view, operand(0), shape, self.sizes),
            Op::Concat(axis) => views::concat(&operands(), axis, dtype, shape),
            Op::Reduce(op, ref axes) => along::reduce(op, axes, operand(0), shape),
            Op::Gather(axis) => along::gather(axis, operand(0), operand(1)),
            Op::Scatter(axis, combiner) => along::scatter(axis, combiner, operand(0), operand(1), operand(2)),
            Op::CumSum(axis) => along::cumsum(axis, operand(0)),
            Op::TopK { axis, largest } => along::top_k(axis, largest, operand(0), shape),
            Op::MatMul => linear::matmul(&rounded(0)?, &rounded(1)?, shape),
            Op::Conv(ref geometry) => linear::conv(geometry, &rounded(0)?, &rounded(1)?, shape, self.sizes),
            Op::Carry { slot, .. } => Ok(carried[slot].clone()),
            Op::Element(_) => views::element(operand(0), step),
            Op::Result(number) => Ok(self.values[node.operands[0].index()][number].clone()),
            Op::Scan { .. } | Op::Attention { .. } | Op::Product(_) => {
                bail!(Internal, "the reference back end has no value for {:?}", node.op)
            }
        }
    }
}
