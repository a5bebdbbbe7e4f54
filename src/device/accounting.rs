//! Memory accounting: how much of a device's memory is in use, and the limit on that.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Device, host};
use crate::error::{Result, error};

/// The bytes that fusegraph holds on a device: weights, workspaces, states and tensors that it made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// In use now.
    pub used: usize,
    /// The maximum that was ever in use.
    pub peak: usize,
    /// Freed, and kept for the next request.
    pub idle: usize,
}

pub(super) struct Accounting {
    used: AtomicUsize,
    peak: AtomicUsize,
    limit: AtomicUsize,
}

impl Accounting {
    pub const fn new() -> Self {
        Self { used: AtomicUsize::new(0), peak: AtomicUsize::new(0), limit: AtomicUsize::new(usize::MAX) }
    }

    /// Counts `bytes` as used for as long as the charge lives, if the limit allows, while `allocate` gets them.
    pub fn charge<T>(
        &'static self,
        bytes: usize,
        allocate: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Charge)> {
        let limit = self.limit.load(Relaxed);
        let used = self
            .used
            .fetch_update(Relaxed, Relaxed, |used| used.checked_add(bytes).filter(|&sum| sum <= limit));
        let used = used.map_err(|used| {
            error!(OutOfMemory, "{bytes} more bytes, with {used} in use, would pass the limit of {limit}")
        })?;
        let charge = Charge(self, bytes);
        let memory = allocate()?;
        self.peak.fetch_max(used + bytes, Relaxed);
        Ok((memory, charge))
    }
}

pub(super) struct Charge(&'static Accounting, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}

impl Device {
    fn accounting(&self) -> &'static Accounting {
        self.gpu().map_or(&host::ACCOUNTING, |gpu| &gpu.pool().accounting)
    }

    /// The statistics of this device's memory pool, which the whole process shares.
    pub fn pool_stats(&self) -> PoolStats {
        let (accounting, idle) =
            (self.accounting(), self.gpu().map_or_else(host::idle_bytes, |gpu| gpu.pool().idle_bytes()));
        PoolStats { used: accounting.used.load(Relaxed), peak: accounting.peak.load(Relaxed), idle }
    }

    /// Limits the bytes in use. Whatever would pass the limit fails with
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    pub fn set_pool_limit(&self, bytes: Option<usize>) {
        self.accounting().limit.store(bytes.unwrap_or(usize::MAX), Relaxed);
    }

    /// Gives the pool's idle memory back to the system.
    pub fn trim_pool(&self) {
        self.gpu().map_or_else(host::HostMemory::empty_pool, |gpu| gpu.pool().trim(gpu, 0));
    }
}
