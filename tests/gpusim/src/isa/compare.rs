//! Comparisons and selection.

use super::convert::integer_value;
use super::decoder::{Decoder, Slot};
use super::number::Format;
use super::pure;
use crate::fault::Result;
use crate::machine::Operation;
use crate::machine::warp::{Value, each_lane};
use crate::ptx::{Class, Type};

/// The outcomes for which a comparison is true.
#[derive(Clone, Copy)]
struct Relation {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Relation {
    fn parse(word: &str) -> Option<Self> {
        let ordered = word.strip_suffix('u').unwrap_or(word);
        let (less, equal, greater) = match ordered {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" | "lo" => (true, false, false),
            "le" | "ls" => (true, true, false),
            "gt" | "hi" => (false, false, true),
            "ge" | "hs" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered: ordered != word || word == "nan" })
    }

    #[inline(always)]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        less & self.less
            | equal & self.equal
            | greater & self.greater
            | !(less | equal | greater) & self.unordered
    }

    fn vectorised<T: Value + PartialOrd>(self, decoder: &mut Decoder) -> Result<Operation> {
        decoder.binary(move |a: T, b: T| self.holds(a, b))
    }
}

pub fn compare(decoder: &mut Decoder) -> Result<Operation> {
    let Some(relation) = decoder.take(Relation::parse) else { return decoder.unknown() };
    let truth = match decoder.opcode {
        "set" => match decoder.take_type()? {
            result if result.paired => return decoder.unknown(),
            result if result.is_float() => Format::of(result).encode(1.0),
            _ => u64::MAX,
        },
        _ => 1,
    };
    let (element, flushes, logic) =
        (decoder.take_type()?, decoder.flag("ftz"), decoder.choice(&["and", "or", "xor"]));
    if truth == 1 && !flushes && logic.is_none() && decoder.items(0)?.len() == 1 {
        match (element.class, element.bits) {
            (Class::Float, 32) => return relation.vectorised::<f32>(decoder),
            (Class::Signed, 32) => return relation.vectorised::<i32>(decoder),
            (Class::Signed, 64) => return relation.vectorised::<i64>(decoder),
            (Class::Unsigned | Class::Bits, 32) => return relation.vectorised::<u32>(decoder),
            (Class::Unsigned | Class::Bits, 64) => return relation.vectorised::<u64>(decoder),
            _ => {}
        }
    }

    let holds = move |a: u64, b: u64| {
        let format = Format::of(element);
        let real = |bits| if flushes { format.flush(format.decode(bits)) } else { format.decode(bits) };
        let integer = |bits| integer_value(element, bits);
        if element.is_float() {
            relation.holds(real(a), real(b))
        } else {
            relation.holds(integer(a), integer(b))
        }
    };
    let combine: fn(bool, bool) -> bool = match logic {
        Some("and") => |a, b| a & b,
        Some("or") => |a, b| a | b,
        _ => |a, b| a ^ b,
    };
    let (other, flip) = if logic.is_some() { decoder.predicate(3)? } else { (decoder.constant(0), 0) };
    let ([first, second], a, b) = (decoder.destination_pair()?, decoder.source(1)?, decoder.source(2)?);
    pure(move |warp, mask| {
        let (a, b, other) = (a.get(warp), b.get(warp), warp.truth(other) ^ flip);
        let lower = each_lane(|lane| holds(a[lane], b[lane]));
        // The second destination takes the upper halves' outcome, or else the opposite one.
        let upper =
            each_lane(|lane| if element.paired { holds(a[lane] >> 16, b[lane] >> 16) } else { !lower[lane] });
        for (register, outcomes) in [(first, lower), (second, upper)] {
            let results =
                each_lane(|lane| truth * u64::from(combine(outcomes[lane], other >> lane & 1 != 0)));
            Slot { register, is_wide: false }.set(warp, mask, results);
        }
    })
}

pub fn select(decoder: &mut Decoder) -> Result<Operation> {
    match decoder.take_type()? {
        Type { bits: 64, .. } => decoder.ternary(|a: u64, b, first: bool| if first { a } else { b }),
        _ => decoder.ternary(|a: u32, b, first: bool| if first { a } else { b }),
    }
}
