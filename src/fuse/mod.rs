//! Fusion: the graph's nodes are gathered into groups, and each group is lowered to a kernel.
//!
//! It runs in phases. Each reads the results of earlier ones, and changes none of them.
//!
//! | phase | decides |
//! | --- | --- |
//! | [`outputs`] | Which nodes are computed straight into an output's buffer |
//! | [`layout`] | The order of each node's axes in memory, should it be stored |
//! | [`gemm`] | The loop axes of each matmul, conv and attention, and the nodes that it reads from memory |
//! | [`exact`], [`types`] | The type that each node is stored in |
//! | [`materialize`] | Going backward: which nodes are computed once, and which are inlined into each reader |
//! | [`partition`] | Going forward: the [groups](group), whose members share a loop [`space`] |
//! | [`lower`], [`finish`] | Each group's kernel, and so which nodes need their buffer in [`storage`] |
//!
//! Take `y = softmax(relu(x · w + b))`. The matmul reads `x` and `w` from memory, and starts group 0. The add and
//! the ReLU use each element where the matmul produces it, so they join as its epilogue. Softmax's maximum needs whole
//! rows, which a tile of the matmul does not have, so it starts group 1. The exponential, the sum and the division
//! work on the same rows, and join that. Lowering group 1 reads the ReLU, so that is the one value that group 0 stores.

mod address;
mod exact;
mod finish;
mod gemm;
mod group;
mod layout;
mod lower;
mod materialize;
mod outputs;
mod partition;
mod space;
mod storage;
mod types;
mod work;

use rustc_hash::FxHashMap;
pub(crate) use work::{Argument, Buffer, Cursor, Donation, Launch, Motion, Notes, StorageClass, Work};

use self::exact::Exact;
use self::layout::Layouts;
use self::outputs::Outputs;
use self::partition::Partition;
use self::storage::Storage;
use crate::Precision;
use crate::graph::{Dag, NodeId, Op};

/// Turns a graph that has no dead nodes into kernels. Without `fuse`, each op is a kernel of its own.
pub(crate) fn fuse(dag: &Dag, precision: Precision, fuse: bool) -> Work {
    let _stage = tracing::info_span!("fusing").entered();
    let outputs = Outputs::of(dag);
    let layouts = Layouts::choose(dag, &outputs);
    let gemms = gemm::lay_out(dag, &layouts, precision);
    let exact = Exact::of(dag);
    let types = types::choose(dag, &gemms, &exact);
    let operands = gemms.values().flat_map(|(gemm, ..)| &gemm.operands).map(|operand| operand.base);
    let stored = operands.chain(layouts.sequence_bases()).chain(exact.computed_once).collect();
    let decisions = materialize::decide(dag, &outputs, &stored, fuse);
    let storage = Storage::new(dag, &outputs, &layouts, &types);
    let partition = partition::partition(dag, &storage, &decisions, gemms, fuse);
    let work = emit(dag, &storage, &partition);
    let text = |launch: &Launch| format!("\np = {:?}\n{}", launch.params, work.kernels[launch.kernel]);
    tracing::trace!("kernels:{}", work.launches.iter().map(text).collect::<String>());
    work
}

/// Lowers the groups, readers first, so that each stores only the members that a later kernel loads.
fn emit(dag: &Dag, storage: &Storage<'_>, partition: &Partition) -> Work {
    let (mut work, mut kernels, mut buffers) = (Work::default(), FxHashMap::default(), FxHashMap::default());
    let mut cuts = vec!["it ends in an output, a concat or a loop"; partition.groups.len()];
    for (number, group) in partition.groups.iter().enumerate().rev() {
        let is_stored = |id: NodeId| {
            buffers.contains_key(&id.index())
                || storage.outputs.has(id)
                || matches!(dag[id].op, Op::Scatter(..))
        };
        let Some(mut lowered) = lower::lower(dag, storage, &partition.sources, group, is_stored) else {
            continue;
        };
        lowered.producers.iter().for_each(|&producer| cuts[producer] = group.reason);
        // Only the buffers that kernels use are in the result.
        for argument in &mut lowered.arguments {
            argument.buffer = *buffers.entry(argument.buffer).or_insert_with(|| {
                work.buffers.push(storage.buffer(argument.buffer));
                work.buffers.len() - 1
            });
        }
        let (notes, rank) =
            (lowered.notes(dag, cuts[number]), lowered.stored.iter().min().map_or(0, |id| id.index()));
        let (kernel, params) = finish::finish(lowered.kernel, lowered.body);
        let kernel = *kernels.entry(kernel).or_insert_with_key(|kernel| {
            work.kernels.push(kernel.clone());
            work.kernels.len() - 1
        });
        let scope = group.scope.map(|scan| storage.scope(scan));
        work.launches.push(Launch { kernel, arguments: lowered.arguments, params, scope, rank, notes });
    }
    work.launches.reverse();
    Work { loops: storage.loops(), in_place: storage.outputs.in_place.clone(), env: dag.env.clone(), ..work }
}
