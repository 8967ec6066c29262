//! A product of arrays in files: a [`Job`] is cut into [`Panels`], and each is multiplied by itself.

mod blocks;
mod formula;
mod integers;
mod job;
mod multiply;
mod panels;
mod right;
mod scales;
mod types;

pub use blocks::{Block, Elements};
pub use formula::{Formula, HELP};
pub use job::Job;
pub use panels::{Panel, Panels, Sides};
pub use right::{Quantised, Right};
