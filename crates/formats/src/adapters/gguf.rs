//! ggml's types, whose blocks each hold some codes of a row together with their scales.

use crossgemm_api::Result;
use crossgemm_api::quant::Codebook::{Signed, Table, Unsigned};
use crossgemm_api::quant::ScaleType::{self, E8M0, F16, I8, U8};
use crossgemm_api::quant::{Codebook, Rows, Scheme, Shift, Source};
use crossgemm_tensor_files::stored_bytes;

use super::Parts;
use crate::{Tensor, Weight, named};

pub struct Type {
    pub name: &'static str,
    pub scheme: Scheme,
    /// Reads whole blocks.
    read: fn(&[u8], Rows),
}

/// The values of IQ4_NL and IQ4_XS.
const NONLINEAR: Codebook = Table([
    -127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.,
]);

/// Blocks of 32 weights with a scale.
const fn small(bits: u32, codebook: Codebook) -> Scheme {
    Scheme::new(bits, codebook, 32, F16)
}

/// Blocks of 256 weights with a scale, and an integer one for each group.
const fn large(bits: u32, codebook: Codebook, group: usize, scale_type: ScaleType) -> Scheme {
    Scheme::new(bits, codebook, group, scale_type).with_super_groups(256, F16, false)
}

macro_rules! types {
    ($($name:literal: $scheme:expr, $block:ident;)+) => {
        &[$(Type { name: $name, scheme: $scheme, read: |bytes, rows| each_block(bytes, rows, $block) }),+]
    };
}

pub const TYPES: &[Type] = types! {
    "Q4_0": small(4, Signed), q4_0;
    "Q4_1": small(4, Unsigned).with_shift(Shift::Offset), q4_1;
    "Q5_0": small(5, Signed), q5_0;
    "Q5_1": small(5, Unsigned).with_shift(Shift::Offset), q5_1;
    "Q8_0": small(8, Signed), q8_0;
    "IQ4_NL": small(4, NONLINEAR), q4_0;
    "MXFP4": named::MXFP4, mxfp4;
    "Q2_K": large(2, Unsigned, 16, U8).with_shift(Shift::Offset), q2_k;
    "Q3_K": large(3, Signed, 16, I8), q3_k;
    "Q4_K": large(4, Unsigned, 32, U8).with_shift(Shift::Offset), q4_k;
    "Q5_K": large(5, Unsigned, 32, U8).with_shift(Shift::Offset), q5_k;
    "Q6_K": large(6, Signed, 16, I8), q6_k;
    "IQ4_XS": large(4, NONLINEAR, 32, I8), iq4_xs;
};

struct Blocks<'a> {
    kind: &'static Type,
    shape: [usize; 2],
    bytes: &'a [u8],
}

pub fn weight<'a>(parts: &Parts<'a, '_>) -> Result<Option<Weight<'a>>> {
    let Some(Tensor { dtype, shape, bytes, .. }) = parts.optional("*")? else { return Ok(None) };
    let (Some(kind), Some((&k, rows))) =
        (TYPES.iter().find(|it| it.name == dtype), shape.split_last())
    else {
        // Only a type of single elements can have a row of one.
        return stored_bytes(dtype, &[1]).map(|_| None).map_err(|_| parts.unsupported(dtype));
    };
    let rows = rows.iter().fold(1, |all: usize, &len| all.saturating_mul(len));
    Weight::quantised(kind.name, shape, Blocks { kind, shape: [rows, k], bytes }).map(Some)
}

impl Source for Blocks<'_> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn scheme(&self) -> Scheme {
        self.kind.scheme
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        (self.kind.read)(&self.bytes[first * (self.bytes.len() / self.shape[0])..], rows);
        Ok(())
    }
}

/// What a block has beside its codes. Those that its type lacks are not looked at.
struct Numbers<const GROUPS: usize> {
    scales: [f32; GROUPS],
    offsets: [f32; GROUPS],
    super_scale: f32,
    super_offset: f32,
}

#[inline(always)]
fn each_block<const BYTES: usize, const WEIGHTS: usize, const GROUPS: usize>(
    bytes: &[u8],
    Rows { codes, numbers: [scales, offsets, super_scales, super_offsets], .. }: Rows,
    read: impl Fn(&[u8; BYTES], &mut [u8; WEIGHTS]) -> Numbers<GROUPS>,
) {
    for (index, (block, codes)) in
        bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0).enumerate()
    {
        let numbers = read(block, codes);
        scales.as_chunks_mut().0[index] = numbers.scales;
        offsets.as_chunks_mut().0.get_mut(index).into_iter().for_each(|it| *it = numbers.offsets);
        super_scales.get_mut(index).into_iter().for_each(|it| *it = numbers.super_scale);
        super_offsets.get_mut(index).into_iter().for_each(|it| *it = numbers.super_offset);
    }
}

#[inline(always)]
fn half(bytes: &[u8]) -> f32 {
    F16.decode(u16::from_le_bytes([bytes[0], bytes[1]]).into())
}

fn one_level(scale: f32, offset: f32) -> Numbers<1> {
    Numbers { scales: [scale], offsets: [offset], super_scale: 0.0, super_offset: 0.0 }
}

fn two_levels<const GROUPS: usize>(
    super_scale: f32,
    scale: impl Fn(usize) -> i8,
) -> Numbers<GROUPS> {
    let scales = std::array::from_fn(|group| scale(group).into());
    Numbers { scales, offsets: [0.0; GROUPS], super_scale, super_offset: 0.0 }
}

/// Adds a field of `BITS` bits to each code, from its bit `lowest` up. `RUN` bytes hold the lowest
/// fields of `RUN` codes, then the next fields of the next `RUN`, and so on.
#[inline(always)]
fn add_fields<const BITS: usize, const RUN: usize>(bytes: &[u8], codes: &mut [u8], lowest: u32) {
    for (index, codes) in codes.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let bytes: [u8; RUN] = bytes.as_chunks().0[index * BITS / 8];
        let (shift, mask) = (index * BITS % 8, (1u8 << BITS) - 1);
        // Eight at a time, since not every vector unit can shift bytes.
        let ((words, rest), (stored, others)) = (codes.as_chunks_mut(), bytes.as_chunks());
        for (codes, bytes) in words.iter_mut().zip(stored) {
            let below = if lowest == 0 { 0 } else { u64::from_le_bytes(*codes) };
            let fields = u64::from_le_bytes(*bytes) >> shift & u64::from_le_bytes([mask; 8]);
            *codes = (below | fields << lowest).to_le_bytes();
        }
        for (code, byte) in rest.iter_mut().zip(others) {
            *code = if lowest == 0 { 0 } else { *code } | (byte >> shift & mask) << lowest;
        }
    }
}

/// A block of 32 has the fifth bits of its codes in one word.
#[inline(always)]
fn five_bits(bytes: &[u8], codes: &mut [u8; 32]) {
    add_fields::<4, 16>(&bytes[4..], codes, 0);
    for (codes, &bits) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
        // A copy of the byte in each of eight, of which each keeps one bit and carries it to its top.
        let own = (u64::from(bits) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
        let fifths = (own + 0x7f7f_7f7f_7f7f_7f7f) >> 3 & 0x1010_1010_1010_1010;
        *codes = (u64::from_le_bytes(*codes) | fifths).to_le_bytes();
    }
}

fn q4_0(block: &[u8; 18], codes: &mut [u8; 32]) -> Numbers<1> {
    add_fields::<4, 16>(&block[2..], codes, 0);
    one_level(half(block), 0.0)
}

fn q4_1(block: &[u8; 20], codes: &mut [u8; 32]) -> Numbers<1> {
    add_fields::<4, 16>(&block[4..], codes, 0);
    one_level(half(block), half(&block[2..]))
}

fn q5_0(block: &[u8; 22], codes: &mut [u8; 32]) -> Numbers<1> {
    five_bits(&block[2..], codes);
    one_level(half(block), 0.0)
}

fn q5_1(block: &[u8; 24], codes: &mut [u8; 32]) -> Numbers<1> {
    five_bits(&block[4..], codes);
    one_level(half(block), half(&block[2..]))
}

fn q8_0(block: &[u8; 34], codes: &mut [u8; 32]) -> Numbers<1> {
    *codes = std::array::from_fn(|index| block[2 + index] ^ 0x80);
    one_level(half(block), 0.0)
}

fn mxfp4(block: &[u8; 17], codes: &mut [u8; 32]) -> Numbers<1> {
    add_fields::<4, 16>(&block[1..], codes, 0);
    one_level(E8M0.decode(block[0].into()), 0.0)
}

fn q2_k(block: &[u8; 84], codes: &mut [u8; 256]) -> Numbers<16> {
    add_fields::<2, 32>(&block[16..], codes, 0);
    Numbers {
        offsets: std::array::from_fn(|group| (block[group] >> 4).into()),
        super_offset: -half(&block[82..]),
        ..two_levels(half(&block[80..]), |group| (block[group] & 15) as i8)
    }
}

fn q3_k(block: &[u8; 110], codes: &mut [u8; 256]) -> Numbers<16> {
    add_fields::<2, 32>(&block[32..], codes, 0);
    add_fields::<1, 32>(block, codes, 2);
    let mut scales = [0; 16];
    add_fields::<4, 8>(&block[96..], &mut scales, 0);
    add_fields::<2, 4>(&block[104..], &mut scales, 4);
    two_levels(half(&block[108..]), |group| scales[group] as i8 - 32)
}

/// The first 16 bytes of Q4_K and Q5_K. Their last four groups' six bits are spread over two bytes.
#[inline(always)]
fn six_bit_scales(block: &[u8]) -> Numbers<8> {
    let number = |group: usize, is_offset: usize| {
        let own = block[4 + 4 * is_offset + group % 4];
        if group < 4 {
            own & 63
        } else {
            (block[8 + group] >> (4 * is_offset) & 15) | (own >> 6) << 4
        }
    };
    Numbers {
        offsets: std::array::from_fn(|group| number(group, 1).into()),
        super_offset: -half(&block[2..]),
        ..two_levels(half(block), |group| number(group, 0) as i8)
    }
}

fn q4_k(block: &[u8; 144], codes: &mut [u8; 256]) -> Numbers<8> {
    add_fields::<4, 32>(&block[16..], codes, 0);
    six_bit_scales(block)
}

fn q5_k(block: &[u8; 176], codes: &mut [u8; 256]) -> Numbers<8> {
    add_fields::<4, 32>(&block[48..], codes, 0);
    add_fields::<1, 32>(&block[16..], codes, 4);
    six_bit_scales(block)
}

fn q6_k(block: &[u8; 210], codes: &mut [u8; 256]) -> Numbers<16> {
    add_fields::<4, 64>(block, codes, 0);
    add_fields::<2, 32>(&block[128..], codes, 4);
    two_levels(half(&block[208..]), |group| block[192 + group] as i8)
}

fn iq4_xs(block: &[u8; 136], codes: &mut [u8; 256]) -> Numbers<8> {
    add_fields::<4, 16>(&block[8..], codes, 0);
    let mut scales = [0; 8];
    add_fields::<4, 1>(&block[4..], &mut scales, 0);
    add_fields::<2, 1>(&block[2..], &mut scales, 4);
    two_levels(half(block), |group| scales[group] as i8 - 32)
}
