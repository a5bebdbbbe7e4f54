//! One run of a program: from checked inputs and state to outputs and new state.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::buffers::{Buffers, Lent};
use super::values::Given;
use super::{Compiled, Engine, Inputs, Outputs};
use crate::backend::{Destination, Stopwatch};
use crate::device::{Device, Memory};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::graph::State;
use crate::tensor::{DType, Location, Sizes, Tensor, byte_count};

/// State by name.
pub(super) type States = BTreeMap<Arc<str>, Tensor>;

type Shape = SmallVec<[usize; 4]>;

impl Compiled {
    /// Runs once. Outputs go into `buffers` if there are any, and are returned otherwise.
    /// A state that `states` lacks has its initial value.
    pub(super) fn run(
        &self,
        inputs: Inputs<'_>,
        mut buffers: Option<Buffers<'_>>,
        states: &mut States,
    ) -> Result<Outputs> {
        let (again, had_buffers) = ((!self.fallbacks.is_empty()).then(|| inputs.clone()), buffers.is_some());
        match (self.run_timed(inputs, &mut buffers, states, None), again) {
            (Err(error), Some(inputs))
                if error.kind() == ErrorKind::Input && buffers.is_some() == had_buffers =>
            {
                self.fallbacks.iter().find_map(|it| it.run(self, &inputs, &mut buffers)).unwrap_or(Err(error))
            }
            (Err(error), _) => {
                if let Engine::Host(host) = &self.engine {
                    host.world().inspect(|world| world.fail());
                }
                Err(error)
            }
            (outputs, _) => outputs,
        }
    }

    /// As [`Self::run`] with no fallback, and with each kernel's time added to `stopwatch`, if there is one.
    /// It takes `buffers` only once the inputs have passed every guard.
    pub(super) fn run_timed(
        &self,
        inputs: Inputs<'_>,
        buffers: &mut Option<Buffers<'_>>,
        states: &mut States,
        stopwatch: Option<&Stopwatch>,
    ) -> Result<Outputs> {
        let signature = &self.signature;
        let name = |state: &State| &signature.ports[state.input].name;
        let in_place = |state: &State| self.in_place.get(&state.output?).copied();
        for (number, state) in signature.states.iter().enumerate() {
            match (states.get_mut(name(state)), in_place(state)) {
                // A state that is updated in place must be this run's alone.
                (Some(value), Some(_)) => value.make_unique(&self.device)?,
                (None, Some(_)) => {
                    _ = states.insert(name(state).clone(), state.initial.copy_to(&self.device)?)
                }
                (Some(value), None) if value.identity() == state.initial.identity() => {
                    *value = signature.initial_value(number, &self.device)?;
                }
                (Some(value), None) if value.device() == Device::cpu() => {
                    *value = value.to_device(&self.device)?
                }
                _ => {}
            }
        }
        let (mut values, mut sizes) = signature.bind(inputs, states, &self.device)?;
        let executable = match &self.engine {
            Engine::Kernels(executable) => executable,
            Engine::Host(host) => {
                return self.deliver(&host.run(&values, &mut sizes, stopwatch)?, buffers.take(), states);
            }
        };
        let shapes = self.output_shapes(&sizes)?;
        let mut lent = buffers
            .take()
            .map(|buffers| buffers.ordered(&signature.outputs, &shapes, &self.device))
            .transpose()?;

        let mut results: SmallVec<[(Memory, DType, Shape); 2]> = SmallVec::new();
        for (port, shape) in signature.outputs.iter().zip(shapes).filter(|_| lent.is_none()) {
            results.push((self.device.allocate(byte_count(port.dtype, &shape)?)?, port.dtype, shape));
        }
        let returned = results.len();
        // All that can fail comes before any state is taken.
        let assigned = || signature.states.iter().filter(|state| state.output.is_some());
        let allocate =
            |state: &State| in_place(state).is_none().then(|| self.device.allocate(state.initial.byte_len()));
        for (state, memory) in
            assigned().zip(assigned().map(|it| allocate(it).transpose()).collect::<Result<Vec<_>>>()?)
        {
            let memory = memory.or_else(|| {
                values[state.input] = Given::Borrowed(state.initial.dtype(), Shape::new(), &[]);
                states.remove(name(state))?.into_memory()
            });
            results.push((
                memory.expect("the state was made unique"),
                state.initial.dtype(),
                state.initial.shape().into(),
            ));
        }

        let locations: SmallVec<[Location<'_>; 4]> = values.iter().map(Given::location).collect();
        let owned = results.iter_mut().map(|(memory, ..)| match memory {
            Memory::Host(host) => Destination::Host(host.bytes_mut()),
            memory => Destination::Device(memory),
        });
        let destinations = lent.iter_mut().flatten().map(Lent::destination).chain(owned);
        let outcome =
            executable.run(&sizes, &locations, &mut destinations.collect::<SmallVec<[_; 2]>>(), stopwatch);

        let mut tensors =
            results.into_iter().map(|(memory, dtype, shape)| Tensor::from_memory(dtype, &shape, memory));
        let outputs =
            Outputs { ports: signature.outputs.clone(), tensors: tensors.by_ref().take(returned).collect() };
        let (mut touched, failure) = (Vec::new(), outcome.as_ref().err().map(Error::kind));
        for (state, tensor) in assigned().zip(tensors) {
            match (failure, in_place(state)) {
                (Some(_), None) => continue,
                (Some(ErrorKind::Device), Some(true)) | (Some(_), Some(false)) => touched.push(name(state)),
                _ => {}
            }
            states.insert(name(state).clone(), tensor);
        }
        outcome.map(|()| outputs).map_err(|error| match touched[..] {
            [] => error,
            _ => error.reworded(
                error.kind(),
                format_args!("{error}; the states {touched:?} are updated in place, and may have changed"),
            ),
        })
    }

    /// Hands out what a host program has computed: the outputs, and then the new values of the states.
    fn deliver(
        &self,
        values: &[Given<'_>],
        buffers: Option<Buffers<'_>>,
        states: &mut States,
    ) -> Result<Outputs> {
        let signature = &self.signature;
        let mut tensors =
            values.iter().map(|value| value.to_tensor(&self.device)).collect::<Result<SmallVec<[_; 2]>>>()?;
        let new_values: Vec<_> = tensors.drain(signature.outputs.len()..).collect();
        if let Some(buffers) = buffers {
            let shapes: Vec<Shape> = tensors.iter().map(|tensor| tensor.shape().into()).collect();
            for (lent, tensor) in
                buffers.ordered(&signature.outputs, &shapes, &self.device)?.iter_mut().zip(tensors.drain(..))
            {
                match lent.destination() {
                    Destination::Host(bytes) => tensor.read(bytes)?,
                    Destination::Device(memory) => memory.write(tensor.to_host()?.bytes()?)?,
                }
            }
        }
        states.extend(signature.assigned().cloned().zip(new_values));
        Ok(Outputs { ports: signature.outputs.clone(), tensors })
    }

    pub(super) fn output_shapes(&self, sizes: &Sizes) -> Result<SmallVec<[Shape; 2]>> {
        self.signature.outputs.iter().map(|port| sizes.shape(&port.shape)).collect()
    }

    /// Refuses a program whose assignments would be lost.
    pub(super) fn require_no_assignments(&self) -> Result<()> {
        if let Some(name) = self.signature.assigned().next() {
            bail!(Input, "the program assigns the state {name:?}: run it in a `Session`");
        }
        Ok(())
    }
}
