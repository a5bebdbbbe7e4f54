//! A session's states as whole values: saving and loading them, and keeping those of several ranks in step.

use std::path::Path;
use std::sync::Arc;

use super::run::States;
use super::{Compiled, Session};
use crate::error::{Result, ensure};
use crate::graph::{Spread, is_optimizers};
use crate::tensor::{Tensor, Tensors};
use crate::world::{Collective, World};

impl Compiled {
    /// The states that are spread over ranks, by name.
    fn spread(&self) -> impl Iterator<Item = (&Arc<str>, &Spread)> {
        let signature = &self.signature;
        signature
            .states
            .iter()
            .filter_map(|state| Some((&signature.ports[state.input].name, state.spread.as_ref()?)))
    }

    /// Gives the states that all ranks hold the values of rank 0.
    pub(super) fn broadcast_states(&self, states: &mut States) -> Result<()> {
        for (name, Spread { world, .. }) in self.spread().filter(|(_, spread)| spread.sharded.is_none()) {
            let value = world.start(Collective::Broadcast { root: 0 }, states[name].to_host()?).wait()?;
            states.insert(name.clone(), value);
        }
        Ok(())
    }
}

impl Session {
    /// Every state but the optimisers' own, on the host: what [`Graph::freeze`](crate::Graph::freeze) takes, and what
    /// [`Tensors::save`] writes as a file of weights.
    pub fn parameters(&self) -> Result<Tensors> {
        let states = self.settled();
        states
            .iter()
            .filter(|(name, _)| !is_optimizers(name))
            .map(|(name, it)| Ok((&**name, it.to_host()?)))
            .collect()
    }

    /// Writes every state to a `.safetensors` or `.npz` file.
    ///
    /// In [data-parallel](crate::Optimizer::data_parallel) training every rank must call this. Rank 0 writes the file, with
    /// any shards joined, and all return when it has.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (compiled, mut states) = (&self.program.0, self.settled().clone());
        let world: Option<World> = compiled.spread().next().map(|(_, spread)| spread.world);
        for (name, Spread { world, sharded }) in compiled.spread() {
            if let Some(shape) = sharded {
                let all = world.start(Collective::AllGather, states[name].to_host()?).wait()?;
                states.insert(name.clone(), all.part(0, all.dtype(), shape)?);
            }
        }
        let write =
            || states.iter().map(|(name, tensor)| (&**name, tensor.clone())).collect::<Tensors>().save(&path);
        let Some(world) = world else { return write() };
        let written = if world.rank() == 0 { write() } else { Ok(()) };
        let is_written =
            world.start(Collective::Broadcast { root: 0 }, Tensor::scalar(written.is_ok())).wait();
        written?;
        ensure!(is_written?.item()?, Io, "rank 0 could not write {}", path.as_ref().display());
        Ok(())
    }

    /// Reads every state from a file, which may hold other tensors too. On an error no state changes.
    ///
    /// The file may be from any number of ranks, with or without sharding.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (file, names) = (Tensors::load(&path)?, self.settled().keys().cloned().collect::<Vec<_>>());
        let read = |name: Arc<str>| {
            let mut value = file.get(&name)?.clone();
            if let Some((_, Spread { world, sharded: Some(shape) })) =
                self.program.0.spread().find(|it| *it.0 == name)
            {
                ensure!(
                    value.shape() == *shape,
                    Input,
                    "the state {name:?} has the shape {shape:?}, and cannot take {value:?}"
                );
                value = shard(&value, *world)?;
            }
            self.fitted(&name, &value).map(|value| (name, value))
        };
        let loaded = names
            .into_iter()
            .map(read)
            .collect::<Result<_>>()
            .map_err(|error| error.within(path.as_ref().display()))?;
        *self.changed() = loaded;
        Ok(())
    }
}

/// This rank's equal share of a value's elements. The last shares are filled up with zeros.
fn shard(whole: &Tensor, world: World) -> Result<Tensor> {
    Tensor::build(whole.dtype(), &[whole.elements().div_ceil(world.size())], |bytes| {
        let own = whole.bytes()?.chunks(bytes.len().max(1)).nth(world.rank()).unwrap_or_default();
        bytes.fill(0);
        bytes[..own.len()].copy_from_slice(own);
        Ok(())
    })
}
