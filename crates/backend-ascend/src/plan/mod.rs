//! The planner: a pure function from a call and a chip to kernel launches.
//!
//! The cube kernel does most calls alone. Around it, `repack` copies what has strides that the
//! cube cannot follow, `widen` decodes what it cannot multiply, `reorder` matches A to weights
//! with reordered columns, and `epilogue` applies what its store cannot.

mod array;
mod copy;
mod cube;
mod epilogue;
mod mixture;
pub mod model;
mod product;
mod reorder;
mod report;
pub mod search;
pub mod tiling;
mod widen;

use crossgemm_accelerator::{Streaming, UNPADDED};
use crossgemm_api::backend::{Copying, Memory, Role, Spec};
use crossgemm_api::{DType, Error, ErrorKind, Precision, Result};

pub use array::{Address, Base};
use array::{Array, MAX_ROW_BYTES};
use model::Timing;
use product::Rows;
pub use report::describe;
use tiling::{Shape, Tiling};
pub use widen::codebooks;

use crate::chip::Chip;
use crate::kernel::{BLOCKS, Block, Call, INPUTS, Kernel, activation_code, type_code};
use crate::weights::nz::Nz;

/// Copies wait, and the cube takes any pitch.
pub const STREAMING: Streaming = Streaming { pitch: UNPADDED, overlaps: false };

/// The operands that the kernels have.
const ROLES: [Role; 10] = [
    Role::A,
    Role::B,
    Role::C,
    Role::Bias,
    Role::Residual,
    Role::Up,
    Role::UpBias,
    Role::AScale,
    Role::BScale,
    Role::GroupEnds,
];

/// Far more elements than any device holds, and few enough that no offset overflows.
const MAX_ELEMENTS: f64 = (1u64 << 52) as f64;

/// Likewise for one matrix that is widened, and few enough that a plan can list its panels.
const MAX_CODES: f64 = (1u64 << 40) as f64;

/// What a call is planned for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub chip: Chip,
    /// Whether the ReLU in the cube's store keeps NaN, as the numerical contract demands.
    pub cube_relu: bool,
    /// A tiling to use whatever the model says.
    pub tiling: Option<Tiling>,
    /// With such a tiling, the most parts to cut k into.
    pub splits: usize,
}

impl Target {
    pub fn new(chip: Chip) -> Self {
        Self { chip, cube_relu: true, tiling: None, splits: 1 }
    }
}

/// A product to plan: the call, and what only its packed weights can tell.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    pub spec: Spec<'a>,
    /// Whether B is quantised weights with reordered columns.
    pub is_reordered: bool,
}

impl<'a> From<Spec<'a>> for Job<'a> {
    fn from(spec: Spec<'a>) -> Self {
        Self { spec, is_reordered: false }
    }
}

/// One launch.
#[derive(Clone, Debug)]
pub struct Step {
    pub call: Call,
    /// In the order of the kernel's parameters.
    pub addresses: Vec<Option<Address>>,
    /// Modelled.
    pub seconds: f64,
}

/// How one call runs.
#[derive(Clone, Debug)]
pub struct Plan {
    target: Target,
    /// The bytes of each scratch buffer.
    pub scratch: Vec<usize>,
    pub steps: Vec<Step>,
    /// The first launch of the cube kernel, unless k is 0.
    pub cube: Option<(Shape, Tiling, Timing)>,
    /// The parts that k is cut into.
    pub splits: usize,
}

impl Plan {
    /// The plan for a call whose operands are on the device. Packed weights are at B's address.
    pub fn new(job: &Job, target: Target) -> Result<Self> {
        let spec = &job.spec;
        let (mut plan, ends) = (Self::empty(target), Array::of(spec, Role::GroupEnds));
        plan.product(job, Rows { a: Array::new(spec.a()), c: Array::new(spec.c()), ends })?;
        Ok(plan)
    }

    pub fn of_copy(copying: &Copying, target: Target) -> Self {
        let mut plan = Self::empty(target);
        plan.copy(Array::new(copying.source()), Array::new(copying.target()));
        plan
    }

    fn empty(target: Target) -> Self {
        Self { target, scratch: Vec::new(), steps: Vec::new(), cube: None, splits: 1 }
    }

    fn push(
        &mut self,
        call: Call,
        addresses: impl IntoIterator<Item = Option<Address>>,
        seconds: f64,
    ) {
        self.steps.push(Step { call, addresses: addresses.into_iter().collect(), seconds });
    }

    /// The kernels that it launches, in the order of their first use.
    pub fn kernels(&self) -> Vec<Kernel> {
        let mut kernels = Vec::new();
        for kernel in self.steps.iter().map(|step| step.call.kernel()) {
            if !kernels.contains(&kernel) {
                kernels.push(kernel);
            }
        }
        kernels
    }

    /// The name that the call reports.
    pub fn name(&self) -> &'static str {
        self.cube.map_or("epilogue", |(_, tiling, _)| tiling.block.name)
    }

    /// The modelled time of the launches.
    pub fn seconds(&self) -> f64 {
        self.steps.iter().map(|step| step.seconds).sum()
    }
}

/// Declines what no plan can do. Returns the block that the call must have and the activation's code.
fn admit(spec: &Spec) -> Result<(Option<Block>, i64)> {
    let input = spec.a().dtype();
    if !INPUTS.contains(&input) && !spec.is_scaled() {
        return Err(Error::unsupported(format!("the cube cores do not multiply {input}")));
    }
    // The last three only permit a rounding.
    let known = [Precision::Native, Precision::Tf32, Precision::Int8, Precision::Fp8];
    if spec.c().dtype() != DType::I32 && !known.contains(&spec.precision()) {
        let precision = spec.precision();
        return Err(Error::unsupported(format!("precision `{precision}` is not implemented")));
    }
    for (role, operand) in spec.operands() {
        let is_code = spec.is_scaled() && matches!(role, Role::A | Role::B | Role::Up);
        if !ROLES.contains(&role) || !(is_code || type_code(operand.dtype()).is_some()) {
            return Err(Error::unsupported(format!(
                "no kernel takes {role:?} of {}",
                operand.dtype()
            )));
        }
    }
    if spec.outer_batch() > 1 {
        return Err(Error::unsupported("the kernels have one batch axis"));
    }
    if spec.b().memory() == Memory::Packed && spec.b_scheme().is_none() {
        Nz::of(spec).check()?;
    }
    let [batch, m, n, k] = [spec.batch(), spec.m(), spec.n(), spec.k()].map(|len| len as f64);
    let is_coded = spec.is_scaled() || spec.b_scheme().is_some();
    let items = if spec.group_ends().is_some() { 1.0 } else { batch };
    if items * (m * n + m * k) + batch * k * n > MAX_ELEMENTS || (is_coded && k * n > MAX_CODES) {
        return Err(Error::new(ErrorKind::OutOfMemory, "the operands are larger than any device"));
    }
    // A row of the sums has both the gate and up.
    let widest = MAX_ROW_BYTES / DType::F32.size() / (1 + usize::from(spec.up().is_some()));
    if (is_coded || spec.group_ends().is_some()) && m.max(n).max(k) > widest as f64 {
        return Err(Error::unsupported(format!("a side is longer than {widest} elements")));
    }
    if spec.m().min(spec.n()) > 1 && spec.m().max(spec.n()) > widest {
        return Err(Error::unsupported(format!("a side of C is longer than {widest} elements")));
    }
    let activation = activation_code(spec.activation()).ok_or_else(|| {
        Error::unsupported(format!("activation `{}` is not implemented", spec.activation()))
    })?;
    let block = |name| {
        BLOCKS.into_iter().find(|block| block.name == name).ok_or_else(|| {
            let known = BLOCKS.map(|block| block.name).join(", ");
            Error::unsupported(format!("there is no kernel `{name}`; use one of {known}"))
        })
    };
    // With one block, no swap and no split of k, every row takes the same steps.
    let invariant = spec.batch_invariant().then_some(BLOCKS[0]);
    Ok((spec.kernel().map(block).transpose()?.or(invariant), activation))
}
