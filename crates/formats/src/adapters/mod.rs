//! From a checkpoint's tensors to a weight. A new format is one more file, and a row of [`ADAPTERS`].

pub mod bitsandbytes;
mod compressed;
pub mod gguf;
mod gptq;
mod planes;
mod scaled;

use std::cell::RefCell;

use crossgemm_api::{DType, Error, Result};
use crossgemm_tensor_files::refuse_codes;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Checkpoint, Tensor, Weight};

/// Each gives `None` if the weight's tensors do not have its names or types.
pub type Adapter = for<'a> fn(&Parts<'a, '_>) -> Result<Option<Weight<'a>>>;

const ADAPTERS: [Adapter; 7] = [
    gguf::weight,
    gptq::weight,
    compressed::weight,
    bitsandbytes::weight,
    scaled::gpt_oss,
    scaled::model_optimizer,
    scaled::bytes,
];

/// How the name of a tensor of codes ends, and what stands in its place in the weight's name.
const ENDINGS: [(&str, &str); 4] =
    [("qweight", "weight"), ("weight_packed", "weight"), ("_blocks", ""), (".blocks", "")];

/// The name of the weight whose codes or values the tensor `stored` may hold.
pub fn weight_name(stored: &str) -> String {
    let renamed =
        ENDINGS.iter().find_map(|(codes, own)| Some([stored.strip_suffix(codes)?, own].concat()));
    renamed.unwrap_or_else(|| stored.to_owned())
}

/// The names that the tensor of the codes or values of the weight `name` may have.
pub fn stored_names(name: &str) -> impl Iterator<Item = String> {
    let renamed = ENDINGS
        .iter()
        .filter_map(move |(codes, own)| Some([name.strip_suffix(own)?, codes].concat()));
    renamed.chain([name.to_owned()])
}

/// The tensors of one weight. It notes those that are taken.
pub struct Parts<'a, 'n> {
    checkpoint: &'a Checkpoint<'a>,
    name: &'n str,
    used: RefCell<Vec<Tensor<'a>>>,
}

impl<'a, 'n> Parts<'a, 'n> {
    pub fn new(checkpoint: &'a Checkpoint<'a>, name: &'n str) -> Self {
        Self { checkpoint, name, used: RefCell::default() }
    }

    /// In `pattern`, `*` stands for the weight's name. Otherwise it is a tensor of the same layer.
    fn full_name(&self, pattern: &str) -> Option<String> {
        match pattern.strip_prefix('*') {
            Some(ending) => Some([self.name, ending].concat()),
            None => Some([self.name.strip_suffix("weight")?, pattern].concat()),
        }
    }

    fn has(&self, pattern: &str) -> bool {
        self.full_name(pattern).is_some_and(|name| self.checkpoint.has(&name))
    }

    fn optional(&self, pattern: &str) -> Result<Option<Tensor<'a>>> {
        let Some(name) = self.full_name(pattern).filter(|it| self.checkpoint.has(it)) else {
            return Ok(None);
        };
        let (tensor, mut used) = (self.checkpoint.tensor(&name)?, self.used.borrow_mut());
        if used.iter().all(|other| other.name != name) {
            used.push(tensor);
        }
        Ok(Some(tensor))
    }

    fn required(&self, pattern: &str) -> Result<Tensor<'a>> {
        self.optional(pattern)?.ok_or_else(|| {
            let (name, part) = (self.name, self.full_name(pattern).unwrap_or_default());
            Error::invalid(format!("`{name}` is quantised, but its tensor `{part}` is missing"))
        })
    }

    /// The quantisation's settings, if there are any.
    fn config<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Option::deserialize(self.checkpoint.config()?).map_err(|error| {
            Error::invalid(format!("the quantization_config does not fit `{}`: {error}", self.name))
        })
    }

    /// The settings of a format whose tensors do not tell `what`.
    fn required_config<T: DeserializeOwned>(&self, what: &str) -> Result<T> {
        self.config()?.ok_or_else(|| {
            Error::invalid(format!(
                "only a quantization_config can tell {what} of `{}`; keep the model's config.json \
                 beside its tensors",
                self.name
            ))
        })
    }

    fn unsupported(&self, what: impl std::fmt::Display) -> Error {
        Error::unsupported(format!(
            "`{}` is quantised with {what}, which crossgemm does not read",
            self.name
        ))
    }

    pub fn used(&self) -> Vec<&'a str> {
        self.used.borrow().iter().map(|tensor| tensor.name).collect()
    }
}

/// `None` if the name is that of a tensor of plain values, or of none.
pub fn quantised<'a>(parts: &Parts<'a, '_>) -> Result<Option<Weight<'a>>> {
    if let Some(mut weight) =
        ADAPTERS.iter().find_map(|adapter| adapter(parts).transpose()).transpose()?
    {
        weight.bytes = parts.used.borrow().iter().map(|tensor| tensor.bytes.len()).sum();
        return Ok(Some(weight));
    }
    if let Some(Tensor { name, dtype, .. }) = parts.optional("*")? {
        let refused = refuse_codes(name, dtype, &|other| parts.checkpoint.has(other));
        refused.map_err(|error| Error::unsupported(format!("the checkpoint {error}")))?;
    }
    Ok(None)
}

pub fn weight<'a>(parts: &Parts<'a, '_>) -> Result<Weight<'a>> {
    if let Some(weight) = quantised(parts)? {
        return Ok(weight);
    }
    let tensor = parts.optional("*")?.ok_or_else(|| parts.checkpoint.missing(parts.name))?;
    let dtype = tensor.dtype.parse::<DType>().ok().filter(|it| it.is_float());
    let dtype = dtype.ok_or_else(|| match parts.full_name("weight_scale") {
        Some(scale) => {
            tensor.unfit(format_args!("hold f16, bf16, f32 or f64, or have a `{scale}`"))
        }
        None => tensor.unfit("hold f16, bf16, f32 or f64"),
    })?;
    Weight::from_bytes(tensor.bytes, dtype, tensor.shape)
        .map_err(|it| it.context(format!("`{}`", tensor.name)))
}
