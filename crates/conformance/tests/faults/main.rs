//! The suite passes a right back end, and catches each kind of wrong one by case and element.

mod faulty;

use crossgemm_api::{Device, Library};
use crossgemm_conformance::{Failure, Outcome, Suite, junit};
use faulty::Faulty;

fn device(ordinal: usize) -> Device {
    Library::built_in::<Faulty>().unwrap().device(ordinal).unwrap()
}

fn quick() -> Suite {
    Suite::new().quick(true)
}

/// Forces `kernel` on the quick cases that match `case`, and expects a failure with these words.
fn caught(kernel: &str, case: &str, words: &str) -> Outcome {
    let outcome = quick().kernel(kernel).case(case).jobs(1).run(device(0));
    assert!(!outcome.is_success(), "{outcome}");
    let failure = outcome.failures().find(|failure| failure.message().contains(words));
    let failure = failure.unwrap_or_else(|| panic!("no failure says `{words}`:\n{outcome}"));
    assert_eq!(failure.kernel(), kernel);
    assert!(quick().case(case).list(device(0)).iter().any(|name| name == failure.case()));
    outcome
}

macro_rules! faults {
    ($($test:ident: $kernel:literal on $case:literal says $words:literal;)+) => {$(
        #[test]
        fn $test() {
            let outcome = caught($kernel, $case, $words);
            assert!(outcome.to_string().contains("FAILED"));
        }
    )+};
}

faults! {
    a_dropped_k_term: "drops-last-k" on "beta-0-reads-c/f32/" says "C[0, 0] is 2.0, expected 3.0";
    a_dropped_k_term_against_numpy: "drops-last-k" on "golden/normal/bf16/" says "C[0, 0] is";
    one_dropped_term_among_thousands: "drops-one-deep-k" on "deep/bf16" says "elements are wrong";
    a_read_past_k: "reads-past-k" on "every-k/f16/8x24x17/" says "C[0, 0] is NaN";
    a_write_past_the_edge: "writes-past-edge" on "ragged/f32/129x67x75/" says "guard 1 past C[128, 66]";
    a_write_past_an_int8_edge: "writes-past-edge" on "ragged/i8/129x67x75/" says "guard 1 past C[128, 66]";
    a_write_before_the_start: "writes-before-start" on "routes/f16/*/host" says "guard 1 before C[0, 0]";
    a_guard_read_and_written_back: "rewrites-guard" on "ragged/f32/129x67x75/" says "outside the output";
    an_unwritten_element: "skips-corner" on "ragged/f64/129" says "C[128, 66] is unwritten";
    c_read_at_beta_0: "reads-c-at-beta-0" on "beta-0-reads-c" says "C[0, 0] is NaN, expected 3.0";
    a_bf16_accumulator: "accumulates-in-16-bits" on "16-bit" says "C[0, 0] is 256.0, expected 1024.0";
    an_f16_accumulator: "accumulates-in-16-bits" on "16-bit*/f16/*x2/" says "C[0, 0] is inf, expected 256.0";
    a_short_accumulator_against_numpy: "accumulates-in-16-bits" on "golden/normal/f16/" says " to ";
    tf32_unasked: "uses-tf32-unasked" on "computed-in-less" says "C[0, 0] is 1.0, expected 1.00003";
    tf32_unasked_against_numpy: "uses-tf32-unasked" on "golden/normal/f32/" says "elements are wrong";
    a_truncated_output: "truncates-output" on "golden/ties" says "elements are wrong";
    a_second_rounding: "rounds-twice" on "epilogue/bf16" says "elements are wrong";
    relu_that_loses_nan: "flushes-nan" on "nan-and-infinity" says "is 0.0, expected NaN";
    int8_that_saturates: "saturates-int8" on "int8" says "C[0, 0] is 32767.0, expected 32768.0";
    an_ignored_batch_stride: "ignores-batch-stride" on "batch/f32/" says "C[1, 0, 0] is";
    a_misplaced_tile: "repeats-rows-past-128" on "tiles/bf16/" says "within C[128, 0] to C[255, 255]";
    a_bias_along_the_wrong_axis: "bias-by-row" on "epilogue/f32/" says "elements are wrong";
    the_other_gelu: "tanh-gelu" on "golden/epilogue/f32/" says "elements are wrong";
    a_residual_too_early: "residual-before-activation" on "residual/f32/" says "elements are wrong";
    gate_and_up_swapped: "swaps-gate-and-up" on "gated/bf16/" says "elements are wrong";
    swapped_nibbles: "swaps-nibbles" on "quantised/Q4_0/" says "elements are wrong";
    swapped_nibbles_in_int8: "swaps-nibbles" on "quantised/awq/f32-int8/" says "elements are wrong";
    a_zero_point_off_by_one: "zero-point-off-by-one" on "quantised/gptq4-v1/" says "elements are wrong";
    an_8_bit_zero_point_off_by_one: "zero-point-off-by-one" on "quantised/gptq8-v2" says "elements are wrong";
    bits_that_vary_by_run: "varies-by-run" on "golden/normal/f64" says "different bits in C[0, 0]";
    a_decline_after_writing: "writes-then-declines" on "ragged/f32/67" says "changed C, then declined";
    a_panic: "panics" on "ragged/f32/" says "k is 75";
}

#[test]
fn a_right_back_end_passes() {
    let outcome = quick().kernel("default").kernel("right").run(device(0));
    assert!(outcome.is_success(), "{outcome}");
    assert!(outcome.kernels().iter().all(|kernel| kernel.passed() > 500), "{outcome}");
}

#[test]
fn tf32_passes_only_where_it_is_allowed() {
    let outcome = quick().kernel("uses-tf32-unasked").case("golden/*/f32-tf32/").run(device(0));
    assert!(outcome.is_success(), "{outcome}");
}

#[test]
fn a_failing_kernel_does_not_stop_or_taint_the_others() {
    let suite = quick().case("ragged/f32/129").kernel("drops-last-k").kernel("panics");
    let outcome = suite.kernel("tanh-gelu").run(device(0));
    let counts: Vec<_> = outcome.kernels().iter().map(|k| (k.passed(), k.failed())).collect();
    assert_eq!(counts, [(0, 4), (4, 0), (0, 4)], "{outcome}");
}

#[test]
fn a_kernel_that_declines_everything_fails() {
    let outcome = quick().kernel("declines-all").run(device(0));
    assert!(!outcome.is_success());
    assert!(outcome.failures().next().unwrap().message().starts_with("ran no case (faulty:0: not"));
}

#[test]
fn a_device_that_declines_everything_fails() {
    let outcome = quick().kernel("right").run(device(faulty::IDLE));
    assert!(outcome.failures().next().unwrap().message().starts_with("ran no case"), "{outcome}");
    assert!(!quick().kernel("default").run(device(faulty::IDLE)).is_success());
}

#[test]
fn a_back_end_that_loses_a_type_which_it_declares_fails() {
    let outcome = quick().kernel("default").case("ragged").run(device(faulty::LOSES_BF16));
    assert!(outcome.passed() > 0 && !outcome.is_success(), "{outcome}");
    let lost = |it: &Failure| it.case().contains("/bf16/") && it.message().contains("it declares");
    assert!(outcome.failures().all(lost), "{outcome}");
}

#[test]
fn bits_that_depend_on_m_are_not_batch_invariant() {
    let outcome = quick().kernel("default").case("invariance").run(device(faulty::VARIES_WITH_M));
    assert!(outcome.failures().next().unwrap().message().starts_with("17 rows from"), "{outcome}");
}

#[test]
fn a_selection_that_runs_nothing_fails() {
    for suite in [quick().kernel("absent"), quick().case("absent"), quick().skip_kernel("*")] {
        let outcome = suite.run(device(0));
        assert!(!outcome.is_success() && outcome.problems().len() == 1, "{outcome}");
    }
}

#[test]
fn a_back_end_that_ignores_the_forced_name_fails() {
    let outcome = quick().kernel("default").case("behaviour").run(device(faulty::IGNORES_NAMES));
    let cases: Vec<_> = outcome.failures().map(|failure| failure.case()).collect();
    assert_eq!(cases, ["behaviour/unknown-kernel"]);
}

#[test]
fn a_lost_device_is_blamed_on_the_one_kernel() {
    let suite = quick().kernel("right").kernel("kills-device").case("ragged/f16").jobs(4);
    let outcome = suite.run(device(faulty::SPARE));
    assert_eq!(outcome.failed(), 1, "{outcome}");
    assert!(outcome.problems()[0].contains("kills-device on ragged/f16/129x67x75"), "{outcome}");
}

#[test]
fn junit_counts_tests_and_escapes_messages() {
    let suite = quick().case("beta-0-reads-c/f32/").kernel("right").kernel("d*s-*");
    let xml = junit(&[suite.skip_kernel("*deep*").run(device(0))]);
    let document = roxmltree::Document::parse(&xml).unwrap();
    let find = |tag| document.descendants().find(|node| node.has_tag_name(tag)).unwrap();
    let counts = ["tests", "failures", "errors", "skipped"].map(|n| find("testsuite").attribute(n));
    assert_eq!(counts, ["3", "1", "0", "1"].map(Some));
    assert_eq!(find("skipped").attribute("message"), Some("faulty:0: not <today> & \"never\""));
    let failure = find("failure");
    assert_eq!(failure.parent().unwrap().attribute("classname"), Some("faulty:0.drops-last-k"));
    assert!(failure.text().unwrap().contains("field/beta-0-reads-c/f32/129x131x3/"));
}
