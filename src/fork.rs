//! Locks and lazy statics that survive `fork`, as a pre-fork server needs.
//!
//! A child has only the thread that forked. A lock that another thread held would stay locked in it for good, over
//! data that may be half changed. So each such section passes a [`Gate`], and `fork` first closes the gates and
//! waits for those inside to leave. What belongs to threads that the child lacks is told by its [`generation`].

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{self, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

/// Passed by runs in the background. They take locks, so it closes first.
pub(crate) static BACKGROUND: Gate = Gate::new();
static LOCKS: Gate = Gate::new();

static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// How many forks lie between the first process that used fusegraph and this one.
pub(crate) fn generation() -> usize {
    watch_forks();
    GENERATION.load(Relaxed)
}

/// The count of those inside, and the bit `CLOSED`.
pub(crate) struct Gate(AtomicUsize);

const CLOSED: usize = 1 << (usize::BITS - 1);
const POLL: Duration = Duration::from_micros(50);

/// Keeps `fork` waiting for as long as it lives.
pub(crate) struct Pass(&'static Gate);

impl Gate {
    const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Enters, after any fork that has begun. Whoever has a pass must not wait for another.
    pub fn pass(&'static self) -> Pass {
        watch_forks();
        while self.0.fetch_add(1, Acquire) & CLOSED != 0 {
            self.0.fetch_sub(1, Release);
            while self.0.load(Relaxed) & CLOSED != 0 {
                thread::sleep(POLL);
            }
        }
        Pass(self)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}

/// Registers the handlers of `fork`. Threads may race to, as a child could inherit a wait that never ends.
#[cfg(unix)]
fn watch_forks() {
    use std::sync::atomic::AtomicBool;

    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    thread_local! {
        /// Makes the handlers act once, however often they were registered.
        static IS_FORKING: Cell<bool> = const { Cell::new(false) };
    }

    extern "C" fn prepare() {
        for gate in [&BACKGROUND, &LOCKS].into_iter().filter(|_| !IS_FORKING.get()) {
            // Another thread may be forking too.
            while gate.0.fetch_or(CLOSED, Acquire) & CLOSED != 0 {
                thread::sleep(POLL);
            }
            while gate.0.load(Acquire) != CLOSED {
                thread::sleep(POLL);
            }
        }
        IS_FORKING.set(true);
    }

    extern "C" fn in_parent() {
        if IS_FORKING.replace(false) {
            [&LOCKS, &BACKGROUND].iter().for_each(|gate| _ = gate.0.fetch_and(!CLOSED, Release));
        }
    }

    extern "C" fn in_child() {
        if IS_FORKING.replace(false) {
            GENERATION.fetch_add(1, Relaxed);
            [&LOCKS, &BACKGROUND].iter().for_each(|gate| gate.0.store(0, Release));
        }
    }

    if !IS_WATCHING.load(Acquire) {
        // SAFETY: the handlers only use atomics and sleep, and they live as long as the library.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
        IS_WATCHING.store(true, Release);
    }
}

#[cfg(not(unix))]
fn watch_forks() {}

thread_local! {
    /// The sections that this thread is in. They share one pass, which the last to end gives up.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// A stretch of one thread's work that no fork cuts in two.
struct Section(());

impl Section {
    fn enter() -> Self {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            std::mem::forget(LOCKS.pass());
        }
        Self(())
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            drop(Pass(&LOCKS));
        }
    }
}

/// A mutex that is unlocked in a forked child. Its holder must not wait for another thread, except to lock.
#[derive(Default)]
pub(crate) struct Mutex<T>(sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    guard: sync::MutexGuard<'a, T>,
    _section: Section,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let _section = Section::enter();
        MutexGuard { guard: self.0.lock().unwrap_or_else(PoisonError::into_inner), _section }
    }

    pub fn into_inner(self) -> T {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// A value that is made at its first use, and is never half made in a forked child.
pub(crate) struct Lazy<T>(OnceLock<T>, fn() -> T);

impl<T> Lazy<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self(OnceLock::new(), make)
    }
}

impl<T> Deref for Lazy<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get().unwrap_or_else(|| {
            let _section = Section::enter();
            self.0.get_or_init(self.1)
        })
    }
}
