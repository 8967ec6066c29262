//! Working memory: on the stack when it is tiny, else kept by each thread from call to call.

use std::alloc::{Layout, alloc, dealloc};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::thread::LocalKey;

use crossgemm_api::{Error, ErrorKind, Result};

const HUGE_PAGE: usize = 2 << 20;
/// The most bytes that are taken from the stack, so that a thread of 64 KiB is enough.
pub const ON_STACK: usize = 16 << 10;
/// The most bytes that tiny products, and those of a few rows, plan for.
pub const SMALL: usize = 64 << 10;

/// Spares one thread at a time an allocation for a small product. Nobody waits for it.
static SPARE: Mutex<Aligned<SMALL>> = Mutex::new(Aligned::UNINIT);

/// Uninitialised memory, aligned to a cache line at least.
pub struct Buffer {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a buffer owns its memory and hands out only raw pointers.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Large buffers ask for huge pages. Besides sparing the TLB, they spread a packed block
    /// evenly over the sets of a physically indexed cache.
    pub fn new(bytes: usize) -> Result<Self> {
        let alignment = if bytes >= HUGE_PAGE / 8 { HUGE_PAGE } else { 128 };
        let refused = || {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("cannot allocate {bytes} bytes of host memory"),
            )
        };
        let layout =
            Layout::from_size_align(bytes.max(1), alignment).map_err(|_| refused())?.pad_to_align();
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc(layout) }).ok_or_else(refused)?;
        #[cfg(target_os = "linux")]
        if alignment == HUGE_PAGE {
            // SAFETY: the range is this buffer's, and the advice does not change its contents.
            unsafe { libc::madvise(start.as_ptr().cast(), layout.size(), libc::MADV_HUGEPAGE) };
        }
        Ok(Self { start, layout })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { dealloc(self.start.as_ptr(), self.layout) }
    }
}

thread_local! {
    /// For packed blocks and accumulators.
    pub static BLOCKS: Cell<Option<Buffer>> = const { Cell::new(None) };
    /// For the slices and accumulators of a reproducible product.
    pub static SLICES: Cell<Option<Buffer>> = const { Cell::new(None) };
    /// For the converted A of a product with quantised weights.
    pub static ACTIVATIONS: Cell<Option<Buffer>> = const { Cell::new(None) };
    /// For the partial products of a call that is split along k.
    pub static PARTIALS: Cell<Option<Buffer>> = const { Cell::new(None) };
}

/// Lends `bytes` uninitialised bytes, aligned to 64, to `body`.
#[inline]
pub fn with(
    kept: &'static LocalKey<Cell<Option<Buffer>>>,
    bytes: usize,
    mut body: impl FnMut(*mut u8),
) -> Result<()> {
    if bytes <= ON_STACK {
        on_stack(body);
        return Ok(());
    }
    off_stack(kept, bytes, &mut body)
}

/// As [`with`], for a `body` that needs the stack itself.
pub fn off_stack(
    kept: &'static LocalKey<Cell<Option<Buffer>>>,
    bytes: usize,
    body: &mut dyn FnMut(*mut u8),
) -> Result<()> {
    // While the thread is exiting nothing can be kept, and the buffer serves this call alone.
    let old = kept.try_with(Cell::take).ok().flatten().filter(|old| old.layout.size() >= bytes);
    if old.is_none()
        && bytes <= SMALL
        && let Ok(mut spare) = SPARE.try_lock()
    {
        body(spare.start());
        return Ok(());
    }
    let buffer = old.map_or_else(|| Buffer::new(bytes.max(SMALL).next_power_of_two()), Ok)?;
    body(buffer.start());
    let _ = kept.try_with(|kept| kept.set(Some(buffer)));
    Ok(())
}

/// Not inlined, so that only the calls that use this memory have it in their frame.
#[inline(never)]
fn on_stack(body: impl FnOnce(*mut u8)) {
    let mut memory = Aligned::<ON_STACK>::UNINIT;
    body(memory.start());
}

/// Uninitialised memory for a variable.
#[repr(align(64))]
pub struct Aligned<const BYTES: usize>(MaybeUninit<[u8; BYTES]>);

impl<const BYTES: usize> Aligned<BYTES> {
    pub const UNINIT: Self = Self(MaybeUninit::uninit());

    #[inline(always)]
    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}
