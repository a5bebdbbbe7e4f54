//! Imports a model from bytes or from a file, and runs it on the CPU if it is small.

#![no_main]

use fusegraph::{Device, Graph, Options};
use fusegraph_fuzz::{attempt, file, protobuf, run_if_small};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

fuzz_target!(init: file("data", &[1; 1 << 17]), |bytes: &[u8]| {
    let from_file = || Graph::from_onnx(file("model.onnx", bytes));
    let loaded = attempt(|| if bytes.len().is_multiple_of(2) { from_file() } else { Graph::from_onnx_bytes(bytes) });
    if let Some(graph) = loaded {
        run_if_small(&graph, || graph.compile(&Device::cpu(), Options::new().threads(1)));
    }
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, room: usize, seed: u32| {
    let random = &mut fastrand::Rng::with_seed(seed.into());
    let changed = (random.u8(..8) > 0).then(|| protobuf::mutate(&bytes[..length], random)).flatten();
    let Some(changed) = changed.filter(|changed| changed.len() <= room) else {
        return fuzzer_mutate(bytes, length, room);
    };
    bytes[..changed.len()].copy_from_slice(&changed);
    changed.len()
});
