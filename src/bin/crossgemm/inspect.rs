//! `crossgemm inspect`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use crossgemm::Error;
use crossgemm::formats::{Checkpoint, Listing};
use crossgemm_broadcast::Tuple;
use crossgemm_command::{output, signals};
use crossgemm_tensor_files::{Array, Bytes, arrays};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// A .gguf, .safetensors, .npz or .npy file, an index of shards, or a model's folder
    path: PathBuf,

    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

struct Line {
    name: String,
    shape: Vec<usize>,
    format: String,
    bytes: usize,
    problem: Option<Error>,
}

fn list(path: &Path) -> Result<Vec<Line>> {
    if let Some(arrays) = arrays(path)? {
        let line = |Array { name, bytes, form }| {
            let problem = form.as_ref().err().cloned();
            let (format, shape) = form.map(|it| (it.0.to_string(), it.1)).unwrap_or_default();
            Line { name, shape, format, bytes: bytes as usize, problem }
        };
        return Ok(arrays.into_iter().map(line).collect());
    }
    let line = |Listing { name, shape, format, bytes, problem, .. }| Line {
        name,
        shape,
        format,
        bytes,
        problem,
    };
    // SAFETY: nobody may write an input while the command runs, as the manual says.
    Ok(unsafe { Checkpoint::open(path) }?.list()?.into_iter().map(line).collect())
}

pub fn run(args: &Args) -> Result<()> {
    signals::report_file_faults();
    let all = list(&args.path)?;
    let bytes: usize = all.iter().map(|it| it.bytes).sum();
    if args.json {
        let tensor = |Line { name, shape, format, bytes, problem }: &Line| {
            let problem = problem.as_ref().map(ToString::to_string);
            json!({"name": name, "shape": shape, "format": format, "bytes": bytes, "problem": problem})
        };
        let tensors = Vec::from_iter(all.iter().map(tensor));
        return output::print_json(
            &json!({"format": output::JSON_FORMAT, "bytes": bytes, "tensors": tensors}),
        );
    }
    let cells = |it: &Line| {
        [
            it.name.escape_debug().to_string(),
            Tuple(&it.shape).to_string(),
            it.format.clone(),
            Bytes(it.bytes as u64).to_string(),
        ]
    };
    let rows = Vec::from_iter(all.iter().map(cells));
    let [names, shapes, formats, sizes] = [0, 1, 2, 3].map(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(100)
    });
    for ([name, shape, format, size], listing) in rows.iter().zip(&all) {
        let problem = listing
            .problem
            .as_ref()
            .map_or(String::new(), |it| format!("  {}", it.to_string().escape_debug()));
        output::print(format_args!(
            "{name:names$}  {shape:shapes$}  {format:formats$}  {size:>sizes$}{problem}"
        ))?;
    }
    output::print(format_args!("{} tensors, {}", all.len(), Bytes(bytes as u64)))
}
