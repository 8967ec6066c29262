//! The description of one case.

use std::sync::Arc;

use crossgemm_api::backend::{Features, Memory, Operand, Spec};
use crossgemm_api::{Activation, DType, Layout, Precision, Result};

use crate::placement::{Route, Spacing};
use crate::quantised::Golden;
use crate::seeded::{Draw, Seeded};

/// The numbers of a case. Every input is exactly representable in its operand's type. Each
/// operand counts its own items, through both batch axes.
pub(crate) trait Values: Send + Sync {
    fn a(&self, item: usize, row: usize, inner: usize) -> f64;
    fn b(&self, item: usize, inner: usize, col: usize) -> f64;
    /// The old C. It is asked for only if beta is not 0.
    fn c(&self, item: usize, row: usize, col: usize) -> f64;
    fn bias(&self, col: usize) -> f64;
    /// It is asked for only if the case has one.
    fn residual(&self, _item: usize, _row: usize, _col: usize) -> f64 {
        0.0
    }
    fn expected(&self, item: usize, row: usize, col: usize) -> Expected;
}

/// What one element of the output must be.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Expected {
    /// This value, rounded once to the output's type.
    Exact(f64),
    /// This value within the bound; `magnitude` is |alpha|·Σ|a||b| + |beta·c| + |bias|.
    Near { value: f64, magnitude: f64 },
    /// These bits, of a NaN or a zero too.
    Bits(u64),
}

#[derive(Clone)]
pub(crate) enum Data {
    Seeded(Draw),
    Given(Arc<dyn Values>),
}

/// The smallest selection that holds a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    Quick,
    Standard,
    Huge,
}

/// The types of a call and its precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types {
    pub input: DType,
    pub output: DType,
    pub precision: Precision,
}

impl Types {
    pub const fn of(input: DType) -> Self {
        Self { input, output: input.output(), precision: Precision::Native }
    }

    pub const fn to(self, output: DType) -> Self {
        Self { output, ..self }
    }

    pub const fn with(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub fn is_integer(self) -> bool {
        self.input == DType::I8
    }

    fn name(self) -> String {
        let mut name = self.input.to_string();
        if self.output != self.input.output() {
            name += &format!("-to-{}", self.output);
        }
        if self.precision != Precision::Native {
            name += &format!("-{}", self.precision);
        }
        name
    }
}

/// Where the residual of a case is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residual {
    /// A matrix of its own for each item: its type, `n` or `t` as for the others, and its spacing.
    Apart(DType, u8, Spacing),
    /// One such matrix by rows, for all the items.
    Shared(DType),
    /// C itself.
    InPlace,
}

/// One product and how it is presented to the back end.
#[derive(Clone)]
pub(crate) struct Case {
    /// The group, then optionally a `/` and a title.
    pub label: String,
    pub tier: Tier,
    pub types: Types,
    /// The batches of A and of B.
    pub batches: [usize; 2],
    pub outer_batches: [usize; 2],
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// For A, B and C: `n` if it is stored by rows, `t` if by columns.
    pub order: [u8; 3],
    pub spacing: [Spacing; 3],
    pub route: Route,
    pub alpha: f64,
    pub beta: f64,
    /// The bias's type and spacing.
    pub bias: Option<(DType, Spacing)>,
    pub activation: Activation,
    pub residual: Option<Residual>,
    /// Whether B and the bias have 2n columns: the gate's, then those of up.
    pub gated: bool,
    pub batch_invariant: bool,
    pub threads: usize,
    pub data: Data,
    /// The weight whose rows B's columns are, if B is quantised.
    pub weights: Option<&'static Golden>,
}

/// Defines the methods that set one field each.
macro_rules! setters {
    ($($field:ident: $type:ty),+) => {$(
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )+};
}

impl Case {
    /// C = A·B on small integers: resident, by rows, with aligned lines.
    pub fn new(label: &str, types: Types, [m, n, k]: [usize; 3]) -> Self {
        Self {
            label: label.to_owned(),
            tier: Tier::Standard,
            types,
            batches: [1, 1],
            outer_batches: [1, 1],
            m,
            n,
            k,
            order: *b"nnn",
            spacing: [Spacing::Aligned; 3],
            route: Route::Resident,
            alpha: 1.0,
            beta: 0.0,
            bias: None,
            activation: Activation::None,
            residual: None,
            gated: false,
            batch_invariant: false,
            threads: 0,
            data: Data::Seeded(Draw::Integers),
            weights: None,
        }
    }

    /// The same with n rows of a quantised weight for B.
    pub fn quantised(golden: &'static Golden, types: Types, [m, n]: [usize; 2]) -> Self {
        let case = Self::new(&format!("quantised/{}", golden.label), types, [m, n, golden.k]);
        Self { weights: Some(golden), ..case.route(Route::Packed) }
    }

    setters!(tier: Tier, batches: [usize; 2], spacing: [Spacing; 3], route: Route);
    setters!(outer_batches: [usize; 2], activation: Activation, threads: usize, data: Data);
    setters!(gated: bool, batch_invariant: bool);

    pub fn order(self, order: &[u8; 3]) -> Self {
        Self { order: *order, ..self }
    }

    pub fn spaced(self, spacing: Spacing) -> Self {
        self.spacing([spacing; 3])
    }

    pub fn quick_if(self, quick: bool) -> Self {
        if quick { self.tier(Tier::Quick) } else { self }
    }

    pub fn scalars(self, alpha: f64, beta: f64) -> Self {
        Self { alpha, beta, ..self }
    }

    /// Uses both alpha and beta, as far as the type allows, and keeps integer data exact.
    pub fn accumulating(self) -> Self {
        if self.types.is_integer() { self.scalars(1.0, 1.0) } else { self.scalars(-0.5, 2.0) }
    }

    pub fn bias(self, dtype: DType, spacing: Spacing) -> Self {
        Self { bias: Some((dtype, spacing)), ..self }
    }

    pub fn residual(self, residual: Residual) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// The columns of B and the bias.
    pub fn width(&self) -> usize {
        self.n << usize::from(self.gated)
    }

    /// Uses real numbers, which are held to the bound.
    pub fn reals(self) -> Self {
        if self.types.is_integer() { self } else { self.data(Data::Seeded(Draw::Reals)) }
    }

    /// The outer batch and the batch of C.
    fn batch_axes(&self) -> [usize; 2] {
        [self.outer_batches, self.batches].map(|[a, b]| if a == 1 { b } else { a })
    }

    /// The matrices of C.
    pub fn items(&self) -> usize {
        self.batch_axes().iter().product()
    }

    /// The matrices of A (side 0) or B (1).
    pub fn items_of(&self, side: usize) -> usize {
        self.outer_batches[side] * self.batches[side]
    }

    /// The items of A and B that make `item` of C.
    #[inline]
    pub fn inputs_of(&self, item: usize) -> [usize; 2] {
        if item == 0 {
            return [0, 0];
        }
        let batch = self.batch_axes()[1];
        [0, 1].map(|side| {
            let (outers, inners) = (self.outer_batches[side], self.batches[side]);
            item / batch % outers * inners + item % inners
        })
    }

    /// Multiply-adds.
    pub fn work(&self) -> usize {
        self.items() * self.m * self.width() * self.k
    }

    /// The layouts of A, B and C.
    pub fn layouts(&self) -> [Layout; 3] {
        let Self { m, n, k, batches, outer_batches, types, .. } = *self;
        let [outer, batch] = self.batch_axes();
        let input = |side: usize, rows, cols| [outer_batches[side], batches[side], rows, cols];
        let shapes = [input(0, m, k), input(1, k, self.width()), [outer, batch, m, n]];
        std::array::from_fn(|operand| {
            let [outer, batch, rows, cols] = shapes[operand];
            let dtype = if operand == 2 { types.output } else { types.input };
            match self.order[operand] {
                b't' => self.spacing[operand].layout(dtype, [outer, batch, cols, rows]).t(),
                _ => self.spacing[operand].layout(dtype, shapes[operand]),
            }
        })
    }

    pub fn bias_layout(&self) -> Option<Layout> {
        self.bias.map(|(dtype, spacing)| spacing.layout(dtype, [1, 1, 1, self.width()]))
    }

    /// The type, layout and spacing of a residual that is not C itself.
    pub fn residual_layout(&self) -> Option<(DType, Layout, Spacing)> {
        let ([outer, batch], m, n) = (self.batch_axes(), self.m, self.n);
        let (dtype, spacing, layout) = match self.residual? {
            Residual::Apart(dtype, b't', it) => {
                (dtype, it, it.layout(dtype, [outer, batch, n, m]).t())
            }
            Residual::Apart(dtype, _, it) => (dtype, it, it.layout(dtype, [outer, batch, m, n])),
            Residual::Shared(dtype) => (dtype, Spacing::Dense, Layout::row_major(m, n)),
            Residual::InPlace => return None,
        };
        Some((dtype, layout, spacing))
    }

    /// The product of A and B, without an epilogue, with every operand in `memory`.
    pub fn spec(&self, memory: Memory) -> Result<Spec<'static>> {
        let Types { input, output, precision } = self.types;
        let [a, b, c] = Self { n: self.width(), gated: false, ..self.clone() }.layouts();
        let operand = |dtype, layout| Operand::new(dtype, layout).at(std::ptr::null_mut(), memory);
        let spec = Spec::from_operands(operand(input, a), operand(input, b), operand(output, c))?;
        Ok(spec.with_precision(precision).with_batch_invariant(self.batch_invariant))
    }

    /// The features that oblige a back end to run it. The front end supplies any others.
    pub fn features(&self) -> Features {
        let mut needs = self.spec(Memory::Host).map_or(Features::all(), |spec| spec.features());
        needs.set(Features::EPILOGUE, self.bias.is_some() || self.activation != Activation::None);
        needs - Features::OUTER_BATCH
    }

    pub fn values(&self) -> Arc<dyn Values> {
        match &self.data {
            Data::Seeded(draw) => Arc::new(Seeded::new(self, *draw)),
            Data::Given(values) => values.clone(),
        }
    }

    pub fn group(&self) -> &str {
        self.label.split('/').next().unwrap_or_default()
    }

    /// Everything that tells it from the other cases.
    pub fn name(&self) -> String {
        let Self { label, m, n, k, .. } = self;
        let mut parts = vec![label.clone(), self.types.name(), format!("{m}x{n}x{k}")];
        if self.outer_batches != [1, 1] {
            parts.push(format!("outer{}by{}", self.outer_batches[0], self.outer_batches[1]));
        }
        if self.batches != [1, 1] {
            parts.push(format!("batch{}by{}", self.batches[0], self.batches[1]));
        }
        parts.push(String::from_utf8_lossy(&self.order).into_owned());
        let alike = self.spacing.iter().all(|spacing| *spacing == self.spacing[0]);
        parts.push(self.spacing.map(Spacing::name)[..if alike { 1 } else { 3 }].join("-"));
        parts.push(self.route.name().to_owned());
        let options = [
            (self.alpha != 1.0).then(|| format!("alpha{}", self.alpha)),
            (self.beta != 0.0).then(|| format!("beta{}", self.beta)),
            self.bias.map(|(dtype, spacing)| format!("bias-{dtype}-{}", spacing.name())),
            (self.activation != Activation::None).then(|| self.activation.to_string()),
            self.gated.then(|| "gated".to_owned()),
            self.residual.map(|residual| match residual {
                Residual::Apart(dtype, order, spacing) => {
                    format!("residual-{dtype}-{}-{}", char::from(order), spacing.name())
                }
                Residual::Shared(dtype) => format!("residual-{dtype}-shared"),
                Residual::InPlace => "residual-in-place".to_owned(),
            }),
            self.batch_invariant.then(|| "batch-invariant".to_owned()),
            (self.threads != 0).then(|| format!("threads{}", self.threads)),
            matches!(self.data, Data::Seeded(Draw::Reals)).then(|| "reals".to_owned()),
        ];
        parts.extend(options.into_iter().flatten());
        parts.join("/")
    }
}
