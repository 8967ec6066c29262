//! A complex product from the real and imaginary parts where they lie, as strided real matrices.
//!
//! With real scalars that takes no scratch memory, so a resident call is only queued, and can be
//! captured in a graph.

use super::panels::{LEAST_ROWS, budget, cuts};
use super::{COLS, Call, ROWS, Runner, Target};
use crate::backend::{Memory, Operand};
use crate::front::Storage;
use crate::{DType, Layout, Result, c128};

/// # Safety
///
/// All that a `Problem` proves holds for `call` on the runner's device.
pub(super) unsafe fn multiply(runner: &Runner, call: &Call) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match call.alpha.im == 0.0 && call.beta.im == 0.0 {
            true => with_real_scalars(runner, call, Target::C),
            false => with_complex_scalars(runner, call),
        }
    }
}

/// Re C = Re A·Re B − Im A·Im B, and Im C = Re A·Im B + Im A·Re B.
unsafe fn with_real_scalars(runner: &Runner, call: &Call, target: Target) -> Result<()> {
    // Re A times both parts of B is one product, if those alternate as the parts of C do.
    let merges = |call: &Call| {
        let alternate = call.b.is_contiguous(COLS) && call.c.is_contiguous(COLS);
        alternate && !call.conj[1] && !runner.keeps_order()
    };
    let call = [*call, call.transposed()].into_iter().find(merges).unwrap_or(*call);
    let Call { a, b, c, .. } = call;
    let ([sign_a, sign_b], alpha, beta) = (call.signs(), call.alpha.re, call.beta.re);
    // SAFETY: the caller's promise covers the parts of each operand.
    let run = |operands, scalars| unsafe { runner.product(operands, scalars, target) };
    if merges(&call) {
        run([a.part(0), b.interleaved(COLS), c.interleaved(COLS)], [alpha, beta])?;
    } else {
        run([a.part(0), b.part(0), c.part(0)], [alpha, beta])?;
        run([a.part(0), b.part(1), c.part(1)], [alpha * sign_b, beta])?;
    }
    if alpha != 0.0 {
        run([a.part(1), b.part(1), c.part(0)], [-alpha * sign_a * sign_b, 1.0])?;
        run([a.part(1), b.part(0), c.part(1)], [alpha * sign_a, 1.0])?;
    }
    Ok(())
}

/// A complex scalar mixes the two parts of each element, which no real product can do in place. So
/// A·B goes into scratch memory a panel at a time, and is scaled on its way to C.
unsafe fn with_complex_scalars(runner: &Runner, call: &Call) -> Result<()> {
    let ([m, n, _], budget) = (call.sides(), budget(runner.device));
    // The cuts of n do not depend on m, as batch invariance needs.
    let cols = n.min(budget / LEAST_ROWS);
    let rows = m.min(budget / cols);
    let items = (budget / (rows * cols)).min(call.c.layout.batch());
    let scratch = Scratch::new(runner, call, items * rows * cols).map_err(|it| runner.blame(it))?;
    for batch in call.batches(items) {
        for range in cuts(m, rows) {
            for panel in cuts(n, cols).map(|it| batch.slice(ROWS, range.clone()).slice(COLS, it)) {
                // SAFETY: the caller's promise covers the panel, and the scratch memory holds one.
                unsafe { scratch.multiply(runner, &panel) }?;
            }
        }
    }
    Ok(())
}

/// Device memory for alpha and beta, and then for a panel of C for each of them that is complex.
/// Dropping it waits for the work that uses it.
struct Scratch {
    storage: Storage,
    panel_bytes: usize,
}

/// The room for the scalars, and the alignment of the panels.
const HEAD_BYTES: usize = 256;

impl Scratch {
    fn new(runner: &Runner, call: &Call, elements: usize) -> Result<Self> {
        let panel_bytes = (elements * call.c.dtype.size()).next_multiple_of(HEAD_BYTES);
        let panels = [call.alpha, call.beta].iter().filter(|it| it.im != 0.0).count();
        let storage = Storage::new(runner.device, HEAD_BYTES + panels * panel_bytes)?;
        // The row (x, y) times such a matrix is the scalar times x + iy.
        let matrices = [call.alpha, call.beta].map(|it| [it.re, it.im, -it.im, it.re]);
        let singles = matrices.map(|matrix| matrix.map(|it| it as f32));
        let bytes = match call.c.dtype {
            DType::C64 => bytemuck::bytes_of(&singles),
            _ => bytemuck::bytes_of(&matrices),
        };
        // SAFETY: the storage is new, and its head holds the bytes.
        unsafe {
            match storage.is_on_host() {
                true => storage.memory().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()),
                false => storage.write(0, bytes)?,
            }
        }
        Ok(Self { storage, panel_bytes })
    }

    fn operand(&self, offset: usize, dtype: DType, layout: Layout) -> Operand {
        let memory = if self.storage.is_on_host() { Memory::Host } else { Memory::Device };
        Operand::new(dtype, layout)
            .at(self.storage.memory().cast::<u8>().wrapping_add(offset), memory)
    }

    /// Computes one panel, which has one batch axis and fits the scratch memory.
    unsafe fn multiply(&self, runner: &Runner, call: &Call) -> Result<()> {
        let Call { c, alpha, beta, .. } = *call;
        // The panels lie as C does, and are walked along their contiguous axis.
        let by_column = !c.is_contiguous(COLS) && c.is_contiguous(ROWS);
        let turned = |it: Operand| if by_column { it.t() } else { it };
        let panel = |index: usize| {
            let layout = Layout::dense(turned(c).layout.shape);
            turned(self.operand(HEAD_BYTES + index * self.panel_bytes, c.dtype, layout))
        };
        // `to` = scalar·`from` + `keep`·`to`, where each element is a row of two real numbers.
        let scale = |scalar: usize, from: Operand, to: Operand, keep: f64, target| {
            let pairs = |it: Operand| {
                let mut real = turned(it).part(0);
                real.layout.shape.rotate_left(1);
                real.layout.strides.rotate_left(1);
                (real.layout.shape[COLS], real.layout.strides[COLS]) = (2, 1);
                real
            };
            let real = c.dtype.real();
            let matrix = self.operand(scalar * 4 * real.size(), real, Layout::row_major(2, 2));
            let spec = runner.elementwise([pairs(from), matrix, pairs(to)], keep);
            // SAFETY: the caller's promise; `from` and `to` are different ones of C and the panels.
            unsafe { runner.run(&spec, target) }.map(drop)
        };

        let mut sums = panel(0);
        let real_alpha = if alpha.im == 0.0 { alpha } else { c128::ONE };
        let unscaled = Call { c: sums, alpha: real_alpha, beta: c128::ZERO, ..*call };
        // SAFETY: the caller's promise.
        unsafe { with_real_scalars(runner, &unscaled, Target::Scratch) }?;
        if beta.im == 0.0 {
            return scale(0, sums, c, beta.re, Target::C);
        }
        if alpha.im != 0.0 {
            scale(0, sums, panel(1), 0.0, Target::Scratch)?;
            sums = panel(1);
        }
        scale(1, c, sums, 1.0, Target::Scratch)?;
        // SAFETY: the caller's promise.
        unsafe { runner.add(turned(c), 0.0, None, Some(turned(sums))) }
    }
}
