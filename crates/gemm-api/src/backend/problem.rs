//! A call whose memory is real.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Deref;

use super::{Memory, Spec};

/// A [`Spec`] whose memory is real. Holding one proves that, until it is dropped:
///
/// - batch, m and n are at least 1, except in [`Engine::pack`](super::Engine::pack);
/// - every element of the inputs can be read, and every element of C read and written, in
///   the memory that its operand names, at an address aligned to its type (but see
///   [`Features::UNALIGNED`](super::Features::UNALIGNED));
/// - no element of C shares an address with another, or with an input, unless that is a residual
///   which [is C itself](Spec::adds_in_place) (the items of a [grouped](Spec::group_ends) call share
///   one C);
/// - the stream is alive and belongs to the device.
///
/// It is not `Sync`, so that safe code cannot run it twice at once. Share the `Spec` with workers.
///
/// Safe code can wrap any engine that [`Backend::open`](super::Backend::open) returns, and hand it
/// a problem that was meant for another call. Such an engine must therefore stay sound with an empty
/// problem, with another engine's device addresses and streams, and with the pack of another matrix.
#[derive(Debug)]
#[repr(transparent)]
pub struct Problem<'a>(Spec<'a>, PhantomData<std::cell::Cell<()>>);

impl<'a> Problem<'a> {
    /// A problem of the back end's own making, such as one panel of a larger one.
    ///
    /// # Safety
    ///
    /// All that [`Problem`] proves must hold for `spec`, for every engine that is given it.
    #[inline]
    pub unsafe fn new(spec: Spec<'a>) -> Self {
        Self(spec, PhantomData)
    }

    /// What [`Engine::pack`](super::Engine::pack) or `pack_quantised` returned, if B is in [`Memory::Packed`].
    #[inline]
    pub fn packed_b(&self) -> Option<&(dyn Any + Send + Sync)> {
        let b = self.b();
        // SAFETY: the address of a packed operand is the box that `packed_create` leaked, which
        // the caller's weights keep alive during the call.
        (b.memory == Memory::Packed).then(|| unsafe { &**b.first.cast::<super::export::Packed>() })
    }
}

impl<'a> Deref for Problem<'a> {
    type Target = Spec<'a>;

    #[inline]
    fn deref(&self) -> &Spec<'a> {
        &self.0
    }
}
