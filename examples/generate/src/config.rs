//! A model's sizes and settings, from its `config.json` or its GGUF metadata.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The fields have Transformers' names.
#[derive(Deserialize)]
pub struct Config {
    pub num_hidden_layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rope_theta: Option<f64>,
    /// Transformers 4 has the first, and Transformers 5 the second.
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    /// One token or a list of them.
    #[serde(default)]
    eos_token_id: Value,
}

/// The settings of the rotary position embedding.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Rope {
    #[serde(rename = "type")]
    old_type: Option<String>,
    rope_type: Option<String>,
    rope_theta: Option<f64>,
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Config {
    pub fn from_json(json: Value) -> Result<Self> {
        let kind = &json["model_type"];
        ensure!(kind == "llama", "the architecture is {kind}, not \"llama\"");
        let activation = &json["hidden_act"];
        ensure!(activation.is_null() || activation == "silu", "the activation is not SiLU");
        let has_biases = json["attention_bias"] == true || json["mlp_bias"] == true;
        ensure!(!has_biases, "layers with biases are not implemented");
        let config: Self = serde_json::from_value(json)?;
        let (heads, shared) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(shared),
            "{heads} heads cannot share {shared} of keys and values"
        );
        ensure!(config.hidden_size > 0, "the hidden size is 0");
        let width = config.head_width();
        ensure!(
            (2..=1 << 16).contains(&width) && width.is_multiple_of(2),
            "a head cannot be {width} wide"
        );
        Ok(config)
    }

    pub fn from_gguf(metadata: &Map<String, Value>) -> Result<Self> {
        let own = |key: &str| metadata.get(&format!("llama.{key}"));
        Self::from_json(json!({
            "model_type": metadata.get("general.architecture"),
            "num_hidden_layers": own("block_count"),
            "hidden_size": own("embedding_length"),
            "intermediate_size": own("feed_forward_length"),
            "num_attention_heads": own("attention.head_count"),
            "num_key_value_heads": own("attention.head_count_kv"),
            "head_dim": own("attention.key_length"),
            "max_position_embeddings": own("context_length"),
            "rms_norm_eps": own("attention.layer_norm_rms_epsilon"),
            "rope_theta": own("rope.freq_base"),
            "rope_scaling": { "rope_type": own("rope.scaling.type") },
            "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
        }))
        .context("in its GGUF metadata")
    }

    /// The heads of keys and values, each of which serves a group of the queries' heads.
    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// Whether the text ends with this token.
    pub fn ends_at(&self, token: u32) -> bool {
        let ends = &self.eos_token_id;
        *ends == token || ends.as_array().is_some_and(|ends| ends.contains(&token.into()))
    }

    /// The angle by which each pair of a head's numbers turns from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f64>> {
        let plain = Rope::default();
        let rope = self.rope_parameters.as_ref().or(self.rope_scaling.as_ref()).unwrap_or(&plain);
        let (base, pairs) = (rope.rope_theta.or(self.rope_theta), self.head_width() / 2);
        let all = (0..pairs).map(|pair| base.unwrap_or(1e4).powf(-(pair as f64) / pairs as f64));
        Ok(match rope.rope_type.as_ref().or(rope.old_type.as_ref()).map(String::as_str) {
            None | Some("default" | "none") => all.collect(),
            // Pairs that turn seldom within the original context are slowed, and the others are not.
            Some("llama3") => Vec::from_iter(all.map(|frequency| {
                let turns = rope.original_max_position_embeddings * frequency / TAU;
                let (low, high) = (rope.low_freq_factor, rope.high_freq_factor);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / rope.factor)
            })),
            Some(other) => bail!("the rotary scaling `{other}` is not implemented"),
        })
    }
}
