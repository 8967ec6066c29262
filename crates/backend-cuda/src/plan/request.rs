//! The name of a forced kernel: `TILE`, then any number of `/CHOICE=VALUE`.

use std::sync::LazyLock;

use crossgemm_api::{Error, Result};

use crate::chip::{Chip, MOST_CLUSTER_BLOCKS};
use crate::kernel::{Family, Math, TILES, Tile};

pub(crate) const DIRECT: &str = "direct";

/// The widths that stand for a `wgmma` kernel in the list of kernels. Any other can be forced too.
const LISTED_WIDTHS: [u32; 3] = [128, 192, 256];

/// Routes that small products would not take by themselves. They are listed as kernels, so that the
/// conformance suite reaches them.
const ROUTES: &[&str] = &[
    "wgmma-128x192-pingpong/cluster=2x1/affinity=1/stream-k=1",
    "wgmma-128x128-pingpong/cluster=1x1/affinity=0/stream-k=1",
    "wgmma-128x144-pingpong/swap=1/stream-k=1",
    "wgmma-128x256/cluster=2x1/affinity=1",
    "wgmma-128x128/cluster=1x2/swap=1",
    "wgmma-128x136/swap=1/stream-k=1",
    "wgmma-128x80/swap=0/cluster=1x1x3",
    "wgmma-128x96/swap=1/cluster=2x1x2",
    "wgmma-64x64/cluster=2x2/split=3",
    "wgmma-64x16/swap=1/cluster=1x1x4",
    "wgmma-64x48/cluster=1x1x2/split=2",
    "wgmma-64x8/blocks=2",
    "wgmma-192x64/cluster=1x4",
    "wgmma-192x40/swap=1",
    "wgmma-64x160/cluster=4x1",
    "mma-64x64/swap=1/split=2",
    "wmma-64x64/swap=1/split=2",
    "simt-64x64/split=3",
    "dmma-64x64/swap=1/split=2",
];

/// Each tile in each of its widths, with its name.
static NAMES: LazyLock<Vec<(&Tile, u32, String)>> = LazyLock::new(|| {
    let named = |tile: &'static Tile| {
        let name = move |width: u32| (tile, width, tile.name.replace('N', &width.to_string()));
        tile.widths(Math::F16).map(name)
    };
    TILES.iter().flat_map(named).collect()
});

pub(super) fn name_of(tile: &'static Tile, width: u32) -> &'static str {
    NAMES
        .iter()
        .find(|named| (named.0, named.1) == (tile, width))
        .map_or(tile.name, |named| &named.2)
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Kernel {
    #[default]
    Any,
    Direct,
    Tiled {
        tile: &'static Tile,
        width: u32,
    },
}

/// What the caller leaves to the planner is `None`.
#[derive(Debug, Default)]
pub(super) struct Request {
    pub kernel: Kernel,
    /// The whole name, if it is one of [`ROUTES`].
    pub listed: Option<&'static str>,
    pub swap: Option<bool>,
    pub cluster: Option<[u32; 3]>,
    pub split: Option<u32>,
    pub affinity: Option<bool>,
    pub stream_k: Option<bool>,
    pub blocks: Option<u32>,
}

impl Request {
    pub fn parse(forced: Option<&str>) -> Result<Self> {
        let Some(text) = forced else { return Ok(Self::default()) };
        let mut parts = text.split('/');
        let name = parts.next().unwrap_or_default();
        let kernel = match NAMES.iter().find(|named| named.2 == name) {
            Some(&(tile, width, _)) => Kernel::Tiled { tile, width },
            None if name == DIRECT => Kernel::Direct,
            None => {
                let message =
                    format!("there is no kernel `{text}`; `crossgemm devices` lists them");
                return Err(Error::unsupported(message));
            }
        };
        let listed = ROUTES.iter().copied().find(|&route| route == text);
        let mut request = Self { kernel, listed, ..Self::default() };
        for part in parts {
            request.set(part).ok_or_else(|| {
                Error::invalid(format!("cannot read `{part}` in the kernel name `{text}`"))
            })?;
        }
        Ok(request)
    }

    fn set(&mut self, choice: &str) -> Option<()> {
        let number = |text: &str| text.parse::<u16>().ok().map(u32::from);
        match choice.split_once('=')? {
            ("swap", value) => self.swap = Some(number(value)? != 0),
            ("cluster", value) => {
                let [m, n, k] = match value.split('x').map(number).collect::<Option<Vec<_>>>()?[..]
                {
                    [m, n] => [m, n, 1],
                    [m, n, k] => [m, n, k],
                    _ => return None,
                };
                let fits = [1, 2, 4].contains(&(m * n))
                    && (1..=MOST_CLUSTER_BLOCKS as u32).contains(&(m * n * k));
                self.cluster = Some(fits.then_some([m, n, k])?);
            }
            ("split", value) => self.split = Some(number(value)?),
            ("affinity" | "seat", value) => self.affinity = Some(number(value)? != 0),
            ("stream-k" | "relay", value) => self.stream_k = Some(number(value)? != 0),
            ("blocks", value) => self.blocks = Some(number(value)?),
            _ => return None,
        }
        Some(())
    }
}

/// Both answers, or the one that is wanted.
pub(super) fn allowed(wanted: Option<bool>) -> impl Iterator<Item = bool> {
    [false, true].into_iter().filter(move |&answer| wanted.is_none_or(|wanted| wanted == answer))
}

/// The kernels to list for `chip`.
pub(crate) fn kernel_names(chip: &Chip) -> Vec<&'static str> {
    let runs = |tile: &Tile| Math::ALL.iter().any(|&math| tile.runs(chip, math));
    let tiles = NAMES.iter().filter(|(tile, width, _)| {
        runs(tile)
            && (matches!(tile.family, Family::Multistage(_)) || LISTED_WIDTHS.contains(width))
    });
    let routes = ROUTES.iter().copied().filter(|&route| {
        matches!(Request::parse(Some(route)), Ok(Request { kernel: Kernel::Tiled { tile, .. }, .. }) if runs(tile))
    });
    tiles.map(|named| named.2.as_str()).chain(routes).chain([DIRECT]).collect()
}
