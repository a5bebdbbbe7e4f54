//! Changes one value of a JSON text. A change of bytes nearly always breaks its syntax.

use fastrand::Rng;
use serde_json::Value;

use crate::other_number;

/// `text` with a few changes, if it is JSON.
pub fn mutate(text: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut root: Value = serde_json::from_slice(text).ok()?;
    for _ in 0..random.usize(1..=2) {
        let mut pointers = Vec::new();
        list(&root, String::new(), &mut pointers);
        let pointer = random.choice(&pointers)?;
        // A value under the same key is of the same kind: another op, type or shape.
        let donors: Vec<_> = pointers.iter().filter(|other| key(other) == key(pointer)).collect();
        let (old, donor) = (root.pointer(pointer)?.clone(), root.pointer(random.choice(donors)?)?.clone());
        let new = match old.clone() {
            _ if random.u8(..4) == 0 => donor,
            Value::Number(number) if random.u8(..16) > 0 => {
                other_number(random, number.as_i64().unwrap_or(0)).into()
            }
            Value::Number(_) => serde_json::json!({"formula": random.usize(..4)}),
            Value::Bool(truth) => (!truth).into(),
            Value::Array(mut items) => {
                let place = random.usize(..=items.len());
                match random.choice(items.clone()) {
                    Some(_) if place < items.len() && random.bool() => drop(items.remove(place)),
                    item => items.insert(place, item.unwrap_or(1.into())),
                }
                items.into()
            }
            _ => donor,
        };
        // Shapes and types have to agree among nodes, so one that changes alone gets little further.
        if random.u8(..4) == 0 {
            for other in pointers.iter().filter(|other| key(other) == key(pointer)) {
                root.pointer_mut(other)
                    .filter(|value| **value == old)
                    .into_iter()
                    .for_each(|value| *value = new.clone());
            }
        } else {
            *root.pointer_mut(pointer)? = new;
        }
    }
    Some(root.to_string().into())
}

/// Adds the pointer of each value under `value`.
fn list(value: &Value, pointer: String, pointers: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            (0..).zip(items).for_each(|(place, item)| list(item, format!("{pointer}/{place}"), pointers))
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, item)| list(item, format!("{pointer}/{key}"), pointers))
        }
        _ => {}
    }
    pointers.push(pointer);
}

/// The last key in a pointer, and whether places in lists come after it.
fn key(pointer: &str) -> (Option<&str>, bool) {
    let to_key = pointer.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '/');
    (to_key.rsplit('/').next(), to_key.len() < pointer.len())
}
