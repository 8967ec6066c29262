//! Turns the safe traits into the C function table.
//!
//! Each function here has the safety contract that `include/crossgemm_backend.h` gives the field
//! of its name: handles are ones that this table made and has not destroyed, and pointers are
//! valid for the call.

use std::any::Any;
use std::marker::PhantomData;
use std::path::Path;

use super::{Backend, Buffer, Copying, Engine, Mixing, Problem, Queue, Spec, panics};
use crate::abi::{self, Handle, Message, Sink, Status, Str, Table};
use crate::quant::{Reader, bridge};
use crate::{Error, Facts, Result, Value};

pub(super) type Packed = Box<dyn Any + Send + Sync>;

/// The C table of `B`.
pub(crate) fn table<B: Backend>() -> &'static Table {
    &const {
        Table {
            size: size_of::<Table>() as u64,
            abi_version: abi::VERSION,
            problem_size: size_of::<abi::Problem>() as u32,
            name: Str::new(B::NAME),
            version: Str::new(B::VERSION),
            flags: if B::EXPLICIT_ONLY { abi::FLAG_EXPLICIT_ONLY } else { 0 },
            probe_seconds: B::PROBE_SECONDS,
            device_count: Some(device_count::<B>),
            open: Some(open::<B>),
            gemm: Some(gemm::<B::Engine>),
            describe: Some(describe::<B::Engine>),
            kernels: Some(kernels::<B::Engine>),
            estimate: Some(estimate::<B::Engine>),
            plan: Some(plan::<B>),
            warm: Some(warm::<B>),
            synchronize: Some(synchronize::<B::Engine>),
            buffer_create: Some(buffer_create::<B::Engine>),
            buffer_write: Some(buffer_write),
            buffer_read: Some(buffer_read),
            buffer_destroy: Some(destroy::<Box<dyn Buffer>>),
            stream_create: Some(stream_create::<B::Engine>),
            stream_synchronize: Some(stream_synchronize),
            stream_destroy: Some(destroy::<Box<dyn Queue>>),
            packed_create: Some(packed_create::<B::Engine>),
            packed_destroy: Some(destroy::<Packed>),
            features: B::FEATURES.bits(),
            packed_read: Some(packed_read::<B::Engine>),
            quantised_create: Some(quantised_create::<B::Engine>),
            mix: Some(mix::<B::Engine>),
            copy: Some(copy::<B::Engine>),
        }
    }
}

/// The C table of `B`, for the entry point of a plugin.
pub fn plugin_table<B: Backend>() -> &'static Table {
    panics::keep_quiet();
    table::<B>()
}

/// Runs `body` in the default floating-point mode, and turns its error or panic into a status.
///
/// # Safety
///
/// `message` has the header's capacity.
#[inline(always)]
pub(crate) unsafe fn guarded(message: Message, body: impl FnOnce() -> Result<()>) -> Status {
    match panics::catch(|| crate::float_mode::with_default(body)) {
        Ok(()) => abi::OK,
        // SAFETY: the caller's promise.
        Err(error) => unsafe { report(&error, message) },
    }
}

/// Defines table functions whose bodies are [`guarded`].
macro_rules! entries {
    ($(fn $name:ident $(<$type:ident: $bound:ident>)? ($($arg:ident: $ty:ty),*) $body:block)+) => {$(
        unsafe extern "C" fn $name $(<$type: $bound>)? ($($arg: $ty,)* message: Message) -> Status {
            // SAFETY: the body uses its arguments as the header allows, which the caller upholds.
            unsafe { guarded(message, || { $body; Ok(()) }) }
        }
    )+};
}

entries! {
    fn device_count<B: Backend>(count: *mut u32) {
        *count = B::device_count()?;
    }

    fn open<B: Backend>(ordinal: u32, engine: *mut Handle) {
        *engine = leak(B::open_for_table(ordinal)?);
    }

    fn gemm<E: Engine>(engine: Handle, raw: *const abi::Problem, kernel: *mut Str) {
        let engine = &*engine.cast::<E>();
        let outcome = with_spec(raw, |spec| engine.gemm(as_problem(spec)));
        if outcome.as_ref().is_err_and(Error::output_untouched) {
            *kernel = Str::new(abi::UNTOUCHED);
        }
        *kernel = Str::new(outcome?);
    }

    fn mix<E: Engine>(engine: Handle, raw: *const abi::Mixture, kernel: *mut Str) {
        let read = |problem| with_spec(problem, |spec| Ok(Spec(spec.0, PhantomData)));
        *kernel = Str::new((*engine.cast::<E>()).mix(&Mixing::from_abi(&*raw, read)?)?);
    }

    fn copy<E: Engine>(engine: Handle, raw: *const abi::Copying) {
        (*engine.cast::<E>()).copy(&Copying::from_abi(&*raw)?)?;
    }

    fn describe<E: Engine>(engine: Handle, sink: *const Sink) {
        emit_all(&*sink, &(*engine.cast::<E>()).describe());
    }

    fn kernels<E: Engine>(engine: Handle, sink: *const Sink) {
        for name in (*engine.cast::<E>()).kernels() {
            emit(&*sink, "kernel", abi::VALUE_TEXT, name);
        }
    }

    fn estimate<E: Engine>(engine: Handle, raw: *const abi::Problem, out: *mut abi::Estimate) {
        let found = with_spec(raw, |spec| (*engine.cast::<E>()).estimate(spec))?;
        *out = abi::Estimate { seconds: found.seconds(), startup_seconds: found.startup_seconds() };
    }

    fn plan<B: Backend>(arch: Str, raw: *const abi::Problem, sink: *const Sink) {
        emit_all(&*sink, &with_spec(raw, |spec| B::plan(given(arch.get()), spec))?);
    }

    fn warm<B: Backend>(arch: Str, out: Str, sink: *const Sink) {
        let mut progress = |name: &str| emit(&*sink, "kernel", abi::VALUE_TEXT, name);
        B::warm(given(arch.get()), given(out.get()).map(Path::new), &mut progress)?;
    }

    fn synchronize<E: Engine>(engine: Handle) {
        (*engine.cast::<E>()).synchronize()?;
    }

    fn buffer_create<E: Engine>(engine: Handle, bytes: u64, out: *mut Handle, address: *mut Handle) {
        let buffer = (*engine.cast::<E>()).allocate(bytes as usize)?;
        *address = std::ptr::with_exposed_provenance_mut(buffer.address());
        *out = leak(buffer);
    }

    fn buffer_write(buffer: Handle, offset: u64, data: *const u8, bytes: u64) {
        let data = std::slice::from_raw_parts(data, bytes as usize);
        (*buffer.cast::<Box<dyn Buffer>>()).write(offset as usize, data)?;
    }

    fn buffer_read(buffer: Handle, offset: u64, data: *mut u8, bytes: u64) {
        let data = std::slice::from_raw_parts_mut(data, bytes as usize);
        (*buffer.cast::<Box<dyn Buffer>>()).read(offset as usize, data)?;
    }

    fn stream_create<E: Engine>(engine: Handle, out: *mut Handle, raw: *mut u64) {
        let queue = (*engine.cast::<E>()).create_stream()?;
        *raw = queue.raw() as u64;
        *out = leak(queue);
    }

    fn stream_synchronize(queue: Handle) {
        (*queue.cast::<Box<dyn Queue>>()).synchronize()?;
    }

    fn packed_create<E: Engine>(engine: Handle, raw: *const abi::Problem, out: *mut Handle) {
        *out = leak::<Packed>(with_spec(raw, |spec| (*engine.cast::<E>()).pack(as_problem(spec)))?);
    }

    fn packed_read<E: Engine>(engine: Handle, packed: Handle, first: u64, values: *mut f32, count: u64) {
        let values = std::slice::from_raw_parts_mut(values, count as usize);
        (*engine.cast::<E>()).unpack(&**packed.cast::<Packed>(), first as usize, values)?;
    }

    fn quantised_create<E: Engine>(engine: Handle, raw: *const abi::Source, out: *mut Handle, bytes: *mut u64) {
        let source = bridge::Borrowed::new(&*raw)?;
        let (packed, size) = (*engine.cast::<E>()).pack_quantised(Reader::new(&source)?)?;
        (*out, *bytes) = (leak::<Packed>(packed), size as u64);
    }
}

unsafe extern "C" fn destroy<T>(handle: Handle) {
    // SAFETY: the handle is a `T` that `leak` boxed, and this is its last use.
    let owned = unsafe { Box::from_raw(handle.cast::<T>()) };
    // A destructor has no way to report, and its panic must not cross the boundary.
    let _ = panics::catch(|| {
        drop(owned);
        Ok(())
    });
}

fn leak<T>(value: T) -> Handle {
    Box::into_raw(Box::new(value)).cast()
}

fn given(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

/// Calls `body` with the descriptor at `raw`, which an older front end may have made shorter.
#[inline]
unsafe fn with_spec<T>(
    raw: *const abi::Problem,
    body: impl FnOnce(&Spec) -> Result<T>,
) -> Result<T> {
    // SAFETY: the descriptor starts with its size, and it and its text last for the call.
    unsafe {
        let widened;
        let whole = if raw.cast::<u64>().read() >= size_of::<abi::Problem>() as u64 {
            &*raw
        } else {
            widened = abi::read_prefixed(raw);
            &widened
        };
        body(Spec::from_abi(whole)?)
    }
}

/// Takes the front end's word that the spec's memory is real.
#[inline]
unsafe fn as_problem<'s, 'a>(spec: &'s Spec<'a>) -> &'s Problem<'a> {
    // SAFETY: `Problem` is a transparent wrapper.
    unsafe { &*std::ptr::from_ref(spec).cast() }
}

unsafe fn emit(sink: &Sink, key: &str, kind: u32, value: &str) {
    // SAFETY: the sink is the caller's, and the texts outlive the call.
    unsafe { (sink.emit)(sink.context, Str::new(key), kind, Str::new(value)) }
}

unsafe fn emit_all(sink: &Sink, facts: &Facts) {
    for (key, value) in facts.iter() {
        let kind = match value {
            Value::Text(_) => abi::VALUE_TEXT,
            Value::Integer(_) => abi::VALUE_INTEGER,
            Value::Real(_) => abi::VALUE_REAL,
            Value::Flag(_) => abi::VALUE_FLAG,
        };
        // SAFETY: the sink is the caller's.
        unsafe { emit(sink, key, kind, &value.to_string()) };
    }
}

/// Writes as much of the error as fits into `message`, with a final NUL.
#[cold]
unsafe fn report(error: &Error, message: Message) -> Status {
    let text = error.to_string();
    let length = text.floor_char_boundary(abi::MESSAGE_CAPACITY - 1);
    // SAFETY: `message` holds `MESSAGE_CAPACITY` bytes, and `length` is less than that.
    unsafe {
        message.copy_from_nonoverlapping(text.as_ptr().cast(), length);
        message.add(length).write(0);
    }
    abi::status_of(error.kind())
}
