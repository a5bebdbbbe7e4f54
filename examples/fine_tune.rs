//! Fine-tunes MiniLM to tell praise from complaint, freezes it, and writes it as ONNX or as a saved program.
//!
//! ```text
//! cargo run --release --example fine_tune -- [--output tuned.onnx] [--device cuda] [--model FOLDER]
//! ```

mod hub;

use std::path::PathBuf;

use clap::Parser;
use fusegraph::ndarray::{Array1, Array2};
use fusegraph::{DType, Device, Graph, Inputs, Layers, Optimizer, Options};
use hub::{Result, model_file};
use indicatif::ProgressIterator;
use tokenizers::{Encoding, PaddingParams, Tokenizer};

const MODEL: &str = "Xenova/all-MiniLM-L6-v2";
const BATCH: usize = 16;

/// Each example is a subject and a verdict. The last two verdicts of each class are kept for the test.
const SUBJECTS: [&str; 6] =
    ["The film", "This hotel", "Our dinner", "The new phone", "Her concert", "That book"];
const VERDICTS: [[&str; 8]; 2] = [
    [
        "was awful",
        "let me down",
        "was a waste of money",
        "bored us",
        "was a mess",
        "is best avoided",
        "was dreadful",
        "annoyed everyone",
    ],
    [
        "was wonderful",
        "made my day",
        "was worth every penny",
        "thrilled us",
        "was a joy",
        "is a must",
        "was superb",
        "pleased everyone",
    ],
];

/// Fine-tunes all-MiniLM-L6-v2 on a small task.
#[derive(Parser)]
struct Arguments {
    /// Where to write the tuned model: FILE.onnx, or FILE.fgp for a saved program
    #[arg(long, value_name = "FILE", value_parser = output)]
    output: Option<PathBuf>,
    #[arg(long, default_value_t = 30)]
    steps: usize,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Device,
    /// A folder with onnx/model.onnx and tokenizer.json [default: download them]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
}

fn output(text: &str) -> Result<PathBuf> {
    if text.ends_with(".onnx") || text.ends_with(".fgp") {
        Ok(text.into())
    } else {
        Err("it must end in .onnx or .fgp".into())
    }
}

fn main() -> Result<()> {
    let Arguments { output, steps, device, model } = Arguments::parse();
    let file = |name| model_file(model.as_deref(), MODEL, name);
    let mut tokenizer = Tokenizer::from_file(file("tokenizer.json")?)?;
    tokenizer.with_padding(Some(PaddingParams::default()));

    // The imported encoder, a new head on the mean of its tokens, and a step of AdamW for both.
    let graph = Graph::from_onnx(file("onnx/model.onnx")?)?;
    let (mut layers, mask) =
        (Layers::new(&graph, 0), graph.node("attention_mask").cast(DType::F32).unsqueeze(-1));
    let logits = layers
        .linear("head", (graph.node("last_hidden_state") * mask).sum(1) / mask.sum(1), 2)
        .named("logits");
    let loss = logits.cross_entropy(graph.input("labels", DType::I64, [logits.dim(0)])).named("loss");
    Optimizer::adamw(1e-4)
        .minimize(loss, &[graph.make_trainable(|_| true), layers.parameters().into()].concat());

    let (mut train, test) = (examples(0..6), examples(6..8));
    let mut session = graph.compile(&device, Options::new().outputs(["loss"]))?.session()?;
    let (mut random, mut losses) = (fastrand::Rng::with_seed(0), Vec::new());
    for _ in (0..steps).progress() {
        random.shuffle(&mut train);
        let labels = Array1::from_iter(train[..BATCH].iter().map(|example| example.1));
        let outputs = session.run(encoded(&tokenizer, &train[..BATCH])?.with("labels", labels))?;
        losses.push(outputs.get("loss")?.item::<f32>()?);
    }
    losses
        .first()
        .zip(losses.last())
        .into_iter()
        .for_each(|(first, last)| println!("loss: {first:.4} at first, {last:.4} at last"));

    // From here on it is an ordinary model: its weights are constants, and it has no labels and no optimiser.
    let frozen = graph.freeze(&session.parameters()?, ["logits"])?;
    let program = frozen.compile(&device, Options::new())?;
    let logits = program.run(encoded(&tokenizer, &test)?)?.get("logits")?.to_array::<f32>()?;
    let right = logits
        .outer_iter()
        .zip(&test)
        .filter(|(row, example)| i64::from(row[1] > row[0]) == example.1)
        .count();
    println!("test: {right} of {} unseen sentences are right", test.len());
    if let Some(path) = output {
        if path.extension().is_some_and(|it| it == "onnx") {
            frozen.save_onnx(&path)
        } else {
            program.save(&path)
        }?;
        println!("wrote {}", path.display());
    }
    Ok(())
}

/// The sentences with these verdicts, each with its class.
fn examples(verdicts: std::ops::Range<usize>) -> Vec<(String, i64)> {
    let classes = VERDICTS
        .iter()
        .zip(0..)
        .flat_map(|(all, class)| all[verdicts.clone()].iter().map(move |it| (it, class)));
    classes
        .flat_map(|(verdict, class)| SUBJECTS.map(|subject| (format!("{subject} {verdict}."), class)))
        .collect()
}

fn encoded(tokenizer: &Tokenizer, examples: &[(String, i64)]) -> Result<Inputs<'static>> {
    let encodings =
        tokenizer.encode_batch(examples.iter().map(|example| example.0.as_str()).collect(), true)?;
    let table = |field: fn(&Encoding) -> &[u32]| {
        Array2::from_shape_fn((encodings.len(), encodings[0].len()), |(row, token)| {
            i64::from(field(&encodings[row])[token])
        })
    };
    let inputs = Inputs::new().with("input_ids", table(Encoding::get_ids));
    Ok(inputs
        .with("attention_mask", table(Encoding::get_attention_mask))
        .with("token_type_ids", table(Encoding::get_type_ids)))
}
