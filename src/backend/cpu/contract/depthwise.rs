//! Depthwise convs, with the lanes along the channels.
//!
//! A *strip* of neighbouring pixels is summed in registers. Where the filter slides in small steps, each
//! input pixel is loaded once for a line of the filter, and goes into all the sums that it is part of.

use std::ops::Range;

use super::epilogue::{BAND, Epilogue};
use super::finish::Finish;
use super::rows::Rows;
use super::{Layout, Multiply, Operands, Problem, Strides, TASK_WORK, Worker, extent};
use crate::backend::cpu::context::part;
use crate::backend::cpu::simd::{Compiled, Routine, Simd, Vector};
use crate::backend::cpu::tile::View;
use crate::backend::cpu::{Context, Machine, Needs, Scratch};

/// The pixels of a strip. With seven weights and an input they take 16 registers.
const STRIP: usize = 8;
/// The channels are cut into groups of up to four *units*, which suit the rest of the epilogue.
const UNIT: usize = 64;

/// How a line of the filter goes along a line of the input.
#[derive(Clone, Copy)]
struct Slide {
    taps: usize,
    stride: usize,
}

impl Slide {
    /// Serves any conv: each tap is a line of its own, with an input for each pixel.
    const SINGLE: Self = Self { taps: 1, stride: 1 };

    fn kernel(self, simd: Simd) -> Option<Compiled<Band>> {
        Some(match (self.taps, self.stride) {
            (1, 1) => simd.compiled::<Sliding<1, 1>>(),
            (3, 1) => simd.compiled::<Sliding<3, 1>>(),
            (3, 2) => simd.compiled::<Sliding<3, 2>>(),
            (5, 1) => simd.compiled::<Sliding<5, 1>>(),
            (5, 2) => simd.compiled::<Sliding<5, 2>>(),
            (7, 1) => simd.compiled::<Sliding<7, 1>>(),
            _ => return None,
        })
    }

    /// The inputs that a line of this many pixels reads.
    const fn inputs(self, pixels: usize) -> usize {
        (pixels - 1) * self.stride + self.taps
    }
}

pub(super) struct Depthwise {
    /// Its rows are the inputs of each line, and its segments the filter's lines.
    lhs: Rows,
    rhs_batch: Strides,
    slide: Slide,
    kernel: Compiled<Band>,
    epilogue: Epilogue,
    lines: usize,
    /// The pixels of a line, and of a band.
    pixels: usize,
    band: usize,
    channels: usize,
    /// A task is one line by one group of channels.
    groups: usize,
    /// The most channels of a group.
    width: usize,
    /// Whether neighbouring tasks share their channels rather than their line.
    by_channels: bool,
}

impl Depthwise {
    pub fn new(Problem { kernel, contract, axes, machine }: Problem<'_>, layout: &Layout) -> Self {
        let Machine { simd, threads, .. } = machine;
        let pixels = axes.rows.last().map_or(1, |&axis| extent(kernel, axis));
        let lines = axes.rows.iter().map(|&axis| extent(kernel, axis)).product::<usize>() / pixels;
        let (mut unrolled, mut contract, mut slide) = (kernel.clone(), contract.clone(), Slide::SINGLE);
        if let Some(window) = contract.windows.last_mut()
            && (Some(&window.row), window.dilation) == (axes.rows.last(), 1)
            && let along = (Slide { taps: extent(kernel, window.tap), stride: window.stride as usize })
            && along.kernel(simd).is_some()
        {
            unrolled.axes[window.row].extent = along.inputs(pixels) as i64;
            (unrolled.axes[window.tap].extent, window.stride, slide) = (1, 1, along);
        }

        // The threads share the work out as they do that of the 1x1 convs on either side.
        let channels = extent(kernel, axes.column);
        let (units, by_channels) = (channels.div_ceil(UNIT), channels > lines * pixels);
        let groups = units.div_ceil(4).next_multiple_of(if by_channels { threads } else { 1 }).min(units);
        let width = (units.div_ceil(groups) * UNIT).min(channels);
        let band = (BAND / width).next_multiple_of(STRIP).min(pixels);
        Self {
            lhs: Rows::new(&unrolled, &contract, axes),
            rhs_batch: layout.strides(kernel, &axes.batch),
            kernel: slide.kernel(simd).expect("only a slide that has a kernel is taken"),
            epilogue: Epilogue::new(kernel, axes, (band, width), machine),
            slide,
            lines,
            pixels,
            band,
            channels,
            groups,
            width,
            by_channels,
        }
    }

    /// With room for the last strip to be whole.
    fn table_len(&self) -> usize {
        self.lhs.segments.len() * self.slide.inputs(self.band) + STRIP * self.slide.stride
    }

    fn line_work(&self) -> usize {
        self.pixels * self.lhs.segments.len() * self.slide.taps
    }

    /// # Safety
    /// As [`Multiply::run`], and no other thread runs this task.
    unsafe fn run_task(&self, task: usize, operands: Operands, worker: &mut Worker<'_>) {
        let (batch, task) = (task / (self.lines * self.groups), task % (self.lines * self.groups));
        let (line, group) = match self.by_channels {
            true => (task % self.lines, task / self.lines),
            false => (task / self.groups, task % self.groups),
        };
        let units = part(self.channels.div_ceil(UNIT), self.groups, group);
        let channels = units.start * UNIT..self.channels.min(units.end * UNIT);
        let (sums, segments) = (View::floats(worker.sums, channels.len() as isize), self.lhs.segments.len());
        for start in (0..self.pixels).step_by(self.band) {
            let (first, pixels) = (line * self.pixels + start, self.band.min(self.pixels - start));
            let input = line * self.slide.inputs(self.pixels) + start * self.slide.stride;
            let mut cursor = self.lhs.cursor(operands.lhs, batch, input);
            self.lhs.fill(worker.table, 0..segments, &mut cursor, self.slide.inputs(pixels));
            let band = Band {
                table: worker.table.as_ptr(),
                segments,
                pixels,
                channels: channels.clone(),
                rhs: operands.rhs.wrapping_offset(self.rhs_batch.offset(batch)),
                rhs_columns: self.channels,
                finish: worker.finisher.finish(batch, first, channels.start, sums),
            };
            // SAFETY: the caller's promise. Every entry of the table is, or once was, a pixel or the zeros.
            unsafe {
                (self.kernel)(&band);
                worker.finisher.flush(batch, first..first + pixels, channels.clone(), sums);
            }
        }
    }
}

impl Multiply for Depthwise {
    fn needs(&self) -> Needs {
        let scratch = Scratch::bytes::<*const f32>(self.table_len())
            + Scratch::bytes::<f32>(self.band * self.width)
            + self.epilogue.scratch_bytes();
        let lines = self.rhs_batch.count() * self.lines * self.channels;
        Needs { scratch, shared: 0, work: lines.saturating_mul(self.line_work()) }
    }

    unsafe fn run(&self, context: &Context<'_>, operands: Operands) {
        // A multiply-add here takes about four times as long as a matmul's.
        let grain = TASK_WORK.div_ceil((4 * self.width * self.line_work()).max(1));
        let operands = &operands;
        context.split(self.rhs_batch.count() * self.lines * self.groups, grain, &|tasks, mut scratch| {
            let mut worker = Worker {
                table: scratch.filled(self.table_len(), self.lhs.zeros()),
                sums: scratch.take(self.band * self.width),
                finisher: self.epilogue.start(context, &mut scratch),
            };
            // SAFETY: the caller's promise; the ranges are disjoint.
            tasks.for_each(|task| unsafe { self.run_task(task, *operands, &mut worker) });
        });
    }
}

/// The arguments of a kernel: some channels of a part of a line. All that they point at can be read,
/// and the output written.
struct Band {
    /// For each segment in turn, the first channel of each input. Enough follow to fill the last strip.
    table: *const *const f32,
    segments: usize,
    pixels: usize,
    channels: Range<usize>,
    /// The packed filter, and all its channels.
    rhs: *const f32,
    rhs_columns: usize,
    finish: Finish,
}

struct Sliding<const TAPS: usize, const STRIDE: usize>;

impl<const TAPS: usize, const STRIDE: usize> Routine for Sliding<TAPS, STRIDE> {
    type Arguments = Band;

    #[inline(always)]
    unsafe fn run<V: Vector>(band: &Band) {
        let Range { start, end } = band.channels;
        let whole = end - (end - start) % V::LANES;
        for pixel in (0..band.pixels).step_by(STRIP) {
            // SAFETY: the caller's promise.
            unsafe {
                for channel in (start..whole).step_by(V::LANES) {
                    Self::strip::<V>(band, pixel, channel, V::LANES);
                }
                if whole < end {
                    Self::strip::<V>(band, pixel, whole, end - whole);
                }
            }
        }
    }
}

impl<const TAPS: usize, const STRIDE: usize> Sliding<TAPS, STRIDE> {
    const SLIDE: Slide = Slide { taps: TAPS, stride: STRIDE };

    /// Adds an input of a strip to each pixel whose filter covers it.
    #[inline(always)]
    fn spread<V: Vector, const INPUT: usize>(x: V, weights: &[V; TAPS], sums: &mut [[V; 1]; STRIP]) {
        for (pixel, [sum]) in sums.iter_mut().enumerate() {
            if let Some(&weight) = weights.get(INPUT.wrapping_sub(pixel * STRIDE)) {
                *sum = x.mul_add(weight, *sum);
            }
        }
    }

    /// Computes `count` channels of the strip that starts at pixel `first`.
    ///
    /// # Safety
    /// As for `run`, and the strip and its channels must lie in `band`.
    #[inline(always)]
    unsafe fn strip<V: Vector>(band: &Band, first: usize, channel: usize, count: usize) {
        let panel = V::LANES * V::PANEL_VECTORS;
        let left = channel / panel * panel;
        let width = panel.min(band.rhs_columns.next_multiple_of(V::LANES) - left);
        let mut rhs = band.rhs.wrapping_add(left * band.segments * TAPS + channel - left);
        let mut table = band.table.wrapping_add(first * STRIDE);
        // SAFETY: the caller's promise.
        unsafe {
            let mut sums = [[V::splat(0.0)]; STRIP];
            let mut weights = [V::splat(0.0); TAPS];
            for _ in 0..band.segments {
                for weight in &mut weights {
                    (*weight, rhs) = (V::load(rhs), rhs.wrapping_add(width));
                }
                // The compiler would not unroll so long a loop, and the sums would then be in memory.
                macro_rules! take {
                    ($($input:literal)*) => {$(
                        if const { $input < Self::SLIDE.inputs(STRIP) } {
                            Self::spread::<V, $input>(V::load_first((*table.add($input)).add(channel), count), &weights, &mut sums);
                        }
                    )*};
                }
                const { assert!(Self::SLIDE.inputs(STRIP) <= 19) };
                take!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
                table = table.wrapping_add(Self::SLIDE.inputs(band.pixels));
            }
            band.finish.apply(sums, band.pixels - first, (first, channel - band.channels.start), count);
        }
    }
}
