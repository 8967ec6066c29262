//! The modelled time of a plan. The constants are fitted to a sweep on Hopper by `gpu-ratios refit`;
//! other chips are scaled from their specifications.

mod fitted;
mod multistage;
mod wgmma;

pub(super) use fitted::FITTED;

use super::Tiling;
use crate::chip::Chip;
use crate::kernel::{Family, Instruction};
use crate::shape::Shape;

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident),+ $(,)?) => {
        /// The model's constants. They are cycles of an SM where nothing else is said.
        #[derive(Clone, Copy, Debug)]
        pub(super) struct Model { $($(#[$doc])* pub $name: f64),+ }

        #[cfg(feature = "refit")]
        impl Model {
            pub fn constants(&mut self) -> Vec<(&'static str, &mut f64)> {
                vec![$((stringify!($name), &mut self.$name)),+]
            }
        }
    };
}

constants! {
    /// Seconds from the end of one kernel to the first data of the next.
    launch,
    /// Seconds for a further kernel of the call, and for each byte that it reads.
    extra_kernel,
    extra_byte,
    /// The time of a byte from memory, over that at its peak rate.
    memory,
    /// A round trip to memory, which the stages in flight share.
    round_trip,
    /// Seconds for each byte that an SM asks of L2.
    l2_byte,
    /// For each element that the general epilogue stores.
    general_store,

    /// A k tile of `wgmma`: for each cycle of the Tensor Cores, for each line that arrives, for
    /// multicast at all, and at the least.
    tensor,
    arrival,
    multicast,
    least_k_tile,
    /// For each line that an SM asks for and that straddles two of the cache's, and the factors that
    /// this adds to the work of L2 and of memory.
    straddled_request,
    straddled_l2,
    straddled_memory,
    /// Seconds at the start for blocks that must wait for the last kernel's to leave, and for affinity,
    /// which gives up the early start.
    late_start,
    affinity_start,
    /// Seconds for each byte across the link between L2's halves, which affinity avoids.
    link_byte,
    /// What an SM's share grows by if it may get two blocks while another gets none.
    crowding,
    /// To store a tile: at all, for each byte, and for each accumulator of a thread in an unrolled
    /// epilogue and in a rolled one.
    store,
    store_byte,
    unrolled,
    rolled,
    /// The share of the last tile's store that shows.
    last_store,
    /// To add the partial sums of a cluster, and of stream-K; and for each byte of those.
    cluster_split,
    stream_k,
    partial_byte,
    /// A consumer's wait for loads of its own, which queue behind the pipeline's.
    own_trip,
    /// The share of the time for prefetched bytes that is saved.
    prefetch,
    /// What reads lose to the vacant share of several waves, and of one.
    thin_waves,
    thin_wave,
    /// The share of an input that is read again by each further cluster that needs it, if loads hold
    /// the blocks back so that they drift apart.
    drift,
    /// At the power limit the clock falls. Cycles then, for each cycle of the Tensor Cores of the
    /// busiest SM and of the average one, and seconds for each byte from L2.
    power_busiest,
    power_average,
    power_byte,

    /// A k tile of a multistage kernel: for each cycle of the instruction at its peak rate; for each 128
    /// bytes of fragments, and of copies; and for each warp's barrier.
    mma,
    dmma,
    simt,
    fragment,
    copy,
    barrier,
    /// A round trip of those copies, and seconds for each byte that they ask of L2.
    copy_trip,
    copy_l2_byte,
    /// How much longer a block takes that has its SM to itself than its share of a full one.
    alone,
    /// The share of a last wave's vacant places that costs as if it were filled.
    last_wave,
    /// For each element that a multistage kernel stores plainly.
    plain_store,
}

/// The time of work that several limits hold back at once: the largest, and more if others are near.
pub(crate) fn limited_by<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt()
}

fn flag(yes: bool) -> f64 {
    f64::from(u8::from(yes))
}

impl Model {
    pub fn direct(&self, chip: &Chip, shape: &Shape) -> f64 {
        // One thread's loads go 8 at a time, and an SM finishes about 6 multiply-adds a cycle, or a
        // quarter of what its cores could.
        let rate = (multistage::peak(chip, Instruction::Simt, shape.math) / 4.0).min(6.0);
        let (k, sms) = (shape.k as f64, f64::from(chip.sms));
        self.launch + (k * 120.0).max(shape.elements() * (k + 8.0) / (sms * rate)) / chip.hertz
    }

    pub fn tiled(&self, chip: &Chip, shape: &Shape, tiling: &Tiling) -> f64 {
        let mut seconds = self.launch
            + match &tiling.tile.family {
                Family::Wgmma(form) => self.wgmma(chip, shape, tiling, form),
                Family::Multistage(form) => self.multistage(chip, shape, tiling, form),
            };
        // These kernels run at the rate of memory, or of L2.
        let per_byte = self.extra_byte * REFERENCE_BANDWIDTH / chip.bandwidth;
        for index in (0..2).filter(|&index| tiling.repacked[index]) {
            seconds += self.extra_kernel + 1.25 * per_byte * shape.input_bytes(index);
        }
        if tiling.splits > 1 {
            // One thread adds all the splits of its elements, 16 for each trip to L2.
            let trips = f64::from(tiling.splits) / 16.0 * self.round_trip / 3.0;
            let scatter = flag(shape.stores[0].transposed) * shape.elements() / f64::from(chip.sms);
            let cycles = trips + 16.0 * scatter * self.general_store;
            seconds += self.extra_kernel
                + per_byte * tiling.split_bytes(shape) as f64
                + cycles / chip.hertz;
        }
        seconds
    }
}

/// The bytes per second of the memory that the constants in seconds per byte are scaled from.
const REFERENCE_BANDWIDTH: f64 = 3352e9;
