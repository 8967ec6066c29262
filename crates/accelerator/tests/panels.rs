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
            sum = places.fold(sum, |sum, at| {
                // SAFETY: the caller's promise.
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

/// The operands of a call, each in a vector of its own.
#[derive(Clone, Debug)]
struct Call {
    /// A, B, C, the bias, the residual, up and up's bias.
    operands: [(Layout, Memory, Vec<u32>); 7],
    beta: bool,
    gated: bool,
    /// Which of the operands is the residual.
    residual: Option<usize>,
    batch_invariant: bool,
}

impl Call {
    fn spec(&mut self) -> Spec<'static> {
        let all @ [a, b, c, bias, _, up, up_bias] =
            self.operands.each_mut().map(|(layout, memory, data)| {
                let first = data.as_mut_ptr().wrapping_offset(-layout.span().unwrap().start);
                first.expose_provenance();
                Operand::new(DType::F32, *layout).at(first.cast(), *memory)
            });
        let spec = Spec::from_operands(a, b, c).unwrap().with_bias(bias).unwrap();
        let spec = match self.gated {
            true => spec.with_up(up, Some(up_bias)).unwrap(),
            false => spec.with_scalars(1.0, self.beta.into()),
        };
        let spec = self.residual.map_or(spec, |index| spec.with_residual(all[index]).unwrap());
        spec.with_batch_invariant(self.batch_invariant)
    }
}

fn any_call() -> impl Strategy<Value = Call> {
    let extent = prop_oneof![
        4 => [1..4usize, 2..4usize, 1..12usize, 1..12usize],
        4 => [1..2usize, 1..3usize, 1..30usize, 1..30usize],
        1 => [1..2usize, 1..2usize, 250..600usize, 1..4usize],
    ];
    let residual = prop::sample::select(&[None, Some(2), Some(4)][..]);
    let all = (extent, 2..5usize, prop::array::uniform5(style()), any::<[bool; 3]>(), residual);
    all.prop_map(|(c @ [outer, batch, m, n], k, mut styles, options, residual)| {
        let shapes = [[outer, batch, m, k], [outer, batch, k, n], c, [1, 1, 1, n], c];
        // C repeats on no axis.
        styles[2].0.3 = [false; 2];
        let mut count = 0;
        let operands = [0, 1, 2, 3, 4, 1, 3].map(|like| {
            let layout = layout(shapes[like], styles[like].0);
            let data = layout.span().unwrap().map(|_| (count += 7, count).1).collect();
            (layout, styles[like].1, data)
        });
        let [beta, gated, batch_invariant] = options;
        Call { operands, beta, gated, residual, batch_invariant }
    })
}

/// Runs the panels, with each upload as early as it may come.
///
/// # Safety
///
/// Their operands and their device memory are valid.
unsafe fn run(panels: &[Panel], overlaps: bool) {
    let ahead = usize::from(overlaps);
    // SAFETY: the caller's promise.
    unsafe {
        let uploads = |index: usize| panels.get(index).into_iter().flat_map(|panel| &panel.uploads);
        (0..ahead).flat_map(uploads).for_each(|it| transfer::<true>(it));
        for (index, panel) in panels.iter().enumerate() {
            uploads(index + ahead).for_each(|it| transfer::<true>(it));
            multiply(&panel.spec);
            panel.download.iter().for_each(|it| transfer::<false>(it));
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(90), failure_persistence: None, ..Config::default() })]

    #[test]
    fn panels_within_any_budget_give_the_result_of_the_whole_call(
        mut call in any_call(), overlaps: bool, budget in 0..16_000usize,
    ) {
        let (mut expected, whole) = (call.clone(), call.spec());
        let pitch = if overlaps { |length: usize, _| length.next_multiple_of(4) } else { UNPADDED };
        let panels = Streaming { pitch, overlaps }.panels(&whole, budget);
        let least = Role::COUNT * 2 * 512;
        prop_assert!(call.batch_invariant || panels.device_bytes() <= budget.max(least));
        let mut device = vec![0u32; panels.device_bytes() / 4];
        let panels: Vec<_> = panels.at(device.as_mut_ptr().expose_provenance()).collect();
        for Panel { spec, .. } in &panels {
            prop_assert!(spec.operands().all(|(_, it)| it.memory() == Memory::Device));
            prop_assert!(spec.outer_batch() == 1 || spec.batch() > 1);
            prop_assert!(!call.batch_invariant || spec.n() == whole.n());
            if let (Some(up), Memory::Host) = (spec.up(), whole.b().memory()) {
                prop_assert!(up.layout() == spec.b().layout() && up.ptr() > spec.b().ptr());
            }
        }
        // SAFETY: every operand lies within its vector, and every copy within the device's.
        unsafe {
            multiply(&expected.spec());
            run(&panels, overlaps);
        }
        prop_assert!(call.operands == expected.operands);
    }
}
