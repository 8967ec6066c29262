//! A model's files, in Transformers' form or in llama.cpp's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use crossgemm::formats::{Checkpoint, Weight};
use crossgemm::{DType, Layout};
use crossgemm_tensor_files::{Model, Tensor, read_json};
use serde_json::{Map, Value};

use crate::config::Config;
use crate::host::Rotary;

/// The name of a tensor in safetensors and in GGUF.
pub type Name = [&'static str; 2];

pub const EMBEDDING: Name = ["model.embed_tokens", "token_embd"];
pub const FINAL_NORM: Name = ["model.norm", "output_norm"];
const HEAD: Name = ["lm_head", "output"];
// These are within a layer.
pub const ATTENTION_NORM: Name = ["input_layernorm", "attn_norm"];
pub const QUERY: Name = ["self_attn.q_proj", "attn_q"];
pub const KEY: Name = ["self_attn.k_proj", "attn_k"];
pub const VALUE: Name = ["self_attn.v_proj", "attn_v"];
pub const OUTPUT: Name = ["self_attn.o_proj", "attn_output"];
pub const MLP_NORM: Name = ["post_attention_layernorm", "ffn_norm"];
pub const GATE: Name = ["mlp.gate_proj", "ffn_gate"];
pub const UP: Name = ["mlp.up_proj", "ffn_up"];
pub const DOWN: Name = ["mlp.down_proj", "ffn_down"];

/// Where GGUF has what Llama 3 divides the rotary frequencies by.
const ROTARY_DIVISORS: &str = "rope_freqs.weight";

pub struct Files {
    pub config: Config,
    /// The metadata, if the model is GGUF.
    pub gguf: Option<Map<String, Value>>,
    checkpoint: Checkpoint<'static>,
    /// The same files, for the tensors that are no matrices.
    model: Model,
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        let model = Model::open(path)?;
        let gguf = model.gguf_metadata()?;
        let config = match &gguf {
            Some(metadata) => Config::from_gguf(metadata),
            None => Config::from_json(read_json(&model.beside("config.json"))?),
        };
        let config = config.with_context(|| path.display().to_string())?;
        // SAFETY: as for any program that maps its input, the files must not change while it runs.
        Ok(Self { config, gguf, checkpoint: unsafe { Checkpoint::open(path) }?, model })
    }

    /// The file of this name in the model's folder.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.model.beside(name)
    }

    fn name(&self, layer: Option<usize>, name: Name) -> String {
        let form = usize::from(self.gguf.is_some());
        let layer = layer.map(|layer| format!("{}.{layer}.", ["model.layers", "blk"][form]));
        format!("{}{}.weight", layer.unwrap_or_default(), name[form])
    }

    /// An n×k weight, dense or quantised.
    pub fn weight(&self, layer: Option<usize>, name: Name) -> Result<Weight<'_>> {
        if let (Some(layer), Some(_)) = (layer, &self.gguf) {
            let bias = format!("blk.{layer}.{}.bias", name[1]);
            ensure!(!self.model.has(&bias), "layers with biases, as {bias}, are not implemented");
        }
        Ok(self.checkpoint.weight(&self.name(layer, name))?)
    }

    /// The weight that gives the logits. Small models use their embedding.
    pub fn head(&self) -> Result<Weight<'_>> {
        let stem = format!("{}.", HEAD[usize::from(self.gguf.is_some())]);
        let has_own = self.model.names().any(|name| name.starts_with(&stem));
        self.weight(None, if has_own { HEAD } else { EMBEDDING })
    }

    /// The gains of a normalisation.
    pub fn gains(&self, layer: Option<usize>, name: Name) -> Result<Vec<f32>> {
        self.vector(&self.name(layer, name), self.config.hidden_size)
    }

    pub fn rotary(&self) -> Result<Rotary> {
        let mut frequencies = self.config.frequencies()?;
        if self.model.has(ROTARY_DIVISORS) {
            let divisors = self.vector(ROTARY_DIVISORS, frequencies.len())?;
            frequencies.iter_mut().zip(divisors).for_each(|(it, by)| *it /= f64::from(by));
        }
        Ok(Rotary { frequencies, pairs_neighbours: self.gguf.is_some() })
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let tensor = Tensor::of(&self.model, name)?;
        ensure!(tensor.axes().shape() == [len], "{tensor} is not a vector of {len}");
        Ok(bytemuck::pod_collect_to_vec(&tensor.read(0, Layout::row_major(1, len), DType::F32)?.0))
    }
}
