//! The threads that CPU programs share.
//!
//! Kernels take microseconds, so a helper spins for a moment after each before it goes to sleep, and
//! the caller works too and never waits for a helper that has not begun. Each thread starts on its own
//! run of the tasks, which keeps its data in its cache from one kernel to the next, and then takes what
//! the others have left. While one caller has the helpers, any other does its work alone.
//! A forked child has none of its parent's threads, and starts a pool of its own.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::fork;

/// The most threads that work on one job.
pub(crate) const MOST: usize = 256;

/// How long a thread spins with nothing to do.
const PATIENCE: Duration = Duration::from_micros(500);

/// A job's task with this number, on the thread with this number.
type Task<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The threads that this process can keep busy, given its affinity and its CPU quota.
pub(crate) fn available() -> usize {
    Pool::get().available
}

/// Calls `task(index, thread)` for each index below `count`, and returns when all calls have.
/// `thread` is below `threads`, and differs between calls that overlap.
pub(crate) fn run(threads: usize, count: usize, task: Task<'_>) {
    let threads = threads.min(count).min(MOST);
    let pool = Pool::get();
    let helpers = (threads > 1).then(|| match pool.helpers.try_lock() {
        Ok(helpers) => Some(helpers),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    });
    match helpers.flatten() {
        Some(mut helpers) => {
            share(&mut helpers, Job { pool, task, count, threads, panic: Default::default() })
        }
        None => (0..count).for_each(|index| task(index, 0)),
    }
}

struct Job<'a> {
    pool: &'static Pool,
    task: Task<'a>,
    count: usize,
    threads: usize,
    /// A task's panic, on its way to the caller.
    panic: fork::Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

/// What a thread is told, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    /// `IDLE`, then `INVITED` by the caller, then `WORKING` or `IDLE` again, by whoever comes first.
    state: AtomicUsize,
    asleep: AtomicBool,
    job: AtomicPtr<()>,
    caller_core: AtomicUsize,
    /// The next of this thread's own tasks.
    next: AtomicUsize,
}

const IDLE: usize = 0;
const INVITED: usize = 1;
const WORKING: usize = 2;

struct Pool {
    /// The process that has the threads, by its [`fork::generation`].
    generation: usize,
    available: usize,
    /// Seat 0 is the caller's.
    seats: Vec<Seat>,
    /// The threads of the seats from 1 on. Whoever holds the lock is the caller.
    helpers: Mutex<Vec<Thread>>,
}

impl Pool {
    /// This process's pool. One that was inherited may be in the middle of a job, and is left as it is.
    fn get() -> &'static Self {
        static POOL: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
        let (found, generation) = (POOL.load(Acquire), fork::generation());
        // SAFETY: a pool that has been published is never freed.
        if let Some(pool) = unsafe { found.as_ref() }.filter(|pool| pool.generation == generation) {
            return pool;
        }
        let available = thread::available_parallelism().map_or(1, usize::from);
        let seats = std::iter::repeat_with(Seat::default).take(MOST).collect();
        let new = Box::into_raw(Box::new(Self { generation, available, seats, helpers: Mutex::default() }));
        if POOL.compare_exchange(found, new, AcqRel, Acquire).is_err() {
            // SAFETY: another thread was first, so this one's pool was never published.
            drop(unsafe { Box::from_raw(new) });
        }
        Self::get()
    }
}

impl Job<'_> {
    fn first_task(&self, thread: usize) -> usize {
        self.count * thread / self.threads
    }

    fn work(&self, thread: usize) {
        let work = || {
            for owner in (thread..self.threads).chain(0..thread) {
                let (next, end) = (&self.pool.seats[owner].next, self.first_task(owner + 1));
                while next.load(Relaxed) < end {
                    let index = next.fetch_add(1, Relaxed);
                    if index < end {
                        (self.task)(index, thread);
                    }
                }
            }
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            *self.panic.lock() = Some(panic);
        }
    }
}

fn share(helpers: &mut Vec<Thread>, job: Job<'_>) {
    while helpers.len() + 1 < job.threads {
        let (pool, seat) = (job.pool, helpers.len() + 1);
        // If the system has no more threads to give, those that there are take over the tasks.
        let Ok(helper) =
            thread::Builder::new().name(format!("fusegraph-{seat}")).spawn(move || help(pool, seat))
        else {
            break;
        };
        helpers.push(helper.thread().clone());
    }
    let seats = &job.pool.seats[..job.threads];
    seats.iter().enumerate().for_each(|(thread, seat)| seat.next.store(job.first_task(thread), Relaxed));
    for (seat, helper) in seats[1..].iter().zip(helpers) {
        seat.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        seat.caller_core.store(placement::core(), Relaxed);
        seat.state.store(INVITED, SeqCst);
        if seat.asleep.load(SeqCst) {
            helper.unpark();
        }
    }
    job.work(0);
    for seat in &seats[1..] {
        if seat.state.compare_exchange(INVITED, IDLE, Acquire, Acquire) == Err(WORKING) {
            while !spin_until(|| seat.state.load(Acquire) == IDLE) {
                thread::yield_now();
            }
        }
    }
    if let Some(panic) = job.panic.into_inner() {
        resume_unwind(panic);
    }
}

fn help(pool: &Pool, thread: usize) {
    let seat = &pool.seats[thread];
    let is_invited = || seat.state.load(SeqCst) == INVITED;
    loop {
        if !spin_until(is_invited) {
            seat.asleep.store(true, SeqCst);
            if !is_invited() {
                thread::park();
            }
            seat.asleep.store(false, SeqCst);
        }
        if thread < pool.available {
            placement::leave(seat.caller_core.load(Relaxed));
        }
        if seat.state.compare_exchange(INVITED, WORKING, Acquire, Relaxed).is_ok() {
            // SAFETY: the caller keeps the job alive until this seat is idle again.
            unsafe { &*seat.job.load(Relaxed).cast::<Job<'_>>() }.work(thread);
            seat.state.store(IDLE, Release);
        }
    }
}

/// Spins until the condition holds or patience runs out, and says which. It does not yield, as any other
/// process that is ready would then keep the core for a whole time slice.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..256 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return false;
        }
    }
}

/// In a virtual machine, Linux may wake a helper on its caller's core and leave both there while another
/// core is idle, which makes a run slower than on one thread. So a helper that finds itself there moves.
#[cfg(all(target_os = "linux", not(miri)))]
mod placement {
    /// The core that this thread is on, or a number that is no core's.
    pub fn core() -> usize {
        // SAFETY: the call has no preconditions.
        unsafe { libc::sched_getcpu() as usize }
    }

    /// Moves this thread elsewhere if it is on `taken` and may run on another core. Its affinity ends as it began.
    pub fn leave(taken: usize) {
        const BYTES: usize = size_of::<libc::cpu_set_t>();
        if core() != taken || taken >= 8 * BYTES {
            return;
        }
        // SAFETY: zeros are a valid set, each set has `BYTES` bytes, and `taken` is within it.
        unsafe {
            let mut allowed: libc::cpu_set_t = std::mem::zeroed();
            if libc::sched_getaffinity(0, BYTES, &mut allowed) == 0 {
                let mut others = allowed;
                libc::CPU_CLR(taken, &mut others);
                if libc::sched_setaffinity(0, BYTES, &others) == 0 {
                    libc::sched_setaffinity(0, BYTES, &allowed);
                }
            }
        }
    }
}

#[cfg(any(not(target_os = "linux"), miri))]
mod placement {
    pub fn core() -> usize {
        usize::MAX
    }

    pub fn leave(_taken: usize) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whoever_else_is_calling() {
        let call = |threads: usize| {
            for count in 0..200 {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                let busy: Vec<_> = (0..threads).map(|_| AtomicBool::new(false)).collect();
                run(threads, count, &|index, thread| {
                    assert!(!busy[thread].swap(true, SeqCst));
                    runs[index].fetch_add(1, Relaxed);
                    busy[thread].store(false, SeqCst);
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| (1..5).for_each(|threads| drop(scope.spawn(move || call(threads)))));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_next_job_runs() {
        assert!(catch_unwind(|| run(3, 9, &|index, _| assert_ne!(index, 7))).is_err());
        let sum = AtomicUsize::new(0);
        run(3, 9, &|index, _| _ = sum.fetch_add(index, Relaxed));
        assert_eq!(sum.into_inner(), 36);
    }
}
