//! Fusion: the graph's nodes are gathered into groups, and each group is lowered to a kernel.
//!
//! 1. [`product`] lays out each matmul, conv and attention, which read their operands from memory.
//!    Those are stored in the product's format, and pools that lead to them are [`narrow`] too.
//! 2. [`keep`], going backward, decides which other values are worth computing only once. Those
//!    that are searched for their [`extremes`] must be.
//! 3. [`partition`], going forward, puts nodes into [groups](group) that share a loop [`space`].
//! 4. [`lower`] and [`finish`] turn each group into a kernel, and [`storage`] gives a buffer, in
//!    its [`layout`], to each value that another kernel reads.

mod address;
mod extremes;
mod finish;
mod group;
mod keep;
mod layout;
mod lower;
mod narrow;
mod partition;
mod product;
mod space;
mod storage;
mod work;

use std::sync::Arc;

use rustc_hash::FxHashMap;
pub(crate) use work::{Argument, Buffer, Cursor, Home, Launch, Motion, Notes, Work};

use crate::Precision;
use crate::graph::{Dag, Op};

/// Turns a graph that has no dead nodes into kernels. Without `fuse`, each op is a kernel of its own.
pub(crate) fn fuse(dag: &Dag, precision: Precision, fuse: bool) -> Work {
    let _stage = tracing::info_span!("fusing").entered();
    let mut storage = storage::Storage::new(dag);
    let mut products = FxHashMap::default();
    for id in dag.ids() {
        if let Op::Element(_) = dag[id].op {
            storage.add_sequence(id);
        }
        products.extend(product::prepare(dag, id, &mut storage, precision).map(|product| (id, product)));
    }
    narrow::through_pools(dag, &products, &mut storage);
    extremes::keep_exact(dag, &mut storage);
    let decisions = keep::decide(dag, &storage, fuse);
    let partition = partition::partition(dag, &mut storage, &decisions, products, fuse);

    let (mut work, mut numbers) = (Work::default(), FxHashMap::default());
    let mut cuts = vec!["it ends in an output, a concat or a loop"; partition.groups.len()];
    // Readers go first, so that a group knows which of its members must be stored.
    for (number, group) in partition.groups.iter().enumerate().rev() {
        let Some(mut lowered) = lower::lower(dag, &mut storage, &partition.sources, group) else { continue };
        lowered.producers.iter().for_each(|&producer| cuts[producer] = group.reason);
        lowered.origins.sort_by_key(|origin| (origin.rank, Arc::as_ptr(origin)));
        lowered.origins.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let lookups = std::mem::take(&mut lowered.lookups);
        let stored = || lowered.stored.iter().map(|&id| &dag[id]);
        let notes = Notes {
            ops: lowered.origins.iter().map(|origin| origin.op.clone()).collect(),
            origins: lowered.origins.clone(),
            results: stored().map(|node| format!("{}{}", node.dtype, node.shape)).collect(),
            originals: stored().filter_map(|node| node.original).collect(),
            cut: cuts[number],
            lookups,
        };
        let rank = lowered.stored.iter().min().map_or(0, |id| id.index());
        let (kernel, params) = finish::finish(lowered.kernel, lowered.body);
        let kernel = *numbers.entry(kernel).or_insert_with_key(|kernel| {
            work.kernels.push(kernel.clone());
            work.kernels.len() - 1
        });
        let scope = group.scope.map(|scan| storage.scope(scan));
        work.launches.push(Launch { kernel, arguments: lowered.arguments, params, scope, rank, notes });
    }
    work.launches.reverse();
    let text = |launch: &Launch| format!("\np = {:?}\n{}", launch.params, work.kernels[launch.kernel]);
    tracing::trace!("kernels:{}", work.launches.iter().map(text).collect::<String>());
    Work { buffers: storage.buffers, loops: storage.loops, in_place: storage.in_place, ..work }
}
