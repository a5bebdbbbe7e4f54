//! Trains a small conv net on 8x8 digits, and tests it on a fifth of them that it never saw.
//!
//! ```text
//! cargo run --release --example train -- [--f16] [--epochs N] [--device cuda] [--checkpoint FILE]
//! mpiexec -n 2 target/release/examples/train
//! ```
//!
//! `digits.npz` is UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (CC BY 4.0).

use std::f64::consts::PI;
use std::path::PathBuf;

use clap::Parser;
use fusegraph::ndarray::Axis;
use fusegraph::{
    Conv, DType, Device, Graph, Inputs, Layers, Optimizer, Options, Pool, Precision, Tensors, World,
};
use indicatif::ProgressBar;

const BATCH: usize = 32;
const PEAK_RATE: f64 = 5e-3;

/// Trains a digit classifier.
#[derive(Parser)]
struct Arguments {
    /// Multiply in half precision, with loss scaling
    #[arg(long)]
    f16: bool,
    /// Passes over the training data
    #[arg(long, default_value_t = 10)]
    epochs: usize,
    /// A .safetensors file to resume from if it is there, and to write after each epoch
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Device,
}

fn network(world: World, training: bool, loss_scaling: bool) -> Graph {
    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0).training(training);
    let mut x =
        graph.input("images", DType::U8, (graph.dim("batch"), 8, 8)).cast(DType::F32).unsqueeze(1) / 16.0;
    for (block, filters) in [16, 32].into_iter().enumerate() {
        x = layers.conv(&format!("conv{block}"), x, filters, 3, Conv::new().pad(1));
        x = layers.batch_norm(&format!("norm{block}"), x).relu();
    }
    let features = layers.dropout("dropout", x.max_pool(Pool::new(2)).flatten(1), 0.2);
    let logits = layers.linear("head", features, 10);

    let labels = graph.input("labels", DType::U8, [graph.dim("batch")]);
    if training {
        let loss = logits.cross_entropy(labels);
        Optimizer::adamw(graph.input("rate", DType::F32, ()))
            .loss_scaling(loss_scaling)
            .data_parallel(world, labels.dim(0))
            .minimize(loss, layers.parameters());
        graph.output("loss", loss);
    } else {
        graph.output("accuracy", logits.argmax(-1).equal(labels.cast(DType::I64)).cast(DType::F32).mean(..));
    }
    graph
}

fn main() -> fusegraph::Result<()> {
    // This comes first, as it tells each rank its GPU.
    let world = World::join()?;
    let Arguments { f16, epochs, checkpoint, device } = Arguments::parse();
    let digits = Tensors::load(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/digits.npz"))?;
    let (images, labels) = (digits.get("images")?.view::<u8>()?, digits.get("labels")?.view::<u8>()?);
    let examples = |chosen: &[usize]| {
        let [images, labels] =
            [&images, &labels].map(|all| fusegraph::Tensor::from(all.select(Axis(0), chosen)));
        Inputs::new().with("images", images).with("labels", labels)
    };
    let (test, mut train): (Vec<usize>, Vec<usize>) = (0..labels.len()).partition(|at| at % 5 == 0);

    let options = Options::new().precision(if f16 { Precision::F16 } else { Precision::F32 });
    let mut session = network(world, true, f16).compile(&device, options.clone())?.session()?;
    checkpoint.iter().filter(|path| path.exists()).try_for_each(|path| session.load(path))?;
    let (batches, mut random) = (train.len() / BATCH, fastrand::Rng::with_seed(0));
    let first_epoch = (session.state("optimizer.steps")?.item::<i64>()? as usize).div_ceil(batches);
    let progress =
        if world.rank() == 0 { ProgressBar::new((epochs * batches) as u64) } else { ProgressBar::hidden() };
    let report = |line: String| (world.rank() == 0).then(|| progress.suspend(|| println!("{line}")));
    report(format!("ranks: {}", world.size()));
    for epoch in 0..epochs {
        random.shuffle(&mut train);
        let mut total = 0.0;
        for (batch, chosen) in train.chunks_exact(BATCH).enumerate().filter(|_| epoch >= first_epoch) {
            let done = (epoch * batches + batch) as f64 / (epochs * batches) as f64;
            let rate = PEAK_RATE * (1.0 + (PI * done).cos()) / 2.0;
            let own = Vec::from_iter(chosen.iter().copied().skip(world.rank()).step_by(world.size()));
            total += session.run(examples(&own).with("rate", rate))?.get("loss")?.item::<f32>()?;
        }
        progress.inc(batches as u64);
        if epoch >= first_epoch {
            checkpoint.iter().try_for_each(|path| session.save(path))?;
            report(format!("epoch {}: loss {:.4}", epoch + 1, total / batches as f32));
        }
    }
    progress.finish_and_clear();

    let evaluation = network(world, false, f16).freeze(&session.parameters()?, ["accuracy"])?;
    let accuracy =
        evaluation.compile(&device, options)?.run(examples(&test))?.get("accuracy")?.item::<f32>()?;
    report(format!("test accuracy: {:.1}%", accuracy * 100.0));
    Ok(())
}
