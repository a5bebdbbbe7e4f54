//! Imports MiniLM from ONNX, extends its graph to give one unit vector for each sentence, and ranks
//! sentences by their likeness to a query. Several threads share the one compiled program.
//!
//! ```text
//! cargo run --release --example embed -- [QUERY SENTENCE...] [--device cuda] [--model FOLDER]
//! ```

mod hub;

use std::path::PathBuf;
use std::thread;

use clap::Parser;
use fusegraph::ndarray::{Array1, Array2};
use fusegraph::{DType, Device, Onnx, Options, Program};
use hub::{Result, model_file};
use tokenizers::{Encoding, PaddingParams, Tokenizer};

const MODEL: &str = "Xenova/all-MiniLM-L6-v2";

const THREADS: usize = 3;

const SENTENCES: [&str; 6] = [
    "The stock market fell sharply on Monday.",
    "Knead the dough, let it rise for an hour, and put it in a hot oven.",
    "A cat sleeps in the sun.",
    "Sourdough needs flour, water and salt.",
    "Fusing kernels saves memory traffic.",
    "The train to Lyon leaves at noon.",
];

/// Ranks sentences by their likeness to a query, with all-MiniLM-L6-v2.
#[derive(Parser)]
struct Arguments {
    /// What to look for
    #[arg(default_value = "How do I bake bread?")]
    query: String,
    /// What to look among
    #[arg(default_values = SENTENCES, hide_default_value = true)]
    sentences: Vec<String>,
    /// auto, cpu, cuda, cuda:N or reference
    #[arg(long, default_value = "auto")]
    device: Device,
    /// A folder with onnx/model.onnx and tokenizer.json [default: download them]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { query, sentences, device, model } = Arguments::parse();
    let file = |name| model_file(model.as_deref(), MODEL, name);
    let mut tokenizer = Tokenizer::from_file(file("tokenizer.json")?)?;
    // Each batch is padded to its own longest sentence: the program takes any length.
    tokenizer.with_padding(Some(PaddingParams::default()));

    let graph = Onnx::new().load(file("onnx/model.onnx")?)?;
    let mask = graph.node("attention_mask").cast(DType::F32).unsqueeze(-1);
    let mean = (graph.node("last_hidden_state") * mask).sum(1) / mask.sum(1);
    graph.output("embedding", mean / (mean * mean).sum_keepdims(-1).sqrt());
    let program = graph.compile(&device, Options::new().outputs(["embedding"]))?;

    let embed = |batch: &[String]| embed(&program, &tokenizer, batch);
    let target = embed(std::slice::from_ref(&query))?.remove(0);
    let batches = thread::scope(|scope| {
        let batches = sentences.chunks(sentences.len().div_ceil(THREADS));
        let threads: Vec<_> = batches.map(|batch| scope.spawn(|| embed(batch))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no thread panics")).collect::<Result<Vec<_>>>()
    })?;

    let mut ranked: Vec<_> =
        batches.iter().flatten().map(|vector| vector.dot(&target)).zip(&sentences).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("{query}");
    ranked.iter().for_each(|(likeness, sentence)| println!("{likeness:6.3}  {sentence}"));
    Ok(())
}

/// A unit vector for each of some sentences.
fn embed(program: &Program, tokenizer: &Tokenizer, sentences: &[String]) -> Result<Vec<Array1<f32>>> {
    let encodings = tokenizer.encode_batch(sentences.to_vec(), true)?;
    let table = |field: fn(&Encoding) -> &[u32]| {
        let shape = (encodings.len(), encodings[0].len());
        Array2::from_shape_fn(shape, |(row, token)| i64::from(field(&encodings[row])[token]))
    };
    let outputs = program.run([
        ("input_ids", &table(Encoding::get_ids)),
        ("attention_mask", &table(Encoding::get_attention_mask)),
        ("token_type_ids", &table(Encoding::get_type_ids)),
    ])?;
    let vectors = outputs.get("embedding")?.to_array::<f32>()?;
    Ok(vectors.rows().into_iter().map(|row| row.to_owned()).collect())
}
