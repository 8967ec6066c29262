//! The `crossgemm` command, run as a user runs it.
//!
//! The files here are written byte by byte, without the product's own code. `.ci/checks/numpy.sh`
//! repeats the main cases with NumPy on both ends.

mod bad_input;
mod complex;
mod conform;
mod files;
mod integers;
mod layers;
mod limits;
mod memory;
mod outputs;
mod pipes;
mod plugins;
mod products;
mod quantised;
mod scaled;
mod support;
mod tools;
