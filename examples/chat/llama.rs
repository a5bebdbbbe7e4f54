//! A Llama- or Qwen-style decoder as an ordinary graph, from a GGUF file or a folder as transformers saves it.

use std::error::Error;
use std::f64::consts::TAU;
use std::fs;
use std::path::Path;

use fusegraph::ndarray::Array1;
use fusegraph::{Attention, DType, Gguf, Graph, Node, Tensors};
use serde_json::Value;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// GGUF's name for each part of a tensor's name, and transformers'.
const NAMES: [(&str, &str); 15] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("blk", "model.layers"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

pub enum Model {
    Gguf(Gguf),
    /// With its `config.json`.
    Safetensors(Tensors, Value),
}

impl Model {
    /// Opens a GGUF file, or a folder with `config.json` and safetensors.
    pub fn open(path: &Path) -> Result<Self> {
        let model = if path.is_dir() {
            let (index, config) = (path.join("model.safetensors.index.json"), path.join("config.json"));
            let config = fs::read(&config).map_err(|why| format!("{}: {why}", config.display()))?;
            let weights = if index.exists() { index } else { path.join("model.safetensors") };
            Self::Safetensors(Tensors::load(weights)?, serde_json::from_slice(&config)?)
        } else {
            Self::Gguf(Gguf::open(path)?)
        };
        match model.architecture() {
            "llama" | "qwen2" | "qwen3" => Ok(model),
            other => Err(format!("the architecture {other:?} is not llama, qwen2 or qwen3").into()),
        }
    }

    fn architecture(&self) -> &str {
        let name = match self {
            Self::Gguf(file) => file.metadata("general.architecture").and_then(|it| it.as_text()),
            Self::Safetensors(_, config) => config["model_type"].as_str(),
        };
        name.unwrap_or_default()
    }

    /// A setting, by GGUF's key and transformers'.
    fn number(&self, gguf: &str, transformers: &str) -> Result<f64> {
        let number = match self {
            Self::Gguf(file) => {
                file.metadata(&format!("{}.{gguf}", self.architecture())).and_then(|it| it.as_float())
            }
            Self::Safetensors(_, config) => {
                [config, &config["rope_parameters"]].iter().find_map(|it| it[transformers].as_f64())
            }
        };
        number.ok_or_else(|| format!("the model has no setting {transformers}").into())
    }

    /// A tensor as `F32`, by GGUF's name. A narrower one stays narrow in the program.
    fn tensor<'g>(&self, graph: &'g Graph, name: &str) -> Option<Node<'g>> {
        match self {
            Self::Gguf(file) => file.types().any(|it| it.0 == name).then(|| file.tensor(graph, name)),
            Self::Safetensors(tensors, _) => {
                let parts =
                    name.split('.').map(|part| NAMES.iter().find(|it| it.0 == part).map_or(part, |it| it.1));
                Some(graph.constant(tensors.get(&Vec::from_iter(parts).join(".")).ok()?).cast(DType::F32))
            }
        }
    }

    /// How fast each pair of a head's features turns. Llama 3 slows the slow ones further.
    fn frequencies<'g>(&self, graph: &'g Graph, pairs: i64) -> Result<Node<'g>> {
        let base = self.number("rope.freq_base", "rope_theta").unwrap_or(10_000.0);
        let mut frequencies =
            Array1::from_iter((0..pairs).map(|pair| base.powf(-pair as f64 / pairs as f64)));
        let (kind, scaling) = match self {
            Self::Gguf(file) => (
                file.metadata(&format!("{}.rope.scaling.type", self.architecture()))
                    .and_then(|it| it.as_text()),
                &Value::Null,
            ),
            Self::Safetensors(_, config) => {
                let scaling = &config
                    [if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" }];
                (scaling["rope_type"].as_str().or(scaling["type"].as_str()), scaling)
            }
        };
        let settings = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"];
        match (kind, settings.map(|key| scaling[key].as_f64())) {
            (None | Some("default" | "none"), _) => {}
            (Some("llama3"), [Some(factor), Some(low), Some(high), Some(length)]) => frequencies
                .mapv_inplace(|it| {
                    let share = ((length * it / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    it * (share + (1.0 - share) / factor)
                }),
            (Some(other), _) => return Err(format!("the RoPE scaling {other:?} is not supported").into()),
        }
        let frequencies = graph.constant(frequencies).cast(DType::F32);
        Ok(self.tensor(graph, "rope_freqs.weight").map_or(frequencies, |factors| frequencies / factors))
    }

    /// Adds the decoder to `graph`, and returns the logits of each sequence's next token.
    ///
    /// Its inputs are `ids`, of `[batch, tokens]`, and `counts`: how many of each row's are not padding. `size` is the batch
    /// and the capacity of the KV cache, whose keys and values have the type `cached`.
    pub fn logits<'g>(&self, graph: &'g Graph, size: [usize; 2], cached: DType) -> Result<Node<'g>> {
        let optional = |name: &str, part: &str| self.tensor(graph, &format!("{name}.{part}"));
        let weight =
            |name: &str| optional(name, "weight").ok_or_else(|| format!("the model has no tensor {name}"));
        let epsilon = self.number("attention.layer_norm_rms_epsilon", "rms_norm_eps")?;
        let norm = |x: Node<'g>, name: &str| weight(name).map(|gamma| x.rms_norm(gamma, epsilon));
        let linear = |x: Node<'g>, name: &str| {
            weight(name).map(|it| {
                optional(name, "bias").into_iter().fold(x.matmul(it.transpose(0, 1)), |y, bias| y + bias)
            })
        };

        let (batch, tokens, table) = (size[0], graph.dim("tokens"), weight("token_embd")?);
        let (ids, counts) =
            (graph.input("ids", DType::I64, (batch, tokens)), graph.input("counts", DType::I64, [batch]));
        let cache = graph.kv_cache("cache", size, tokens, counts);
        let heads = self.number("attention.head_count", "num_attention_heads")? as i64;
        let width = weight("blk.0.attn_q")?.dim(0) / heads;
        let frequencies = self.frequencies(graph, width.known().ok_or("the model has no heads")? / 2)?;
        let angles = cache.positions().cast(DType::F32).reshape((batch, 1, tokens, 1)) * frequencies;
        let pairs_neighbours = matches!(self, Self::Gguf(_)) && self.architecture() == "llama";

        let mut x = ids.embedding(table);
        for layer in 0..self.number("block_count", "num_hidden_layers")? as usize {
            let name = |part: &str| format!("blk.{layer}.{part}");
            let input = norm(x, &name("attn_norm"))?;
            let [query, key, value] = ["attn_q", "attn_k", "attn_v"].map(|part| {
                let y = linear(input, &name(part))?;
                let y = y.reshape((batch, tokens, y.dim(2) / width, width)).transpose(1, 2);
                Ok::<_, String>(norm(y, &name(&format!("{part}_norm"))).unwrap_or(y))
            });
            let [query, key] = [query?, key?]
                .map(|y| if pairs_neighbours { y.rotary_interleaved(angles) } else { y.rotary(angles) });
            let mixed = cache.attend(
                &name("attn"),
                query,
                key.cast(cached),
                value?.cast(cached),
                Attention::new().causal(true),
            );
            x = x + linear(mixed.transpose(1, 2).flatten(2), &name("attn_output"))?;

            let input = norm(x, &name("ffn_norm"))?;
            x = x + linear(
                linear(input, &name("ffn_gate"))?.swish() * linear(input, &name("ffn_up"))?,
                &name("ffn_down"),
            )?;
        }
        let last = x.gather(1, (counts - 1).reshape((batch, 1, 1))).squeeze(1);
        Ok(norm(last, "output_norm")?.matmul(weight("output").unwrap_or(table).transpose(0, 1)))
    }
}
