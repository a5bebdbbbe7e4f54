//! Floating-point arithmetic. The approximate instructions give the correctly rounded result.

use super::decoder::Decoder;
use super::number::{Format, Real, Rounding};
use crate::fault::Result;
use crate::machine::Operation;
use crate::ptx::Type;

/// The modifiers that shape a floating-point result.
#[derive(Clone, Copy)]
pub struct Finish {
    pub format: Format,
    pub rounding: Rounding,
    pub flushes: bool,
    saturates: bool,
    rectifies: bool,
    stays_finite: bool,
}

impl Finish {
    pub fn take(decoder: &mut Decoder, element: Type) -> Self {
        Self {
            format: Format::of(element),
            rounding: decoder.take(Rounding::parse).unwrap_or(Rounding::NearestEven),
            flushes: decoder.flag("ftz"),
            saturates: decoder.flag("sat"),
            rectifies: decoder.flag("relu"),
            stays_finite: decoder.flag("satfinite"),
        }
    }

    /// Whether the result is just what the host's arithmetic gives.
    pub fn is_plain(self) -> bool {
        self.rounding == Rounding::NearestEven
            && !(self.flushes || self.saturates || self.rectifies || self.stays_finite)
    }

    pub fn flushing_singles_only(self) -> Self {
        Self { flushes: self.flushes && self.format == Format::Single, ..self }
    }

    #[inline(always)]
    pub fn read(self, format: Format, bits: u64) -> f64 {
        if self.flushes { format.flush(format.decode(bits)) } else { format.decode(bits) }
    }

    pub fn write(self, real: Real) -> u64 {
        let mut value = self.format.round(real, self.rounding);
        if self.flushes {
            value = self.format.flush(value);
        }
        if self.saturates {
            value = if value > 0.0 { value.min(1.0) } else { 0.0 };
        }
        if self.rectifies && value <= 0.0 {
            value = 0.0;
        }
        if self.stays_finite {
            value = value.clamp(-self.format.largest(), self.format.largest());
        }
        self.format.encode(value)
    }
}

/// The smaller number, with -0 below +0. A NaN loses unless it `propagates`.
#[inline(always)]
fn minimum(a: f64, b: f64, propagates: bool) -> f64 {
    match (a.is_nan(), b.is_nan()) {
        (true, _) | (_, true) if propagates => f64::NAN,
        (_, true) => a,
        _ if a < b || a == b && a.is_sign_negative() => a,
        _ => b,
    }
}

pub fn arithmetic(decoder: &mut Decoder, element: Type) -> Result<Operation> {
    if decoder.opcode == "testp" {
        return classify(decoder, Format::of(element));
    }
    let finish = Finish::take(decoder, element);
    decoder.choice(&["approx", "full"]);
    let propagates = matches!(decoder.opcode, "min" | "max") && decoder.flag("NaN");

    if matches!(decoder.opcode, "min" | "max") && decoder.operand_count() == 4 {
        let sign = if decoder.opcode == "min" { 1.0 } else { -1.0 };
        return decoder.scalar(3, move |[a, b, c, _]| {
            let [a, b, c] = [a, b, c].map(|bits| sign * finish.read(finish.format, bits));
            finish.write((sign * minimum(minimum(a, b, propagates), c, propagates)).into())
        });
    }

    // The common instructions, as vector code.
    macro_rules! native {
        ($float:ty) => {
            match decoder.opcode {
                "add" => return decoder.binary(|a: $float, b: $float| a + b),
                "sub" => return decoder.binary(|a: $float, b: $float| a - b),
                "mul" => return decoder.binary(|a: $float, b: $float| a * b),
                "div" => return decoder.binary(|a: $float, b: $float| a / b),
                "fma" | "mad" => return decoder.ternary(<$float>::mul_add),
                "neg" => return decoder.unary(|a: $float| -a),
                "abs" => return decoder.unary(<$float>::abs),
                "min" => {
                    return decoder
                        .binary(move |a: $float, b: $float| minimum(a as _, b as _, propagates) as $float)
                }
                "max" => {
                    return decoder
                        .binary(move |a: $float, b: $float| -minimum(-a as _, -b as _, propagates) as $float)
                }
                _ => {}
            }
        };
    }
    match finish.format {
        Format::Single if finish.is_plain() => native!(f32),
        Format::Double if finish.is_plain() => native!(f64),
        _ => {}
    }

    let (count, function): (usize, fn(f64, f64, f64) -> Real) = match (decoder.opcode, propagates) {
        ("add", _) => (2, |a, b, _| Real::sum(a, b)),
        ("sub", _) => (2, |a, b, _| Real::sum(a, -b)),
        ("mul", _) => (2, |a, b, _| Real::product(a, b)),
        ("div", _) => (2, |a, b, _| Real::quotient(a, b)),
        ("fma" | "mad", _) => (3, Real::fused),
        ("neg", _) => (1, |a, _, _| (-a).into()),
        ("abs", _) => (1, |a, _, _| a.abs().into()),
        ("min", false) => (2, |a, b, _| minimum(a, b, false).into()),
        ("min", true) => (2, |a, b, _| minimum(a, b, true).into()),
        ("max", false) => (2, |a, b, _| (-minimum(-a, -b, false)).into()),
        ("max", true) => (2, |a, b, _| (-minimum(-a, -b, true)).into()),
        ("copysign", _) => (2, |sign, magnitude, _| magnitude.copysign(sign).into()),
        ("rcp", _) => (1, |a, _, _| Real::quotient(1.0, a)),
        ("sqrt", _) => (1, |a, _, _| Real::root(a)),
        ("rsqrt", _) => (1, |a, _, _| a.sqrt().recip().into()),
        ("ex2", _) => (1, |a, _, _| a.exp2().into()),
        ("lg2", _) => (1, |a, _, _| a.log2().into()),
        ("sin", _) => (1, |a, _, _| a.sin().into()),
        ("cos", _) => (1, |a, _, _| a.cos().into()),
        ("tanh", _) => (1, |a, _, _| a.tanh().into()),
        _ => return decoder.unknown(),
    };
    decoder.scalar(count, move |[a, b, c, _]| {
        let part = |shift: u32| {
            let read = |bits: u64| finish.read(finish.format, bits >> shift);
            finish.write(function(read(a), read(b), read(c))) << shift
        };
        if element.paired { part(0) | part(16) } else { part(0) }
    })
}

fn classify(decoder: &mut Decoder, format: Format) -> Result<Operation> {
    let test: fn(Format, f64) -> bool = match decoder.take(Some) {
        Some("finite") => |_, value| value.is_finite(),
        Some("infinite") => |_, value| value.is_infinite(),
        Some("number") => |_, value| !value.is_nan(),
        Some("notanumber") => |_, value| value.is_nan(),
        Some("normal") => |format, value| value.is_finite() && format.flush(value) == value,
        Some("subnormal") => |format, value| value.is_finite() && format.flush(value) != value,
        _ => return decoder.unknown(),
    };
    decoder.scalar(1, move |[bits, ..]| test(format, format.decode(bits)).into())
}
