//! The functions of `include/crossgemm.h`, which documents them.
//!
//! # Safety
//!
//! Every `unsafe fn` here relies on the C caller's side of that header: a pointer that is not null
//! leads to what the header says, for as long as the call and the work that it queues last. Null
//! pointers, sizes and codes are checked.

mod abi;
mod arguments;
mod device;
mod failure;
#[cfg(test)]
mod header;
mod operands;
mod product;
mod weights;

#[unsafe(no_mangle)]
extern "C" fn crossgemm_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
