//! Failures that a test has asked for, each at the nth event of its kind.

use crate::fault::{Result, Status};

/// Each number counts down to its failure, and zero means none.
#[derive(Clone, Default)]
pub struct Staged {
    pub fail_allocation: u64,
    pub exhaust_memory: u64,
    pub fail_launch: u64,
    pub lose_device: u64,
    /// Whether any of them has come about.
    pub has_happened: bool,
}

fn tick(count: &mut u64) -> bool {
    let is_due = *count == 1;
    *count = count.saturating_sub(1);
    is_due
}

impl Staged {
    /// Comes before anything that a driver needs memory for.
    pub fn allocate(&mut self) -> Result {
        let is_exhausted = tick(&mut self.exhaust_memory);
        self.exhaust_memory += u64::from(is_exhausted);
        let is_due = tick(&mut self.fail_allocation) || is_exhausted;
        self.fail_if(is_due, Status::OutOfMemory, "")
    }

    /// Comes before a kernel runs.
    pub fn launch(&mut self) -> Result {
        let is_due = tick(&mut self.fail_launch);
        self.fail_if(is_due, Status::LaunchFailed, "staged failure")
    }

    /// Comes before each call in a context.
    pub fn call(&mut self) -> Result {
        let is_due = tick(&mut self.lose_device);
        self.fail_if(is_due, Status::Unknown, "staged loss of the device")
    }

    fn fail_if(&mut self, is_due: bool, status: Status, cause: &str) -> Result {
        self.has_happened |= is_due;
        if is_due { Err(status.because(cause)) } else { Ok(()) }
    }
}
