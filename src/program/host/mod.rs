//! The host program: runs a segmented graph, one host op after another. It is the same for every device.

mod custom;
mod externs;

use std::sync::Arc;

use self::custom::Custom;
use super::run::States;
use super::signature::check_guards;
use super::values::Given;
use super::{Inputs, Program};
use crate::backend::Stopwatch;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::graph::{Dag, Extern, Guard, HostKind, NodeData, NodeId, Op};
use crate::tensor::{DType, Dim, Shape, Sizes, Tensor};
use crate::world::{Transfer, World};

pub(super) struct HostProgram {
    dag: Dag,
    /// The guards that need no size from a step.
    first_guards: Vec<Guard>,
    steps: Vec<Step>,
    max_loop_steps: Option<usize>,
    device: Device,
}

struct Step {
    id: NodeId,
    action: Action,
    /// The guards whose last size it binds.
    guards: Vec<Guard>,
    /// The values that no later step reads.
    last_reads: Vec<NodeId>,
}

enum Action {
    Extern(Extern),
    Custom(Custom),
    If(Box<[HostProgram; 2]>),
    While(Box<HostProgram>, usize),
    /// A segment, or why it cannot run; and the number of its first launch among those of all segments.
    Call(Result<Program>, usize),
}

#[derive(Clone)]
enum Value<'a> {
    Ready(Given<'a>),
    /// A collective's result. The steps go on until one needs it.
    InFlight(Transfer),
}

/// Compiles the segments of a graph and its bodies, in order.
pub(super) struct Segments<'c> {
    pub compile: &'c dyn Fn(&Arc<Dag>) -> Result<Program>,
    pub device: &'c Device,
    pub compiled: Vec<Program>,
    pub max_loop_steps: Option<usize>,
}

/// Whether an error says only that a segment can never run, as is no fault in a branch that is never taken.
pub(super) fn is_never_runnable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Input | ErrorKind::Graph | ErrorKind::IndexOutOfRange)
}

impl HostProgram {
    pub fn new(dag: &Dag, segments: &mut Segments<'_>, is_body: bool) -> Result<Self> {
        let mut steps = Vec::new();
        for (id, host) in dag.hosts() {
            let mut body = |body: &Dag| Self::new(body, segments, true);
            let action = match &host.kind {
                HostKind::Extern(Extern::Custom(op)) => {
                    Action::Custom(Custom::new(op, segments.device).map_err(|error| blame(&dag[id], error))?)
                }
                HostKind::Extern(op) => Action::Extern(op.clone()),
                HostKind::If([a, b]) => Action::If([body(a)?, body(b)?].into()),
                HostKind::While { body: step, carries } => Action::While(body(step)?.into(), *carries),
                HostKind::Call(segment) => {
                    let first = segments.compiled.iter().map(|it| it.0.explanation.kernels.len()).sum();
                    let program = match (segments.compile)(segment) {
                        Err(error) if !is_body || !is_never_runnable(&error) => return Err(error),
                        program => program,
                    };
                    segments.compiled.extend(program.clone());
                    Action::Call(program, first)
                }
            };
            steps.push(Step { id, action, guards: Vec::new(), last_reads: Vec::new() });
        }
        let (binders, returned, mut first_guards) = (dag.binders(0), dag.returned(), Vec::new());
        let ids: Vec<_> = steps.iter().map(|step| step.id).collect();
        let step_of = |id: NodeId| ids.binary_search(&id).ok();
        for guard in &dag.guards {
            let last = guard.names().filter_map(|name| step_of(*binders.get(&name)?)).max();
            last.map_or(&mut first_guards, |step| &mut steps[step].guards).push(guard.clone());
        }
        for id in dag.ids().filter(|id| !returned[id.index()]) {
            dag.users(id)
                .filter_map(step_of)
                .max()
                .into_iter()
                .for_each(|step| steps[step].last_reads.push(id));
        }
        Ok(Self {
            dag: without_bodies(dag.clone()),
            first_guards,
            steps,
            max_loop_steps: segments.max_loop_steps,
            device: segments.device.clone(),
        })
    }

    /// Runs on `inputs`, and adds the sizes that it derives to `sizes`.
    pub fn run<'a>(
        &self,
        inputs: &[Given<'a>],
        sizes: &mut Sizes,
        stopwatch: Option<&Stopwatch>,
    ) -> Result<Vec<Given<'a>>> {
        let dag = &self.dag;
        dag.inputs
            .iter()
            .zip(inputs)
            .try_for_each(|(port, value)| bind(port.dtype, &port.shape, value, sizes))?;
        check_guards(&self.first_guards, sizes)?;
        let given = |id| {
            if let Op::Input(input) = dag[id].op { Some(Value::Ready(inputs[input].clone())) } else { None }
        };
        let mut values: Vec<_> = dag.ids().map(given).collect();
        let value = |values: &[Option<Value<'a>>], id: NodeId| match values[id.index()]
            .as_ref()
            .expect("it has been computed")
        {
            Value::Ready(value) => Ok(value.clone()),
            Value::InFlight(transfer) => transfer.wait().map(Given::Tensor),
        };
        for step in &self.steps {
            let node = &dag[step.id];
            let Op::Host(host) = &node.op else { unreachable!("a step is a host op") };
            let operands = node.operands.iter().map(|&id| value(&values, id)).collect::<Result<Vec<_>>>()?;
            step.last_reads.iter().for_each(|id| values[id.index()] = None);
            let results = if let Action::Extern(Extern::Collective(world, collective)) = step.action {
                let transfer = world.start(collective, operands[0].to_tensor(&self.device)?);
                vec![Value::InFlight(transfer), Value::Ready(Given::Borrowed(DType::U8, [0][..].into(), &[]))]
            } else {
                let results = self.step(step, operands, &host.results, sizes, stopwatch)?;
                ensure!(
                    results.len() == host.results.len(),
                    Format,
                    "a host op gives {} results",
                    results.len()
                );
                host.results
                    .iter()
                    .zip(&results)
                    .try_for_each(|((dtype, shape), it)| bind(*dtype, shape, it, sizes))?;
                results.into_iter().map(Value::Ready).collect()
            };
            for name in &host.binds {
                if sizes.get(name).is_none() {
                    sizes.insert(name.clone(), 0);
                }
            }
            check_guards(&step.guards, sizes)?;
            for user in dag.users(step.id) {
                values[user.index()] =
                    if let Op::Result(number) = dag[user].op { Some(results[number].clone()) } else { None };
            }
        }
        dag.outputs.iter().map(|&(_, id)| value(&values, id)).collect()
    }

    fn step<'a>(
        &self,
        step: &Step,
        mut operands: Vec<Given<'a>>,
        results: &[(DType, Shape)],
        sizes: &Sizes,
        stopwatch: Option<&Stopwatch>,
    ) -> Result<Vec<Given<'a>>> {
        let blame = |error| blame(&self.dag[step.id], error);
        let holds = |condition: &Given<'_>| condition.to_host()?.item::<bool>();
        match &step.action {
            Action::Extern(op) => {
                let operands = operands.iter().map(Given::to_host).collect::<Result<Vec<_>>>()?;
                Ok(externs::run(op, &operands).map_err(blame)?.into_iter().map(Given::Tensor).collect())
            }
            Action::Custom(op) => {
                Ok(op.run(&operands, results, sizes).map_err(blame)?.into_iter().map(Given::Tensor).collect())
            }
            Action::If(bodies) => {
                let (first, second) = operands[1..].split_at(bodies[0].dag.inputs.len());
                let (body, inputs) =
                    if holds(&operands[0])? { (&bodies[0], first) } else { (&bodies[1], second) };
                body.run(inputs, &mut sizes.clone(), stopwatch)
            }
            Action::While(body, carries) => {
                let (mut emitted, mut steps) = (vec![Vec::new(); results.len() - carries], 0);
                while holds(&operands[0])? {
                    if self.max_loop_steps == Some(steps) {
                        let message =
                            format_args!("the loop has not ended after {steps} steps, which is the limit");
                        return Err(blame(Error::new(ErrorKind::Limit, message)));
                    }
                    let mut outputs = body.run(&operands[1..], &mut sizes.clone(), stopwatch)?;
                    for (all, value) in emitted.iter_mut().zip(outputs.split_off(1 + carries)) {
                        all.push(value.to_host()?);
                    }
                    operands.splice(..=*carries, outputs);
                    steps += 1;
                }
                let stacked = emitted
                    .iter()
                    .zip(&results[*carries..])
                    .map(|(all, layout)| stack(all, layout, sizes).map_err(blame));
                operands.drain(1..=*carries).map(Ok).chain(stacked.map(|it| it.map(Given::Tensor))).collect()
            }
            Action::Call(program, first) => call(
                program.as_ref().map_err(Error::clone)?,
                operands,
                sizes,
                stopwatch.map(|it| (it, *first)),
            ),
        }
    }

    /// The ranks that it exchanges data with, if it does.
    pub fn world(&self) -> Option<World> {
        self.steps.iter().find_map(|step| {
            if let Action::Extern(Extern::Collective(world, _)) = step.action { Some(world) } else { None }
        })
    }

    pub fn compilations(&self) -> usize {
        let of = |step: &Step| match &step.action {
            Action::Extern(_) | Action::Custom(_) => 0,
            Action::If(bodies) => bodies.iter().map(Self::compilations).sum(),
            Action::While(body, _) => body.compilations(),
            Action::Call(program, _) => program.as_ref().map_or(0, Program::compilations),
        };
        self.steps.iter().map(of).sum()
    }
}

fn blame(node: &NodeData, error: Error) -> Error {
    node.origins.iter().take(1).fold(error, |error, origin| origin.blame(error))
}

/// A compiled program has no more use for the bodies or the fallbacks, which hold weights.
fn without_bodies(mut dag: Dag) -> Dag {
    dag.fallbacks.clear();
    let emptied = dag.hosts().map(|(id, host)| (id, host.with_kind(HostKind::Extern(Extern::Size))));
    emptied.collect::<Vec<_>>().into_iter().for_each(|(id, host)| dag.set_op(id, Op::Host(host)));
    dag
}

fn call<'a>(
    program: &Program,
    operands: Vec<Given<'a>>,
    sizes: &Sizes,
    stopwatch: Option<(&Stopwatch, usize)>,
) -> Result<Vec<Given<'a>>> {
    let ports = program.inputs();
    let carriers = ports[operands.len()..]
        .iter()
        .map(|port| Ok::<_, Error>(Given::Borrowed(port.dtype, sizes.shape(&port.shape)?, &[])));
    let values = operands.into_iter().map(Ok).chain(carriers);
    let inputs = Inputs(
        ports.iter().zip(values).map(|(port, value)| Ok((port.name(), value?))).collect::<Result<_>>()?,
    );
    let launches = stopwatch.map_or(0, |_| program.0.explanation.kernels.len());
    let own = stopwatch.map(|_| Stopwatch::new(launches));
    let outputs = program.0.run_timed(inputs, &mut None, &mut States::new(), own.as_ref())?;
    if let Some(((all, first), own)) = stopwatch.zip(own) {
        (0..launches).for_each(|launch| all.add(first + launch, own.total(launch)));
    }
    Ok(outputs.tensors.into_iter().map(Given::Tensor).collect())
}

/// Gives each name in `shape` that has no value yet the size that `value` has there, and checks the rest.
fn bind(dtype: DType, shape: &Shape, value: &Given<'_>, sizes: &mut Sizes) -> Result<()> {
    let (given_type, given) = value.layout();
    sizes.learn(shape, given);
    let fits = given_type == Some(dtype) && sizes.shape(shape)?[..] == *given;
    ensure!(fits, Format, "a value that should be {dtype}{shape} has the shape {given:?} when {sizes}");
    Ok(())
}

/// What a loop has emitted, along a new axis 0. After no steps, the sizes that only a step would give are 0.
fn stack(values: &[Tensor], (dtype, shape): &(DType, Shape), sizes: &Sizes) -> Result<Tensor> {
    let Some(first) = values.first() else {
        let empty = shape.iter().map(|&size| sizes.count(sizes.apply(size).substitute(&|_| Some(Dim::ZERO))));
        return Tensor::from_bytes(*dtype, &empty.collect::<Result<Vec<_>>>()?, &[]);
    };
    let other = values.iter().find(|it| (it.dtype(), it.shape()) != (first.dtype(), first.shape()));
    ensure!(
        other.is_none(),
        Input,
        "the loop emits {first:?} at one step and {:?} at another",
        other.unwrap_or(first)
    );
    Tensor::build(first.dtype(), &[&[values.len()], first.shape()].concat(), |bytes| {
        bytes
            .chunks_exact_mut(first.byte_len().max(1))
            .zip(values)
            .try_for_each(|(target, value)| value.read(target))
    })
}
