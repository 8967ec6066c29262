//! Generates text from a model of Llama's architecture. `docs/generate.md` has its manual.
//!
//! `llama.rs` is the part that uses crossgemm. The rest reads the model, or does on the host what is
//! no matrix product.

mod config;
mod files;
mod host;
mod llama;
mod tokenizer;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use crossgemm::{DType, Gemm, Precision, bf16, f16};
use files::Files;
use host::Float;
use llama::Llama;
use tokenizer::Tokenizer;

/// Continue a text with the likeliest token at each step.
#[derive(Parser)]
struct Args {
    /// A model's folder, or its .safetensors or .gguf file
    model: PathBuf,
    /// The text to continue
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    /// A device, such as cpu or cuda:1
    #[arg(long, default_value = "auto")]
    backend: String,
    /// The type of the activations, the cache and dense weights: bf16, f16 or f32
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// Quantise the layers' dense weights: int4, int8, fp8, fp8-block or mxfp4
    #[arg(long, value_name = "FORMAT")]
    quantise: Option<String>,
    /// int8 or fp8 lets quantised weights meet activations in 8 bits
    #[arg(long, default_value = "native")]
    precision: Precision,
    /// A tokenizer.json, instead of the model's own
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// Print the numbers of the prompt's tokens and the new ones as JSON, instead of the text
    #[arg(long)]
    ids: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = match args.dtype {
        DType::BF16 => generate::<bf16>(&args),
        DType::F16 => generate::<f16>(&args),
        DType::F32 => generate::<f32>(&args),
        other => Err(anyhow::anyhow!("--dtype is bf16, f16 or f32, not {other}")),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn generate<T: Float>(args: &Args) -> Result<()> {
    let device = Gemm::on(&args.backend)?.precision(args.precision).device()?;
    let files = Files::open(&args.model)?;
    let tokenizer = Tokenizer::of(&files, args.tokenizer.as_deref())?;
    let mut tokens = tokenizer.encode(&args.prompt)?;
    let (given, longest) = (tokens.len(), files.config.max_position_embeddings);
    ensure!(given > 0, "the prompt is empty");
    let capacity = given.saturating_add(args.tokens);
    ensure!(
        capacity <= longest,
        "the prompt's {given} tokens and {} new ones are more than the model's {longest}",
        args.tokens
    );
    let mut model = Llama::<T>::load(device, &files, args.quantise.as_deref(), capacity)?;

    let (mut output, mut shown, mut times) = (std::io::stdout(), 0, vec![Instant::now()]);
    while tokens.len() < capacity {
        let logits = model.extend(&tokens[model.length()..])?;
        let Some(next) = host::likeliest(&logits) else {
            bail!("the model's output is not finite; with --dtype f16, try bf16");
        };
        tokens.push(next);
        times.push(Instant::now());
        let is_last = tokens.len() == capacity || files.config.ends_at(next);
        let text = tokenizer.decode(&tokens)?;
        // A character may be spread over several tokens.
        if !args.ids && (is_last || !text.ends_with(char::REPLACEMENT_CHARACTER)) {
            write!(output, "{}", text.get(shown..).unwrap_or_default())?;
            output.flush()?;
            shown = text.len();
        }
        if is_last {
            break;
        }
    }
    writeln!(output, "{}", if args.ids { format!("{tokens:?}") } else { String::new() })?;

    if let [start, first, .., last] = times[..] {
        let rate = (times.len() - 2) as f64 / (last - first).as_secs_f64();
        let prompt = (first - start).as_secs_f64();
        eprintln!("{device}: {given} tokens of prompt in {prompt:.2} s, then {rate:.1} tokens/s");
    }
    Ok(())
}
