//! Tiny products take a way of their own through `Gemm`, which must change nothing but their time.

use crossgemm::ErrorKind::{InvalidInput, Overlap};
use crossgemm::{
    Activation, DType, Device, Element, Gemm, Layout, MatMut, MatRef, Matrix, Precision, Product,
    f16,
};

/// The CPU multiplies TF32 as it does f32, and `Device::execute` has no short cut for it.
fn general_way() -> Device {
    Gemm::on("cpu").unwrap().precision(Precision::Tf32).device().unwrap()
}

#[test]
fn they_give_the_bits_that_the_device_does() {
    let device = general_way();
    let values: Vec<f32> = (0..(1 << 18) + 2).map(|i| (i as f32).sin()).collect();
    let options: [fn(Product) -> Product; 6] = [
        |p| p,
        |p| p.alpha(-0.3).beta(0.7),
        |p| p.alpha(0.0).beta(2.0),
        |p| p.activation(Activation::Silu),
        |p| p.precision(Precision::Reproducible),
        |p| p.kernel("portable"),
    ];
    let cubes = [[1, 1, 1], [2, 2, 2], [8, 8, 8], [3, 33, 35], [7, 13, 5], [64, 64, 64]];
    let thin = [[65, 2, 1], [1, 70, 9], [4, 1, 377], [8, 4, 245], [1, 1, 4096], [1, 1, 4097]];
    let vectors = [[2, 1, 4096], [1, 1, 30_000], [1, 150, 200], [5000, 1, 6]];
    let at_the_limit = [[2, 2, 4096], [2, 2, 4097], [1, 1, 1 << 18], [1, 1, (1 << 18) + 1]];
    for [m, n, k] in cubes.into_iter().chain(thin).chain(vectors).chain(at_the_limit) {
        for (form, option) in (0..8).flat_map(|form| options.map(|option| (form, option))) {
            let layout = |bit: u8, rows, cols| match form >> bit & 1 {
                0 => Layout::row_major(rows, cols),
                _ => Layout::col_major(rows, cols),
            };
            let a = MatRef::new(&values, layout(0, m, k)).unwrap();
            let b = MatRef::new(&values[1..], layout(1, k, n)).unwrap();
            let [through_gemm, through_device] = [true, false].map(|through_gemm| {
                let mut c = values.clone();
                let product =
                    option(Product::new(a, b, MatMut::new(&mut c, layout(2, m, n)).unwrap()));
                let report = if through_gemm {
                    Gemm::auto().execute(product)
                } else {
                    device.execute(product)
                };
                (report.map(|report| (report.device(), report.kernel())).unwrap(), c)
            });
            assert!(through_gemm == through_device, "{m}×{n}×{k}, form {form}");
        }
    }
}

#[test]
fn so_do_batches_and_biases() {
    let device = general_way();
    let values: Vec<f32> = (0..999).map(|i| (i as f32).sin()).collect();
    let bias = MatRef::at_offset(&values, 50, Layout::strided(1, 7, 0, -3)).unwrap();
    for batches in [[1, 1, 1], [3, 3, 3], [1, 3, 3], [3, 1, 3], [0, 0, 0]] {
        for (stride, has_bias) in [(40, false), (40, true), (0, true), (-40, true)] {
            let input = |layout: Layout, batch| {
                MatRef::at_offset(&values, 99, layout.batched(batch, stride)).unwrap()
            };
            let a = input(Layout::row_major(5, 4), batches[0]);
            let b = input(Layout::col_major(4, 7), batches[1]);
            let [through_gemm, through_device] = [true, false].map(|through_gemm| {
                let (mut c, layout) = (values.clone(), Layout::row_major(5, 7).stacked(batches[2]));
                let product = Product::new(a, b, MatMut::new(&mut c, layout).unwrap()).beta(0.5);
                let product = if has_bias { product.bias(bias) } else { product };
                let report = match through_gemm {
                    true => Gemm::from(device).execute(product),
                    false => device.execute(product),
                };
                (report.unwrap().kernel(), c)
            });
            assert!(through_gemm == through_device, "{batches:?}, {stride}, {has_bias}");
        }
    }
}

#[test]
fn a_bias_or_a_later_item_may_not_overlap_the_output() {
    let (mut memory, layout) = ([0f32; 28], Layout::row_major(2, 2).stacked(2));
    let start = memory.as_mut_ptr();
    let at = |offset| start.wrapping_add(offset).cast();
    for (a_offset, bias_offset) in [(0, 26), (14, 0)] {
        // SAFETY: every view is within `memory`, and the product is refused before it writes.
        let product = unsafe {
            let input = |offset, layout| MatRef::from_raw(at(offset), DType::F32, layout, None);
            let c = MatMut::from_raw(at(20), DType::F32, layout, None).unwrap();
            Product::new(input(a_offset, layout).unwrap(), input(0, layout).unwrap(), c)
                .bias(input(bias_offset, Layout::row_major(1, 2)).unwrap())
        };
        assert_eq!(Gemm::auto().execute(product).unwrap_err().kind(), Overlap);
    }
}

#[test]
fn they_are_refused_as_any_other() {
    let zeros = |rows, cols| Matrix::<f32>::zeros(rows, cols).unwrap();
    let (gemm, square) = (Gemm::auto(), zeros(4, 4));
    let batch = |items| Matrix::<f32>::batch_zeros(items, 4, 4).unwrap();
    let wide_bias = Matrix::<f64>::zeros(1, 4).unwrap();
    let bytes = Matrix::<i8>::zeros(4, 4).unwrap();
    let refusals = [
        gemm.execute(Product::new(&bytes, &bytes, &mut bytes.clone())),
        gemm.execute(Product::new(&bytes, &bytes, &mut zeros(4, 4))),
        gemm.execute(Product::new(&batch(2), &batch(3), &mut batch(3))),
        gemm.execute(Product::new(&batch(2), &batch(2), &mut zeros(4, 4))),
        gemm.execute(Product::new(&square, &square, &mut zeros(4, 4)).bias(&zeros(1, 3))),
        gemm.execute(Product::new(&square, &square, &mut zeros(4, 4)).bias(&wide_bias)),
        gemm.execute(Product::new(&square, &zeros(5, 4), &mut zeros(4, 4))),
        gemm.execute(Product::new(&square, &square, &mut zeros(3, 4))),
        gemm.execute(Product::new(&square, &square, &mut zeros(4, 3))),
        gemm.execute(Product::new(&square, &Matrix::<f64>::zeros(4, 4).unwrap(), &mut zeros(4, 4))),
        gemm.execute(Product::new(&square, &square, &mut Matrix::<f64>::zeros(4, 4).unwrap())),
    ];
    for refusal in refusals {
        assert_eq!(refusal.unwrap_err().kind(), InvalidInput);
    }
}

#[test]
fn so_do_those_that_write_their_accumulators() {
    fn check<T: Element, C: Element + PartialEq>(from: fn(i8) -> T) {
        let values = Vec::from_iter((0..99).map(|i| from((i * 37 % 255 - 127) as i8)));
        let a = MatRef::new(&values, Layout::row_major(5, 9)).unwrap();
        let b = MatRef::new(&values, Layout::col_major(9, 7)).unwrap();
        let mut expected = Matrix::<C>::zeros(5, 7).unwrap();
        general_way().execute(Product::new(a, b, &mut expected)).unwrap();
        assert!(Gemm::auto().run_as::<T, C>(a, b).unwrap().as_slice() == expected.as_slice());
    }
    check::<i8, i32>(|x| x);
    check::<f16, f32>(|x| f16::from_f32(f32::from(x) / 7.0));
}
