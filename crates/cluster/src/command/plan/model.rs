//! The time of one product on the first so many nodes of a fleet. Transfers and computing do not
//! overlap, and moving data within a node is free.

use anyhow::Result;

/// More nodes must gain more than this to be worth it.
const WORTHWHILE: f64 = 1.02;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Data {
    /// In the memory of the first node
    Root,
    /// On shared storage, as for `run`
    Storage,
    /// On the ranks already, with B resident, as for the library
    Sharded,
}

/// Nodes that are alike.
pub struct Kind<'a> {
    pub nodes: usize,
    /// On each node.
    pub devices: usize,
    /// One device's time for so many items of so many rows.
    pub seconds: Box<dyn Fn(usize, usize) -> Result<f64> + 'a>,
}

pub struct Model<'a> {
    /// The batch, m, n and k.
    pub shape: [usize; 4],
    /// Of the inputs and of the output.
    pub element_bytes: [usize; 2],
    pub data: Data,
    /// Bytes a second through one node's link, and from storage to all nodes.
    pub link: f64,
    pub storage: f64,
    pub latency: f64,
    /// The first node of the first kind is the root.
    pub kinds: Vec<Kind<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Forecast {
    pub nodes: usize,
    pub devices: usize,
    pub compute: f64,
    pub network: f64,
}

impl Forecast {
    pub fn seconds(&self) -> f64 {
        self.compute + self.network
    }
}

impl Model<'_> {
    /// Forecasts from one node up to all, and the index of the one to choose.
    pub fn survey(&self) -> Result<(Vec<Forecast>, usize)> {
        let [batch, m, ..] = self.shape;
        let rates = self.kinds.iter().map(|kind| Ok(1.0 / (kind.seconds)(batch, m)?));
        let rates = rates.collect::<Result<Vec<_>>>()?;
        let mut fastest_first = Vec::from_iter(0..rates.len());
        let node_rate = |kind: usize| rates[kind] * self.kinds[kind].devices as f64;
        fastest_first.sort_by(|&x, &y| node_rate(y).total_cmp(&node_rate(x)));

        let total: usize = self.kinds.iter().map(|kind| kind.nodes).sum();
        let more = |&nodes: &usize| {
            let next = (nodes + 1 + nodes / 8).min((nodes + 1).next_power_of_two());
            (nodes < total).then_some(next.min(total))
        };
        let forecast = |nodes: usize| {
            let (mut used, mut left) = (vec![0; rates.len()], nodes - 1);
            used[0] = 1;
            for &kind in &fastest_first {
                let taken = left.min(self.kinds[kind].nodes - used[kind]);
                (used[kind], left) = (used[kind] + taken, left - taken);
            }
            self.forecast(&used, &rates)
        };
        let all = std::iter::successors(Some(1), more).map(forecast).collect::<Result<Vec<_>>>()?;
        let least = all.iter().map(Forecast::seconds).fold(f64::INFINITY, f64::min);
        let best = all.iter().position(|it| it.seconds() <= least * WORTHWHILE).unwrap_or(0);
        Ok((all, best))
    }

    /// With `used` nodes of each kind, whose devices have these `rates`.
    fn forecast(&self, used: &[usize], rates: &[f64]) -> Result<Forecast> {
        let [batch, m, n, k] = self.shape;
        let kinds = || (0..used.len()).filter(|&kind| used[kind] > 0);
        let devices = |kind: usize| used[kind] * self.kinds[kind].devices;
        let total_rate: f64 = kinds().map(|kind| rates[kind] * devices(kind) as f64).sum();
        let part = |kind: usize| rates[kind] / total_rate;

        // Shares are whole rows. What rounding leaves over goes to the fastest devices.
        let rows = |kind: usize| ((batch * m) as f64 * part(kind)) as usize;
        let fastest = kinds().max_by(|&x, &y| rates[x].total_cmp(&rates[y])).unwrap_or(0);
        let given: usize = kinds().map(|kind| rows(kind) * devices(kind)).sum();
        let extra = (batch * m).saturating_sub(given).div_ceil(devices(fastest));
        let mut compute = 0f64;
        for kind in kinds() {
            let rows = rows(kind) + if kind == fastest { extra } else { 0 };
            let time = |items, rows| match items * rows {
                0 => Ok(0.0),
                _ => (self.kinds[kind].seconds)(items, rows),
            };
            compute = compute.max(time(rows / m, m)? + time(1, rows % m)?);
        }

        // What a part of the rows needs: its own A and C, and at least one whole B.
        let [input, output] = self.element_bytes.map(|bytes| bytes as f64);
        let [batch, m, n, k] = [batch, m, n, k].map(|side| side as f64);
        let bytes = |part: f64| {
            part * batch * m * (k * input + n * output) + (part * batch).max(1.0) * k * n * input
        };
        let node_bytes = |kind: usize| bytes(part(kind) * self.kinds[kind].devices as f64);
        let nodes: usize = used.iter().sum();
        let moving = match self.data {
            // In the tree of a broadcast, the root sends a B that all share to two nodes.
            Data::Root if nodes > 1 => {
                let again = if nodes > 2 && batch == 1.0 { k * n * input } else { 0.0 };
                (bytes(1.0 - part(0) * self.kinds[0].devices as f64) + again) / self.link
            }
            Data::Root | Data::Sharded => 0.0,
            Data::Storage => {
                let all: f64 = kinds().map(|kind| node_bytes(kind) * used[kind] as f64).sum();
                let most = kinds().map(node_bytes).fold(0.0, f64::max);
                (all / self.storage).max(most / self.link)
            }
        };
        // The ranks agree that all went well, up a tree and down again.
        let agreeing = 2.0 * self.latency * (nodes as f64).log2().ceil();
        Ok(Forecast {
            nodes,
            devices: kinds().map(devices).sum(),
            compute,
            network: moving + agreeing,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choice for a square bf16 product on 100 Gb/s. A kind is nodes, devices and TFLOP/s.
    fn best(n: usize, data: Data, kinds: &[(usize, usize, f64)]) -> Forecast {
        let kind = |&(nodes, devices, tflops): &(usize, usize, f64)| {
            let seconds = move |items, rows| Ok((2 * items * rows * n * n) as f64 / tflops / 1e12);
            Kind { nodes, devices, seconds: Box::new(seconds) }
        };
        let (link, kinds) = (12.5e9, kinds.iter().map(kind).collect());
        let (shape, element_bytes) = ([1, n, n, n], [2, 2]);
        let model = Model { shape, element_bytes, data, link, storage: link, latency: 5e-6, kinds };
        let (all, best) = model.survey().unwrap();
        all[best]
    }

    #[test]
    fn scattering_pays_only_above_the_size_where_it_takes_as_long_as_computing() {
        // 4·2·n² bytes at 12.5 GB/s take as long as 2·n³ operations at 600 TFLOP/s at n = 192,000.
        let fleet = [(4000, 1, 600.0)];
        assert_eq!(best(191_000, Data::Root, &fleet).nodes, 1);
        assert!(best(200_000, Data::Root, &fleet).nodes > 1);
    }

    #[test]
    fn sharded_data_gains_until_latency_rules() {
        let fleet = [(512, 8, 600.0)];
        assert_eq!(best(131_072, Data::Sharded, &fleet).nodes, 512);
        assert_eq!(best(1024, Data::Sharded, &fleet).nodes, 1);
    }

    #[test]
    fn every_node_reads_b_from_storage() {
        // Each costs 0.69 s more for B, and 112.6 s of computing is divided: the best is near 13.
        let choice = best(65_536, Data::Storage, &[(100, 1, 5.0)]);
        assert!((10..=13).contains(&choice.nodes), "{choice:?}");
        let reading = (choice.nodes + 2) as f64 * 2.0 * 65_536f64.powi(2) / 12.5e9;
        assert!((choice.network / reading - 1.0).abs() < 1e-3);
    }

    #[test]
    fn unlike_devices_share_by_their_rates() {
        let choice = best(100_000, Data::Sharded, &[(1, 1, 100.0), (2, 1, 0.01), (1, 2, 450.0)]);
        assert_eq!((choice.nodes, choice.devices), (2, 3));
        assert!((choice.compute - 2.0).abs() < 1e-3, "{choice:?}");
    }
}
