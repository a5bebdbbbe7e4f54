//! Loops that apply a scalar function to each point of a tile, written so that the compiler vectorises them.
//!
//! They serve every type. Where the lanes are contiguous or uniform, they go a [`BLOCK`] at a time through arrays,
//! which cannot alias. All other points get the same function one by one, so the tiling never changes a result.

use super::{Operands, View};

/// The lanes that are computed together.
const BLOCK: usize = 16;

/// The [`Loop`](super::Loop), for an instruction set, that evaluates a branch-free closure at each point. Its
/// parameters are the inputs in order. After `else` comes an exact function for the points where it gives NaN.
macro_rules! lanewise {
    ($simd:expr, |$($input:ident: $type:ty),*| $body:expr $(, else $exact:expr)?) => {
        $crate::backend::cpu::tile::lanewise::routine!($simd, |operands| {
            use $crate::backend::cpu::tile::lanewise::{inputs, map};
            map::<_, _, _, _, { false $(|| !stringify!($exact).is_empty())? }>(
                operands,
                #[inline(always)]
                |inputs!($($input),*): inputs!(@types $($type),*)| $body,
                |#[allow(unused_variables)] inputs!($($input),*): inputs!(@types $($type),*)| None$(.or(Some($exact)))?,
            )
        })
    };
}

/// Pads a closure's parameters, or their types, to three.
macro_rules! inputs {
    (@types $a:ty) => { ($a, (), ()) };
    (@types $a:ty, $b:ty) => { ($a, $b, ()) };
    (@types $a:ty, $b:ty, $c:ty) => { ($a, $b, $c) };
    ($($input:ident),*) => { ($($input,)* ..) };
}

/// The [`Loop`](super::Loop) that is this expression compiled for an instruction set.
macro_rules! routine {
    ($simd:expr, |$operands:ident| $body:expr) => {{
        struct This;
        impl $crate::backend::cpu::simd::Routine for This {
            type Arguments = $crate::backend::cpu::tile::Operands;

            #[inline(always)]
            unsafe fn run<V: $crate::backend::cpu::simd::Vector>($operands: &Self::Arguments) {
                // SAFETY: the loop's caller promises that the views hold the types that it was chosen for.
                unsafe { $body }
            }
        }
        $simd.compiled::<This>()
    }};
}

pub(super) use {inputs, lanewise, routine};

/// Keeps the compiler from vectorising the loop around it, which it would do with gathers.
#[inline(always)]
fn as_written() {
    std::hint::black_box(());
}

/// The block from this row and lane on, of a view whose lanes are contiguous or uniform.
///
/// # Safety
/// Those points can be read.
#[inline(always)]
unsafe fn block<T: Copy>(view: View, row: usize, lane: usize) -> [T; BLOCK] {
    // SAFETY: the caller's promise.
    unsafe {
        match view.lane == 0 || size_of::<T>() == 0 {
            true => [view.at::<T>(row, 0).read(); BLOCK],
            false => view.at::<[T; BLOCK]>(row, lane).read(),
        }
    }
}

/// The same points in the longest rows: all rows as one where they follow one another, and a column as a row.
#[inline(always)]
fn flattened(mut operands: Operands, used: usize) -> Operands {
    let Operands { out, inputs, rows, width } = &mut operands;
    if *width == 1 {
        inputs.iter_mut().chain([&mut *out]).for_each(|view| view.lane = view.row);
    }
    if inputs[..used].iter().chain([&*out]).all(|view| view.row == view.lane.wrapping_mul(*width as isize)) {
        (*rows, *width) = (1, *rows * *width);
    }
    operands
}

/// Applies `function` at each point. If it `IS_PARTIAL`, `exact` replaces its NaNs.
///
/// # Safety
/// The views hold these types over the tile. An input is the output itself or does not overlap it.
#[inline(always)]
#[expect(clippy::eq_op, reason = "only NaN differs from itself")]
pub(super) unsafe fn map<A: Copy, B: Copy, C: Copy, R: Copy + Default + PartialEq, const IS_PARTIAL: bool>(
    operands: &Operands,
    function: impl Fn((A, B, C)) -> R,
    exact: impl Fn((A, B, C)) -> Option<R>,
) {
    let sizes = [size_of::<A>(), size_of::<B>(), size_of::<C>()];
    let used = sizes.iter().filter(|&&size| size > 0).count();
    let Operands { out, inputs: inputs @ [a, b, c], rows, width } = flattened(*operands, used);
    let is_dense = (0..used).all(|input| [0, sizes[input] as isize].contains(&inputs[input].lane));
    let whole = if is_dense && out.lane == size_of::<R>() as isize { width - width % BLOCK } else { 0 };
    let mended = |result: R, inputs| {
        if IS_PARTIAL && result != result { exact(inputs).unwrap_or(result) } else { result }
    };
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            for lane in (0..whole).step_by(BLOCK) {
                as_written();
                let (a, b, c) =
                    (block::<A>(a, row, lane), block::<B>(b, row, lane), block::<C>(c, row, lane));
                let (mut results, mut has_nan) = ([R::default(); BLOCK], false);
                for at in 0..BLOCK {
                    results[at] = function((a[at], b[at], c[at]));
                    has_nan |= results[at] != results[at];
                }
                out.at::<[R; BLOCK]>(row, lane).write(results);
                if IS_PARTIAL && has_nan {
                    for at in 0..BLOCK {
                        let target = out.at::<R>(row, lane + at);
                        *target = mended(*target, (a[at], b[at], c[at]));
                    }
                }
            }
            for lane in whole..width {
                as_written();
                let inputs =
                    (a.at::<A>(row, lane).read(), b.at::<B>(row, lane).read(), c.at::<C>(row, lane).read());
                *out.at(row, lane) = mended(function(inputs), inputs);
            }
        }
    }
}

/// Combines the lanes of each row of the second input into the output, which is uniform along them.
///
/// # Safety
/// The views hold `T` over the tile, and the input's lanes are contiguous or uniform.
#[inline(always)]
pub(super) unsafe fn fold_lanes<T: Copy>(operands: &Operands, combine: impl Fn(T, T) -> T) {
    let Operands { out, inputs: [_, input, _], rows, width } = *operands;
    let whole = if width < 2 * BLOCK { 0 } else { width - width % BLOCK };
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            let mut total = *out.at::<T>(row, 0);
            if whole > 0 {
                let mut totals = block::<T>(input, row, 0);
                for lane in (BLOCK..whole).step_by(BLOCK) {
                    as_written();
                    let values = block::<T>(input, row, lane);
                    for at in 0..BLOCK {
                        totals[at] = combine(totals[at], values[at]);
                    }
                }
                total = totals.into_iter().fold(total, &combine);
            }
            *out.at(row, 0) = (whole..width).fold(total, |total, lane| combine(total, *input.at(row, lane)));
        }
    }
}
