//! Copies into, out of and between resident matrices.

use crossgemm_api::strided::Strides;
use crossgemm_api::{Device, Element, Layout, MatMut, MatRef, Matrix, Product, c64, c128, f16};

use crate::behaviour::{Checked, combine};

/// The elements of each array. Every view starts in the middle.
const LEN: usize = 4000;
const FIRST: usize = LEN / 2 + 1;

/// Layouts of one shape. All but the last can be written.
const LAYOUTS: [Layout; 7] = {
    const fn layout([outer, batch, row, col]: [isize; 4]) -> Layout {
        Layout::strided(5, 7, row, col).batched(3, batch).outer_batched(2, outer)
    }
    [
        layout([105, 35, 7, 1]),
        layout([900, 257, 16, 1]),
        layout([105, 7, 21, 1]),
        layout([3, 1, 6, 30]),
        layout([-700, 100, -17, 2]),
        layout([400, -40, 8, -1]),
        layout([0, 3, 0, 1]),
    ]
};

/// Every bit arrives, between any strides and places, and nothing else changes.
pub(crate) fn any_strides(device: Device, _quick: bool) -> Checked {
    let real = [of_type::<i8>, of_type::<f16>, of_type::<f32>, of_type::<f64>];
    let complex = [of_type::<c64>, of_type::<c128>];
    combine(real.iter().chain(&complex).map(|run| run(device)))
}

fn of_type<T: Element>(device: Device) -> Checked {
    // Arbitrary bytes, which make NaNs and subnormal numbers too.
    let bytes = (0..(2 * LEN * size_of::<T>()) as u64).map(|at| (at * at * at % 65_521) as u8);
    let all: Vec<T> = bytemuck::pod_collect_to_vec(&Vec::from_iter(bytes));
    let (source, old) = all.split_at(LEN);
    let upload = |data| device.upload(MatRef::new(data, Layout::row_major(1, LEN))?);
    let (resident_source, stream) = (upload(source)?, device.stream()?);

    for (from, &to) in LAYOUTS.iter().flat_map(|&from| std::iter::repeat(from).zip(&LAYOUTS[..6])) {
        let mut wanted = old.to_vec();
        let walk = Strides::between(from, to);
        for (from, to, _) in walk.all().flat_map(|at| walk.lines(at..at + 1)) {
            wanted[FIRST.wrapping_add_signed(to)] = source[FIRST.wrapping_add_signed(from)];
        }
        for route in ["within the device", "to the device", "to the host"] {
            let from_view = match route {
                "to the device" => MatRef::at_offset(source, FIRST, from)?,
                _ => resident_source.view_as(FIRST, from)?,
            };
            let mut got = old.to_vec();
            if route == "to the host" {
                stream.copy(from_view, MatMut::at_offset(&mut got, FIRST, to)?)?;
            } else {
                let mut target = upload(old)?;
                stream.copy(from_view, target.view_mut_as(FIRST, to)?)?;
                got = target.download()?.into_vec();
            }
            let differs =
                |(got, wanted)| bytemuck::bytes_of::<T>(got) != bytemuck::bytes_of(wanted);
            if let Some(at) = got.iter().zip(&wanted).position(differs) {
                let copy = format!("a copy of {} {route}, from {from:?} to {to:?}", T::DTYPE);
                return Err(format!("element {at} is wrong after {copy}").into());
            }
        }
    }
    Ok(())
}

/// Copies and products see each other's results, as they must to keep attention's cache of keys.
pub(crate) fn among_products(device: Device, _quick: bool) -> Checked {
    const HEADS: usize = 3;
    const TOKENS: usize = 9;
    const WIDTH: usize = 16;
    let diagonal = (0..WIDTH * WIDTH).map(|at| if at % (WIDTH + 1) == 0 { 2f32 } else { 0.0 });
    let doubling = device.upload(&Matrix::from_vec(WIDTH, WIDTH, diagonal.collect())?)?;
    let first = (0..HEADS * WIDTH).map(|at| (at / WIDTH + 1) as f32).collect();
    let mut key = device.upload(&Matrix::batch_from_vec(HEADS, 1, WIDTH, first)?)?;
    let mut next = device.batch_zeros::<f32>(HEADS, 1, WIDTH)?;
    let mut cache = device.batch_zeros::<f32>(HEADS, TOKENS + 2, WIDTH)?;
    let mut scores = device.batch_zeros::<f32>(HEADS, 1, TOKENS)?;

    let streams = [device.stream()?, device.stream()?];
    for token in 0..TOKENS {
        // Every third step moves to the other stream.
        let stream = &streams[token / 3 % 2];
        device.execute(Product::new(&key, &doubling, &mut next).stream(stream))?;
        std::mem::swap(&mut key, &mut next);
        stream.copy(&key, cache.view_mut().slice_rows(token..token + 1)?)?;
        let filled = cache.view().slice_rows(0..token + 1)?;
        let own = scores.view_mut().slice_cols(0..token + 1)?;
        device.execute(Product::new(&key, filled.t(), own).stream(stream))?;
    }
    for (at, &got) in scores.download()?.as_slice().iter().enumerate() {
        let (head, token) = (at / TOKENS, at % TOKENS);
        let wanted = ((WIDTH * (head + 1).pow(2)) << (TOKENS + token + 1)) as f32;
        if got != wanted {
            return Err(format!("head {head} scores token {token} {got}, expected {wanted}").into());
        }
    }
    Ok(())
}
