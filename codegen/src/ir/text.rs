//! The IR as text, for logs and snapshot tests: `i` is an axis, `v` a value, `b` a buffer and `p` a parameter.

use std::fmt::{Debug, Display, Formatter, Result};

use super::{Access, Atom, Index, Kernel, Scalar, Size, Store, Value};
use crate::DType;

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        writeln!(f, "{:?}", self.kind)?;
        for (number, axis) in self.axes.iter().enumerate() {
            writeln!(f, "  for i{number} < {:?}: {:?}", axis.extent, axis.role)?;
        }
        for (number, buffer) in self.buffers.iter().enumerate() {
            writeln!(f, "  b{number}: {}{}", buffer.dtype, if buffer.packable { ", packable" } else { "" })?;
        }
        for (number, inst) in self.body.iter().enumerate() {
            writeln!(f, "  v{number} = {:?}", inst.op)?;
        }
        self.stores.iter().try_for_each(|Store { target, value, per_row }| {
            writeln!(f, "  {target:?} = {value:?}{}", if *per_row { ", once per row" } else { "" })
        })
    }
}

impl Debug for Size {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Fixed(value) => write!(f, "{value}"),
            Self::Param(number) => write!(f, "p{number}"),
        }
    }
}

impl Debug for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "v{}", self.0)
    }
}

impl Debug for Scalar {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self.dtype {
            DType::F32 => write!(f, "{:?}", f32::from_bits(self.bits as u32)),
            dtype => write!(f, "{dtype} {:#x}", self.bits),
        }
    }
}

impl<S: Debug> Debug for Index<S> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{:?}", self.offset)?;
        self.terms.iter().try_for_each(|(atom, stride)| match atom {
            Atom::Axis(axis) => write!(f, " + {stride:?}*i{axis}"),
            Atom::Value(value) => write!(f, " + {stride:?}*{value:?}"),
        })
    }
}

impl<S: Debug> Debug for Access<S> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "b{}[{:?}]", self.buffer, self.index)
    }
}
