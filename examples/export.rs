//! Exports bias + GELU + residual + layer norm as one fused CUDA kernel, with a launcher in C.
//!
//! `cargo run --example export -- FOLDER [TARGET]` needs NVRTC but no GPU. The folder then builds with
//! a C compiler and the driver alone, and needs nothing of fusegraph's.

use fusegraph::{DType, Device, Export, Graph, Options};

const WIDTH: usize = 768;

fn main() -> fusegraph::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().unwrap_or("target/gelu_norm".into());
    let target = arguments.next().unwrap_or("sm_80".into());

    let graph = Graph::new();
    let [x, residual] =
        ["x", "residual"].map(|name| graph.input(name, DType::F32, (graph.dim("rows"), WIDTH)));
    let [bias, gamma, beta] = ["bias", "gamma", "beta"].map(|name| graph.input(name, DType::F32, [WIDTH]));
    graph.output("y", ((x + bias).gelu() + residual).layer_norm(gamma, beta, 1e-5));

    let options = Options::new().targets([target]).dim_range("rows", 1..=1 << 20);
    let program = graph.compile(&Device::cpu(), options)?;
    program.export(&folder, Export::new().prefix("gelu_norm"))?;

    println!("{}\n", program.explain());
    println!("To build it and run its self-test, in {folder}:");
    println!("    cc gelu_norm_launcher.c gelu_norm_test.c -l:libcuda.so.1 -lm -o test && ./test");
    Ok(())
}
