//! The forms of the linear kernels, and their ways to read weights.

use super::Math;
use crate::chip::{Arch, Chip};

/// The kinds of code of quantised weights; see `quantised_layout.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Codes {
    Int4,
    Int6,
    Int8,
    Table,
    Fp8,
}

impl Codes {
    pub const ALL: [Self; 5] = [Self::Int4, Self::Int6, Self::Int8, Self::Table, Self::Fp8];

    /// The words that hold 16 of them.
    pub fn words(self) -> usize {
        match self {
            Self::Int4 | Self::Table => 2,
            Self::Int6 => 3,
            Self::Int8 | Self::Fp8 => 4,
        }
    }
}

/// See `quantised_decoders.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Decoder {
    Widening(Codes),
    /// The type of the scales, and the most groups in a k tile.
    Int4(Math, u32),
    /// For one group in a k tile, whose scale it applies to the sums.
    Int4Sums(Math),
    Mxfp4,
    /// Weights of this type go to the instruction as they are, in `linear.cu`: from any strided matrix,
    /// or from the layout of quantised weights.
    Strided(Math),
    Packed(Math),
}

impl Decoder {
    /// Those that a form has for activations of this type.
    pub fn all(form: &Form, math: Math) -> Vec<Self> {
        let fp8 = [Math::E4M3, Math::E5M2];
        match math {
            Math::I8 if form.is_tall => return vec![Self::Strided(math)],
            Math::I8 => return vec![Self::Strided(math), Self::Packed(math)],
            Math::E4M3 => return [fp8.map(Self::Strided), fp8.map(Self::Packed)].concat(),
            Math::E5M2 => return fp8.map(Self::Strided).to_vec(),
            _ if form.is_tall => return Vec::new(),
            _ => {}
        }
        let mut all = Vec::from(Codes::ALL.map(Self::Widening));
        all.push(Self::Strided(math));
        for scales in [Math::F16, Math::BF16] {
            let in_pairs = scales == Math::F16 || math == Math::BF16;
            all.extend(in_pairs.then_some(Self::Int4(scales, 4)));
            all.extend(match form.scales_sums() {
                true => Some(Self::Int4Sums(scales)),
                false => in_pairs.then_some(Self::Int4(scales, 1)),
            });
        }
        all.extend((math == Math::BF16).then_some(Self::Mxfp4));
        all
    }

    /// The fastest one for the same weights in a form.
    pub fn in_form(self, form: &Form, math: Math) -> Self {
        match self {
            Self::Int4Sums(Math::BF16) if !form.scales_sums() && math == Math::F16 => {
                Self::Widening(Codes::Int4)
            }
            Self::Int4(scales, 1) | Self::Int4Sums(scales) => match form.scales_sums() {
                true => Self::Int4Sums(scales),
                false => Self::Int4(scales, 1),
            },
            other => other,
        }
    }

    pub fn codes(self) -> Codes {
        match self {
            Self::Widening(codes) => codes,
            Self::Int4(..) | Self::Int4Sums(_) => Codes::Int4,
            Self::Mxfp4 => Codes::Table,
            Self::Packed(Math::I8) => Codes::Int8,
            Self::Packed(_) | Self::Strided(_) => Codes::Fp8,
        }
    }

    /// The type of the weights, if they need no decoding.
    pub fn undecoded(self) -> Option<Math> {
        if let Self::Strided(math) | Self::Packed(math) = self { Some(math) } else { None }
    }

    /// The lines of 128 bytes that a k tile has of each row of A.
    pub fn steps(self) -> u32 {
        if self.undecoded().is_some() { 1 } else { 2 }
    }
}

/// The instruction of the kernel, and the rows of A that its tile can have.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub name: &'static str,
    /// Whether it has `wgmma`, TMA and clusters, or else `mma.sync` and `cp.async`.
    pub is_hopper: bool,
    /// Whether A's rows are the instruction's rows, as in `linear_tall.cu`, and not its columns.
    pub is_tall: bool,
    /// The least, the greatest and the step.
    widths: [u32; 3],
    /// The most blocks on one SM. Two of `mma.sync` would spill registers.
    pub blocks: u32,
}

const NARROW: Form =
    Form { name: "linear-wgmma", is_hopper: true, is_tall: false, widths: [16, 32, 16], blocks: 2 };

pub(crate) static FORMS: [Form; 5] = [
    NARROW,
    Form { widths: [48, 64, 16], ..NARROW },
    Form { widths: [80, 256, 16], blocks: 1, ..NARROW },
    Form { name: "linear-tall", is_tall: true, widths: [128, 256, 128], blocks: 1, ..NARROW },
    Form { name: "linear-mma", is_hopper: false, widths: [8, 64, 8], blocks: 1, ..NARROW },
];

impl Form {
    pub const CONSUMER_WARPS: u32 = 8;
    /// The most parts into which the kernel cuts the k of a grouped product.
    pub const MOST_GROUPED_PARTS: u32 = 8;

    /// The rows of the boxes in which a warp stores a tall tile.
    pub const BOX_ROWS: u32 = 16;

    /// The bytes of one warp's accumulators, which are an eighth of the tile.
    pub fn warp_sum_bytes(width: u32) -> u32 {
        4 * 16 * width
    }

    pub fn runs(&self, chip: &Chip) -> bool {
        if self.is_hopper { chip.arch == Arch::HOPPER } else { chip.arch >= Arch::AMPERE }
    }

    /// Whether the planner takes it without being asked to.
    pub fn is_chosen(&self, chip: &Chip) -> bool {
        self.runs(chip) && self.is_hopper == (chip.arch == Arch::HOPPER)
    }

    pub fn widths(&self) -> impl Iterator<Item = u32> + Clone + use<> {
        (self.widths[0]..=self.widths[1]).step_by(self.widths[2] as usize)
    }

    /// The widths of its instruction. Sums that are promoted need registers beside the accumulators, so a wide
    /// tile of 8-bit inputs goes in chunks.
    pub fn instruction_widths(
        &self,
        math: Math,
    ) -> std::iter::StepBy<std::ops::RangeInclusive<u32>> {
        let [least, most, step] = self.widths;
        let chunk = if self.is_tall { 128 } else { 64 };
        let widths = if math.size() == 1 && most > 64 { chunk..=chunk } else { least..=most };
        widths.step_by(step as usize)
    }

    pub fn max_width(&self) -> u32 {
        self.widths[1]
    }

    /// Whether it has registers for a second set of accumulators.
    pub fn scales_sums(&self) -> bool {
        self.max_width() <= 32
    }

    /// Whether it can store through shared memory. Wide tiles of weights that need no decoding are done so
    /// soon that the store matters.
    pub fn stages_stores(&self, decoder: Decoder) -> bool {
        decoder.undecoded().is_some() && self.max_width() > 64
    }

    pub fn threads(&self) -> u32 {
        32 * (Self::CONSUMER_WARPS + if self.is_hopper { 4 } else { 2 })
    }
}
