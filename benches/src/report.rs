//! The results, as a table on the terminal and as JSON.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::{Shape, Timing};

/// The results for one shape in one setting.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    /// The setting, such as `f32, 1 thread`. A chart has a panel for each.
    pub group: String,
    /// The product.
    #[serde(flatten)]
    pub shape: Shape,
    /// Our kernel.
    pub kernel: String,
    /// Our median time.
    pub seconds: f64,
    /// The peers, the fastest first.
    pub peers: Vec<Timing>,
    /// What else was timed in the same rounds: limits of the hardware, or other forms of our call.
    pub others: Vec<Timing>,
}

impl Row {
    /// From what [`interleave`](crate::interleave) returned: ours, then `peers` peers, then others.
    pub fn new(group: &str, shape: &Shape, kernel: &str, timings: &[Timing], peers: usize) -> Self {
        let (mut peers, others) = (timings[1..=peers].to_vec(), timings[peers + 1..].to_vec());
        peers.sort_by(|x, y| x.ratio.total_cmp(&y.ratio));
        let (group, kernel) = (group.to_owned(), kernel.to_owned());
        Self { group, shape: shape.clone(), kernel, seconds: timings[0].seconds, peers, others }
    }

    /// The best peer's time over ours.
    pub fn ratio(&self) -> Option<f64> {
        self.peers.first().map(|best| best.ratio)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (micros, rate) = (self.seconds * 1e6, self.shape.flops() / self.seconds / 1e9);
        write!(f, "{:<24}{:<26}{micros:>11.3} µs{rate:>10.1} GFLOP/s", self.group, self.shape)?;
        if let Some(Timing { name, ratio, spread: [low, high], .. }) = self.peers.first() {
            write!(f, "  {ratio:5.2}× ({low:.2} to {high:.2}) {name}")?;
        }
        write!(f, "  {}", self.kernel)?;
        self.others.iter().try_for_each(|other| write!(f, "  {} {:.3}", other.name, other.ratio))
    }
}

/// One run of a benchmark.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    version: u32,
    hardware: String,
    peers: Vec<String>,
    rows: Vec<Row>,
}

impl Report {
    /// An empty report that names the hardware, and the peers with their versions.
    pub fn new(hardware: impl Into<String>, peers: Vec<String>) -> Self {
        Self { version: 1, hardware: hardware.into(), peers, rows: Vec::new() }
    }

    /// Prints a row and keeps it.
    pub fn push(&mut self, row: Row) {
        println!("{row}");
        self.rows.push(row);
    }

    /// Prints the geometric mean and the lowest of the ratios in each group.
    pub fn summarize(&self) {
        let mut seen = Vec::new();
        for group in self.rows.iter().map(|row| &row.group) {
            let rows = self.rows.iter().filter(|row| row.group == *group);
            let ratios: Vec<f64> = rows.filter_map(Row::ratio).collect();
            if !seen.contains(&group) && !ratios.is_empty() {
                let mean = (ratios.iter().map(|r| r.ln()).sum::<f64>() / ratios.len() as f64).exp();
                let lowest = ratios.into_iter().fold(f64::INFINITY, f64::min);
                println!("{group}: geometric mean {mean:.2}×, lowest {lowest:.2}×");
            }
            seen.push(group);
        }
    }

    /// Writes the report as JSON, with five significant digits and a line for each row.
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut value = serde_json::to_value(self)?;
        shorten(&mut value);
        let text = value.to_string().replace("{\"group\"", "\n{\"group\"") + "\n";
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    }
}

fn shorten(value: &mut serde_json::Value) {
    use serde_json::Value;
    match value {
        Value::Array(items) => items.iter_mut().for_each(shorten),
        Value::Object(fields) => fields.values_mut().for_each(shorten),
        Value::Number(number) if number.is_f64() => {
            let short = number.as_f64().and_then(|x| format!("{x:.4e}").parse::<f64>().ok());
            *value = short.into();
        }
        _ => {}
    }
}
