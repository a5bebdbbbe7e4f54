//! Tables of pointers to the left operand's rows.
//!
//! A row is a few *segments*, one for each tap of the filter, each a contiguous run of the depth. A
//! segment that lies in the padding points at zeros, so the micro-kernels need no guards.

use fusegraph_codegen::ir::{Contract, Kernel};
use smallvec::SmallVec;

use super::micro::ROWS;
use super::{Axes, Strides, extent, stride};

/// A window that reaches into the padding.
struct Border {
    /// Which of the row axes slides it.
    axis: usize,
    stride: i64,
    dilation: i64,
    padding: i64,
    size: i64,
    /// For each of its taps, the segments that have it.
    segments: Vec<Vec<usize>>,
}

pub(super) struct Rows {
    offset: isize,
    batch: Strides,
    axes: Strides,
    /// The offset of each segment from its row's.
    pub segments: Vec<isize>,
    /// The length of a segment.
    pub depth: usize,
    borders: Vec<Border>,
    zeros: Vec<f32>,
}

/// A place in the count through the rows.
#[derive(Clone)]
pub(super) struct Cursor {
    position: SmallVec<[usize; 4]>,
    row: *const f32,
}

impl Rows {
    /// `contract`'s windows are in the order of their taps.
    pub fn new(kernel: &Kernel<i64>, contract: &Contract<i64>, axes: &Axes) -> Self {
        let index = &contract.lhs.index;
        let mut rows =
            Strides(axes.rows.iter().map(|&axis| (extent(kernel, axis), stride(index, axis))).collect());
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
            let with = |tap| (0..taps.count()).filter(|segment| segment / later % count == tap).collect();
            let (stride, dilation, padding, size) =
                (window.stride, window.dilation, window.padding, window.size);
            Border { axis, stride, dilation, padding, size, segments: (0..count).map(with).collect() }
        });
        let borders: Vec<Border> = borders.collect();
        let run = if axes.depthwise { extent(kernel, axes.column) } else { depth };
        Self {
            offset,
            batch: Strides::of(kernel, index, axes.batch.iter().copied()),
            axes: rows,
            segments: (0..taps.count()).map(|segment| taps.offset(segment)).collect(),
            depth,
            zeros: vec![0.0; if borders.is_empty() { 0 } else { run }],
            borders,
        }
    }

    pub fn count(&self) -> usize {
        self.axes.count()
    }

    /// The cursor at a row of a point of the batch.
    pub fn cursor(&self, lhs: *const f32, batch: usize, mut row: usize) -> Cursor {
        let start = lhs.wrapping_offset(self.offset + self.batch.offset(batch) + self.axes.offset(row));
        let mut position = SmallVec::from_elem(0, self.axes.0.len());
        for (position, &(extent, _)) in position.iter_mut().zip(&self.axes.0).rev() {
            (*position, row) = (row % extent, row / extent);
        }
        Cursor { position, row: start }
    }

    /// Points the table, which has an entry for each segment, at the next `count` rows.
    pub fn fill(&self, table: &mut [[*const f32; ROWS]], cursor: &mut Cursor, count: usize) {
        let (position, axes) = (&mut cursor.position[..], &self.axes.0[..]);
        for row in 0..count.min(ROWS) {
            for (entry, &offset) in table.iter_mut().zip(&self.segments) {
                entry[row] = cursor.row.wrapping_offset(offset);
            }
            for border in &self.borders {
                let first = position[border.axis] as i64 * border.stride - border.padding;
                if first >= 0 && first + (border.segments.len() as i64 - 1) * border.dilation < border.size {
                    continue;
                }
                for (segments, tap) in border.segments.iter().zip(0..) {
                    if !(0..border.size).contains(&(first + tap * border.dilation)) {
                        segments.iter().for_each(|&segment| table[segment][row] = self.zeros.as_ptr());
                    }
                }
            }
            for (position, &(extent, stride)) in position.iter_mut().zip(axes).rev() {
                *position += 1;
                cursor.row = cursor.row.wrapping_offset(stride);
                if *position < extent {
                    break;
                }
                *position = 0;
                cursor.row = cursor.row.wrapping_offset(-stride * extent as isize);
            }
        }
    }
}
