//! Finding a weight's tensors, and the configuration that tells how to read them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::OnceLock;

use crossgemm_api::{Error, Result};
use crossgemm_tensor_files::{Model, listing, read_json};
use serde_json::Value;

use crate::adapters::{self, Parts};
use crate::experts::{self, Stored};
use crate::{Tensor, Weight};

/// Files that hold nothing but the quantisation's settings, for a `config.json` that lacks them.
const OWN_CONFIGS: [&str; 2] = ["quantize_config.json", "quant_config.json"];

/// A model's tensors, in files or in memory.
#[derive(Debug)]
pub struct Checkpoint<'a> {
    tensors: Tensors<'a>,
    config: OnceLock<Result<Value>>,
}

#[derive(Debug)]
enum Tensors<'a> {
    Files(Model),
    Held(BTreeMap<&'a str, Tensor<'a>>),
}

/// One line of [`Checkpoint::list`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// What [`Checkpoint::weight`] takes, if it is a weight.
    pub name: String,
    /// In elements.
    pub shape: Vec<usize>,
    /// A weight's format, or another tensor's type.
    pub format: String,
    /// As stored, with a weight's scales.
    pub bytes: usize,
    /// Why it cannot be read, if it is quantised and cannot.
    pub problem: Option<Error>,
}

impl Checkpoint<'static> {
    /// Opens a `.gguf` or `.safetensors` file, an index of shards, or a model's folder. Files are
    /// mapped as their tensors are wanted. The configuration is the one in the same folder.
    ///
    /// # Safety
    ///
    /// Nothing may change or shorten the files while the checkpoint lasts. Packed weights are copies,
    /// and may outlive it.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { tensors: Tensors::Files(Model::open(path)?), config: OnceLock::new() })
    }
}

impl<'a> Checkpoint<'a> {
    /// Tensors that the caller holds. `config` is the JSON of the model's `quantization_config`, or of
    /// its whole configuration. GPTQ, AWQ and compressed-tensors' packed integers need one.
    pub fn from_tensors(
        tensors: impl IntoIterator<Item = Tensor<'a>>,
        config: Option<&str>,
    ) -> Result<Self> {
        let config: Value = serde_json::from_str(config.unwrap_or("null"))
            .map_err(|error| Error::invalid(format!("the configuration is not JSON: {error}")))?;
        let config = quantization_config(&config).cloned().unwrap_or(config);
        let tensors = Tensors::Held(tensors.into_iter().map(|it| (it.name, it)).collect());
        Ok(Self { tensors, config: OnceLock::from(Ok(config)) })
    }

    /// The weight that has this name in the unquantised model, or the GGUF tensor of this name. A name
    /// that ends in `[i]` picks one of a stack of experts, however that is stored.
    ///
    /// Other names give stacks, if no tensor has them:
    /// - With `*` in the place of an expert's number, all the experts from 0 on.
    /// - `….experts.gate_up_proj` and `….experts.down_proj`, as Transformers calls them in memory, find
    ///   the experts' own tensors. Each expert then has the rows of its gate, and then those of up.
    /// - GGUF's `….ffn_gate_up_exps.weight` joins `ffn_gate_exps` and `ffn_up_exps` likewise.
    pub fn weight(&self, name: &str) -> Result<Weight<'_>> {
        match self.indexed(name) {
            Some((stack, index)) => self.in_context(self.whole(stack)?.expert(index)),
            None => self.whole(name),
        }
    }

    /// [`Checkpoint::weight`], or `None` if there is no quantised weight of this name.
    pub fn quantised(&self, name: &str) -> Result<Option<Weight<'_>>> {
        let Some((stack, index)) = self.indexed(name) else {
            return self.find(name, adapters::quantised);
        };
        let whole = match self.scattered(stack) {
            Some(_) => Some(self.whole(stack)?).filter(|it| it.source().is_some()),
            None => self.find(stack, adapters::quantised)?,
        };
        self.in_context(whole.map(|it| it.expert(index)).transpose())
    }

    /// The stack and the expert that `STACK[i]` names, unless that is a tensor's own name.
    fn indexed<'n>(&self, name: &'n str) -> Option<(&'n str, usize)> {
        let (stack, index) = name.strip_suffix(']')?.rsplit_once('[')?;
        Some((stack, index.parse().ok()?)).filter(|_| !self.has(name))
    }

    /// The parts of a stack that is stored as several weights.
    fn scattered(&self, name: &str) -> Option<Stored> {
        experts::find(name, &|name| adapters::stored_names(name).any(|stored| self.has(&stored)))
    }

    /// A weight or a stack, by a name without an index.
    fn whole(&self, name: &str) -> Result<Weight<'_>> {
        let one = |name: &str| {
            self.find(name, |parts| adapters::weight(parts).map(Some))?
                .ok_or_else(|| self.missing(name))
        };
        match self.scattered(name) {
            None => one(name),
            Some(Stored::Apart(experts)) => {
                let own = |parts: &Vec<String>| parts.iter().map(|part| one(part)).collect();
                Weight::stack(&experts.iter().map(own).collect::<Result<Vec<_>>>()?)
            }
            Some(Stored::Stacks(stacks)) => {
                let [gate, up] = [one(&stacks[0])?, one(&stacks[1])?];
                let own = |expert| Ok(vec![gate.expert(expert)?, up.expert(expert)?]);
                Weight::stack(
                    &(0..gate.shape()[0].max(up.shape()[0]))
                        .map(own)
                        .collect::<Result<Vec<_>>>()?,
                )
            }
        }
    }

    fn find(&self, name: &str, adapt: adapters::Adapter) -> Result<Option<Weight<'_>>> {
        self.in_context(adapt(&Parts::new(self, name)))
    }

    /// Puts the checkpoint's path in front of an error.
    fn in_context<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match &self.tensors {
            Tensors::Files(model) => error.context(model.path().display()),
            Tensors::Held(_) => error,
        })
    }

    /// Every weight, and every tensor that is no part of one, by name.
    pub fn list(&self) -> Result<Vec<Listing>> {
        let (mut listings, mut used) = (BTreeMap::new(), BTreeSet::new());
        for stored in self.names() {
            let (tensor, name) = (self.tensor(stored)?, adapters::weight_name(stored));
            let parts = Parts::new(self, &name);
            let mut listing = Listing {
                name: stored.to_owned(),
                shape: tensor.shape.to_vec(),
                format: tensor.dtype.to_owned(),
                bytes: tensor.bytes.len(),
                problem: None,
            };
            match adapters::quantised(&parts) {
                Ok(Some(weight)) => {
                    let (shape, format) = (weight.shape().to_vec(), weight.format().to_owned());
                    listing = Listing {
                        name: name.clone(),
                        shape,
                        format,
                        bytes: weight.bytes(),
                        ..listing
                    };
                    used.extend(parts.used().into_iter().filter(|part| *part != name));
                }
                other => listing.problem = other.err(),
            }
            listings.insert(listing.name.clone(), listing);
        }
        Ok(listings.into_values().filter(|it| !used.contains(it.name.as_str())).collect())
    }

    fn names(&self) -> Vec<&str> {
        match &self.tensors {
            Tensors::Files(model) => model.names().collect(),
            Tensors::Held(tensors) => tensors.keys().copied().collect(),
        }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        match &self.tensors {
            Tensors::Files(model) => model.has(name),
            Tensors::Held(tensors) => tensors.contains_key(name),
        }
    }

    /// A tensor that it [has](Checkpoint::has).
    pub(crate) fn tensor(&self, name: &str) -> Result<Tensor<'_>> {
        match &self.tensors {
            Tensors::Held(tensors) => Ok(tensors[name]),
            Tensors::Files(model) => {
                let (name, entry) = model.entry(name)?;
                // SAFETY: the promise of whoever opened the checkpoint.
                let bytes = unsafe { model.bytes(name) }?;
                Ok(Tensor { name, dtype: &entry.dtype, shape: &entry.shape, bytes })
            }
        }
    }

    /// The error for a name that is no weight's.
    pub(crate) fn missing(&self, name: &str) -> Error {
        let names = Vec::from_iter(self.names().into_iter().map(adapters::weight_name));
        let names = listing(names.iter().map(String::as_str), name, |_| String::new());
        Error::invalid(format!("there is no weight `{name}`; the tensors are{names}"))
    }

    /// The settings of the quantisation; null if there are none.
    pub(crate) fn config(&self) -> Result<&Value> {
        let read = || {
            let Tensors::Files(model) = &self.tensors else { return Ok(Value::Null) };
            let read = |name| {
                Some(model.beside(name)).filter(|it| it.exists()).map(|it| read_json::<Value>(&it))
            };
            match read("config.json").transpose()?.as_ref().and_then(quantization_config) {
                Some(config) => Ok(config.clone()),
                None => OWN_CONFIGS.into_iter().find_map(read).unwrap_or(Ok(Value::Null)),
            }
        };
        self.config.get_or_init(read).as_ref().map_err(Error::clone)
    }
}

/// The settings within a model's whole configuration.
fn quantization_config(config: &Value) -> Option<&Value> {
    let places =
        ["/quantization_config", "/text_config/quantization_config", "/compression_config"];
    places.into_iter().filter_map(|place| config.pointer(place)).find(|it| it.is_object())
}
