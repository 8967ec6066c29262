//! Quantised weights in device memory, laid out as `kernels/quantised.cuh` reads them.

use crossgemm_api::backend::Buffer;
use crossgemm_api::quant::{Codebook, Reader, Rows, Scheme, Shift, words};
use crossgemm_api::{Error, Result};

use crate::kernel::Codes;
use crate::params::{self, Divisor, Numbers};

/// The rows of a strip, the columns of a step, and those of them that one lane has.
pub(super) const STRIP: usize = 16;
pub(super) const STEP: usize = 64;
const RUN: usize = 16;
/// The bytes of one word of every lane, for both of its rows.
const PLANE_BYTES: usize = 32 * 8;

/// The kernels count a strip's bytes and a weight's rows in 31 bits.
const MAX_K: usize = 1 << 24;
const MAX_N: usize = 1 << 30;

/// What is packed on the host before it is copied.
const UPLOAD_BYTES: usize = 16 << 20;

pub(crate) struct Weights {
    pub(super) scheme: Scheme,
    pub(super) n: usize,
    pub(super) codes: Codes,
    pub(super) params: params::Weights,
    pub bytes: usize,
    _memory: Box<dyn Buffer>,
}

/// The kind of the codes, and the layout of n×k weights without their addresses.
pub(super) fn layout(scheme: Scheme, [n, k]: [usize; 2]) -> Result<(Codes, params::Weights)> {
    let codes = match (scheme.codebook, scheme.bits) {
        (Codebook::Table(_), _) => Codes::Table,
        (Codebook::E4M3 | Codebook::E5M2, _) => Codes::Fp8,
        (Codebook::Unsigned | Codebook::Signed, ..=4) => Codes::Int4,
        (Codebook::Unsigned | Codebook::Signed, ..=6) => Codes::Int6,
        (Codebook::Unsigned | Codebook::Signed, _) => Codes::Int8,
        _ => return Err(Error::unsupported("no kernel decodes these weights")),
    };
    if k > MAX_K || n > MAX_N {
        return Err(Error::unsupported(format!("no kernel takes quantised weights of {n}×{k}")));
    }
    let (steps, super_group) =
        (k.div_ceil(STEP).max(1), scheme.super_groups.map_or(k, |it| it.length));
    let groups =
        [scheme.group, super_group].map(|length| if length >= k { steps * STEP } else { length });
    if !groups.iter().all(|length| length.is_multiple_of(RUN)) {
        return Err(Error::unsupported(format!("the kernels need groups in multiples of {RUN}")));
    }

    let (mut end, kinds) = (steps * codes.words() * PLANE_BYTES, scheme.numbers(1));
    let numbers = std::array::from_fn(|index| {
        let (offset, (kind, has)) = (end as u32, kinds[index]);
        end += has * kind.size() * STRIP * (steps * STEP).div_ceil(groups[index / 2]);
        Numbers { offset, size: (has * kind.size()) as u32, kind: kind as u32 }
    });
    let weights = params::Weights {
        data: 0,
        order: 0,
        strip_bytes: end.next_multiple_of(128),
        k: k as u32,
        steps: steps as u32,
        strips: n.div_ceil(STRIP) as u32,
        numbers,
        groups: groups.map(|length| Divisor::new(length as u32)),
        divides: scheme.super_groups.is_some_and(|it| it.divides).into(),
        has_zero_points: (scheme.shift == Shift::ZeroPoint).into(),
        exponent_gap: if scheme.codebook == Codebook::E5M2 { 3 } else { 4 },
        zero: -scheme.value(0),
        table: std::array::from_fn(|code| scheme.value(code as u8)),
    };
    Ok((codes, weights))
}

impl Weights {
    pub fn new(
        mut reader: Reader,
        allocate: impl FnOnce(usize) -> Result<Box<dyn Buffer>>,
    ) -> Result<Self> {
        let ([n, k], scheme) = (reader.shape(), reader.scheme());
        let (codes, mut params) = layout(scheme, [n, k])?;
        let order = Vec::from_iter(
            reader
                .column_order()
                .iter()
                .flat_map(|order| order.iter().flat_map(|it| it.to_le_bytes())),
        );
        let (strip_bytes, all_strips) =
            (params.strip_bytes, params.strips as usize * params.strip_bytes);
        let mut memory = allocate(all_strips + order.len())?;

        let (mut staged, mut sent) = (Vec::new(), 0);
        for first in (0..n).step_by(Reader::ROWS) {
            let (rows, start) = (reader.read(first, Reader::ROWS.min(n - first))?, staged.len());
            rows.require_finite(scheme)?;
            staged.resize(start + rows.count.div_ceil(STRIP) * strip_bytes, 0);
            for row in 0..rows.count {
                pack_row(
                    &params,
                    scheme,
                    codes,
                    &rows,
                    row,
                    &mut staged[start + row / STRIP * strip_bytes..],
                );
            }
            if staged.len() >= UPLOAD_BYTES || first + rows.count == n {
                memory.write(sent, &staged)?;
                sent += staged.len();
                staged.clear();
            }
        }
        params.data = memory.address();
        if !order.is_empty() {
            memory.write(all_strips, &order)?;
            params.order = params.data + all_strips;
        }
        Ok(Self { scheme, n, codes, params, bytes: all_strips + order.len(), _memory: memory })
    }
}

/// Puts one of the `rows` in its place of a `strip` of zeros.
fn pack_row(
    layout: &params::Weights,
    scheme: Scheme,
    codes: Codes,
    rows: &Rows,
    row: usize,
    strip: &mut [u8],
) {
    fn pack_codes<const WORDS: usize>(codes: &[u8], first: usize, strip: &mut [u8]) {
        for (run, words) in words::<WORDS>(codes).enumerate() {
            let place = first + run / 4 * WORDS * PLANE_BYTES + run % 4 * 8;
            for (plane, word) in words.into_iter().enumerate() {
                strip[place + plane * PLANE_BYTES..][..4].copy_from_slice(&word.to_le_bytes());
            }
        }
    }

    let (k, [pair, half]) = (layout.k as usize, [row % 8, row % STRIP / 8]);
    let pack = match codes.words() {
        2 => pack_codes::<2>,
        3 => pack_codes::<3>,
        _ => pack_codes::<4>,
    };
    pack(&rows.codes[row * k..][..k], pair * 32 + half * 4, strip);
    for ((numbers, (kind, each)), Numbers { offset, .. }) in
        rows.numbers.iter().zip(scheme.numbers(k)).zip(layout.numbers)
    {
        for (group, value) in numbers[row * each..][..each].chunks(1).enumerate() {
            kind.write(
                value,
                &mut strip[offset as usize + (group * STRIP + 2 * pair + half) * kind.size()..],
            );
        }
    }
}
