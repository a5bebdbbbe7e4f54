//! Opens a GGUF file, and decodes its first tensors.

#![no_main]

use fusegraph::{Device, Gguf, Graph, Options};
use fusegraph_fuzz::{attempt, file};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|bytes: &[u8]| {
    let Some(gguf) = attempt(|| Gguf::open(file("input.gguf", bytes))) else { return };
    for (name, _) in gguf.types().take(2) {
        let graph = Graph::new();
        graph.output("values", gguf.tensor(&graph, name));
        attempt(|| graph.compile(&Device::cpu(), Options::new().threads(1))?.run(()));
    }
});
