//! Moves, packing and conversions.

use super::decoder::{Decoder, SINK};
use super::float::Finish;
use super::number::{Format, Real, Rounding};
use super::{effect, pure};
use crate::fault::{Result, ensure};
use crate::machine::Operation;
use crate::machine::warp::each_lane;
use crate::ptx::body::Operand;
use crate::ptx::{Class, Type};

/// The integer that the low bits stand for.
pub fn integer_value(element: Type, bits: u64) -> i128 {
    let extended = element.extend(bits);
    if element.class == Class::Signed { (extended as i64).into() } else { extended.into() }
}

/// The nearest integer that a type holds.
fn saturate(element: Type, value: i128) -> u64 {
    let lowest = if element.class == Class::Signed { -1 << (element.bits - 1) } else { 0 };
    value.clamp(lowest, lowest + (1 << element.bits) - 1) as u64
}

pub fn mov(decoder: &mut Decoder) -> Result<Operation> {
    let element = decoder.take_type()?;
    let (results, sources) = (decoder.items(0)?, decoder.items(1)?);
    if matches!(sources, [Operand::Special("%globaltimer")]) {
        let result = decoder.destination(0)?;
        return effect(move |warp, block, mask| {
            result.set(warp, mask, [block.nanoseconds; 32]);
            Ok(())
        });
    }
    let is_plain =
        decoder.source(1).is_ok() && decoder.destination(0).is_ok_and(|slot| slot.register != SINK);
    match element {
        Type { bits: 64, .. } if is_plain => return decoder.unary(|a: u64| a),
        _ if is_plain => return decoder.unary(|a: u32| a),
        _ => {}
    }
    let is_even = |count: usize| matches!(count, 1 | 2 | 4) && element.bytes() >= count;
    ensure!(is_even(results.len()) && is_even(sources.len()), InvalidPtx, "the parts do not fill the whole");
    let width = |count: usize| 8 * element.bytes() / count;
    let (result_width, source_width) = (width(results.len()), width(sources.len()));
    let results = results.iter().map(|item| decoder.writable(item)).collect::<Result<Vec<_>>>()?;
    let sources = sources.iter().map(|item| decoder.readable(item)).collect::<Result<Vec<_>>>()?;
    pure(move |warp, mask| {
        let mut whole = [0; 32];
        for (place, source) in sources.iter().enumerate() {
            let part = source.get(warp);
            whole = each_lane(|lane| {
                whole[lane] | (part[lane] & !0 >> (64 - source_width)) << (place * source_width)
            });
        }
        for (place, result) in results.iter().enumerate() {
            result.set(warp, mask, each_lane(|lane| whole[lane] >> (place * result_width)));
        }
    })
}

pub fn convert(decoder: &mut Decoder) -> Result<Operation> {
    let (to, from) = (decoder.take_type()?, decoder.take_type()?);
    if !to.is_float() && !from.is_float() {
        return between_integers(decoder, to, from);
    }
    if [to, from].iter().any(|element| matches!(element.class, Class::BrainFloat | Class::TensorFloat)) {
        decoder.require_target(80)?;
    }
    let integral = decoder.take(|word| Rounding::parse(word.strip_suffix('i')?));
    let (finish, source) = (Finish::take(decoder, to), Format::of(from));
    if finish.is_plain() && integral.is_none() && to.is_float() && finish.format == Format::Single {
        match (from.class, from.bits) {
            (Class::Float, 16) => return decoder.unary(|a: u32| Format::Half.to_single(a)),
            (Class::BrainFloat, _) => return decoder.unary(|a: u32| Format::Brain.to_single(a)),
            (Class::Signed, 32) => return decoder.unary(|a: i32| a as f32),
            _ => {}
        }
    }

    // In a conversion, `.ftz` applies to single precision alone.
    let read = move |bits: u64| {
        let value = if source == Format::Single { finish.read(source, bits) } else { source.decode(bits) };
        integral.map_or(value, |rounding| rounding.to_integer(value))
    };
    let write = move |real| Finish::write(finish.flushing_singles_only(), real);
    match (to.is_float(), from.is_float()) {
        (true, true) if to.paired => {
            decoder.scalar(2, move |[a, b, ..]| write(read(a).into()) << 16 | write(read(b).into()))
        }
        (true, true) => decoder.scalar(1, move |[a, ..]| write(read(a).into())),
        (true, false) => decoder.scalar(1, move |[a, ..]| {
            let exact = integer_value(from, a);
            write(Real { nearest: exact as f64, residue: (exact - exact as f64 as i128) as f64 })
        }),
        _ if integral.is_none() => decoder.unknown(),
        _ => decoder.scalar(1, move |[a, ..]| match read(a) {
            // A NaN gives zero, except that with a 64-bit side it gives the top bit alone.
            value if value.is_nan() && (to.bits == 64 || from.bits == 64) => to.extend(1 << (to.bits - 1)),
            value => saturate(to, value as i128),
        }),
    }
}

fn between_integers(decoder: &mut Decoder, to: Type, from: Type) -> Result<Operation> {
    if decoder.flag("sat") {
        return decoder.scalar(1, move |[a, ..]| saturate(to, integer_value(from, a)));
    }
    let (result, source) = (decoder.destination(0)?, decoder.source(1)?);
    pure(move |warp, mask| {
        let values = source.get(warp);
        result.set(warp, mask, each_lane(|lane| to.extend(from.extend(values[lane]))));
    })
}
