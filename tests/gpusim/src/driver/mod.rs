//! The driver API: its state, and what all entry points share.
//!
//! Work runs to its end inside the call that submits it. What a real GPU might have run in another
//! order is caught by [`order`]. Handles are numbers that are never reused, so a stale one is an error.

#![allow(non_snake_case)]

mod capture;
mod context;
mod control;
mod copy;
mod device;
mod graph;
mod launch;
mod memory;
mod module;
mod nccl;
mod order;
mod stream;
mod tensor_map;
mod work;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::fault::{Fault, Result, Status, ensure};
use crate::settings::Settings;

type Handle = usize;

/// A pointer to where a result goes.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or_else(|| Status::InvalidValue.because("the pointer for the result is null"))?.write(value);
    Ok(())
}

/// Stores a result that the caller may decline.
fn offer<T>(out: Out<T>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

/// # Safety
/// `pointer` is null or points to a C string that outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a str> {
    ensure!(!pointer.is_null(), InvalidValue, "a string is null");
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }
        .to_str()
        .map_err(|_| Status::InvalidValue.because("a string is not UTF-8"))
}

/// # Safety
/// Unless `length` is zero, `pointer` points to that many items, which outlive the result.
unsafe fn items<'a, T>(pointer: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(pointer, length) } }
}

/// The live objects of one kind.
struct Table<T>(BTreeMap<Handle, T>);

fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    fn add(&mut self, object: T) -> Handle {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    fn missing(handle: Handle) -> Box<Fault> {
        let kind = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        Status::InvalidHandle.because(format_args!("{handle:#x} is no live {kind} of this context"))
    }

    fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| Self::missing(handle))
    }

    fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or_else(|| Self::missing(handle))
    }
}

#[derive(Default)]
struct Driver {
    settings: Settings,
    /// Why the environment's settings were refused.
    bad_settings: Option<String>,
    is_initialised: bool,
    contexts: Table<context::Context>,
    graphs: Table<graph::Graph>,
    executables: Table<graph::Executable>,
}

thread_local! {
    /// The thread's stack of contexts.
    static CURRENT: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
    static LAST_REPORT: RefCell<String> = const { RefCell::new(String::new()) };
    /// The entry points that this thread has called, of those that need `cuInit`.
    static CALLS: Cell<usize> = const { Cell::new(0) };
    /// Those of them in which the host waits for the GPU.
    static WAITS: Cell<usize> = const { Cell::new(0) };
}

fn report(fault: &Fault) {
    if !fault.cause.is_empty() {
        let name =
            crate::fault::describe(fault.status as u32).map_or(c"", |(name, _)| name).to_string_lossy();
        let line = format!("gpusim: {} [{name}]\n", fault.cause);
        // There is nowhere to say that standard error is closed, or that the thread is ending.
        _ = std::io::stderr().write_all(line.as_bytes());
        _ = LAST_REPORT.try_with(|last| last.replace(line));
    }
}

fn status(result: Result) -> Status {
    result.map_or_else(
        |fault| {
            report(&fault);
            fault.status
        },
        |()| Status::Success,
    )
}

fn with_driver<T>(body: impl FnOnce(&mut Driver) -> T) -> T {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| {
        Mutex::new(match Settings::from_environment() {
            Ok(settings) => Driver { settings, ..Driver::default() },
            Err(fault) => Driver { bad_settings: Some(fault.cause), ..Driver::default() },
        })
    });
    body(&mut DRIVER.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Runs an entry point that needs `cuInit`.
fn call(body: impl FnOnce(&mut Driver) -> Result) -> Status {
    CALLS.set(CALLS.get() + 1);
    status(with_driver(|driver| match driver.is_initialised {
        _ if driver.settings.stub => Err(Status::StubLibrary.quietly()),
        true => body(driver),
        false => Err(Status::NotInitialized.because("cuInit has not been called")),
    }))
}

/// What an entry point works on once it has a current context.
struct Current<'a> {
    context: &'a mut context::Context,
    settings: &'a mut Settings,
    graphs: &'a mut Table<graph::Graph>,
    executables: &'a mut Table<graph::Executable>,
}

fn current_handle() -> Handle {
    CURRENT.try_with(|stack| stack.borrow().last().copied()).ok().flatten().unwrap_or(0)
}

impl Driver {
    fn current(&mut self) -> Result<Current<'_>> {
        let Self { contexts, settings, graphs, executables, .. } = self;
        let none = |_| Status::InvalidContext.because("the thread has no live current context");
        let context = contexts.get(current_handle()).map_err(none)?;
        context.fail_on(settings.staged.call());
        Ok(Current { context, settings, graphs, executables })
    }
}

/// Runs an entry point that needs a current context which has not failed.
fn in_context(body: impl FnOnce(&mut Current) -> Result) -> Status {
    call(|driver| {
        let mut current = driver.current()?;
        current.context.check()?;
        body(&mut current)
    })
}

/// As [`in_context`], for an entry point that a driver needs memory for.
fn allocating(body: impl FnOnce(&mut Current) -> Result) -> Status {
    in_context(|current| current.settings.staged.allocate().and_then(|()| body(current)))
}

/// Runs an entry point that gives a resource back. In a failed context it returns the failure,
/// yet still lets go of the resource, so that leaks can be counted after a fault.
fn release(body: impl FnOnce(&mut Current) -> Result) -> Status {
    call(|driver| {
        let mut current = driver.current()?;
        let result = body(&mut current);
        current.context.check().and(result)
    })
}
