//! Builds conv + batch norm + ReLU, runs it on the best device, and shows what was fused.

use fusegraph::ndarray::{Array1, Array4};
use fusegraph::{Conv, DType, Device, Graph, Options};

fn main() -> fusegraph::Result<()> {
    let weight = Array4::<f32>::from_elem((16, 3, 3, 3), 0.1);
    let (ones, zeros) = (Array1::<f32>::ones(16), Array1::<f32>::zeros(16));

    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("batch"), 3, 32, 32));
    let y = x.conv(weight, Conv::new().pad(1)).batch_norm(&ones, &zeros, &zeros, &ones, 1e-5).relu();
    graph.output("y", y);

    let program = graph.compile(&Device::best(), Options::new())?;
    let outputs = program.run([("x", &Array4::<f32>::ones((2, 3, 32, 32)))])?;
    let y = outputs.get("y")?.to_array::<f32>()?;
    println!("y is {:?}, with {:.2} in the middle", y.shape(), y[[0, 0, 16, 16]]);
    println!("{}", program.explain());
    Ok(())
}
