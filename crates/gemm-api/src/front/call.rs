//! Receiving statuses, messages and facts from table functions.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::abi::{self, Message, Sink, Status, Str};
use crate::{Error, Facts, Result, Value};

/// A back end's handle. The ABI lets any thread use it.
#[derive(Clone, Copy, Debug)]
pub(super) struct SendHandle(pub abi::Handle);

// SAFETY: the header requires every handle to be usable from any thread.
unsafe impl Send for SendHandle {}
// SAFETY: as above, and from several at once.
unsafe impl Sync for SendHandle {}

/// Gives `function` a message buffer and turns its status into a result that names `who` failed.
#[inline]
pub(crate) fn call(who: &str, function: impl FnOnce(Message) -> Status) -> Result<()> {
    let mut message = [const { MaybeUninit::<u8>::uninit() }; abi::MESSAGE_CAPACITY];
    message[0].write(0);
    match function(message.as_mut_ptr().cast()) {
        abi::OK => Ok(()),
        status => Err(failure(who, status, &message)),
    }
}

#[cold]
fn failure(who: &str, status: Status, message: &[MaybeUninit<u8>]) -> Error {
    // SAFETY: the buffer began with a NUL, and a back end that writes text ends it with one, so
    // every byte up to the first NUL is initialised.
    let bytes = message.iter().map(|byte| unsafe { byte.assume_init() });
    let bytes: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
    let text = match String::from_utf8_lossy(&bytes) {
        text if text.is_empty() => format!("failed with status {status} and no message").into(),
        text => text,
    };
    Error::new(abi::kind_of(status), format!("{who}: {text}"))
}

/// Like [`call`], with a sink that hands each fact to `receive`.
pub(super) fn call_with_sink(
    who: &str,
    receive: &mut dyn FnMut(&str, Value),
    function: impl FnOnce(*const Sink, Message) -> Status,
) -> Result<()> {
    struct Receiver<'a> {
        receive: &'a mut dyn FnMut(&str, Value),
        outcome: std::thread::Result<()>,
    }

    unsafe extern "C" fn emit(context: *mut c_void, key: Str, kind: u32, value: Str) {
        // SAFETY: the context is the receiver below, and the texts last for this call.
        let (receiver, key, text) =
            unsafe { (&mut *context.cast::<Receiver>(), key.get(), value.get()) };
        let parsed = match kind {
            abi::VALUE_INTEGER => text.parse().ok().map(Value::Integer),
            abi::VALUE_REAL => text.parse().ok().map(Value::Real),
            abi::VALUE_FLAG => text.parse().ok().map(Value::Flag),
            _ => None,
        };
        if receiver.outcome.is_ok() {
            let deliver = || (receiver.receive)(key, parsed.unwrap_or_else(|| text.into()));
            receiver.outcome = catch_unwind(AssertUnwindSafe(deliver));
        }
    }

    let mut receiver = Receiver { receive, outcome: Ok(()) };
    let sink = Sink { context: (&raw mut receiver).cast(), emit };
    let result = call(who, |message| function(&sink, message));
    receiver.outcome.unwrap_or_else(|payload| resume_unwind(payload));
    result
}

/// Collects the facts that `function` emits.
pub(super) fn call_for_facts(
    who: &str,
    function: impl FnOnce(*const Sink, Message) -> Status,
) -> Result<Facts> {
    let mut facts = Facts::new();
    call_with_sink(who, &mut |key, value| facts.set(key, value), function)?;
    Ok(facts)
}

/// Turns "unsupported" into `None`, for the optional parts of a table.
pub(super) fn if_supported<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == crate::ErrorKind::Unsupported => Ok(None),
        other => other.map(Some),
    }
}
