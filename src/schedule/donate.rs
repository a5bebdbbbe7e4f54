//! Buffer donation: a state's new value is written over its old one, where a pointwise kernel can do that.
//!
//! An optimiser's update reads each element of a parameter and of its moments, and writes the new ones. Done in
//! place, it halves the memory that they take. Such a launch runs after every other that reads the old value,
//! and after every launch that can fail. It does nothing if one has failed, so a failed run changes no such state.

use fusegraph_codegen::ir::{Kernel, KernelKind, Op};
use rustc_hash::FxHashMap;

use crate::fuse::{Donation, Launch, StorageClass, Work};
use crate::graph::State;

/// Has each state updated in place that can be.
pub(crate) fn donate(work: &mut Work, states: &[State]) {
    let donations = choose(work, states);
    if donations.is_empty() {
        return;
    }
    let mut updated = FxHashMap::<usize, Kernel>::default();
    for donation in &donations {
        let launch = &mut work.launches[donation.launch];
        let kernel = updated.entry(donation.launch).or_insert_with(|| work.kernels[launch.kernel].clone());
        read_new_buffer(kernel, launch, donation);
    }
    let (old, mut numbers) = (std::mem::take(&mut work.kernels), FxHashMap::default());
    for (number, launch) in work.launches.iter_mut().enumerate() {
        let kernel = updated.get(&number).unwrap_or(&old[launch.kernel]);
        launch.kernel = *numbers.entry(kernel).or_insert_with(|| {
            work.kernels.push(kernel.clone());
            work.kernels.len() - 1
        });
    }
    work.in_place.extend(donations.iter().map(|donation| donation.output));
    work.donations = donations;
}

/// Nothing may need the results of a launch that updates in place, nor may two such launches need each other's old
/// values. Then putting them last makes no cycle.
fn choose(work: &Work, states: &[State]) -> Vec<Donation> {
    let (mut users, mut ports) = (vec![Vec::new(); work.buffers.len()], FxHashMap::default());
    for (number, launch) in work.launches.iter().enumerate() {
        launch.arguments.iter().for_each(|argument| users[argument.buffer].push(number));
    }
    for (number, buffer) in work.buffers.iter().enumerate() {
        let key = match buffer.class {
            StorageClass::Input(input) => (false, input),
            StorageClass::Output(output) => (true, output),
            _ => continue,
        };
        ports.entry(key).and_modify(|only| *only = None).or_insert(Some(number));
    }
    let candidate = |state: &State| {
        let output = state.output?;
        let (old, new) = ((*ports.get(&(false, state.input))?)?, (*ports.get(&(true, output))?)?);
        let launch = *users[new].first()?;
        let Launch { kernel, arguments, scope, .. } = &work.launches[launch];
        let kernel = &work.kernels[*kernel];
        let mut written = arguments.iter().zip(&kernel.buffers).filter(|(_, formal)| formal.written);
        let is_last = scope.is_none() && written.all(|(argument, _)| users[argument.buffer].len() == 1);
        let place = |buffer| arguments.iter().position(|argument| argument.buffer == buffer);
        (is_last && can_overwrite(kernel, place(old)?, place(new)?)).then_some(Donation {
            launch,
            old,
            new,
            output,
        })
    };
    let mut donations: Vec<Donation> = states.iter().filter_map(candidate).collect();
    let mut updates = vec![false; work.launches.len()];
    donations.iter().for_each(|donation| updates[donation.launch] = true);
    donations.retain(|it| users[it.old].iter().all(|&reader| reader == it.launch || !updates[reader]));
    donations
}

/// Whether a kernel that cannot fail reads its buffer `old` only at the element of `new` that it writes.
fn can_overwrite(kernel: &Kernel, old: usize, new: usize) -> bool {
    let mut stores = kernel.stores.iter().filter(|store| store.target.buffer == new);
    let (Some(store), None) = (stores.next(), stores.next()) else { return false };
    let is_elsewhere = |op: &Op| matches!(op, Op::Load { source, .. } if source.buffer == old && source.index != store.target.index);
    kernel.kind == KernelKind::Pointwise
        && kernel.lookups() == 0
        && !kernel.body.iter().any(|it| is_elsewhere(&it.op))
}

/// Makes a launch load the old value from the buffer that it writes, and drops the argument that it was in.
fn read_new_buffer(kernel: &mut Kernel, launch: &mut Launch, donation: &Donation) {
    let place =
        |buffer| launch.arguments.iter().position(|it| it.buffer == buffer).expect("the launch has both");
    let (old, new) = (place(donation.old), place(donation.new));
    let loads = kernel.body.iter_mut().filter_map(|inst| match &mut inst.op {
        Op::Load { source, .. } => Some(source),
        _ => None,
    });
    for access in loads.chain(kernel.stores.iter_mut().map(|store| &mut store.target)) {
        let buffer = if access.buffer == old { new } else { access.buffer };
        access.buffer = buffer - usize::from(buffer > old);
    }
    kernel.buffers.remove(old);
    launch.arguments.remove(old);
}
