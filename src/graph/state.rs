//! State: values that a session keeps from run to run.

use super::dag::State;
use super::op::Op;
use super::{Graph, Node, Operand};
use crate::error::{bail, ensure};
use crate::tensor::{Dim, Tensor};

impl Graph {
    /// A value that a [`Session`](crate::Session) keeps between runs, starting as `initial`. It is
    /// never folded. Its name is what sessions, files and other programs know it by.
    #[track_caller]
    pub fn state(&self, name: &str, initial: impl Into<Tensor>) -> Node<'_> {
        self.op("state", || {
            let mut initial: Tensor = initial.into();
            if !initial.is_lazy() {
                initial = initial.to_host()?;
                if initial.bytes()?.iter().all(|&byte| byte == 0) {
                    initial = Tensor::zeros(initial.dtype(), initial.shape())?;
                }
            }
            let (dtype, shape) = (initial.dtype(), initial.shape().into());
            let input = self.add_state(name, initial)?;
            Ok(self.push(Op::Input(input), &[], dtype, shape)?.named(name))
        })
    }

    pub(super) fn add_state(&self, name: &str, initial: Tensor) -> crate::Result<usize> {
        let input = self.add_input(name, initial.dtype(), initial.shape().into())?;
        // Another thread may have added a later one meanwhile.
        let states = &mut self.store().dag.states;
        states.insert(
            states.partition_point(|state| state.input < input),
            State { input, initial, output: None, spread: None },
        );
        Ok(input)
    }

    /// Gives a state a new value when the run ends. Within the run, the state keeps its old value.
    ///
    /// A state's shape is fixed, and `value` must broadcast to it. For a cache that grows, make a state of the
    /// full capacity and scatter into it, as a [`KvCache`](super::KvCache) does.
    ///
    /// An elementwise update, as an optimiser's is, takes no memory beyond the state's own.
    /// If `value` is a [`scatter`](Node::scatter) into the state and nothing else reads the state, as
    /// in a KV cache, only the elements that change are written.
    #[track_caller]
    pub fn assign<'g>(&'g self, state: Node<'g>, value: impl Operand<'g>) {
        self.attempt("assign", || {
            let input = match self.own(state)?.primitive() {
                Op::Input(input) if self.store().dag.state(input).is_some() => input,
                _ => bail!(Graph, "{state:?} is not a state: make one with `Graph::state`"),
            };
            let name = self.store().dag.inputs[input].name.clone();
            let value = self.fitted(state.alike(value)?, state, &name)?;
            let mut store = self.store();
            ensure!(
                store.dag[value.id].scopes.is_empty(),
                Graph,
                "a value in a scan's body cannot be assigned"
            );
            ensure!(
                store.assignments.insert(input, value.id).is_none(),
                Graph,
                "the state {name:?} is assigned twice"
            );
            store.touch();
            Ok(())
        });
    }

    /// `value` broadcast to the shape of a state, with none of its elements left out.
    fn fitted<'g>(&'g self, value: Node<'g>, state: Node<'g>, name: &str) -> crate::Result<Node<'g>> {
        let (given, shape) = (value.shape(), state.shape());
        let message = || {
            format!(
                "the state {name:?} is {state:?} and cannot hold {value:?}: a state's shape is fixed, so make it as \
                 large as it will get, and scatter into it"
            )
        };
        ensure!(given.len() <= shape.len(), Graph, "{}", message());
        for (&size, &wanted) in
            given.iter().rev().zip(shape.iter().rev()).filter(|(size, _)| **size != Dim::ONE)
        {
            self.require_equal(size, wanted, message)?;
        }
        if !given.is_empty() {
            self.require(given.elements(), shape.elements(), message)?;
        }
        Ok(value.expand(shape))
    }
}
