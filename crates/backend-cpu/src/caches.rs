//! The cache sizes that blocking follows.

/// Bytes of data cache that one hardware thread can count on.
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    pub l1: usize,
    pub l2: usize,
    /// As much of it as blocking has a use for.
    pub l3: usize,
}

impl Caches {
    /// For a system that does not tell; few server cores have less.
    pub const TYPICAL: Self = Self { l1: 32 << 10, l2: 512 << 10, l3: 1 << 20 };

    /// This machine's.
    pub fn host() -> Self {
        Self {
            l1: from_sysfs("1").map_or(Self::TYPICAL.l1, |bytes| bytes.clamp(16 << 10, 128 << 10)),
            l2: from_sysfs("2").map_or(Self::TYPICAL.l2, |bytes| bytes.clamp(256 << 10, 2 << 20)),
            l3: from_sysfs("3").map_or(Self::TYPICAL.l3, |bytes| bytes.clamp(1 << 20, 4 << 20)),
        }
    }
}

fn from_sysfs(level: &str) -> Option<usize> {
    let read = |index: usize, name: &str| {
        let text = std::fs::read_to_string(format!(
            "/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"
        ));
        text.unwrap_or_default().trim().to_owned()
    };
    let index = (0..4).find(|&i| read(i, "level") == level && read(i, "type") != "Instruction")?;
    share(&read(index, "size"), &read(index, "shared_cpu_map"))
}

/// A size such as `1024K`, divided among the CPUs of a hexadecimal mask.
fn share(size: &str, cpu_mask: &str) -> Option<usize> {
    let kibibytes: usize = size.strip_suffix('K')?.parse().ok()?;
    let cpus: u32 = cpu_mask.chars().filter_map(|c| c.to_digit(16)).map(u32::count_ones).sum();
    Some(kibibytes.checked_mul(1024)? / cpus.max(1) as usize)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_shared_cache_is_divided() {
        assert_eq!(super::share("2048K", "00000001,00000001"), Some(1 << 20));
        assert_eq!(super::share("48K", ""), Some(48 << 10));
        assert_eq!(super::share("", "1"), None);
    }
}
