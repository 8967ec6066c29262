//! How the weights of a matrix are encoded.

use half::{bf16, f16};

use crate::options::named_enum;
use crate::{Error, Result};

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Codebook {
    /// The code itself.
    Unsigned,
    /// The code less 2^(bits − 1). This is not two's complement.
    Signed,
    /// An entry of this table, for codes of 4 bits.
    Table([f32; 16]),
    /// FP8 with 4 bits of exponent and no infinity.
    E4M3,
    /// FP8 with 5 bits of exponent.
    E5M2,
}

named_enum! {
    /// A type that holds every scale or offset of one kind exactly, so that it may be stored so.
    ScaleType, "type of scale" {
        /// IEEE single precision.
        F32 = 0, "f32";
        /// IEEE half precision.
        F16 = 1, "f16";
        /// bfloat16.
        BF16 = 2, "bf16";
        /// A power of two from 2⁻¹²⁷ to 2¹²⁷.
        E8M0 = 3, "e8m0";
        /// As [`Codebook::E4M3`].
        E4M3 = 4, "e4m3";
        /// An integer from −128 to 127.
        I8 = 5, "i8";
        /// An integer from 0 to 255.
        U8 = 6, "u8";
    }
}

named_enum! {
    /// How a group moves its values off zero. Only [`Codebook::Unsigned`] has a shift.
    Shift, "shift" {
        /// It does not.
        None = 0, "none";
        /// By a zero point, which is a code.
        ZeroPoint = 1, "zero_point";
        /// By an offset of the scales' type.
        Offset = 2, "offset";
    }
}

/// The second level of scales, and of offsets if the groups have them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SuperGroups {
    /// Weights along k in each: a multiple of the group, or at least k.
    pub length: usize,
    /// The type of their scales and offsets.
    pub scale_type: ScaleType,
    /// Whether a super-group's scale divides those of its groups, rather than multiplies them.
    pub divides: bool,
}

/// How the weights of a matrix are encoded.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scheme {
    /// The bits of a code, from 1 to 8.
    pub bits: u32,
    /// What a code stands for.
    pub codebook: Codebook,
    /// Weights along k that share a scale; at least k for a scale per row or per tensor.
    pub group: usize,
    /// The type of the groups' scales and offsets.
    pub scale_type: ScaleType,
    /// The groups' zero points or offsets.
    pub shift: Shift,
    /// The second level, if there is one.
    pub super_groups: Option<SuperGroups>,
}

impl Scheme {
    /// Codes with one scale for each group.
    pub const fn new(bits: u32, codebook: Codebook, group: usize, scale_type: ScaleType) -> Self {
        Self { bits, codebook, group, scale_type, shift: Shift::None, super_groups: None }
    }

    /// Gives each group a zero point or an offset.
    #[must_use]
    pub const fn with_shift(self, shift: Shift) -> Self {
        Self { shift, ..self }
    }

    /// Adds a second level, with the fields of [`SuperGroups`].
    #[must_use]
    pub const fn with_super_groups(
        self,
        length: usize,
        scale_type: ScaleType,
        divides: bool,
    ) -> Self {
        Self { super_groups: Some(SuperGroups { length, scale_type, divides }), ..self }
    }

    /// The types of a row's scales, shifts, super-scales and super-offsets, and how many of each a
    /// row of `k` weights has. Those that the scheme lacks number 0.
    pub fn numbers(&self, k: usize) -> [(ScaleType, usize); 4] {
        let (none, groups) = ((ScaleType::U8, 0), k.div_ceil(self.group));
        let scales = (self.scale_type, groups);
        let supers = self.super_groups.map_or(none, |it| (it.scale_type, k.div_ceil(it.length)));
        match self.shift {
            Shift::None => [scales, none, supers, none],
            Shift::ZeroPoint => [scales, (ScaleType::U8, groups), supers, none],
            Shift::Offset => [scales, scales, supers, supers],
        }
    }

    /// `codebook[code]`.
    pub fn value(&self, code: u8) -> f32 {
        match self.codebook {
            Codebook::Unsigned => code.into(),
            Codebook::Signed => f32::from(code) - (1u32 << self.bits) as f32 / 2.0,
            Codebook::Table(table) => table[usize::from(code % 16)],
            Codebook::E4M3 => ScaleType::E4M3.decode(code.into()),
            Codebook::E5M2 => f16::from_bits(u16::from(code) << 8).to_f32(),
        }
    }

    /// Refuses fields that do not fit together, or with rows of `k` weights.
    pub(crate) fn check(&self, k: usize) -> Result<()> {
        let has_its_bits = match self.codebook {
            Codebook::Unsigned | Codebook::Signed => (1..=8).contains(&self.bits),
            Codebook::Table(table) => self.bits == 4 && table.iter().all(|it| it.is_finite()),
            Codebook::E4M3 | Codebook::E5M2 => self.bits == 8,
        };
        let holds_whole_groups = |SuperGroups { length, .. }| {
            length > 0 && (length >= k || length.is_multiple_of(self.group))
        };
        Err(Error::invalid(match () {
            _ if !has_its_bits => {
                format!("{:?} is no codebook of {} bits", self.codebook, self.bits)
            }
            _ if self.group == 0 => "a group has no weights".into(),
            _ if !self.super_groups.is_none_or(holds_whole_groups) => {
                "a super-group is not made of whole groups".into()
            }
            _ if self.shift != Shift::None && self.codebook != Codebook::Unsigned => {
                "only unsigned codes can have a zero point or an offset".into()
            }
            _ => return Ok(()),
        }))
    }
}

impl ScaleType {
    /// Its bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::E8M0 | Self::E4M3 | Self::I8 | Self::U8 => 1,
        }
    }

    /// The value of its bits.
    #[doc(hidden)]
    #[inline(always)]
    pub fn decode(self, bits: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(bits),
            Self::F16 => f16::from_bits(bits as u16).to_f32_const(),
            Self::BF16 => f32::from_bits(bits << 16),
            Self::E8M0 if bits == 0xff => f32::NAN,
            Self::E8M0 => f32::from_bits((bits << 23).max(1 << 22)),
            Self::E4M3 if bits & 0x7f == 0x7f => f32::NAN,
            Self::E4M3 => {
                let normal = f32::from_bits(((bits & 0x7f) << 20) + (120 << 23));
                let size = if bits & 0x78 == 0 { (bits & 7) as f32 / 512.0 } else { normal };
                f32::from_bits(size.to_bits() | (bits & 0x80) << 24)
            }
            Self::I8 => (bits as i8).into(),
            Self::U8 => (bits as u8).into(),
        }
    }

    /// The bits of a value that it holds. The floating-point types but E8M0 round any other to
    /// nearest, and E4M3 saturates.
    #[doc(hidden)]
    #[inline(always)]
    pub fn encode(self, value: f32) -> u32 {
        match self {
            Self::F32 => value.to_bits(),
            Self::F16 => f16::from_f32_const(value).to_bits().into(),
            Self::BF16 => bf16::from_f32(value).to_bits().into(),
            Self::E8M0 => value.to_bits() >> 23 & 0xff,
            Self::E4M3 => {
                let size = value.abs().min(448.0);
                // Adding 2¹⁴ leaves a multiple of 2⁻⁹, the step of the subnormals, in the last bits.
                let subnormal = (size + 16384.0).to_bits() & 15;
                let rounded = size.to_bits() + 0x7_ffff + (size.to_bits() >> 20 & 1);
                let normal = (rounded >> 20).wrapping_sub(120 << 3);
                (if size < 1.0 / 64.0 { subnormal } else { normal })
                    | (value.to_bits() >> 24 & 0x80)
            }
            Self::I8 => (value as i8 as u8).into(),
            Self::U8 => (value as u8).into(),
        }
    }

    /// Decodes little-endian numbers, for as long as both slices last.
    #[doc(hidden)]
    pub fn read(self, bytes: &[u8], values: &mut [f32]) {
        match self.size() {
            1 => self.read_as::<1>(bytes, values),
            2 => self.read_as::<2>(bytes, values),
            _ => self.read_as::<4>(bytes, values),
        }
    }

    fn read_as<const SIZE: usize>(self, bytes: &[u8], values: &mut [f32]) {
        for (bytes, value) in bytes.as_chunks::<SIZE>().0.iter().zip(values) {
            let mut word = [0; 4];
            word[..SIZE].copy_from_slice(bytes);
            *value = self.decode(u32::from_le_bytes(word));
        }
    }

    /// Encodes numbers as little-endian, for as long as both slices last.
    #[doc(hidden)]
    pub fn write(self, values: &[f32], bytes: &mut [u8]) {
        match self.size() {
            1 => self.write_as::<1>(values, bytes),
            2 => self.write_as::<2>(values, bytes),
            _ => self.write_as::<4>(values, bytes),
        }
    }

    fn write_as<const SIZE: usize>(self, values: &[f32], bytes: &mut [u8]) {
        for (bytes, &value) in bytes.as_chunks_mut::<SIZE>().0.iter_mut().zip(values) {
            bytes.copy_from_slice(&self.encode(value).to_le_bytes()[..SIZE]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ScaleType;

    #[test]
    fn every_narrow_number_comes_back_from_its_value() {
        for &kind in ScaleType::ALL.iter().filter(|kind| kind.size() < 4) {
            for bits in (0..1 << (8 * kind.size())).filter(|&bits| kind.decode(bits).is_finite()) {
                assert_eq!(kind.encode(kind.decode(bits)), bits, "{kind}");
            }
        }
    }

    #[test]
    fn e4m3_rounds_to_nearest_even_and_saturates() {
        let kind = ScaleType::E4M3;
        assert_eq!(
            [1, 8, 0x38, 0xfe].map(|bits| kind.decode(bits)),
            [0.001953125, 0.015625, 1., -448.]
        );
        for bits in 0..0x7e {
            let middle = (kind.decode(bits) + kind.decode(bits + 1)) / 2.0;
            let codes = [middle.next_down(), middle, middle.next_up()].map(|it| kind.encode(it));
            assert_eq!(codes, [bits, bits + bits % 2, bits + 1]);
        }
        assert_eq!(kind.encode(-1e9), 0xfe);
    }
}
