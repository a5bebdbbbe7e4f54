//! A block's shared memory, and the detection of races and uninitialised reads in it.
//!
//! Each warp has a time, which every synchronising instruction advances, and a vector clock of the
//! other warps' times that it is ordered after. Each cell of memory keeps a stamp of its last write
//! and of its last read by each warp. Two accesses by different threads race unless the later one's
//! clock has passed the earlier one's stamp, whatever order the warps happened to run in.

use std::ops::Range;

use crate::fault::{Result, ensure, fail};

/// For each warp, the time before which its accesses are known to be done.
pub type Clock = [u32; 32];

/// From the top: the time (20 bits), the thread (10) and a [`Kind`] (2). Zero means no access.
pub type Stamp = u32;
const TIME_SHIFT: u32 = 12;
const LAST_TIME: u32 = (1 << 20) - 2;
/// The stamp of an asynchronous access that has not been waited for.
const IN_FLIGHT: Stamp = !0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Atomic,
    /// A write that asynchronous readers see with no fence.
    Asynchronous,
    /// A read by several lanes of the warp.
    Collective,
}

pub fn thread_of(stamp: Stamp) -> usize {
    (stamp >> 2) as usize % 1024
}

fn is_kind(stamp: Stamp, kind: Kind) -> bool {
    stamp & 3 == kind as u32
}

pub struct Shared {
    pub bytes: Vec<u8>,
    /// The base-two logarithm of the bytes in a cell.
    grain: u32,
    written: Vec<Stamp>,
    /// The read stamps of each warp in turn.
    read: Vec<Stamp>,
    clocks: Vec<Clock>,
    /// Stamps below this are from before the last barrier of the whole block.
    settled: Stamp,
    /// The plain writes that a proxy fence has made visible to asynchronous readers.
    fenced: Clock,
}

impl Shared {
    pub fn new(bytes: usize, grain: usize, warps: usize) -> Self {
        let cells = bytes.div_ceil(grain);
        Self {
            bytes: vec![!0; bytes],
            grain: grain.ilog2(),
            written: vec![0; cells],
            read: vec![0; cells * warps],
            clocks: vec![[0; 32]; warps],
            settled: 0,
            fenced: [0; 32],
        }
    }

    /// Makes ready for a new block.
    pub fn clear(&mut self) {
        self.written.fill(0);
        self.read.fill(0);
        self.clocks.fill([1; 32]);
        self.settled = 1 << TIME_SHIFT;
        self.fenced = [0; 32];
    }

    /// Orders what a warp's lanes have done before what they do next.
    pub fn advance(&mut self, warp: usize) -> Result {
        let time = &mut self.clocks[warp][warp];
        *time += 1;
        ensure!(*time < LAST_TIME, LaunchTimeout, "hang: the block has synchronised {LAST_TIME} times");
        Ok(())
    }

    /// Adds all that a warp is ordered after to `clock`.
    pub fn release(&mut self, warp: usize, clock: &mut Clock) -> Result {
        self.advance(warp)?;
        merge(clock, &self.clocks[warp]);
        Ok(())
    }

    pub fn acquire(&mut self, warp: usize, clock: &Clock) {
        merge(&mut self.clocks[warp], clock);
    }

    /// Orders every access so far before every later one.
    pub fn order_everything(&mut self) {
        let time = 1 + self.clocks.iter().enumerate().map(|(warp, clock)| clock[warp]).max().unwrap_or(0);
        self.clocks.fill([time; 32]);
        self.settled = time << TIME_SHIFT;
    }

    #[inline(always)]
    pub fn stamp(&self, thread: usize, kind: Kind) -> Stamp {
        self.clocks[thread / 32][thread / 32] << TIME_SHIFT | (thread as u32) << 2 | kind as u32
    }

    pub fn is_ordered(&self, earlier: Stamp, thread: usize) -> bool {
        let is_own = thread_of(earlier) == thread && !is_kind(earlier, Kind::Collective);
        is_own || earlier >> TIME_SHIFT < self.clocks[thread / 32][thread_of(earlier) / 32]
    }

    /// The cells of an access, once it is known to be in bounds.
    #[inline(always)]
    fn cells(&self, address: usize, size: usize) -> Result<Range<usize>> {
        let limit = self.bytes.len();
        ensure!(
            address < limit && size <= limit - address,
            IllegalAddress,
            "out of bounds: {size} bytes at {address} of {limit} bytes of shared memory"
        );
        let first = address >> self.grain;
        Ok(first..first + (size >> self.grain))
    }

    #[cold]
    fn race(&self, cell: usize, thread: usize, verb: &str, earlier: Stamp, earlier_verb: &str) -> Result {
        let address = cell << self.grain;
        let other = match thread_of(earlier) {
            _ if earlier == IN_FLIGHT => format!("is being {earlier_verb} asynchronously, with no wait"),
            other if is_kind(earlier, Kind::Collective) => {
                format!("was {earlier_verb} by warp {}, with no barrier", other / 32)
            }
            other => format!("was {earlier_verb} by thread {other}, with no barrier"),
        };
        fail!(
            LaunchFailed,
            "shared-memory race: thread {thread} {verb} byte {address}, which {other} between"
        )
    }

    #[inline(never)]
    fn check_read(&self, thread: usize, cells: Range<usize>, kind: Kind) -> Result {
        for cell in cells {
            let stamp = self.written[cell];
            let address = cell << self.grain;
            ensure!(stamp != 0, LaunchFailed, "uninitialised: thread {thread} reads shared byte {address}");
            if !(self.is_ordered(stamp, thread) || kind == Kind::Atomic && is_kind(stamp, kind)) {
                return self.race(cell, thread, "reads", stamp, "written");
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn load<const SIZE: usize>(&mut self, thread: usize, address: usize) -> Result<&[u8]> {
        let first = self.cells(address, SIZE)?.start;
        // Each arm knows its number of cells, so its loops become single vector instructions.
        match self.grain {
            0 => self.note_read(thread, first, SIZE),
            1 => self.note_read(thread, first, SIZE / 2),
            _ => self.note_read(thread, first, SIZE / 4),
        }?;
        Ok(&self.bytes[address..][..SIZE])
    }

    #[inline(always)]
    fn note_read(&mut self, thread: usize, first: usize, count: usize) -> Result {
        let written = &self.written[first..][..count];
        if written.iter().fold(false, |any, stamp| any | (stamp.wrapping_sub(1) >= self.settled - 1)) {
            self.check_read(thread, first..first + count, Kind::Plain)?;
        }
        let own = self.stamp(thread, Kind::Plain);
        let now = own >> TIME_SHIFT << TIME_SHIFT;
        for stamp in &mut self.read[thread / 32 * self.written.len() + first..][..count] {
            *stamp = if *stamp < now || *stamp == own { own } else { *stamp | Kind::Collective as u32 };
        }
        Ok(())
    }

    /// Checks a write against earlier reads and, unless it `may_overlap` them, earlier writes.
    #[inline(always)]
    fn check_write(&self, thread: usize, cells: Range<usize>, may_overlap: impl Fn(Stamp) -> bool) -> Result {
        let is_recent =
            |stamps: &[Stamp]| stamps.iter().fold(false, |any, &stamp| any | (stamp >= self.settled));
        let conflicts = |stamp: Stamp| stamp >= self.settled && !self.is_ordered(stamp, thread);
        for cell in cells.clone() {
            let stamp = self.written[cell];
            if conflicts(stamp) && !may_overlap(stamp) {
                return self.race(cell, thread, "writes", stamp, "written");
            }
        }
        for warp in 0..self.clocks.len() {
            let read = &self.read[warp * self.written.len()..];
            if is_recent(&read[cells.clone()])
                && let Some(cell) = cells.clone().find(|&cell| conflicts(read[cell]))
            {
                return self.race(cell, thread, "writes", read[cell], "read");
            }
        }
        Ok(())
    }

    /// Threads may store the same value to the same place at once.
    #[inline(always)]
    pub fn store(&mut self, thread: usize, address: usize, value: &[u8]) -> Result {
        let cells = self.cells(address, value.len())?;
        let is_same = |stamp| stamp != IN_FLIGHT && self.bytes[address..][..value.len()] == *value;
        self.check_write(thread, cells.clone(), is_same)?;
        let stamp = self.stamp(thread, Kind::Plain);
        self.written[cells].fill(stamp);
        self.bytes[address..][..value.len()].copy_from_slice(value);
        Ok(())
    }

    /// The bytes of an atomic update, which races with anything but another.
    pub fn update(&mut self, thread: usize, address: usize, size: usize) -> Result<&mut [u8]> {
        let cells = self.cells(address, size)?;
        self.check_read(thread, cells.clone(), Kind::Atomic)?;
        self.check_write(thread, cells.clone(), |_| true)?;
        let stamp = self.stamp(thread, Kind::Atomic);
        self.written[cells].fill(stamp);
        Ok(&mut self.bytes[address..][..size])
    }

    /// Starts an asynchronous write. Until it ends, any access to its bytes is a race.
    pub fn begin_write(&mut self, thread: usize, address: usize, size: usize) -> Result {
        let cells = self.cells(address, size)?;
        self.check_write(thread, cells.clone(), |_| false)?;
        self.written[cells].fill(IN_FLIGHT);
        Ok(())
    }

    /// Ends an asynchronous write, as a write of this kind by the thread that waited for it.
    pub fn end_write(&mut self, thread: usize, address: usize, size: usize, kind: Kind) {
        let stamp = self.stamp(thread, kind);
        self.written[address >> self.grain..][..size >> self.grain].fill(stamp);
    }

    /// Makes the plain writes that a warp is ordered after visible to asynchronous readers.
    pub fn fence_proxy(&mut self, warp: usize) -> Result {
        self.advance(warp)?;
        merge(&mut self.fenced, &self.clocks[warp]);
        Ok(())
    }

    /// Starts an asynchronous read. Until it ends, any write to its bytes is a race.
    #[inline(always)]
    pub fn begin_read(&mut self, thread: usize, address: usize, size: usize) -> Result {
        let cells = self.cells(address, size)?;
        // The cells of a row were nearly always written together, so each stamp is checked once.
        let mut checked = None;
        for cell in cells.clone() {
            let stamp = self.written[cell];
            if checked.replace(stamp) != Some(stamp) {
                self.check_read(thread, cell..cell + 1, Kind::Plain)?;
                ensure!(
                    is_kind(stamp, Kind::Asynchronous)
                        || stamp >> TIME_SHIFT < self.fenced[thread_of(stamp) / 32],
                    LaunchFailed,
                    "missing fence: no `fence.proxy.async` follows thread {}'s write of shared byte {address}",
                    thread_of(stamp)
                );
            }
        }
        self.read[thread / 32 * self.written.len()..][cells].fill(IN_FLIGHT);
        Ok(())
    }

    /// Ends an asynchronous read, as a read by the thread that waited for it.
    pub fn end_read(&mut self, thread: usize, address: usize, size: usize) {
        let (stamp, first) = (self.stamp(thread, Kind::Plain), thread / 32 * self.written.len());
        self.read[first + (address >> self.grain)..][..size >> self.grain].fill(stamp);
    }
}

fn merge(clock: &mut Clock, other: &Clock) {
    for (time, other) in clock.iter_mut().zip(other) {
        *time = (*time).max(*other);
    }
}
