//! The sizes of the processor's caches.

use crate::fork::Lazy;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Caches {
    /// The second level, which is a core's own on most processors.
    pub second: usize,
    /// The level before memory.
    pub last: usize,
}

impl Caches {
    /// What is assumed where the system does not tell.
    const USUAL: Self = Self { second: 512 << 10, last: 32 << 20 };

    pub fn get() -> Self {
        static CACHES: Lazy<Caches> = Lazy::new(|| {
            let describe = |index: usize| {
                let read = |name: &str| {
                    std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"))
                };
                read("level").ok().zip(read("size").ok())
            };
            Caches::parse((0..).map_while(describe))
        });
        *CACHES
    }

    /// From each cache's level and size as Linux writes them, nearest first.
    fn parse(caches: impl Iterator<Item = (String, String)>) -> Self {
        caches.fold(Self::USUAL, |found, (level, size)| {
            let size = size.trim().strip_suffix('K').and_then(|digits| digits.parse::<u32>().ok());
            match (level.trim(), size.map(|kilobytes| (kilobytes as usize) << 10)) {
                ("2", Some(second @ 1..)) => Self { second, ..found },
                ("3", Some(last @ 1..)) => Self { last, ..found },
                _ => found,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_that_make_no_sense_are_passed_over() {
        let parse = |caches: [(&str, &str); 3]| {
            Caches::parse(caches.into_iter().map(|(level, size)| (level.into(), size.into())))
        };
        let told = parse([("1\n", "48K\n"), ("2\n", "2048K\n"), ("3\n", "107520K\n")]);
        assert_eq!(told, Caches { second: 2 << 20, last: 105 << 20 });
        assert_eq!(parse([("1", "48K"), ("2", "0K"), ("3", "large")]), Caches::USUAL);
    }
}
