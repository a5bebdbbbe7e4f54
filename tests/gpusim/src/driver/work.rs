//! The work that a stream or a graph runs, and running it.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::order::{Clock, Loan};
use super::{Current, Handle};
use crate::fault::{Result, Status, ensure, fail};
use crate::machine::footprint::Footprint;
use crate::machine::global::FIRST_ADDRESS;
use crate::machine::{Geometry, Kernel, Launch};

/// Contiguous bytes to copy. An address below [`FIRST_ADDRESS`] is the host's.
#[derive(Clone, Copy)]
pub struct Segment {
    pub to: u64,
    pub from: u64,
    pub size: usize,
}

#[derive(Clone)]
pub enum Work {
    Kernel {
        function: Handle,
        kernel: Arc<Kernel>,
        geometry: Geometry,
        parameters: Vec<u8>,
    },
    Copy(Vec<Segment>),
    /// Repeats a pattern over `size` bytes from each of the addresses.
    Fill {
        rows: Vec<u64>,
        size: usize,
        pattern: Vec<u8>,
    },
    /// Stream-ordered allocation or release, which conflicts with any other use of the bytes.
    Claim {
        name: &'static str,
        address: u64,
        size: usize,
    },
    Nothing,
}

impl Work {
    fn name(&self) -> String {
        match self {
            Self::Kernel { kernel, .. } => format!("kernel `{}`", kernel.name),
            Self::Copy(_) => "a copy".into(),
            Self::Fill { .. } => "a memset".into(),
            Self::Claim { name, .. } => (*name).into(),
            Self::Nothing => "an empty node".into(),
        }
    }
}

fn span(address: u64, size: usize) -> std::ops::Range<u64> {
    address..address + size as u64
}

impl Current<'_> {
    /// Refuses what a driver would refuse before running anything.
    pub(super) fn validate(&self, work: &Work) -> Result {
        let check = |address: u64, size: usize| match address {
            _ if size == 0 => Ok(()),
            0 => fail!(InvalidValue, "the pointer is null"),
            FIRST_ADDRESS.. => self.context.heap.locate(address, size).map(drop),
            _ => self.context.is_pinned(address, size).map(drop),
        };
        let result = match work {
            Work::Copy(segments) => {
                segments.iter().try_for_each(|it| check(it.to, it.size).and(check(it.from, it.size)))
            }
            Work::Fill { rows, size, pattern } => rows.iter().try_for_each(|&row| {
                ensure!(row.is_multiple_of(pattern.len() as u64), InvalidValue, "the address is misaligned");
                if *size == 0 { Ok(()) } else { self.context.heap.locate(row, *size).map(drop) }
            }),
            _ => Ok(()),
        };
        result.map_err(|fault| Status::InvalidValue.because(fault.at(work.name()).cause))
    }

    /// Runs work after `clock` on a timeline. A fault fails the context.
    pub(super) fn run(&mut self, timeline: Handle, clock: &mut Clock, work: &Work) {
        if self.context.check().is_ok() {
            let footprint = self.perform(timeline, work).map_err(|fault| fault.at(work.name()));
            let result =
                footprint.and_then(|touched| self.context.history.add(timeline, clock, work.name(), touched));
            self.context.fail_on(result);
        }
    }

    fn perform(&mut self, timeline: Handle, work: &Work) -> Result<Footprint> {
        let (mut read, mut written) = (Vec::new(), Vec::new());
        match work {
            Work::Kernel { function, kernel, geometry, parameters } => {
                ensure!(
                    self.context.functions.get(*function).is_ok(),
                    IllegalInstruction,
                    "its module was unloaded"
                );
                return self.launch(kernel, *geometry, parameters);
            }
            Work::Copy(segments) => {
                for &segment in segments.iter().filter(|segment| segment.size > 0) {
                    self.copy(timeline, segment)?;
                    for (address, ranges) in [(segment.from, &mut read), (segment.to, &mut written)] {
                        // Pageable memory is done with by the time the call returns.
                        if address >= FIRST_ADDRESS || self.context.is_pinned(address, segment.size)? {
                            ranges.push(span(address, segment.size));
                        }
                    }
                }
            }
            Work::Fill { rows, size, pattern } if *size > 0 => {
                let bytes = pattern.repeat((*size).min(1 << 16) / pattern.len());
                for &row in rows {
                    let (allocation, offset) = self.context.heap.locate(row, *size)?;
                    for done in (0..*size).step_by(bytes.len()) {
                        allocation.write(offset + done, &bytes[..bytes.len().min(size - done)]);
                    }
                    written.push(span(row, *size));
                }
            }
            Work::Claim { address, size, .. } => written.push(span(*address, *size)),
            Work::Fill { .. } | Work::Nothing => {}
        }
        Ok(Footprint { read: read.into_iter().collect(), written: written.into_iter().collect() })
    }

    fn launch(&mut self, kernel: &Kernel, geometry: Geometry, parameters: &[u8]) -> Result<Footprint> {
        self.settings.staged.launch()?;
        let launch =
            Launch { kernel, geometry, parameters, heap: &self.context.heap, settings: self.settings };
        let (footprint, counters) = launch.run()?;
        for address in footprint.written.starts() {
            self.context.heap.find(address)?.is_computed.store(true, Ordering::Relaxed);
        }
        if let Some(path) = &self.settings.counters {
            let line = counters.report(kernel, &geometry, &footprint);
            let file = std::fs::File::options().create(true).append(true).open(path);
            file.and_then(|mut file| file.write_all(line.as_bytes()))
                .map_err(|error| Status::Unknown.because(format_args!("{}: {error}", path.display())))?;
        }
        Ok(footprint)
    }

    fn copy(&mut self, timeline: Handle, Segment { to, from, size }: Segment) -> Result {
        let context = &mut *self.context;
        if to.min(from) >= FIRST_ADDRESS {
            let ((to, to_offset), (from, from_offset)) =
                (context.heap.locate(to, size)?, context.heap.locate(from, size)?);
            to.copy_from(to_offset, from, from_offset, size);
            return Ok(());
        }
        for address in [from, to] {
            context.history.settle_overlapping(address, size)?;
        }
        let mut bytes = vec![0; size];
        if from >= FIRST_ADDRESS {
            let (allocation, offset) = context.heap.locate(from, size)?;
            allocation.read(offset, &mut bytes)?;
        } else {
            // SAFETY: whoever asked for the copy promised `size` readable bytes at a host address.
            unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(from as *const u8, size) };
        }
        if to >= FIRST_ADDRESS {
            let (allocation, offset) = context.heap.locate(to, size)?;
            allocation.write(offset, &bytes);
            allocation.is_computed.store(false, Ordering::Relaxed);
            if context.is_pinned(from, size)? {
                context.history.lend(timeline, Loan { address: from, bytes, is_download: false });
            }
        } else if context.is_pinned(to, size)? {
            context.history.lend(timeline, Loan { address: to, bytes, is_download: true });
        } else {
            // SAFETY: whoever asked for the copy promised `size` writable bytes at a host address.
            unsafe { bytes.as_ptr().copy_to_nonoverlapping(to as *mut u8, size) };
        }
        Ok(())
    }
}
