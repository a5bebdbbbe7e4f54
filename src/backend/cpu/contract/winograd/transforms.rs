//! The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), with the lanes along the channels.
//!
//! The algorithm is that of Lavin and Gray (2016). The smaller tile interpolates at 0, ±1 and infinity. The
//! larger uses 0, ±5/8, ±3/2 and infinity, whose worst error is a quarter of that with the usual ±1 and ±2.
//! `SIDE` is the side of an input tile: 4 or 6.

use crate::backend::cpu::contract::register_epilogue::RegisterEpilogue;
use crate::backend::cpu::simd::{Routine, Vector};

/// The side of the largest input tile.
pub(super) const MAX_SIDE: usize = 6;

/// Where each pixel of an input tile has its channels: by row, and then by column.
pub(super) type Pixels = [[*const f32; MAX_SIDE]; MAX_SIDE];

/// The larger tile's interpolation points, and their squares.
const P: f32 = 0.625;
const Q: f32 = 1.5;
const PP: f32 = P * P;
const QQ: f32 = Q * Q;

/// A transform along one axis. It uses the first values, and defines the first results, that `SIDE` calls for.
trait Line {
    fn apply<V: Vector, const SIDE: usize>(values: [V; MAX_SIDE]) -> [V; MAX_SIDE];
}

/// Transforms `inputs` by `inputs` values along the columns, and then the first `outputs` rows of that.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
fn square<L: Line, V: Vector, const SIDE: usize>(
    columns: &[[V; MAX_SIDE]; MAX_SIDE],
    (inputs, outputs): (usize, usize),
) -> [[V; MAX_SIDE]; MAX_SIDE] {
    let mut rows = [[columns[0][0]; MAX_SIDE]; MAX_SIDE];
    for x in 0..inputs {
        let column = L::apply::<V, SIDE>(columns[x]);
        for y in 0..outputs {
            rows[y][x] = column[y];
        }
    }
    for y in 0..outputs {
        rows[y] = L::apply::<V, SIDE>(rows[y]);
    }
    rows
}

/// A panel's 3 by 3 blocks of `block` elements, a multiple of the lanes, to its `SIDE` by `SIDE` blocks,
/// which are `stride` elements apart.
pub(super) struct Filter {
    pub source: *const f32,
    pub target: *mut f32,
    pub block: usize,
    pub stride: usize,
}

impl Line for Filter {
    #[inline(always)]
    fn apply<V: Vector, const SIDE: usize>([a, b, c, ..]: [V; MAX_SIDE]) -> [V; MAX_SIDE] {
        if SIDE == 4 {
            let half = a.constant(0.5);
            return [a, (a + c + b) * half, (a + c - b) * half, c, c, c];
        }
        // The filter as a polynomial, at each point, over the point's Lagrange denominator.
        let (near_even, near_odd) = (c.mul_add(a.constant(PP), a), b * a.constant(P));
        let (far_even, far_odd) = (c.mul_add(a.constant(QQ), a), b * a.constant(Q));
        let (near, far) = (a.constant(0.5 / (PP * (PP - QQ))), a.constant(0.5 / (QQ * (QQ - PP))));
        [
            a * a.constant(1.0 / (PP * QQ)),
            (near_even + near_odd) * near,
            (near_even - near_odd) * near,
            (far_even + far_odd) * far,
            (far_even - far_odd) * far,
            c,
        ]
    }
}

/// The pixels of an input tile, each `channels` long, to its points, which are `stride` elements apart.
pub(super) struct Input {
    pub pixels: Pixels,
    pub channels: usize,
    /// Each point has room for whole vectors.
    pub target: *mut f32,
    pub stride: usize,
}

impl Line for Input {
    #[inline(always)]
    fn apply<V: Vector, const SIDE: usize>([a, b, c, d, e, f]: [V; MAX_SIDE]) -> [V; MAX_SIDE] {
        if SIDE == 4 {
            return [a - c, b + c, c - b, b - d, e, f];
        }
        let (near_even, near_odd) = (c.mul_add(a.constant(-QQ), e), b.mul_add(a.constant(-QQ), d));
        let (far_even, far_odd) = (c.mul_add(a.constant(-PP), e), b.mul_add(a.constant(-PP), d));
        let (product, sum) = (a.constant(PP * QQ), a.constant(-PP - QQ));
        [
            a.mul_add(product, c.mul_add(sum, e)),
            near_odd.mul_add(a.constant(P), near_even),
            near_odd.mul_add(a.constant(-P), near_even),
            far_odd.mul_add(a.constant(Q), far_even),
            far_odd.mul_add(a.constant(-Q), far_even),
            b.mul_add(product, d.mul_add(sum, f)),
        ]
    }
}

/// The points of a tile, which are `stride` elements apart and have room for whole vectors, to its results.
pub(super) struct Output {
    pub source: *const f32,
    pub stride: usize,
    pub columns: usize,
    /// For each line of the tile that is in the image. The rows of its views are the pixels.
    pub lines: [Option<RegisterEpilogue>; MAX_SIDE - 2],
    /// The pixels of a line that are in the image.
    pub pixels: usize,
}

impl Line for Output {
    #[inline(always)]
    fn apply<V: Vector, const SIDE: usize>([a, b, c, d, e, f]: [V; MAX_SIDE]) -> [V; MAX_SIDE] {
        if SIDE == 4 {
            return [a + b + c, b - c - d, c, d, e, f];
        }
        let (near_even, near_odd, far_even, far_odd) = (b + c, b - c, d + e, d - e);
        [
            a + near_even + far_even,
            far_odd.mul_add(a.constant(Q), near_odd * a.constant(P)),
            far_even.mul_add(a.constant(QQ), near_even * a.constant(PP)),
            far_odd.mul_add(a.constant(QQ * Q), near_odd.mul_add(a.constant(PP * P), f)),
            e,
            f,
        ]
    }
}

/// The routine of the transform whose arguments are `T`.
pub(super) struct Transform<T, const SIDE: usize>(T);

impl<const SIDE: usize> Routine for Transform<Filter, SIDE> {
    type Arguments = Filter;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Filter { source, target, block, stride }: &Filter) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut taps = [[V::splat(0.0); MAX_SIDE]; MAX_SIDE];
            for lane in (0..block).step_by(V::LANES) {
                for tap in 0..9 {
                    taps[tap % 3][tap / 3] = V::load(source.add(tap * block + lane));
                }
                let points = square::<Filter, V, SIDE>(&taps, (3, SIDE));
                for point in 0..SIDE * SIDE {
                    points[point / SIDE][point % SIDE].store(target.add(point * stride + lane));
                }
            }
        }
    }
}

impl<const SIDE: usize> Routine for Transform<Input, SIDE> {
    type Arguments = Input;

    #[inline(always)]
    unsafe fn run<V: Vector>(input: &Input) {
        let whole = input.channels - input.channels % V::LANES;
        // SAFETY: the caller's promise.
        unsafe {
            for channel in (0..whole).step_by(V::LANES) {
                Self::vector::<V>(input, channel, V::LANES);
            }
            if whole < input.channels {
                Self::vector::<V>(input, whole, input.channels - whole);
            }
        }
    }
}

impl<const SIDE: usize> Transform<Input, SIDE> {
    /// Transforms `count` channels.
    ///
    /// # Safety
    /// As for `run`, and the channels must be among those of `input`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn vector<V: Vector>(input: &Input, channel: usize, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut pixels = [[V::splat(0.0); MAX_SIDE]; MAX_SIDE];
            for x in 0..SIDE {
                for y in 0..SIDE {
                    pixels[x][y] = V::load_first(input.pixels[y][x].add(channel), count);
                }
            }
            let points = square::<Input, V, SIDE>(&pixels, (SIDE, SIDE));
            let (mut target, stride) = (input.target.add(channel), input.stride);
            for y in 0..SIDE {
                for x in 0..SIDE {
                    points[y][x].store(target);
                    target = target.wrapping_add(stride);
                }
            }
        }
    }
}

impl<const SIDE: usize> Routine for Transform<Output, SIDE> {
    type Arguments = Output;

    #[inline(always)]
    unsafe fn run<V: Vector>(output: &Output) {
        let whole = output.columns - output.columns % V::LANES;
        // SAFETY: the caller's promise.
        unsafe {
            for column in (0..whole).step_by(V::LANES) {
                Self::vector::<V>(output, column, V::LANES);
            }
            if whole < output.columns {
                Self::vector::<V>(output, whole, output.columns - whole);
            }
        }
    }
}

impl<const SIDE: usize> Transform<Output, SIDE> {
    /// Transforms `count` columns, and applies the register epilogue.
    ///
    /// # Safety
    /// As for `run`, and the columns must be among those of `output`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn vector<V: Vector>(output: &Output, column: usize, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut points = [[V::splat(0.0); MAX_SIDE]; MAX_SIDE];
            for x in 0..SIDE {
                for y in 0..SIDE {
                    points[x][y] = V::load(output.source.add((y * SIDE + x) * output.stride + column));
                }
            }
            let results = square::<Output, V, SIDE>(&points, (SIDE, SIDE - 2));
            for y in 0..SIDE - 2 {
                let (Some(epilogue), [a, b, c, d, ..]) = (&output.lines[y], results[y]) else { break };
                let pixels = output.pixels.min(SIDE - 2);
                epilogue.apply([[a], [b], [c], [d]], pixels, (0, column), count);
            }
        }
    }
}
