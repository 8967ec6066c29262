//! The one error type.

/// The result of a fallible crossgemm call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in classes that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The device cannot do this call, and has left the output untouched.
    Unsupported,
    /// Shapes, types, options or names that do not fit together.
    InvalidInput,
    /// Host or device memory ran out.
    OutOfMemory,
    /// A back end, driver, compiler or device is missing.
    Unavailable,
    /// The device or its back end failed; the output may be partly written.
    Device,
    /// A plugin cannot be loaded, or it panicked.
    Plugin,
    /// The output may share memory with an input or with itself.
    Overlap,
}

/// A failure with its cause in words.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Failure>);

#[derive(Clone)]
struct Failure {
    kind: ErrorKind,
    message: String,
    output_untouched: bool,
}

/// The message and the kind, since this is what `unwrap` and a failing `main` print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl Error {
    /// An error of any kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let output_untouched = kind == ErrorKind::Unsupported;
        Self(Box::new(Failure { kind, message: message.into(), output_untouched }))
    }

    /// An [`ErrorKind::Unsupported`] error. A back end returns it only with the output untouched.
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An [`ErrorKind::InvalidInput`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The same error, with a back end's word that the call has not changed C and will not.
    /// `Gemm::auto()` may then give the call to another device.
    #[must_use]
    pub fn with_output_untouched(mut self) -> Self {
        self.0.output_untouched = true;
        self
    }

    /// Whether the back end said that C is as it was. [`ErrorKind::Unsupported`] always says so.
    pub fn output_untouched(&self) -> bool {
        self.0.output_untouched
    }

    /// The error of a call that had written part of C when one of its steps failed in this way.
    pub(crate) fn after_writing(self) -> Self {
        let declined = self.kind() == ErrorKind::Unsupported;
        Self::new(if declined { ErrorKind::Device } else { self.kind() }, self.0.message)
    }

    /// The same error, with `context` and a colon in front of its message.
    pub fn context(mut self, context: impl std::fmt::Display) -> Self {
        self.0.message = format!("{context}: {self}");
        self
    }
}
