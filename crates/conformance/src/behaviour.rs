//! Cases that take more than one call: threads, streams and lifetimes.

use crossgemm_api::{DType, Device, ErrorKind, Product};

use crate::case::{Case, Types};
use crate::placement::{Route, Spacing};
use crate::run::Miss;
use crate::threads::side_by_side;
use crate::trial::Trial;

pub(crate) type Checked<T = ()> = Result<T, Miss>;

pub(crate) struct Behaviour {
    pub name: &'static str,
    /// It is told whether the run is a quick one.
    pub run: fn(Device, bool) -> Checked,
}

pub(crate) const ALL: &[Behaviour] = &[
    Behaviour { name: "behaviour/concurrent-callers", run: concurrent_callers },
    Behaviour { name: "behaviour/context-per-thread", run: context_per_thread },
    Behaviour { name: "behaviour/plan-of-another-alignment", run: plan_of_another_alignment },
    Behaviour { name: "behaviour/inputs-dropped-while-queued", run: inputs_dropped_while_queued },
    Behaviour { name: "behaviour/chain-across-streams", run: chain_across_streams },
    Behaviour { name: "behaviour/copies-of-any-strides", run: crate::copies::any_strides },
    Behaviour { name: "behaviour/copies-among-products", run: crate::copies::among_products },
    Behaviour { name: "behaviour/fresh-memory-is-zero", run: fresh_memory_is_zero },
    Behaviour { name: "behaviour/unknown-kernel", run: unknown_kernel },
    Behaviour { name: "behaviour/batch-invariance", run: crate::invariance::check },
    Behaviour { name: "behaviour/complex-any-option", run: crate::complex::any_option },
    Behaviour { name: "behaviour/complex-large", run: crate::complex::large },
];

const INPUTS: [DType; 5] = [DType::F32, DType::F64, DType::F16, DType::BF16, DType::I8];

fn run_once(trial: &mut Trial) -> Checked {
    trial.reset()?;
    trial.launch("")?;
    trial.fetch()?;
    Ok(trial.check()?)
}

/// The first failure; otherwise a pass, unless everything was declined.
pub(crate) fn combine(results: impl IntoIterator<Item = Checked>) -> Checked {
    let rank = |result: &Checked| match result {
        Err(Miss::Failed(_)) => 0,
        Ok(()) => 1,
        Err(Miss::Declined(_)) => 2,
    };
    results.into_iter().min_by_key(rank).unwrap_or(Ok(()))
}

fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    side_by_side([work]).remove(0)
}

fn concurrent_callers(device: Device, _quick: bool) -> Checked {
    let caller = |index: usize| {
        // Deep and narrow, so that any scratch memory for splitting k is fought over.
        let shape = if index < 10 { [70 + index, 90, 130] } else { [8, 24 + index, 4096] };
        let case = Case::new("", Types::of(INPUTS[index % 5]), shape);
        let case = case.route([Route::Stream, Route::Host, Route::Resident][index % 3]);
        let mut trial = Trial::new(&case, device)?;
        (0..4).try_for_each(|_| run_once(&mut trial))
    };
    combine(side_by_side((0..16).map(|index| move || caller(index))))
}

fn context_per_thread(device: Device, _quick: bool) -> Checked {
    combine(INPUTS.map(|input| {
        let case = Case::new("", Types::of(input), [33, 40, 48]).route(Route::Stream);
        let mut trial = on_new_thread(|| Trial::new(&case, device))?;
        let result = (0..4).try_for_each(|_| on_new_thread(|| run_once(&mut trial)));
        on_new_thread(|| drop(trial));
        result
    }))
}

fn plan_of_another_alignment(device: Device, _quick: bool) -> Checked {
    let run = |input, k| {
        let case = Case::new("", Types::of(input), [64, 64, k]).order(b"ntn");
        run_once(&mut Trial::new(&case.spaced(Spacing::Dense), device)?)
    };
    combine(INPUTS.into_iter().flat_map(|input| [128, 126, 128].map(|k| run(input, k))))
}

const SIDE: usize = 96;

fn filled(value: f32) -> Checked<crossgemm_api::Matrix<f32>> {
    Ok(crossgemm_api::Matrix::from_vec(SIDE, SIDE, vec![value; SIDE * SIDE])?)
}

fn expect_all(matrix: &crossgemm_api::DeviceMatrix<f32>, wanted: f32) -> Checked {
    let matrix = matrix.download()?;
    let wrong = matrix.as_slice().iter().enumerate().find(|(_, got)| **got != wanted);
    wrong.map_or(Ok(()), |(at, got)| {
        Err(format!("C[{}, {}] is {got:?}, expected {wanted:?}", at / SIDE, at % SIDE).into())
    })
}

fn inputs_dropped_while_queued(device: Device, _quick: bool) -> Checked {
    let (a, b) = (device.upload(&filled(1.0)?)?, device.pack(&filled(2.0)?)?);
    let (mut c, stream) = (device.zeros::<f32>(SIDE, SIDE)?, device.stream()?);
    for _ in 0..8 {
        device.execute(Product::new(&a, &b, &mut c).beta(1.0).stream(&stream))?;
    }
    drop((a, b));
    // These are likely to land in the memory that was just freed.
    let _successors = [device.upload(&filled(f32::NAN)?)?, device.upload(&filled(f32::NAN)?)?];
    drop(stream);
    expect_all(&c, 16.0 * SIDE as f32)
}

fn chain_across_streams(device: Device, _quick: bool) -> Checked {
    let mut doubling = filled(0.0)?;
    doubling.as_mut_slice().iter_mut().step_by(SIDE + 1).for_each(|element| *element = 2.0);
    let doubling = device.upload(&doubling)?;
    let (mut x, mut y) = (device.upload(&filled(1.0)?)?, device.zeros::<f32>(SIDE, SIDE)?);
    let streams = [device.stream()?, device.stream()?];
    for stream in [0, 0, 1, 0, 2, 1, 2, 2].map(|index| streams.get(index)) {
        let product = Product::new(&x, &doubling, &mut y);
        device.execute(if let Some(stream) = stream { product.stream(stream) } else { product })?;
        std::mem::swap(&mut x, &mut y);
    }
    expect_all(&x, 256.0)
}

fn fresh_memory_is_zero(device: Device, _quick: bool) -> Checked {
    drop(device.upload(&filled(7.0)?)?);
    expect_all(&device.zeros(SIDE, SIDE)?, 0.0)
}

/// A back end that ignores the name would pass for every kernel while running one.
fn unknown_kernel(device: Device, _quick: bool) -> Checked {
    combine(INPUTS.map(|input| {
        let case = Case::new("", Types::of(input), [16, 16, 16]);
        match Trial::new(&case, device)?.launch("no-such-kernel") {
            Ok(ran) => Err(format!("ran {ran} when `no-such-kernel` was forced").into()),
            Err(e) if matches!(e.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput) => {
                Ok(())
            }
            Err(error) => Err(error.into()),
        }
    }))
}
