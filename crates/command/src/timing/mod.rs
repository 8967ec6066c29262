//! What the `bench` of both commands times, and how it reports that.

mod measure;

use anyhow::{Result, bail, ensure};
use crossgemm_api::{DType, Device, ErrorKind, bf16, f16};
use crossgemm_harness::{BLayout, Shape};
use serde_json::{Value, json};

use crate::flags::{self, Method};
use crate::layer::Layer;
use crate::output;
use measure::measure_as;

// All of a timed product but its shape.
#[derive(Clone, clap::Args)]
pub struct Workload {
    /// The inputs' type [default: f32 on the CPU, f16 elsewhere]
    #[arg(long, value_name = "T", value_parser = flags::dtype)]
    dtype: Option<DType>,

    #[command(flatten)]
    layer: Layer,

    #[command(flatten)]
    pub method: Method,

    /// Keep the operands in host memory, so that each call pays for its transfers
    #[arg(long)]
    transfers: bool,

    /// How long to time each shape
    #[arg(long, value_name = "X", default_value = "0.3")]
    seconds: f64,
}

pub struct Timing {
    pub kernel: &'static str,
    pub is_composed: bool,
    pub samples: usize,
    /// The median time of one call.
    pub median: f64,
    /// The interquartile range, as a share of the median.
    pub spread: f64,
}

impl Workload {
    /// Refuses flags that no device could take.
    pub fn check(&self) -> Result<()> {
        ensure!(
            (0.0..f64::INFINITY).contains(&self.seconds),
            "--seconds must be a finite duration"
        );
        ensure!(self.dtype != Some(DType::I32), "i32 is an output type; use --dtype i8");
        ensure!(!self.dtype.is_some_and(DType::is_complex), "bench times real types only");
        if let (Some(_), Some(dtype)) = (self.layer.scheme()?, self.dtype) {
            let suits = dtype.is_half_or_single();
            ensure!(suits, "--format needs f16, bf16 or f32, not {dtype}");
        }
        Ok(())
    }

    pub fn dtype(&self, device: Device) -> DType {
        self.dtype.unwrap_or(flags::usual_dtype(device.library()))
    }

    /// One quantised weight serves a whole batch, which is then as many more rows.
    pub fn adapt(&self, shape: Shape) -> Shape {
        match self.layer.format {
            Some(_) => Shape {
                m: shape.m.saturating_mul(shape.batch),
                batch: 1,
                b_layout: BLayout::Nk,
                ..shape
            },
            None => shape,
        }
    }

    /// Times `shape` on `device` and checks the result. An empty `kernel` leaves the choice open.
    pub fn measure(&self, device: Device, shape: &Shape, kernel: &str) -> Result<Timing> {
        let measure = match self.dtype(device) {
            DType::F16 => measure_as::<f16>,
            DType::BF16 => measure_as::<bf16>,
            DType::F32 => measure_as::<f32>,
            DType::F64 => measure_as::<f64>,
            DType::I8 => measure_as::<i8>,
            other => bail!("bench times f16, bf16, f32, f64 or i8, not {other}"),
        };
        measure(device, shape, kernel, self)
    }

    pub fn gflop(&self, shape: &Shape) -> f64 {
        shape.flops() * self.layer.widening() as f64 / 1e9
    }

    /// Its options, as in `native, silu, resident operands`.
    pub fn words(&self) -> String {
        let place = if self.transfers { "host" } else { "resident" };
        let invariant = if self.method.batch_invariant { ", batch-invariant" } else { "" };
        format!("{}{invariant}{}, {place} operands", self.method.precision, self.layer.words())
    }

    /// A JSON document of its options and these `fields`.
    pub fn document<const N: usize>(&self, fields: [(&str, Value); N]) -> Value {
        let mut document = json!({
            "format": output::JSON_FORMAT,
            "precision": self.method.precision.name(),
            "batch_invariant": self.method.batch_invariant,
            "weights": self.layer.format,
            "activation": self.layer.activation.name(),
            "gated": self.layer.gated,
            "residual": self.layer.residual,
            "transfers": self.transfers,
        });
        fields.into_iter().for_each(|(name, value)| document[name] = value);
        document
    }

    pub fn result_json(&self, shape: &Shape, forced: &str, outcome: &Result<Timing>) -> Value {
        let timing = outcome.as_ref().ok();
        json!({
            "class": shape.class,
            "batch": shape.batch,
            "m": shape.m,
            "n": shape.n,
            "k": shape.k,
            "b_layout": shape.b_layout.name(),
            "status": status(outcome),
            "kernel": timing.map(|timing| timing.kernel).or(Some(forced).filter(|k| !k.is_empty())),
            "composed": timing.map(|timing| timing.is_composed),
            "seconds": timing.map(|timing| timing.median),
            "spread": timing.map(|timing| timing.spread),
            "samples": timing.map(|timing| timing.samples),
            "gflops": timing.map(|timing| self.gflop(shape) / timing.median),
            "error": outcome.as_ref().err().map(|error| format!("{error:#}")),
        })
    }
}

pub fn status(outcome: &Result<Timing>) -> &'static str {
    match outcome.as_ref().map_err(|error| error.downcast_ref::<crossgemm_api::Error>()) {
        Ok(_) => "timed",
        Err(Some(error)) if error.kind() == ErrorKind::Unsupported => "declined",
        Err(_) => "failed",
    }
}
