//! What the `crossgemm` and `crossgemm-cluster` commands share. It is an internal part of crossgemm.
//!
//! The `crossgemm` package holds its command, and so depends on this crate. Nothing here can
//! therefore use `Gemm` or `Registry`: the commands pass in devices, libraries and closures.

#![allow(missing_docs, reason = "items are public only for the two commands")]

pub mod flags;
pub mod inventory;
pub mod junit;
pub mod layer;
pub mod output;
pub mod run;
pub mod selection;
pub mod signals;
pub mod timing;
