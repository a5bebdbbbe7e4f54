//! Integer and bit arithmetic, and logic on predicates.

use super::convert::integer_value;
use super::decoder::{CARRY, Decoder, SINK};
use super::pure;
use crate::fault::Result;
use crate::machine::Operation;
use crate::machine::warp::each_lane;
use crate::ptx::{Class, Type};

/// Evaluates `$body` with `$own` as the Rust type of `$element`, and `$double` as one twice as wide.
macro_rules! with_integer {
    ($decoder:ident, $element:expr, |$own:ident, $double:ident| $body:expr) => {
        with_integer!(@arms $decoder, $element, $own, $double, $body,
            (false, 16) u16 u32, (true, 16) i16 i32, (false, 32) u32 u64,
            (true, 32) i32 i64, (false, 64) u64 u128, (true, 64) i64 i128)
    };
    (@arms $decoder:ident, $element:expr, $own:ident, $double:ident, $body:expr,
        $($pattern:tt $narrow:ident $wide:ident),*) => {
        match ($element.class == Class::Signed, $element.bits) {
            $($pattern => {
                type $own = $narrow;
                type $double = $wide;
                $body
            })*
            _ => $decoder.unknown(),
        }
    };
}

pub fn arithmetic(decoder: &mut Decoder, element: Type) -> Result<Operation> {
    let opcode = decoder.opcode;
    if element.class == Class::Predicate {
        return match opcode {
            "and" => decoder.binary(|a: bool, b: bool| a & b),
            "or" => decoder.binary(|a: bool, b: bool| a | b),
            "xor" => decoder.binary(|a: bool, b: bool| a ^ b),
            "not" => decoder.unary(|a: bool| !a),
            _ => decoder.unknown(),
        };
    }
    let part = decoder.choice(&["lo", "hi", "wide"]);
    if matches!(opcode, "addc" | "subc" | "madc") || decoder.modifiers.contains(&"cc") {
        return with_carry(decoder, element, part);
    }
    if part == Some("wide") {
        return widening(decoder, element);
    }
    if (element.class, element.bits) == (Class::Signed, 32) && decoder.flag("relu") {
        return match opcode {
            "min" => decoder.binary(|a: i32, b: i32| a.min(b).max(0)),
            "max" => decoder.binary(|a: i32, b: i32| a.max(b).max(0)),
            _ => decoder.unknown(),
        };
    }
    if let ("mul24", Some(part)) = (opcode, part) {
        let (factor, shift) = (Type { bits: 24, ..element }, if part == "hi" { 16 } else { 0 });
        return decoder.scalar(2, move |[a, b, ..]| factor.extend(a).wrapping_mul(factor.extend(b)) >> shift);
    }
    with_integer!(decoder, element, |Own, Double| {
        let high = |a: Own, b: Own| ((Double::from(a) * Double::from(b)) >> Own::BITS) as Own;
        match (opcode, part) {
            ("add", None) => decoder.binary(Own::wrapping_add),
            ("sub", None) => decoder.binary(Own::wrapping_sub),
            ("mul", Some("lo")) => decoder.binary(Own::wrapping_mul),
            ("mul", Some("hi")) => decoder.binary(high),
            ("mad", Some("lo")) => decoder.ternary(|a: Own, b, c: Own| a.wrapping_mul(b).wrapping_add(c)),
            ("mad", Some("hi")) => decoder.ternary(move |a, b, c: Own| high(a, b).wrapping_add(c)),
            // Division by zero does not trap on a GPU; it gives all ones.
            ("div", None) => decoder.binary(|a: Own, b: Own| if b == 0 { !0 } else { a.wrapping_div(b) }),
            ("rem", None) => decoder.binary(|a: Own, b: Own| if b == 0 { !0 } else { a.wrapping_rem(b) }),
            ("min", None) => decoder.binary(<Own as Ord>::min),
            ("max", None) => decoder.binary(<Own as Ord>::max),
            ("neg", None) => decoder.unary(Own::wrapping_neg),
            ("abs", None) => decoder.unary(|a: Own| a.abs_diff(0) as Own),
            ("and", None) => decoder.binary(|a: Own, b: Own| a & b),
            ("or", None) => decoder.binary(|a: Own, b: Own| a | b),
            ("xor", None) => decoder.binary(|a: Own, b: Own| a ^ b),
            ("not", None) => decoder.unary(|a: Own| !a),
            ("shl", None) => decoder.binary(Own::unbounded_shl),
            ("shr", None) => decoder.binary(Own::unbounded_shr),
            (_, None) => bit_fields(decoder, element),
            _ => decoder.unknown(),
        }
    })
}

/// `dp4a` sums four products of bytes. `dp2a` sums two, of 16-bit halves and the low or the high two bytes.
pub fn dot_product(decoder: &mut Decoder) -> Result<Operation> {
    let (count, first) = match (decoder.opcode, decoder.choice(&["lo", "hi"])) {
        ("dp4a", None) => (4, 0),
        ("dp2a", Some(half)) => (2, if half == "hi" { 2 } else { 0 }),
        _ => return decoder.unknown(),
    };
    let (left, right) =
        (Type { bits: 32 / count, ..decoder.take_type()? }, Type { bits: 8, ..decoder.take_type()? });
    decoder.scalar(3, move |[a, b, c, _]| {
        let product =
            |at| left.extend(a >> (at * left.bits)).wrapping_mul(right.extend(b >> (8 * (first + at))));
        (0..count).map(product).fold(c, u64::wrapping_add)
    })
}

fn widening(decoder: &mut Decoder, element: Type) -> Result<Operation> {
    macro_rules! widening {
        ($own:ty, $double:ty) => {{
            let product = |a: $own, b: $own| <$double>::from(a) * <$double>::from(b);
            match decoder.opcode {
                "mul" => decoder.binary(product),
                "mad" => decoder.ternary(move |a, b, c: $double| product(a, b).wrapping_add(c)),
                _ => decoder.unknown(),
            }
        }};
    }
    match (element.class, element.bits) {
        (Class::Unsigned, 16) => widening!(u16, u32),
        (Class::Signed, 16) => widening!(i16, i32),
        (Class::Unsigned, 32) => widening!(u32, u64),
        (Class::Signed, 32) => widening!(i32, i64),
        _ => decoder.unknown(),
    }
}

/// The instructions of multi-word arithmetic, which read or write the carry flag.
fn with_carry(decoder: &mut Decoder, element: Type, part: Option<&str>) -> Result<Operation> {
    let carry_in = if decoder.opcode.ends_with('c') { CARRY } else { decoder.constant(0) };
    let carry_out = if decoder.flag("cc") { CARRY } else { SINK };
    let (result, a, b) = (decoder.destination(0)?, decoder.source(1)?, decoder.source(2)?);
    let (subtracts, product) = match (decoder.opcode.trim_end_matches('c'), part) {
        ("add", None) => (false, None),
        ("sub", None) => (true, None),
        ("mad", Some("lo")) => (false, Some((0, decoder.source(3)?))),
        ("mad", Some("hi")) => (false, Some((element.bits, decoder.source(3)?))),
        _ => return decoder.unknown(),
    };
    let unsigned = Type { class: Class::Unsigned, ..element };
    pure(move |warp, mask| {
        let (mut a, mut b, carry) = (a.get(warp), b.get(warp), warp.get::<bool>(carry_in));
        if let Some((shift, addend)) = product {
            let factor = |bits| integer_value(element, bits);
            a = each_lane(|lane| (factor(a[lane]).wrapping_mul(factor(b[lane])) >> shift) as u64);
            b = addend.get(warp);
        }
        let sums = each_lane(|lane| {
            let (a, b) = (i128::from(unsigned.extend(a[lane])), i128::from(unsigned.extend(b[lane])));
            if subtracts { a - b - i128::from(carry[lane]) } else { a + b + i128::from(carry[lane]) }
        });
        result.set(warp, mask, each_lane(|lane| sums[lane] as u64));
        warp.set(carry_out, mask, each_lane(|lane| sums[lane] >> element.bits != 0));
    })
}

fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

fn bit_fields(decoder: &mut Decoder, element: Type) -> Result<Operation> {
    let (bits, is_signed) = (element.bits, element.class == Class::Signed);
    match decoder.opcode {
        "popc" => decoder.scalar(1, move |[a, ..]| element.extend(a).count_ones().into()),
        "clz" => decoder.scalar(1, move |[a, ..]| (element.extend(a).leading_zeros() + bits - 64).into()),
        "brev" => decoder.scalar(1, move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        "cnot" => decoder.scalar(1, move |[a, ..]| (element.extend(a) == 0).into()),
        "bfind" => {
            let gives_shift = decoder.flag("shiftamt");
            decoder.scalar(1, move |[a, ..]| {
                let a = element.extend(a);
                let top = if is_signed && (a as i64) < 0 { !a } else { a }.checked_ilog2();
                top.map_or(u32::MAX, |top| if gives_shift { bits - 1 - top } else { top }).into()
            })
        }
        "bfe" => decoder.scalar(3, move |[a, start, length, _]| {
            let (a, start, length) = (element.extend(a), start as u32 & 0xff, length as u32 & 0xff);
            let shifted =
                if is_signed { (a as i64).unbounded_shr(start) as u64 } else { a.unbounded_shr(start) };
            if length == 0 { 0 } else { Type { bits: length.min(64), ..element }.extend(shifted) }
        }),
        "bfi" => decoder.scalar(4, |[field, base, start, length]| {
            let start = start as u32 & 0xff;
            let place = low_bits(length as u32 & 0xff).unbounded_shl(start);
            base & !place | field.unbounded_shl(start) & place
        }),
        "szext" | "bmsk" => {
            let Some(mode) = decoder.choice(&["wrap", "clamp"]) else { return decoder.unknown() };
            let (wraps, is_mask) = (mode == "wrap", decoder.opcode == "bmsk");
            let count = move |bits: u64| if wraps { bits as u32 % 32 } else { (bits as u32).min(32) };
            decoder.scalar(2, move |[a, length, ..]| match count(length) {
                0 => 0,
                length if is_mask => low_bits(length) << count(a),
                length => Type { bits: length, ..element }.extend(a),
            })
        }
        "shf" => {
            let (Some(direction), Some(mode)) =
                (decoder.choice(&["l", "r"]), decoder.choice(&["wrap", "clamp"]))
            else {
                return decoder.unknown();
            };
            let (is_left, wraps) = (direction == "l", mode == "wrap");
            decoder.ternary(move |low: u32, high, shift: u32| {
                let both = u64::from(high) << 32 | u64::from(low);
                let shift = if wraps { shift % 32 } else { shift.min(32) };
                (both >> if is_left { 32 - shift } else { shift }) as u32
            })
        }
        "prmt" => decoder.ternary(|low: u32, high, selectors: u32| {
            let both = u64::from(high) << 32 | u64::from(low);
            (0..4).fold(0, |result, place| {
                let selector = selectors >> (4 * place);
                let byte = (both >> (8 * (selector & 7))) as i8;
                result | u32::from(if selector & 8 == 0 { byte } else { byte >> 7 } as u8) << (8 * place)
            })
        }),
        "lop3" => decoder.scalar(4, |[a, b, c, table]| {
            let pick = |value: u64, is_set: u64| if is_set != 0 { value } else { !value };
            let rows = (0..8).filter(|row| table >> row & 1 != 0);
            rows.fold(0, |result, row| result | pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1))
        }),
        "sad" => decoder.scalar(3, move |[a, b, c, _]| {
            let value = |bits| integer_value(element, bits);
            c.wrapping_add(value(a).abs_diff(value(b)) as u64)
        }),
        _ => decoder.unknown(),
    }
}
