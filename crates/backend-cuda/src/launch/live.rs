//! What launches on one GPU share: its plans, its loaded kernels and its scratch memory.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{OnceLock, PoisonError, RwLock};

use crossgemm_api::Result;

use super::topology::Topology;
use crate::chip::{Arch, Chip};
use crate::compiler;
use crate::driver::{Context, Current, Function, Geometry, ScratchPool};
use crate::kernel::Variant;
use crate::linear::{Tiling, Work};
use crate::plan::{self, Plan};
use crate::shape::Shape;

/// Plans that are remembered before all are forgotten.
const PLANS: usize = 4096;

/// A GPU with a context.
#[derive(Debug)]
pub(crate) struct Live {
    pub context: Context,
    pub scratch: ScratchPool,
    pub(super) topology: OnceLock<Topology>,
    /// The chip as its attributes tell it, and a planner for it as the driver's counts tell it.
    chip: Chip,
    planner: OnceLock<Planner>,
    functions: Memo<Variant, Function>,
}

/// Remembers plans. It needs no context.
#[derive(Debug)]
pub(crate) struct Planner {
    pub chip: Chip,
    plans: Memo<Shape, Plan>,
    linear: Memo<Work, Tiling>,
}

#[derive(Debug)]
struct Memo<K, V>(RwLock<HashMap<K, V>>);

impl<K: Copy + Eq + Hash, V: Copy> Memo<K, V> {
    fn new() -> Self {
        Self(RwLock::default())
    }

    /// No lock is held during `make`, so a slow compile does not stall warm calls.
    fn get_or(&self, key: &K, most: usize, make: impl FnOnce() -> Result<V>) -> Result<V> {
        if let Some(value) = self.get(key) {
            return Ok(value);
        }
        let value = make()?;
        let mut map = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if map.len() >= most {
            map.clear();
        }
        Ok(*map.entry(*key).or_insert(value))
    }

    fn get(&self, key: &K) -> Option<V> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(key).copied()
    }

    fn is_empty(&self) -> bool {
        self.0.read().unwrap_or_else(PoisonError::into_inner).is_empty()
    }
}

impl Planner {
    pub fn new(chip: Chip) -> Self {
        Self { chip, plans: Memo::new(), linear: Memo::new() }
    }

    pub fn plan(&self, shape: &Shape, forced: Option<&str>) -> Result<Plan> {
        let choose = || plan::choose(&self.chip, shape, forced);
        if forced.is_some() { choose() } else { self.plans.get_or(shape, PLANS, choose) }
    }

    pub fn linear(&self, work: &Work, forced: Option<&str>) -> Result<Tiling> {
        let choose = || work.choose(&self.chip, forced);
        if forced.is_some() { choose() } else { self.linear.get_or(work, PLANS, choose) }
    }
}

impl Live {
    pub fn new(context: Context, chip: Chip) -> Result<Self> {
        let (scratch, functions) = (ScratchPool::new(&context.enter()?)?, Memo::new());
        Ok(Self {
            context,
            scratch,
            topology: OnceLock::new(),
            chip,
            planner: OnceLock::new(),
            functions,
        })
    }

    pub fn chip(&self) -> &Chip {
        &self.chip
    }

    pub fn has_kernels(&self) -> bool {
        !self.functions.is_empty()
    }

    pub fn planner(&self, current: &Current) -> Result<&Planner> {
        match self.planner.get() {
            Some(planner) => Ok(planner),
            None => {
                let chip = self.with_counted_clusters(current)?;
                Ok(self.planner.get_or_init(|| Planner::new(chip)))
            }
        }
    }

    /// Asks the driver how many clusters of each size fit. A size that it refuses is never planned.
    #[cold]
    pub fn with_counted_clusters(&self, current: &Current) -> Result<Chip> {
        let mut chip = self.chip;
        if chip.arch == Arch::HOPPER {
            let survey = self.function(current, Variant::Survey, false)?;
            for (cluster, count) in (1..).zip(&mut chip.clusters).skip(1) {
                let size = Geometry {
                    blocks: cluster,
                    threads: 32,
                    shared_bytes: chip.shared_bytes,
                    cluster,
                };
                // SAFETY: the default stream is always alive.
                *count = unsafe { survey.max_active_clusters(current, 0, size) }.unwrap_or(0);
            }
        }
        Ok(chip)
    }

    /// The loaded kernel. If it must be compiled, then `with_siblings` the other cores meanwhile
    /// compile those that other numbers of rows will need: a server stalls once, not for each new size.
    #[inline]
    pub fn function(
        &self,
        current: &Current,
        variant: Variant,
        with_siblings: bool,
    ) -> Result<Function> {
        let (arch, driver) = (self.chip.arch, self.context.device.driver_version);
        // SAFETY: the code is the compiler's output, fresh or checked against its digest.
        let load = |code: &[u8], entry: &str| unsafe {
            Function::load(current, &self.chip, code, entry, variant.overlaps())
        };
        self.functions.get_or(&variant, usize::MAX, || {
            std::thread::scope(|scope| {
                if with_siblings && compiler::must_compile(arch, variant, driver) {
                    let cores = std::thread::available_parallelism().map_or(1, usize::from);
                    let siblings = variant.siblings(&self.chip).into_iter();
                    for sibling in
                        siblings.filter(|other| self.functions.get(other).is_none()).take(cores - 1)
                    {
                        // One that fails is tried again when a call needs it.
                        let load = move || self.function(&self.context.enter()?, sibling, false);
                        let _ = std::thread::Builder::new()
                            .stack_size(8 << 20)
                            .spawn_scoped(scope, load);
                    }
                }
                compiler::obtain(arch, variant, driver, load)
            })
        })
    }
}
