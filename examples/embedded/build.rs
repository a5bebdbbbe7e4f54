//! Compiles a moving average to `smooth.fgp`, for `main.rs` to embed.

use std::env;
use std::path::Path;

use fusegraph::ndarray::Array3;
use fusegraph::{Conv, DType, Device, Graph, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let graph = Graph::new();
    let signal = graph.input("signal", DType::F32, [graph.dim("length")]);
    let filter = Array3::<f32>::from_elem((1, 1, 4), 0.25);
    graph.output("smoothed", signal.reshape((1, 1, -1)).conv(filter, Conv::new()).flatten(0));

    let targets: &[&str] = if cfg!(feature = "cuda") { &["sm_80", "sm_90"] } else { &[] };
    let options = Options::new().targets(targets.iter().copied()).dim_range("length", 4..=1 << 20);
    graph.compile(&Device::cpu(), options)?.save(Path::new(&env::var("OUT_DIR")?).join("smooth.fgp"))?;
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
