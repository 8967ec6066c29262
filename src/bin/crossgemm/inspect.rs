//! `crossgemm inspect`.

use std::path::PathBuf;

use anyhow::Result;
use crossgemm::formats::{Checkpoint, Listing};
use crossgemm_broadcast::Tuple;
use crossgemm_command::{output, signals};
use crossgemm_tensor_files::Bytes;
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// A .gguf or .safetensors file, an index of shards, or a model's folder
    path: PathBuf,

    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    signals::report_file_faults();
    // SAFETY: nobody may write an input while the command runs, as the manual says.
    let all = unsafe { Checkpoint::open(&args.path) }?.list()?;
    let bytes: usize = all.iter().map(|it| it.bytes).sum();
    if args.json {
        let tensor = |Listing { name, shape, format, bytes, problem, .. }: &Listing| {
            let problem = problem.as_ref().map(ToString::to_string);
            json!({"name": name, "shape": shape, "format": format, "bytes": bytes, "problem": problem})
        };
        let tensors = Vec::from_iter(all.iter().map(tensor));
        return output::print_json(
            &json!({"format": output::JSON_FORMAT, "bytes": bytes, "tensors": tensors}),
        );
    }
    let cells = |it: &Listing| {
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
