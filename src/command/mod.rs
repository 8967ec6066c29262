//! What the `crossgemm` and `crossgemm-cluster` commands have in common. It is no part of the
//! library's interface, and may change in any release.

pub mod blocks;
pub mod flags;
pub mod inventory;
pub mod job;
pub mod junit;
pub mod output;
pub mod selection;
pub mod signals;
