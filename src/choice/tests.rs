//! The choice among modelled devices, which compute nothing.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::*;
use crate::backend::{Backend, Engine, Estimate, Features, Problem};
use crate::{Matrix, Product};

/// How a modelled back end behaves. Each test has types of its own, and so fresh devices.
trait Model: Send + Sync + 'static {
    const NAME: &'static str = "gpu";
    const EXPLICIT_ONLY: bool = false;
    const PROBE: f64 = 0.0;
    const MISSING: bool = false;
    const STARTUP: f64 = 0.0;
    const ESTIMATE: f64 = 1e-5;
    /// The least that a call really takes.
    const MILLISECONDS: u64 = 0;
    const FAILS: Option<ErrorKind> = None;
    /// How many calls fail, and whether they say that C is untouched.
    const FAILURES: usize = usize::MAX;
    const UNTOUCHED: bool = false;
    const ONLY: Option<DType> = None;
}

/// It counts its calls.
struct Modelled<M>(AtomicUsize, PhantomData<M>);

impl<M: Model> Backend for Modelled<M> {
    const NAME: &'static str = M::NAME;
    const VERSION: &'static str = "0";
    const EXPLICIT_ONLY: bool = M::EXPLICIT_ONLY;
    const PROBE_SECONDS: f64 = M::PROBE;
    const FEATURES: Features = Features::all();
    type Engine = Self;

    fn device_count() -> Result<u32> {
        if M::MISSING { Err(Error::new(ErrorKind::Unavailable, "no driver")) } else { Ok(1) }
    }

    fn open(_: u32) -> Result<Self> {
        Ok(Self(AtomicUsize::new(0), PhantomData))
    }
}

impl<M: Model> Engine for Modelled<M> {
    fn gemm(&self, _: &Problem) -> Result<&'static str> {
        let earlier = self.0.fetch_add(1, Relaxed);
        std::thread::sleep(Duration::from_millis(M::MILLISECONDS));
        let Some(kind) = M::FAILS.filter(|_| earlier < M::FAILURES) else { return Ok("model") };
        let error = Error::new(kind, "will not");
        Err(if M::UNTOUCHED { error.with_output_untouched() } else { error })
    }

    fn estimate(&self, spec: &Spec) -> Result<Estimate> {
        if M::ONLY.is_some_and(|only| only != spec.a().dtype()) {
            return Err(Error::unsupported("not this type"));
        }
        let startup = if self.0.load(Relaxed) > 0 { 0.0 } else { M::STARTUP };
        Ok(Estimate::new(M::ESTIMATE).with_startup(startup))
    }
}

macro_rules! model {
    ($($name:ident: $type:ty = $value:expr),*) => {{
        struct It;
        impl Model for It {
            $(const $name: $type = $value;)*
        }
        Library::built_in::<Modelled<It>>().unwrap()
    }};
}

fn host() -> Library {
    model!(NAME: &str = "cpu", ESTIMATE: f64 = 0.002, MILLISECONDS: u64 = 2)
}

fn among(libraries: &[Library], forbid_cpu: bool) -> Chooser {
    Chooser::new(&Found { libraries: libraries.to_vec(), rejections: Vec::new() }, forbid_cpu)
}

const TINY: usize = 8;
const LARGE: usize = 128;

fn with_product<T>(side: usize, beta: f64, body: impl FnOnce(&mut Product, &Spec) -> T) -> T {
    let a = Matrix::<f32>::zeros(side, side).unwrap();
    let mut c = a.clone();
    let mut product = Product::new(&a, &a, &mut c).beta(beta);
    let spec = product.spec().unwrap();
    body(&mut product, &spec)
}

fn run(chooser: &Chooser, side: usize) -> Result<&'static str> {
    run_with_beta(chooser, side, 1.0)
}

fn run_with_beta(chooser: &Chooser, side: usize, beta: f64) -> Result<&'static str> {
    let launch = |product: &mut Product, spec: &Spec| {
        // SAFETY: the spec is the product's own.
        chooser.run(spec, |device| unsafe { device.launch(product, spec) })
    };
    with_product(side, beta, launch).map(|report| report.device().name())
}

fn explain(chooser: &Chooser, side: usize) -> Vec<String> {
    with_product(side, 0.0, |_, spec| chooser.explain(spec))
        .iter()
        .map(Verdict::to_string)
        .collect()
}

#[test]
fn tiny_calls_stay_on_the_host_and_large_ones_go_to_the_fastest() {
    let chooser =
        among(&[model!(NAME: &str = "npu", ESTIMATE: f64 = 1e-3), model!(), host()], false);
    assert!(explain(&chooser, TINY)[0].starts_with("cpu:0: chosen"));
    assert_eq!(run(&chooser, TINY).unwrap(), "cpu:0");
    let verdicts = [("gpu:0: chosen", 0.01), ("npu:0: slower", 1.0), ("cpu:0: slower", 2.0)];
    assert_eq!(
        explain(&chooser, LARGE),
        verdicts.map(|(v, ms)| format!("{v}, estimated at {ms:.3} ms"))
    );
    assert_eq!(run(&chooser, LARGE).unwrap(), "gpu:0");
}

#[test]
fn what_the_host_does_in_microseconds_stays_there() {
    let host = model!(NAME: &str = "cpu", ESTIMATE: f64 = 1.5e-5);
    let chooser = among(&[model!(ESTIMATE: f64 = 1e-6), host], false);
    assert!(explain(&chooser, LARGE)[0].starts_with("cpu:0: chosen"));
    assert_eq!(run(&chooser, LARGE).unwrap(), "cpu:0");
}

#[test]
fn a_short_run_never_looks_for_a_slow_driver() {
    let gpu = model!(PROBE: f64 = 1000.0);
    let chooser = among(&[host(), gpu], false);
    assert_eq!([TINY, LARGE, LARGE].map(|side| run(&chooser, side).unwrap()), ["cpu:0"; 3]);
    assert!(explain(&chooser, LARGE)[1].starts_with("gpu: not looked for yet"));
    assert!(!gpu.has_devices());
}

#[test]
fn a_long_run_pays_for_the_start_up_and_stays() {
    let chooser = among(&[host(), model!(PROBE: f64 = 0.02, STARTUP: f64 = 0.02)], false);
    assert_eq!(run(&chooser, LARGE).unwrap(), "cpu:0");
    // Each call on the host loses at least 2 ms of the 40.
    assert!((0..22).any(|_| run(&chooser, LARGE).unwrap() == "gpu:0"));
    assert!(explain(&chooser, LARGE)[0].starts_with("gpu:0: chosen"));
}

#[test]
fn a_device_that_is_slower_than_it_claims_is_left() {
    let host = model!(NAME: &str = "cpu", ESTIMATE: f64 = 0.002);
    let chooser = among(&[host, model!(MILLISECONDS: u64 = 20)], false);
    let devices = [LARGE; 4].map(|side| run(&chooser, side).unwrap());
    assert_eq!(devices, ["gpu:0", "gpu:0", "gpu:0", "cpu:0"]);
}

#[test]
fn a_call_moves_only_while_its_c_is_of_use() {
    let declines = model!(FAILS: Option<ErrorKind> = Some(ErrorKind::Unsupported));
    assert_eq!(run(&among(&[host(), declines], false), LARGE).unwrap(), "cpu:0");
    let fails = model!(FAILS: Option<ErrorKind> = Some(ErrorKind::OutOfMemory));
    let error = run(&among(&[host(), fails], false), LARGE).unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::OutOfMemory, "gpu:0: will not"));
    assert_eq!(run_with_beta(&among(&[host(), fails], false), LARGE, 0.0).unwrap(), "cpu:0");
}

#[test]
fn a_full_device_backs_off_ever_longer_and_is_used_again_once_it_has_room() {
    let full = model!(
        FAILS: Option<ErrorKind> = Some(ErrorKind::OutOfMemory),
        FAILURES: usize = 8,
        UNTOUCHED: bool = true
    );
    let chooser = among(&[host(), full], false);
    for seconds in [1, 2, 4, 8, 16, 32, 64, 64] {
        assert_eq!(run(&chooser, LARGE).unwrap(), "cpu:0");
        // Were these calls offered to it, its failures would be used up early.
        if seconds == 32 {
            assert_eq!([LARGE; 4].map(|side| run(&chooser, side).unwrap()), ["cpu:0"; 4]);
            let verdicts = explain(&chooser, LARGE);
            assert!(verdicts[0].starts_with("cpu:0: chosen"));
            assert!(verdicts[1].starts_with("gpu:0: will not; it is tried again in "));
        }
        assert!(chooser.history.end_backoffs().unwrap() >= Duration::from_secs(seconds));
    }
    assert_eq!(run(&chooser, LARGE).unwrap(), "gpu:0");
    assert_eq!(chooser.history.end_backoffs(), None);
}

#[test]
fn without_the_cpu_a_full_device_keeps_its_error_and_is_asked_again() {
    let full = model!(
        FAILS: Option<ErrorKind> = Some(ErrorKind::OutOfMemory),
        FAILURES: usize = 1,
        UNTOUCHED: bool = true
    );
    let chooser = among(&[host(), full], true);
    let error = run(&chooser, LARGE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains("gpu:0: will not"), "{error}");
    assert!(explain(&chooser, LARGE)[0].starts_with("gpu:0: chosen"));
    assert_eq!(run(&chooser, LARGE).unwrap(), "gpu:0");
}

#[test]
fn a_slow_decline_is_not_repeated_on_every_call() {
    let slow =
        model!(FAILS: Option<ErrorKind> = Some(ErrorKind::Unsupported), MILLISECONDS: u64 = 100);
    let chooser = among(&[host(), slow], false);
    assert_eq!(run(&chooser, LARGE).unwrap(), "cpu:0");
    assert!(chooser.history.end_backoffs().unwrap() >= Duration::from_secs(2));
}

#[test]
fn what_the_host_declines_goes_to_any_device_that_can() {
    let host = model!(NAME: &str = "cpu", FAILS: Option<ErrorKind> = Some(ErrorKind::Unsupported));
    let slow = model!(PROBE: f64 = 1000.0, ESTIMATE: f64 = f64::INFINITY);
    assert_eq!(run(&among(&[host, slow], false), TINY).unwrap(), "gpu:0");
}

#[test]
fn a_missing_driver_leaves_the_host_and_a_reason() {
    let libraries = [host(), model!(MISSING: bool = true)];
    let chooser = among(&libraries, false);
    assert_eq!([LARGE; 2].map(|side| run(&chooser, side).unwrap()), ["cpu:0"; 2]);
    assert_eq!(explain(&chooser, LARGE)[1], "gpu: no driver");

    let error = run(&among(&libraries, true), TINY).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let reasons = "cpu: CROSSGEMM_REQUIRE_ACCELERATOR forbids it\n  gpu: no driver";
    assert!(error.to_string().ends_with(reasons), "{error}");
}

#[test]
fn a_simulator_is_never_chosen() {
    let simulator = model!(EXPLICIT_ONLY: bool = true);
    assert_eq!(run(&among(&[simulator, host()], false), LARGE).unwrap(), "cpu:0");
    assert_eq!(among(&[simulator, host()], false).fastest().unwrap().name(), "cpu:0");
    let error = run(&among(&[simulator], false), LARGE).unwrap_err();
    assert!(error.to_string().contains("only when asked for by name"));
}

#[test]
fn a_nonsensical_estimate_counts_as_none() {
    for gpu in [model!(ESTIMATE: f64 = f64::NAN), model!(ESTIMATE: f64 = -1.0)] {
        let chooser = among(&[gpu, host()], false);
        assert_eq!(run(&chooser, LARGE).unwrap(), "cpu:0");
        assert_eq!(chooser.fastest().unwrap().name(), "cpu:0");
    }
}

#[test]
fn resident_work_goes_to_the_fastest_device_whatever_its_start_up() {
    let gpu = model!(PROBE: f64 = 1000.0, STARTUP: f64 = 1000.0);
    assert_eq!(among(&[host(), gpu], false).fastest().unwrap().name(), "gpu:0");
    let doubles = model!(ONLY: Option<DType> = Some(DType::F64));
    assert_eq!(among(&[doubles], false).fastest().unwrap().name(), "gpu:0");
    assert!(among(&[], false).fastest().unwrap_err().to_string().contains("no back end"));
}

#[test]
fn a_batch_invariant_call_has_one_device_whatever_its_size() {
    let libraries = [model!(NAME: &str = "npu", ESTIMATE: f64 = 1e-3), model!(), host()];
    for (forbid_cpu, wanted) in [(false, "cpu:0"), (true, "npu:0")] {
        let chooser = among(&libraries, forbid_cpu);
        for side in [TINY, LARGE] {
            with_product(side, 0.0, |product, spec| {
                let invariant = spec.with_batch_invariant(true);
                // SAFETY: the spec is the product's own.
                let report = chooser.run(&invariant, |it| unsafe { it.launch(product, spec) });
                assert_eq!(report.unwrap().device().name(), wanted);
                assert_eq!(chooser.explain(&invariant)[0].name(), wanted);
            });
        }
    }
}

#[test]
fn a_failed_call_that_added_to_c_in_place_does_not_move() {
    let chooser =
        among(&[host(), model!(FAILS: Option<ErrorKind> = Some(ErrorKind::Device))], false);
    with_product(LARGE, 0.0, |product, spec| {
        let in_place = spec.with_residual(spec.c()).unwrap();
        // SAFETY: the spec is the product's own.
        let outcome = chooser.run(&in_place, |it| unsafe { it.launch(product, spec) });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Device);
    });
}

#[test]
fn a_further_device_is_opened_only_when_the_one_before_fails() {
    static OPENED: AtomicUsize = AtomicUsize::new(0);
    struct Fails;
    impl Model for Fails {
        const ONLY: Option<DType> = Some(DType::F32);
        const FAILS: Option<ErrorKind> = Some(ErrorKind::OutOfMemory);
        const FAILURES: usize = 1;
        const UNTOUCHED: bool = true;
    }
    /// Four devices, of which the first fails its first call.
    struct Node;
    impl Backend for Node {
        const NAME: &'static str = "npu";
        const VERSION: &'static str = "0";
        const FEATURES: Features = Features::all();
        type Engine = Modelled<Fails>;

        fn device_count() -> Result<u32> {
            Ok(4)
        }

        fn open(ordinal: u32) -> Result<Self::Engine> {
            OPENED.fetch_add(1, Relaxed);
            Ok(Modelled(AtomicUsize::new(ordinal as usize), PhantomData))
        }
    }
    let chooser = among(&[host(), Library::built_in::<Node>().unwrap()], false);
    assert!(explain(&chooser, LARGE)[0].starts_with("npu:0: chosen"));
    // It declines the f16 product that this asks about.
    chooser.fastest().unwrap();
    assert_eq!((chooser.candidates().len(), OPENED.load(Relaxed)), (2, 1));
    assert_eq!(run(&chooser, LARGE).unwrap(), "cpu:0");
    assert_eq!((run(&chooser, LARGE).unwrap(), OPENED.load(Relaxed)), ("npu:1", 2));
}

#[test]
fn a_mixture_moves_on_from_a_device_that_fails_but_not_for_a_bad_expert() {
    let full = model!(FAILS: Option<ErrorKind> = Some(ErrorKind::OutOfMemory));
    let chooser = among(&[full, host()], false);
    let zeros = |rows, cols| Matrix::<f32>::zeros(rows, cols).unwrap();
    let (x, gate_up, weights) = (zeros(LARGE, LARGE), zeros(LARGE, 2 * LARGE), zeros(LARGE, 1));
    let mix = |expert: i32| {
        let (experts, mut y) = (Matrix::from_vec(LARGE, 1, vec![expert; LARGE])?, x.clone());
        chooser.mix(&mut Mixture::new(&x, &gate_up, &x, &experts, &weights, &mut y))
    };
    assert_eq!(mix(1).unwrap_err().to_string(), "token 0 asks for expert 1 of 1");
    assert!(explain(&chooser, LARGE)[0].starts_with("gpu:0: chosen"));
    assert_eq!(mix(0).unwrap().device().name(), "cpu:0");
    assert!(explain(&chooser, LARGE)[1].contains("will not"));
}
