//! However a call is cut into panels and threads, it gives the bits of plain integer arithmetic.

use std::ops::Range;

use crossgemm_api::backend::{Memory, Operand, Problem, Spec};
use crossgemm_api::{DType, Element, Error, ErrorKind, Layout, Result};
use crossgemm_reproducible::{Host, Lines, Partners, Plan, Slices, Stages, Sums};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// An int8 product by the definition, which declines a product with fewer than `least` rows.
#[derive(Default)]
struct Plain {
    least: usize,
    /// Forcing it keeps thin products from going without slices.
    kernel: &'static str,
}

fn offset(layout: Layout, [item, row, col]: [usize; 3]) -> usize {
    let strides = [layout.batch_stride(), layout.row_stride(), layout.col_stride()];
    [item, row, col].into_iter().zip(strides).map(|(index, stride)| index * stride as usize).sum()
}

fn positions(layout: Layout) -> impl Iterator<Item = [usize; 3]> {
    let (rows, cols) = (layout.rows(), layout.cols());
    (0..layout.batch() * rows * cols).map(move |i| [i / cols / rows, i / cols % rows, i % cols])
}

impl Host for Plain {
    fn multiply(&self, problem: &Problem) -> Result<&'static str> {
        if problem.m() < self.least {
            return Err(Error::unsupported("too few rows"));
        }
        let [a, b, c] = [problem.a(), problem.b(), problem.c()];
        for [item, row, col] in positions(c.layout()) {
            // SAFETY: a problem's operands are valid.
            unsafe {
                let slice = |x: Operand, at| i32::from(*x.ptr().add(offset(x.layout(), at)) as i8);
                let sum = c.ptr().cast::<i32>().add(offset(c.layout(), [item, row, col]));
                let old = if problem.beta() == 0.0 { 0 } else { *sum };
                let terms = (0..problem.k())
                    .map(|inner| slice(a, [item, row, inner]) * slice(b, [item, inner, col]));
                *sum = terms.fold(old, i32::strict_add);
            }
        }
        Ok("plain")
    }

    fn spread(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        std::thread::scope(|scope| {
            for _ in 0..threads.min(3) {
                scope.spawn(work);
            }
        });
    }
}

/// Runs a product with guards after its scratch memory.
fn run<T: Element>(
    data: [&mut [T]; 3],
    layouts: [Layout; 3],
    budget: usize,
    host: &Plain,
) -> Result<()> {
    let first = data.map(|data| data.as_mut_ptr().cast());
    let [a, b, c] =
        [0, 1, 2].map(|i| Operand::new(T::DTYPE, layouts[i]).at(first[i], Memory::Host));
    let plan =
        Plan::new(&Spec::from_operands(a, b, c)?.with_kernel(host.kernel), Memory::Host, budget)?;
    let bytes = plan.scratch_bytes();
    assert!(bytes <= budget + 2048, "{bytes} bytes of scratch for a budget of {budget}");
    let mut scratch = vec![0x5a_u8; bytes + 128];
    let start = scratch.as_ptr().align_offset(64);
    // SAFETY: the layouts lie within the slices, and the scratch memory is the plan's size.
    let outcome = unsafe { plan.run_on_host(scratch[start..].as_mut_ptr(), host) };
    assert!(scratch[start + bytes..].iter().all(|&byte| byte == 0x5a));
    outcome.map(drop)
}

/// The integers and shift of a line of moderate numbers.
fn quantise(line: impl Iterator<Item = f64> + Clone, width: i32) -> (Vec<i128>, i32) {
    let largest = line.clone().fold(0.0, |largest: f64, x| largest.max(x.abs()));
    let exponent = (largest.to_bits() >> 52) as i32 - 1022;
    let coarse =
        line.clone().filter(|&x| x != 0.0).map(|x| (x.abs() * 2f64.powi(8 - exponent)) as u64 + 1);
    let squares: u64 = coarse.map(|t| t * t).sum();
    let shift = 8 - exponent + width - (0..).find(|h| squares >> (2 * h) == 0).unwrap();
    (line.map(|x| (x * 2f64.powi(shift)).round_ties_even() as i128).collect(), shift)
}

fn check<T: Element + Into<f64>>(
    narrow: fn(f64) -> T,
    layouts: [Layout; 3],
    budget: usize,
    mut value: impl FnMut() -> f64,
) {
    let [mut a, mut b, mut c] =
        layouts.map(|layout| layout.span().unwrap().map(|_| narrow(value())).collect::<Vec<_>>());
    let mut sliced = c.clone();
    run([&mut a, &mut b, &mut c], layouts, budget, &Plain::default()).unwrap();
    let forced = Plain { least: 0, kernel: "plain" };
    run([&mut a, &mut b, &mut sliced], layouts, budget, &forced).unwrap();
    assert!(c.iter().zip(&sliced).all(|(&x, &y)| x.into() == y.into()));

    let width = if T::DTYPE == DType::F64 { 62 } else { 31 };
    let line = |data: &[T], layout: Layout, item: usize, index: usize| {
        let at = |inner| offset(layout, [item % layout.batch(), index, inner]);
        quantise((0..layout.cols()).map(|inner| data[at(inner)].into()), width)
    };
    for [item, row, col] in positions(layouts[2]) {
        let (left, right) = (line(&a, layouts[0], item, row), line(&b, layouts[1].t(), item, col));
        let sum: i128 = left.0.iter().zip(&right.0).map(|(x, y)| x * y).sum();
        let wanted: f64 = narrow(sum as f64 * 2f64.powi(-left.1 - right.1)).into();
        assert_eq!(c[offset(layouts[2], [item, row, col])].into(), wanted, "{item} {row} {col}");
    }
}

fn layout([batch, rows, cols]: [usize; 3], by_rows: bool) -> Layout {
    if by_rows { Layout::row_major(rows, cols) } else { Layout::col_major(rows, cols) }
        .stacked(batch)
}

proptest! {
    #![proptest_config(Config {
        cases: 48, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn any_budget_and_layout_give_the_same_bits(
        (m, n, k) in prop_oneof![(1..40usize, 1..40usize, 1..40usize), (1..4usize, 250..300usize, 1..20usize), (1..4usize, 1..20usize, 200..600usize)],
        batches in prop::sample::select(&[[1, 1], [3, 3], [3, 1], [1, 3]][..]),
        by_rows: [bool; 3],
        double: bool,
        budget in (10..22u32).prop_map(|power| 1usize << power),
        mut state: u64,
    ) {
        let shapes = [[batches[0], m, k], [batches[1], k, n], [batches[0].max(batches[1]), m, n]];
        let layouts = [0, 1, 2].map(|i| layout(shapes[i], by_rows[i]));
        let value = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            state as i64 as f64 / 2f64.powi((state >> 20) as i32 & 31)
        };
        if double { check(|x| x, layouts, budget, value) } else { check(|x| x as f32, layouts, budget, value) }
    }
}

#[test]
fn sums_that_would_overflow_are_reduced_on_the_way() {
    // The integers are 2²¹ + 128, so every slice to the modulus 256 is -128.
    let k = 400_000;
    let layouts = [[1, 1, k], [1, k, 1], [1, 1, 1]].map(|shape| layout(shape, true));
    for budget in [1 << 16, 1 << 30] {
        check(|x| x as f32, layouts, budget, || 2_097_280.0);
    }
}

/// Notes the items of each panel, and computes nothing.
struct Panels(Vec<Range<usize>>);

impl Stages for Panels {
    unsafe fn measure(&mut self, _: &Lines) -> Result<()> {
        Ok(())
    }

    unsafe fn slice(&mut self, _: &Lines, _: &Slices) -> Result<()> {
        Ok(())
    }

    unsafe fn multiply(&mut self, _: &Spec) -> Result<&'static str> {
        Ok("")
    }

    unsafe fn reduce(&mut self, _: &[Lines; 2], _: &Sums) -> Result<()> {
        Ok(())
    }

    unsafe fn dots(&mut self, _: &[Lines; 2], _: Partners, _: &Sums) -> Result<()> {
        Ok(())
    }

    unsafe fn combine(&mut self, lines: &[Lines; 2], _: &Sums) -> Result<()> {
        self.0.push(lines[0].items.clone());
        Ok(())
    }
}

fn two_batch_axes() -> Spec<'static> {
    let matrix = Operand::new(DType::F32, layout([3, 16, 16], true).outer_batched(2, 1000));
    Spec::from_operands(matrix, matrix, matrix).unwrap()
}

#[test]
fn only_the_hosts_panels_span_both_batch_axes() {
    let panels = |memory, budget| {
        let (plan, mut panels) =
            (Plan::new(&two_batch_axes(), memory, budget).unwrap(), Panels(Vec::new()));
        assert_eq!(plan.epilogue().c.at([4, 0, 0]).addr(), 4 * (1000 + 256));
        // SAFETY: these stages touch no memory.
        unsafe { plan.run(std::ptr::null_mut(), &mut panels) }.unwrap();
        panels.0
    };
    assert_eq!(panels(Memory::Host, 1 << 20), [Range { start: 0, end: 6 }]);
    assert_eq!(panels(Memory::Device, 1 << 20), [0..3, 3..6]);
    assert_eq!(panels(Memory::Device, 30_000), [0..2, 2..3, 3..5, 5..6]);
}

#[test]
fn an_operand_that_the_stages_do_not_know_is_declined() {
    let spec = two_batch_axes().with_residual(two_batch_axes().c()).unwrap();
    let error = Plan::new(&spec, Memory::Host, 1 << 20).unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("Residual"));
}

#[test]
fn a_product_is_declined_only_while_c_is_untouched() {
    let layouts = [[1, 9, 16], [1, 16, 4], [1, 9, 4]].map(|shape| layout(shape, true));
    let attempt = |least| {
        let mut c = [7f32; 36];
        let data = [&mut [1f32; 144][..], &mut [1f32; 64][..], &mut c[..]];
        (run(data, layouts, 2000, &Plain { least, kernel: "plain" }).unwrap_err().kind(), c[0])
    };
    assert_eq!(attempt(6), (ErrorKind::Unsupported, 7.0));
    assert_eq!(attempt(5), (ErrorKind::Device, 16.0));
}
