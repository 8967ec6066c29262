//! Reading and writing a C caller's structs, strings and codes.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::path::Path;

use crossgemm::{Activation, DType, Error, Precision, Result};

use crate::abi::Prefixed;
use crate::failure::guard;

/// No struct will grow past this, so a greater `size` was never set.
const LONGEST: usize = 4096;

pub fn null(name: &str) -> Error {
    Error::invalid(format!("`{name}` is NULL"))
}

/// The size that the struct at `pointer`, the argument `name`, claims.
unsafe fn size<T: Prefixed>(pointer: *const T, name: &str) -> Result<usize> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: the struct starts with its size.
    let size = unsafe { pointer.cast::<usize>().read_unaligned() };
    if !(T::SHORTEST..=LONGEST).contains(&size) || !size.is_multiple_of(size_of::<usize>()) {
        let message = format!("the size of `{name}` is {size}; set it to sizeof({})", T::NAME);
        return Err(Error::invalid(message));
    }
    Ok(size)
}

/// Reads a struct. What an older caller's lacks is zero, and what a newer one's adds must be.
pub unsafe fn read<T: Prefixed>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the struct has as many bytes as it claims.
    let bytes = unsafe { std::slice::from_raw_parts(pointer.cast::<u8>(), size(pointer, name)?) };
    let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        let version = env!("CARGO_PKG_VERSION");
        let message = format!("`{name}` sets a field that crossgemm {version} does not have");
        return Err(Error::unsupported(message));
    }
    let mut whole = MaybeUninit::<T>::zeroed();
    // SAFETY: the known bytes fit, and any bytes are a value of the struct.
    unsafe {
        whole.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(whole.assume_init())
    }
}

/// Checks a struct that the library fills in, and gives the function that does so. That keeps the
/// caller's `size`, and zeroes the fields of a newer caller.
pub unsafe fn writer<T: Prefixed>(pointer: *mut T, name: &str) -> Result<impl FnOnce(T) + use<T>> {
    // SAFETY: the caller's promise.
    let size = unsafe { size(pointer, name) }?;
    // SAFETY: the struct has `size` bytes, and `value` has no padding.
    Ok(move |value: T| unsafe {
        let bytes = pointer.cast::<u8>();
        bytes.write_bytes(0, size);
        bytes.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
        pointer.cast::<usize>().write_unaligned(size);
    })
}

/// The place for a pointer that a call hands out. It is null unless the call succeeds.
pub unsafe fn slot<'a, T>(pointer: *mut *mut T, name: &str) -> Result<&'a mut *mut T> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: it is writable, and holds a value before it is borrowed.
    unsafe {
        pointer.write(std::ptr::null_mut());
        Ok(&mut *pointer)
    }
}

/// Frees what a call has handed out, unless it is null.
pub unsafe fn destroy<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: it is from `Box::into_raw`, and this is its last use.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}

/// A string that may be null.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: it ends with a NUL.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| Error::invalid(format!("`{name}` is not UTF-8")))
}

/// A file's name, which need not be UTF-8.
pub unsafe fn path<'a>(pointer: *const c_char) -> Result<&'a Path> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: it ends with a NUL.
    let bytes = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_bytes());
    Ok(std::ffi::OsStr::from_bytes(bytes.ok_or_else(|| null("path"))?).as_ref())
}

/// As much of `text` as fits a field of characters, with its final NUL.
pub fn characters<const N: usize>(text: &str) -> [u8; N] {
    let (mut field, len) = ([0; N], text.floor_char_boundary(N - 1));
    field[..len].copy_from_slice(&text.as_bytes()[..len]);
    field
}

pub fn unknown(what: &str, code: u32) -> Error {
    Error::invalid(format!("{code} is not a known {what}"))
}

macro_rules! codes {
    ($($function:ident: $enum:ident),+) => {$(
        pub fn $function(code: u32) -> Result<$enum> {
            let found = $enum::ALL.iter().copied().find(|&it| it as u32 == code);
            found.ok_or_else(|| unknown(stringify!($function), code))
        }
    )+};
}
codes!(dtype: DType, precision: Precision, activation: Activation);

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_name_is_cut_between_characters() {
        assert_eq!(&super::characters::<4>("abcd"), b"abc\0");
        assert_eq!(&super::characters::<4>("ab×"), b"ab\0\0");
    }
}
