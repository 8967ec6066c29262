//! The ways of the linear kernels to read weights.

use crossgemm_api::quant::ScaleType::{self, BF16, E4M3, E8M0, F16, F32, I8, U8};

use crossgemm_api::quant::Shift;

use super::{Form, Math};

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
        // Wide tiles in chunks are the slowest to compile, and E5M2 is rare.
        let has_e5m2 = form.is_tall || form.max_width() <= 64;
        let fp8 = [Math::E4M3, Math::E5M2].into_iter().take(1 + usize::from(has_e5m2));
        match math {
            _ if form.is_skinny() && math.size() == 1 => return Vec::new(),
            Math::I8 if form.is_tall => return vec![Self::Strided(math)],
            Math::I8 => return vec![Self::Strided(math), Self::Packed(math)],
            Math::E4M3 => {
                return fp8.flat_map(|it| [Self::Strided(it), Self::Packed(it)]).collect();
            }
            Math::E5M2 => return fp8.filter(|_| has_e5m2).map(Self::Strided).collect(),
            _ if form.is_tall => return Vec::new(),
            _ => {}
        }
        let mut all = Vec::from(Codes::ALL.map(Self::Widening));
        all.extend((!form.is_skinny()).then_some(Self::Strided(math)));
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

    /// A warp's shared memory for each group of a k tile; see `Exchanging`.
    pub fn group_bytes(self, form: &Form) -> u32 {
        match self {
            Self::Widening(Codes::Table | Codes::Fp8) => 96,
            Self::Widening(_) => 160,
            Self::Int4(..) if form.is_skinny() => 160,
            _ => 0,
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

/// What a main loop of `linear-skinny` is compiled for. Its twin is in `quantised_decoders.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grouping {
    pub scales: ScaleType,
    /// The runs of 16 columns whose sums take the same scale.
    pub runs: u32,
    /// A loop for zero points can also do without them.
    pub shift: Shift,
    pub is_fp4: bool,
}

impl Grouping {
    /// Those that a decoder has, which are those of the published formats. Zero points beside 8-bit
    /// codes would spill registers.
    pub fn all(decoder: Decoder) -> Vec<Self> {
        let of = |scales, runs, shift| Self { scales, runs, shift, is_fp4: false };
        let fp4 = |scales, runs| Self { is_fp4: true, ..of(scales, runs, Shift::None) };
        let [f16, bf16, f32, i8] = [F16, BF16, F32, I8].map(|scales| of(scales, 2, Shift::None));
        let [gptq, gptq_bf16] = [F16, BF16].map(|scales| of(scales, 2, Shift::ZeroPoint));
        let [q_1, q_k] = [F16, U8].map(|scales| of(scales, 2, Shift::Offset));
        let [q2_k, q6_k] = [q_k, i8].map(|it| Self { runs: 1, ..it });
        match (decoder, decoder.codes()) {
            (Decoder::Strided(_) | Decoder::Packed(_), _) => Vec::new(),
            (Decoder::Int4Sums(scales), _) => {
                let scales = if scales == Math::F16 { F16 } else { BF16 };
                vec![of(scales, 8, Shift::None), of(scales, 8, Shift::ZeroPoint)]
            }
            (Decoder::Mxfp4, _) => vec![fp4(E8M0, 8)],
            (_, Codes::Int4) => vec![f16, gptq, gptq_bf16, q_1, q_k, q2_k, q6_k],
            (_, Codes::Int6) => vec![f16, q_1, q_k, q6_k],
            (_, Codes::Int8 | Codes::Fp8) => vec![f16, bf16, f32],
            (_, Codes::Table) => vec![f16, f32, i8, fp4(E4M3, 1), fp4(E8M0, 2)],
        }
    }
}
