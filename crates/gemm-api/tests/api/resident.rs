//! Resident matrices, weights and streams, on a device that runs nothing until it must.

use std::sync::LazyLock;

use crossgemm_api::ErrorKind::{InvalidInput, OutOfMemory, Overlap, Unsupported};
use crossgemm_api::{DType, Device, DeviceMatrix, Layout, MatMut, MatRef, Matrix, Product, Stream};
use proptest::prelude::*;

use crate::mock::{count, fresh};
use crate::views::{offsets, small_layout};
use crate::{assert_fails, seeded};

fn matrix<const N: usize>(rows: usize, data: [f32; N]) -> Matrix<f32> {
    Matrix::from_vec(rows, N / rows, data.to_vec()).unwrap()
}

fn scalar(device: Device, value: f32) -> DeviceMatrix<f32> {
    device.upload(&matrix(1, [value])).unwrap()
}

fn value(matrix: &DeviceMatrix<f32>) -> f32 {
    matrix.download().unwrap().as_slice()[0]
}

fn queue(stream: &Stream, a: &DeviceMatrix<f32>, b: &DeviceMatrix<f32>, c: &mut DeviceMatrix<f32>) {
    let report = stream.device().execute(Product::new(a, b, c).stream(stream)).unwrap();
    assert_eq!(report.kernel(), "queued");
}

static DEVICES: LazyLock<[Device; 2]> = LazyLock::new(|| [false, true].map(fresh));

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn any_view_survives_the_round_trip(layout in small_layout(), device in 0usize..2) {
        let data: Vec<f32> = (0..220).map(|index| index as f32).collect();
        let offsets = offsets(layout, 110);
        let view = MatRef::at_offset(&data, 110, layout).unwrap();
        let resident = DEVICES[device].upload(view).unwrap();
        let wanted: Vec<_> = offsets.iter().map(|&offset| offset as f32).collect();
        prop_assert_eq!(resident.download().unwrap().into_vec(), wanted);

        let mut back = vec![-1f32; 220];
        if let Ok(target) = MatMut::at_offset(&mut back, 110, layout) {
            resident.copy_to(target).unwrap();
            for (index, got) in (0..).zip(back) {
                prop_assert_eq!(got, if offsets.contains(&index) { index as f32 } else { -1.0 });
            }
        }
    }
}

#[test]
fn large_strided_views_are_copied_in_a_few_pieces() {
    let device = fresh(true);
    let data: Vec<f32> = (0..5_000_000).map(|index| index as f32).collect();
    for layout in [Layout::strided(4999, 999, 1000, 1), Layout::strided(2, 2_400_000, 2_500_000, 1)]
    {
        let before = count(device, "copies");
        let resident = device.upload(MatRef::new(&data, layout).unwrap()).unwrap();
        let mut back = vec![-1f32; data.len()];
        resident.copy_to(MatMut::new(&mut back, layout).unwrap()).unwrap();
        assert!(count(device, "copies") - before <= 6);
        let right = back.iter().zip(&data).filter(|(got, wanted)| got == wanted).count();
        assert_eq!(right, layout.rows() * layout.cols());
    }
}

#[test]
fn copies_need_the_same_shape_and_a_host_matrix() {
    let device = fresh(true);
    let (mut x, other) = (scalar(device, 1.0), scalar(device, 2.0));
    assert_fails(x.copy_from(&matrix(1, [1.0, 2.0])), InvalidInput, "1×2 f32 matrix into a 1×1");
    assert_fails(x.copy_to(&mut matrix(1, [1.0, 2.0])), InvalidInput, "1×1 f32 matrix into a 1×2");
    assert_fails(x.copy_from(&other), InvalidInput, "must be in host memory");
    assert_fails(other.copy_to(&mut x), InvalidInput, "must be in host memory");
    assert_fails(x.view_as(1, Layout::row_major(1, 1)), InvalidInput, "outside its 1 elements");
}

#[test]
fn a_device_that_cannot_copy_gets_the_copy_through_the_host_and_in_order() {
    let device = fresh(true);
    let (three, mut nine) = (scalar(device, 3.0), scalar(device, 0.0));
    let (mut row, stream) =
        (device.upload(&matrix(1, [1.0; 3])).unwrap(), device.stream().unwrap());
    queue(&stream, &three, &three, &mut nine);
    stream.copy(&nine, row.view_mut().slice_cols(1..2).unwrap()).unwrap();
    assert_eq!(row.download().unwrap().as_slice(), [1.0, 9.0, 1.0]);
}

#[test]
fn rows_that_lie_far_apart_are_copied_without_the_gaps() {
    let device = fresh(true);
    let mut cache = device.batch_zeros::<f32>(4, 1 << 16, 2).unwrap();
    let rows = Matrix::batch_from_vec(4, 1, 2, (1..9).map(|it| it as f32).collect()).unwrap();
    device.copy(&rows, cache.view_mut().slice_rows(7..8).unwrap()).unwrap();
    assert_eq!(count(device, "copies"), 4);
    let all = cache.download().unwrap().into_vec().into_iter().enumerate();
    let wanted = (0..8).map(|at| (((at / 2) << 17) + 14 + at % 2, at as f32 + 1.0));
    assert!(all.filter(|(_, value)| *value != 0.0).eq(wanted));
}

#[test]
fn a_copy_refuses_what_does_not_fit() {
    let (device, other) = (fresh(true), fresh(true));
    let (one, mut x) = (matrix(1, [1.0]), scalar(device, 1.0));
    assert_fails(device.copy(&matrix(2, [1.0; 2]), &mut x), InvalidInput, "2×1 f32 matrix into");
    assert_fails(device.copy(&scalar(other, 1.0), &mut x), InvalidInput, &format!("on {other}"));
    let weights = device.pack(&one).unwrap();
    assert_fails(device.copy(&weights, &mut x), InvalidInput, "packed weights cannot be copied");
    let (address, layout) = (x.as_ptr(), x.layout());
    // SAFETY: the matrix is alive, and each copy is refused.
    let raw = unsafe { MatRef::from_raw(address, DType::F32, layout, Some(device)) }.unwrap();
    assert_fails(device.copy(raw, x.view_mut().erase()), Overlap, "may overlap the source");
    let mut y = scalar(device, 0.0);
    assert_fails(device.copy(raw, y.view_mut().erase()), Unsupported, "own device address");
}

#[test]
fn exhausted_memory_is_an_error_and_nothing_leaks() {
    let device = fresh(true);
    assert_fails(device.zeros::<f32>(1 << 13, 1 << 13), OutOfMemory, "only 64 MiB here");
    assert_fails(device.zeros::<f64>(1 << 40, 1 << 40), OutOfMemory, "out of memory");
    assert_fails(fresh(false).zeros::<f64>(1 << 28, 1 << 28), OutOfMemory, "out of memory");
    let x = scalar(device, 1.0);
    assert!(device.upload(&x).is_err());
    assert_eq!(count(device, "buffers"), 1);
    drop(x);
    assert_eq!(count(device, "buffers"), 0);
}

#[test]
fn the_warm_path_on_one_stream_never_waits() {
    let device = fresh(true);
    let stream = device.stream().unwrap();
    let (two, mut x, mut y) = (scalar(device, 2.0), scalar(device, 1.0), scalar(device, 0.0));
    for _ in 0..10 {
        queue(&stream, &x, &two, &mut y);
        std::mem::swap(&mut x, &mut y);
    }
    assert_eq!(count(device, "waits"), 0);
    assert_eq!(value(&x), 1024.0);
}

#[test]
fn streams_that_only_share_inputs_never_wait() {
    let device = fresh(true);
    let (three, mut outputs) = (scalar(device, 3.0), [0.0; 2].map(|zero| scalar(device, zero)));
    let streams = [(); 2].map(|()| device.stream().unwrap());
    (0..6).for_each(|turn| queue(&streams[turn % 2], &three, &three, &mut outputs[turn % 2]));
    assert_eq!(count(device, "waits"), 0);
    assert_eq!(outputs.each_ref().map(value), [9.0; 2]);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn work_on_any_streams_gives_the_result_of_program_order(
        steps in prop::collection::vec((0usize..4, 0usize..4, 1usize..4, 0usize..3), 1..12),
    ) {
        static DEVICE: LazyLock<Device> = LazyLock::new(|| fresh(true));
        let device = *DEVICE;
        let streams = [(); 3].map(|()| device.stream().unwrap());
        let mut wanted = [1f32, 11., 13., 17.];
        let mut registers = wanted.map(|value| scalar(device, value));
        let factors = [2.0, 3.0, 5.0].map(|value| (value, scalar(device, value)));
        for (stream, from, step, factor) in steps {
            let to = (from + step) % 4;
            let [a, c] = registers.get_disjoint_mut([from, to]).unwrap();
            let product = Product::new(&*a, &factors[factor].1, c);
            device.execute(match streams.get(stream) {
                Some(stream) => product.stream(stream),
                None => product,
            }).unwrap();
            wanted[to] = wanted[from] * factors[factor].0;
        }
        prop_assert_eq!(registers.each_ref().map(value), wanted);
    }
}

#[test]
fn queued_work_ends_before_its_inputs_change_or_go() {
    let device = fresh(true);
    let stream = device.stream().unwrap();
    let (mut a, mut c, mut d) = (scalar(device, 3.0), scalar(device, 0.0), scalar(device, 0.0));
    queue(&stream, &a, &a, &mut c);
    a.copy_from(&matrix(1, [5.0])).unwrap();
    queue(&stream, &a, &c, &mut d);
    drop((a, c));
    assert_eq!(value(&d), 45.0);
}

#[test]
fn a_host_output_waits_for_an_input_from_another_stream() {
    let device = fresh(true);
    let (three, mut nine, stream) =
        (scalar(device, 3.0), scalar(device, 0.0), device.stream().unwrap());
    queue(&stream, &three, &three, &mut nine);
    let mut c = matrix(1, [0.0]);
    device.execute(Product::new(&nine, &three, &mut c)).unwrap();
    assert_eq!(c.as_slice(), [27.0]);
}

#[test]
fn matrices_and_streams_stay_with_their_device() {
    let (here, there) = (fresh(true), fresh(true));
    let (a, foreign, mut c) = (scalar(here, 1.0), scalar(there, 1.0), scalar(here, 0.0));
    let words = format!("runs on {here}, but one of its matrices or its stream is on {there}");
    assert_fails(here.execute(Product::new(&a, &foreign, &mut c)), InvalidInput, &words);
    assert_fails(here.execute(Product::new(&a, &a, &mut c).bias(&foreign)), InvalidInput, &words);
    let stream = there.stream().unwrap();
    assert_fails(here.execute(Product::new(&a, &a, &mut c).stream(&stream)), InvalidInput, &words);
    assert_fails(Product::new(&a, &a, &mut c).into_problem(), InvalidInput, "only through mock");
}

#[test]
fn weights_multiply_whether_or_not_the_device_packs() {
    let (x, w) = (matrix(1, [1.0, 2.0]), matrix(3, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    for (own_memory, kernel) in [(true, "packed"), (false, "direct")] {
        let (device, mut y) = (fresh(own_memory), matrix(1, [0.0; 3]));
        let weights = device.pack(w.t()).unwrap();
        assert_eq!(device.execute(Product::new(&x, &weights, &mut y)).unwrap().kernel(), kernel);
        assert_eq!(y.as_slice(), [5.0, 11.0, 17.0]);
    }
}

#[test]
fn packed_weights_serve_only_whole_and_as_b() {
    let (device, x) = (fresh(true), matrix(2, [1.0; 4]));
    let (weights, mut y) = (device.pack(&x).unwrap(), x.clone());
    let view = MatRef::from(&weights);
    assert_fails(device.execute(Product::new(&x, view.t(), &mut y)), InvalidInput, "transposed");
    let (column, out) = (view.slice_cols(1..2).unwrap(), y.view_mut().slice_cols(1..2).unwrap());
    assert_fails(device.execute(Product::new(&x, column, out)), InvalidInput, "sliced");
    assert_fails(device.execute(Product::new(view, &x, &mut y)), InvalidInput, "right operand");
    assert_fails(device.upload(view), InvalidInput, "must be in host memory");
}
