//! `crossgemm devices`.

use std::path::Path;

use anyhow::Result;
use crossgemm::{Facts, Gemm, Registry, Value};
use crossgemm_command::inventory::{Found, Rejected, settings, survey};
use crossgemm_command::output;
use crossgemm_tensor_files::Bytes;

#[derive(clap::Args)]
pub struct Args {
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, registry: &'static Registry) -> Result<()> {
    let plugins = registry.rejections().iter().map(|it| (it.path(), it.error()));
    let (inventory, preferred) =
        (survey(registry.libraries(), plugins), Gemm::auto_in(registry).device());
    if args.json {
        return output::print_json(&inventory.document(preferred.ok()));
    }
    inventory.found.iter().try_for_each(print_device)?;
    for Rejected { kind, error, .. } in &inventory.rejected {
        output::print(format_args!("rejected {kind}: {error}"))?;
    }
    settings().try_for_each(|(name, value)| output::print(format_args!("set: {name}={value}")))?;
    match preferred {
        Ok(device) => output::print(format_args!("preferred for large products: {device}")),
        Err(error) => output::print(format_args!("preferred for large products: none; {error}")),
    }
}

fn print_device(Found { device, facts, kernels }: &Found) -> Result<()> {
    let library = device.library();
    let origin = library.path().map_or("built in".into(), Path::to_string_lossy);
    let mut shown = Facts::new().with("back end", format!("{}, {origin}", library.version()));
    for (key, value) in facts.iter() {
        match (key.strip_suffix("_bytes"), value) {
            (Some(key), &Value::Integer(bytes @ 0..)) => {
                shown.set(key, Bytes(bytes as u64).to_string())
            }
            _ => shown.set(key, value.clone()),
        }
    }
    if !kernels.is_empty() {
        shown.set("kernels", kernels.join(" "));
    }
    let only = if library.is_explicit_only() { " (only when asked for by name)" } else { "" };
    output::print(format_args!("{device}{only}\n{}", output::indented(&shown)))
}
