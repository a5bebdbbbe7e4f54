//! The indirection buffer of XNNPACK's convs: pointers to the left operand's rows, in place of an im2col copy.
//!
//! A row is a few *segments*, one for each tap of the filter, each a contiguous run of the depth. A
//! segment that lies in the padding points at zeros, so the micro-kernels need no guards.

use std::ops::Range;

use fusegraph_codegen::ir::{Contract, Kernel};
use smallvec::SmallVec;

use super::{Axes, Strides, extent};

/// A window that reaches into the padding.
struct Border {
    /// Which of the row axes slides it.
    axis: usize,
    /// For each segment, the positions along that axis at which it is within the input.
    inside: Vec<Range<usize>>,
}

/// Its offsets and strides are in bytes.
pub(super) struct Indirection {
    offset: isize,
    batch: Strides,
    axes: Strides,
    /// The offset of each segment from its row's.
    pub segments: Vec<isize>,
    /// The elements of a segment.
    pub depth: usize,
    borders: Vec<Border>,
    zeros: Vec<f32>,
}

/// A position in the sequence of rows.
#[derive(Clone)]
pub(super) struct Cursor {
    position: SmallVec<[usize; 4]>,
    pub row: *const f32,
}

impl Indirection {
    /// `contract`'s windows are in the order of their taps, and its left operand's elements have this `size`.
    pub fn new(kernel: &Kernel<i64>, contract: &Contract<i64>, axes: &Axes, size: usize) -> Self {
        let index = &contract.lhs.index;
        let mut rows = Strides::of(kernel, index, axes.rows.iter().copied());
        if rows.0.is_empty() {
            rows.0.push((1, 0));
        }
        let (mut offset, mut depth) = (index.offset as isize, extent(kernel, axes.depth));
        let mut taps = Strides::default();
        let mut borders = Vec::new();
        for (number, window) in contract.windows.iter().enumerate() {
            let (axis, count) = (window.row - axes.rows[0], extent(kernel, window.tap));
            rows.0[axis].1 += (window.stride * window.step) as isize;
            offset -= (window.padding * window.step) as isize;
            let end = (rows.0[axis].0 as i64 - 1) * window.stride + (count as i64 - 1) * window.dilation;
            let is_padded = window.padding > 0 || end - window.padding >= window.size;
            let tap_stride = (window.dilation * window.step) as isize;
            if number + 1 == contract.windows.len()
                && !is_padded
                && !axes.depthwise
                && axes.groups.is_none()
                && tap_stride == depth as isize
            {
                depth *= count;
                continue;
            }
            taps.0.push((count, tap_stride));
            borders.extend(is_padded.then_some((number, axis, window)));
        }
        let borders = borders.into_iter().map(|(number, axis, window)| {
            let (count, later) = (taps.0[number].0, Strides(taps.0[number + 1..].into()).count());
            let inside = |segment: usize| {
                let shift = window.padding - (segment / later % count) as i64 * window.dilation;
                let first_at =
                    |place: i64| ((place + shift).max(0) as usize).div_ceil(window.stride as usize);
                first_at(0)..first_at(window.size)
            };
            Border { axis, inside: (0..taps.count()).map(inside).collect() }
        });
        let borders: Vec<Border> = borders.collect();
        let zeros = match axes.depthwise {
            true => extent(kernel, axes.column),
            false if borders.is_empty() => 0,
            false => depth * axes.group_count(kernel),
        };
        let in_bytes = |Strides(axes)| {
            Strides(
                axes.into_iter()
                    .map(|(extent, stride): (_, isize)| (extent, stride * size as isize))
                    .collect(),
            )
        };
        Self {
            offset: offset * size as isize,
            batch: in_bytes(Strides::of(kernel, index, axes.batch.iter().copied())),
            axes: in_bytes(rows),
            segments: (0..taps.count()).map(|segment| taps.offset(segment) * size as isize).collect(),
            depth,
            zeros: vec![0.0; (zeros * size).div_ceil(size_of::<f32>())],
            borders,
        }
    }

    /// Whether a segment lies in the padding for every row.
    pub fn is_padding(&self, segment: usize) -> bool {
        self.borders.iter().any(|Border { axis, inside }| {
            inside[segment].start >= inside[segment].end.min(self.axes.0[*axis].0)
        })
    }

    pub fn count(&self) -> usize {
        self.axes.count()
    }

    /// The bytes from one row to the next along the last axis.
    pub fn pitch(&self) -> usize {
        self.axes.0.last().map_or(0, |&(_, stride)| stride.max(0) as usize)
    }

    /// Where the last segment of the row at `cursor` starts, which is memory that no earlier row has read.
    pub fn front(&self, cursor: &Cursor) -> *const u8 {
        cursor.row.wrapping_byte_offset(self.segments.last().copied().unwrap_or(0)).cast()
    }

    /// What a segment in the padding points at. In a depthwise conv there is always a zero for each channel.
    pub fn zeros(&self) -> *const f32 {
        self.zeros.as_ptr()
    }

    /// The cursor at a row of a point of the batch.
    pub fn cursor(&self, lhs: *const f32, batch: usize, mut row: usize) -> Cursor {
        let start = lhs.wrapping_byte_offset(self.offset + self.batch.offset(batch) + self.axes.offset(row));
        let mut position = SmallVec::from_elem(0, self.axes.0.len());
        for (position, &(extent, _)) in position.iter_mut().zip(&self.axes.0).rev() {
            (*position, row) = (row % extent, row / extent);
        }
        Cursor { position, row: start }
    }

    /// Fills the indirection buffer for the next `rows` rows, segment by segment.
    pub fn fill(
        &self,
        pointers: &mut [*const f32],
        segments: Range<usize>,
        cursor: &mut Cursor,
        rows: usize,
    ) {
        let (position, axes) = (&mut cursor.position[..], &self.axes.0[..]);
        let last = axes.len() - 1;
        let (extent, stride) = axes[last];
        let mut done = 0;
        // A line along the last axis at a time.
        while done < rows {
            let (first, length) = (position[last], (extent - position[last]).min(rows - done));
            for (entries, segment) in pointers.chunks_exact_mut(rows).zip(segments.clone()) {
                let entries = &mut entries[done..done + length];
                let mut row = cursor.row.wrapping_byte_offset(self.segments[segment]);
                for entry in entries.iter_mut() {
                    (*entry, row) = (row, row.wrapping_byte_offset(stride));
                }
                for Border { axis, inside } in &self.borders {
                    let inside = &inside[segment];
                    if *axis == last {
                        entries[..inside.start.saturating_sub(first).min(length)].fill(self.zeros());
                        entries[inside.end.saturating_sub(first).min(length)..].fill(self.zeros());
                    } else if !inside.contains(&position[*axis]) {
                        entries.fill(self.zeros());
                    }
                }
            }
            done += length;
            let mut step = length;
            for (position, &(extent, stride)) in position.iter_mut().zip(axes).rev() {
                (*position, cursor.row) =
                    (*position + step, cursor.row.wrapping_byte_offset(stride * step as isize));
                if *position < extent {
                    break;
                }
                (*position, cursor.row, step) =
                    (0, cursor.row.wrapping_byte_offset(-stride * extent as isize), 1);
            }
        }
    }
}
