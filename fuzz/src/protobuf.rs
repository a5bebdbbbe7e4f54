//! Changes one field of a protobuf message. A change of bytes nearly always breaks the lengths around it.

use fastrand::Rng;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use crate::other_number;

/// It ends in a table of the operators.
const MANUAL: &str = include_str!("../../docs/onnx.md");
const FLOATS: [f32; 10] = [0.0, -1.0, 0.5, 1.0, 1.5, 2.0, 1e-30, 1e30, f32::INFINITY, f32::NAN];
const MAX_DEPTH: usize = 24;

#[derive(Clone)]
struct Field {
    tag: u32,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Number(i64),
    Float(f32),
    Bytes(Vec<u8>),
    /// Any bytes that can be read as a message, unless they are text.
    Message(Vec<Field>),
}

/// `bytes` with a few changes, if they are a message.
pub fn mutate(bytes: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut message = parse(bytes, 0)?;
    for _ in 0..random.usize(1..=2) {
        let mut paths = Vec::new();
        list(&message, &mut Vec::new(), &mut paths);
        let path = random.choice(&paths)?;
        // A field with the same tag is likely to be of the same kind: another name, shape or attribute.
        let tag = field(&mut message, path).tag;
        let donors: Vec<_> = paths.iter().filter(|other| field(&mut message, other).tag == tag).collect();
        let donor = field(&mut message, random.choice(donors)?).clone();
        let (siblings, place) = siblings(&mut message, path);
        match random.u8(..10) {
            0 => drop(siblings.remove(place)),
            1 | 2 => siblings.insert(place, donor),
            3 | 4 => siblings[place] = donor,
            _ => change(&mut siblings[place].value, random),
        }
    }
    Some(encode(&message))
}

fn change(value: &mut Value, random: &mut Rng) {
    match value {
        Value::Number(number) => *number = other_number(random, *number),
        Value::Float(float) => *float = FLOATS[random.usize(..FLOATS.len())],
        Value::Bytes(bytes) if bytes.first().is_some_and(u8::is_ascii_uppercase) => {
            let rows = MANUAL.lines().rev().take_while(|line| line.starts_with("| "));
            let names: Vec<&str> = rows.filter_map(|row| row.split(' ').nth(1)).collect();
            *bytes = names[random.usize(..names.len())].into();
        }
        Value::Bytes(bytes) if bytes.len() >= 8 && random.bool() => {
            let place = random.usize(..bytes.len() / 8) * 8;
            bytes[place..][..8].copy_from_slice(&other_number(random, 0).to_le_bytes());
        }
        Value::Bytes(bytes) => {
            let (length, room) = (bytes.len(), bytes.len() + 8);
            bytes.resize(room, 0);
            let length = libfuzzer_sys::fuzzer_mutate(bytes, length, room);
            bytes.truncate(length);
        }
        Value::Message(fields) => {
            // An axis that has a size gets a name in its place, and so on.
            let value = if random.bool() {
                Value::Bytes(b"n".into())
            } else {
                Value::Number(other_number(random, 0))
            };
            fields.truncate(random.usize(..=fields.len() * 2));
            fields.push(Field { tag: if random.bool() { 2 } else { random.u32(1..22) }, value });
        }
    }
}

fn parse(mut bytes: &[u8], depth: usize) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (tag, wire_type) = decode_key(&mut bytes).ok()?;
        let value = match wire_type {
            WireType::Varint => Value::Number(decode_varint(&mut bytes).ok()? as i64),
            WireType::ThirtyTwoBit => {
                Value::Float(f32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?))
            }
            WireType::LengthDelimited => {
                let length = decode_varint(&mut bytes).ok()? as usize;
                let contents = bytes.split_off(..length)?;
                let may_nest = depth < MAX_DEPTH && !contents.iter().all(u8::is_ascii_graphic);
                let nested = may_nest.then(|| parse(contents, depth + 1)).flatten();
                nested.map_or_else(|| Value::Bytes(contents.into()), Value::Message)
            }
            _ => return None,
        };
        fields.push(Field { tag, value });
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for Field { tag, value } in fields {
        let (wire_type, number, contents) = match value {
            Value::Number(number) => (WireType::Varint, Some(*number as u64), Vec::new()),
            Value::Float(float) => (WireType::ThirtyTwoBit, None, float.to_le_bytes().into()),
            Value::Bytes(contents) => {
                (WireType::LengthDelimited, Some(contents.len() as u64), contents.clone())
            }
            Value::Message(fields) => {
                let contents = encode(fields);
                (WireType::LengthDelimited, Some(contents.len() as u64), contents)
            }
        };
        encode_key(*tag, wire_type, &mut bytes);
        number.into_iter().for_each(|number| encode_varint(number, &mut bytes));
        bytes.extend(contents);
    }
    bytes
}

/// Adds the path of each field at any depth: its place in each message on the way down.
fn list(fields: &[Field], path: &mut Vec<usize>, paths: &mut Vec<Vec<usize>>) {
    for (place, field) in fields.iter().enumerate() {
        path.push(place);
        paths.push(path.clone());
        if let Value::Message(fields) = &field.value {
            list(fields, path, paths);
        }
        path.pop();
    }
}

/// The message that holds the field at `path`, and that field's place in it.
fn siblings<'a>(fields: &'a mut Vec<Field>, path: &[usize]) -> (&'a mut Vec<Field>, usize) {
    if let [place] = *path {
        return (fields, place);
    }
    let Value::Message(inner) = &mut fields[path[0]].value else {
        unreachable!("a path leads through messages")
    };
    siblings(inner, &path[1..])
}

fn field<'a>(fields: &'a mut Vec<Field>, path: &[usize]) -> &'a Field {
    let (siblings, place) = siblings(fields, path);
    &siblings[place]
}
