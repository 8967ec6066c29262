//! The planner: a pure function from a call and a chip to kernel launches.
//!
//! The cube kernel does most calls alone. Around it, `repack` copies what has strides that the
//! cube cannot follow, and `epilogue` applies what the cube's store cannot.

mod array;
pub mod model;
mod report;
pub mod search;
mod steps;
pub mod tiling;

use crossgemm_accelerator::{Streaming, UNPADDED};
use crossgemm_api::backend::{Copying, Memory, Role, Spec};
use crossgemm_api::{Activation, DType, Error, ErrorKind, Precision, Result};

pub use array::{Address, Base};
use array::{Array, MAX_ROW_BYTES};
use model::Timing;
pub use report::describe;
use tiling::{Shape, Tiling};

use crate::chip::Chip;
use crate::kernel::{BLOCKS, Block, Call, INPUTS, activation_code, type_code};

/// Copies wait, and the cube takes any pitch.
pub const STREAMING: Streaming = Streaming { pitch: UNPADDED, overlaps: false };

/// The operands that the kernels have.
const ROLES: [Role; 4] = [Role::A, Role::B, Role::Bias, Role::C];

/// Far more elements than any device holds, and few enough that no offset overflows.
const MAX_ELEMENTS: f64 = (1u64 << 52) as f64;

/// What a call is planned for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub chip: Chip,
    /// Whether the ReLU in the cube's store keeps NaN, as the numerical contract demands.
    pub cube_relu: bool,
    /// A tiling to use whatever the model says.
    pub tiling: Option<Tiling>,
}

impl Target {
    pub fn new(chip: Chip) -> Self {
        Self { chip, cube_relu: true, tiling: None }
    }
}

/// One launch.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub call: Call,
    /// In the order of the kernel's parameters.
    pub addresses: [Option<Address>; 4],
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
    /// The cube kernel's part, unless k is 0.
    pub cube: Option<(Shape, Tiling, Timing)>,
}

impl Plan {
    /// The plan for a call whose operands are on the device.
    pub fn new(spec: &Spec, target: Target) -> Result<Self> {
        let (forced, activation) = admit(spec)?;
        let mut plan = Self::empty(target);
        let [mut a, mut b, bias, c] = ROLES.map(|role| Array::of(spec, role));
        let mut c = c.expect("every call has an output");

        // The cube stores rows only, but a column-major C is the row-major Bᵀ·Aᵀ.
        let may_swap = bias.is_none() && !spec.batch_invariant();
        if may_swap && c.rows().is_none() && c.t().rows().is_some() {
            (a, b, c) = (b.map(Array::t), a.map(Array::t), c.t());
        }

        let (alpha, beta) = (spec.alpha() as f32, spec.beta() as f32);
        let reads_c = spec.beta() != 0.0;
        let bias = bias.map(|bias| plan.wide_bias(bias));
        let out = if c.rows().is_some() { c } else { plan.dense(c.dtype, c.layout) };
        if reads_c && out != c {
            plan.copy(c, out);
        }
        let relu = spec.activation() == Activation::Relu && target.cube_relu;
        let cube_alone =
            alpha == 1.0 && !reads_c && (relu || spec.activation() == Activation::None);
        match a.zip(b) {
            Some(inputs) if cube_alone => plan.multiply(inputs, bias, relu, out, forced),
            inputs => {
                let wide = out.dtype.accumulator();
                let product = inputs.map(|inputs| {
                    let in_place = out.dtype == wide && !reads_c;
                    let product = if in_place { out } else { plan.dense(wide, out.layout) };
                    plan.multiply(inputs, None, false, product, forced);
                    (alpha, product)
                });
                plan.combine(product, reads_c.then_some((beta, out)), bias, activation, out);
            }
        }
        if out != c {
            plan.copy(out, c);
        }
        Ok(plan)
    }

    /// The plan for a copy, whose source stands as A and whose target as C.
    pub fn of_copy(copying: &Copying, target: Target) -> Self {
        let mut plan = Self::empty(target);
        plan.copy(Array::new(copying.source(), Role::A), Array::new(copying.target(), Role::C));
        plan
    }

    fn empty(target: Target) -> Self {
        Self { target, scratch: Vec::new(), steps: Vec::new(), cube: None }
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
    if !INPUTS.contains(&input) {
        return Err(Error::unsupported(format!("the cube cores do not multiply {input}")));
    }
    if input != DType::I8 && !matches!(spec.precision(), Precision::Native | Precision::Tf32) {
        let precision = spec.precision();
        return Err(Error::unsupported(format!("precision `{precision}` is not implemented")));
    }
    for (role, operand) in spec.operands() {
        if !ROLES.contains(&role) || type_code(operand.dtype()).is_none() {
            return Err(Error::unsupported(format!(
                "no kernel takes {role:?} of {}",
                operand.dtype()
            )));
        }
    }
    if spec.outer_batch() > 1 {
        return Err(Error::unsupported("the kernels have one batch axis"));
    }
    if spec.b().memory() == Memory::Packed {
        return Err(Error::unsupported("this device does not pack weights"));
    }
    let [batch, m, n, k] = [spec.batch(), spec.m(), spec.n(), spec.k()].map(|len| len as f64);
    if batch * (m * n + m * k + k * n) > MAX_ELEMENTS {
        return Err(Error::new(ErrorKind::OutOfMemory, "the operands are larger than any device"));
    }
    let widest = MAX_ROW_BYTES / DType::F32.size();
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
    // k is never split, so with one block and no swap every row takes the same steps.
    let invariant = spec.batch_invariant().then_some(BLOCKS[0]);
    Ok((spec.kernel().map(block).transpose()?.or(invariant), activation))
}
