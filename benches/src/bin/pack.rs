//! How fast the CPU back end packs each format of quantised weights, and the memory that this takes.

use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use crossgemm::Gemm;
use crossgemm::formats::{Checkpoint, Tensor};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

const N: usize = 4096;
const K: usize = 4096;

/// Time the packing of 4096×4096 weights on one core, from tensors in memory.
#[derive(Parser)]
struct Args {
    /// Only these formats
    #[arg(long, value_delimiter = ',')]
    format: Vec<String>,
    /// Packs of each format, of which the fastest counts
    #[arg(long, default_value_t = 5)]
    rounds: usize,
}

/// A tensor's name, type, shape and bytes.
type Stored = (&'static str, &'static str, Vec<usize>, Vec<u8>);

/// Random bytes that are finite and normal in every floating-point type.
fn random(name: &'static str, dtype: &'static str, shape: &[usize], bits: usize) -> Stored {
    let mut bytes = vec![0u8; shape.iter().product::<usize>() * bits / 8];
    Xoshiro256PlusPlus::seed_from_u64(1).fill(&mut bytes[..]);
    bytes.iter_mut().for_each(|byte| *byte = *byte & 0x1e | 0x20);
    (name, dtype, shape.to_vec(), bytes)
}

/// GGUF's types, with the bytes of 256 weights.
#[rustfmt::skip]
const GGUF: [(&str, usize); 13] = [
    ("Q4_0", 144), ("Q4_1", 160), ("Q5_0", 176), ("Q5_1", 192), ("Q8_0", 272), ("Q2_K", 84),
    ("Q3_K", 110), ("Q4_K", 144), ("Q5_K", 176), ("Q6_K", 210), ("IQ4_NL", 144), ("IQ4_XS", 136),
    ("MXFP4", 136),
];
#[rustfmt::skip]
const SAFETENSORS: [&str; 11] = [
    "gptq-int2", "gptq-int4", "gptq-int8", "gptq-act-order", "awq", "int4", "int8", "fp8-block",
    "nvfp4", "gpt-oss", "nf4",
];

/// The tensors and the configuration of a weight in `format`.
fn layer(format: &'static str) -> (Vec<Stored>, Value) {
    let gptq = |method: &str, bits: usize, codes: [usize; 2]| {
        let tensors = vec![
            random("qweight", "I32", &codes, 32),
            random("qzeros", "I32", &[K / 128, N * bits / 32], 32),
            random("scales", "F16", &[K / 128, N], 16),
        ];
        let layout = if method == "gptq" { "gptq_v2" } else { "gemm" };
        (
            tensors,
            json!({"quant_method": method, "bits": bits, "group_size": 128, "format": layout}),
        )
    };
    let tensors = match format {
        "gptq-int2" => return gptq("gptq", 2, [K / 16, N]),
        "gptq-int4" => return gptq("gptq", 4, [K / 8, N]),
        "gptq-int8" => return gptq("gptq", 8, [K / 4, N]),
        "awq" => return gptq("awq", 4, [K, N / 8]),
        "gptq-act-order" => {
            let (mut tensors, config) = layer("gptq-int4");
            let mut groups = Vec::from_iter((0..K as i32).map(|it| (it / 128).to_le_bytes()));
            groups.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(2));
            tensors.push(("g_idx", "I32", vec![K], groups.concat()));
            return (tensors, config);
        }
        "int4" => {
            let tensors = vec![
                random("weight_packed", "I32", &[N, K / 8], 32),
                random("weight_scale", "BF16", &[N, K / 128], 16),
                (
                    "weight_shape",
                    "I64",
                    vec![2],
                    [N as i64, K as i64].map(i64::to_le_bytes).concat(),
                ),
            ];
            let weights = json!({"num_bits": 4, "group_size": 128});
            return (tensors, json!({"config_groups": {"0": {"weights": weights}}}));
        }
        "int8" => {
            vec![random("weight", "I8", &[N, K], 8), random("weight_scale", "F32", &[N, 1], 32)]
        }
        "fp8-block" => vec![
            random("weight", "F8_E4M3", &[N, K], 8),
            random("weight_scale_inv", "F32", &[N / 128, K / 128], 32),
        ],
        "nvfp4" => vec![
            random("weight_packed", "U8", &[N, K / 2], 8),
            random("weight_scale", "F8_E4M3", &[N, K / 16], 8),
            random("weight_global_scale", "F32", &[1], 32),
        ],
        "gpt-oss" => vec![
            random("weight_blocks", "U8", &[N, K / 32, 16], 8),
            random("weight_scales", "U8", &[N, K / 32], 8),
        ],
        "nf4" => {
            let state = json!({"shape": [N, K], "blocksize": 64}).to_string().into_bytes();
            vec![
                random("weight", "U8", &[N * K / 2, 1], 8),
                random("weight.absmax", "F32", &[N * K / 64], 32),
                random("weight.quant_map", "F32", &[16], 32),
                ("weight.quant_state.bitsandbytes__nf4", "U8", vec![state.len()], state),
            ]
        }
        _ => {
            let bytes = GGUF.iter().find(|it| it.0 == format).map_or(0, |it| it.1);
            vec![("weight", format, vec![N, K], random("", "", &[N * K / 256, bytes], 8).3)]
        }
    };
    (tensors, json!({}))
}

/// A figure of the process's memory, in MiB.
fn memory(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(kib.context("the system does not tell the memory in use")?.trim().parse::<f64>()? / 1024.0)
}

fn main() -> Result<()> {
    let args = Args::parse();
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("CROSSGEMM_THREADS", "1") };
    let device = Gemm::on("cpu")?.device()?;
    let is_asked = |format: &&str| {
        args.format.is_empty() || args.format.iter().any(|it| it.eq_ignore_ascii_case(format))
    };
    for format in GGUF.map(|it| it.0).into_iter().chain(SAFETENSORS).filter(is_asked) {
        let (stored, config) = layer(format);
        let tensors = stored.iter().map(|it| Tensor::new(it.0, it.1, &it.2, &it.3));
        let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
        let checkpoint = Checkpoint::from_tensors(tensors, Some(&config.to_string()))?;
        // This resets the peak. The packs are all kept, so that each takes fresh memory.
        std::fs::write("/proc/self/clear_refs", "5")?;
        let (before, mut best, mut packs) = (memory("VmRSS:")?, f64::INFINITY, Vec::new());
        for _ in 0..args.rounds.max(1) {
            let start = Instant::now();
            packs.push(checkpoint.weight("weight")?.pack::<f32>(device)?);
            best = best.min(start.elapsed().as_secs_f64());
        }
        let (file, packed) = (checkpoint.weight("weight")?.bytes() as f64, packs[0].bytes() as f64);
        let beyond = memory("VmHWM:")? - before - packs.len() as f64 * packed / f64::from(1 << 20);
        let (rate, size) = (file / best / 1e9, packed / file);
        println!(
            "{format:<16}{rate:5.2} GB/s into {size:.2} of its size; peak {:.0} MiB beyond the packs",
            beyond.max(0.0)
        );
    }
    Ok(())
}
