//! The simulator's own entry points, through which tests steer and question it.

use std::ffi::c_char;

use super::context::Context;
use super::{CALLS, LAST_REPORT, WAITS, status, text, with_driver};
use crate::fault::Status;

/// Changes a setting, named as its environment variable is after `GPUSIM_`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpusim_set(name: *const c_char, value: *const c_char) -> Status {
    // SAFETY: the caller passes two C strings.
    status(with_driver(|driver| unsafe { driver.settings.set(text(name)?, text(value)?) }))
}

/// How many contexts, allocations, streams, events, modules and graphs are alive.
#[unsafe(no_mangle)]
extern "C" fn gpusim_live_resources() -> usize {
    with_driver(|driver| {
        let in_contexts: usize = driver.contexts.0.values().map(|context| 1 + context.live_resources()).sum();
        in_contexts + driver.graphs.0.len() + driver.executables.0.len()
    })
}

/// Calls off the staged failures and revives every context. Returns whether one of them came about.
#[unsafe(no_mangle)]
extern "C" fn gpusim_recover() -> bool {
    with_driver(|driver| {
        driver.contexts.0.values_mut().for_each(Context::revive);
        std::mem::take(&mut driver.settings.staged).has_happened
    })
}

/// How many calls this thread has made to the driver.
#[unsafe(no_mangle)]
extern "C" fn gpusim_calls() -> usize {
    CALLS.get()
}

/// In how many calls this thread has waited for the GPU.
#[unsafe(no_mangle)]
extern "C" fn gpusim_waits() -> usize {
    WAITS.get()
}

/// Moves the last line that this thread's calls reported into `buffer`, and returns its length.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpusim_take_report(buffer: *mut u8, capacity: usize) -> usize {
    let line = LAST_REPORT.take();
    let length = line.len().min(capacity);
    // SAFETY: the caller's buffer holds `capacity` bytes.
    unsafe { buffer.copy_from_nonoverlapping(line.as_ptr(), length) };
    length
}
