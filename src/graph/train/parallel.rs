//! Data parallelism: gradients averaged over the ranks in buckets, and ZeRO's sharding of the optimiser's state.
//!
//! A bucket is a matrix with a row for each shard, so one row if there is no sharding. With two shards, a parameter of
//! three elements `a` and one of two `b` make this bucket, in which `n` is the rank's number of examples:
//!
//! ```text
//! a0 a1 b0 n     summed for rank 0
//! a2 0  b1 n     summed for rank 1
//! ```

use crate::graph::Node;
use crate::tensor::{DType, Dim};
use crate::world::World;

/// A bucket is sent once it has this many elements. The ones before it travel while the backward pass goes on.
const BUCKET_ELEMENTS: i64 = 6 << 20;

/// How the ranks hold a state.
#[derive(Clone)]
pub(crate) struct Spread {
    pub world: World,
    /// The whole value's shape, if each rank has an equal shard of its elements. If not, each has all of them.
    pub sharded: Option<Vec<usize>>,
}

#[derive(Clone, Copy)]
pub(super) struct Parallel {
    pub world: World,
    pub is_sharded: bool,
}

impl Parallel {
    fn shards(self) -> usize {
        if self.is_sharded { self.world.size() } else { 1 }
    }

    /// A value's elements as a row for each shard.
    fn rows(self, node: Node<'_>) -> Node<'_> {
        let (elements, shards) = (node.shape().elements(), self.shards());
        let length = (elements + (shards - 1)) / shards;
        node.reshape([elements]).pad(0, 0, length * shards - elements, 0).reshape((shards, length))
    }

    /// The part of a parameter that this rank updates.
    pub fn shard(self, node: Node<'_>) -> Node<'_> {
        let rank = self.world.rank();
        if self.is_sharded { self.rows(node).slice(0, rank..=rank).squeeze(0) } else { node }
    }

    /// This rank's shard of each gradient's mean over all examples. A rank's own are means over its `examples`.
    pub fn averaged<'g>(self, gradients: &[Node<'g>], examples: Node<'g>) -> Vec<Node<'g>> {
        let mut means = gradients.to_vec();
        for (bucket, dtype) in buckets(gradients) {
            let examples = examples.reshape(()).cast(dtype);
            let weighted = |&number: &usize| {
                self.rows(examples.greater(0).select(gradients[number].cast(dtype) * examples, 0))
            };
            let pieces =
                Vec::from_iter(bucket.iter().map(weighted).chain([examples.expand((self.shards(), 1))]));
            let whole = examples.graph.concat(1, pieces.clone());
            let sums =
                if self.is_sharded { whole.reduce_scatter(self.world) } else { whole.all_reduce(self.world) };
            let total = sums.slice(1, -1..);
            for (number, sum) in bucket.into_iter().zip(split(sums, &pieces)) {
                let (gradient, mean) = (gradients[number], total.greater(0).select(sum / total, 0));
                means[number] = mean.reshape(self.shard(gradient).shape()).cast(gradient.dtype());
            }
        }
        means
    }

    /// The whole parameters, from this rank's shards of them.
    pub fn gathered<'g>(self, shards: &[Node<'g>], parameters: &[Node<'g>]) -> Vec<Node<'g>> {
        let mut wholes = shards.to_vec();
        for (bucket, dtype) in buckets(parameters).into_iter().filter(|_| self.is_sharded) {
            let pieces = Vec::from_iter(bucket.iter().map(|&number| shards[number].cast(dtype).unsqueeze(0)));
            let all = pieces[0].graph.concat(1, pieces.clone()).all_gather(self.world);
            for (number, rows) in bucket.into_iter().zip(split(all, &pieces)) {
                let (shape, dtype) = (parameters[number].shape(), parameters[number].dtype());
                wholes[number] = rows.flatten(0).slice(0, ..shape.elements()).reshape(shape).cast(dtype);
            }
        }
        wholes
    }
}

/// The numbers of the nodes in each bucket, and the type that holds them all. The nodes that were built first go first.
fn buckets(nodes: &[Node<'_>]) -> Vec<(Vec<usize>, DType)> {
    let (mut order, mut buckets, mut room) = (Vec::from_iter(0..nodes.len()), Vec::new(), 0);
    order.sort_by_key(|&number| nodes[number].id);
    for number in order {
        if room <= 0 {
            buckets.push((Vec::new(), DType::F32));
            room = BUCKET_ELEMENTS;
        }
        let (bucket, dtype) = buckets.last_mut().expect("there is one by now");
        bucket.push(number);
        *dtype = if nodes[number].dtype() == DType::F64 { DType::F64 } else { *dtype };
        room -= nodes[number].shape().elements().known().unwrap_or(0);
    }
    buckets
}

/// The columns of a bucket that each of its `pieces` took.
fn split<'g>(bucket: Node<'g>, pieces: &[Node<'g>]) -> Vec<Node<'g>> {
    let mut end = Dim::ZERO;
    let columns = |piece: &Node<'g>| {
        end = end + piece.dim(1);
        bucket.slice(1, end - piece.dim(1)..end)
    };
    pieces.iter().map(columns).collect()
}
