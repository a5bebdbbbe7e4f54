//! Chats with a language model: by default SmolLM2, or any Llama- or Qwen-style GGUF file or safetensors folder.
//!
//! ```text
//! cargo run --release --example chat -- [QUESTION] [--model PATH] [--quantize int4] [--device cuda]
//! ```

#[path = "../hub.rs"]
mod hub;
mod llama;
mod vocabulary;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use fusegraph::{DType, Device, Graph, Options, Precision, Quantization, Sampling, Session, Tensor};
use llama::{Model, Result};
use vocabulary::Vocabulary;

const MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
/// A long prompt goes in pieces of this many tokens, which bounds the memory of a run.
const PIECE: usize = 512;

/// Answers a question, or with none, holds a conversation.
#[derive(Parser)]
struct Arguments {
    question: Option<String>,
    /// A GGUF file, or a folder with config.json, tokenizer.json and safetensors [default: download SmolLM2-360M]
    #[arg(long, value_name = "PATH")]
    model: Option<PathBuf>,
    /// Quantise float weights while loading them
    #[arg(long, value_parser = ["int8", "int4"])]
    quantize: Option<String>,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.3)]
    temperature: f64,
    /// The most tokens of a conversation
    #[arg(long, default_value_t = 4096)]
    capacity: usize,
    /// auto, cpu, cuda, cuda:N or reference
    #[arg(long, default_value = "auto")]
    device: Device,
}

fn main() -> Result<()> {
    let Arguments { question, model, quantize, temperature, capacity, device } = Arguments::parse();
    let path = model.map_or_else(
        || hub::model_folder(MODEL, &["config.json", "tokenizer.json", "model.safetensors"]),
        Ok,
    )?;
    let model = Model::open(&path)?;
    let mut vocabulary = Vocabulary::of(&model, &path)?;

    let graph = Graph::new();
    let sampling = Sampling::new().temperature(temperature).top_k(40).top_p(0.95);
    let logits = model.logits(&graph, [1, capacity], DType::F16)?;
    graph.output("token", logits.sample_token(sampling, graph.input("random", DType::F32, ())));
    let quantization =
        quantize.map(|name| if name == "int8" { Quantization::Int8 } else { Quantization::Int4 });
    let options = quantization
        .into_iter()
        .fold(Options::new().precision(Precision::INT8).keep_graph(false), Options::quantize);
    let mut session = graph.compile(&device, options)?.session()?;
    drop((graph, model));

    if let Some(question) = question {
        return answer(&mut session, &vocabulary.turn(&question, true)?, &vocabulary);
    }
    eprint!("> ");
    for (number, line) in io::stdin().lines().enumerate() {
        answer(&mut session, &vocabulary.turn(&line?, number == 0)?, &vocabulary)?;
        eprint!("> ");
    }
    Ok(())
}

/// Adds the prompt to the conversation, and prints the answer as it comes.
fn answer(session: &mut Session, prompt: &[i64], vocabulary: &Vocabulary) -> Result<()> {
    let mut next = |ids: &[i64]| -> Result<i64> {
        let (ids, counts) =
            (Tensor::from_vec(ids.into(), [1, ids.len()])?, Tensor::from_vec(vec![ids.len() as i64], [1])?);
        let outputs = session
            .run([("ids", ids), ("counts", counts), ("random", Tensor::scalar(fastrand::f32()))])
            .map_err(|error| {
                if error.kind() == fusegraph::ErrorKind::IndexOutOfRange {
                    "the conversation has outgrown --capacity".into()
                } else {
                    error.to_string()
                }
            })?;
        Ok(outputs.get("token")?.item()?)
    };
    let start = Instant::now();
    let mut token = prompt.chunks(PIECE).try_fold(0, |_, piece| next(piece))?;
    let (reading, start) = (start.elapsed().as_secs_f64(), Instant::now());
    let (mut text, mut count) = (vocabulary.tokenizer.decode_stream(true), 0_u32);
    while token != vocabulary.end {
        // A model may write any character, and the terminal must not obey it.
        let piece = text.step(token as u32)?.unwrap_or_default();
        print!("{}", piece.replace(|it: char| it.is_control() && !matches!(it, '\n' | '\t'), ""));
        io::stdout().flush()?;
        (token, count) = (next(&[token])?, count + 1);
    }
    println!();
    let rates = [prompt.len() as f64 / reading, f64::from(count) / start.elapsed().as_secs_f64()];
    eprintln!(
        "[read {} tokens at {:.0} a second, wrote {count} at {:.1} a second]",
        prompt.len(),
        rates[0],
        rates[1]
    );
    Ok(())
}
