//! From text to tokens and back, by the `tokenizers` crate.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value, json};

use crate::files::Files;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// What starts every text, where `inner` does not know of it.
    first: Option<u32>,
}

impl Tokenizer {
    /// The one in the file `given`, or else the model's own.
    pub fn of(files: &Files, given: Option<&Path>) -> Result<Self> {
        if let (None, Some(metadata)) = (given, &files.gguf) {
            let own =
                |key: &str| metadata.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null);
            let inner = tokenizers::Tokenizer::from_bytes(from_gguf(&own)?.to_string());
            let first = own("bos_token_id").as_u64().filter(|_| own("add_bos_token") == true);
            let inner =
                inner.map_err(|error| anyhow!("the GGUF vocabulary is damaged: {error}"))?;
            return Ok(Self { inner, first: first.map(|token| token as u32) });
        }
        let path = given.map_or_else(|| files.beside("tokenizer.json"), Path::to_owned);
        let inner = tokenizers::Tokenizer::from_file(&path).map_err(|error| anyhow!(error));
        Ok(Self { inner: inner.with_context(|| path.display().to_string())?, first: None })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoded = self.inner.encode(text, true).map_err(|error| anyhow!(error))?;
        Ok(self.first.iter().chain(encoded.get_ids()).copied().collect())
    }

    /// The text, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(|error| anyhow!(error))
    }
}

/// The `tokenizer.json` of a GGUF file's vocabulary, whose metadata `own` gives. The file only names its
/// way of cutting a text into words, so that must be one of those known here.
fn from_gguf<'a>(own: &dyn Fn(&str) -> &'a Value) -> Result<Value> {
    /// The type that GGUF gives a special token.
    const CONTROL: u64 = 3;
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let words = match (own("model").as_str(), own("pre").as_str()) {
        (Some("gpt2"), Some("gpt-2")) => json!([bytes]),
        (Some("gpt2"), Some("smollm")) => {
            json!([{"type": "Digits", "individual_digits": true}, bytes])
        }
        _ => bail!(
            "the GGUF tokenizer {} {} is not implemented; name the model's tokenizer.json with --tokenizer",
            own("model"),
            own("pre")
        ),
    };
    let tokens = own("tokens").as_array().context("the GGUF file has no vocabulary")?;
    let tokens = tokens.iter().enumerate().filter_map(|(id, text)| Some((id, text.as_str()?)));
    let special = tokens.clone().filter(|(id, _)| own("token_type")[id] == CONTROL).map(|(id, text)| {
        json!({"id": id, "content": text, "special": true, "normalized": false, "single_word": false,
            "lstrip": false, "rstrip": false})
    });
    let vocabulary = Map::from_iter(tokens.clone().map(|(id, text)| (text.to_owned(), id.into())));
    Ok(json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(special),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": own("merges")},
    }))
}
