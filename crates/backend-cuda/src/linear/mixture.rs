//! A mixture of experts in five launches: sort the pairs, gather their tokens, two grouped products,
//! and the weighted sum.

use std::ptr::without_provenance_mut;

use crossgemm_api::backend::{Memory, Mixing, Operand, Role};
use crossgemm_api::{DType, Error, Layout, Result};

use super::rows::row_pitch;
use crate::call::{Call, strided};
use crate::driver::Geometry;
use crate::kernel::Variant;
use crate::launch::Launcher;
use crate::params::Divisor;
use crate::params::linear::{MixtureParams, RowsParams};

/// The most pairs, experts and columns that the kernels count.
const LIMIT: usize = 1 << 24;

impl Launcher<'_> {
    /// # Safety
    ///
    /// The layer's memory is valid, and on this GPU.
    pub(crate) unsafe fn mix(&self, layer: &Mixing) -> Result<&'static str> {
        let (gate_up, down) = (layer.gate_up(), layer.down());
        let (tokens, top_k, count) = (down.m(), layer.experts().layout().cols(), down.batch());
        let (call, pairs) = (Call::new(&gate_up)?, tokens.saturating_mul(top_k));
        let sum_blocks = tokens.saturating_mul(down.n().div_ceil(8)).div_ceil(128);
        if [pairs, count, call.k, down.n(), sum_blocks / 64].iter().any(|&size| size >= LIMIT) {
            return Err(Error::unsupported("the layer is too large to route at once"));
        }

        let on_device = |dtype, layout, address| {
            Operand::new(dtype, layout).at(without_provenance_mut(address), Memory::Device)
        };
        let (dtype, pitch) = (call.math.dtype(), |cols| row_pitch(cols, call.math));
        let rows = |cols, address| {
            on_device(dtype, Layout::strided(pairs, cols, pitch(cols) as isize, 1), address)
        };
        // The results take the place of the gathered tokens.
        let wide = self.scratch(pairs * pitch(call.k.max(down.n())) * dtype.size())?;
        let (hidden, numbers) = (
            self.scratch(pairs * pitch(down.k()) * dtype.size())?,
            self.scratch(4 * (count + pairs))?,
        );
        let stages = [
            rows(call.k, wide.address),
            rows(down.k(), hidden.address),
            rows(down.n(), wide.address),
        ];
        let ends = on_device(DType::I32, Layout::row_major(1, count), numbers.address);
        let params = MixtureParams {
            experts: strided(&layer.experts()),
            weights: strided(&layer.weights()),
            results: strided(&stages[2]),
            output: strided(&down.c()),
            ends: numbers.address,
            slots: numbers.address + 4 * count,
            tokens: tokens as u32,
            top_k: Divisor::new(top_k as u32),
            count: count as u32,
            columns: down.n() as u32,
        };
        let gather = RowsParams {
            slots: params.slots,
            rows: params.tokens,
            top_k: top_k as u32,
            ..RowsParams::new(&call, wide.address, pitch(call.k))
        };
        let [first, second] = [(gate_up, 0), (down, 1)].map(|(spec, index)| {
            spec.with_rows(stages[index], stages[index + 1]).with_operand(Role::GroupEnds, ends)
        });
        // SAFETY: the caller's promise. Each pair has a row of each stage, and slots are below `pairs`.
        unsafe {
            self.run(Variant::MoeSort, Geometry::plain(params.count, 1024), &params)?;
            self.copy_rows([call.math; 2], tokens, &gather)?;
            let name = self.multiply(&first)?;
            self.multiply(&second)?;
            self.run(Variant::MoeSum(dtype), Geometry::plain(sum_blocks as u32, 128), &params)?;
            Ok(name)
        }
    }
}
