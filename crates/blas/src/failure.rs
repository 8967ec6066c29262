//! Reporting through an interface that returns nothing.
//!
//! The handlers for bad arguments belong to the program or to its full BLAS, and may be absent, so
//! they are looked up when they are needed.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::io::Write;
use std::mem::transmute;
use std::ptr::NonNull;

use crossgemm::Error;

use crate::arguments::Position;

pub(crate) enum Fault {
    /// Nothing has been written.
    Argument(Position),
    Product(Error),
}

impl From<Position> for Fault {
    fn from(position: Position) -> Self {
        Self::Argument(position)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Product(error)
    }
}

/// The conventions of one build of BLAS. Its handlers are named as its routines are.
pub(crate) struct Family {
    pub prefix: &'static str,
    pub suffix: &'static str,
    /// Whether its integers have 64 bits.
    pub is_ilp64: bool,
    /// See [`crate::arguments::Storage`].
    pub least_pitch: usize,
}

pub(crate) enum Language {
    Fortran,
    C,
}

/// The entry point that was called.
pub(crate) struct Routine {
    pub family: &'static Family,
    pub language: Language,
    /// Of the type: s, d, c or z.
    pub letter: char,
    pub name: &'static str,
}

fn terminated(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).expect("names hold no NUL")
}

fn global(name: impl Into<Vec<u8>>) -> Option<NonNull<c_void>> {
    // SAFETY: the name ends in a NUL.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, terminated(name).as_ptr()) })
}

impl Routine {
    #[cold]
    pub fn report(&self, fault: Fault) {
        match (fault, &self.language) {
            (Fault::Argument(position), Language::Fortran) => self.call_xerbla(position - 1),
            (Fault::Argument(position), Language::C) => self.call_cblas_xerbla(position),
            (Fault::Product(error), _) => self.exit(error),
        }
    }

    /// What handlers know it by.
    fn title(&self) -> String {
        let Self { letter, name, .. } = self;
        match self.language {
            Language::Fortran => format!("{letter}{name}").to_ascii_uppercase(),
            Language::C => format!("cblas_{letter}{name}"),
        }
    }

    fn call_xerbla(&self, position: Position) {
        type Handler = unsafe extern "C" fn(*const c_char, *const c_void, usize);
        let Family { prefix, suffix, is_ilp64, .. } = *self.family;
        let Some(handler) = global(format!("{prefix}xerbla_{suffix}")) else {
            return self.unhandled(position);
        };
        // Old handlers read six characters, whatever the length.
        let (title, wide) = (terminated(format!("{:6}", self.title())), i64::from(position));
        let address =
            if is_ilp64 { (&raw const wide).cast() } else { (&raw const position).cast() };
        // SAFETY: BLAS gives the symbol this type; Fortran takes the length of a text last.
        unsafe {
            let handler = transmute::<NonNull<c_void>, Handler>(handler);
            handler(title.as_ptr(), address, title.count_bytes());
        }
    }

    fn call_cblas_xerbla(&self, position: Position) {
        type Handler<I> = unsafe extern "C" fn(I, *const c_char, *const c_char, ...);
        let Family { prefix, suffix, is_ilp64, .. } = *self.family;
        let Some(handler) = global(format!("{prefix}cblas_xerbla{suffix}")) else {
            return self.unhandled(position);
        };
        // Netlib's CBLAS exchanges some arguments of a row-major call and sets this flag, which makes
        // its handler exchange their positions back. Whoever has set it, the handler must end up right.
        // SAFETY: CBLAS gives the symbol this type.
        let is_set = |flag: NonNull<c_void>| unsafe { flag.cast::<c_int>().read() } != 0;
        let exchanged = match (&self.name[..4], position) {
            ("gemm", 4 | 5) => 4 + 5 - position,
            ("gemm", 9 | 11) => 9 + 11 - position,
            ("gemv", 3 | 4) => 3 + 4 - position,
            _ => position,
        };
        let position =
            if global("RowMajorStrg").is_some_and(is_set) { exchanged } else { position };
        let (title, format) = (terminated(self.title()), c"".as_ptr());
        // SAFETY: CBLAS gives the symbol this type, and the empty format takes no values.
        unsafe {
            if is_ilp64 {
                let handler = transmute::<NonNull<c_void>, Handler<i64>>(handler);
                handler(position.into(), title.as_ptr(), format);
            } else {
                let handler = transmute::<NonNull<c_void>, Handler<c_int>>(handler);
                handler(position, title.as_ptr(), format);
            }
        }
    }

    fn unhandled(&self, position: Position) {
        let output = if self.name == "gemv" { "y" } else { "C" };
        self.print(format_args!("argument {position} has an illegal value; {output} is unchanged"));
    }

    /// Ends the process, since to return would pass off an unwritten C as the result.
    fn exit(&self, error: Error) -> ! {
        self.print(error);
        // SAFETY: this has no precondition. Exit handlers are skipped: other threads are still running,
        // and the program may be in the middle of anything.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(libc::EXIT_FAILURE)
        }
    }

    fn print(&self, message: impl Display) {
        let _ = writeln!(std::io::stderr(), "crossgemm: {}: {message}", self.title());
    }
}
