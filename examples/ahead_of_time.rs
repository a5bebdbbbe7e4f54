//! Compiles a graph to a file, as a build machine would, and then runs the file, as a server would.
//!
//! Arguments name CUDA targets, such as `sm_80 sm_90`. Compiling for them needs NVRTC but no GPU, and
//! running needs a driver but no NVRTC. With or without them, the file runs on the CPU too.

use std::path::Path;

use fusegraph::ndarray::{Array1, Array2};
use fusegraph::{DType, Device, Graph, Options, ProgramFile};

fn build(path: &Path, targets: Vec<String>) -> fusegraph::Result<()> {
    let weight = Array2::from_shape_fn((16, 4), |(row, column)| ((row * column) as f32).sin());
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("batch"), 16));
    graph.output("probabilities", (x.matmul(weight) + Array1::<f32>::ones(4)).softmax(-1));

    // The range decides which kernels are made, and runs outside it are refused.
    let options = Options::new().targets(targets).dim_range("batch", 1..=64);
    graph.compile(&Device::cpu(), options)?.save(path)
}

fn serve(path: &Path) -> fusegraph::Result<()> {
    let file = ProgramFile::open(path)?;
    let program = file.load(&file.best_device(), file.options())?;
    println!("loaded for {}; the file has CUDA code for {:?}", program.device(), file.targets());
    for batch in [1, 48] {
        let outputs = program.run([("x", &Array2::<f32>::ones((batch, 16)))])?;
        let probabilities = outputs.get("probabilities")?;
        println!("{:?}, starting {:.3?}", probabilities.shape(), &probabilities.to_vec::<f32>()?[..4]);
    }
    println!("rounds of compilation for a GPU: {}", program.compilations());
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("classifier.fgp");
    build(&path, std::env::args().skip(1).collect())?;
    Ok(serve(&path)?)
}
