//! The Rust types that tensors hold, and single numbers of any of them.

use fusegraph_codegen::ir::Scalar;
use half::{bf16, f16};

use super::DType;

/// A Rust type that a tensor can hold: `bool`, the 8- to 64-bit integers, `f16`, `bf16`, `f32` and `f64`.
pub trait Element: Sealed + Copy + PartialEq + std::fmt::Debug + Send + Sync + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {
    fn to_number(self) -> Number;
    /// Converts as a cast in a graph does.
    fn from_number(number: Number) -> Self;
}

/// One number, wide enough to hold any element exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

/// Evaluates `$body` with `$T` standing for the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::tensor::with_element!(@each $dtype, $T, $body, Bool: bool, U8: u8, U16: u16, U32: u32, U64: u64,
            I8: i8, I16: i16, I32: i32, I64: i64, F16: half::f16, BF16: half::bf16, F32: f32, F64: f64)
    };
    (@each $dtype:expr, $T:ident, $body:expr, $($variant:ident: $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
            other => unreachable!("{other} has no Rust type"),
        }
    };
}
pub(crate) use with_element;

impl Number {
    pub fn to_f64(self) -> f64 {
        f64::from_number(self)
    }

    /// The order of a sort: NaN is larger than any number, and equal to itself.
    pub fn sort_order(self, other: Self) -> std::cmp::Ordering {
        if let (Self::Integer(a), Self::Integer(b)) = (self, other) {
            return a.cmp(&b);
        }
        let (a, b) = (self.to_f64(), other.to_f64());
        a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
    }

    /// This number after a cast to `dtype`.
    pub fn cast(self, dtype: DType) -> Self {
        with_element!(dtype, T => T::from_number(self).to_number())
    }

    /// Whether `dtype` holds this number, if need be after rounding to a float.
    pub fn fits(self, dtype: DType) -> bool {
        match (self, self.cast(dtype)) {
            (_, Self::Float(_)) => true,
            (Self::Float(value), Self::Integer(cast)) => value.fract() == 0.0 && value as i128 == cast,
            (Self::Integer(value), Self::Integer(cast)) => value == cast,
        }
    }

    /// This number as a constant in a kernel that works on `dtype`.
    pub fn to_scalar(self, dtype: DType) -> Scalar {
        let dtype = dtype.widened();
        let bits = match self.cast(dtype) {
            Self::Float(value) if dtype == DType::F32 => u64::from((value as f32).to_bits()),
            Self::Float(value) => value.to_bits(),
            Self::Integer(value) => value as u64 & (u64::MAX >> (64 - 8 * dtype.size())),
        };
        Scalar { dtype, bits }
    }
}

impl std::fmt::Display for Number {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*; |$value:ident| $to:expr; |$integer:ident| $from_integer:expr; |$float:ident| $from_float:expr) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl Sealed for $type {
            #[inline]
            fn to_number(self) -> Number {
                let $value = self;
                $to
            }

            #[inline]
            fn from_number(number: Number) -> Self {
                match number {
                    Number::Integer($integer) => $from_integer,
                    Number::Float($float) => $from_float,
                }
            }
        }
    )*};
}

elements!(bool: Bool; |x| Number::Integer(x.into()); |x| x != 0; |x| x != 0.0);
elements!(u8: U8, u16: U16, u32: U32, u64: U64, i8: I8, i16: I16, i32: I32, i64: I64;
    |x| Number::Integer(x.into()); |x| x as Self; |x| x as Self);
elements!(f32: F32; |x| Number::Float(x.into()); |x| x as Self; |x| x as Self);
elements!(f64: F64; |x| Number::Float(x); |x| x as Self; |x| x);
elements!(f16: F16, bf16: BF16; |x| Number::Float(x.into()); |x| Self::from_f64(x as f64); |x| Self::from_f64(x));
