//! The finite set of kernels: which exist, and the source and configuration of each.

mod decoder;
mod linear;
mod ptx;
mod source;
mod tiles;

use crossgemm_api::{DType, Error, Result};
pub(crate) use decoder::{Codes, Decoder, Grouping};
pub(crate) use linear::{FORMS, Form};
#[cfg(test)]
pub(crate) use source::HEADERS;
pub(crate) use source::Source;
pub(crate) use tiles::{Family, Instruction, Multistage, TILES, Tile, Wgmma};

use crate::chip::{Arch, Chip};

/// The most threads that `rows.cu` has for a row, and the bytes that each can hold while it quantises.
pub(crate) const ROW_THREADS: usize = 512;
pub(crate) const ROW_HELD_BYTES: usize = 64;

/// The arithmetic of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Math {
    F16,
    BF16,
    Tf32,
    F32,
    F64,
    I8,
    E4M3,
    E5M2,
}

impl Math {
    pub const ALL: [Self; 8] =
        [Self::F16, Self::BF16, Self::Tf32, Self::F32, Self::F64, Self::I8, Self::E4M3, Self::E5M2];

    pub fn of(dtype: DType) -> Result<Self> {
        let found = Self::ALL.into_iter().rfind(|math| math.dtype() == dtype);
        found.ok_or_else(|| Error::unsupported(format!("no kernel takes {dtype} inputs")))
    }

    /// The type of the inputs.
    pub fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::Tf32 | Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I8 => DType::I8,
            Self::E4M3 => DType::F8E4M3,
            Self::E5M2 => DType::F8E5M2,
        }
    }

    pub fn size(self) -> usize {
        self.dtype().size()
    }

    pub fn name(self) -> &'static str {
        if self == Self::Tf32 { "tf32" } else { self.dtype().name() }
    }
}

/// How the `wgmma` kernel gets its accumulators to C; see `wgmma_epilogue.cuh`. The other kernels
/// all have the general way. Each does more than the one before, and more slowly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum StorePath {
    /// Only rounds.
    Plain,
    /// Alpha, a bias, ReLU, and the old C or a residual after that, into the inputs' type.
    Linear,
    /// Alpha, a bias, another activation and gating, into the inputs' type.
    Activated,
    /// Any epilogue with at most one addend, in a loop.
    Fused,
    /// Any types and strides too.
    General,
}

impl StorePath {
    const ALL: [Self; 5] = [Self::Plain, Self::Linear, Self::Activated, Self::Fused, Self::General];
}

/// One compiled kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Variant {
    Tiled {
        tile: &'static Tile,
        math: Math,
        /// For A and B, whether k is the contiguous axis.
        k_major: [bool; 2],
        store: StorePath,
    },
    Direct(DType),
    DirectScaled,
    Survey,
    /// Adds splits of k that are of this type.
    Reduce(DType),
    Repack {
        size: usize,
        transposed: bool,
    },
    /// The stages of a reproducible product.
    Measure(DType),
    Dots(DType),
    Slice(DType),
    Combine {
        moduli: usize,
    },
    Linear {
        form: &'static Form,
        math: Math,
        decoder: Decoder,
    },
    QuantisedDecode {
        math: Math,
        codes: Codes,
    },
    /// Copies or quantises the rows of A.
    Rows {
        from: DType,
        to: DType,
    },
    /// The first and the last step of a mixture of experts.
    MoeSort,
    MoeSum(DType),
}

impl Variant {
    /// Every kernel that a plan for `chip` can ask for.
    pub fn all(chip: &Chip) -> Vec<Self> {
        let mut all = Vec::new();
        for tile in TILES {
            for math in Math::ALL.into_iter().filter(|&math| tile.runs(chip, math)) {
                let layouts = [[true, true], [true, false], [false, true], [false, false]];
                let count = if tile.reads_side_major(math) { layouts.len() } else { 1 };
                for k_major in layouts.into_iter().take(count) {
                    let stores = StorePath::ALL
                        .into_iter()
                        .filter(|&store| tile.store_for(store, math, k_major) == store);
                    all.extend(stores.map(|store| Self::Tiled { tile, math, k_major, store }));
                }
            }
        }
        all.extend([DType::F16, DType::BF16, DType::F32, DType::F64, DType::I8].map(Self::Direct));
        all.extend([DType::F32, DType::F64, DType::I32].map(Self::Reduce));
        all.extend((chip.arch == Arch::HOPPER).then_some(Self::Survey));
        for size in [1, 2, 4, 8] {
            all.extend([false, true].map(|transposed| Self::Repack { size, transposed }));
        }
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            all.extend([Self::Measure(dtype), Self::Slice(dtype)]);
        }
        all.extend([DType::F16, DType::BF16, DType::F32].map(Self::Dots));
        all.extend([DType::F16, DType::F32, DType::F64].map(|dtype| Self::Combine {
            moduli: crossgemm_reproducible::Scheme::of(dtype, dtype).moduli().len(),
        }));
        for codes in Codes::ALL {
            all.extend(
                [Math::F16, Math::BF16, Math::F32]
                    .map(|math| Self::QuantisedDecode { math, codes }),
            );
        }
        for form in FORMS.iter().filter(|form| form.runs(chip)) {
            for math in Math::ALL.into_iter().filter(|math| math.size() <= 2) {
                let decoders = Decoder::all(form, math).into_iter();
                all.extend(decoders.map(|decoder| Self::Linear { form, math, decoder }));
            }
        }
        all.extend([Self::DirectScaled, Self::MoeSort]);
        for from in [DType::F16, DType::BF16, DType::F32] {
            let fp8 = (chip.arch >= Arch::ADA).then_some(DType::F8E4M3);
            all.extend([from, DType::I8].into_iter().chain(fp8).map(|to| Self::Rows { from, to }));
            all.push(Self::MoeSum(from));
        }
        all
    }

    /// Whether a call that forces no kernel may need it.
    pub fn is_chosen(self, chip: &Chip) -> bool {
        match self {
            Self::Tiled { tile, math, k_major, store } => {
                tile.is_chosen_with(k_major, store) && tile.is_chosen(chip, math)
            }
            Self::Linear { form, .. } => form.is_chosen(chip),
            _ => true,
        }
    }

    /// Whether it should be able to start on an SM where the kernel before it still runs.
    pub fn overlaps(self) -> bool {
        match self {
            Self::Tiled { tile, .. } => tile.instruction() == Instruction::Wgmma,
            Self::Reduce(_)
            | Self::Repack { .. }
            | Self::Linear { .. }
            | Self::QuantisedDecode { .. }
            | Self::Rows { .. }
            | Self::MoeSort
            | Self::MoeSum(_) => true,
            Self::Direct(_)
            | Self::DirectScaled
            | Self::Survey
            | Self::Measure(_)
            | Self::Dots(_)
            | Self::Slice(_)
            | Self::Combine { .. } => false,
        }
    }

    /// The kernels that the same weights are likely to need for other numbers of rows, likeliest
    /// first: the same instruction in other tiles and either orientation, and what those launch.
    pub fn siblings(self, chip: &Chip) -> Vec<Self> {
        if let Self::Linear { form: own, math, decoder } = self {
            let others = FORMS.iter().filter(|&form| form != own && form.is_chosen(chip));
            let in_form = |form| Self::Linear { form, math, decoder: decoder.in_form(form, math) };
            return others.filter(|form| form.reads(decoder, math)).map(in_form).collect();
        }
        let Self::Tiled { tile: own, math, k_major: [a, b], store } = self else {
            return Vec::new();
        };
        let mut siblings = vec![Self::Reduce(math.dtype().accumulator())];
        // The splits of k are stored plainly.
        let plain = (own.instruction() == Instruction::Wgmma).then_some(StorePath::Plain);
        for store in [Some(store), plain].into_iter().flatten() {
            for k_major in [[a, b], [b, a]] {
                let tiles = TILES.iter().filter(|tile| tile.instruction() == own.instruction());
                for tile in tiles {
                    let store = tile.store_for(store, math, k_major);
                    let sibling = Self::Tiled { tile, math, k_major, store };
                    if sibling != self && sibling.is_chosen(chip) && !siblings.contains(&sibling) {
                        siblings.push(sibling);
                    }
                }
            }
        }
        siblings
    }
}
