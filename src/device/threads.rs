//! The fork-join thread pool that CPU programs share, with static partitioning and work stealing.
//!
//! Kernels take microseconds, so a worker spins for a moment after each before it goes to sleep, and
//! the caller works too and never waits for a worker that has not begun. Each thread starts on its own
//! run of the tasks, which keeps its data in its cache from one kernel to the next, and then steals what
//! the others have left. While one caller has the workers, any other does its work alone.
//! A forked child has none of its parent's threads, and starts a pool of its own.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::fork;

/// The maximum threads that work on one job.
pub(crate) const MAX_THREADS: usize = 256;

/// How long a thread spins with nothing to do.
const SPIN_TIME: Duration = Duration::from_micros(500);

/// A job's task with this number, on the thread with this number.
type Task<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The threads that this process can keep busy, given its affinity, its CPU quota, and the other ranks on its cores.
pub(crate) fn available() -> usize {
    (Pool::get().available / SHARING.load(Relaxed)).max(1)
}

static SHARING: AtomicUsize = AtomicUsize::new(1);

pub(crate) fn share_among(ranks: usize) {
    SHARING.store(ranks.max(1), Relaxed);
}

/// Calls `task(index, thread)` for each index below `count`, and returns when all calls have.
/// `thread` is below `threads`, and differs between calls that overlap.
pub(crate) fn run(threads: usize, count: usize, task: Task<'_>) {
    let threads = threads.min(count).min(MAX_THREADS);
    let pool = Pool::get();
    let workers = (threads > 1).then(|| match pool.workers.try_lock() {
        Ok(workers) => Some(workers),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    });
    match workers.flatten() {
        Some(mut workers) => {
            dispatch(&mut workers, Job { pool, task, count, threads, panic: Default::default() })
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

/// One thread's mailbox, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct WorkerSlot {
    /// `IDLE`, then `ASSIGNED` by the caller, then `WORKING` or `IDLE` again, by whoever comes first.
    state: AtomicUsize,
    asleep: AtomicBool,
    job: AtomicPtr<()>,
    caller_core: AtomicUsize,
    /// The next of this thread's own tasks.
    next: AtomicUsize,
}

const IDLE: usize = 0;
const ASSIGNED: usize = 1;
const WORKING: usize = 2;

struct Pool {
    /// The process that has the threads, by its [`fork::generation`].
    generation: usize,
    available: usize,
    /// Slot 0 is the caller's.
    slots: Vec<WorkerSlot>,
    /// The threads of the slots from 1 on. Whoever holds the lock is the caller.
    workers: Mutex<Vec<Thread>>,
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
        let slots = std::iter::repeat_with(WorkerSlot::default).take(MAX_THREADS).collect();
        let new = Box::into_raw(Box::new(Self { generation, available, slots, workers: Mutex::default() }));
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
                let (next, end) = (&self.pool.slots[owner].next, self.first_task(owner + 1));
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

fn dispatch(workers: &mut Vec<Thread>, job: Job<'_>) {
    while workers.len() + 1 < job.threads {
        let (pool, slot) = (job.pool, workers.len() + 1);
        // If the system has no more threads to give, those that there are take over the tasks.
        let Ok(worker) =
            thread::Builder::new().name(format!("fusegraph-{slot}")).spawn(move || worker_loop(pool, slot))
        else {
            break;
        };
        workers.push(worker.thread().clone());
    }
    let slots = &job.pool.slots[..job.threads];
    slots.iter().enumerate().for_each(|(thread, slot)| slot.next.store(job.first_task(thread), Relaxed));
    for (slot, worker) in slots[1..].iter().zip(workers) {
        slot.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        slot.caller_core.store(placement::core(), Relaxed);
        slot.state.store(ASSIGNED, SeqCst);
        if slot.asleep.load(SeqCst) {
            worker.unpark();
        }
    }
    job.work(0);
    for slot in &slots[1..] {
        if slot.state.compare_exchange(ASSIGNED, IDLE, Acquire, Acquire) == Err(WORKING) {
            while !spin_until(|| slot.state.load(Acquire) == IDLE) {
                thread::yield_now();
            }
        }
    }
    if let Some(panic) = job.panic.into_inner() {
        resume_unwind(panic);
    }
}

fn worker_loop(pool: &Pool, thread: usize) {
    let slot = &pool.slots[thread];
    let is_assigned = || slot.state.load(SeqCst) == ASSIGNED;
    loop {
        if !spin_until(is_assigned) {
            slot.asleep.store(true, SeqCst);
            if !is_assigned() {
                thread::park();
            }
            slot.asleep.store(false, SeqCst);
        }
        if thread < pool.available {
            placement::leave(slot.caller_core.load(Relaxed));
        }
        if slot.state.compare_exchange(ASSIGNED, WORKING, Acquire, Relaxed).is_ok() {
            // SAFETY: the caller keeps the job alive until this slot is idle again.
            unsafe { &*slot.job.load(Relaxed).cast::<Job<'_>>() }.work(thread);
            slot.state.store(IDLE, Release);
        }
    }
}

/// Spins until the condition holds or the spin time is over, and says which. It does not yield, as any other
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
        if since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
            return false;
        }
    }
}

/// In a virtual machine, Linux may wake a worker on its caller's core and leave both there while another
/// core is idle, which makes a run slower than on one thread. So a worker that finds itself there moves.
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
