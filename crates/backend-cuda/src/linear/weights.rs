//! Quantised weights in device memory, laid out as `kernels/quantised_layout.cuh` describes.

use crossgemm_api::backend::Buffer;
use crossgemm_api::quant::{Codebook, Reader, Rows, ScaleType, Scheme, Shift, words};
use crossgemm_api::{Error, Result, f16};

use crate::kernel::{Codes, Decoder, Grouping, Math};
use crate::params::linear::{self as params, Numbers};

/// The rows of a panel, and the columns of a k tile, of a step and of a run.
pub(super) const PANEL: usize = 64;
pub(super) const K_TILE: usize = 128;
pub(super) const STEP: usize = 64;
pub(super) const RUN: usize = 16;

/// The kernels count a panel's bytes and a weight's rows in 31 bits.
const MAX_K: usize = 1 << 24;
const MAX_N: usize = 1 << 30;

/// What is packed on the host before it is copied.
const UPLOAD_BYTES: usize = 16 << 20;

/// Up to this `boost`, what the MXFP4 decoder loses of a weight is less than any normal number.
const MOST_BOOST: u32 = 8;

/// The greatest biased exponent of a scale that the decoders can multiply by 2²⁴.
const MOST_EXPONENT: u32 = 254 - 24;

/// How n×k weights lie in memory, and a stack of them one after another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub scheme: Scheme,
    pub n: usize,
    pub matrices: usize,
    pub codes: Codes,
    pub params: params::Weights,
    /// For each kind of number, where its array starts in a k tile.
    arrays: [usize; 4],
    /// The greatest biased exponent of a scale.
    exponent: u32,
    /// Whether the codes are FP8 and the rows of each panel have the same scales, as in blocks of
    /// 128×128.
    pub shares_scales: bool,
}

pub(crate) struct Weights {
    pub(super) layout: Layout,
    pub bytes: usize,
    _memory: Box<dyn Buffer>,
}

impl Layout {
    /// Its addresses are 0.
    pub fn new(scheme: Scheme, [n, k]: [usize; 2]) -> Result<Self> {
        let codes = match (scheme.codebook, scheme.bits) {
            (Codebook::Table(_), _) => Codes::Table,
            (Codebook::E4M3 | Codebook::E5M2, _) => Codes::Fp8,
            (Codebook::Unsigned | Codebook::Signed, ..=4) => Codes::Int4,
            (Codebook::Unsigned | Codebook::Signed, ..=6) => Codes::Int6,
            (Codebook::Unsigned | Codebook::Signed, _) => Codes::Int8,
            _ => return Err(Error::unsupported("no kernel decodes these weights")),
        };
        if k > MAX_K || n > MAX_N {
            let message = format!("no kernel takes quantised weights of {n}×{k}");
            return Err(Error::unsupported(message));
        }
        // A group that is no power of two, or longer than a k tile, has its numbers more than once.
        let each_log2 = Self::lengths(scheme).map(|length| match length < k {
            true => K_TILE.ilog2().saturating_sub(length.trailing_zeros()),
            false => 0,
        });
        if K_TILE >> each_log2[0] < RUN {
            let message = format!("the kernels need groups in multiples of {RUN}");
            return Err(Error::unsupported(message));
        }

        let (mut end, kinds) = (0, scheme.numbers(1));
        let arrays = std::array::from_fn(|index| {
            let (start, (kind, has)) = (end, kinds[index]);
            end += (has * kind.size() * PANEL) << each_log2[index / 2];
            has * start
        });
        let [has_offsets, has_zero_points] =
            [Shift::Offset, Shift::ZeroPoint].map(|it| it == scheme.shift);
        let numbers =
            [(0, 1), (2, 1), (1, has_zero_points.into())].map(|(index, is_wanted)| Numbers {
                start: arrays[index] as u32,
                kind: kinds[index].0 as u32,
                size: (is_wanted * kinds[index].1 * kinds[index].0.size()) as u32,
                each_log2: each_log2[index / 2],
            });
        let offsets =
            [0, 2].map(|at| if has_offsets { arrays[at + 1] - arrays[at] } else { 0 } as u32);
        let step_bytes = PANEL * STEP / 4 * codes.words();
        let params = params::Weights {
            data: 0,
            order: 0,
            panel_bytes: k.div_ceil(K_TILE) * end + k.div_ceil(STEP) * step_bytes,
            matrix_bytes: 0,
            k: k as u32,
            panels: n.div_ceil(PANEL) as u32,
            tile_bytes: (end + 2 * step_bytes) as u32,
            codes: end as u32,
            numbers,
            offsets,
            divides: scheme.super_groups.is_some_and(|it| it.divides).into(),
            has_offsets: has_offsets.into(),
            has_zero_points: has_zero_points.into(),
            is_e4m3: (scheme.codebook == Codebook::E4M3).into(),
            boost: 0,
            zero: -scheme.value(0),
            table: std::array::from_fn(|code| scheme.value(code as u8)),
        };
        let shares_scales = codes == Codes::Fp8;
        Ok(Self { scheme, n, matrices: 1, codes, params, arrays, exponent: 0, shares_scales })
    }

    /// So many matrices from number `first` on, if it has those.
    pub fn part(mut self, first: usize, matrices: usize) -> Option<Self> {
        let bytes = self.params.panels as usize * self.params.panel_bytes;
        first.checked_add(matrices).filter(|&end| end <= self.matrices)?;
        self.params.data += first * bytes;
        self.params.order +=
            if self.params.order == 0 { 0 } else { 4 * first * self.params.k as usize };
        self.params.matrix_bytes = if matrices > 1 { bytes } else { 0 };
        Some(Self { matrices, ..self })
    }

    /// The type of the codes, if they can go to a matrix instruction with one scale for each k tile.
    pub fn undecoded(&self) -> Option<Math> {
        let Scheme { codebook, bits, shift, scale_type, super_groups, .. } = self.scheme;
        let is_plain = (bits, shift, self.params.numbers[0].each_log2) == (8, Shift::None, 0)
            && matches!(scale_type, ScaleType::F32 | ScaleType::F16 | ScaleType::BF16)
            && super_groups.is_none()
            && self.exponent <= MOST_EXPONENT;
        match codebook {
            Codebook::Signed => Some(Math::I8),
            Codebook::E4M3 => Some(Math::E4M3),
            Codebook::E5M2 => Some(Math::E5M2),
            _ => None,
        }
        .filter(|_| is_plain)
    }

    /// The columns of a group and of a super-group.
    fn lengths(scheme: Scheme) -> [usize; 2] {
        [scheme.group, scheme.super_groups.map_or(usize::MAX, |it| it.length)]
    }

    /// The fastest for activations of this type, if any knows the types of the scales. Scaling sums
    /// gives other bits than a wide tile does.
    pub fn decoder(&self, math: Math, batch_invariant: bool) -> Option<Decoder> {
        use ScaleType::{BF16, E4M3, E8M0, F16, F32, I8, U8};
        let Scheme { scale_type, shift, super_groups, .. } = self.scheme;
        let [groups, supers, _] = self.params.numbers.map(|it| 1 << it.each_log2);
        let scales = if scale_type == F16 { Math::F16 } else { Math::BF16 };
        let in_pairs = groups <= 4 && shift != Shift::Offset;
        let second = super_groups.map(|level| (level.scale_type, level.divides));
        Some(match (self.codes, scale_type, second) {
            _ if self.exponent > MOST_EXPONENT => {
                return None;
            }
            (Codes::Int4, F16 | BF16, None) if in_pairs && groups == 1 && !batch_invariant => {
                Decoder::Int4Sums(scales)
            }
            (Codes::Int4, F16 | BF16, None)
                if in_pairs && (scales == math || math == Math::BF16) =>
            {
                Decoder::Int4(scales, 4)
            }
            (Codes::Table, E8M0, None)
                if (self.is_fp4(), groups, math) == (true, 4, Math::BF16)
                    && self.params.boost <= MOST_BOOST =>
            {
                Decoder::Mxfp4
            }
            (_, F16 | BF16, None) => Decoder::Widening(self.codes),
            _ if shift == Shift::ZeroPoint || supers > 4 => return None,
            (_, F32, None)
            | (_, I8, Some((F16, false)))
            | (Codes::Int4 | Codes::Int6 | Codes::Int8, U8, Some((F16, false)))
            | (Codes::Table | Codes::Fp8, E8M0, None)
            | (Codes::Table, E4M3, Some((F32, _))) => Decoder::Widening(self.codes),
            _ => return None,
        })
    }

    fn is_fp4(&self) -> bool {
        let magnitudes = [0., 0.5, 1., 1.5, 2., 3., 4., 6.].into_iter();
        let values = magnitudes.clone().chain(magnitudes.map(|it: f32| -it));
        self.codes == Codes::Table && values.eq(self.params.table)
    }

    /// Its place in [`Grouping::all`]. A table goes to the instruction without its scales, so its
    /// entries must be in the range of f16.
    pub fn grouping(&self, decoder: Decoder) -> Option<u32> {
        let runs = match decoder {
            Decoder::Int4Sums(_) | Decoder::Mxfp4 => 8,
            _ if self.params.numbers[0].each_log2 == 3 => 1,
            _ => 2,
        };
        let Scheme { scale_type: scales, shift, .. } = self.scheme;
        let own = Grouping { scales, runs, shift, is_fp4: self.is_fp4() };
        let centred = Grouping { shift: Shift::ZeroPoint, ..own };
        let normal = f16::MIN_POSITIVE.to_f32()..=f16::MAX.to_f32();
        let fits = self.params.table.iter().all(|&it| it == 0.0 || normal.contains(&it.abs()));
        let place = Grouping::all(decoder)
            .into_iter()
            .position(|it| it == own || (it == centred && shift == Shift::None))?;
        (fits || self.codes != Codes::Table).then_some(place as u32)
    }

    /// Puts one of the `rows` in its place of a `panel`. Past k, the last code and super-group go on,
    /// and further groups are 0: those values meet zeros, and only need to be finite.
    fn pack_row(&self, rows: &Rows, row: usize, panel: &mut [u8]) {
        let (k, tile_bytes) = (self.params.k as usize, self.params.tile_bytes as usize);
        let pack = match self.codes.words() {
            2 => Self::pack_codes::<2>,
            3 => Self::pack_codes::<3>,
            _ => Self::pack_codes::<4>,
        };
        pack(self, &rows.codes[row * k..][..k], row % PANEL, panel);
        for (index, (kind, count)) in self.scheme.numbers(k).into_iter().enumerate() {
            let (numbers, length) = (
                &rows.numbers[index][row * count..][..count],
                Self::lengths(self.scheme)[index / 2],
            );
            let each = 1 << self.params.numbers[index / 2].each_log2;
            for (k_tile, tile) in panel.chunks_mut(tile_bytes).enumerate().filter(|_| count > 0) {
                let (mut own, first) = ([0.0; K_TILE / RUN], (k_tile * K_TILE) / length);
                for (place, own) in own[..each].iter_mut().enumerate() {
                    let group = match each * length.min(K_TILE + 1) == K_TILE {
                        true => first + place,
                        false => (k_tile * K_TILE + place * K_TILE / each) / length,
                    };
                    *own = *numbers.get(group).unwrap_or(if index < 2 {
                        &0.0
                    } else {
                        &numbers[count - 1]
                    });
                }
                let start = self.arrays[index] + row % PANEL * each * kind.size();
                kind.write(&own[..each], &mut tile[start..]);
            }
        }
    }

    fn pack_codes<const WORDS: usize>(&self, codes: &[u8], row: usize, panel: &mut [u8]) {
        let (whole, rest) = codes.as_chunks::<STEP>();
        let last = rest.last().map(|last| std::array::from_fn(|at| *rest.get(at).unwrap_or(last)));
        for (step, codes) in whole.iter().chain(&last).enumerate() {
            // Each lane's four quads.
            let dealt: [u8; STEP] = std::array::from_fn(|at| {
                codes[at / 4 % 4 * RUN + at / RUN * 2 + at % 2 * 8 + at / 2 % 2]
            });
            let start = step / 2 * self.params.tile_bytes as usize + self.params.codes as usize;
            let step = panel[start + step % 2 * PANEL * 16 * WORDS..].as_chunks_mut::<4>().0;
            for (lane, words) in words::<WORDS>(&dealt).enumerate() {
                for (index, word) in words.into_iter().enumerate() {
                    step[self.word_place::<WORDS>(row, lane, index)] = word.to_le_bytes();
                }
            }
        }
    }

    /// The twin of `code_offset` in `quantised_layout.cuh`, in words.
    #[inline]
    fn word_place<const WORDS: usize>(&self, row: usize, lane: usize, word: usize) -> usize {
        if WORDS == 4 && self.codes == Codes::Fp8 {
            let line = row ^ row >> 3 & 1;
            return 16 * line + 4 * (word ^ (line / 2 % 4)) + lane;
        }
        let (first_words, slot) = (WORDS / 2 * 2, 4 * (row ^ (row >> 1 ^ row >> 2) & 1) + lane);
        if word < first_words { slot * first_words + word } else { PANEL * 4 * word + slot }
    }
}

impl Weights {
    pub fn new(
        stack: Reader,
        allocate: impl FnOnce(usize) -> Result<Box<dyn Buffer>>,
    ) -> Result<Self> {
        let ([rows, k], scheme, matrices) = (stack.shape(), stack.scheme(), stack.matrices());
        let (n, order) = (rows / matrices, stack.column_order().unwrap_or_default());
        let mut layout = Layout { matrices, ..Layout::new(scheme, [n, k])? };
        let order = Vec::from_iter(order.iter().flat_map(|it| it.to_le_bytes()));
        let params::Weights { panel_bytes, panels, .. } = layout.params;
        let all_panels = matrices * panels as usize * panel_bytes;
        let mut memory = allocate(all_panels + order.len())?;

        let (mut staged, mut sent) = (Vec::new(), 0);
        for mut reader in stack.split() {
            for first in (0..n).step_by(PANEL) {
                let (rows, start) = (reader.read(first, PANEL.min(n - first))?, staged.len());
                rows.require_finite(scheme)?;
                let exponents = rows.numbers[0].iter().map(|it| it.to_bits() >> 23 & 0xff);
                layout.exponent = exponents.fold(layout.exponent, u32::max);
                let mut of_rows = rows.numbers[0].chunks(scheme.numbers(k)[0].1.max(1));
                let of_first = of_rows.next();
                layout.shares_scales = layout.shares_scales
                    && of_rows.take(rows.count - 1).all(|it| Some(it) == of_first);
                staged.resize(start + panel_bytes, 0);
                (0..rows.count).for_each(|row| layout.pack_row(&rows, row, &mut staged[start..]));
                if staged.len() >= UPLOAD_BYTES || sent + staged.len() == all_panels {
                    memory.write(sent, &staged)?;
                    sent += staged.len();
                    staged.clear();
                }
            }
        }
        layout.params.data = memory.address();
        layout.params.boost = layout.exponent.saturating_sub(128);
        if !order.is_empty() {
            memory.write(all_panels, &order)?;
            layout.params.order = memory.address() + all_panels;
        }
        Ok(Self { layout, bytes: all_panels + order.len(), _memory: memory })
    }
}
