//! Loops that move a tile between a buffer, with any strides and element type, and registers.

use half::{bf16, f16};

use super::copy::{CopyFloats, Halves};
use super::lanewise::{lanewise, routine};
use super::scalar::mask;
use super::{Loop, Operands};
use crate::DType;
use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::simd::scalar::{from_half, to_half};

/// An element as it is in memory.
trait Stored: Copy + Default {
    /// As it is in a register.
    type Wide: Copy + Default;

    fn into_wide(self) -> Self::Wide;
    fn from_wide(wide: Self::Wide) -> Self;
}

/// A `bool` in memory, of which any byte is a valid value.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
struct Flag(u8);

macro_rules! stored {
    ($($type:ty),* => $wide:ty, |$x:ident| $widen:expr, $narrow:expr) => {$(
        impl Stored for $type {
            type Wide = $wide;

            #[inline(always)]
            fn into_wide(self) -> $wide {
                let $x = self;
                $widen
            }

            #[inline(always)]
            fn from_wide($x: $wide) -> Self {
                $narrow
            }
        }
    )*};
}

stored!(Flag => u32, |x| mask(x.0 != 0), Self(x as u8 & 1));
stored!(u8, u16, i8, i16 => i32, |x| x.into(), x as Self);
stored!(u32 => i64, |x| x.into(), x as Self);
stored!(f16 => f32, |x| from_half(x.to_bits()), Self::from_bits(to_half(x)));
stored!(bf16 => f32, |x| f32::from_bits(u32::from(x.to_bits()) << 16), Self::from_f32(x));
stored!(f32, f64, i32, u64 => Self, |x| x, x);

/// Evaluates `$body` with `$T` standing for a [`Stored`] type that can move elements of `$dtype`.
macro_rules! with_stored {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_stored!(@each $dtype, $T, $body, DType::Bool => Flag, DType::U8 => u8, DType::U16 => u16,
            DType::U32 => u32, DType::I8 => i8, DType::I16 => i16, DType::I32 => f32, DType::F16 => f16,
            DType::BF16 => bf16, DType::F32 => f32, _ => u64)
    };
    (@each $dtype:expr, $T:ident, $body:expr, $($pattern:pat => $type:ty),*) => {
        match $dtype {
            $($pattern => {
                type $T = $type;
                $body
            })*
        }
    };
}

/// The loop that reads elements of `dtype` into a register. Floats are rounded to `rounding` if that has 16 bits.
pub(in crate::backend::cpu) fn read(simd: Simd, dtype: DType, rounding: DType) -> Loop {
    macro_rules! rounded {
        ($from:ty, $to:ty) => {
            lanewise!(simd, |x: $from| <$to>::from_wide(x.into_wide()).into_wide())
        };
    }
    match (dtype, rounding) {
        (DType::F32, DType::F16) => simd.compiled::<Halves<false, false>>(),
        (DType::F32, DType::BF16) => rounded!(f32, bf16),
        (DType::F32 | DType::I32, _) => simd.compiled::<CopyFloats>(),
        (DType::BF16, DType::F16) => rounded!(bf16, f16),
        (DType::F16, DType::BF16) => rounded!(f16, bf16),
        (DType::F16, _) => simd.compiled::<Halves<true, false>>(),
        _ => with_stored!(dtype, T => lanewise!(simd, |x: T| x.into_wide())),
    }
}

/// The loop that writes a register as elements of `dtype`.
pub(in crate::backend::cpu) fn write(simd: Simd, dtype: DType) -> Loop {
    match dtype {
        DType::F32 | DType::I32 => simd.compiled::<CopyFloats>(),
        DType::F16 => simd.compiled::<Halves<false, true>>(),
        _ => with_stored!(dtype, T => lanewise!(simd, |x: <T as Stored>::Wide| T::from_wide(x))),
    }
}

/// The loop that reads its first input, displaced by the second's elements, where the third is set.
pub(super) fn gather(simd: Simd, dtype: DType) -> Loop {
    #[inline(always)]
    unsafe fn run<T: Stored>(operands: &Operands) {
        let Operands { out, inputs: [source, offsets, guard], rows, width } = *operands;
        let (size, zero) = (size_of::<T>() as isize, T::default());
        for row in 0..rows {
            // SAFETY: the caller's promise, which covers the displaced source only where the guard is set.
            unsafe {
                let (start, offset, is_open) =
                    (source.at::<T>(row, 0), offsets.at::<i64>(row, 0), guard.at::<u32>(row, 0));
                let target = std::slice::from_raw_parts_mut(out.at::<T::Wide>(row, 0), width);
                let first = start.wrapping_offset(*offset as isize);
                if guard.lane == 0 && *is_open == 0 {
                    target.fill(T::Wide::default());
                } else if offsets.lane == 0 && source.lane == size {
                    // The compiler makes masked loads of these.
                    let is_open = |lane: usize| guard.lane == 0 || *is_open.add(lane) != 0;
                    for (lane, target) in target.iter_mut().enumerate() {
                        *target = if is_open(lane) { *first.wrapping_add(lane) } else { zero }.into_wide();
                    }
                } else if guard.lane == 0 && offsets.lane != 0 && source.lane == 0 {
                    // And gathers of these.
                    for (lane, target) in target.iter_mut().enumerate() {
                        *target = (*start.wrapping_offset(*offset.add(lane) as isize)).into_wide();
                    }
                } else if guard.lane == 0 && offsets.lane != 0 {
                    for (lane, target) in target.iter_mut().enumerate() {
                        *target = (*source.at::<T>(row, lane).wrapping_offset(*offset.add(lane) as isize))
                            .into_wide();
                    }
                } else {
                    for (lane, target) in target.iter_mut().enumerate() {
                        let element =
                            source.at::<T>(row, lane).wrapping_offset(*offsets.at::<i64>(row, lane) as isize);
                        let is_open = *guard.at::<u32>(row, lane) != 0;
                        *target = (*std::hint::select_unpredictable(is_open, element.cast_const(), &zero))
                            .into_wide();
                    }
                }
            }
        }
    }
    with_stored!(dtype, T => routine!(simd, |operands| run::<T>(operands)))
}

/// The loop that writes its first input to the output, displaced by the second's elements, in order. It `adds` to
/// what is there, or else replaces it.
pub(super) fn scatter(simd: Simd, dtype: DType, adds: bool) -> Loop {
    #[inline(always)]
    unsafe fn run<T: Stored>(operands: &Operands, combine: impl Fn(T, T::Wide) -> T) {
        let Operands { out, inputs: [values, offsets, _], rows, width } = *operands;
        let is_dense = [out.lane, values.lane, offsets.lane]
            == [size_of::<T>(), size_of::<T::Wide>(), 0].map(|it| it as isize);
        for row in 0..rows {
            // SAFETY: the caller's promise, which covers the displaced output.
            unsafe {
                let target =
                    |lane| out.at::<T>(row, lane).wrapping_offset(*offsets.at::<i64>(row, lane) as isize);
                if is_dense {
                    let (target, values) = (target(0), values.at::<T::Wide>(row, 0));
                    (0..width)
                        .for_each(|lane| *target.add(lane) = combine(*target.add(lane), *values.add(lane)));
                } else {
                    (0..width).for_each(|lane| *target(lane) = combine(*target(lane), *values.at(row, lane)));
                }
            }
        }
    }
    macro_rules! adding {
        ($type:ty, $add:expr) => {
            routine!(simd, |operands| run::<$type>(operands, |old, new| <$type>::from_wide($add(
                old.into_wide(),
                new
            ))))
        };
    }
    match dtype {
        _ if !adds => {
            with_stored!(dtype, T => routine!(simd, |operands| run::<T>(operands, |_, new| T::from_wide(new))))
        }
        DType::Bool => adding!(Flag, u32::max),
        DType::U8 | DType::I8 => adding!(u8, i32::wrapping_add),
        DType::U16 | DType::I16 => adding!(u16, i32::wrapping_add),
        DType::U32 => adding!(u32, i64::wrapping_add),
        DType::I32 => adding!(i32, i32::wrapping_add),
        DType::F16 => adding!(f16, std::ops::Add::add),
        DType::BF16 => adding!(bf16, std::ops::Add::add),
        DType::F32 => adding!(f32, std::ops::Add::add),
        DType::F64 => adding!(f64, std::ops::Add::add),
        _ => adding!(u64, u64::wrapping_add),
    }
}
