//! What a kernel is given to run with: its buffers, threads, and memory to work in.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::device::threads;
use crate::fork::Mutex;

/// Each thread gets up to this many tasks of a kernel, so that a slow thread delays the others only briefly.
const TASKS_PER_THREAD: usize = 16;

/// A kernel bound to its sizes.
pub(super) trait Runnable: Send + Sync {
    fn needs(&self) -> Needs;

    /// # Safety
    /// The context's buffers are the kernel's, each as large as its accesses need, and its memory is
    /// as much as [`Runnable::needs`] says. Nothing else uses what the kernel writes meanwhile.
    unsafe fn run(&self, context: &Context<'_>);
}

/// Kernels that run one after another.
impl<R: Runnable> Runnable for Vec<R> {
    fn needs(&self) -> Needs {
        self.iter().map(R::needs).fold(Needs::default(), Needs::then)
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: the caller's promise.
        self.iter().for_each(|kernel| unsafe { kernel.run(context) });
    }
}

/// The memory that a kernel works in, in bytes, and how long it takes.
#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    /// For each thread.
    pub scratch: usize,
    /// For all threads together.
    pub shared: usize,
    /// Roughly, in multiply-adds.
    pub work: usize,
}

impl Needs {
    /// The needs of two kernels that run one after the other.
    pub fn then(self, other: Self) -> Self {
        let (scratch, shared) = (self.scratch.max(other.scratch), self.shared.max(other.shared));
        Self { scratch, shared, work: self.work.saturating_add(other.work) }
    }
}

/// One launch's view of a run.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub buffers: &'a [*mut u8],
    pub shared: *mut u8,
    pub threads: usize,
    /// One part of `scratch_bytes` for each thread, each starting on a cache line.
    pub scratch: *mut u8,
    pub scratch_bytes: usize,
    /// The launch's number in the plan.
    pub launch: usize,
    pub failure: &'a Failure,
}

/// An index out of range, with the launch and the lookup that met it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fault {
    pub launch: usize,
    pub site: usize,
    pub index: i64,
}

/// Keeps the minimum of a run's faults, which is the same on any number of threads.
#[derive(Default)]
pub(super) struct Failure {
    has_happened: AtomicBool,
    min: Mutex<Option<Fault>>,
}

impl Failure {
    #[cold]
    pub fn report(&self, fault: Fault) {
        let mut min = self.min.lock();
        *min = Some(min.map_or(fault, |min| min.min(fault)));
        self.has_happened.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<(), Fault> {
        self.has_happened.load(Ordering::Relaxed).then(|| *self.min.lock()).flatten().map_or(Ok(()), Err)
    }
}

// SAFETY: the pointers are only dereferenced in unsafe code, which gives threads disjoint parts to write.
unsafe impl Sync for Context<'_> {}

impl Context<'_> {
    pub fn buffer(&self, buffer: usize) -> *mut u8 {
        self.buffers[buffer]
    }

    /// Covers `0..count` with calls to `task`, in parallel if that leaves each at least `grain` items.
    /// Calls that overlap in time get different scratch memory.
    pub fn split(&self, count: usize, grain: usize, task: &(dyn Fn(Range<usize>, Scratch<'_>) + Sync)) {
        let tasks = (count / grain.max(1)).min(self.threads * TASKS_PER_THREAD);
        if tasks <= 1 || self.threads == 1 {
            return task(0..count, self.scratch_of(0));
        }
        threads::run(self.threads, tasks, &|index, thread| {
            task(part(count, tasks, index), self.scratch_of(thread));
        });
    }

    pub fn scratch_of(&self, thread: usize) -> Scratch<'_> {
        let next = self.scratch.wrapping_add(thread * self.scratch_bytes);
        Scratch { next, left: self.scratch_bytes, memory: PhantomData }
    }

    /// The context of work that `scratch`'s thread does alone, with `shared` bytes of it as the shared memory.
    pub fn alone(&self, mut scratch: Scratch<'_>, shared: usize) -> Self {
        let shared = scratch.take(shared);
        Self { shared, threads: 1, scratch: scratch.next, scratch_bytes: scratch.left, ..*self }
    }
}

/// Part `index` of `0..count` cut into `parts` that differ by at most one.
pub(super) fn part(count: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| count / parts * index + (count % parts).min(index);
    start(index)..start(index + 1)
}

/// A thread's own memory, handed out in pieces that start on cache lines.
pub(super) struct Scratch<'a> {
    next: *mut u8,
    left: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Scratch<'a> {
    /// The bytes that a piece of `count` elements takes. It is capped at a size that no allocation gets.
    pub fn bytes<T>(count: usize) -> usize {
        count.saturating_mul(size_of::<T>()).min(isize::MAX as usize / 16).next_multiple_of(64)
    }

    /// Room for `count` elements.
    pub fn take<T>(&mut self, count: usize) -> *mut T {
        let (start, bytes) = (self.next, Self::bytes::<T>(count));
        self.left = self.left.checked_sub(bytes).expect("a kernel takes no more memory than it asked for");
        self.next = start.wrapping_add(bytes);
        start.cast()
    }

    /// `count` copies of `value`.
    pub fn filled<T: Copy>(&mut self, count: usize, value: T) -> &'a mut [T] {
        let start = self.take::<T>(count);
        // SAFETY: the piece is this thread's alone, aligned and large enough, and is initialised here.
        unsafe {
            (0..count).for_each(|index| start.add(index).write(value));
            std::slice::from_raw_parts_mut(start, count)
        }
    }
}
