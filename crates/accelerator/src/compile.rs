//! From a kernel's source to its loaded code: through a bundle, the cache or the compiler.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use crossgemm_api::{Error, ErrorKind, Result};
use crossgemm_cache::{Cache, Key};

use crate::with_large_stack;

/// One kernel, and the way to compile it on this node.
pub trait Job {
    /// Its name in messages.
    fn name(&self) -> &str;

    /// What it is compiled from.
    fn key(&self) -> Key;

    /// Finds the compiler, and gives a text that changes whenever its output could.
    fn compiler(&self) -> Result<&str>;

    /// Runs the compiler.
    fn compile(&self) -> Result<Vec<u8>>;

    /// Such texts of other nodes' compilers, best first, to choose among their entries.
    fn preferred_compilers(&self) -> &[String] {
        &[]
    }
}

/// Gives `load` one form of the kernel after another, until it accepts one:
///
/// 1. those in bundles, which need no compiler;
/// 2. that of this node's compiler, cached or fresh, so that a new compiler takes effect;
/// 3. those that other compilers left in the cache.
pub fn obtain<T>(cache: &Cache, job: &impl Job, load: impl Fn(&[u8]) -> Result<T>) -> Result<T> {
    with_large_stack(|| {
        let (key, preferred) = (job.key(), job.preferred_compilers());
        let (mut not_compiled, mut refused) = (None, None);
        let own = std::iter::once_with(|| {
            compiled(cache, job).map_err(|error| not_compiled = Some(error)).ok()
        });
        let forms = cache.bundled(&key, preferred).chain(own.flatten());
        for code in forms.chain(cache.cached_by_any(&key, preferred)) {
            match load(&code) {
                Err(error) if error.kind() != ErrorKind::OutOfMemory => refused = Some(error),
                outcome => return outcome,
            }
        }
        Err(match (not_compiled, refused) {
            (Some(error), Some(refused)) => {
                error.context(format!("the stored `{}` is refused ({refused})", job.name()))
            }
            (error, refused) => error.or(refused).expect("compiling gives code or an error"),
        })
    })
}

/// The output of this node's compiler.
fn compiled(cache: &Cache, job: &impl Job) -> Result<Vec<u8>> {
    cache.get_or_compile(&job.key(), job.compiler()?, || {
        tracing::debug!(kernel = job.name(), "compiling");
        job.compile()
    })
}

/// Compiles `jobs` on every core, into the folder `out` or into the cache.
pub fn warm(
    cache: &Cache,
    jobs: &[impl Job + Sync],
    out: Option<&Path>,
    progress: &mut dyn FnMut(&str),
) -> Result<()> {
    let (target, next) = (out.map_or_else(|| cache.clone(), Cache::at), AtomicUsize::new(0));
    let build_next = || {
        let job = jobs.get(next.fetch_add(1, Ordering::Relaxed))?;
        Some(with_large_stack(|| {
            let (key, compiler) = (job.key(), job.compiler()?);
            if target.cached(&key, compiler).is_none() {
                target.store(&key, compiler, &compiled(cache, job)?).map_err(|error| {
                    let message = format!("`{}` cannot be stored: {error}", job.name());
                    Error::new(ErrorKind::Unavailable, message)
                })?;
            }
            Ok(job.name())
        }))
    };
    std::thread::scope(|scope| {
        let (sender, built) = mpsc::channel::<Result<&str>>();
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            let sender = sender.clone();
            let work = move || std::iter::from_fn(build_next).all(|name| sender.send(name).is_ok());
            let _ = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work);
        }
        drop(sender);
        // Nothing is left for this thread unless the system refused all the others.
        let mut all = built.into_iter().chain(std::iter::from_fn(build_next));
        all.try_for_each(|name| name.map(&mut *progress))
    })
}
