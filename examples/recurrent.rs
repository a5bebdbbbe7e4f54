//! Streams a sequence through a GRU in pieces of any length, keeping its state on the device.

use fusegraph::ndarray::{Array2, Array3, s};
use fusegraph::{DType, Device, Graph, Layers, Options, Recurrent};

const FEATURES: usize = 4;
const HIDDEN: usize = 16;

fn main() -> fusegraph::Result<()> {
    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0);
    let input_weight = layers.uniform("input_weight", (3 * HIDDEN, FEATURES), 0.5);
    let state_weight = layers.uniform("state_weight", (3 * HIDDEN, HIDDEN), 0.5);
    let hidden = graph.state("hidden", Array2::<f32>::zeros((1, HIDDEN)));
    let piece = graph.input("piece", DType::F32, (graph.dim("steps"), 1, FEATURES));
    let (_, last) = piece.recurrent(Recurrent::gru(input_weight, state_weight).initial([hidden]));
    graph.assign(hidden, last[0]);
    graph.output("mean", last[0].mean(..));

    let signal = Array3::from_shape_fn((100, 1, FEATURES), |(step, _, feature)| {
        (step as f32 * 0.1 + feature as f32).sin()
    });
    let mut session = graph.compile(&Device::best(), Options::new())?.session()?;
    for steps in [0..7, 7..60, 60..100] {
        let outputs = session.run([("piece", signal.slice(s![steps.clone(), .., ..]))])?;
        println!("after steps {steps:?}, the state's mean is {:.6}", outputs.get("mean")?.item::<f32>()?);
    }
    session.reset();
    println!("fed whole, it is {:.6}", session.run([("piece", &signal)])?.get("mean")?.item::<f32>()?);
    Ok(())
}
