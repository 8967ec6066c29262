//! Where the elements of a Python array are.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;

use crossgemm::{DType, Device, Layout, MatRef, Registry, Result};
use crossgemm_broadcast::Strided;

/// Host memory, or that of a GPU or an Ascend NPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    Cuda(usize),
    Npu(usize),
}

/// The back end of PyTorch's `npu` devices. They are simulated ones if the simulator is pinned.
pub(crate) fn npu_backend() -> &'static str {
    let pinned = std::env::var("CROSSGEMM_BACKEND").unwrap_or_default();
    if pinned.trim().starts_with("ascend-sim") { "ascend-sim" } else { "ascend" }
}

impl Place {
    /// The device whose memory this is.
    #[inline]
    pub fn device(self) -> Result<Option<Device>> {
        match self {
            Self::Host => Ok(None),
            Self::Cuda(ordinal) => Registry::global().library("cuda")?.device(ordinal).map(Some),
            Self::Npu(ordinal) => {
                Registry::global().library(npu_backend())?.device(ordinal).map(Some)
            }
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.pad("the host"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Npu(ordinal) => write!(f, "npu:{ordinal}"),
        }
    }
}

/// The elements of an array. They stay valid while the Python object is alive.
#[derive(Clone, Debug)]
pub(crate) struct Array {
    /// The address of the element whose indices are all 0.
    pub first: usize,
    pub dtype: DType,
    pub axes: Strided,
    pub place: Place,
}

/// Why an array cannot be used where it is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unfit {
    /// crossgemm has no such element type.
    Type,
    /// A copy mends it: the byte order, strides that are not whole elements, or a misaligned
    /// address on a GPU.
    Storage,
}

impl Array {
    /// The address of the element that is `offset` elements from the first.
    #[inline]
    pub fn at(&self, offset: isize) -> *mut c_void {
        let bytes = offset.wrapping_mul(self.dtype.size() as isize);
        std::ptr::with_exposed_provenance_mut(self.first.wrapping_add_signed(bytes))
    }

    /// The layout of an array of up to three axes: a batch, rows and columns.
    pub fn layout(&self) -> Layout {
        let mut axes = self.axes.axes().rev();
        let [(cols, across), (rows, down), (batch, step)] =
            [(); 3].map(|()| axes.next().unwrap_or((1, 0)));
        Layout::strided(rows, cols, down, across).batched(batch, step)
    }

    /// A view of it from `offset` elements on.
    ///
    /// # Safety
    ///
    /// The array outlives the view, whose elements are among its own. `device` is that of its place.
    #[inline]
    pub unsafe fn view<'a>(
        &self,
        offset: isize,
        layout: Layout,
        device: Option<Device>,
    ) -> Result<MatRef<'a>> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.place {
                Place::Host => MatRef::from_raw_unaligned(self.at(offset), self.dtype, layout),
                Place::Cuda(_) | Place::Npu(_) => {
                    MatRef::from_raw(self.at(offset), self.dtype, layout, device)
                }
            }
        }
    }

    /// Whether the addresses are multiples of the size of the elements, or of a complex one's parts. A
    /// host input need not be so.
    #[inline]
    pub fn is_aligned(&self) -> bool {
        self.first & (self.dtype.real().size() - 1) == 0
    }

    /// Whether the address ranges of the two intersect, as they must if they share an element.
    pub fn is_near(&self, other: &Self) -> bool {
        let addresses = |array: &Self| {
            let Range { start, end } = array.axes.span()?;
            Some(array.at(start)..array.at(end))
        };
        let both = addresses(self).zip(addresses(other));
        both.is_none_or(|(x, y)| x.start.max(y.start) < x.end.min(y.end))
    }

    /// Whether each axis steps over all the faster ones, which proves that no element repeats.
    pub fn is_unique(&self) -> bool {
        let steps = || self.axes.axes().map(|(len, stride)| (stride.unsigned_abs(), len));
        let clears_faster_axes = |(axis, (step, len)): (usize, (usize, usize))| {
            let faster = steps().enumerate().filter(|&(other, (s, _))| (s, other) < (step, axis));
            let reach = faster.map(|(_, (step, len))| step.saturating_mul(len - 1));
            len == 1 || step > reach.fold(0, usize::saturating_add)
        };
        self.axes.shape().contains(&0) || steps().enumerate().all(clears_faster_axes)
    }
}
