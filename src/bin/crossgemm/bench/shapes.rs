//! The shapes to measure, from a CSV file or the command line.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use crossgemm::Layout;

use super::table::Table;

/// The suites `cpu` and `gpu` that the project's figures are for.
pub const PUBLIC: &[u8] = include_bytes!("shapes.csv");

/// The other columns, each with the other names that it goes by.
const OPTIONAL: &[&[&str]] = &[
    &["batch", "batch_size", "batch_count", "batches"],
    &["b_layout", "layout", "layout_b"],
    &["class"],
    &["suite"],
];

/// `batch` products of m×k by k×n. A and C are row-major.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    pub suite: String,
    pub class: String,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Whether B is stored n×k, as weights are.
    pub b_transposed: bool,
}

impl Shape {
    /// The rows of a table that has the columns m, n and k.
    pub fn read_all(file: &[u8]) -> Result<Vec<Self>> {
        let table = Table::read(file, &["m", "n", "k"], OPTIONAL)?;
        let mut shapes = Vec::new();
        for (line, row) in &table.rows {
            let field = |name| table.field(row, name);
            let sides = ["m", "n", "k"].map(|name| field(name).unwrap_or(""));
            let shape = Self::new(field("batch"), sides, field("b_layout"));
            let [suite, class] = ["suite", "class"].map(|name| field(name).unwrap_or("").into());
            shapes.push(Self { suite, class, ..shape.with_context(|| format!("line {line}"))? });
        }
        ensure!(!shapes.is_empty(), "it holds no shapes");
        Ok(shapes)
    }

    fn new(batch: Option<&str>, [m, n, k]: [&str; 3], b_layout: Option<&str>) -> Result<Self> {
        let side = |text: &str| {
            let digits = text.strip_suffix(".0").unwrap_or(text);
            // `1.000` may be a thousand, but `1.000e+03`, as NumPy writes it, is clear.
            let scientific = text.parse().ok().filter(|_| text.contains(['e', 'E']));
            let whole = scientific.filter(|&side: &f64| side as u32 as f64 == side);
            let side = digits
                .parse()
                .ok()
                .or(whole.map(|side| side as usize))
                .filter(|&side: &usize| side > 0);
            side.with_context(|| format!("`{text}` is not a positive whole number"))
        };
        let b_transposed = match b_layout.map(str::to_ascii_lowercase).as_deref() {
            None | Some("kn") => false,
            Some("nk") => true,
            Some(other) => bail!("the layout of B is kn or nk, not `{other}`"),
        };
        let (batch, m, n, k) = (side(batch.unwrap_or("1"))?, side(m)?, side(n)?, side(k)?);
        Ok(Self { batch, m, n, k, b_transposed, ..Self::default() })
    }

    pub fn b_layout(&self) -> &'static str {
        if self.b_transposed { "nk" } else { "kn" }
    }

    /// The dense layouts of A, B and C.
    pub fn layouts(&self) -> [Layout; 3] {
        let Self { m, n, k, .. } = *self;
        let b = if self.b_transposed { Layout::col_major(k, n) } else { Layout::row_major(k, n) };
        [Layout::row_major(m, k), b, Layout::row_major(m, n)].map(|one| one.stacked(self.batch))
    }

    pub fn flops(&self) -> f64 {
        [self.batch, self.m, self.n, self.k].iter().fold(2.0, |flops, &side| flops * side as f64)
    }
}

impl FromStr for Shape {
    type Err = anyhow::Error;

    /// Reads `[BATCHx]MxNxK[:kn|:nk]`.
    fn from_str(text: &str) -> Result<Self> {
        let (sides, layout) = text.split_once(':').map_or((text, None), |(x, y)| (x, Some(y)));
        match sides.split(['x', 'X', '×']).collect::<Vec<_>>()[..] {
            [m, n, k] => Self::new(None, [m, n, k], layout),
            [batch, m, n, k] => Self::new(Some(batch), [m, n, k], layout),
            _ => bail!("write a shape as MxNxK, or with a batch and layout as 8x64x64x64:nk"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, m, n, k, .. } = self;
        let batch = if *batch > 1 { format!("{batch} of ") } else { String::new() };
        f.pad(&format!("{batch}{m}×{n}×{k} {}", self.b_layout()))
    }
}
