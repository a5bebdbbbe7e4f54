//! Direct depthwise convs of channels-last data, vectorised along the channels as in XNNPACK's DWCONV kernels.
//!
//! A tile of neighbouring output pixels is summed in registers. At small strides each input pixel is loaded once
//! for a row of the filter, and is added to every sum whose window covers it.

use std::ops::Range;

use super::epilogue::{Epilogue, MC_SUMS};
use super::indirection::Indirection;
use super::register_epilogue::RegisterEpilogue;
use super::{Layout, Multiply, Operands, Problem, Strides, TASK_WORK, Worker, extent};
use crate::backend::cpu::context::part;
use crate::backend::cpu::simd::{Compiled, Routine, Simd, Vector};
use crate::backend::cpu::tile::View;
use crate::backend::cpu::{Context, Machine, Needs, Scratch};

/// The pixels of a register tile. With seven weights and an input they take 16 registers.
const TILE_PIXELS: usize = 8;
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

    fn kernel(self, simd: Simd) -> Option<Compiled<DepthwiseArgs>> {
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
    lhs: Indirection,
    rhs_batch: Strides,
    slide: Slide,
    kernel: Compiled<DepthwiseArgs>,
    epilogue: Epilogue,
    lines: usize,
    /// The pixels of a line, and of an MC block.
    pixels: usize,
    mc: usize,
    channels: usize,
    /// A task is one line by one group of channels.
    groups: usize,
    /// The maximum channels of a group.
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
        let mc = (MC_SUMS / width).next_multiple_of(TILE_PIXELS).min(pixels);
        Self {
            lhs: Indirection::new(&unrolled, &contract, axes, size_of::<f32>()),
            rhs_batch: layout.strides(kernel, &axes.batch),
            kernel: slide.kernel(simd).expect("only a slide that has a kernel is taken"),
            epilogue: Epilogue::new(kernel, axes, (mc, width), machine),
            slide,
            lines,
            pixels,
            mc,
            channels,
            groups,
            width,
            by_channels,
        }
    }

    /// With room for the last tile to be whole.
    fn indirection_len(&self) -> usize {
        self.lhs.segments.len() * self.slide.inputs(self.mc) + TILE_PIXELS * self.slide.stride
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
        for start in (0..self.pixels).step_by(self.mc) {
            let (first, pixels) = (line * self.pixels + start, self.mc.min(self.pixels - start));
            let input = line * self.slide.inputs(self.pixels) + start * self.slide.stride;
            let mut cursor = self.lhs.cursor(operands.lhs, batch, input);
            self.lhs.fill(worker.pointers, 0..segments, &mut cursor, self.slide.inputs(pixels));
            let args = DepthwiseArgs {
                pointers: worker.pointers.as_ptr(),
                segments,
                pixels,
                channels: channels.clone(),
                rhs: operands.rhs.wrapping_byte_offset(self.rhs_batch.offset(batch)),
                rhs_columns: self.channels,
                epilogue: worker.runner.in_registers(batch, first, channels.start, sums),
            };
            // SAFETY: the caller's promise. Every entry of the indirection buffer is, or once was, a pixel or
            // the zeros.
            unsafe {
                (self.kernel)(&args);
                worker.runner.flush(batch, first..first + pixels, channels.clone(), sums);
            }
        }
    }
}

impl Multiply for Depthwise {
    fn needs(&self) -> Needs {
        let scratch = Scratch::bytes::<*const f32>(self.indirection_len())
            + Scratch::bytes::<f32>(self.mc * self.width)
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
                pointers: scratch.filled(self.indirection_len(), self.lhs.zeros()),
                sums: scratch.take(self.mc * self.width),
                runner: self.epilogue.start(context, &mut scratch),
            };
            // SAFETY: the caller's promise; the ranges are disjoint.
            tasks.for_each(|task| unsafe { self.run_task(task, *operands, &mut worker) });
        });
    }
}

/// The arguments of a kernel: some channels of a part of a line. All that they point at can be read,
/// and the output written.
struct DepthwiseArgs {
    /// For each segment in turn, the first channel of each input. Enough follow to fill the last tile.
    pointers: *const *const f32,
    segments: usize,
    pixels: usize,
    channels: Range<usize>,
    /// The packed filter, and all its channels.
    rhs: *const f32,
    rhs_columns: usize,
    epilogue: RegisterEpilogue,
}

struct Sliding<const TAPS: usize, const STRIDE: usize>;

impl<const TAPS: usize, const STRIDE: usize> Routine for Sliding<TAPS, STRIDE> {
    type Arguments = DepthwiseArgs;

    #[inline(always)]
    unsafe fn run<V: Vector>(args: &DepthwiseArgs) {
        let Range { start, end } = args.channels;
        let whole = end - (end - start) % V::LANES;
        for pixel in (0..args.pixels).step_by(TILE_PIXELS) {
            // SAFETY: the caller's promise.
            unsafe {
                for channel in (start..whole).step_by(V::LANES) {
                    Self::tile::<V>(args, pixel, channel, V::LANES);
                }
                if whole < end {
                    Self::tile::<V>(args, pixel, whole, end - whole);
                }
            }
        }
    }
}

impl<const TAPS: usize, const STRIDE: usize> Sliding<TAPS, STRIDE> {
    const SLIDE: Slide = Slide { taps: TAPS, stride: STRIDE };

    /// Adds an input of a tile to each pixel whose filter covers it.
    #[inline(always)]
    fn spread<V: Vector, const INPUT: usize>(x: V, weights: &[V; TAPS], sums: &mut [[V; 1]; TILE_PIXELS]) {
        for (pixel, [sum]) in sums.iter_mut().enumerate() {
            if let Some(&weight) = weights.get(INPUT.wrapping_sub(pixel * STRIDE)) {
                *sum = x.mul_add(weight, *sum);
            }
        }
    }

    /// Computes `count` channels of the tile that starts at pixel `first`.
    ///
    /// # Safety
    /// As for `run`, and the tile and its channels must lie in `args`.
    #[inline(always)]
    unsafe fn tile<V: Vector>(args: &DepthwiseArgs, first: usize, channel: usize, count: usize) {
        let panel = V::LANES * V::PANEL_VECTORS;
        let left = channel / panel * panel;
        let width = panel.min(args.rhs_columns.next_multiple_of(V::LANES) - left);
        let mut rhs = args.rhs.wrapping_add(left * args.segments * TAPS + channel - left);
        let mut pointers = args.pointers.wrapping_add(first * STRIDE);
        // SAFETY: the caller's promise.
        unsafe {
            let mut sums = [[V::splat(0.0)]; TILE_PIXELS];
            let mut weights = [V::splat(0.0); TAPS];
            for _ in 0..args.segments {
                for weight in &mut weights {
                    (*weight, rhs) = (V::load(rhs), rhs.wrapping_add(width));
                }
                // The compiler would not unroll so long a loop, and the sums would then be in memory.
                macro_rules! take {
                    ($($input:literal)*) => {$(
                        if const { $input < Self::SLIDE.inputs(TILE_PIXELS) } {
                            Self::spread::<V, $input>(V::load_first((*pointers.add($input)).add(channel), count), &weights, &mut sums);
                        }
                    )*};
                }
                const { assert!(Self::SLIDE.inputs(TILE_PIXELS) <= 19) };
                take!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
                pointers = pointers.wrapping_add(Self::SLIDE.inputs(args.pixels));
            }
            args.epilogue.apply(sums, args.pixels - first, (first, channel - args.channels.start), count);
        }
    }
}
