//! The elements of a tensor of any type, exactly and without a copy.

use std::fmt;

use fusegraph::half::{bf16, f16};
use fusegraph::{DType, Element, Tensor};

use crate::Result;

#[derive(Clone, Copy)]
pub enum Number {
    Bool(bool),
    Integer(i128),
    /// A float of up to 32 bits, which prints shorter than its `f64` would.
    Single(f32),
    Double(f64),
}

type Numbers<'a> = Box<dyn Iterator<Item = Number> + 'a>;

/// The elements of a tensor on the host.
pub fn of(tensor: &Tensor) -> Result<Numbers<'_>> {
    fn each<T: Element + Into<W>, W: 'static>(tensor: &Tensor, wrap: fn(W) -> Number) -> Result<Numbers<'_>> {
        Ok(Box::new(tensor.as_slice::<T>()?.iter().map(move |&element| wrap(element.into()))))
    }
    match tensor.dtype() {
        DType::Bool => each::<bool, _>(tensor, Number::Bool),
        DType::U8 => each::<u8, _>(tensor, Number::Integer),
        DType::U16 => each::<u16, _>(tensor, Number::Integer),
        DType::U32 => each::<u32, _>(tensor, Number::Integer),
        DType::U64 => each::<u64, _>(tensor, Number::Integer),
        DType::I8 => each::<i8, _>(tensor, Number::Integer),
        DType::I16 => each::<i16, _>(tensor, Number::Integer),
        DType::I32 => each::<i32, _>(tensor, Number::Integer),
        DType::I64 => each::<i64, _>(tensor, Number::Integer),
        DType::F16 => each::<f16, _>(tensor, Number::Single),
        DType::BF16 => each::<bf16, _>(tensor, Number::Single),
        DType::F32 => each::<f32, _>(tensor, Number::Single),
        _ => each::<f64, _>(tensor, Number::Double),
    }
}

impl Number {
    /// The nearest `f64`.
    pub fn float(self) -> f64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Integer(value) => value as f64,
            Self::Single(value) => value.into(),
            Self::Double(value) => value,
        }
    }

    /// Its value, if that is whole. One past the range of `i128` saturates, and so fits no element type.
    pub fn integer(self) -> Option<i128> {
        match self {
            Self::Integer(value) => Some(value),
            _ => Some(self.float()).filter(|value| value.fract() == 0.0).map(|value| value as i128),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Single(value) => write!(f, "{value:?}"),
            Self::Double(value) => write!(f, "{value:?}"),
        }
    }
}
