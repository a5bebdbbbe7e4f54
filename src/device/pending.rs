//! Runs that were submitted and have not ended, so that a device can be waited for.

use parking_lot::{Condvar, Mutex};

use super::Device;

static IN_FLIGHT: Mutex<Vec<Device>> = Mutex::new(Vec::new());
static ENDED: Condvar = Condvar::new();

/// Counts as work on a device for as long as it lives.
pub(crate) struct InFlight(Device);

impl InFlight {
    pub fn new(device: &Device) -> Self {
        IN_FLIGHT.lock().push(device.clone());
        Self(device.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut runs = IN_FLIGHT.lock();
        if let Some(at) = runs.iter().position(|device| *device == self.0) {
            runs.swap_remove(at);
        }
        ENDED.notify_all();
    }
}

impl Device {
    /// Waits until every run [submitted](crate::Session::submit) to this device has ended.
    pub fn synchronize(&self) {
        ENDED.wait_while(&mut IN_FLIGHT.lock(), |runs| runs.contains(self));
    }
}
