//! The processes of a distributed job, and the collectives between them. MPI and NCCL move all the data.
//!
//! [`launcher`] finds out whether there are other ranks. One thread for each process, the [`worker`], then makes every call of
//! [`mpi`] and [`nccl`], in the order that the collectives were started.

mod launcher;
mod mpi;
mod nccl;
mod worker;

use std::fmt;
use std::sync::OnceLock;

pub(crate) use self::worker::Transfer;
use self::worker::Worker;
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// The processes that `mpiexec` or `srun` has started together, each with its *rank*. With no launcher it is this
/// process alone, and collectives do nothing.
///
/// Every rank must run the same collectives in the same order. If one fails a run, ends, or runs another collective, the
/// others' runs fail with [`ErrorKind::Collective`](crate::ErrorKind::Collective), and so do all later ones.
///
/// ```
/// # use fusegraph::{DType, Graph, World};
/// let world = World::join()?;
/// let graph = Graph::new();
/// graph.output("ranks", graph.full(DType::I64, (), 1).all_reduce(world));
/// assert_eq!(graph.run(())?.get("ranks")?.item::<i64>()?, world.size() as i64);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct World(Option<&'static Worker>);

/// Each acts along axis 0, on which the ranks' parts lie in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast { root: usize },
}

impl Collective {
    /// The type that it moves a `dtype` in. Sums have few types, and the rest moves bytes.
    pub fn wire_type(self, dtype: DType) -> DType {
        match self {
            Self::AllGather | Self::Broadcast { .. } => dtype,
            _ if dtype.is_float() => dtype.widened(),
            _ => DType::I64,
        }
    }
}

impl World {
    /// Meets the other ranks, the first time that it is called. Call it before anything is compiled: from then on
    /// [`Device::best`](crate::Device::best) is this rank's own GPU, and the CPU uses this rank's share of the cores.
    ///
    /// Under a launcher it is an error if no MPI library that suits it can be loaded. With none, it loads nothing.
    pub fn join() -> Result<Self> {
        static WORLD: OnceLock<Result<World>> = OnceLock::new();
        let join = || launcher::find()?.map(Worker::start).transpose().map(Self);
        WORLD.get_or_init(join).clone()
    }

    /// This process's number, from 0.
    pub fn rank(self) -> usize {
        self.0.map_or(0, |worker| worker.rank)
    }

    /// The number of ranks.
    pub fn size(self) -> usize {
        self.0.map_or(1, |worker| worker.size)
    }

    /// Queues a collective after those that have been started, on the tensor's device.
    pub(crate) fn start(self, collective: Collective, tensor: Tensor) -> Transfer {
        match self.0 {
            Some(worker) => worker.submit(collective, tensor),
            None => Transfer::ended(Ok(tensor)),
        }
    }

    /// Tells the others that this rank will not take part in what they wait for.
    pub(crate) fn fail(self) {
        self.0.inspect(|worker| worker.fail());
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}
