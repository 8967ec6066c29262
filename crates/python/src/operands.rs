//! The arrays of one call: taken as they are if all are plain, else as the adapter prepares them.

use crossgemm::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::error::exception;
use crate::library::{Library, Object, Slot};
use crate::weights::Weights;

/// The right operand as the caller gave it.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a, 'py> {
    /// `matmul`'s b.
    Matrix(&'a Object<'py>),
    /// `linear`'s w, which is n×k.
    Weight(&'a Object<'py>),
    Packed(&'a Weights),
}

/// The arrays as the caller gave them.
pub(crate) struct Given<'a, 'py> {
    pub a: &'a Object<'py>,
    pub b: Right<'a, 'py>,
    pub bias: Option<&'a Object<'py>>,
    pub residual: Option<&'a Object<'py>>,
    pub out: Option<&'a Object<'py>>,
    pub out_dtype: Option<DType>,
    /// Those of a and of b.
    pub scales: [Option<&'a Object<'py>>; 2],
    pub offsets: Option<&'a Object<'py>>,
}

impl<'a, 'py> Given<'a, 'py> {
    /// Each array by its name in the function that was called: a, b, bias, residual and out.
    #[inline]
    pub fn by_role(&self) -> [(&'static str, Option<&'a Object<'py>>); 5] {
        let (a, b) = match self.b {
            Right::Matrix(b) => ("a", ("b", Some(b))),
            Right::Weight(w) => ("x", ("w", Some(w))),
            Right::Packed(_) => ("x", ("w", None)),
        };
        [(a, Some(self.a)), b, ("bias", self.bias), ("residual", self.residual), ("out", self.out)]
    }
}

/// Arrays whose memory holds their values.
#[derive(Default)]
pub(crate) struct Operands<'py> {
    /// In the order of [`Given::by_role`]. a and b have one type. The last can be written: it is the
    /// caller's `out`, or a copy to work in.
    pub slots: [Slot<'py>; 5],
    /// The type that the product must have.
    pub dtype: Option<DType>,
    /// The type that it is then rounded to, if that is another.
    pub rounded: Option<DType>,
    /// Whether a and b stand for the conjugates of their elements.
    pub conj: [bool; 2],
}

impl<'py> Operands<'py> {
    /// Holds the arrays as they are, and tells whether all of them are plain.
    #[inline]
    pub fn hold_plain(&mut self, library: &Library<'py>, given: &Given<'_, 'py>) -> bool {
        self.dtype = given.out_dtype;
        let ([inputs @ .., out], [given_inputs @ .., _]) = (&mut self.slots, given.by_role());
        let hold = |slot, array: Option<_>, is_output| {
            array.is_none_or(|it| library.hold_plain(slot, it, is_output))
        };
        !library.is_watched()
            && inputs
                .iter_mut()
                .zip(given_inputs)
                .all(|(slot, (_, array))| hold(slot, array, false))
            && hold(out, given.out, true)
    }

    /// Whether a and b are held, and cannot be multiplied in the types that they have.
    #[inline]
    pub fn need_promotion(&self) -> bool {
        let [Some(a), Some(b), ..] = &self.slots else { return false };
        let (a, b) = (a.array.dtype, b.array.dtype);
        (a != b && !(a.is_fp8() && b.is_fp8())) || a == DType::I32
    }

    /// Holds what the adapter makes of the arrays. Those that `are_plain` it only promotes.
    #[cold]
    pub fn hold_prepared(
        &mut self,
        library: &Library<'py>,
        given: &Given<'_, 'py>,
        are_plain: bool,
        reproducible: bool,
    ) -> PyResult<()> {
        let (py, roles) = (given.a.py(), given.by_role());
        let arrays =
            roles.iter().filter_map(|&(role, array)| Some((role, array?))).into_py_dict(py)?;
        let arguments = (arrays, given.out_dtype.map(DType::name), reproducible);
        let method = if are_plain { intern!(py, "promote") } else { intern!(py, "prepare") };
        let (arrays, dtype, rounded, conjugated): (Object, _, _, Vec<String>) =
            library.ask(method, arguments)?.extract()?;
        let parse = |name: Option<String>| name.map(|it| it.parse()).transpose().map_err(exception);
        (self.dtype, self.rounded) = (parse(dtype)?, parse(rounded)?);
        self.conj = [0, 1].map(|index| conjugated.iter().any(|role| role == roles[index].0));
        let mut present =
            self.slots.iter_mut().zip(roles).filter(|(_, (_, array))| array.is_some());
        present.try_for_each(|(slot, (role, _))| library.hold(slot, &arrays.get_item(role)?, role))
    }
}
