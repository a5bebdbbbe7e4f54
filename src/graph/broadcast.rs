//! Broadcasting, and what a graph assumes of two named sizes that meet.
//!
//! Usually they are taken to be equal, under a guard. A *general* graph also lets either be 1, as ONNX does. Its
//! kernels fuse less, so an imported model has one only as a [`Fallback`], for runs that break the usual guards.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::op::View;
use super::{Graph, Node};
use crate::error::Result;
use crate::tensor::{Dim, Shape};

/// Makes another version of a graph, with the same names, for runs whose inputs the first refuses.
pub(crate) type Fallback = Arc<dyn Fn() -> Result<Graph> + Send + Sync>;

/// The derived sizes of a general graph that are the result of broadcasting, each with the sizes that went into it.
pub(super) type Broadcasts = FxHashMap<Dim, BTreeSet<String>>;

impl Graph {
    pub(crate) fn general() -> Self {
        let graph = Self::new();
        graph.store().broadcasts = Some(Broadcasts::default());
        graph
    }

    /// Gives the graph as it stands its other versions.
    pub(crate) fn set_fallbacks(&self, fallbacks: Vec<Fallback>) {
        let store = &mut *self.store();
        (store.dag.fallbacks, store.imported_nodes) = (fallbacks, store.dag.len());
    }

    pub(crate) fn is_general(&self) -> bool {
        self.store().broadcasts.is_some()
    }

    /// The shape that these broadcast to.
    pub(crate) fn broadcast_shape(&self, shapes: &[&[Dim]]) -> Result<Shape> {
        let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
        let message = || {
            let shapes: Vec<String> = shapes.iter().map(|&shape| Shape::from(shape).to_string()).collect();
            format!("cannot broadcast {}", shapes.join(" with "))
        };
        let mut common = vec![Dim::ONE; rank];
        for shape in shapes {
            for (size, &other) in common[rank - shape.len()..].iter_mut().zip(*shape) {
                *size = self.broadcast_size(*size, other, message)?;
            }
        }
        Ok(common.into())
    }

    fn broadcast_size(&self, a: Dim, b: Dim, message: impl Fn() -> String) -> Result<Dim> {
        if a == b || a == Dim::ONE || b == Dim::ONE {
            return Ok(if a == Dim::ONE { b } else { a });
        }
        let size = match (self.may_stretch(a), self.may_stretch(b)) {
            (false, false) => return self.require_equal(a, b, message),
            (true, false) => b,
            (false, true) => a,
            (true, true) => self.broadcast_of(a, b),
        };
        [a, b].into_iter().try_for_each(|from| self.require_stretch(from, size, &message)).map(|()| size)
    }

    /// Whether a size is taken to be either 1 or the one that it meets. That of `x[:1]` always is.
    fn may_stretch(&self, size: Dim) -> bool {
        size.known().is_none() && (self.is_general() || size.at_most(Dim::ONE))
    }

    fn require_stretch(&self, from: Dim, to: Dim, message: impl Fn() -> String) -> Result<()> {
        self.require_equal((from - 1) * (to - from), Dim::ZERO, message).map(drop)
    }

    /// `b` where `a` is 1, and else `a`. A general graph gives it a name, as expressions would grow at each op.
    fn broadcast_of(&self, a: Dim, b: Dim) -> Dim {
        let value = a.max(b) * a.min(b).min(1);
        let Some(known) = self.store().broadcasts.clone() else { return value };
        let members = |size: Dim| known.get(&size).cloned().unwrap_or_else(|| [size.to_string()].into());
        let all = &members(a) | &members(b);
        [a, b].into_iter().find(|&size| members(size) == all).unwrap_or_else(|| {
            let size = self.constant(value).to_dim();
            self.store().broadcasts.iter_mut().for_each(|known| _ = known.insert(size, all.clone()));
            size
        })
    }
}

impl Node<'_> {
    /// This node with `size` along an axis that is not the constant 1.
    pub(super) fn stretch(self, axis: usize, size: Dim, message: impl Fn() -> String) -> Result<Self> {
        let shape = self.shape();
        if shape[axis] == size || size == Dim::ONE || !self.graph.may_stretch(shape[axis]) {
            return self.conform(axis, size, message);
        }
        self.graph.require_stretch(shape[axis], size, message)?;
        self.view(View::Stretch(axis), shape.with(axis, size))
    }
}
