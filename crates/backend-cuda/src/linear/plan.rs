//! How a linear kernel cuts a product into tiles.

use crossgemm_api::backend::Spec;
use crossgemm_api::{Error, Facts, Result};

use super::weights::{Layout, PANEL};
use super::{Work, panels};
use crate::call::Call;
use crate::chip::Chip;
use crate::kernel::{Decoder, FORMS, Form, Wgmma};
use crate::plan::{self, DIRECT, LIMIT, limited_by};

/// Routes that small products would not take by themselves, for the conformance suite.
const ROUTES: [&str; 7] = [
    "linear-wgmma/width=32/cluster=2/split=3",
    "linear-wgmma/width=64/blocks=2/split=0",
    "linear-wgmma/width=112/cluster=2/split=0",
    "linear-wgmma/width=208/cluster=1/split=1",
    "linear-wgmma/width=256/cluster=2/split=1",
    "linear-mma/width=16/split=0",
    "linear-mma/width=56/split=1",
];

const MOST_STAGES: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub(super) name: &'static str,
    pub(super) form: &'static Form,
    pub(super) decoder: Decoder,
    pub(super) width: u32,
    pub(super) cluster: u32,
    pub(super) stages: u32,
    /// The tiles of whole clusters: down m, across n, and of the whole batch. With groups they are a guess.
    pub(super) tiles: [u32; 3],
    /// The clusters that are launched.
    pub(super) clusters: u32,
    /// The tiles that they share, and the k tiles of those that each takes.
    pub(super) shared_tiles: u32,
    pub(super) quota: u32,
    /// With groups, the k tiles that a cut of k must save.
    pub(super) least_saving: u32,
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

pub(super) fn forms_named(text: &str) -> impl Iterator<Item = &'static Form> {
    FORMS.iter().filter(move |form| text.split('/').next() == Some(form.name))
}

pub(crate) fn kernel_names(chip: &Chip) -> impl Iterator<Item = &'static str> {
    let names = ["linear-wgmma", "linear-mma"].into_iter().chain(ROUTES);
    names.filter(|name| forms_named(name).any(|form| form.runs(chip)))
}

impl Work {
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
            let widths = form.widths().filter(|width| self.groups == 0 || width.is_power_of_two());
            for width in widths.filter(|&width| allows(request.width, width)) {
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
            (2..=MOST_STAGES)
                .rev()
                .find(|&stages| self.shared_memory(form, width, stages).end <= bytes)
        };
        let shared = stages_in(chip.shared_bytes_each(form.blocks)).filter(|&stages| stages > 2);
        let stages = shared.or_else(|| stages_in(chip.shared_bytes_each(blocks)))?;
        let [whole, across] = [self.m.div_ceil(width as usize), self.across.div_ceil(cluster as _)];
        let most = (whole + self.groups as usize).saturating_mul(across).saturating_mul(self.items);
        let down = if self.groups > 0 { self.likely_strips(width).ceil() as usize } else { whole };
        let all = down.saturating_mul(across).saturating_mul(self.items);
        let clusters = chip.clusters[cluster as usize - 1] * blocks;
        (most < LIMIT && clusters > 0).then_some(Tiling {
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
            least_saving: u32::MAX,
            seconds: 0.0,
        })
    }

    /// The groups that are likely to have rows.
    pub(super) fn likely_groups(&self) -> f64 {
        let (groups, m) = (f64::from(self.groups.max(1)), self.m as f64);
        (groups * (1.0 - (-m / groups).exp())).max(1.0)
    }

    /// The rows of tiles that those make, if their sizes fall off as in a geometric distribution.
    fn likely_strips(&self, width: u32) -> f64 {
        let goes_on = 1.0 - self.likely_groups() / self.m as f64;
        self.likely_groups() / (1.0 - goes_on.max(0.0).powi(width as i32))
    }

    /// The ways to deal with the tiles that do not fill a wave: cut into so many `parts` each, or with
    /// 0, evenly among all clusters.
    fn cuts(&self, whole: &Tiling, parts: Option<u32>) -> impl Iterator<Item = Tiling> {
        let (tiles, clusters) = (whole.tiles[2], whole.clusters);
        let (rest, may_cut) = (tiles % clusters, self.scratch && !self.batch_invariant);
        let all = [1, 0, 2, 3, 4, 6, 8, 12, 16].into_iter();
        let wanted =
            all.filter(move |&own| parts.is_none_or(|it| it == own) && (own == 1 || may_cut));
        // The kernel decides for grouped rows, by the rule of `make_schedule`.
        let least_saving = match parts {
            Some(1) => u32::MAX,
            Some(_) => 1,
            None if may_cut => (self.fix_up(whole.width, 4.0) / self.k_tile(whole)).ceil() as u32,
            None => u32::MAX,
        };
        wanted.take(if self.groups > 0 { 1 } else { usize::MAX }).map(move |parts| {
            if self.groups > 0 {
                let quota = self.k_tiles.div_ceil((clusters / rest.max(1)).min(8));
                let shared_tiles = if self.k_tiles - quota >= least_saving { rest } else { 0 };
                return Tiling { shared_tiles, quota, least_saving, ..*whole };
            }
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

    /// The cycles of a k tile. The constants here and below are a least-squares fit to 2200 forced tilings
    /// of 106 quantised products on an H200, timed by `gpu-ratios quantised --kernel`. There the choice is
    /// on average 1.3% behind the best. Those for 8-bit inputs are read off a sweep of 12 products, and
    /// those for 16-bit weights are estimates.
    fn k_tile(&self, tiling: &Tiling) -> f64 {
        // Two stages do not cover a load.
        let waiting = if tiling.stages < 3 { 435.0 } else { 0.0 };
        if self.math.size() == 1 {
            // Each k tile's sums are awaited and promoted, so a cluster has no slack to wait for its twin.
            return waiting + 500.0 + 100.0 * f64::from(tiling.cluster) + 5.4 * self.rows(tiling);
        }
        let reading: f64 = match tiling.decoder {
            Decoder::Strided(_) | Decoder::Packed(_) => 500.0,
            Decoder::Int4Sums(_) | Decoder::Mxfp4 => 675.0,
            Decoder::Int4(_, 1) => 960.0,
            Decoder::Int4(..) => 1160.0,
            Decoder::Widening(_) => 1330.0,
        };
        waiting + reading.hypot(3.75 * f64::from(self.decoder.steps()) * self.rows(tiling))
    }

    /// The rows that a tile multiplies, on average.
    fn rows(&self, tiling: &Tiling) -> f64 {
        let share = self.m.div_ceil(tiling.tiles[0] as usize).min(tiling.width as usize) as u32;
        let rows = if self.groups > 0 { share } else { tiling.width };
        f64::from(tiling.form.widths().find(|&width| width >= rows).unwrap_or(tiling.width))
    }

    /// The cycles to add up a tile whose k was cut into `parts`.
    fn fix_up(&self, width: u32, parts: f64) -> f64 {
        let (width, of_scales) = (f64::from(width), if self.math.size() == 1 { 36.0 } else { 0.0 });
        3740.0 + of_scales * width + parts * (340.0 + 8.0 * width)
    }

    fn seconds(&self, chip: &Chip, tiling: &Tiling) -> f64 {
        let Tiling { cluster, clusters, shared_tiles, quota, tiles, .. } = *tiling;
        let (rows, k_tiles) = (self.rows(tiling), f64::from(self.k_tiles));
        let busy_clusters = if shared_tiles > 0 { clusters } else { clusters.min(tiles[2]) };
        let is_paired = busy_clusters * cluster > chip.sms;
        // Two blocks on an SM fill each other's gaps.
        let k_tile = self.k_tile(tiling) * if is_paired { 1.74 } else { 1.0 };
        let store = rows * if self.is_staged(tiling.form) { 10.0 } else { 44.0 };
        let waves = f64::from((tiles[2] - shared_tiles).div_ceil(clusters));
        let mut busy = waves * (k_tiles * k_tile + store);
        let mut ends =
            100.0 + 200.0 * f64::from(cluster - 1) + if is_paired { 1220.0 } else { 0.0 };
        if shared_tiles > 0 {
            busy += f64::from(quota) * k_tile + store;
            ends += self.fix_up(tiling.width, f64::from(self.k_tiles.div_ceil(quota)));
            // A quota that straddles two tiles has two fix-ups.
            if !self.k_tiles.is_multiple_of(quota) {
                ends += self.fix_up(tiling.width, 1.0);
            }
        }
        let matrix_bytes = 2.0 * self.across as f64 * k_tiles * f64::from(self.tile_bytes);
        let memory = 1.24 * self.likely_groups() * matrix_bytes / chip.bandwidth;
        // At the power limit the clock falls, and less so if blocks share their loads.
        let steps = f64::from(tiles[2] * cluster) * k_tiles * f64::from(self.decoder.steps());
        let power = steps * rows / f64::from(chip.sms) * if cluster > 1 { 5.1 } else { 5.225 };
        ends / chip.hertz + limited_by([busy / chip.hertz, power / chip.hertz, memory])
    }
}

pub(super) fn cannot_run(chip: &Chip, forced: Option<&str>) -> Error {
    let kernel = forced.map_or("no kernel can".into(), |name| format!("the kernel {name} cannot"));
    Error::unsupported(format!("{kernel} run this product on {}", chip.arch))
}

/// The one other kernel that takes scales and groups, unless the call forces another.
pub(super) fn direct_kernel(chip: &Chip, spec: &Spec) -> Result<&'static str> {
    let other = spec.kernel().filter(|&name| name != DIRECT);
    other.map_or(Ok(DIRECT), |_| Err(cannot_run(chip, other)))
}

/// The facts of a call's plan, and its modelled time.
pub(crate) fn describe(
    chip: &Chip,
    spec: &Spec,
    choose: impl FnOnce(&Work) -> Result<Tiling>,
) -> Result<(Facts, f64)> {
    let rows = spec.n().saturating_mul(1 + spec.up().iter().len());
    let layout = spec.b_scheme().map(|scheme| Layout::new(scheme, [rows, spec.k()])).transpose()?;
    let call = Call::new(spec)?;
    let Some(work) = Work::new(chip, spec, &call, layout.as_ref())? else {
        if let Some(layout) = layout {
            return panels::describe(chip, spec, &layout, choose);
        }
        let (shape, forced) = (call.shape(), Some(direct_kernel(chip, spec)?));
        let direct = plan::choose(chip, &shape, forced)?;
        return Ok((direct.describe(chip, &shape), direct.seconds));
    };
    let (tiling, depth) =
        (choose(&work)?, work.decoder.steps() * Wgmma::LINE / work.math.size() as u32);
    let facts = Facts::new()
        .with("arch", chip.arch.to_string())
        .with("kernel", tiling.name)
        .with("tile", format!("{}x{}x{depth}", tiling.width, 2 * PANEL))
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
    use crate::kernel::Math;

    fn work(m: usize, across: usize, k_tiles: u32, batch_invariant: bool) -> Work {
        Work {
            decoder: Decoder::Int4Sums(Math::F16),
            math: Math::BF16,
            items: 1,
            groups: 0,
            is_usual: true,
            may_stage: true,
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
                    assert!(
                        work.shared_memory(it.form, it.width, it.stages).end <= chip.shared_bytes
                    );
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
