//! Errors and panics, as a status and a text for each thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crossgemm::{Error, ErrorKind, Result};
use crossgemm_api::abi::{OK, Status, status_of};

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function, so that nothing unwinds into C.
pub fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    let error = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return OK,
        Ok(Err(error)) => error,
        Err(payload) => {
            let text = payload.downcast_ref::<&str>().copied();
            let text = text.or(payload.downcast_ref::<String>().map(String::as_str));
            let message = format!("crossgemm panicked: {}", text.unwrap_or("no message"));
            Error::new(ErrorKind::Plugin, message)
        }
    };
    let text = CString::new(error.to_string().replace('\0', "\\0")).unwrap_or_default();
    // A thread that is exiting may have lost its variable.
    let _ = LAST.try_with(|last| last.replace(text));
    status_of(error.kind())
}

#[unsafe(no_mangle)]
extern "C" fn crossgemm_last_error() -> *const c_char {
    let lost = c"the text of the error is lost, because the thread is exiting";
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(lost.as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_text() {
        assert_eq!(guard(|| panic!("a\0{}", "b".repeat(2))), status_of(ErrorKind::Plugin));
        // SAFETY: the text lasts until this thread's next failure.
        let text = unsafe { std::ffi::CStr::from_ptr(crossgemm_last_error()) };
        assert_eq!(text, c"crossgemm panicked: a\\0bb");
    }
}
