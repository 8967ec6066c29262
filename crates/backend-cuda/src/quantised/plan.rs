//! How the kernel that decodes in registers cuts a product into tiles.

use crossgemm_api::backend::Spec;
use crossgemm_api::quant::Scheme;
use crossgemm_api::{DType, Error, Facts, Result};

use super::panels;
use super::weights::{K_TILE, Layout, PANEL};
use crate::chip::Chip;
use crate::kernel::{Codes, Decoder, FORMS, Form, Math};
use crate::plan::{LIMIT, limited_by};

/// Routes that small products would not take by themselves, for the conformance suite.
const ROUTES: [&str; 6] = [
    "quantised-wgmma/width=32/cluster=2/split=3",
    "quantised-wgmma/width=64/blocks=2/split=0",
    "quantised-wgmma/width=112/cluster=2/split=0",
    "quantised-wgmma/width=208/cluster=1/split=1",
    "quantised-mma/width=16/split=0",
    "quantised-mma/width=56/split=1",
];

/// With more rows, a decoded panel is faster than `mma.sync` in tiles that decode for every 64.
const MOST_MMA_ROWS: usize = 256;
const MOST_STAGES: u32 = 16;

/// What the plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Work {
    decoder: Decoder,
    math: Math,
    items: usize,
    m: usize,
    /// The pairs of panels, their k tiles, and the bytes of one panel's.
    across: usize,
    pub(super) k_tiles: u32,
    tile_bytes: u32,
    /// A warp's shared memory for the groups of a k tile.
    pub(super) group_bytes: u32,
    batch_invariant: bool,
    /// Whether it may use scratch memory, and clusters.
    pub(super) scratch: bool,
    pub(super) clusters: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub(super) name: &'static str,
    pub(super) form: &'static Form,
    pub(super) decoder: Decoder,
    pub(super) width: u32,
    pub(super) cluster: u32,
    pub(super) stages: u32,
    /// The tiles of whole clusters: down m, across n, and of the whole batch.
    pub(super) tiles: [u32; 3],
    /// The clusters that are launched.
    pub(super) clusters: u32,
    /// The tiles that they share, and the k tiles of those that each takes.
    pub(super) shared_tiles: u32,
    pub(super) quota: u32,
    seconds: f64,
}

/// A forced kernel: its name, then any number of `/CHOICE=VALUE`.
#[derive(Default)]
struct Request {
    width: Option<u32>,
    cluster: Option<u32>,
    blocks: Option<u32>,
    split: Option<u32>,
}

impl Request {
    fn parse(text: &str) -> Result<Self> {
        let mut request = Self::default();
        for part in text.split('/').skip(1) {
            let (choice, value) = part.split_once('=').unwrap_or_default();
            let own = match choice {
                "width" => Some(&mut request.width),
                "cluster" => Some(&mut request.cluster),
                "blocks" => Some(&mut request.blocks),
                "split" => Some(&mut request.split),
                _ => None,
            };
            let (own, value) = own.zip(value.parse().ok()).ok_or_else(|| {
                Error::invalid(format!("cannot read `{part}` in the kernel name `{text}`"))
            })?;
            *own = Some(value);
        }
        Ok(request)
    }
}

fn forms_named(text: &str) -> impl Iterator<Item = &'static Form> {
    FORMS.iter().filter(move |form| text.split('/').next() == Some(form.name))
}

pub(crate) fn kernel_names(chip: &Chip) -> impl Iterator<Item = &'static str> {
    let names = ["quantised-wgmma", "quantised-mma"].into_iter().chain(ROUTES);
    names.filter(|name| forms_named(name).any(|form| form.runs(chip)))
}

impl Work {
    /// `None` for a call whose weights are decoded into panels.
    pub(super) fn new(chip: &Chip, spec: &Spec, layout: &Layout) -> Result<Option<Self>> {
        let ([outer, inner, m, n], dtype) = (spec.extent(), spec.a().dtype());
        let math = Math::of(dtype)?;
        let decoder = layout.decoder(math, spec.batch_invariant()).filter(|_| {
            matches!(dtype, DType::F16 | DType::BF16)
                && spec.k() > 0
                && m < LIMIT
                && (spec.up().is_none() || n.is_multiple_of(PANEL))
        });
        let is_wanted = match spec.kernel() {
            Some(name) if forms_named(name).next().is_none() => false,
            Some(name) if decoder.is_none() => return Err(cannot_run(chip, Some(name))),
            Some(_) => true,
            None => FORMS.iter().any(|form| {
                form.is_chosen(chip)
                    && (form.is_hopper || m <= MOST_MMA_ROWS || spec.batch_invariant())
            }),
        };
        let Some(decoder) = decoder.filter(|_| is_wanted) else { return Ok(None) };
        let weights = &layout.params;
        let entry_bytes = match decoder.in_form(&FORMS[1], math) {
            Decoder::Widening(Codes::Table | Codes::Fp8) => 8,
            Decoder::Widening(_) => 16,
            Decoder::Int4(..) | Decoder::Int4Sums(_) | Decoder::Mxfp4 => 0,
        };
        Ok(Some(Self {
            decoder,
            math,
            items: outer.saturating_mul(inner),
            m,
            across: weights.panels.div_ceil(2) as usize,
            k_tiles: weights.k.div_ceil(K_TILE as u32),
            tile_bytes: weights.tile_bytes,
            group_bytes: (8 * entry_bytes) << weights.numbers[0].each_log2.max(2),
            batch_invariant: spec.batch_invariant(),
            scratch: true,
            clusters: true,
        }))
    }

    /// A block's shared memory, as `quantised_pipeline.cuh` divides it.
    pub(super) fn shared_bytes(&self, width: u32, stages: u32) -> u32 {
        let stage = width * 2 * K_TILE as u32 + 2 * self.tile_bytes + 16;
        stages * stage + 16 + Form::CONSUMER_WARPS * self.group_bytes
    }

    /// The tiling with the lowest modelled time.
    pub fn choose(&self, chip: &Chip, forced: Option<&str>) -> Result<Tiling> {
        let request = forced.map_or(Ok(Request::default()), Request::parse)?;
        let allows = |wanted: Option<u32>, own: u32| wanted.is_none_or(|wanted| wanted == own);
        let mut best: Option<Tiling> = None;
        for form in FORMS.iter().filter(|form| match forced {
            Some(name) => form.runs(chip) && forms_named(name).any(|named| named == *form),
            None => form.is_chosen(chip),
        }) {
            let most_cluster = if form.is_hopper && self.clusters { 2 } else { 1 };
            for width in form.widths().filter(|&width| allows(request.width, width)) {
                for cluster in [1, 2].into_iter().filter(|&it| it <= most_cluster) {
                    for blocks in (1..=form.blocks).filter(|&it| allows(request.blocks, it)) {
                        let whole = self.whole_tiles(chip, form, width, cluster, blocks);
                        let whole = whole.filter(|_| allows(request.cluster, cluster));
                        for mut tiling in whole.iter().flat_map(|it| self.cuts(it, request.split)) {
                            tiling.seconds = self.seconds(chip, &tiling);
                            if best.is_none_or(|best| tiling.seconds < best.seconds) {
                                best = Some(tiling);
                            }
                        }
                    }
                }
            }
        }
        let best = best.ok_or_else(|| cannot_run(chip, forced))?;
        let listed = ROUTES.into_iter().find(|&route| Some(route) == forced);
        Ok(Tiling { name: listed.unwrap_or(best.name), ..best })
    }

    /// A tiling that cuts no k, with a cluster for each place on the chip.
    fn whole_tiles(
        &self,
        chip: &Chip,
        form: &'static Form,
        width: u32,
        cluster: u32,
        blocks: u32,
    ) -> Option<Tiling> {
        // A narrow tile leaves room for a second block, if only one of the next kernel.
        let stages_in = |bytes: u32| {
            (2..=MOST_STAGES).rev().find(|&stages| self.shared_bytes(width, stages) <= bytes)
        };
        let shared = stages_in(chip.shared_bytes_each(form.blocks)).filter(|&stages| stages > 2);
        let stages = shared.or_else(|| stages_in(chip.shared_bytes_each(blocks)))?;
        let [down, across] = [self.m.div_ceil(width as usize), self.across.div_ceil(cluster as _)];
        let all = down.saturating_mul(across).saturating_mul(self.items);
        let clusters = chip.clusters[cluster as usize - 1] * blocks;
        (all < LIMIT && clusters > 0).then_some(Tiling {
            name: form.name,
            form,
            decoder: self.decoder.in_form(form, self.math),
            width,
            cluster,
            stages,
            tiles: [down, across, all].map(|tiles| tiles as u32),
            clusters,
            shared_tiles: 0,
            quota: 1,
            seconds: 0.0,
        })
    }

    /// The ways to deal with the tiles that do not fill a wave: cut into so many `parts` each, or with
    /// 0, evenly among all clusters.
    fn cuts(&self, whole: &Tiling, parts: Option<u32>) -> impl Iterator<Item = Tiling> {
        let (tiles, clusters) = (whole.tiles[2], whole.clusters);
        let (rest, may_cut) = (tiles % clusters, self.scratch && !self.batch_invariant);
        let all = [1, 0, 2, 3, 4, 6, 8, 12, 16].into_iter();
        let wanted =
            all.filter(move |&own| parts.is_none_or(|it| it == own) && (own == 1 || may_cut));
        wanted.map(move |parts| {
            let even = (rest * self.k_tiles).div_ceil(clusters).max(1);
            let quota = if parts == 0 { even } else { self.k_tiles.div_ceil(parts).max(even) };
            match rest == 0 || quota == self.k_tiles {
                true => Tiling { clusters: clusters.min(tiles), ..*whole },
                false if tiles > rest => Tiling { shared_tiles: rest, quota, ..*whole },
                false => {
                    let clusters = (rest * self.k_tiles).div_ceil(quota);
                    Tiling { shared_tiles: rest, quota, clusters, ..*whole }
                }
            }
        })
    }

    /// The constants are a least-squares fit to 2200 forced tilings of 106 products on an H200, timed by
    /// `gpu-ratios quantised --kernel`. There the choice is on average 1.3% behind the best.
    fn seconds(&self, chip: &Chip, tiling: &Tiling) -> f64 {
        let Tiling { cluster, clusters, shared_tiles, quota, stages, tiles, .. } = *tiling;
        let (width, k_tiles) = (f64::from(tiling.width), f64::from(self.k_tiles));
        let is_paired = clusters * cluster > chip.sms;
        let decoding: f64 = match tiling.decoder {
            Decoder::Int4Sums(_) | Decoder::Mxfp4 => 675.0,
            Decoder::Int4(_, 1) => 960.0,
            Decoder::Int4(..) => 1160.0,
            Decoder::Widening(_) => 1330.0,
        };
        // Two blocks on an SM fill each other's gaps, and two stages do not cover a load.
        let k_tile = decoding.hypot(7.5 * width) * if is_paired { 1.74 } else { 1.0 }
            + if stages < 3 { 435.0 } else { 0.0 };
        let store = 44.0 * width;
        let waves = f64::from((tiles[2] - shared_tiles).div_ceil(clusters));
        let mut busy = waves * (k_tiles * k_tile + store);
        let mut ends =
            100.0 + 200.0 * f64::from(cluster - 1) + if is_paired { 1220.0 } else { 0.0 };
        if shared_tiles > 0 {
            // A quota that straddles two tiles has two fix-ups.
            let straddles = f64::from(u8::from(!self.k_tiles.is_multiple_of(quota)));
            let parts = f64::from(self.k_tiles.div_ceil(quota)) + straddles;
            busy += f64::from(quota) * k_tile + store;
            ends += 3740.0 * (1.0 + straddles) + parts * (340.0 + 8.0 * width);
        }
        let bytes = 2.0 * self.across as f64 * k_tiles * f64::from(self.tile_bytes);
        // At the power limit the clock falls, and less so if blocks share their loads.
        let effort =
            f64::from(tiles[2]) * f64::from(cluster) * k_tiles * width / f64::from(chip.sms);
        let power = effort * if cluster > 1 { 10.2 } else { 10.45 };
        ends / chip.hertz
            + limited_by([busy / chip.hertz, power / chip.hertz, 1.24 * bytes / chip.bandwidth])
    }
}

fn cannot_run(chip: &Chip, forced: Option<&str>) -> Error {
    let kernel = forced.map_or("no kernel can".into(), |name| format!("the kernel {name} cannot"));
    Error::unsupported(format!("{kernel} run this product on {}", chip.arch))
}

/// The facts of a call's plan, and its modelled time.
pub(crate) fn describe(
    chip: &Chip,
    spec: &Spec,
    scheme: Scheme,
    choose: impl FnOnce(&Work) -> Result<Tiling>,
) -> Result<(Facts, f64)> {
    let rows = spec.n().saturating_mul(1 + spec.up().iter().len());
    let layout = Layout::new(scheme, [rows, spec.k()])?;
    let Some(work) = Work::new(chip, spec, &layout)? else {
        return panels::describe(chip, spec, &layout);
    };
    let tiling = choose(&work)?;
    let facts = Facts::new()
        .with("arch", chip.arch.to_string())
        .with("kernel", tiling.name)
        .with("tile", format!("{}x{}x{K_TILE}", tiling.width, 2 * PANEL))
        .with("stages", tiling.stages)
        .with("cluster", format!("1x{}", tiling.cluster))
        .with("blocks", tiling.clusters * tiling.cluster)
        .with("shared_tiles", tiling.shared_tiles)
        .with("modelled_seconds", tiling.seconds);
    Ok((facts, tiling.seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn work(m: usize, across: usize, k_tiles: u32, batch_invariant: bool) -> Work {
        Work {
            decoder: Decoder::Int4Sums(Math::F16),
            math: Math::BF16,
            items: 1,
            m,
            across,
            k_tiles,
            tile_bytes: 4288,
            group_bytes: 0,
            batch_invariant,
            scratch: true,
            clusters: true,
        }
    }

    #[test]
    fn every_tiling_covers_its_product_and_fits_the_chip() {
        for chip in ["sm_80", "sm_89", "sm_90"].map(|name| Chip::typical(name).unwrap()) {
            for m in [1, 17, 64, 255, 3000] {
                for (across, k_tiles) in [(1, 1), (3, 200), (32, 32), (225, 23)] {
                    let work = work(m, across, k_tiles, false);
                    let it = work.choose(&chip, None).unwrap();
                    assert!((it.tiles[0] * it.width) as usize >= m);
                    assert!((it.tiles[1] * it.cluster) as usize >= across);
                    assert!(it.clusters * it.quota >= it.shared_tiles * k_tiles);
                    assert!(work.shared_bytes(it.width, it.stages) <= chip.shared_bytes);
                }
            }
        }
    }

    #[test]
    fn k_is_cut_to_fill_the_chip_unless_the_call_is_batch_invariant() {
        let chip = Chip::typical("sm_90").unwrap();
        let shared =
            |invariant| work(1, 32, 112, invariant).choose(&chip, None).unwrap().shared_tiles;
        assert_eq!((shared(false), shared(true)), (32, 0));
    }
}
