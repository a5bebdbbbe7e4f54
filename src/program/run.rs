//! One run of a program: from checked inputs and state to outputs and new state.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::buffers::{Buffers, Lent};
use super::values::Given;
use super::{Compiled, Inputs, Outputs};
use crate::backend::{Destination, Stopwatch};
use crate::device::Memory;
use crate::error::{Result, ensure};
use crate::graph::Port;
use crate::tensor::{DType, Location, Tensor, byte_count};

/// State by name.
pub(super) type States = BTreeMap<Arc<str>, Tensor>;

type Sizes = SmallVec<[usize; 4]>;

impl Compiled {
    /// Runs once. Outputs go into `buffers` if there are any, and are returned otherwise.
    /// A state that `states` lacks has its initial value.
    pub(super) fn run(
        &self,
        inputs: Inputs<'_>,
        buffers: Option<Buffers<'_>>,
        states: &mut States,
    ) -> Result<Outputs> {
        self.run_timed(inputs, buffers, states, None)
    }

    /// As [`Self::run`], with each kernel's time added to `stopwatch`, if there is one.
    pub(super) fn run_timed(
        &self,
        inputs: Inputs<'_>,
        buffers: Option<Buffers<'_>>,
        states: &mut States,
        stopwatch: Option<&Stopwatch>,
    ) -> Result<Outputs> {
        let signature = &self.signature;
        let (mut values, sizes) = signature.bind(inputs, states, &self.device)?;
        let shapes = signature
            .outputs
            .iter()
            .map(|port| sizes.shape(&port.shape))
            .collect::<Result<SmallVec<[_; 2]>>>()?;
        let mut lent =
            buffers.map(|buffers| buffers.ordered(&signature.outputs, &shapes, &self.device)).transpose()?;

        let mut results: SmallVec<[(Memory, DType, Sizes); 2]> = SmallVec::new();
        for (port, shape) in signature.outputs.iter().zip(shapes).filter(|_| lent.is_none()) {
            results.push((self.device.allocate(byte_count(port.dtype, &shape)?)?, port.dtype, shape));
        }
        let returned = results.len();
        // A state that is updated in place must be this run's alone. All that can fail comes first.
        let assigned = || signature.states.iter().filter(|state| state.output.is_some());
        let mut fresh = Vec::new();
        for state in assigned() {
            let in_place = state.output.is_some_and(|output| self.in_place.contains(&output));
            if in_place {
                values[state.input] = Given::Borrowed(state.initial.dtype(), Sizes::new(), &[]);
                let name = &signature.ports[state.input].name;
                states
                    .entry(name.clone())
                    .or_insert_with(|| state.initial.clone())
                    .make_unique(&self.device)?;
            }
            fresh.push(if in_place { None } else { Some(self.device.allocate(state.initial.byte_len())?) });
        }
        for (state, memory) in assigned().zip(fresh) {
            let name = &signature.ports[state.input].name;
            let memory =
                memory.or_else(|| states.remove(name)?.into_memory()).expect("the state was made unique");
            results.push((memory, state.initial.dtype(), state.initial.shape().into()));
        }

        let locations: SmallVec<[Location<'_>; 4]> = values.iter().map(Given::location).collect();
        let owned = results.iter_mut().map(|(memory, ..)| match memory {
            Memory::Host(host) => Destination::Host(host.bytes_mut()),
            memory => Destination::Device(memory),
        });
        let destinations = lent.iter_mut().flatten().map(Lent::destination).chain(owned);
        let outcome = self.executable.run(
            &sizes,
            &locations,
            &mut destinations.collect::<SmallVec<[_; 2]>>(),
            stopwatch,
        );

        let mut tensors =
            results.into_iter().map(|(memory, dtype, shape)| Tensor::from_memory(dtype, &shape, memory));
        let outputs =
            Outputs { ports: signature.outputs.clone(), tensors: tensors.by_ref().take(returned).collect() };
        let mut touched = Vec::new();
        for (state, tensor) in assigned().zip(tensors) {
            let name = &signature.ports[state.input].name;
            if outcome.is_ok()
                || !states.contains_key(name) && state.output.is_some_and(|it| self.in_place.contains(&it))
            {
                touched.extend(outcome.is_err().then_some(name));
                states.insert(name.clone(), tensor);
            }
        }
        outcome.map(|()| outputs).map_err(|error| match touched[..] {
            [] => error,
            _ => error.reworded(
                error.kind(),
                format_args!("{error}; the states {touched:?} are updated in place, and may have changed"),
            ),
        })
    }

    /// Refuses a program whose assignments would be lost.
    pub(super) fn require_no_assignments(&self) -> Result<()> {
        let assigned = self.signature.states.iter().find(|state| state.output.is_some());
        let name = assigned.map(|state| Port::name(&self.signature.ports[state.input]));
        ensure!(
            name.is_none(),
            Input,
            "the program assigns the state {:?}: run it in a `Session`",
            name.unwrap_or("")
        );
        Ok(())
    }
}
