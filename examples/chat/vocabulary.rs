//! A model's tokenizer, and the way that its conversations are written.

use std::path::Path;

use fusegraph::{Gguf, Metadata};
use serde_json::{Map, json};
use tokenizers::Tokenizer;

use crate::llama::{Model, Result};

/// The kinds of token in a GGUF file that are matched whole: control tokens, and those that a user added.
const CONTROL: i64 = 3;
const ADDED: i64 = 4;

/// What starts a conversation; what comes before and after a turn's role; and the token that ends a turn.
const CHAT_FORMATS: [[&str; 4]; 2] = [
    ["", "<|im_start|>", "\n", "<|im_end|>"],
    ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"],
];

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The token that ends a turn.
    pub end: i64,
    format: [&'static str; 4],
}

impl Vocabulary {
    /// `path` is what `model` was opened from.
    pub fn of(model: &Model, path: &Path) -> Result<Self> {
        let tokenizer = match model {
            Model::Gguf(file) => from_gguf(file)?,
            Model::Safetensors(..) => Tokenizer::from_file(path.join("tokenizer.json"))
                .map_err(|why| format!("tokenizer.json: {why}"))?,
        };
        let found = CHAT_FORMATS
            .into_iter()
            .find_map(|format| Some((format, tokenizer.token_to_id(format[3])?.into())));
        let (format, end) = found.ok_or("the model has neither ChatML's tokens nor Llama 3's")?;
        Ok(Self { tokenizer, end, format })
    }

    /// The tokens from the start, or from the last token of an answer, up to the answer to `question`.
    pub fn turn(&mut self, question: &str, is_first: bool) -> Result<Vec<i64>> {
        let [start, before, after, end] = self.format;
        let end = format!("{end}{}", if after == "\n" { "\n" } else { "" });
        let opening = format!("{}{before}user{after}", if is_first { start } else { &end });
        let mut ids = Vec::new();
        for (text, is_users) in
            [(opening.as_str(), false), (question, true), (&format!("{end}{before}assistant{after}"), false)]
        {
            // What the user types stays text, even if it spells a control token.
            self.tokenizer.set_encode_special_tokens(is_users);
            ids.extend(self.tokenizer.encode(text, false)?.get_ids().iter().map(|&id| i64::from(id)));
        }
        Ok(ids)
    }
}

/// The byte-level BPE tokenizer that a file's metadata describes.
fn from_gguf(file: &Gguf) -> Result<Tokenizer> {
    let setting = |key: &str| file.metadata(&format!("tokenizer.ggml.{key}"));
    let list = |key: &str| setting(key).and_then(Metadata::as_list).unwrap_or_default().iter();
    let names = ["model", "pre"].map(|key| setting(key).and_then(Metadata::as_text).unwrap_or_default());
    let words = |digits: &str| {
        format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    };
    let pattern = match names {
        ["gpt2", "smollm"] => r"\p{N}".into(),
        ["gpt2", "qwen2"] => words(""),
        ["gpt2", "llama-bpe"] => words("{1,3}"),
        _ => return Err(format!("the tokenizer {names:?} is not SmolLM's, Qwen's or Llama 3's").into()),
    };
    let tokens = list("tokens").map(|token| token.as_text().unwrap_or_default()).zip(0..);
    let whole = tokens
        .clone()
        .zip(list("token_type").map(Metadata::as_integer))
        .filter(|(_, kind)| matches!(kind, Some(CONTROL | ADDED)));
    let added = whole.map(|((text, id), kind)| {
        json!({"id": id, "content": text, "special": kind == Some(CONTROL), "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": names[1] == "smollm"});
    let split =
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let description = json!({
        "added_tokens": Vec::from_iter(added),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {
            "type": "BPE",
            "vocab": Map::from_iter(tokens.map(|(text, id)| (text.into(), json!(id)))),
            "merges": Vec::from_iter(list("merges").filter_map(Metadata::as_text)),
            "ignore_merges": names[1] == "llama-bpe",
        },
    });
    description.to_string().parse()
}
