//! Work that a warp has started and not yet waited for.

use super::block::Block;
use super::bulk::Store;
use super::memory::{Data, Request};
use super::shared::Kind;
use super::warp::{Mask, Register, Warp, lanes, lanes_where};
use crate::fault::{Result, ensure};

/// One `cp.async` of a warp.
struct Copy {
    /// The mask shrinks to the lanes that have not waited yet.
    destination: Request,
    /// The commit group that the copy belongs to in each lane.
    groups: [u32; 32],
    /// What is still to be stored, when work completes late.
    data: Option<Data>,
}

/// Multiplies, given the bytes of shared memory and the product's rows in it.
type Compute = Box<dyn FnOnce(&mut Warp, &[u8], &[usize])>;

/// A warp's share of one `wgmma`.
pub struct Product {
    pub group: u32,
    /// The addresses of the 16-byte rows that it reads.
    pub rows: Vec<usize>,
    pub written: Vec<Register>,
    pub compute: Option<Compute>,
}

impl Product {
    fn run_once(&mut self, warp: &mut Warp, shared: &[u8]) {
        if let Some(compute) = self.compute.take() {
            compute(warp, shared, &self.rows);
        }
    }
}

#[derive(Default)]
pub struct InFlight {
    copies: Vec<Copy>,
    /// How many groups of copies each lane has committed.
    copy_groups: [u32; 32],
    pub stores: Vec<Store>,
    pub store_groups: [u32; 32],
    pub products: Vec<Product>,
    pub product_groups: u32,
    /// The products' registers that were written since the last `wgmma.fence`, if there was one.
    pub unfenced: Option<Vec<Register>>,
}

impl InFlight {
    pub fn commit_copies(&mut self, mask: Mask) {
        lanes(mask).for_each(|lane| self.copy_groups[lane] += 1);
    }

    pub fn check_finished(&self) -> Result {
        ensure!(
            self.stores.is_empty(),
            LaunchFailed,
            "missing wait: the block ends while a bulk store reads it"
        );
        ensure!(self.products.is_empty(), LaunchFailed, "missing wait: the block ends during a `wgmma`");
        Ok(())
    }
}

impl Block<'_> {
    pub fn start_copy(&mut self, warp: &mut Warp, destination: Request, data: Data) -> Result {
        destination.check_alignment(destination.size)?;
        self.count(&destination, true);
        for lane in lanes(destination.mask) {
            self.shared.begin_write(32 * warp.index + lane, destination.offset(lane), destination.size)?;
        }
        let is_late = self.launch.settings.late;
        if !is_late {
            self.deposit(&destination, destination.mask, &data);
        }
        let groups = warp.in_flight.copy_groups;
        warp.in_flight.copies.push(Copy { destination, groups, data: is_late.then_some(data) });
        Ok(())
    }

    /// Completes the lanes' committed copies, but for their `spared` latest groups.
    pub fn wait_for_copies(&mut self, warp: &mut Warp, mask: Mask, spared: u32) {
        let InFlight { copies, copy_groups, .. } = &mut warp.in_flight;
        // Unlike a bulk copy, `cp.async` is in the generic proxy.
        let kind = if self.launch.settings.unfenced_copies { Kind::Asynchronous } else { Kind::Plain };
        copies.retain_mut(|Copy { destination, groups, data }| {
            let done =
                mask & destination.mask & lanes_where(|lane| groups[lane] + spared < copy_groups[lane]);
            if let Some(data) = data {
                self.deposit(destination, done, data);
            }
            for lane in lanes(done) {
                self.shared.end_write(
                    32 * warp.index + lane,
                    destination.offset(lane),
                    destination.size,
                    kind,
                );
            }
            destination.mask &= !done;
            destination.mask != 0
        });
    }

    pub fn start_product(&mut self, warp: &mut Warp, mut product: Product) -> Result {
        self.counters.tensor_instructions += 1;
        product.rows.iter().try_for_each(|&row| self.shared.begin_read(32 * warp.index, row, 16))?;
        if !self.launch.settings.late {
            product.run_once(warp, &self.shared.bytes);
        }
        warp.in_flight.products.push(product);
        Ok(())
    }

    /// Completes the warp's committed products, but for its `spared` latest groups.
    pub fn wait_for_products(&mut self, warp: &mut Warp, spared: u32) -> Result {
        let InFlight { products, product_groups, .. } = &mut warp.in_flight;
        let due: Vec<_> =
            products.extract_if(.., |product| product.group + spared < *product_groups).collect();
        let thread = 32 * warp.index;
        for mut product in due {
            product.run_once(warp, &self.shared.bytes);
            product.rows.iter().for_each(|&row| self.shared.end_read(thread, row, 16));
        }
        // A product that is still running may read the same rows as one that has ended.
        let mut still_read = warp.in_flight.products.iter().flat_map(|product| &product.rows);
        still_read.try_for_each(|&row| self.shared.begin_read(thread, row, 16))?;
        self.shared.advance(warp.index)
    }

    fn deposit(&mut self, destination: &Request, mask: Mask, data: &Data) {
        for lane in lanes(mask) {
            let size = destination.size;
            self.shared.bytes[destination.offset(lane)..][..size].copy_from_slice(&data[lane][..size]);
        }
    }
}
