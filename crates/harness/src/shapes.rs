//! The shapes that are measured.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use crossgemm_api::Layout;
use serde::Serialize;

/// The table of the suites `cpu` and `gpu`, which the project's figures are for.
pub const SUITES: &str = include_str!("../shapes.csv");

/// How B is stored. A and C are row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BLayout {
    /// Row-major k×n.
    Kn,
    /// A weight stored n×k.
    Nk,
}

impl BLayout {
    /// `kn` or `nk`.
    pub fn name(self) -> &'static str {
        if self == Self::Kn { "kn" } else { "nk" }
    }
}

/// `batch` products of m×k by k×n.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Shape {
    /// The kind of work that it stands for.
    pub class: String,
    /// The number of products.
    pub batch: usize,
    /// Rows of A and C.
    pub m: usize,
    /// Columns of B and C.
    pub n: usize,
    /// The length of each sum.
    pub k: usize,
    /// How B is stored.
    pub b_layout: BLayout,
}

impl Shape {
    /// Reads the batch, m, n and k, and the layout of B, as people and spreadsheets write them.
    pub fn new(class: &str, [batch, m, n, k]: [&str; 4], b_layout: &str) -> Result<Self> {
        let side = |text: &str| {
            let digits = text.strip_suffix(".0").unwrap_or(text);
            // `1.000` may be a thousand, but `1.000e+03`, as NumPy writes it, is clear.
            let scientific = text.parse().ok().filter(|_| text.contains(['e', 'E']));
            let whole = scientific.filter(|&side: &f64| side as u32 as f64 == side);
            let side = digits.parse().ok().or(whole.map(|side| side as usize));
            side.filter(|&side| side > 0)
                .with_context(|| format!("`{text}` is not a positive whole number"))
        };
        let b_layout = match &*b_layout.to_ascii_lowercase() {
            "kn" => BLayout::Kn,
            "nk" => BLayout::Nk,
            other => bail!("the layout of B is kn or nk, not `{other}`"),
        };
        let (batch, m, n, k) = (side(batch)?, side(m)?, side(n)?, side(k)?);
        Ok(Self { class: class.to_owned(), batch, m, n, k, b_layout })
    }

    /// The rows of `shapes.csv` in the suite `cpu` or `gpu`.
    pub fn suite(name: &str) -> Vec<Self> {
        let rows = SUITES.lines();
        let rows = rows.filter_map(|line| line.strip_prefix(name)?.strip_prefix(','));
        rows.map(|row| row.parse().expect("shapes.csv is well formed")).collect()
    }

    /// Floating-point operations.
    pub fn flops(&self) -> f64 {
        2.0 * self.batch as f64 * self.m as f64 * self.n as f64 * self.k as f64
    }

    /// The dense layouts of A, B and C.
    pub fn layouts(&self) -> [Layout; 3] {
        let b = match self.b_layout {
            BLayout::Kn => Layout::row_major(self.k, self.n),
            BLayout::Nk => Layout::col_major(self.k, self.n),
        };
        let (a, c) = (Layout::row_major(self.m, self.k), Layout::row_major(self.m, self.n));
        [a, b, c].map(|layout| layout.stacked(self.batch))
    }

    /// The elements in A, B and C.
    pub fn lengths(&self) -> [usize; 3] {
        let Self { batch, m, n, k, .. } = *self;
        [(m, k), (k, n), (m, n)].map(|(rows, cols)| batch.saturating_mul(rows).saturating_mul(cols))
    }
}

impl FromStr for Shape {
    type Err = anyhow::Error;

    /// Reads `[BATCHx]MxNxK[:kn|:nk]`, or `class,batch,m,n,k,b_layout`.
    fn from_str(text: &str) -> Result<Self> {
        if let [class, batch, m, n, k, layout] = Vec::from_iter(text.split(',').map(str::trim))[..]
        {
            return Self::new(class, [batch, m, n, k], layout);
        }
        let (sides, layout) = text.split_once(':').unwrap_or((text, "kn"));
        match Vec::from_iter(sides.split(['x', 'X', '×']))[..] {
            [m, n, k] => Self::new("", ["1", m, n, k], layout),
            [batch, m, n, k] => Self::new("", [batch, m, n, k], layout),
            _ => bail!("write a shape as MxNxK, or with a batch and layout as 8x64x64x64:nk"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, m, n, k, b_layout, .. } = self;
        let batch = if *batch > 1 { format!("{batch} of ") } else { String::new() };
        f.pad(&format!("{batch}{m}×{n}×{k} {}", b_layout.name()))
    }
}
