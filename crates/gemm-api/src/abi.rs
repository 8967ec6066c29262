//! The C ABI, field for field as `include/crossgemm_backend.h` declares and documents it.
//!
//! The header is the stable interface; these Rust names are not.

#![allow(missing_docs)]

use std::ffi::{c_char, c_void};

use crate::ErrorKind;

pub const VERSION: u32 = 1;
pub const ENTRY: &str = "crossgemm_backend_v1";
pub const MESSAGE_CAPACITY: usize = 2048;

pub const UNTOUCHED: &str = "untouched";

pub const FLAG_EXPLICIT_ONLY: u64 = 1;

pub const VALUE_TEXT: u32 = 0;
pub const VALUE_INTEGER: u32 = 1;
pub const VALUE_REAL: u32 = 2;
pub const VALUE_FLAG: u32 = 3;

pub const CODEBOOK_UNSIGNED: u32 = 0;
pub const CODEBOOK_SIGNED: u32 = 1;
pub const CODEBOOK_TABLE: u32 = 2;
pub const CODEBOOK_E4M3: u32 = 3;
pub const CODEBOOK_E5M2: u32 = 4;

pub type Status = i32;
pub const OK: Status = 0;

/// The kind of each failing status, from 1 up.
const KINDS: [ErrorKind; 7] = [
    ErrorKind::Unsupported,
    ErrorKind::InvalidInput,
    ErrorKind::OutOfMemory,
    ErrorKind::Unavailable,
    ErrorKind::Device,
    ErrorKind::Plugin,
    ErrorKind::Overlap,
];

pub fn status_of(kind: ErrorKind) -> Status {
    KINDS.iter().zip(1..).find(|(k, _)| **k == kind).map_or(5, |(_, status)| status)
}

pub(crate) fn kind_of(status: Status) -> ErrorKind {
    KINDS.iter().zip(1..).find(|(_, s)| *s == status).map_or(ErrorKind::Device, |(kind, _)| *kind)
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Str {
    pub data: *const u8,
    pub length: u64,
}

impl Str {
    #[inline]
    pub const fn new(text: &str) -> Self {
        Self { data: text.as_ptr(), length: text.len() as u64 }
    }

    /// The text, or a placeholder if it is not UTF-8.
    ///
    /// # Safety
    ///
    /// `data` is null, or points to `length` bytes that do not change for `'a`.
    #[inline]
    pub unsafe fn get<'a>(self) -> &'a str {
        if self.data.is_null() || self.length == 0 {
            return "";
        }
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts(self.data, self.length as usize) };
        std::str::from_utf8(bytes).unwrap_or("(not UTF-8)")
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub data: *mut c_void,
    pub dtype: u32,
    pub memory: u32,
    pub batch_stride: i64,
    pub row_stride: i64,
    pub col_stride: i64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub size: u64,
    pub batch: u64,
    pub m: u64,
    pub n: u64,
    pub k: u64,
    pub alpha: f64,
    pub beta: f64,
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    pub kernel: Str,
    pub stream: u64,
    pub threads: u32,
    pub precision: u32,
    pub bias: Operand,
    pub activation: u64,
    pub outer_batch: u64,
    pub a_outer_stride: i64,
    pub b_outer_stride: i64,
    pub c_outer_stride: i64,
    pub residual: Operand,
    pub residual_outer_stride: i64,
    pub up: Operand,
    pub up_outer_stride: i64,
    pub up_bias: Operand,
    pub batch_invariant: u64,
    pub b_scheme: *const Scheme,
    pub b_item: u64,
    pub interleaved: u64,
    pub a_scale: Operand,
    pub a_scale_outer_stride: i64,
    pub b_scale: Operand,
    pub b_scale_outer_stride: i64,
    pub b_scale_block: u64,
    pub b_scale_cols: u64,
    pub b_column: u64,
    pub up_column: u64,
    pub group_ends: Operand,
}

#[repr(C)]
pub struct Mixture {
    pub size: u64,
    pub gate_up: *const Problem,
    pub down: *const Problem,
    pub top_k: u64,
    pub experts: Operand,
    pub weights: Operand,
}

#[repr(C)]
pub struct Copying {
    pub size: u64,
    pub batch: u64,
    pub rows: u64,
    pub cols: u64,
    pub source: Operand,
    pub target: Operand,
    pub stream: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    pub size: u64,
    pub bits: u32,
    pub codebook: u32,
    pub table: [f32; 16],
    pub group: u64,
    pub scale_type: u32,
    pub shift: u32,
    pub super_group: u64,
    pub super_scale_type: u32,
    pub super_divides: u32,
}

#[repr(C)]
pub struct Rows {
    pub count: u64,
    pub codes: *mut u8,
    pub scales: *mut f32,
    pub shifts: *mut f32,
    pub super_scales: *mut f32,
    pub super_offsets: *mut f32,
}

#[repr(C)]
pub struct Source {
    pub size: u64,
    pub n: u64,
    pub k: u64,
    pub scheme: *const Scheme,
    pub column_order: *const u32,
    pub context: *mut c_void,
    pub read: unsafe extern "C" fn(*mut c_void, u64, *const Rows, Message) -> Status,
    pub matrices: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub seconds: f64,
    pub startup_seconds: f64,
}

#[repr(C)]
pub struct Sink {
    pub context: *mut c_void,
    pub emit: unsafe extern "C" fn(context: *mut c_void, key: Str, kind: u32, value: Str),
}

pub type Handle = *mut c_void;
pub type Message = *mut c_char;

#[repr(C)]
#[derive(Clone, Copy)]
#[rustfmt::skip]
pub struct Table {
    pub size: u64,
    pub abi_version: u32,
    pub problem_size: u32,
    pub name: Str,
    pub version: Str,
    pub flags: u64,
    pub probe_seconds: f64,
    pub device_count: Option<unsafe extern "C" fn(*mut u32, Message) -> Status>,
    pub open: Option<unsafe extern "C" fn(u32, *mut Handle, Message) -> Status>,
    pub gemm: Option<unsafe extern "C" fn(Handle, *const Problem, *mut Str, Message) -> Status>,
    pub describe: Option<unsafe extern "C" fn(Handle, *const Sink, Message) -> Status>,
    pub kernels: Option<unsafe extern "C" fn(Handle, *const Sink, Message) -> Status>,
    pub estimate: Option<unsafe extern "C" fn(Handle, *const Problem, *mut Estimate, Message) -> Status>,
    pub plan: Option<unsafe extern "C" fn(Str, *const Problem, *const Sink, Message) -> Status>,
    pub warm: Option<unsafe extern "C" fn(Str, Str, *const Sink, Message) -> Status>,
    pub synchronize: Option<unsafe extern "C" fn(Handle, Message) -> Status>,
    pub buffer_create: Option<unsafe extern "C" fn(Handle, u64, *mut Handle, *mut Handle, Message) -> Status>,
    pub buffer_write: Option<unsafe extern "C" fn(Handle, u64, *const u8, u64, Message) -> Status>,
    pub buffer_read: Option<unsafe extern "C" fn(Handle, u64, *mut u8, u64, Message) -> Status>,
    pub buffer_destroy: Option<unsafe extern "C" fn(Handle)>,
    pub stream_create: Option<unsafe extern "C" fn(Handle, *mut Handle, *mut u64, Message) -> Status>,
    pub stream_synchronize: Option<unsafe extern "C" fn(Handle, Message) -> Status>,
    pub stream_destroy: Option<unsafe extern "C" fn(Handle)>,
    pub packed_create: Option<unsafe extern "C" fn(Handle, *const Problem, *mut Handle, Message) -> Status>,
    pub packed_destroy: Option<unsafe extern "C" fn(Handle)>,
    pub features: u64,
    pub packed_read: Option<unsafe extern "C" fn(Handle, Handle, u64, *mut f32, u64, Message) -> Status>,
    pub quantised_create: Option<unsafe extern "C" fn(Handle, *const Source, *mut Handle, *mut u64, Message) -> Status>,
    pub mix: Option<unsafe extern "C" fn(Handle, *const Mixture, *mut Str, Message) -> Status>,
    pub copy: Option<unsafe extern "C" fn(Handle, *const Copying, Message) -> Status>,
}

// SAFETY: a table is immutable, and its pointers lead to static text and thread-safe functions.
unsafe impl Sync for Table {}
// SAFETY: as above.
unsafe impl Send for Table {}

/// The shortest table that loads: it ends with `gemm`.
pub const MIN_TABLE_SIZE: usize = std::mem::offset_of!(Table, describe);
/// The shortest problem descriptor: it ends with `precision`.
pub const MIN_PROBLEM_SIZE: usize = std::mem::offset_of!(Problem, bias);

/// Reads a size-prefixed structure, filling with zeros what the writer's version lacks.
///
/// # Safety
///
/// `source` starts with a `u64` count of its readable bytes, and all zeros is a valid `T`.
#[inline]
pub(crate) unsafe fn read_prefixed<T>(source: *const T) -> T {
    // SAFETY: the caller's promise; no more than either side's size is copied.
    unsafe {
        let size = source.cast::<u64>().read();
        if size >= size_of::<T>() as u64 {
            return source.read();
        }
        // Half a function pointer is worse than none.
        let size = size & !7;
        let mut whole = std::mem::MaybeUninit::<T>::zeroed();
        whole.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(source.cast(), size as usize);
        whole.assume_init()
    }
}
