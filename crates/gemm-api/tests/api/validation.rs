//! What a product is refused for, and what a back end may then rely on.

use crossgemm_api::ErrorKind::{InvalidInput, Overlap};
use crossgemm_api::{
    Activation, DType, Element, Layout, MatMut, MatRef, Matrix, Product, Result, bf16, f16,
};
use proptest::prelude::*;

use crate::views::{offsets, small_layout};
use crate::{assert_fails, mock, seeded};

fn zeros<T: Element>([batch, rows, cols]: [usize; 3]) -> Matrix<T> {
    Matrix::batch_zeros(batch, rows, cols).unwrap()
}

fn shapes(a: [usize; 3], b: [usize; 3], c: [usize; 3]) -> Result<()> {
    Product::new(&zeros::<f32>(a), &zeros::<f32>(b), &mut zeros::<f32>(c)).spec().map(drop)
}

fn types<A: Element, B: Element, C: Element>() -> Result<()> {
    let one = [1, 1, 1];
    Product::new(&zeros::<A>(one), &zeros::<B>(one), &mut zeros::<C>(one)).spec().map(drop)
}

#[test]
fn shapes_must_fit() {
    shapes([1, 2, 3], [5, 3, 4], [5, 2, 4]).unwrap();
    let words = "A has 3 columns but B has 4 rows";
    assert_fails(shapes([1, 2, 3], [1, 4, 5], [1, 2, 5]), InvalidInput, words);
    assert_fails(shapes([2, 2, 3], [3, 3, 4], [3, 2, 4]), InvalidInput, "batches differ");
    assert_fails(shapes([1, 2, 3], [1, 3, 4], [1, 4, 2]), InvalidInput, "output of 4×2");
    assert_fails(shapes([2, 2, 3], [1, 3, 4], [1, 2, 4]), InvalidInput, "output of 2×4");
}

#[test]
fn types_must_fit() {
    types::<bf16, bf16, f32>().and(types::<i8, i8, i32>()).unwrap();
    assert_fails(types::<f16, bf16, f32>(), InvalidInput, "A holds f16 but B holds bf16");
    assert_fails(types::<f32, f32, f64>(), InvalidInput, "not f64");
    assert_fails(types::<f64, f64, f32>(), InvalidInput, "not f32");
    assert_fails(types::<i8, i8, i8>(), InvalidInput, "give i32 output");
    assert_fails(types::<i32, i32, i32>(), InvalidInput, "must be i8");
}

#[test]
fn int8_is_refused_where_it_could_overflow_or_round() {
    let check = |k, edit: fn(Product) -> Product| {
        let (a, mut c) = (zeros::<i8>([1, 1, k]), zeros::<i32>([1, 1, 1]));
        edit(Product::new(&a, a.t(), &mut c)).spec().map(drop)
    };
    check((1 << 17) - 1, |product| product.beta(1.0)).unwrap();
    assert_fails(check(1 << 17, |product| product), InvalidInput, "could overflow i32");
    assert_fails(check(1, |product| product.alpha(2.0)), InvalidInput, "0 or 1");
    assert_fails(check(1, |product| product.beta(f64::NAN)), InvalidInput, "0 or 1");
    assert_fails(check(1, |p| p.activation(Activation::Relu)), InvalidInput, "no activation");
}

#[test]
fn a_bias_is_a_vector_of_n_either_way_up() {
    fn check<T: Element>(shape: [usize; 3]) -> Result<Layout> {
        let (a, bias, mut c) =
            (zeros::<f32>([1, 3, 3]), zeros::<T>(shape), zeros::<f32>([1, 3, 3]));
        Ok(Product::new(&a, &a, &mut c).bias(&bias).spec()?.bias().unwrap().layout())
    }
    assert_eq!(check::<f16>([1, 1, 3]).unwrap(), check::<f32>([1, 3, 1]).unwrap());
    assert_fails(check::<f32>([1, 1, 2]), InvalidInput, "has 3 columns");
    assert_fails(check::<f32>([1, 3, 3]), InvalidInput, "the bias is 3×3");
    assert_fails(check::<f32>([1, 4, 6]), InvalidInput, "the bias is 4×6");
    assert_fails(check::<f32>([1, 5, 1]), InvalidInput, "the bias is 5×1");
    assert_fails(check::<f32>([2, 3, 1]), InvalidInput, "the bias is 2×3×1");
    assert_fails(check::<f64>([1, 1, 3]), InvalidInput, "bias of f64");
}

#[test]
fn a_back_end_sees_one_form_of_each_call() {
    let a = MatRef::new(&[1f32, 2.], Layout::strided(1, 2, -77, 1).batched(1, 99)).unwrap();
    let mut c = zeros::<f32>([4, 1, 1]);
    let spec = Product::new(a, a.t(), &mut c).spec().unwrap();
    assert_eq!(spec.a().layout(), Layout::row_major(1, 2).batched(4, 0));
    assert_eq!(spec.b().layout(), Layout::row_major(2, 1).batched(4, 0));
    assert_eq!(Product::new(a, a.t(), &mut c).alpha(-0.0).spec().unwrap().k(), 0);
    let empty = a.slice_cols(0..0).unwrap();
    let spec = Product::new(empty, empty.t(), &mut c).alpha(f64::NAN).spec().unwrap();
    assert_eq!(spec.alpha(), 0.0);
}

/// Validates A·B into C, where A and C are raw views of one array and B is apart.
fn aliased(a: (usize, Layout), c: (usize, Layout)) -> Result<()> {
    let mut data = [0f32; 300];
    let (base, b) = (data.as_mut_ptr(), zeros::<f32>([1, a.1.cols(), c.1.cols()]));
    // SAFETY: the callers' views lie within `data`, and nothing is computed.
    let (a, c) = unsafe {
        let a = MatRef::from_raw(base.add(a.0).cast(), DType::F32, a.1, None)?;
        (a, MatMut::from_raw(base.add(c.0).cast(), DType::F32, c.1, None)?)
    };
    Product::new(a, &b, c).spec().map(drop)
}

#[test]
fn an_output_that_is_an_input_is_refused_but_blocks_of_one_array_are_not() {
    let block = Layout::strided(4, 4, 10, 1);
    assert_fails(aliased((0, block), (0, block)), Overlap, "may overlap A");
    assert_fails(aliased((0, block), (13, block)), Overlap, "may overlap A");
    aliased((0, block), (4, block)).unwrap();
    aliased((6, block.t()), (11, block)).unwrap();
}

#[test]
fn overlap_is_found_between_a_resident_matrix_and_its_host_address() {
    let x = mock::fresh(false).zeros::<f32>(2, 2).unwrap();
    // SAFETY: the device keeps the matrix in host memory, and nothing is computed.
    let c = unsafe { MatMut::from_raw(x.as_ptr(), DType::F32, x.layout(), None) }.unwrap();
    assert_fails(Product::new(&x, &x, c).spec(), Overlap, "may overlap A");
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn no_overlap_is_missed(
        a in small_layout(), (a_first, c_first) in (130usize..150, 130usize..150),
        (n, item, row, col) in (1usize..4, -30isize..30, -14isize..15, -4isize..5),
    ) {
        let c = Layout::strided(a.rows(), n, row, col).batched(a.batch(), item);
        if aliased((a_first, a), (c_first, c)).is_ok() {
            let inputs = offsets(a, a_first);
            prop_assert!(offsets(c, c_first).iter().all(|offset| !inputs.contains(offset)));
        }
    }
}
