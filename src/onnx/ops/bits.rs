//! Operators on the bits of numbers: `BitCast`, `Pack` and `Unpack`.

use super::{Operator, one};
use crate::error::{Result, bail, ensure, error};
use crate::graph::Node;
use crate::graph::mantissa_bits;
use crate::onnx::call::Call;
use crate::tensor::{DType, Dim, Tensor};

pub const OPERATORS: &[Operator] = &[
    one("BitCast", "to=type", bit_cast),
    one("Pack", "axis bits group_size output_type=2|12 radix", pack),
    one("Unpack", "axis bits group_size radix", unpack),
];

fn bit_cast<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let x = call.input(0)?;
    let dtype = call.element_type("to")?.ok_or_else(|| error!(Format, "the attribute to is missing"))?;
    ensure!(dtype.size() == x.dtype().size(), Graph, "{x:?} and {dtype} differ in width");
    if dtype == x.dtype() {
        return Ok(x);
    }
    let bits =
        if x.dtype().is_float() { Layout::of(x.dtype()).encode(x.rounded()?.cast(DType::F64)) } else { x };
    Ok(if dtype.is_float() { Layout::of(dtype).decode(bits.cast(DType::U64)) } else { bits }.cast(dtype))
}

/// The widths of a float's fields. No primitive reinterprets bits, so they are worked out by exact arithmetic
/// between `F64` and `U64`.
#[derive(Clone, Copy)]
struct Layout {
    exponent: i32,
    mantissa: i32,
}

impl Layout {
    fn of(dtype: DType) -> Self {
        Self { exponent: 8 * dtype.size() as i32 - 1 - mantissa_bits(dtype), mantissa: mantissa_bits(dtype) }
    }

    fn sign(self) -> u64 {
        1 << (self.exponent + self.mantissa)
    }

    fn infinity(self) -> u64 {
        self.sign() - (1 << self.mantissa)
    }

    fn smallest_normal(self) -> f64 {
        libm::ldexp(1.0, 2 - (1 << (self.exponent - 1)))
    }

    /// A binary search finds how often the smallest normal number can be doubled within `x`. The significand's
    /// leading 1, which a subnormal number lacks, then carries into the exponent.
    fn encode(self, x: Node<'_>) -> Node<'_> {
        let (graph, magnitude) = (x.graph(), x.abs());
        let (mut power, mut bits) =
            (graph.full(DType::F64, (), self.smallest_normal()), graph.full(DType::U64, (), 0));
        for bit in (0..self.exponent).rev() {
            let larger = doubled(power, 1 << bit);
            let fits = larger.less_equal(magnitude);
            (power, bits) =
                (fits.select(larger, power), fits.select(bits + (1_u64 << (bit + self.mantissa)), bits));
        }
        let finite = bits + doubled(magnitude / power, self.mantissa).cast(DType::U64);
        let bits = magnitude.equal(f64::INFINITY).select(self.infinity(), finite);
        let bits = x.is_nan().select(self.infinity() | 1 << (self.mantissa - 1), bits);
        (x.less(0) | (1 / x).less(0)).select(bits | self.sign(), bits)
    }

    fn decode(self, bits: Node<'_>) -> Node<'_> {
        let unsigned = bits & (self.sign() - 1);
        let doublings = (unsigned >> self.mantissa).maximum(1) - 1;
        let smallest = bits.graph().full(DType::F64, (), self.smallest_normal());
        let power = (0..self.exponent).fold(smallest, |power, bit| {
            (doublings & (1 << bit)).equal(0).select(power, doubled(power, 1 << bit))
        });
        let significand = doubled((unsigned - (doublings << self.mantissa)).cast(DType::F64), -self.mantissa);
        // The exponent of all ones overflows the result's type to infinity.
        let magnitude = unsigned.greater(self.infinity()).select(f64::NAN, significand * power);
        (bits & self.sign()).equal(0).select(magnitude, -magnitude)
    }
}

/// `x * 2^times`, in two steps because 2^1024 is no `f64`.
fn doubled(x: Node<'_>, times: i32) -> Node<'_> {
    x * libm::ldexp(1.0, times / 2) * libm::ldexp(1.0, times - times / 2)
}

/// Numbers of `count` digits in base `radix`, the least significant first.
#[derive(Clone, Copy)]
struct Digits {
    radix: u64,
    count: u32,
}

impl Digits {
    fn bits(count: u32) -> Self {
        Self { radix: 2, count }
    }

    /// A group of codes, and the bits that it is stored in.
    fn of_group(call: &Call<'_, '_, '_>) -> Result<[Self; 2]> {
        let given =
            ["bits", "radix", "group_size"].map(|name| call.node.attribute(name).map(|it| it.integer));
        let (radix, count) = match given {
            [Some(bits @ 1..=8), None, None] => (1 << bits, 1),
            [None, Some(radix @ 2..=256), Some(count @ 1..64)] => (radix, count as u32),
            _ => bail!(Graph, "it takes 1 to 8 bits, or a radix from 2 to 256 and a group_size below 64"),
        };
        let values = radix.checked_pow(count).ok_or_else(|| error!(Graph, "{radix}^{count} is too large"))?;
        Ok([Self { radix: radix as u64, count }, Self::bits((values - 1).ilog2() + 1)])
    }

    fn place_values(self) -> Result<Tensor> {
        Tensor::from_vec((0..self.count).map(|place| self.radix.pow(place)).collect(), [self.count as usize])
    }

    /// How many numbers hold this many digits.
    fn numbers_for(self, digits: Dim) -> Dim {
        (digits + (self.count as usize - 1)) / self.count as usize
    }

    /// The numbers that the digits along the last axis make, with zeros to fill the last.
    fn join(self, digits: Node<'_>) -> Result<Node<'_>> {
        let (numbers, count) = (self.numbers_for(digits.dim(-1)), self.count as usize);
        let shape = [&digits.shape().with(digits.axis(-1)?, numbers)[..], &[count.into()]].concat();
        Ok((digits.pad(-1, 0, numbers * count - digits.dim(-1), 0).reshape(shape) * self.place_values()?)
            .sum(-1))
    }

    /// The digits of the numbers along the last axis.
    fn split(self, numbers: Node<'_>) -> Result<Node<'_>> {
        Ok((numbers.unsqueeze(-1) / self.place_values()? % self.radix).flatten(-2))
    }
}

fn pack<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let (x, axis, [codes, bits]) = (call.input(0)?, call.axis(-1), Digits::of_group(call)?);
    ensure!(x.dtype() == DType::U8, Graph, "it takes u8, not {x:?}");
    let word = call.element_type("output_type")?.unwrap_or(DType::U8);
    let stream = bits.split(codes.join(x.transpose(axis, -1).cast(DType::U64))?)?;
    Ok(Digits::bits(8 * word.size() as u32).join(stream)?.cast(word).transpose(axis, -1))
}

fn unpack<'g>(call: &Call<'_, '_, 'g>) -> Result<Node<'g>> {
    let ([x, count], axis, [codes, bits]) = (call.first_inputs()?, call.axis(-1), Digits::of_group(call)?);
    ensure!(matches!(x.dtype(), DType::U8 | DType::U32), Graph, "it takes u8 or u32, not {x:?}");
    let (count, word) = (call.size(count)?, Digits::bits(8 * x.dtype().size() as u32));
    let used = codes.numbers_for(count) * bits.count as usize;
    let message = || format!("{x:?} does not hold {count} codes along axis {axis}");
    call.graph().require(Dim::ZERO, count, message)?;
    call.graph().require_equal(x.dim(axis), word.numbers_for(used), message)?;
    let stream = word.split(x.transpose(axis, -1).cast(DType::U64))?.slice(-1, ..used);
    Ok(codes.split(bits.join(stream)?)?.slice(-1, ..count).cast(DType::U8).transpose(axis, -1))
}
