//! A program's interface, and the checking of a run's inputs against it.

use std::sync::{Arc, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::run::States;
use super::values::{Given, Inputs, check_filled, names};
use crate::device::Device;
use crate::error::{Error, Result, bail, ensure, error};
use crate::graph::{Constant, Dag, Guard, Port, State, is_countable};
use crate::tensor::{Location, Shape, ShapeEnv, Sizes, Tensor};

pub(super) struct Signature {
    /// All inputs of the executable: the user's and the states.
    pub ports: Vec<Port>,
    pub inputs: Vec<Port>,
    /// Their initial values stay on the host, or in their files.
    pub states: Vec<State>,
    /// For each state that is never assigned, its initial value on the device, once a run has needed that.
    resident: Vec<OnceLock<Tensor>>,
    pub outputs: Arc<[Port]>,
    /// The range of every named size of the inputs.
    pub env: ShapeEnv,
    numbers: FxHashMap<Arc<str>, usize>,
    pub guards: Vec<Guard>,
    /// The shapes of the graph's values that have named sizes, each once.
    shapes: Vec<Shape>,
}

impl Signature {
    pub fn of(dag: &Dag, promised: &ShapeEnv) -> Result<Self> {
        let names = dag.inputs.iter().flat_map(|port| port.shape.iter()).flat_map(|size| size.names());
        let env = ShapeEnv(names.map(|name| (name.clone(), promised.range(&name))).collect());
        for (name, range) in &promised.0 {
            require_name(&env, name)?;
            ensure!(!range.is_empty(), Input, "the range {range:?} of the size {name:?} is empty");
        }
        let mut numbers: FxHashMap<_, _> = dag.inputs.iter().map(|port| port.name.clone()).zip(0..).collect();
        dag.states.iter().for_each(|state| _ = numbers.remove(&dag.inputs[state.input].name));
        let (ports, mut guards) = (dag.inputs.clone(), dag.guards.clone());
        // The host program checks those on derived sizes.
        guards.retain(|guard| !dag.is_segmented || guard.names().all(|name| env.0.contains_key(&name)));
        let mut seen = FxHashSet::default();
        let shapes = dag.ids().map(|id| &dag[id].shape).filter(|&it| it.known().is_none() && seen.insert(it));
        Ok(Self {
            shapes: shapes.cloned().collect(),
            ports,
            inputs: dag.input_ports(),
            states: dag.states.clone(),
            resident: dag.states.iter().map(|_| OnceLock::new()).collect(),
            outputs: dag.output_ports().into(),
            env,
            numbers,
            guards,
        })
    }

    /// The inputs in the graph's order, where `device` can read them, and the sizes that they give.
    pub fn bind<'a>(
        &self,
        inputs: Inputs<'a>,
        states: &States,
        device: &Device,
    ) -> Result<(SmallVec<[Given<'a>; 2]>, Sizes)> {
        let mut ordered: SmallVec<[Option<Given<'a>>; 2]> = self.ports.iter().map(|_| None).collect();
        for (number, state) in self.states.iter().enumerate() {
            let value = states.get(&self.ports[state.input].name).cloned();
            ordered[state.input] =
                Some(Given::Tensor(value.map_or_else(|| self.initial_value(number, device), Ok)?));
        }
        for (name, value) in inputs.0 {
            let Some(&number) = self.numbers.get(name) else {
                bail!(Input, "there is no input {name:?}; the inputs are {}", names(&self.inputs))
            };
            ensure!(ordered[number].replace(value).is_none(), Input, "the input {name:?} is given twice");
        }
        for (port, value) in self.ports.iter().zip(&mut ordered).filter(|(_, value)| value.is_none()) {
            *value = port
                .default
                .as_ref()
                .map(|Constant(default)| default.to_host().map(Given::Tensor))
                .transpose()?;
        }
        if ordered.iter().any(Option::is_none) {
            let unfilled = self.ports.iter().zip(&ordered).filter(|(_, value)| value.is_none());
            return Err(missing(&unfilled.map(|(port, _)| port).collect::<Vec<_>>()));
        }
        let given = self.ports.iter().zip(ordered.into_iter().flatten());
        let values = given.map(|(port, value)| prepare(port, value, device));
        let values = values.collect::<Result<SmallVec<_>>>()?;
        self.ports.iter().zip(&values).try_for_each(|(port, value)| check_pinned(port, value))?;
        let sizes = self.sizes(&values)?;
        Ok((values, sizes))
    }

    /// A state's initial value, on `device`. One that is assigned is read once, so its copy is not kept.
    pub fn initial_value(&self, state: usize, device: &Device) -> Result<Tensor> {
        let (State { initial, output, .. }, resident) = (&self.states[state], &self.resident[state]);
        let value = resident.get().cloned().map_or_else(|| initial.to_device(device), Ok)?;
        Ok(if output.is_some() { value } else { resident.get_or_init(|| value).clone() })
    }

    /// The names of the states that a run assigns, in the order of their new values among the outputs.
    pub fn assigned(&self) -> impl Iterator<Item = &Arc<str>> {
        self.states.iter().filter(|state| state.output.is_some()).map(|state| &self.ports[state.input].name)
    }

    /// The name of one of the executable's outputs: the user's, or the state whose new value it is.
    pub fn output_name(&self, output: usize) -> &str {
        let state = self.states.iter().find(|state| state.output == Some(output));
        state.map_or_else(|| &self.outputs[output], |state| &self.ports[state.input]).name()
    }

    /// A typical value for each named size, within its range.
    pub fn typical_sizes(&self) -> Sizes {
        self.env.typical_sizes(self.env.0.keys().cloned())
    }

    /// Sizes that the user gives by name, checked as a run's are.
    pub fn given_sizes<'a>(&self, given: impl IntoIterator<Item = (&'a str, usize)>) -> Result<Sizes> {
        let mut sizes = Sizes::default();
        for (name, size) in given {
            require_name(&self.env, name)?;
            ensure!(sizes.get(name).is_none(), Input, "the size {name:?} is given twice");
            sizes.insert(name.into(), size.try_into().unwrap_or(i64::MAX));
        }
        if let Some(name) = self.env.0.keys().find(|name| sizes.get(name).is_none()) {
            bail!(Input, "the size {name:?} needs a value");
        }
        self.check(&sizes).map(|()| sizes)
    }

    fn sizes(&self, values: &[Given<'_>]) -> Result<Sizes> {
        let mut sizes = Sizes::default();
        let given = || self.ports.iter().zip(values.iter().map(|value| value.layout().1));
        given().for_each(|(port, shape)| sizes.learn(&port.shape, shape));
        for (Port { name, shape: declared, .. }, shape) in given() {
            if sizes.shape(declared)?[..] != *shape {
                let when = if declared.known().is_some() { String::new() } else { format!(" where {sizes}") };
                bail!(Input, "the input {name:?} must have the shape {declared}{when}, not {shape:?}");
            }
        }
        self.check(&sizes).map(|()| sizes)
    }

    fn check(&self, sizes: &Sizes) -> Result<()> {
        for (name, range) in &self.env.0 {
            if let Some(size) = sizes.get(name).filter(|size| !range.contains(size)) {
                let max = if *range.end() == i64::MAX { "up".into() } else { format!("to {}", range.end()) };
                let min = range.start();
                bail!(Input, "the size {name:?} is {size}, but the program was compiled for {min} {max}");
            }
        }
        check_guards(&self.guards, sizes)?;
        // A value that is never stored is not bounded by memory, and kernels count its points.
        for shape in &self.shapes {
            let is_countable = is_countable(shape.iter().map(|&size| sizes.apply(size)));
            ensure!(
                is_countable,
                Input,
                "the shape {shape} is too large, or has an undefined size, when {sizes}"
            );
        }
        Ok(())
    }
}

pub(super) fn check_guards(guards: &[Guard], sizes: &Sizes) -> Result<()> {
    for Guard { smaller, larger, message, origin } in guards {
        if sizes.eval(*smaller)? > sizes.eval(*larger)? {
            let sizes = sizes.given_and(&[smaller.names(), larger.names()].concat());
            return Err(origin.blame(error!(Input, "{message} when {sizes}")));
        }
    }
    Ok(())
}

/// The error of a run that lacks these inputs.
fn missing(ports: &[&Port]) -> Error {
    if let [Port { name, dtype, shape, .. }] = ports {
        return error!(Input, "the input {name:?}, {dtype}{shape}, is missing");
    }
    let lines = ports.iter().map(|Port { name, dtype, shape, .. }| format!("\n  {name:?}, {dtype}{shape}"));
    error!(Input, "{} inputs are missing:{}", ports.len(), lines.collect::<String>())
}

fn require_name(env: &ShapeEnv, name: &str) -> Result<()> {
    let names: Vec<_> = env.0.keys().collect();
    ensure!(
        env.0.contains_key(name),
        Input,
        "no input has a size named {name:?}; the named sizes are {names:?}"
    );
    Ok(())
}

/// Refuses any value of a pinned input but the one that the program was made for.
fn check_pinned(port: &Port, value: &Given<'_>) -> Result<()> {
    let Some(Constant(pinned)) = &port.pinned else { return Ok(()) };
    let is_same = match value {
        Given::Tensor(tensor) => tensor.to_host()?.bytes()? == pinned.bytes()?,
        Given::Borrowed(_, _, bytes) => *bytes == pinned.bytes()?,
        Given::Number(_) => false,
    };
    let name = &port.name;
    let message = "decides a shape, so it must equal the example that the model was loaded with";
    ensure!(is_same && value.layout().1 == pinned.shape(), Input, "the input {name:?} {message}");
    Ok(())
}

/// `value` as data of the port's type that `device` can read.
fn prepare<'a>(port: &Port, value: Given<'a>, device: &Device) -> Result<Given<'a>> {
    let Port { name, dtype, .. } = port;
    if let (Some(given), _) = value.layout() {
        ensure!(given == *dtype, Input, "the input {name:?} must be {dtype}, not {given}");
    }
    let is_scalar_as_vector = port.shape.is_empty() && value.layout().1 == [1];
    Ok(match value {
        Given::Borrowed(dtype, _, bytes) if is_scalar_as_vector => {
            prepare(port, Given::Borrowed(dtype, SmallVec::new(), bytes), device)?
        }
        Given::Tensor(tensor) if is_scalar_as_vector => {
            prepare(port, Given::Tensor(tensor.reshape([])?), device)?
        }
        Given::Number(number) => {
            ensure!(number.fits(*dtype), Input, "the input {name:?} must be {dtype}, which {number} is not");
            Given::Tensor(Tensor::from_numbers(*dtype, &[], [number])?)
        }
        Given::Borrowed(_, ref shape, bytes) => {
            check_filled(name, *dtype, shape, bytes.len())?;
            value
        }
        Given::Tensor(tensor) => match tensor.location() {
            Location::Device(..) if tensor.device() != *device => Given::Tensor(tensor.to_host()?),
            _ => Given::Tensor(tensor),
        },
    })
}
