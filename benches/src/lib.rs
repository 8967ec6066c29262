//! What the benchmarks share beyond the harness of `crossgemm bench`: random shapes, a clock, and
//! the JSON report that `chart.py` draws.

pub mod clock;
pub mod random;
mod report;

pub use crossgemm_harness::*;
pub use report::{Report, Row};
