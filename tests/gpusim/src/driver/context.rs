//! Contexts: what each owns, how it fails for good, and which is current in a thread.

use std::collections::BTreeMap;

use super::memory::Pinned;
use super::module::{Function, Module};
use super::order::History;
use super::stream::{Event, Stream};
use super::{CURRENT, Handle, Out, Table, WAITS, call, current_handle, in_context, offer, put, report};
use crate::fault::{Result, Status, ensure};
use crate::machine::global::Heap;

#[derive(Default)]
pub struct Context {
    device: i32,
    /// How often a primary context has been retained. Zero for any other.
    retained: usize,
    /// The error that every later call returns.
    failure: Option<Status>,
    pub heap: Heap,
    /// Page-locked host memory, by address.
    pub pinned: BTreeMap<u64, Pinned>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub history: History,
}

impl Context {
    fn new(device: i32) -> Self {
        let mut context = Self { device, ..Self::default() };
        context.streams.0.insert(Stream::DEFAULT, Stream::default());
        context
    }

    pub fn check(&self) -> Result {
        self.failure.map_or(Ok(()), |status| Err(status.quietly()))
    }

    /// Reports a fault of submitted work. As on a GPU, it is later calls that return it.
    pub fn fail_on(&mut self, result: Result) {
        if let (Err(fault), None) = (result, self.failure) {
            report(&fault);
            self.failure = Some(fault.status);
        }
    }

    /// Makes a failed context work again, which no driver does.
    pub fn revive(&mut self) {
        if self.failure.take().is_some() {
            // What was in flight is lost.
            _ = self.history.finish_all();
        }
    }

    /// Makes the host wait for all streams.
    pub fn synchronize(&mut self) -> Result {
        WAITS.set(WAITS.get() + 1);
        let result = self.history.finish_all();
        self.fail_on(result);
        self.check()
    }

    pub fn live_resources(&self) -> usize {
        let of_modules: usize = self.modules.0.values().map(|module| module.globals.len()).sum();
        let allocations = self.heap.iter().count() - of_modules + self.pinned.len();
        allocations + self.streams.0.len() - 1 + self.events.0.len() + self.modules.0.len()
    }
}

impl Table<Context> {
    fn primary(&self, device: i32) -> Option<Handle> {
        self.0
            .iter()
            .find(|(_, context)| context.device == device && context.retained > 0)
            .map(|(&handle, _)| handle)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    call(|driver| {
        driver.check_device(device)?;
        let handle =
            driver.contexts.primary(device).unwrap_or_else(|| driver.contexts.add(Context::new(device)));
        driver.contexts.get(handle)?.retained += 1;
        put(context, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    call(|driver| {
        let unretained = || Status::InvalidContext.because("the primary context is not retained");
        let handle = driver.contexts.primary(device).ok_or_else(unretained)?;
        let context = driver.contexts.get(handle)?;
        context.retained -= 1;
        if context.retained == 0 {
            driver.contexts.remove(handle)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: Out<Handle>, _flags: u32, device: i32) -> Status {
    call(|driver| {
        driver.check_device(device)?;
        let handle = driver.contexts.add(Context::new(device));
        CURRENT.with_borrow_mut(|stack| stack.push(handle));
        put(context, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(context: Out<Handle>, _parameters: usize, flags: u32, device: i32) -> Status {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle) -> Status {
    call(|driver| {
        ensure!(
            driver.contexts.get(context)?.retained == 0,
            InvalidContext,
            "a primary context is released instead"
        );
        _ = CURRENT.try_with(|stack| stack.borrow_mut().pop_if(|top| *top == context));
        driver.contexts.remove(context).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    call(|_| put(context, current_handle()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    call(|driver| {
        ensure!(
            context == 0 || driver.contexts.get(context).is_ok(),
            InvalidContext,
            "the context is not alive"
        );
        _ = CURRENT.try_with(|stack| {
            let mut stack = stack.borrow_mut();
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    call(|driver| driver.contexts.get(context).map(|_| CURRENT.with_borrow_mut(|stack| stack.push(context))))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status {
    call(|_| {
        let popped = CURRENT.with_borrow_mut(Vec::pop);
        offer(context, popped.ok_or_else(|| Status::InvalidContext.because("no context is current"))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Status {
    in_context(|current| put(device, current.context.device))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetFlags(_flags: u32) -> Status {
    in_context(|_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Status {
    offer(least, 0);
    offer(greatest, -5);
    in_context(|_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    in_context(|current| {
        current.forbid_in_capture("cuCtxSynchronize", |_| true)?;
        current.context.synchronize()
    })
}
