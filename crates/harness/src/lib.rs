//! The shapes, data and timing that `crossgemm bench` and the benchmarks beside the peers share. It
//! is an internal part of crossgemm.

mod data;
mod shapes;
mod timing;
mod weights;

pub use data::{Number, check, check_with, dot, fill_normal, normal};
pub use shapes::{BLayout, SUITES, Shape};
pub use timing::{Contender, Timing, interleave, quartiles};
pub use weights::RandomWeights;
