//! What launches on one GPU share: its plans, its loaded kernels and its scratch memory.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{OnceLock, PoisonError, RwLock};

use crossgemm_api::Result;

use super::{Launcher, Topology};
use crate::call::Shape;
use crate::chip::Chip;
use crate::compiler;
use crate::driver::{Context, Current, Function, ScratchPool};
use crate::kernel::Variant;
use crate::plan::{self, Plan};

/// Plans that are remembered before all are forgotten.
const PLANS: usize = 4096;

/// A GPU with a context.
#[derive(Debug)]
pub(crate) struct Live {
    pub context: Context,
    pub scratch: ScratchPool,
    planner: &'static Planner,
    functions: Memo<Variant, Function>,
    topology: OnceLock<Topology>,
}

/// Remembers plans. It needs no context.
#[derive(Debug)]
pub(crate) struct Planner {
    pub chip: Chip,
    plans: Memo<Shape, Plan>,
}

#[derive(Debug)]
struct Memo<K, V>(RwLock<HashMap<K, V>>);

impl<K: Copy + Eq + Hash, V: Copy> Memo<K, V> {
    fn new() -> Self {
        Self(RwLock::default())
    }

    /// No lock is held during `make`, so a slow compile does not stall warm calls.
    fn get_or(&self, key: &K, most: usize, make: impl FnOnce() -> Result<V>) -> Result<V> {
        if let Some(&value) = self.0.read().unwrap_or_else(PoisonError::into_inner).get(key) {
            return Ok(value);
        }
        let value = make()?;
        let mut map = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if map.len() >= most {
            map.clear();
        }
        Ok(*map.entry(*key).or_insert(value))
    }

    fn is_empty(&self) -> bool {
        self.0.read().unwrap_or_else(PoisonError::into_inner).is_empty()
    }
}

impl Planner {
    pub fn new(chip: Chip) -> Self {
        Self { chip, plans: Memo::new() }
    }

    pub fn plan(&self, shape: &Shape, forced: Option<&str>) -> Result<Plan> {
        let choose = || plan::choose(&self.chip, shape, forced);
        if forced.is_some() { choose() } else { self.plans.get_or(shape, PLANS, choose) }
    }
}

impl Live {
    pub fn new(context: Context, planner: &'static Planner) -> Result<Self> {
        let scratch = ScratchPool::new(&context.enter()?)?;
        Ok(Self { context, scratch, planner, functions: Memo::new(), topology: OnceLock::new() })
    }

    pub fn has_kernels(&self) -> bool {
        !self.functions.is_empty()
    }

    pub fn plan(&self, shape: &Shape, forced: Option<&str>) -> Result<Plan> {
        self.planner.plan(shape, forced)
    }

    /// Surveyed on first use. If that fails, tiles are simply dealt out in order.
    pub fn topology(&self, launcher: &Launcher) -> &Topology {
        let survey = || Topology::survey(launcher, &self.planner.chip).unwrap_or_default();
        self.topology.get_or_init(survey)
    }

    pub fn function(&self, current: &Current, variant: Variant) -> Result<Function> {
        let (chip, driver) = (&self.planner.chip, self.context.device.driver_version);
        // SAFETY: the code is the compiler's output, fresh or checked against its digest.
        let load = |code: &[u8], entry: &str| unsafe { Function::load(current, chip, code, entry) };
        self.functions
            .get_or(&variant, usize::MAX, || compiler::obtain(chip.arch, variant, driver, load))
    }
}
