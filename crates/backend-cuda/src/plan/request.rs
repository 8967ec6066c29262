//! The name of a forced kernel: `TILE`, then any number of `/CHOICE=VALUE`.

use crossgemm_api::{Error, Result};

use crate::chip::Chip;
use crate::kernel::{Math, TILES};

pub(super) const DIRECT: &str = "direct";

/// Routes that small products would not take by themselves. They are listed as kernels, so that the
/// conformance suite reaches them.
const ROUTES: &[&str] = &[
    "wgmma-128x192-pingpong/cluster=2x1/seat=1/relay=1",
    "wgmma-128x128-pingpong/cluster=1x1/seat=0/relay=1",
    "wgmma-128x256/cluster=2x1/seat=1",
    "wgmma-128x128/cluster=1x2/swap=1",
    "wgmma-64x64/cluster=2x2/split=3",
    "wgmma-192x64/cluster=1x4",
    "wgmma-64x160/cluster=4x1",
    "wmma-64x64/swap=1/split=2",
    "simt-64x64/split=3",
    "dmma-64x64/swap=1/split=2",
];

/// What the caller leaves to the planner is `None`.
#[derive(Debug, Default)]
pub(super) struct Request<'a> {
    pub kernel: Option<&'a str>,
    /// The whole name, if it is one of [`ROUTES`].
    pub listed: Option<&'static str>,
    pub swap: Option<bool>,
    pub cluster: Option<[u32; 2]>,
    pub split: Option<u32>,
    pub seated: Option<bool>,
    pub relayed: Option<bool>,
}

impl<'a> Request<'a> {
    pub fn parse(forced: Option<&'a str>) -> Result<Self> {
        let Some(text) = forced else { return Ok(Self::default()) };
        let mut parts = text.split('/');
        let listed = ROUTES.iter().copied().find(|&route| route == text);
        let mut request = Self { kernel: parts.next(), listed, ..Self::default() };
        let mut names = TILES.iter().map(|tile| tile.name).chain([DIRECT]);
        if !names.any(|name| Some(name) == request.kernel) {
            let message = format!("there is no kernel `{text}`; `crossgemm devices` lists them");
            return Err(Error::unsupported(message));
        }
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
                let (m, n) = value.split_once('x')?;
                let [m, n] = [number(m)?, number(n)?];
                self.cluster = Some([1, 2, 4].contains(&(m * n)).then_some([m, n])?);
            }
            ("split", value) => self.split = Some(number(value)?),
            ("seat", value) => self.seated = Some(number(value)? != 0),
            ("relay", value) => self.relayed = Some(number(value)? != 0),
            _ => return None,
        }
        Some(())
    }
}

/// The kernels that can be forced on `chip`.
pub(crate) fn kernel_names(chip: &Chip) -> Vec<&'static str> {
    let present = TILES.iter().filter(|tile| Math::ALL.iter().any(|&math| tile.runs(chip, math)));
    let tiles: Vec<_> = present.map(|tile| tile.name).collect();
    let routes = ROUTES.iter().copied();
    let routes = routes.filter(|route| route.split('/').next().is_some_and(|t| tiles.contains(&t)));
    tiles.iter().copied().chain(routes).chain([DIRECT]).collect()
}
