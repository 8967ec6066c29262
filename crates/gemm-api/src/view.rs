//! Borrowed matrices, in host or device memory.

use std::marker::PhantomData;
use std::ops::Range;

use crate::backend::Operand;
use crate::front::{Quantised, Storage};
use crate::{DType, Device, Dynamic, Element, Error, ErrorKind, Layout, Result};

/// Where a view's elements are. The `repr` puts every variant's device in one place, so that
/// reading it takes no jump.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Place<'a> {
    Host,
    /// Host memory that a device without memory of its own keeps as a resident matrix.
    HostResident(Device),
    /// Device memory. A caller's own pointer is in no storage of ours.
    Device(Device, Option<&'a Storage>),
    /// Weights in the back end's own format, with the layout that they were packed from.
    Packed(Device, &'a Layout),
    /// Quantised weights, which take the type of the A that they meet.
    Quantised(Device, &'a Quantised),
    /// A broadcast of more than memory could hold, from a conversion that cannot fail. Its first
    /// use is refused.
    #[cfg_attr(not(feature = "ndarray"), expect(dead_code))]
    Oversized,
}

/// What shared and writable views have in common. Its elements are valid for `'a`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View<'a> {
    pub first: *mut u8,
    pub dtype: DType,
    pub layout: Layout,
    pub place: Place<'a>,
    /// Made from a pointer, so no borrow keeps it apart from other views.
    pub raw: bool,
}

// SAFETY: a view is a borrow of plain numbers; `MatRef` and `MatMut` keep shared and exclusive
// access apart as references do.
unsafe impl Send for View<'_> {}
// SAFETY: as above; nothing is written through a shared reference to a view.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// A view whose first element is `offset` elements into `memory`, checked against its bounds.
    #[inline(always)]
    pub fn within(
        memory: *mut [u8],
        place: Place<'a>,
        dtype: DType,
        offset: usize,
        layout: Layout,
    ) -> Result<Self> {
        let len = memory.len() / dtype.size();
        let fits = |span: Range<isize>| {
            offset.checked_add_signed(span.start).is_some()
                && offset.checked_add_signed(span.end).is_some_and(|end| end <= len)
        };
        if !layout.is_empty() && !layout.span().is_some_and(fits) {
            return Err(out_of_bounds(layout, offset, len));
        }
        let first = memory.cast::<u8>().wrapping_add(offset.wrapping_mul(dtype.size()));
        Self::at(first, place, dtype, layout)
    }

    /// A view whose bounds the caller vouches for.
    #[inline(always)]
    fn at(first: *mut u8, place: Place<'a>, dtype: DType, layout: Layout) -> Result<Self> {
        if !layout.is_empty() && (first.is_null() || first.addr() & (dtype.real().size() - 1) != 0)
        {
            return Err(Error::invalid(format!("{first:p} is not an aligned {dtype} address")));
        }
        Self::at_any_address(first, place, dtype, layout)
    }

    #[inline(always)]
    fn at_any_address(
        first: *mut u8,
        place: Place<'a>,
        dtype: DType,
        layout: Layout,
    ) -> Result<Self> {
        if !layout.is_empty() {
            let bytes = |span: Range<isize>| (span.end - span.start).checked_mul(dtype.size() as _);
            // Zero strides can describe more elements than that, and back ends may copy them out.
            let dense = layout.len().and_then(|len| isize::try_from(len).ok());
            if layout.span().and_then(bytes).and(dense.and_then(|len| bytes(0..len))).is_none() {
                return Err(oversized(layout));
            }
        }
        Ok(Self { first, dtype, layout, place, raw: false })
    }

    pub fn quantised(&self) -> Option<&'a Quantised> {
        if let Place::Quantised(_, weights) = self.place { Some(weights) } else { None }
    }

    pub fn storage(&self) -> Option<&'a Storage> {
        if let Place::Device(_, storage) = self.place { storage } else { None }
    }

    fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.layout.shape[axis] {
            let (name, layout) = (["batches", "items", "rows", "columns"][axis], self.layout);
            return Err(Error::invalid(format!("a {layout} matrix has no {name} {range:?}")));
        }
        let whole = Operand { first: self.first, ..Operand::new(self.dtype, self.layout) };
        let Operand { first, layout, .. } = whole.slice(axis, range);
        Ok(Self { first, layout, ..self })
    }

    #[inline]
    pub fn device(&self) -> Option<Device> {
        match self.place {
            Place::Host | Place::Oversized => None,
            Place::HostResident(device)
            | Place::Device(device, _)
            | Place::Packed(device, _)
            | Place::Quantised(device, _) => Some(device),
        }
    }

    pub fn require_host(&self) -> Result<()> {
        if let Place::Oversized = self.place {
            return Err(oversized(self.layout));
        }
        self.device().map_or(Ok(()), |device| {
            Err(Error::invalid(format!("the matrix is on {device}, but must be in host memory")))
        })
    }

    #[inline(always)]
    pub fn writable(self) -> Result<Self> {
        if self.layout.is_unique() { Ok(self) } else { Err(overlaps_itself(self.layout)) }
    }
}

#[cold]
fn overlaps_itself(layout: Layout) -> Error {
    let strides = layout.shown_strides();
    let message = format!("a {layout} output with strides {strides:?} may overlap itself");
    Error::new(ErrorKind::Overlap, message)
}

#[cold]
pub(crate) fn oversized(layout: Layout) -> Error {
    Error::invalid(format!("a {layout} matrix overflows the address space"))
}

#[cold]
fn out_of_bounds(layout: Layout, offset: usize, len: usize) -> Error {
    Error::invalid(format!(
        "a {layout} view with (batch, row, column) strides {:?} at offset {offset} \
         reaches outside its {len} elements",
        layout.shown_strides()
    ))
}

/// A borrowed matrix or batch with any signed strides, in host or device memory.
///
/// ```
/// # use crossgemm_api::{Layout, MatRef};
/// // [[3, 4], [1, 2]]: the rows of the buffer in reverse.
/// let flipped = MatRef::at_offset(&[1f32, 2., 3., 4.], 2, Layout::strided(2, 2, -2, 1))?;
/// assert_eq!(flipped.t().layout().col_stride(), -2);
/// # Ok::<(), crossgemm_api::Error>(())
/// ```
#[derive(Debug)]
pub struct MatRef<'a, T = Dynamic>(pub(crate) View<'a>, PhantomData<&'a T>);

/// A borrowed matrix or batch that a product writes. No two of its elements share an address.
#[derive(Debug)]
pub struct MatMut<'a, T = Dynamic>(pub(crate) View<'a>, PhantomData<&'a mut T>);

impl<T> Clone for MatRef<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for MatRef<'_, T> {}

/// The methods that both kinds of view have. `$check` vets a new view.
macro_rules! view_methods {
    ($view:ident, $check:expr, $access:literal, $pointer:ident, $($mut:tt)?) => {
        impl<'a, T: Element> $view<'a, T> {
            /// A view whose element (0, 0, 0) is `data[0]`.
            #[inline(always)]
            pub fn new(data: &'a $($mut)? [T], layout: Layout) -> Result<Self> {
                Self::at_offset(data, 0, layout)
            }

            /// A view whose element (0, 0, 0) is `data[offset]`, as negative strides need.
            #[inline(always)]
            pub fn at_offset(data: &'a $($mut)? [T], offset: usize, layout: Layout) -> Result<Self> {
                let bytes = size_of_val(data);
                let memory = std::ptr::slice_from_raw_parts_mut(data as *$pointer [T] as _, bytes);
                View::within(memory, Place::Host, T::DTYPE, offset, layout)
                    .and_then($check)
                    .map(Self::wrap)
            }
        }

        impl<'a> $view<'a, Dynamic> {
            /// A view of bytes that hold elements of type `dtype`, aligned and in the machine's
            /// byte order. Element (0, 0, 0) is `offset` elements in.
            pub fn from_bytes(
                bytes: &'a $($mut)? [u8],
                dtype: DType,
                offset: usize,
                layout: Layout,
            ) -> Result<Self> {
                View::within(bytes as *$pointer [u8] as _, Place::Host, dtype, offset, layout)
                    .and_then($check)
                    .map(Self::wrap)
            }

            /// A view of the caller's own memory: on `device`, or on the host for `None`. The
            /// memory of a device that has none of its own, such as `cpu`, is the host's.
            ///
            /// # Safety
            ///
            #[doc = concat!("Every element of `layout` around `first` must be valid for ", $access)]
            /// in that memory for `'a`, and until the work queued on the view has finished. Nothing
            /// else may write the elements in that time, nor read those of an output.
            // Without optimisation, inlining would only add to the caller's stack.
            #[cfg_attr(not(debug_assertions), inline(always))]
            pub unsafe fn from_raw(
                first: *$pointer std::ffi::c_void,
                dtype: DType,
                layout: Layout,
                device: Option<Device>,
            ) -> Result<Self> {
                let place = match device {
                    None => Place::Host,
                    Some(device) if device.has_memory() => Place::Device(device, None),
                    Some(device) => Place::HostResident(device),
                };
                let view = View::at(first as _, place, dtype, layout).and_then($check)?;
                Ok(Self::wrap(View { raw: true, ..view }))
            }

            /// The same view with its element type known at compile time.
            pub fn typed<T: Element>(self) -> Result<$view<'a, T>> {
                if self.dtype() != T::DTYPE {
                    let message = format!("the matrix holds {}, not {}", self.dtype(), T::DTYPE);
                    return Err(Error::invalid(message));
                }
                Ok($view::wrap(self.0))
            }
        }

        impl<'a, T> $view<'a, T> {
            #[inline]
            pub(crate) fn wrap(view: View<'a>) -> Self {
                Self(view, PhantomData)
            }

            /// The shape and strides.
            #[inline]
            pub fn layout(&self) -> Layout {
                self.0.layout
            }

            /// The element type.
            #[inline]
            pub fn dtype(&self) -> DType {
                self.0.dtype
            }

            /// The device that holds the elements, or `None` for host memory.
            pub fn device(&self) -> Option<Device> {
                self.0.device()
            }

            /// The transpose of each matrix; nothing is copied.
            #[inline]
            #[must_use]
            pub fn t(self) -> Self {
                Self::wrap(View { layout: self.0.layout.t(), ..self.0 })
            }

            /// Some matrices of each batch.
            pub fn slice_batch(self, items: Range<usize>) -> Result<Self> {
                self.0.slice(1, items).map(Self::wrap)
            }

            /// Some rows of each matrix.
            pub fn slice_rows(self, rows: Range<usize>) -> Result<Self> {
                self.0.slice(2, rows).map(Self::wrap)
            }

            /// Some columns of each matrix.
            pub fn slice_cols(self, cols: Range<usize>) -> Result<Self> {
                self.0.slice(3, cols).map(Self::wrap)
            }

            /// The same view with its element type known only at run time.
            pub fn erase(self) -> $view<'a, Dynamic> {
                $view::wrap(self.0)
            }
        }
    };
}
view_methods!(MatRef, Ok, "reads", const,);
view_methods!(MatMut, View::writable, "reads and writes", mut, mut);

impl MatRef<'_, Dynamic> {
    /// A view of host memory that need not be aligned to `dtype`, such as a tensor in a mapped
    /// file. The CPU reads it in place; other devices are given an aligned copy for each call.
    ///
    /// # Safety
    ///
    /// As for [`MatRef::from_raw`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn from_raw_unaligned(
        first: *const std::ffi::c_void,
        dtype: DType,
        layout: Layout,
    ) -> Result<Self> {
        if first.is_null() && !layout.is_empty() {
            return Err(Error::invalid(format!("the address of a {layout} matrix is null")));
        }
        let view = View::at_any_address(first as _, Place::Host, dtype, layout)?;
        Ok(Self::wrap(View { raw: true, ..view }))
    }
}

impl<T> MatMut<'_, T> {
    /// A writable view of the same elements for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> MatMut<'_, T> {
        MatMut::wrap(self.0)
    }

    /// A shared view of the same elements.
    pub fn view(&self) -> MatRef<'_, T> {
        MatRef::wrap(self.0)
    }
}

impl<'a, T> From<&MatRef<'a, T>> for MatRef<'a, T> {
    #[inline]
    fn from(view: &MatRef<'a, T>) -> Self {
        *view
    }
}

impl<'a, T> From<&'a mut MatMut<'_, T>> for MatMut<'a, T> {
    #[inline]
    fn from(view: &'a mut MatMut<'_, T>) -> Self {
        view.reborrow()
    }
}
