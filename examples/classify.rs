//! Declares ResNet-50 with the graph API, gives it Microsoft's weights, and labels a photo.
//!
//! ```text
//! cargo run --release --example classify -- [PHOTO] [--device cuda] [--f16] [--tune] [--model FOLDER]
//! ```
//!
//! The default photo, `cat.jpg`, is by Stefan van der Walt and in the public domain (CC0).

mod hub;

use std::path::PathBuf;

use clap::Parser;
use fusegraph::ndarray::Array4;
use fusegraph::{Conv, DType, Device, Graph, Node, Options, Pool, Precision, Tensor, Tensors};
use hub::{Result, model_file};
use image::imageops::FilterType;
use image::{DynamicImage, RgbImage};

const MODEL: &str = "microsoft/resnet-50";

/// The side of the square that the network sees.
const SIDE: usize = 224;

/// Labels a photo with ResNet-50.
#[derive(Parser)]
struct Arguments {
    /// A JPEG or PNG file [default: a cat]
    photo: Option<PathBuf>,
    /// auto, cpu, cuda, cuda:N or reference
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Multiply in f16, which a GPU does on its tensor cores
    #[arg(long)]
    f16: bool,
    /// Time the ways to run each kernel on the GPU, and cache the fastest
    #[arg(long)]
    tune: bool,
    /// A folder with model.safetensors and config.json [default: download them]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { photo, device, f16, tune, model } = Arguments::parse();
    let photo = match photo {
        Some(path) => image::open(&path).map_err(|why| format!("{}: {why}", path.display()))?,
        None => image::load_from_memory(include_bytes!("cat.jpg"))?,
    };
    let file = |name| model_file(model.as_deref(), MODEL, name);
    let config: serde_json::Value = serde_json::from_slice(&std::fs::read(file("config.json")?)?)?;
    let weights = Tensors::load(file("model.safetensors")?)?;

    let graph = Graph::new();
    let images = graph.input("images", DType::F32, (graph.dim("batch"), 3, SIDE, SIDE));
    let (chances, classes) = resnet50(images, &weights)?.softmax(-1).top_k(-1, 5);
    graph.output("chances", chances);
    graph.output("classes", classes);

    let precision = if f16 { Precision::F16 } else { Precision::F32 };
    let options = Options::new().precision(precision).tune(tune).dim_range("batch", 1..=1);
    let program = graph.compile(&device, options)?;
    eprintln!("{} kernels on {device}", program.explain().kernels.len());
    let outputs = program.run([("images", pixels(&photo))])?;
    let (chances, classes) =
        (outputs.get("chances")?.to_vec::<f32>()?, outputs.get("classes")?.to_vec::<i64>()?);
    for (chance, class) in chances.iter().zip(classes) {
        let label = config["id2label"][class.to_string()].as_str().ok_or("config.json lacks a label")?;
        println!("{:5.1}%  {label}", 100.0 * chance);
    }
    Ok(())
}

/// The scores of ImageNet's thousand classes for `[batch, 3, height, width]`.
fn resnet50<'g>(images: Node<'g>, weights: &Tensors) -> fusegraph::Result<Node<'g>> {
    // A conv that is padded to keep the size, and its batch norm.
    let layer = |x: Node<'g>, name: &str, size: usize, stride: usize| -> fusegraph::Result<Node<'g>> {
        let filters = weights.get(&format!("{name}.convolution.weight"))?;
        let [gamma, beta, mean, variance] = ["weight", "bias", "running_mean", "running_var"]
            .map(|part| weights.get(&format!("{name}.normalization.{part}")));
        let x = x.conv(filters, Conv::new().stride(stride).pad(size / 2));
        Ok(x.batch_norm(gamma?, beta?, mean?, variance?, 1e-5))
    };

    let mut x =
        layer(images, "resnet.embedder.embedder", 7, 2)?.relu().max_pool(Pool::new(3).stride(2).pad(1));
    for (stage, blocks) in [3, 4, 6, 3].into_iter().enumerate() {
        for block in 0..blocks {
            let name = format!("resnet.encoder.stages.{stage}.layers.{block}");
            let stride = if block == 0 && stage > 0 { 2 } else { 1 };
            let shortcut = if block == 0 { layer(x, &format!("{name}.shortcut"), 1, stride)? } else { x };
            x = layer(x, &format!("{name}.layer.0"), 1, 1)?.relu();
            x = layer(x, &format!("{name}.layer.1"), 3, stride)?.relu();
            x = (layer(x, &format!("{name}.layer.2"), 1, 1)? + shortcut).relu();
        }
    }
    let classifier = images.graph().constant(weights.get("classifier.1.weight")?).transpose(0, 1);
    Ok(x.mean([2, 3]).matmul(classifier) + weights.get("classifier.1.bias")?)
}

/// The middle of a photo as a batch of one, scaled as ImageNet's photos were in training.
fn pixels(photo: &DynamicImage) -> Tensor {
    const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
    const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];
    const MARGIN: usize = 16;
    let side = (SIDE + 2 * MARGIN) as u32;
    let square: RgbImage = photo.resize_to_fill(side, side, FilterType::CatmullRom).into();
    let pixel = |(_, channel, y, x): (usize, usize, usize, usize)| {
        let level = square[((x + MARGIN) as u32, (y + MARGIN) as u32)][channel];
        (f32::from(level) / 255.0 - MEAN[channel]) / DEVIATION[channel]
    };
    Array4::from_shape_fn((1, 3, SIDE, SIDE), pixel).into()
}
