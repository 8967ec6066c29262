//! The launches of a mixture of experts: sort, gather, two grouped products and a weighted sum.

use crossgemm_api::backend::Operand;
use crossgemm_api::{DType, Error, Layout, Result};

use super::array::Array;
use super::product::Rows;
use super::{Job, Plan, Target, admit, model};
use crate::kernel::{Call, GATHER_TILE, GatherArgs, RouteArgs};

impl Plan {
    /// The plan for the products and the routing of a [`Mixing`](crossgemm_api::backend::Mixing).
    pub fn of_mixture(jobs: &[Job; 2], routing: [Operand; 2], target: Target) -> Result<Self> {
        let [gate_up, down] = jobs.each_ref().map(|job| &job.spec);
        admit(gate_up).and(admit(down))?;
        let ([chosen, weights], mut plan) = (routing.map(Array::new), Self::empty(target));
        let (tokens, top_k, experts) = (chosen.layout.rows(), chosen.layout.cols(), down.batch());
        let pairs = tokens.saturating_mul(top_k);
        if pairs.max(experts) > i32::MAX as usize {
            return Err(Error::unsupported(
                "the pairs of token and expert are too many for an i32",
            ));
        }

        let mut indices = |count| plan.dense(DType::I32, Layout::row_major(1, count));
        let (ends, token_of_row, row_of_pair) = (indices(experts), indices(pairs), indices(pairs));
        let args = RouteArgs {
            tokens: tokens as i64,
            top_k: top_k as i64,
            experts: experts as i64,
            token_pitch: chosen.layout.row_stride() as i64,
            pair_pitch: chosen.layout.col_stride() as i64,
        };
        let addresses = [chosen, ends, token_of_row, row_of_pair].map(|it| Some(it.address));
        plan.push(Call::Route(args), addresses, model::route_seconds(pairs, experts, &target.chip));

        let [x, y] = [gate_up.a(), down.c()].map(|it| Array::new(it).first_item());
        let [sorted, hidden, results] = [gate_up.k(), down.k(), down.n()]
            .map(|width| plan.dense(x.dtype, Layout::row_major(pairs, width).batched(experts, 0)));
        let x = plan.by_rows(x);
        plan.gather(x, token_of_row, None, sorted);
        plan.product(&jobs[0], Rows { a: sorted, c: hidden, ends: Some(ends) })?;
        plan.product(&jobs[1], Rows { a: hidden, c: results, ends: Some(ends) })?;

        let is_dense = weights.rows().is_some_and(|it| it.row_pitch == top_k as i64);
        let weights = if is_dense { weights } else { plan.dense_copy(weights) };
        let weights = plan.in_f32(weights);
        let out = if y.rows().is_some() { y } else { plan.dense(y.dtype, y.layout) };
        plan.gather(results, row_of_pair, Some(weights), out);
        if out != y {
            plan.copy(out, y);
        }
        Ok(plan)
    }

    /// Each row of `out` has an equal share of the `indices`.
    fn gather(&mut self, source: Array, indices: Array, weights: Option<Array>, out: Array) {
        let (m, n) = (out.layout.rows(), out.layout.cols());
        let (terms, tiles) = (indices.layout.cols() / m, m * n.div_ceil(GATHER_TILE[1]));
        let (chip, bytes) =
            (self.target.chip, m * n * (terms * source.dtype.size() + out.dtype.size()));
        let blocks = chip.cores.min(tiles);
        let args = GatherArgs {
            m: m as i64,
            n: n as i64,
            terms: terms as i64,
            source: source.row_major(),
            out: out.row_major(),
            blocks: blocks as i64,
        };
        let addresses =
            [Some(source), Some(indices), weights, Some(out)].map(|it| it.map(|it| it.address));
        let seconds = model::vector_seconds(bytes as f64, tiles * (terms + 1), blocks, &chip);
        self.push(Call::Gather(args), addresses, seconds);
    }
}
