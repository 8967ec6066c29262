//! Panels on a device that is a vector, against the same call in one piece.

use crossgemm_accelerator::{Panel, Streaming, Transfer, UNPADDED};
use crossgemm_api::backend::{Memory, Operand, Role, Spec};
use crossgemm_api::{DType, Layout};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// Mixes every operand into C. The elements are taken as whole numbers, so the order is free.
///
/// # Safety
///
/// The operands are valid, and their addresses are exposed.
unsafe fn multiply(spec: &Spec) {
    let element = |operand: Operand, at: [usize; 4]| {
        let l = operand.layout();
        let strides = [l.outer_stride(), l.batch_stride(), l.row_stride(), l.col_stride()];
        let offset: isize = (0..4).map(|axis| at[axis] as isize * strides[axis]).sum();
        std::ptr::with_exposed_provenance_mut::<u32>(operand.ptr().addr()).wrapping_offset(offset)
    };
    let [outers, batch, m, n] = spec.extent();
    for index in 0..outers * batch * m * n {
        let at @ [outer, item, row, col] =
            [index / n / m / batch, index / n / m % batch, index / n % m, index % n];
        let mut sum = 0u32;
        for (role, operand) in
            spec.operands().filter(|(role, _)| *role != Role::C || spec.beta() != 0.0)
        {
            let places = (0..spec.k()).map(|p| match spec.varies(role) {
                [.., true, true] => at,
                [.., true, false] => [outer, item, row, p],
                _ => [outer, item, p % operand.layout().rows(), col],
            });
            // SAFETY: the caller's promise.
            sum = places.fold(sum, |sum, at| {
                sum.wrapping_mul(31).wrapping_add(unsafe { *element(operand, at) })
            });
        }
        // SAFETY: the caller's promise.
        unsafe { *element(spec.c(), at) = sum };
    }
}

/// Copies in pieces that start anywhere in a line.
unsafe fn transfer<const UP: bool>((staging, address): &Transfer) {
    for start in (0..staging.bytes()).step_by(28) {
        let piece = std::ptr::with_exposed_provenance_mut::<u8>(address + start);
        let bytes = start..staging.bytes().min(start + 28);
        // SAFETY: the caller's promise.
        unsafe { if UP { staging.gather(bytes, piece) } else { staging.scatter(bytes, piece) } }
    }
}

/// How an operand lies: by columns, its step along a line, its gaps, and the batch axes it repeats on.
type Style = (bool, isize, isize, [bool; 2]);

fn style() -> impl Strategy<Value = (Style, Memory)> {
    let step = prop::sample::select(&[1isize, 1, 2, -1][..]);
    let memory =
        prop::sample::select(&[Memory::Host, Memory::Host, Memory::Host, Memory::Device][..]);
    ((any::<bool>(), step, 0..3isize, any::<[bool; 2]>()), memory)
}

fn layout(
    [outer, batch, rows, cols]: [usize; 4],
    (by_column, step, gap, repeats): Style,
) -> Layout {
    let (lines, length) = if by_column { (cols, rows) } else { (rows, cols) };
    let pitch = length as isize * step.abs() + gap;
    let item = pitch * lines as isize + gap;
    let layout = Layout::strided(lines, length, pitch, step)
        .batched(batch, if repeats[1] { 0 } else { item })
        .outer_batched(outer, if repeats[0] { 0 } else { -item * batch as isize });
    if by_column { layout.t() } else { layout }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(90), failure_persistence: None, cases: 150, ..Config::default() })]

    #[test]
    fn panels_within_any_budget_give_the_result_of_the_whole_call(
        [outer, batch, m, n] in prop_oneof![
            4 => [1..4usize, 2..4usize, 1..12usize, 1..12usize],
            4 => [1..2usize, 1..3usize, 1..40usize, 1..40usize],
            1 => [1..2usize, 1..2usize, 250..600usize, 1..4usize],
        ],
        k in 2..6usize, styles in prop::array::uniform4(style()), beta in 0..2u8, overlaps: bool,
        budget in 0..12_000usize,
    ) {
        let shapes = [[outer, batch, m, k], [outer, batch, k, n], [outer, batch, m, n], [1, 1, 1, n]];
        let mut layouts: [Layout; 4] = std::array::from_fn(|role| layout(shapes[role], styles[role].0));
        layouts[2] = layout(shapes[2], (styles[2].0.0, styles[2].0.1, styles[2].0.2, [false; 2]));
        let data = layouts.map(|layout| Vec::from_iter((0..layout.span().unwrap().len() as u32).map(|x| x * 7 + 1)));
        let spec = |data: &mut [Vec<u32>; 4]| {
            let [a, b, c, bias] = std::array::from_fn(|role| {
                let first = data[role].as_mut_ptr().wrapping_offset(-layouts[role].span().unwrap().start);
                first.expose_provenance();
                Operand::new(DType::F32, layouts[role]).at(first.cast(), styles[role].1)
            });
            Spec::from_operands(a, b, c).unwrap().with_bias(bias).unwrap().with_scalars(1.0, beta.into())
        };
        let (mut expected, mut found) = (data.clone(), data);
        let pitch = if overlaps { |length: usize, _| length.next_multiple_of(4) } else { UNPADDED };
        let panels = Streaming { pitch, overlaps }.panels(&spec(&mut found), budget);
        prop_assert!(panels.device_bytes() <= budget.max(Role::COUNT * 2 * 512));
        let mut device = vec![0u32; panels.device_bytes() / 4];
        let all: Vec<Panel> = panels.at(device.as_mut_ptr().expose_provenance()).collect();
        // SAFETY: every operand lies within its vector, and every copy within the device's.
        unsafe {
            multiply(&spec(&mut expected));
            let upload = |index: usize| all.get(index).iter().flat_map(|panel| &panel.uploads).for_each(|it| transfer::<true>(it));
            // With overlap, each upload comes as early as it may.
            let ahead = usize::from(overlaps);
            (0..ahead).for_each(upload);
            for (index, panel) in all.iter().enumerate() {
                upload(index + ahead);
                prop_assert!(panel.spec.operands().all(|(_, it)| it.memory() == Memory::Device));
                prop_assert!(panel.spec.outer_batch() == 1 || panel.spec.batch() > 1);
                multiply(&panel.spec);
                panel.download.iter().for_each(|it| transfer::<false>(it));
            }
        }
        prop_assert!(found == expected);
    }
}
