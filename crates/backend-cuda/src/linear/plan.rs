//! How a linear kernel cuts a product into tiles.

use crossgemm_api::backend::Spec;
use crossgemm_api::{Error, Facts, Result};

use super::weights::{Layout, PANEL};
use super::{Work, panels};
use crate::call::Call;
use crate::chip::Chip;
use crate::kernel::{Decoder, FORMS, Form, Wgmma};
use crate::plan::{self, DIRECT, LIMIT};

/// Routes that small products would not take by themselves, for the conformance suite.
const ROUTES: [&str; 14] = [
    "linear-wgmma/width=32/cluster=2/split=3",
    "linear-wgmma/width=32/cluster-split=3",
    "linear-wgmma/width=64/blocks=2/split=0",
    "linear-wgmma/width=144/cluster-split=2",
    "linear-wgmma/width=112/cluster=2/split=0",
    "linear-wgmma/width=208/cluster=1/split=1",
    "linear-wgmma/width=256/cluster=2/split=1",
    "linear-skinny/width=8/cluster=1/split=0",
    "linear-skinny/width=16/cluster=2/split=3",
    "linear-skinny/width=16/cluster-split=4",
    "linear-tall/width=128/cluster=1/split=0",
    "linear-tall/width=256/cluster=2/split=2",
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
    /// The blocks of a cluster that splits k instead. Each then counts as a cluster by itself.
    pub(super) cluster_splits: u32,
    pub(super) stages: u32,
    /// The tiles of whole clusters: down m, across n, and of the whole batch. With groups they are a guess.
    pub(super) tiles: [u32; 3],
    /// The clusters that are launched.
    pub(super) clusters: u32,
    /// The tiles that they share, and the k tiles of those that each takes.
    pub(super) shared_tiles: u32,
    pub(super) k_tiles_each: u32,
    /// With groups, the k tiles that a cut of k must save.
    pub(super) least_saving: u32,
    seconds: f64,
}

impl Tiling {
    /// The size of the clusters that are launched.
    pub(super) fn cluster_blocks(&self) -> u32 {
        self.cluster * self.cluster_splits
    }
}

/// A forced kernel: its name, then any number of `/CHOICE=VALUE`.
#[derive(Default)]
struct Request {
    width: Option<u32>,
    cluster: Option<u32>,
    blocks: Option<u32>,
    split: Option<u32>,
    cluster_split: Option<u32>,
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
                "cluster-split" => Some(&mut request.cluster_split),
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
    let names =
        ["linear-wgmma", "linear-skinny", "linear-tall", "linear-mma"].into_iter().chain(ROUTES);
    names.filter(|name| forms_named(name).any(|form| form.runs(chip)))
}

impl Work {
    /// The tiling with the lowest modelled time.
    pub fn choose(&self, chip: &Chip, forced: Option<&str>) -> Result<Tiling> {
        let request = forced.map_or(Ok(Request::default()), Request::parse)?;
        let allows = |wanted: Option<u32>, own: u32| wanted.is_none_or(|wanted| wanted == own);
        let mut best: Option<Tiling> = None;
        let forms = FORMS.iter().filter(|form| self.suits(form));
        for form in forms.filter(|form| match forced {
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
                        let cuts = whole.iter().flat_map(|it| self.cuts(chip, it, &request));
                        for tiling in cuts.filter_map(|it| self.with_stages(chip, it, blocks)) {
                            let tiling = Tiling { seconds: self.seconds(chip, &tiling), ..tiling };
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
            cluster_splits: 1,
            stages: 0,
            tiles: [down, across, all].map(|tiles| tiles as u32),
            clusters,
            shared_tiles: 0,
            k_tiles_each: 1,
            least_saving: u32::MAX,
            seconds: 0.0,
        })
    }

    /// The deepest pipeline that fits. A narrow tile leaves room for a second block, if only one of the
    /// next kernel.
    fn with_stages(&self, chip: &Chip, tiling: Tiling, blocks: u32) -> Option<Tiling> {
        let deepest = |least: u32, blocks: u32| {
            let mut all = (least..=MOST_STAGES).rev().map(|stages| Tiling { stages, ..tiling });
            all.find(|it| self.shared_memory(it).end <= chip.shared_bytes_each(blocks))
        };
        deepest(3, tiling.form.blocks).or_else(|| deepest(2, blocks))
    }

    /// The ways to deal with the tiles that do not fill a wave.
    fn cuts(&self, chip: &Chip, whole: &Tiling, request: &Request) -> impl Iterator<Item = Tiling> {
        let streams = self.stream_k(whole, request.split);
        let splits = [2, 3, 4, 6, 8].into_iter().filter(move |&own| {
            request.cluster_split.map_or(request.split.is_none(), |wanted| wanted == own)
        });
        let splits = splits.filter_map(|parts| self.split_in_clusters(chip, whole, parts));
        streams.filter(|_| request.cluster_split.is_none()).chain(splits)
    }

    /// Split-K into at most so many `parts`, with a cluster for each tile. All of them run at once.
    fn split_in_clusters(&self, chip: &Chip, whole: &Tiling, parts: u32) -> Option<Tiling> {
        let (tiles, k_tiles_each) = (whole.tiles[2], self.k_tiles.div_ceil(parts));
        let cluster_splits = self.k_tiles.div_ceil(k_tiles_each);
        let room = chip.clusters[cluster_splits as usize - 1] * (whole.clusters / chip.clusters[0]);
        // The sums need the shared memory through which a tall tile is stored.
        let may_split =
            self.clusters && self.groups == 0 && !self.batch_invariant && !whole.form.is_tall;
        (may_split && whole.form.is_hopper && whole.cluster == 1 && tiles <= room).then(|| {
            let shared_tiles = if cluster_splits > 1 { tiles } else { 0 };
            Tiling {
                cluster_splits,
                clusters: tiles * cluster_splits,
                shared_tiles,
                k_tiles_each,
                ..*whole
            }
        })
    }

    /// Stream-K, which cuts those tiles into so many `parts` each, or with 0, evenly among all clusters.
    fn stream_k(&self, whole: &Tiling, parts: Option<u32>) -> impl Iterator<Item = Tiling> {
        let (tiles, clusters) = (whole.tiles[2], whole.clusters);
        let (rest, may_cut) = (tiles % clusters, self.scratch && !self.batch_invariant);
        let all = [1, 0, 2, 3, 4, 6, 8, 12, 16].into_iter();
        let wanted =
            all.filter(move |&own| parts.is_none_or(|it| it == own) && (own == 1 || may_cut));
        // With groups the kernel decides, in `make_schedule`. The tiling only guesses that, for its time.
        let least_saving = match parts {
            Some(1) => u32::MAX,
            Some(_) => 1,
            None if may_cut => (self.fix_up(whole.width, 4.0) / self.k_tile(whole)).ceil() as u32,
            None => u32::MAX,
        };
        wanted.take(if self.groups > 0 { 1 } else { usize::MAX }).map(move |parts| {
            if self.groups > 0 {
                let k_tiles_each =
                    self.k_tiles.div_ceil((clusters / rest.max(1)).min(Form::MOST_GROUPED_PARTS));
                let shared_tiles =
                    if self.k_tiles - k_tiles_each >= least_saving { rest } else { 0 };
                return Tiling { shared_tiles, k_tiles_each, least_saving, ..*whole };
            }
            let even = (rest * self.k_tiles).div_ceil(clusters).max(1);
            let k_tiles_each =
                if parts == 0 { even } else { self.k_tiles.div_ceil(parts).max(even) };
            match rest == 0 || k_tiles_each == self.k_tiles {
                true => Tiling { clusters: clusters.min(tiles), ..*whole },
                false if tiles > rest => Tiling { shared_tiles: rest, k_tiles_each, ..*whole },
                false => {
                    let clusters = (rest * self.k_tiles).div_ceil(k_tiles_each);
                    Tiling { shared_tiles: rest, k_tiles_each, clusters, ..*whole }
                }
            }
        })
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
        .with("cluster_splits", tiling.cluster_splits)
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
            has_halves: false,
            stores_pairs: true,
            may_stage: true,
            shares_scales: false,
            b_scales_vary: true,
            may_be_tall: false,
            grouping: (!batch_invariant).then_some(0),
            m,
            across,
            k_tiles,
            tile_bytes: 4288,
            tile_groups: 4,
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
                    assert!(it.clusters * it.k_tiles_each >= it.shared_tiles * k_tiles);
                    assert!(work.shared_memory(&it).end <= chip.shared_bytes);
                    assert!((it.cluster_splits - 1) * it.k_tiles_each < k_tiles);
                }
            }
        }
    }

    #[test]
    fn eight_bit_inputs_get_tall_tiles_only_with_many_rows() {
        let chip = Chip::typical("sm_90").unwrap();
        let is_tall = |m, may_be_tall| {
            let (math, decoder) = (Math::E4M3, Decoder::Strided(Math::E4M3));
            let work =
                Work { math, decoder, tile_bytes: 8192, may_be_tall, ..work(m, 32, 32, false) };
            work.choose(&chip, None).unwrap().form.is_tall
        };
        assert_eq!(
            [is_tall(16, true), is_tall(4096, true), is_tall(4096, false)],
            [false, true, false]
        );
    }

    #[test]
    fn k_is_cut_to_fill_the_chip_unless_the_call_is_batch_invariant() {
        let chip = Chip::typical("sm_90").unwrap();
        let shared =
            |invariant| work(1, 32, 112, invariant).choose(&chip, None).unwrap().shared_tiles;
        assert_eq!((shared(false), shared(true)), (32, 0));
    }
}
