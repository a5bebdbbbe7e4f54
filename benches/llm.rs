//! Prefill and decoding of a language model, with the chat example's graph. `race_llm.py` runs this beside llama.cpp.
//!
//! ```text
//! cargo bench --bench llm -- MODEL TOKENS.npy PROMPT THREADS [CAPACITY]
//! ```
//!
//! It takes the first PROMPT tokens at once and the rest one at a time. The last line is JSON: tokens a second from a warm
//! model, the perplexity of the tokens after the prompt, and the seconds from opening the file to a first token.

#[path = "../examples/chat/llama.rs"]
mod llama;

use std::time::Instant;

use fusegraph::{DType, Device, Graph, Options, Precision, Tensor};
use llama::{Model, Result};

/// As llama.cpp does, a prompt goes in pieces of this many tokens, and keys and values are cached as `f16`.
const PIECE: usize = 512;
const DEFAULT_CAPACITY: usize = 4096;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [path, tokens, prompt, threads, rest @ ..] = &arguments[..] else {
        eprintln!("llm: skipped, as it needs MODEL TOKENS.npy PROMPT THREADS [CAPACITY]");
        return Ok(());
    };
    let capacity = rest.first().map_or(Ok(DEFAULT_CAPACITY), |text| text.parse())?;
    let tokens = Tensor::load(tokens)?.to_vec::<i64>()?;
    let (prompt, rest) = tokens
        .split_at_checked(prompt.parse()?)
        .filter(|it| it.0.len().min(it.1.len()) > 0)
        .ok_or("too few tokens")?;

    let start = Instant::now();
    let (graph, model) = (Graph::new(), Model::open(path.as_ref())?);
    graph.output("logits", model.logits(&graph, [1, capacity], DType::F16)?);
    // Like llama.cpp, it rounds the activations to the width of the weights: `bf16` for files of that type, and else bytes.
    let has_bf16 = matches!(&model, Model::Gguf(file) if file.types().any(|(_, kind)| kind == "BF16"));
    let options = Options::new().threads(threads.parse()?).precision(if has_bf16 {
        Precision::BF16
    } else {
        Precision::INT8
    });
    let mut session = graph.compile(&Device::cpu(), options)?.session()?;
    let run = |session: &mut fusegraph::Session, ids: &[i64]| -> Result<(f64, Vec<f32>)> {
        let (start, mut logits) = (Instant::now(), Vec::new());
        for ids in ids.chunks(PIECE) {
            let inputs = [
                ("ids", Tensor::from_vec(ids.into(), [1, ids.len()])?),
                ("counts", Tensor::from_vec(vec![ids.len() as i64], [1])?),
            ];
            logits = session.run(inputs)?.get("logits")?.to_vec()?;
        }
        Ok((start.elapsed().as_secs_f64(), logits))
    };
    run(&mut session, &prompt[..prompt.len().min(8)])?;
    let first_token = start.elapsed().as_secs_f64();
    session.truncate("cache", &[0])?;

    let (seconds, mut logits) = run(&mut session, prompt)?;
    let (mut steps, mut surprise) = (Vec::new(), 0.0);
    for &token in rest {
        let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
        surprise += logits.iter().map(|&it| (f64::from(it) - max).exp()).sum::<f64>().ln() + max
            - f64::from(logits[token as usize]);
        let step = run(&mut session, &[token])?;
        steps.push(step.0);
        logits = step.1;
    }
    steps.sort_by(f64::total_cmp);
    let (prefill, decode, perplexity) =
        (prompt.len() as f64 / seconds, 1.0 / steps[steps.len() / 2], (surprise / rest.len() as f64).exp());
    println!(
        "{}",
        serde_json::json!({"prefill": prefill, "decode": decode, "perplexity": perplexity, "first_token": first_token})
    );
    Ok(())
}
