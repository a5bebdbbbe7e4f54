//! Collectives as ops. Each is a host op that also passes on a token, so that every rank runs them in the order written.

use super::{Extern, HostKind, Node};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Dim};
use crate::world::{Collective, World};

impl<'g> Node<'g> {
    /// The sum of this value over all ranks, which each of them gets.
    ///
    /// As for all collectives, the gradient is that of the sum of all ranks' losses. One cannot be inside a branch, a loop
    /// or a scan, nor can its program be saved or exported.
    #[track_caller]
    pub fn all_reduce(self, world: World) -> Self {
        self.graph.op("all_reduce", || self.collective(world, Collective::AllReduce))
    }

    /// All ranks' values one after another along axis 0, in the order of the ranks. They must have the same shape.
    #[track_caller]
    pub fn all_gather(self, world: World) -> Self {
        self.graph.op("all_gather", || self.collective(world, Collective::AllGather))
    }

    /// This rank's equal part, along axis 0, of the sum of this value over all ranks.
    #[track_caller]
    pub fn reduce_scatter(self, world: World) -> Self {
        self.graph.op("reduce_scatter", || self.collective(world, Collective::ReduceScatter))
    }

    /// The value that this node has on the rank `root`.
    #[track_caller]
    pub fn broadcast(self, world: World, root: usize) -> Self {
        self.graph.op("broadcast", || self.collective(world, Collective::Broadcast { root }))
    }

    fn collective(self, world: World, collective: Collective) -> Result<Self> {
        let (graph, ranks, mut shape) = (self.graph, world.size(), self.shape());
        match collective {
            Collective::AllGather => shape = shape.with(self.axis(0)?, self.dim(0) * ranks),
            Collective::ReduceScatter => {
                let message = || format!("axis 0 of {self:?} does not have {ranks} equal parts");
                graph.require_equal(shape[self.axis(0)?] % ranks, Dim::ZERO, message)?;
                shape = shape.with(0, shape[0] / ranks);
            }
            Collective::Broadcast { root } => {
                ensure!(root < ranks, Graph, "there is no rank {root} among {ranks}")
            }
            Collective::AllReduce => {}
        }
        let (wire, is_inside) = (collective.wire_type(self.dtype()), graph.store().is_in_body());
        ensure!(wire == self.dtype() || self.dtype() != DType::Bool, Graph, "it takes numbers, not {self:?}");
        ensure!(!is_inside, Unsupported, "a collective inside a branch, a loop or a scan");
        if ranks == 1 {
            return Ok(self);
        }
        let token = graph.store().token;
        let operands = Vec::from_iter([self.cast(wire)].into_iter().chain(token.map(|id| graph.at(id))));
        let layouts =
            vec![(wire, shape.iter().copied().map(Some).collect()), (DType::U8, vec![Some(Dim::ZERO)])];
        let results = graph.host(
            HostKind::Extern(Extern::Collective(world, collective)),
            &operands,
            layouts,
            "collective",
        )?;
        graph.store().token = Some(results[1].id);
        Ok(results[0].cast(self.dtype()))
    }

    /// The gradient with respect to a collective's operand, from this one with respect to its result.
    pub(super) fn collective_adjoint(self, world: World, collective: Collective) -> Self {
        match collective {
            Collective::AllReduce => self.all_reduce(world),
            Collective::AllGather => self.reduce_scatter(world),
            Collective::ReduceScatter => self.all_gather(world),
            Collective::Broadcast { root } => {
                self.graph.constant(root == world.rank()).select(self.all_reduce(world), 0)
            }
        }
    }
}
