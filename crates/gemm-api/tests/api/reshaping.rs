//! Parts and folds of a call, and the gate, as a back end that records its calls sees them.

use std::cell::RefCell;

use crossgemm_api::backend::{
    Backend, Engine, Estimate, Features, Memory, Operand, Problem, Role, Spec,
};
use crossgemm_api::{
    Activation, DType, Device, Error, ErrorKind, Facts, Layout, Library, MatMut, MatRef, Precision,
    Product, Result,
};
use proptest::prelude::*;

use crate::{assert_fails, seeded};

thread_local! {
    /// The extent of each call, and the terms of all.
    static SEEN: RefCell<(Vec<[usize; 4]>, Vec<Term>)> = RefCell::default();
}

/// For one element of C, the address of what each operand brings to it.
type Term = Vec<usize>;

fn terms(spec: &Spec) -> Vec<Term> {
    let extent = spec.extent();
    let term = |index: usize| {
        let at = [0, 1, 2, 3].map(|axis| index / extent[axis + 1..].iter().product::<usize>());
        let [outer, item, row, col] = [0, 1, 2, 3].map(|axis| (at[axis] % extent[axis]) as isize);
        let address = |(role, operand): (Role, Operand)| {
            let (layout, last) = (operand.layout(), spec.k() as isize - 1);
            let (row, col) = match role {
                Role::A => (row, last),
                Role::B => (last, col),
                Role::Bias => (0, col),
                _ => (row, col),
            };
            let offset = outer * layout.outer_stride()
                + item * layout.batch_stride()
                + row * layout.row_stride()
                + col * layout.col_stride();
            operand.ptr().addr().wrapping_add_signed(4 * offset)
        };
        spec.operands().map(address).collect()
    };
    (0..extent.iter().product()).map(term).collect()
}

/// Declares `FEATURES`. Device 1 takes only a C by rows, and device 2 only one call.
struct Recorder<const FEATURES: u64>(u32);

impl<const FEATURES: u64> Backend for Recorder<FEATURES> {
    const NAME: &'static str = "recorder";
    const VERSION: &'static str = "0";
    const FEATURES: Features = Features::from_bits_retain(FEATURES);
    type Engine = Self;

    fn device_count() -> Result<u32> {
        Ok(3)
    }

    fn open(ordinal: u32) -> Result<Self> {
        Ok(Self(ordinal))
    }

    fn plan(_: Option<&str>, spec: &Spec) -> Result<Facts> {
        Ok(Facts::new().with("outer_batch", spec.outer_batch()))
    }
}

impl<const FEATURES: u64> Engine for Recorder<FEATURES> {
    fn gemm(&self, problem: &Problem) -> Result<&'static str> {
        SEEN.with_borrow_mut(|(extents, seen)| {
            let by_rows = problem.c().layout().col_stride() == 1;
            if [false, !by_rows, !extents.is_empty()][self.0 as usize] {
                return Err(Error::unsupported("not this one"));
            }
            extents.push(problem.extent());
            seen.extend(terms(problem));
            Ok("recorder")
        })
    }

    fn estimate(&self, spec: &Spec) -> Result<Estimate> {
        Ok(Estimate::new(spec.flops() + 0.5))
    }
}

fn old(ordinal: usize) -> Device {
    Library::built_in::<Recorder<0>>().unwrap().device(ordinal).unwrap()
}

fn new() -> Device {
    Library::built_in::<Recorder<{ Features::all().bits() }>>().unwrap().device(0).unwrap()
}

/// The extents that `device` is given, after a check that they make the same terms as the call.
fn calls(device: Device, [a, b, c]: [Layout; 3], bias: bool) -> Result<Vec<[usize; 4]>> {
    let (input, mut output) = ([0f32; 4000], [0f32; 4000]);
    let view = |layout| MatRef::at_offset(&input, 2000, layout);
    let mut product = Product::new(view(a)?, view(b)?, MatMut::at_offset(&mut output, 2000, c)?);
    if bias {
        product = product.bias(view(Layout::row_major(1, c.cols()))?);
    }
    let mut wanted = terms(&product.spec()?);
    SEEN.take();
    device.execute(product)?;
    let (extents, mut seen) = SEEN.take();
    wanted.sort();
    seen.sort();
    assert_eq!(seen, wanted);
    Ok(extents)
}

fn dense([outer, batch, rows, cols]: [usize; 4]) -> Layout {
    Layout::row_major(rows, cols).stacked(batch).outer_batched(outer, (batch * rows * cols) as _)
}

/// 5 sequences of 3 heads, which lie side by side within each row.
fn heads() -> [Layout; 3] {
    [Layout::strided(2, 2, 6, 1).batched(3, 2).outer_batched(5, 12); 3]
}

#[test]
fn broadcast_batches_become_one_product() {
    for (shapes, folded) in [
        ([[1, 1, 6, 4], [1, 5, 4, 1], [1, 5, 6, 1]], [1, 1, 6, 5]),
        ([[2, 5, 3, 4], [1, 1, 4, 6], [2, 5, 3, 6]], [1, 1, 30, 6]),
        ([[7, 5, 1, 4], [1, 5, 4, 6], [7, 5, 1, 6]], [1, 5, 7, 6]),
        ([[2, 5, 3, 4], [2, 1, 4, 6], [2, 5, 3, 6]], [1, 2, 15, 6]),
        ([[2, 5, 3, 4], [2, 5, 4, 6], [2, 5, 3, 6]], [1, 10, 3, 6]),
        ([[7, 1, 1, 4], [1, 5, 4, 1], [7, 5, 1, 1]], [1, 1, 7, 5]),
    ] {
        assert_eq!(calls(old(0), shapes.map(dense), true).unwrap(), [folded]);
    }
}

#[test]
fn a_back_end_that_declines_the_fold_gets_the_batch() {
    let layouts = [[1, 1, 6, 4], [1, 5, 4, 1], [1, 5, 6, 1]].map(dense);
    assert_eq!(calls(old(1), layouts, false).unwrap(), [[1, 5, 6, 1]]);
}

#[test]
fn two_axes_are_one_call_only_where_they_are_declared() {
    assert_eq!(calls(new(), heads(), false).unwrap(), [[5, 3, 2, 2]]);
    assert_eq!(calls(old(0), heads(), false).unwrap(), [[1, 5, 2, 2]; 3]);
    // C is no longer untouched once the first call of the loop has run.
    assert_fails(calls(old(2), heads(), false), ErrorKind::Device, "not this one");

    let [a, b, c] = heads().map(|layout| Operand::new(DType::F32, layout));
    let spec = Spec::from_operands(a, b, c).unwrap();
    assert_eq!(new().estimate(&spec).unwrap().seconds(), 240.5);
    assert_eq!(old(0).estimate(&spec).unwrap().seconds(), 241.5);
    let plan = Facts::new().with("outer_batch", 1).with("calls", 3);
    assert_eq!(old(0).library().plan(None, &spec).unwrap(), plan);
}

#[test]
fn an_engine_is_never_handed_two_axes_directly() {
    let (input, mut output, [layout, ..]) = ([0f32; 60], [0f32; 60], heads());
    let (a, c) = (MatRef::new(&input, layout).unwrap(), MatMut::new(&mut output, layout).unwrap());
    assert_fails(Product::new(a, a, c).into_problem(), ErrorKind::InvalidInput, "`outer_batch`");
}

/// An operand of `shape` whose axes are nested in any order and direction, with or without gaps.
fn arranged(shape: [usize; 4]) -> impl Strategy<Value = Layout> {
    let steps = prop::array::uniform4(prop::sample::select(&[1, 1, 1, 1, 1, 1, -1, 2]));
    (Just([0, 1, 2, 3]).prop_shuffle(), any::<bool>(), steps).prop_map(
        move |(order, usual, steps)| {
            let (mut strides, mut next) = ([0isize; 4], 1);
            for axis in if usual { [3, 2, 1, 0] } else { order } {
                strides[axis] = next * steps[axis];
                next = strides[axis].abs() * shape[axis] as isize;
            }
            let one = Layout::strided(shape[2], shape[3], strides[2], strides[3]);
            one.batched(shape[1], strides[1]).outer_batched(shape[0], strides[0])
        },
    )
}

fn any_product() -> impl Strategy<Value = [Layout; 3]> {
    (prop::array::uniform5(1usize..4), any::<[bool; 4]>()).prop_flat_map(|(sides, shared)| {
        let [outer, batch, m, n, k] = sides;
        let own = |at: usize, len| if shared[at] { 1 } else { len };
        let (a, b) = ([own(0, outer), own(1, batch), m, k], [own(2, outer), own(3, batch), k, n]);
        [a, b, [outer, batch, m, n]].map(arranged)
    })
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn folds_and_loops_keep_every_term(layouts in any_product(), bias: bool) {
        calls(new(), layouts, bias).unwrap();
        prop_assert!(calls(old(0), layouts, bias).unwrap().iter().all(|extent| extent[0] == 1));
    }

    #[test]
    fn two_parts_make_the_whole(layouts in any_product(), axis in 0usize..4, at in 0usize..4) {
        let operand = |layout| Operand::new(DType::F32, layout).at(4096 as _, Memory::Host);
        let [a, b, c] = layouts.map(operand);
        let spec = Spec::from_operands(a, b, c).unwrap().with_scalars(2.0, 3.0).with_threads(4);
        let spec = spec.with_activation(Activation::Silu).with_precision(Precision::Tf32);
        let spec = spec.with_bias(operand(Layout::strided(1, spec.n(), 0, -3))).unwrap();
        let spec = spec.with_kernel("forced").with_stream(5);
        let options = |it: &Spec| {
            let forced = it.kernel().map(str::to_owned);
            (it.alpha(), it.beta(), it.threads(), it.activation(), it.precision(), forced, it.stream())
        };
        let (len, mut seen, mut wanted) = (spec.extent()[axis], Vec::new(), terms(&spec));
        for range in [0..at.min(len), at.min(len)..len] {
            let mut ranges = spec.extent().map(|len| 0..len);
            ranges[axis] = range;
            let part = spec.part(ranges);
            prop_assert_eq!(options(&part), options(&spec));
            seen.extend(terms(&part));
        }
        seen.sort();
        wanted.sort();
        prop_assert_eq!(seen, wanted);
    }
}
