//! The tensors of a model: in one file, in shards, or in a folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use crossgemm_api::{Error, Result};
use crossgemm_broadcast::Tuple;
use memmap2::Mmap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::header::{Format, open_file, unreadable};
use crate::table::{self, Entry, Table, listing};
use crate::tensor::about;
use crate::{gguf, pipe};

/// Far more than the index or the configuration of any model.
const MAX_JSON: u64 = 64 << 20;

/// How the name of the index of safetensors shards ends.
const INDEX: &str = ".safetensors.index.json";

/// Named tensors in files. A shard is read only once one of its tensors is wanted.
#[derive(Debug)]
pub struct Model {
    path: PathBuf,
    shards: Vec<Shard>,
    /// The shard of each tensor.
    places: BTreeMap<String, usize>,
    /// The shard that was opened by its own name. The others only lend it a weight's companions.
    named: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Shard {
    pub path: PathBuf,
    opened: OnceLock<Result<(File, Table)>>,
    mapped: OnceLock<Result<Mmap>>,
}

impl Shard {
    fn new(path: PathBuf) -> Self {
        Self { path, opened: OnceLock::new(), mapped: OnceLock::new() }
    }

    pub fn open(&self) -> Result<&(File, Table)> {
        let open =
            || open_file(&self.path).and_then(|file| table::read(&file).map(|it| (file, it)));
        self.opened.get_or_init(open).as_ref().map_err(|error| about(&self.path)(error.clone()))
    }
}

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, PathBuf>,
}

impl Index {
    fn lists(&self, shard: &Path) -> bool {
        self.weight_map.values().any(|it| it.file_name() == shard.file_name())
    }
}

/// Reads a JSON file as Python writes it, which may have numbers that are not finite.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || {
        let file = open_file(path)?;
        if file.metadata().map_err(unreadable)?.len() > MAX_JSON {
            return Err(Error::invalid(format!("is beyond the limit of {MAX_JSON} bytes")));
        }
        let text = std::io::read_to_string(file).map_err(unreadable)?;
        let finite = |text: String, word| text.replace(word, " null");
        let text = [" -Infinity", " Infinity", " NaN"].into_iter().fold(text, finite);
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::invalid(format!("is damaged: {error}")))
    };
    read().map_err(about(path))
}

/// Splits the name of a shard, `STEM-00002-of-00005.EXTENSION`.
fn shard_name(path: &Path) -> Option<(&str, usize, &str)> {
    let (name, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (name, count) = name.rsplit_once("-of-")?;
    Some((name.rsplit_once('-')?.0, count.parse::<u16>().ok()?.into(), extension))
}

/// The file that stands for the model in a folder.
fn main_file(folder: &Path) -> Result<PathBuf> {
    let entries = folder.read_dir().map_err(unreadable)?;
    let mut names =
        Vec::from_iter(entries.filter_map(|it| it.ok()?.file_name().into_string().ok()));
    names.sort();
    let usual = [format!("model{INDEX}"), "model.safetensors".into()];
    if let Some(name) = usual.iter().find(|name| names.contains(name)) {
        return Ok(folder.join(name));
    }
    for ending in [INDEX, ".safetensors", ".gguf"] {
        let mut found = Vec::from_iter(names.iter().filter(|name| name.ends_with(ending)));
        found.dedup_by(|x, y| {
            let [x, y] = [x, y].map(|name| shard_name(Path::new(*name)));
            x.is_some() && x == y
        });
        match found[..] {
            [] => {}
            [only] => return Ok(folder.join(only)),
            _ => {
                let names = listing(found.iter().map(|name| name.as_str()), "", |_| String::new());
                return Err(Error::invalid(format!("holds several models; name one of{names}")));
            }
        }
    }
    Err(Error::invalid("is a folder without a .safetensors or .gguf file"))
}

impl Model {
    /// Opens a safetensors or GGUF file, an index of shards, or a folder with one of those.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut model = Self {
            path: path.to_owned(),
            shards: Vec::new(),
            places: BTreeMap::new(),
            named: None,
        };
        let file = if path.is_dir() { main_file(path).map_err(about(path))? } else { path.into() };
        if file.extension().is_some_and(|it| it == "json") {
            return model.add_index(&file, read_json(&file)?).map(|()| model);
        }
        model.add_file(file.clone())?;
        let shard = shard_name(&file);
        if file.extension().is_none_or(|it| it != "gguf") {
            model.named = (file == path).then_some(0);
            // A shard is whole by itself, whatever state the index and the other shards are in.
            let stems = shard.map(|(stem, ..)| stem).into_iter().chain(["model"]);
            for path in stems.map(|stem| file.with_file_name(format!("{stem}{INDEX}"))) {
                if let Some(index) = read_json(&path).ok().filter(|it: &Index| it.lists(&file)) {
                    let _ = model.add_index(&path, index);
                    return Ok(model);
                }
            }
        }
        let Some((stem, count, extension)) = shard else { return Ok(model) };
        let name = |number| format!("{stem}-{number:05}-of-{count:05}.{extension}");
        let others = (0..=count).map(|number| file.with_file_name(name(number)));
        for other in others.filter(|other| *other != file && other.exists()) {
            model.add_file(other).or_else(|error| model.named.map(drop).ok_or(error))?;
        }
        Ok(model)
    }

    fn add_file(&mut self, path: PathBuf) -> Result<()> {
        let shard = Shard::new(path);
        for name in shard.open()?.1.keys() {
            if self.has(name) {
                let message = format!("has `{name}` in two files");
                return Err(about(&self.path)(Error::invalid(message)));
            }
        }
        self.places.extend(shard.open()?.1.keys().map(|name| (name.clone(), self.shards.len())));
        self.shards.push(shard);
        Ok(())
    }

    fn add_index(&mut self, path: &Path, index: Index) -> Result<()> {
        let mut numbers = BTreeMap::new();
        for (name, file) in index.weight_map {
            if !file.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir)) {
                let message = format!("names {}, which is outside its folder", file.display());
                return Err(about(path)(Error::invalid(message)));
            }
            let number = *numbers.entry(file).or_insert_with_key(|file: &PathBuf| {
                self.shards.push(Shard::new(path.with_file_name("").join(file)));
                self.shards.len() - 1
            });
            self.places.entry(name).or_insert(number);
        }
        Ok(())
    }

    /// What it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file of this name in its folder. A pipe has no folder, so no such file exists.
    pub fn beside(&self, name: &str) -> PathBuf {
        let is_file = !self.path.is_dir() && !pipe::is_pipe(&self.path);
        if is_file { self.path.with_file_name(name) } else { self.path.join(name) }
    }

    /// The settings and the vocabulary of a GGUF model, which are in its first shard.
    pub fn gguf_metadata(&self) -> Result<Option<Map<String, Value>>> {
        let Some(path) = self.shards.iter().map(|shard| &shard.path).min() else { return Ok(None) };
        let read = |file: File| match Format::of(&file)? {
            (Format::Gguf, len) => gguf::metadata(BufReader::new(file), len).map(Some),
            _ => Ok(None),
        };
        open_file(path).and_then(read).map_err(about(path))
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let own = self.places.iter().filter(|(_, shard)| self.named.is_none_or(|it| it == **shard));
        own.map(|(name, _)| name.as_str())
    }

    /// Whether any shard has this tensor.
    pub fn has(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }

    /// The name, type, shape and place of a tensor.
    pub fn entry(&self, name: &str) -> Result<(&str, &Entry)> {
        let entry = self.find(name)?.1;
        Ok((self.places.get_key_value(name).map_or("", |(name, _)| name), entry))
    }

    pub(crate) fn find(&self, name: &str) -> Result<(&Shard, &Entry)> {
        let missing = || format!("has no tensor `{name}`; it holds{}", self.listing(name));
        let shard =
            self.places.get(name).ok_or_else(|| about(&self.path)(Error::invalid(missing())))?;
        let shard = &self.shards[*shard];
        let lacks =
            || about(&shard.path)(Error::invalid(format!("lacks `{name}`, which its index lists")));
        Ok((shard, shard.open()?.1.get(name).ok_or_else(lacks)?))
    }

    /// The tensors for an error, first those whose names are most like `wanted`.
    pub(crate) fn listing(&self, wanted: &str) -> String {
        let describe = |(_, it): (_, &Entry)| format!("  {} {}", it.dtype, Tuple(&it.shape));
        listing(self.names(), wanted, |name| self.entry(name).map_or(String::new(), describe))
    }

    /// A tensor's bytes, in a mapping of its file.
    ///
    /// # Safety
    ///
    /// Nothing may change or shorten the file while the model lasts.
    pub unsafe fn bytes(&self, name: &str) -> Result<&[u8]> {
        let (shard, entry) = self.find(name)?;
        let file = &shard.open()?.0;
        // SAFETY: the caller's promise.
        let mapped = shard.mapped.get_or_init(|| unsafe { Mmap::map(file) }.map_err(unreadable));
        let bytes = mapped.as_ref().map_err(Error::clone).and_then(|mapped| {
            let bytes = mapped.get(entry.bytes.start as usize..entry.bytes.end as usize);
            bytes.ok_or_else(|| Error::invalid("has become shorter since it was opened"))
        });
        bytes.map_err(about(&shard.path))
    }
}
