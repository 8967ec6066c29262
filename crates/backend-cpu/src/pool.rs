//! Worker threads that help whoever calls.
//!
//! A call never depends on a worker: the caller runs the work itself, offers it to workers that
//! are idle, and takes back the offers that were not accepted. So concurrent and nested callers
//! cannot deadlock, and a worker that wakes late costs nothing. Each worker passes the offer on,
//! which wakes many threads in logarithmic time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::openmp;

/// The most threads in one call.
pub const MAX_THREADS: usize = 1024;

/// How long a thread polls before it sleeps. It bridges the gap between calls that follow each
/// other, and is a few times what waking a sleeper costs.
const POLL: Duration = Duration::from_micros(100);

/// After this much of it, the thread offers its core between looks: on a crowded machine, the one
/// that it waits for may be queued behind it.
const SPIN: Duration = Duration::from_micros(3);

/// The bytes of a worker's stack, whatever `RUST_MIN_STACK` says.
const STACK: usize = 2 << 20;

/// Workers that each participant wakes.
const FAN_OUT: usize = 4;

struct Call<'a> {
    work: &'a (dyn Fn() + Sync),
    /// Workers still to be recruited, and the next to try.
    wanted: AtomicIsize,
    cursor: AtomicUsize,
    /// Workers past this one are not tried, which bounds the pool under concurrent callers.
    limit: usize,
    panicked: AtomicBool,
}

/// Lives on the stack of the thread that made it, until it is withdrawn or done.
struct Offer<'a> {
    call: &'a Call<'a>,
    done: AtomicBool,
}

const IDLE: *mut Offer<'static> = null_mut();
const BUSY: *mut Offer<'static> = ptr::dangling_mut();

#[repr(align(128))]
#[derive(Default)]
struct Worker {
    /// `IDLE`, `BUSY`, or an offer not yet accepted.
    slot: AtomicPtr<Offer<'static>>,
    /// Set by the one who starts the thread, and cleared if the system refuses.
    claimed: AtomicBool,
    thread: OnceLock<Thread>,
}

struct Pool {
    workers: Vec<Worker>,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    finished: Condvar,
}

static POOL: AtomicPtr<Pool> = AtomicPtr::new(null_mut());
/// The CPUs that affinity and quota allow, or 0 until that is known.
static CPUS: AtomicUsize = AtomicUsize::new(0);

/// `None` if there is no memory for it.
fn pool() -> Option<&'static Pool> {
    if POOL.load(Acquire).is_null() {
        let mut workers = Vec::new();
        workers.try_reserve_exact(MAX_THREADS - 1).ok()?;
        workers.resize_with(MAX_THREADS - 1, Worker::default);
        let (sleepers, lock, finished) = Default::default();
        let fresh = Box::into_raw(Box::new(Pool { workers, sleepers, lock, finished }));
        if POOL.compare_exchange(null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: another thread won, so this pool was never shared.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
    // SAFETY: a published pool is never freed.
    unsafe { POOL.load(Acquire).as_ref() }
}

/// The CPUs that this process may use, by its affinity mask and its cgroup's quota.
pub fn available_cpus() -> usize {
    if CPUS.load(Relaxed) == 0 {
        start_afresh_after_fork();
        CPUS.store(
            thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
            Relaxed,
        );
    }
    CPUS.load(Relaxed)
}

/// A forked child has none of the workers, and may be given other CPUs. If the fork comes too
/// soon for this, the child only has fewer threads: nothing here waits for a thread to start.
fn start_afresh_after_fork() {
    #[cfg(unix)]
    {
        extern "C" fn forget() {
            POOL.store(null_mut(), Relaxed);
            CPUS.store(0, Relaxed);
            openmp::forget();
        }
        // SAFETY: the handler only stores to atomics, so it is safe in a child, even twice.
        unsafe { libc::pthread_atfork(None, None, Some(forget)) };
    }
}

/// Runs `work` on this thread and on up to `threads - 1` others, and returns when all are done.
/// `work` must itself share out what there is to do. The floating-point mode must be the
/// default one, since new workers inherit it.
pub fn run(threads: usize, work: &(dyn Fn() + Sync)) {
    let went_well = openmp::run(threads, work).unwrap_or_else(|| run_on_workers(threads, work));
    assert!(went_well, "a thread of the CPU back end panicked");
}

fn run_on_workers(threads: usize, work: &(dyn Fn() + Sync)) -> bool {
    let call = Call {
        work,
        wanted: AtomicIsize::new(threads as isize - 1),
        cursor: AtomicUsize::new(0),
        limit: threads.max(available_cpus()).min(MAX_THREADS) - 1,
        panicked: AtomicBool::new(false),
    };
    pool().map_or_else(work, |pool| pool.take_part(&call));
    !call.panicked.into_inner()
}

/// Whether several more stacks could be mapped. A thread that gets its stack, but not the little
/// that the runtime then allocates for it, aborts the process.
fn has_room_for_a_thread() -> bool {
    #[cfg(unix)]
    // SAFETY: the mapping is new, and is removed unused.
    unsafe {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        let room = libc::mmap(null_mut(), 8 * STACK, access, flags, -1, 0);
        room != libc::MAP_FAILED && libc::munmap(room, 8 * STACK) == 0
    }
    #[cfg(not(unix))]
    true
}

/// Polls until `ready` or until [`POLL`] has passed.
fn poll(mut ready: impl FnMut() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        let waited = start.get_or_insert_with(Instant::now).elapsed();
        if waited > POLL {
            return false;
        } else if waited > SPIN {
            thread::yield_now();
        }
    }
}

impl Pool {
    fn take_part(&'static self, call: &Call) {
        let offers: [Offer; FAN_OUT] =
            std::array::from_fn(|_| Offer { call, done: AtomicBool::new(false) });
        let mut recruits = [None; FAN_OUT];
        for (offer, recruit) in offers.iter().zip(&mut recruits) {
            *recruit = self.recruit(offer);
            if recruit.is_none() {
                break;
            }
        }
        // The offers must outlive their workers' use of them, even through a panic.
        if catch_unwind(AssertUnwindSafe(call.work)).is_err() {
            call.panicked.store(true, Relaxed);
        }
        for (offer, recruit) in offers.iter().zip(recruits) {
            let Some(worker) = recruit else { break };
            if worker.slot.compare_exchange(erase(offer), IDLE, Relaxed, Relaxed).is_err() {
                self.wait(&offer.done);
            }
        }
    }

    fn recruit(&'static self, offer: &Offer) -> Option<&'static Worker> {
        let call = offer.call;
        if call.wanted.load(Relaxed) <= 0 || call.wanted.fetch_sub(1, Relaxed) <= 0 {
            return None;
        }
        loop {
            let worker = self.workers[..call.limit].get(call.cursor.fetch_add(1, Relaxed))?;
            if worker.thread.get().is_none() && !worker.claimed.swap(true, Relaxed) {
                let Some(thread) = self.spawn(worker) else {
                    // This call makes do with the threads that it has, and the next tries again.
                    worker.claimed.store(false, Relaxed);
                    return None;
                };
                worker.thread.get_or_init(|| thread);
            }
            if let Some(thread) = worker.thread.get()
                && worker.slot.compare_exchange(IDLE, erase(offer), Release, Relaxed).is_ok()
            {
                thread.unpark();
                return Some(worker);
            }
        }
    }

    #[cold]
    fn spawn(&'static self, worker: &'static Worker) -> Option<Thread> {
        let builder = thread::Builder::new().name("crossgemm-cpu".into()).stack_size(STACK);
        let spawned = has_room_for_a_thread().then(|| builder.spawn(|| self.serve(worker)))?;
        Some(spawned.ok()?.thread().clone())
    }

    fn wait(&self, done: &AtomicBool) {
        if poll(|| done.load(Acquire)) {
            return;
        }
        self.sleepers.fetch_add(1, SeqCst);
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.finished.wait_while(guard, |()| !done.load(SeqCst)));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn serve(&'static self, worker: &Worker) {
        loop {
            if !poll(|| worker.slot.load(Relaxed) != IDLE) {
                thread::park();
            }
            let offer = worker.slot.load(Relaxed);
            if offer == IDLE || worker.slot.compare_exchange(offer, BUSY, Acquire, Relaxed).is_err()
            {
                continue;
            }
            // SAFETY: the offer can no longer be withdrawn, so its maker keeps it and its call
            // alive until `done` is set, which is the last use of either.
            unsafe {
                self.take_part((*offer).call);
                worker.slot.store(IDLE, Relaxed);
                (*offer).done.store(true, SeqCst);
            }
            if self.sleepers.load(SeqCst) > 0 {
                drop(self.lock.lock());
                self.finished.notify_all();
            }
        }
    }
}

fn erase(offer: &Offer) -> *mut Offer<'static> {
    ptr::from_ref(offer).cast_mut().cast()
}
