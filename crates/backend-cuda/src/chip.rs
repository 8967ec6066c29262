//! What the planner knows of a GPU.

use std::fmt;

use crossgemm_api::{Error, Result};

/// A compute capability, as major·10 + minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arch(pub u32);

impl Arch {
    pub const OLDEST: Self = Self(75);
    pub const AMPERE: Self = Self(80);
    pub const ADA: Self = Self(89);
    pub const HOPPER: Self = Self(90);

    /// The target that its kernels are compiled for. Code runs on later minor versions too, so one
    /// bundle serves a Blackwell family.
    pub fn target(self) -> String {
        match self.0 {
            90 => "sm_90a".to_owned(),
            100.. => format!("sm_{}", self.0 / 10 * 10),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Chip {
    pub arch: Arch,
    pub sms: u32,
    /// The most shared memory that one block can have.
    pub shared_bytes: u32,
    pub l2_bytes: u64,
    pub hertz: f64,
    /// The memory's peak, in bytes per second.
    pub bandwidth: f64,
    /// Whether f64 has at least half the rate of f32, as on most data-centre chips.
    pub has_fast_f64: bool,
    /// How many clusters of 1, 2, 3... blocks run at once, if each block fills an SM. A cluster lies
    /// in one group of SMs (a GPC), and the groups differ from card to card.
    pub clusters: [u32; MOST_CLUSTER_BLOCKS],
}

/// The largest cluster that every chip with clusters can launch.
pub(crate) const MOST_CLUSTER_BLOCKS: usize = 8;

/// A common card of each architecture: SMs, KiB of shared memory, MiB of L2, GHz and GB/s.
const TYPICAL: [(u32, u32, u32, u64, f64, f64); 9] = [
    (75, 40, 64, 4, 1.59, 320.),       // T4
    (80, 108, 163, 40, 1.41, 2039.),   // A100
    (86, 84, 99, 6, 1.74, 696.),       // A40
    (87, 16, 163, 4, 1.3, 204.),       // Orin
    (89, 142, 99, 96, 2.52, 864.),     // L40S
    (90, 132, 227, 50, 1.98, 3352.),   // H100 SXM
    (100, 148, 227, 126, 1.96, 7672.), // B200
    (110, 20, 227, 32, 1.57, 273.),    // Jetson Thor
    (120, 170, 99, 96, 2.41, 1792.),   // RTX 5090
];

impl Chip {
    /// A typical chip of the architecture `name`, such as `sm_90`.
    pub fn typical(name: &str) -> Result<Self> {
        let lower = name.trim().to_ascii_lowercase();
        let number = lower.trim_start_matches("sm").trim_start_matches('_').trim_end_matches('a');
        let number: u32 = number.parse().unwrap_or(0);
        let family = if number >= 100 { number / 10 * 10 } else { number };
        let Some(&(_, sms, shared, l2, ghz, gbs)) = TYPICAL.iter().find(|row| row.0 == family)
        else {
            let known = TYPICAL.map(|row| Arch(row.0).to_string()).join(", ");
            return Err(Error::invalid(format!(
                "unknown architecture `{name}`; use one of {known}"
            )));
        };
        let (shared_bytes, l2_bytes) = (shared << 10, l2 << 20);
        let (hertz, bandwidth) = (ghz * 1e9, gbs * 1e9);
        let (arch, clusters) = (Arch(number), Self::likely_clusters(sms));
        let has_fast_f64 = matches!(number, 80 | 90 | 100);
        Ok(Self { arch, sms, shared_bytes, l2_bytes, hertz, bandwidth, has_fast_f64, clusters })
    }

    /// What stands in for [`Chip::clusters`] until there is a context to ask in.
    pub fn likely_clusters(sms: u32) -> [u32; MOST_CLUSTER_BLOCKS] {
        std::array::from_fn(
            |index| if index < 2 { sms } else { sms * 10 / 11 } / (index as u32 + 1),
        )
    }

    /// The shared memory that each of `blocks` blocks on one SM can have. The system keeps 1 KiB
    /// for each.
    pub fn shared_bytes_each(&self, blocks: u32) -> u32 {
        (self.shared_bytes + 1024) / blocks - 1024
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn architectures_are_read_in_their_usual_spellings() {
        for name in ["sm_90", "sm90", "90", "SM_90a"] {
            assert_eq!(Chip::typical(name).unwrap().arch.target(), "sm_90a");
        }
        assert_eq!(Chip::typical("sm_121").unwrap().arch.target(), "sm_120");
        assert_eq!(Chip::typical("sm_110").unwrap().arch.target(), "sm_110");
        assert!(Chip::typical("sm_70").unwrap_err().to_string().contains("sm_75, sm_80"));
    }
}
