//! Loops that move a tile between a buffer, with any strides and element type, and registers.

use half::{bf16, f16};

use super::copy::CopyFloats;
use super::scalar::{mask, pointwise};
use super::{Loop, Operands};
use crate::DType;
use crate::backend::cpu::simd::Simd;

/// An element as it is in memory.
trait Stored: Copy {
    /// As it is in a register.
    type Wide: Copy + Default;

    fn into_wide(self) -> Self::Wide;
    fn from_wide(wide: Self::Wide) -> Self;
}

/// A `bool` in memory, of which any byte is a valid value.
#[derive(Clone, Copy)]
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
stored!(u8, u16, u32, i8, i16, i32 => i64, |x| x.into(), x as Self);
stored!(f16, bf16 => f32, |x| x.to_f32(), Self::from_f32(x));
stored!(f32, u64 => Self, |x| x, x);

/// Evaluates `$body` with `$T` standing for a [`Stored`] type that can move elements of `$dtype`.
macro_rules! with_stored {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_stored!(@each $dtype, $T, $body, DType::Bool => Flag, DType::U8 => u8, DType::U16 => u16,
            DType::U32 => u32, DType::I8 => i8, DType::I16 => i16, DType::I32 => i32, DType::F16 => f16,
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
    fn rounded<T: Stored<Wide = f32>, R: Stored<Wide = f32>>() -> Loop {
        pointwise!(|x: T| R::from_wide(x.into_wide()).into_wide())
    }
    match (dtype, rounding) {
        (DType::F32, DType::F16) => rounded::<f32, f16>(),
        (DType::F32, DType::BF16) => rounded::<f32, bf16>(),
        (DType::F32, _) => simd.compiled::<CopyFloats>(),
        (DType::BF16, DType::F16) => rounded::<bf16, f16>(),
        (DType::F16, DType::BF16) => rounded::<f16, bf16>(),
        _ => with_stored!(dtype, T => pointwise!(|x: T| x.into_wide())),
    }
}

/// The loop that writes a register as elements of `dtype`.
pub(in crate::backend::cpu) fn write(simd: Simd, dtype: DType) -> Loop {
    match dtype {
        DType::F32 => simd.compiled::<CopyFloats>(),
        _ => with_stored!(dtype, T => pointwise!(|x: <T as Stored>::Wide| T::from_wide(x))),
    }
}

/// The loop that reads its first input, displaced by the second's elements, where the third is set.
pub(super) fn gather(dtype: DType) -> Loop {
    unsafe fn run<T: Stored>(operands: &Operands) {
        let Operands { out, inputs: [source, offsets, guard], rows, width } = *operands;
        let whole_rows = offsets.lane == 0 && guard.lane == 0 && source.lane == size_of::<T>() as isize;
        for row in 0..rows {
            // SAFETY: the caller's promise, which covers the displaced source only where the guard is set.
            unsafe {
                let layout = |lane| {
                    let element =
                        source.at::<T>(row, lane).wrapping_offset(*offsets.at::<i64>(row, lane) as isize);
                    (*guard.at::<u32>(row, lane) != 0).then_some(element)
                };
                let target = std::slice::from_raw_parts_mut(out.at::<T::Wide>(row, 0), width);
                if !whole_rows {
                    for (lane, target) in target.iter_mut().enumerate() {
                        *target = layout(lane).map(|element| (*element).into_wide()).unwrap_or_default();
                    }
                } else if let Some(first) = layout(0) {
                    let source = std::slice::from_raw_parts(first, width);
                    target.iter_mut().zip(source).for_each(|(target, element)| *target = element.into_wide());
                } else {
                    target.fill(T::Wide::default());
                }
            }
        }
    }
    with_stored!(dtype, T => run::<T>)
}

/// The loop that writes its first input to the output, displaced by the second's elements, in order.
pub(super) fn scatter(dtype: DType) -> Loop {
    unsafe fn run<T: Stored>(operands: &Operands) {
        let Operands { out, inputs: [values, offsets, _], rows, width } = *operands;
        for row in 0..rows {
            for lane in 0..width {
                // SAFETY: the caller's promise, which covers the displaced output.
                unsafe {
                    let target =
                        out.at::<T>(row, lane).wrapping_offset(*offsets.at::<i64>(row, lane) as isize);
                    *target = T::from_wide(*values.at(row, lane));
                }
            }
        }
    }
    with_stored!(dtype, T => run::<T>)
}
