//! The launches of one product: its inputs widened if need be, the cube, then the epilogue.

use crossgemm_api::backend::{Memory, Role, Spec};
use crossgemm_api::{Activation, DType, Layout, Result};

use super::array::{Array, Scale};
use super::cube::{Left, Right, Sums};
use super::epilogue::{Epilogue, Factor};
use super::widen::Coded;
use super::{Job, Plan, admit, reorder};
use crate::weights::nz::Nz;
use crate::weights::quantised::Packing;

/// The deepest sum of i8 products that cannot overflow i32.
const MAX_INT8_K: usize = i32::MAX as usize / (128 * 128);

/// The operands that a mixture replaces with its own.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub a: Array,
    pub c: Array,
    pub ends: Option<Array>,
}

impl Plan {
    pub(super) fn product(&mut self, job: &Job, Rows { mut a, mut c, ends }: Rows) -> Result<()> {
        let spec = &job.spec;
        let (forced, activation) = admit(spec)?;
        let (mut b, mut residual) = (Array::new(spec.b()), Array::of(spec, Role::Residual));

        // The cube stores rows only, but a column-major C is the row-major Bᵀ·Aᵀ.
        let is_plain = spec.operand_count() == 3 + usize::from(residual.is_some());
        let may_swap = is_plain && spec.b().memory() != Memory::Packed && !spec.batch_invariant();
        if may_swap && c.rows().is_none() && c.t().rows().is_some() {
            (a, b, c, residual) = (b.t(), a.t(), c.t(), residual.map(Array::t));
        }
        let out = if c.rows().is_some() { c } else { self.dense(c.dtype, c.layout) };
        // Rows after the last group stay as they are.
        if out != c && (spec.beta() != 0.0 || ends.is_some()) {
            self.copy(c, out);
        }

        let mut by_rows = |array: Option<Array>| array.map(|array| self.by_rows(array));
        let factor = |bias| Factor { bias, ..Factor::default() };
        let mut epilogue = Epilogue {
            gate: factor(by_rows(Array::of(spec, Role::Bias))),
            up: spec.up().map(|_| factor(by_rows(Array::of(spec, Role::UpBias)))),
            residual: by_rows(residual),
            alpha: spec.alpha() as f32,
            old: (spec.beta() != 0.0).then_some((spec.beta() as f32, out)),
            activation,
            ends,
            ..Epilogue::default()
        };
        if spec.k() == 0 {
            self.finish(epilogue, out);
        } else {
            let (a, right, up) = self.inputs(job, a, b, &mut epilogue);
            let left = self.left(a, ends, forced, spec.batch_invariant());
            self.multiply_and_finish(spec, &left, (right, up), epilogue, out);
        }
        if out != c {
            self.copy(out, c);
        }
        Ok(())
    }

    /// A, B and up for the cube. Where up is left out of a gated call, B has its columns too.
    /// Scales that can wait until after the sums go into `epilogue`.
    fn inputs(
        &mut self,
        Job { spec, is_reordered }: &Job,
        a: Array,
        b: Array,
        epilogue: &mut Epilogue,
    ) -> (Array, Right, Option<Right>) {
        let up = Array::of(spec, Role::Up);
        if let Some(packing) = Packing::of(spec, *is_reordered) {
            let picks = reorder::picks(packing, b, spec.b_item());
            let a = picks.map_or(a, |picks| self.reordered(a, picks, epilogue.ends));
            return (a, Right::Coded(Coded::packed(packing, b, spec.b_item(), a.dtype)), None);
        }
        if spec.b().memory() == Memory::Packed {
            return (a, Right::nz(Nz::of(spec), b, spec.b_item()), None);
        }
        if !spec.is_scaled() {
            let follows = |up: &Array| *up == b.columns(spec.n(), spec.n());
            return match up.filter(follows) {
                Some(_) => (a, Right::Dense(b.columns(0, 2 * spec.n())), None),
                None => (a, Right::Dense(b), up.map(Right::Dense)),
            };
        }

        let of_b = |of_up| {
            Array::of(spec, Role::BScale).map(|it| Scale::new(it, spec.b_scale_columns(of_up)))
        };
        let of_a = Array::of(spec, Role::AScale).map(|it| Scale::new(it.t(), [0, 1, 1]));
        let mut scales = [of_a, of_b(false), of_b(true)];
        // Codes are exact in f16, but not their products with a scale.
        let mut wide = DType::F32;
        if !scales.iter().flatten().any(|scale| scale.varies_along_k()) {
            let [row_scale, of_gate, of_up] = std::mem::take(&mut scales);
            (epilogue.row_scale, epilogue.gate.scale, wide) = (row_scale, of_gate, DType::F16);
            epilogue.up.iter_mut().for_each(|factor| factor.scale = of_up);
            if a.dtype == DType::I8 && spec.k() <= MAX_INT8_K {
                return (a, Right::Dense(b), up.map(Right::Dense));
            }
        }
        let a = self.coded(a.t(), scales[0], wide);
        let a = self.widened(a).t();
        let b = self.coded(b, scales[1], wide);
        (a, Right::Coded(b), up.map(|up| Right::Coded(self.coded(up, scales[2], wide))))
    }

    fn multiply_and_finish(
        &mut self,
        spec: &Spec,
        left: &Left,
        (right, up): (Right, Option<Right>),
        mut epilogue: Epilogue,
        out: Array,
    ) {
        let (wide, n) = (left.input.accumulator(), out.layout.cols());
        let like = Layout::row_major(out.layout.rows(), right.columns())
            .batched(out.layout.batch(), out.layout.batch_stride());
        // The strides of a B that is not packed already part the gate from up.
        let alternates =
            spec.is_interleaved() && spec.b().memory() == Memory::Packed && like.cols() > n;
        let splits = if alternates { 1 } else { self.splits(left, like, out.dtype) };
        let is_single = splits == 1 && epilogue.up.is_none();

        let relu = spec.activation() == Activation::Relu && self.target.cube_relu;
        let only_stores = epilogue.alpha == 1.0
            && (relu || spec.activation() == Activation::None)
            && !spec.is_scaled()
            && epilogue.old.is_none()
            && epilogue.residual.is_none();
        if is_single && only_stores {
            let bias = epilogue.gate.bias.map(|bias| self.in_f32(bias));
            return self.multiply(left, right, bias, relu, Sums::whole(out));
        }

        let in_place = is_single && out.dtype == wide && !spec.reads(Role::C);
        let mut sum = |right| {
            let sums = if in_place { Sums::whole(out) } else { self.sums(wide, like, splits) };
            if alternates && left.ends.is_some() {
                // `repack` will also read the rows after the last group, so they are cleared.
                self.finish(Epilogue::default(), sums.first.first_item());
            }
            self.multiply(left, right, None, false, sums);
            sums
        };
        let (gate, up) = (sum(right), up.map(sum));
        let mut half = |index| match alternates {
            true => Sums::whole(self.dense_copy(gate.first.every_other_column(index))),
            false => gate.columns(index * n, n),
        };
        epilogue.gate.sums = Some(half(0));
        if let Some(factor) = &mut epilogue.up {
            factor.sums = Some(up.unwrap_or_else(|| half(1)));
        }
        self.finish(epilogue, out);
    }
}
