//! The conformance suite that every crossgemm back end is held to.
//!
//! A [`Suite`] runs each case once with the back end's own choice of kernel and once with each
//! kernel forced. It checks every element of the output, and the guards around it.
//!
//! ```no_run
//! # fn check(device: crossgemm_api::Device) {
//! let outcome = crossgemm_conformance::Suite::new().run(device);
//! assert!(outcome.is_success(), "{outcome}");
//! # }
//! ```

mod behaviour;
mod buffer;
mod case;
mod cases;
mod check;
mod complex;
mod compound;
mod copies;
mod invariance;
mod junit;
mod outcome;
mod placement;
mod quantised;
mod run;
mod seeded;
mod suite;
mod threads;
mod trial;

pub use junit::{junit, junit_document, junit_error, junit_suite};
pub use outcome::{Failure, KernelOutcome, Outcome};
pub use suite::{Event, Suite};
