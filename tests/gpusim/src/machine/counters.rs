//! What a launch did, counted the way a profiler would.

use super::footprint::Footprint;
use super::memory::Request;
use super::warp::lanes;
use super::{Geometry, Kernel};
use crate::ptx::Space;

macro_rules! counters {
    ($($name:ident),*) => {
        #[derive(Default)]
        pub struct Counters { $(pub $name: u64),* }

        impl Counters {
            pub fn absorb(&mut self, other: &Self) { $(self.$name += other.$name;)* }

            fn named(&self) -> Vec<(&'static str, u64)> { vec![$((stringify!($name), self.$name)),*] }
        }
    };
}

counters!(
    instructions,
    tensor_instructions,
    global_load_bytes,
    global_store_bytes,
    global_requests,
    global_sectors,
    shared_requests,
    bank_conflicts
);

fn distinct(values: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values.dedup();
    values
}

impl Counters {
    pub fn count(&mut self, request: &Request, stores: bool) {
        let &Request { space, ref addresses, mask, size } = request;
        match space {
            Space::Global if mask != 0 => {
                let bytes = if stores { &mut self.global_store_bytes } else { &mut self.global_load_bytes };
                *bytes += u64::from(mask.count_ones()) * size as u64;
                self.global_requests += 1;
                self.global_sectors += distinct(lanes(mask).map(|lane| addresses[lane] / 32)).len() as u64;
            }
            Space::Shared => {
                self.shared_requests += 1;
                // The banks serve 128 bytes at a time: a whole warp, half of one or a quarter.
                let together = 128 / size.max(4);
                for first in (0..32).step_by(together) {
                    let served = lanes(mask & (!0 >> (32 - together) << first));
                    let mut depths = [0u64; 32];
                    for word in distinct(served.map(|lane| addresses[lane] / 4)) {
                        depths[word as usize % 32] += 1;
                    }
                    self.bank_conflicts += depths.into_iter().max().unwrap_or(0).saturating_sub(1);
                }
            }
            _ => {}
        }
    }

    /// One line of JSON.
    pub fn report(&self, kernel: &Kernel, geometry: &Geometry, footprint: &Footprint) -> String {
        let unique = [
            ("unique_load_bytes", footprint.read.bytes()),
            ("unique_store_bytes", footprint.written.bytes()),
        ];
        let fields =
            self.named().into_iter().chain(unique).map(|(name, value)| format!("\"{name}\": {value}"));
        format!(
            "{{\"kernel\": {:?}, \"grid\": {:?}, \"block\": {:?}, {}, \"sectors_per_request\": {:.3}}}\n",
            kernel.name,
            geometry.grid,
            geometry.block,
            fields.collect::<Vec<_>>().join(", "),
            self.global_sectors as f64 / self.global_requests.max(1) as f64
        )
    }
}
