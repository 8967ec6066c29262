//! The meaning of arguments, whichever way a language passes them.

use std::ffi::c_int;

use crossgemm::{Layout, c64, c128};

/// An argument that stands for a `V`. C passes most by value, and Fortran all by address.
pub(crate) trait Argument<V>: Copy {
    /// # Safety
    ///
    /// An address can be read, but need not be aligned.
    unsafe fn value(self) -> V;
}

impl<V, A: Argument<V>> Argument<V> for *const A {
    unsafe fn value(self) -> V {
        // SAFETY: the caller's promise.
        unsafe { self.read_unaligned().value() }
    }
}

macro_rules! by_value {
    ($($meaning:ty = |$it:ident: $passed:ty| $value:expr;)+) => {$(
        impl Argument<$meaning> for $passed {
            unsafe fn value(self) -> $meaning {
                let $it = self;
                $value
            }
        }
    )+};
}

// An option is a letter in Fortran, and in C the number that `cblas.h` gives it. `None` stands for
// one without a meaning.
by_value! {
    isize = |it: i32| it as isize;
    isize = |it: i64| it as isize;
    c128 = |it: f32| f64::from(it).into();
    c128 = |it: f64| it.into();
    c128 = |it: c64| c128::new(it.re.into(), it.im.into());
    c128 = |it: c128| it;
    Option<Order> = |code: c_int| match code {
        101 => Some(Order::Rows),
        COLUMN_MAJOR => Some(Order::Columns),
        _ => None,
    };
    // The last is OpenBLAS's "conjugate only". Its callers must go on working.
    Option<Op> = |code: c_int| match code {
        111 => Some(Op { transposes: false, conjugates: false }),
        112 => Some(Op { transposes: true, conjugates: false }),
        113 => Some(Op { transposes: true, conjugates: true }),
        114 => Some(Op { transposes: false, conjugates: true }),
        _ => None,
    };
    Option<Op> = |letter: u8| match letter.to_ascii_uppercase() {
        b'N' => Some(Op { transposes: false, conjugates: false }),
        b'T' => Some(Op { transposes: true, conjugates: false }),
        b'C' => Some(Op { transposes: true, conjugates: true }),
        b'R' => Some(Op { transposes: false, conjugates: true }),
        _ => None,
    };
    Option<Triangle> = |code: c_int| match code {
        121 => Some(Triangle::Upper),
        122 => Some(Triangle::Lower),
        _ => None,
    };
    Option<Triangle> = |letter: u8| match letter.to_ascii_uppercase() {
        b'U' => Some(Triangle::Upper),
        b'L' => Some(Triangle::Lower),
        _ => None,
    };
}

/// `CblasColMajor`, which is Fortran's only order.
pub(crate) const COLUMN_MAJOR: c_int = 102;

/// Whether rows or columns are contiguous.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    Rows,
    Columns,
}

/// What op(X) does.
#[derive(Clone, Copy)]
pub(crate) struct Op {
    pub transposes: bool,
    pub conjugates: bool,
}

/// A half of a square matrix, with the diagonal.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Triangle {
    Upper,
    Lower,
}

/// The position of an argument in the CBLAS call, from 1. Fortran's is one less.
pub(crate) type Position = c_int;

pub(crate) fn size(size: isize, position: Position) -> Result<usize, Position> {
    usize::try_from(size).or(Err(position))
}

/// How a call's matrices lie in memory.
#[derive(Clone, Copy)]
pub(crate) struct Storage {
    pub order: Option<Order>,
    /// The least leading dimension of an empty matrix: 1 in netlib, 0 in OpenBLAS.
    pub least_pitch: usize,
}

impl Storage {
    /// The layout of op(X), which has these sides, if X may have the leading dimension `pitch`.
    #[inline]
    pub fn layout(
        self,
        [rows, cols]: [usize; 2],
        transposed: bool,
        pitch: isize,
    ) -> Option<Layout> {
        let (layout, run) = match (self.order? == Order::Rows) != transposed {
            true => (Layout::strided(rows, cols, pitch, 1), cols),
            false => (Layout::strided(rows, cols, 1, pitch), rows),
        };
        (pitch >= run.max(self.least_pitch) as isize).then_some(layout)
    }
}
