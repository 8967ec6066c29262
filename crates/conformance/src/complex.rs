//! Complex products, which the front end makes of real ones on strided views of their parts.

use crossgemm_api::backend::{Features, Operand, Spec};
use crossgemm_api::{DType, Device, Layout, Precision, Product, c128};

use crate::behaviour::{Checked, combine};
use crate::buffer::{Buffer, decode, round, visit};
use crate::placement::{Route, Spacing};
use crate::run::Miss;
use crate::seeded::hash;
use crate::suite::LARGE_SECONDS;
use crate::trial::Input;

const SCALARS: [c128; 6] =
    [c128::ZERO, c128::ONE, c128::ONE, c128::new(-2.0, 0.0), c128::I, c128::new(0.5, -2.0)];

/// The distinct rows of A and columns of B, which keep the reference cheap at any size.
const LINES: usize = 13;

/// Small products with every mix of layouts, places and options.
pub(crate) fn any_option(device: Device, quick: bool) -> Checked {
    let count = if quick || device.library().is_explicit_only() { 40 } else { 600 };
    combine((0..count).map(|seed| {
        let mut dice = Dice { seed, rolls: 0 };
        let batches = [dice.pick(&[1, 1, 1, 2]), dice.pick(&[1, 1, 2, 3])];
        let [m, n] = [(); 2].map(|()| dice.pick(&[1, 1, 2, 5, 17]));
        let k = dice.pick(&[0, 1, 2, 7, 40]);
        Case::draw(dice, batches, [m, n, k]).check(device)
    }))
}

/// Products of several tiles, and those whose scratch memory holds only a panel at a time.
pub(crate) fn large(device: Device, quick: bool) -> Checked {
    let mut shapes = vec![(2, 1, [70, 66, 75])];
    if !quick && !device.library().is_explicit_only() {
        shapes.extend([(12, 1, [200, 136, 130]), (4, 1, [530, 510, 2]), (4, 1, [2, 530, 510])]);
        shapes.extend([(2, 1, [1, 2, 270_000]), (2, 2100, [1, 130, 1])]);
        let square = Operand::new(DType::C64, Layout::row_major(1024, 1024));
        let estimate = device.estimate(&Spec::from_operands(square, square, square)?);
        if estimate.is_ok_and(|estimate| estimate.seconds() <= LARGE_SECONDS) {
            shapes.extend([(8, 1, [1100, 1030, 1050]), (2, 1, [2100, 4100, 64])]);
        }
    }
    let repeated = shapes.into_iter().flat_map(|it| std::iter::repeat_n(it, it.0));
    combine(repeated.zip(1000..).map(|((_, batch, sides), seed)| {
        let mut case = Case::draw(Dice { seed, rolls: 0 }, [1, batch], sides);
        case.alpha = if case.alpha == c128::ZERO { c128::I } else { case.alpha };
        case.precision = Precision::Native;
        case.check(device)
    }))
}

/// A seeded source of choices.
struct Dice {
    seed: usize,
    rolls: usize,
}

impl Dice {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.rolls += 1;
        choices[(hash(0, self.seed << 8 | self.rolls) % choices.len() as u64) as usize]
    }

    /// By rows or by columns, with any spacing.
    fn layout(&mut self, dtype: DType, [outer, batch, rows, cols]: [usize; 4]) -> Layout {
        use Spacing::{Aligned, Dense, Odd, Reversed, Spread};
        let spacing = self.pick(&[Dense, Dense, Aligned, Odd, Spread, Reversed]);
        match self.pick(&[false, true]) {
            false => spacing.layout(dtype, [outer, batch, rows, cols]),
            true => spacing.layout(dtype, [outer, batch, cols, rows]).t(),
        }
    }
}

/// The operands, by their number in [`Case::value`].
const A: u64 = 1;
const B: u64 = 2;
const C: u64 = 3;
const BIAS: u64 = 4;
const RESIDUAL: u64 = 5;

/// Its `Debug` form describes it in a failure.
#[derive(Debug)]
struct Case {
    dtype: DType,
    /// Whether the parts are small integers, so that every way to the result is exact.
    is_exact: bool,
    a: Layout,
    b: Layout,
    c: Layout,
    bias: Option<Layout>,
    residual: Option<Layout>,
    conj: [bool; 2],
    alpha: c128,
    beta: c128,
    precision: Precision,
    route: Route,
}

impl Case {
    fn draw(mut dice: Dice, [outer, batch]: [usize; 2], [m, n, k]: [usize; 3]) -> Self {
        use Route::{Host, HostB, Resident, ResidentB, Stream};
        let dtype = [DType::C64, DType::C128][dice.seed % 2];
        let [a, b, residual] = [[m, k], [k, n], [m, n]].map(|[rows, cols]| {
            let shape = [dice.pick(&[1, outer]), dice.pick(&[1, batch]), rows, cols];
            dice.layout(dtype, shape)
        });
        let [c, bias] = [[outer, batch, m, n], [1, 1, 1, n]].map(|it| dice.layout(dtype, it));
        Self {
            dtype,
            is_exact: dice.pick(&[false, true]),
            a,
            b,
            c,
            bias: dice.pick(&[None, None, None, Some(bias)]),
            residual: dice.pick(&[None, None, None, Some(residual)]),
            conj: [(); 2].map(|()| dice.pick(&[false, true])),
            alpha: dice.pick(&SCALARS),
            beta: dice.pick(&SCALARS),
            precision: match dice.pick(&[0, 1, 2, 3, 4, 5, 6, 7]) {
                0 => Precision::Reproducible,
                _ => Precision::Native,
            },
            route: dice.pick(&[Host, Host, Host, Resident, Resident, Stream, ResidentB, HostB]),
        }
    }

    /// An element of `operand`. The items are counted through its own batch axes.
    fn value(&self, operand: u64, [item, row, col]: [usize; 3]) -> c128 {
        let [row, col] = match operand {
            A => [line(row), col],
            B => [row, line(col)],
            _ => [row, col],
        };
        let bits = hash(operand, (item * 1_000_003 + row) * 1_000_003 + col);
        let [re, im] = [bits as i32, (bits >> 32) as i32].map(|bits| match self.is_exact {
            true => f64::from(bits % 3),
            false => round(self.dtype.real(), f64::from(bits) / f64::from(i32::MAX)),
        });
        c128::new(re, im)
    }

    /// An operand among guards. One that may not be read is all guards.
    fn buffer(&self, operand: u64, layout: Layout, is_read: bool) -> Checked<Buffer> {
        let mut buffer = Buffer::guarded(self.dtype, layout, Spacing::Aligned)?;
        if is_read {
            visit(layout, buffer.offset, |at, index| {
                buffer.set_complex(index, self.value(operand, at))
            });
        }
        Ok(buffer)
    }

    fn check(mut self, device: Device) -> Checked {
        let real = if self.dtype == DType::C64 { Features::F32 } else { Features::F64 };
        let declares = |option| device.library().features().contains(real | option);
        // A step that is declined after C has changed is a failure, so options must be declared.
        self.bias = self.bias.filter(|_| declares(Features::EPILOGUE));
        if !declares(Features::REPRODUCIBLE) {
            self.precision = Precision::Native;
        }
        let old = self.buffer(C, self.c, self.beta != c128::ZERO)?;
        let fault = match self.run(device, &old) {
            Ok(new) => self.judge(&old, &new).err(),
            Err(Miss::Declined(error)) if declares(Features::empty()) => {
                Some(format!("declined a case of the features that it declares ({error})"))
            }
            Err(Miss::Failed(fault)) => Some(fault),
            Err(declined) => return Err(declined),
        };
        fault.map_or(Ok(()), |fault| Err(format!("{fault}, in {self:?}").into()))
    }

    /// The new C.
    fn run(&self, device: Device, old: &Buffer) -> Checked<Buffer> {
        let Self { route, alpha, .. } = *self;
        let input = |operand, layout, is_resident| -> Checked<Input> {
            let is_read = alpha != c128::ZERO || ![A, B].contains(&operand);
            Ok(Input::new(self.buffer(operand, layout, is_read)?, device, is_resident)?)
        };
        let a = input(A, self.a, route.is_resident())?;
        let b = input(B, self.b, route.has_resident_b())?;
        let bias = self.bias.map(|it| input(BIAS, it, route.has_resident_b())).transpose()?;
        let residual = self.residual.map(|it| input(RESIDUAL, it, route.is_resident()));
        let residual = residual.transpose()?;
        let stream = (route == Route::Stream).then(|| device.stream()).transpose()?;

        let mut c = old.try_clone()?;
        let mut resident = route.is_resident().then(|| device.upload(old.whole()?)).transpose()?;
        let output = match &mut resident {
            Some(copy) => copy.view_mut_as(old.offset, old.layout)?,
            None => c.view_mut()?,
        };
        let mut product = Product::new(a.view()?, b.view()?, output)
            .conj_a(self.conj[0])
            .conj_b(self.conj[1])
            .complex_alpha(alpha)
            .complex_beta(self.beta)
            .precision(self.precision);
        if let Some(bias) = &bias {
            product = product.bias(bias.view()?);
        }
        if let Some(residual) = &residual {
            product = product.residual(residual.view()?);
        }
        if let Some(stream) = &stream {
            product = product.stream(stream);
        }
        device.execute(product)?;
        if let Some(copy) = resident {
            copy.copy_to(c.whole_mut()?)?;
        }
        Ok(c)
    }

    /// Which item of an input meets `item` of C.
    fn item_of(&self, input: Layout, item: usize) -> usize {
        let (outer, inner) = (item / self.c.batch(), item % self.c.batch());
        outer % input.outer_batch() * input.batch() + inner % input.batch()
    }

    /// An element of A·B, and the sum of its terms' magnitudes.
    fn dot(&self, [item, row, col]: [usize; 3]) -> (c128, f64) {
        let (in_a, in_b) = (self.item_of(self.a, item), self.item_of(self.b, item));
        (0..self.a.cols()).fold((c128::ZERO, 0.0), |(sum, magnitude), inner| {
            let factors = [self.value(A, [in_a, row, inner]), self.value(B, [in_b, inner, col])];
            let [x, y] = [0, 1].map(|i| if self.conj[i] { factors[i].conj() } else { factors[i] });
            (sum + x * y, magnitude + (x * y).norm_sqr().sqrt())
        })
    }

    fn judge(&self, old: &Buffer, new: &Buffer) -> Result<(), String> {
        let epsilon = if self.dtype == DType::C64 { f32::EPSILON.into() } else { f64::EPSILON };
        let factor = if self.is_exact { 0.0 } else { (2 * self.a.cols() + 16) as f64 * epsilon };
        let parts = |c: &Buffer, index: usize| [0, 1].map(|part| c.get(2 * index + part));
        let mut strays = (0..new.len).filter(|&it| parts(new, it) != parts(old, it)).count();
        let mut dots = vec![[[None; LINES]; LINES]; self.c.outer_batch() * self.c.batch()];
        let mut first = None;
        visit(self.c, new.offset, |at @ [item, row, col], index| {
            strays -= usize::from(parts(new, index) != parts(old, index));
            let dot = *dots[item][line(row)][line(col)].get_or_insert_with(|| self.dot(at));
            let addends = [
                Some(self.beta * self.value(C, at)),
                self.bias.map(|_| self.value(BIAS, [0, 0, col])),
                self.residual.map(|it| self.value(RESIDUAL, [self.item_of(it, item), row, col])),
            ];
            let expected = self.alpha * dot.0 + addends.iter().flatten().sum::<c128>();
            let added: f64 = addends.iter().flatten().map(|it| it.norm_sqr().sqrt()).sum();
            let bound = factor * (self.alpha.norm_sqr().sqrt() * dot.1 + added);
            let [re, im] = parts(new, index).map(|bits| decode(self.dtype.real(), bits));
            let is_close = (re - expected.re).abs() <= bound && (im - expected.im).abs() <= bound;
            if !is_close && first.is_none() {
                let got = c128::new(re, im);
                first = Some(format!("C{at:?} is {got}, expected {expected} within {bound:.1e}"));
            }
        });
        match (first, strays) {
            (Some(first), _) => Err(first),
            (None, 0) => Ok(()),
            (None, _) => Err(format!("changed {strays} elements outside the output")),
        }
    }
}

/// Which of the distinct [`LINES`] a row of A or a column of B is.
fn line(index: usize) -> usize {
    (hash(0, index) % LINES as u64) as usize
}
