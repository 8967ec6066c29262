//! Ending well when a signal arrives.

use std::ffi::c_int;

use crossgemm_tensor_files::remove_partial;

/// Turns two failures of files from a sudden death into an error: an output beyond `ulimit -f`,
/// and a mapped input that is cut short or becomes unreadable.
pub fn report_file_faults() {
    extern "C" fn lost_mapping(_: c_int) {
        let text = b"error: bus error; an input file was shortened or lost while it was in use\n";
        remove_partial();
        // SAFETY: both calls are allowed in a handler, and the text is static.
        unsafe {
            libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len());
            libc::_exit(1);
        }
    }
    // SAFETY: the handler has the type that `signal` expects.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        libc::signal(libc::SIGBUS, lost_mapping as *const () as libc::sighandler_t);
    }
}

/// Removes the draft when the parent dies. MPI ends the ranks of a killed launcher without a signal.
#[cfg(target_os = "linux")]
pub fn remove_partial_if_orphaned() {
    use std::os::unix::process::parent_id;
    use std::sync::atomic::{AtomicU32, Ordering};

    static PARENT: AtomicU32 = AtomicU32::new(0);
    // The signal also comes when only the thread that started this process ends.
    extern "C" fn check(_: c_int) {
        if parent_id() != PARENT.load(Ordering::Relaxed) {
            remove_partial();
        }
    }
    PARENT.store(parent_id(), Ordering::Relaxed);
    // SAFETY: the handler has the type that `signal` expects. Nothing else here uses SIGURG.
    unsafe {
        libc::signal(libc::SIGURG, check as *const () as libc::sighandler_t);
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGURG as libc::c_ulong);
    }
}
