//! Runs that were submitted and have not ended, so that a device can be waited for.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::Device;
use crate::fork::{BACKGROUND, Pass};

/// Locked only with a pass, so that no child of a fork finds it locked.
static IN_FLIGHT: Mutex<Vec<Device>> = Mutex::new(Vec::new());
static ENDED: Condvar = Condvar::new();

fn in_flight(_: &Pass) -> MutexGuard<'static, Vec<Device>> {
    IN_FLIGHT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts as work on a device for as long as it lives. A fork waits for it, as the child would lack its thread.
pub(crate) struct InFlight(Device, Pass);

impl InFlight {
    pub fn new(device: &Device) -> Self {
        let pass = BACKGROUND.pass();
        in_flight(&pass).push(device.clone());
        Self(device.clone(), pass)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut runs = in_flight(&self.1);
        if let Some(at) = runs.iter().position(|device| *device == self.0) {
            runs.swap_remove(at);
        }
        ENDED.notify_all();
    }
}

impl Device {
    /// Waits until every run [submitted](crate::Session::submit) to this device has ended.
    pub fn synchronize(&self) {
        let pass = BACKGROUND.pass();
        drop(ENDED.wait_while(in_flight(&pass), |runs| runs.contains(self)));
    }
}
