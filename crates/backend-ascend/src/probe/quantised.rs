//! A probe's B as quantised weights.

use crossgemm_api::Result;
use crossgemm_api::quant::{Codebook, Rows, Scheme, Shift, Source};

use super::{Probe, col_kind};

/// The scale of a group, in the columns of one kind.
pub fn scale(group: usize, kind: usize) -> f64 {
    [1.0, 2.0, 0.5][(group + kind) % 3]
}

/// The scheme has integer codes of at least 3 bits, and no super-groups.
pub struct Quantised<'a> {
    probe: &'a Probe,
    scheme: Scheme,
    order: Option<Vec<u32>>,
}

impl<'a> Quantised<'a> {
    pub fn new(probe: &'a Probe, scheme: Scheme) -> Self {
        let of = |matrix| (0..probe.b.rows()).map(move |p| probe.column_at(matrix, p) as u32);
        let order = probe.reordered.then(|| (0..probe.b.batch()).flat_map(of).collect());
        Self { probe, scheme, order }
    }
}

impl Source for Quantised<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.matrices() * self.probe.b.cols(), self.probe.b.rows()]
    }

    fn matrices(&self) -> usize {
        self.probe.b.batch()
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.order.as_deref()
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        let (Self { probe, scheme, .. }, [scales, shifts, ..]) = (self, rows.numbers);
        let (n, k) = (probe.b.cols(), probe.b.rows());
        for (index, code) in rows.codes.iter_mut().enumerate() {
            let (row, p) = (index / k, index % k);
            let (kind, group) = (col_kind((first + row) / n, (first + row) % n), p / scheme.group);
            let zero = match scheme.codebook {
                Codebook::Signed => 1 << (scheme.bits - 1),
                _ => 2 + (group + 2 * kind) % 4,
            } as f64;
            let (own, scale) = (row * k.div_ceil(scheme.group) + group, scale(group, kind));
            *code = (probe.b_value(p, kind) / scale + zero) as u8;
            scales[own] = scale as f32;
            if let Some(shift) = shifts.get_mut(own) {
                *shift = if scheme.shift == Shift::Offset { -zero * scale } else { zero } as f32;
            }
        }
        Ok(())
    }
}
