//! Files that are cut short, altered, too new, or wrong under a right checksum.

use fusegraph::{Device, Error, ErrorKind, Inputs, Options, Program, ProgramFile};
use serde_json::Value;

use crate::{VERSION_1, bytes_of, sampler};

const HEADER: usize = 32;

#[track_caller]
fn refusal(bytes: Vec<u8>, kind: ErrorKind, words: &str) {
    let error = ProgramFile::from_bytes(bytes).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?} lacks {words:?}");
}

/// A file's index and the part that holds its tensors, as `docs/format.md` lays them out.
pub fn split(file: &[u8]) -> (Value, &[u8]) {
    let end = HEADER + u64::from_le_bytes(file[20..28].try_into().unwrap()) as usize;
    (serde_json::from_slice(&file[HEADER..end]).unwrap(), &file[end.next_multiple_of(64)..file.len() - 4])
}

/// A file of these parts, with the right lengths and checksums.
pub fn join(version: u32, index: &Value, data: &[u8]) -> Vec<u8> {
    let index = index.to_string();
    let start = (HEADER + index.len()).next_multiple_of(64);
    let lengths = [start + data.len() + 4, index.len()].map(|length| (length as u64).to_le_bytes());
    let mut file = [b"\x89FGP\r\n\x1a\n", &version.to_le_bytes()[..], lengths.as_flattened()].concat();
    file.extend(crc32fast::hash(&file).to_le_bytes());
    file.extend(index.bytes());
    file.resize(start, 0);
    file.extend(data);
    file.extend(crc32fast::hash(&file).to_le_bytes());
    file
}

#[test]
fn errors_tell_truncated_from_altered_from_too_new() {
    let whole = bytes_of(&sampler::graph(), Options::new());
    for at in 0..whole.len() {
        refusal(whole[..at].to_vec(), ErrorKind::Format, "is truncated");
        let mut altered = whole.clone();
        altered[at] ^= 1 << (at % 8);
        refusal(altered, ErrorKind::Format, "has been altered");
    }
    refusal([&whole[..], &[0]].concat(), ErrorKind::Format, "has been altered");
    refusal(b"\x08\x08\x12".repeat(40), ErrorKind::Format, "not a saved program");
    let (index, data) = split(&whole);
    refusal(join(3, &Value::Null, &[]), ErrorKind::Unsupported, "too new: it is in version 3");
    refusal(join(1, &Value::Null, data), ErrorKind::Format, "is malformed");
    ProgramFile::from_bytes(join(1, &index, data)).unwrap();
    let missing = Program::load("no such file.fgp", &Device::cpu()).unwrap_err();
    assert!(missing.kind() == ErrorKind::Io && missing.to_string().starts_with("no such file.fgp: "));
}

#[test]
fn a_file_past_the_limits_is_refused() {
    let mut header =
        [&VERSION_1[..12], &(1_u64 << 31).to_le_bytes(), &((1_u64 << 30) + 1).to_le_bytes()].concat();
    header.extend(crc32fast::hash(&header).to_le_bytes());
    refusal(header, ErrorKind::Unsupported, "more than 1 GiB");
    let (index, data) = split(VERSION_1);
    for place in ["/tensors/0/shape", "/graph/inputs/0/shape", "/graph/nodes/0/shape"] {
        let mut index = index.clone();
        *index.pointer_mut(place).unwrap() = vec![1; 17].into();
        refusal(join(1, &index, data), ErrorKind::Format, "more than 16 axes");
    }
}

#[cfg(unix)]
#[test]
fn a_stream_is_read_no_further_than_its_header_says() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    // The reader's result, and whether it took all that was written.
    let through_pipe = |bytes: Vec<u8>| {
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| std::fs::write(&pipe, bytes));
            (
                ProgramFile::open(&pipe).map(drop).map_err(|error| error.to_string()),
                writer.join().unwrap().is_ok(),
            )
        })
    };
    assert_eq!(through_pipe(VERSION_1.into()), (Ok(()), true));
    for (start, words) in [(VERSION_1, "has been altered"), (&[], "not a saved program")] {
        let (read, took_all) = through_pipe([start, &vec![0; 4 << 20]].concat());
        assert!(read.as_ref().is_err_and(|error| error.contains(words)) && !took_all, "{read:?}");
    }
}

/// The JSON pointer of each value under `value`.
fn pointers(value: &Value, path: String, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, it)| pointers(it, format!("{path}/{at}"), found))
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, it)| pointers(it, format!("{path}/{key}"), found))
        }
        _ => {}
    }
    found.push(path);
}

/// Files that differ from `file` in one value under `root`: every `stride`th of those that are tried.
pub fn mutants(file: &[u8], root: &str, stride: usize) -> impl Iterator<Item = (String, Vec<u8>)> {
    let ((index, data), mut places) = (split(file), Vec::new());
    pointers(index.pointer(root).unwrap(), root.into(), &mut places);
    let others = |value: &Value| -> Vec<Value> {
        match value {
            Value::Number(number) => {
                let number = number.as_i64().unwrap_or(0);
                [0, number.wrapping_add(1), number.wrapping_sub(1), 1 << 62, i64::MAX, i64::MIN]
                    .map(Value::from)
                    .into()
            }
            Value::String(_) => {
                ["bool", "f16", "u64", "iota", "reshape", "expand", "xor"].map(Value::from).into()
            }
            Value::Array(items) if !items.is_empty() => {
                vec![items[1..].into(), [&items[..], &items[..1]].concat().into()]
            }
            _ => vec![Value::Null, 1.into()],
        }
    };
    let changes = places
        .iter()
        .flat_map(|place| others(index.pointer(place).unwrap()).into_iter().map(|it| (place.clone(), it)));
    let stride = if std::env::var_os("FUSEGRAPH_TEST_EVERY_MUTANT").is_some() { 1 } else { stride };
    changes.collect::<Vec<_>>().into_iter().step_by(stride).map(move |(place, value)| {
        let (name, mut index) = (format!("{place} = {value}"), index.clone());
        *index.pointer_mut(&place).unwrap() = value;
        (name, join(1, &index, data))
    })
}

/// Asserts that `attempt` panics for no mutant, and that it refuses some and takes others.
pub fn survive(
    mutants: impl Iterator<Item = (String, Vec<u8>)>,
    attempt: impl Fn(Vec<u8>) -> Result<(), Error>,
) {
    let (mut panics, mut outcomes) = (Vec::new(), [0, 0]);
    for (name, file) in mutants {
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| attempt(file))) {
            Ok(outcome) => outcomes[usize::from(outcome.is_ok())] += 1,
            Err(_) => panics.push(name),
        }
    }
    assert!(
        panics.is_empty() && !outcomes.contains(&0),
        "{outcomes:?} refused and taken; panics: {panics:#?}"
    );
}

#[test]
fn a_wrong_graph_under_a_right_checksum_is_refused_or_runs() {
    let (file, inputs) =
        (bytes_of(&sampler::graph(), Options::new().dim_range("n", 1..=4)), &sampler::runs()[1]);
    survive(mutants(&file, "", 5), |file| {
        let inputs: Inputs = ["x", "at"].into_iter().zip(inputs).collect();
        Program::load_bytes(file, &Device::cpu())?.session()?.run(inputs).map(drop)
    });
}

#[test]
fn a_plan_that_refers_to_what_is_not_there_is_malformed() {
    let (index, data) = split(VERSION_1);
    let places = [
        "plan/streams",
        "plan/tasks/1/stream",
        "plan/weights/0/tensor",
        "plan/weights/1/packing/offset",
        "plan/weights/1/packing/axes/0/extent",
        "plan/weights/1/packing/axes/0/target_stride",
        "plan/launches/0/pointers/0/buffer",
        "plan/launches/0/variants/0/calls/0/function",
        "plan/launches/0/variants/0/calls/0/arguments/0/pointer",
        "tensors/0",
        "notes/0/launch",
        "code/0/units/0/functions/0",
        "code/0/units/0/ptx",
    ];
    for place in places {
        let mut index = index.clone();
        *index.pointer_mut(&format!("/cuda/0/{place}")).expect(place) = 100_000.into();
        refusal(join(1, &index, data), ErrorKind::Format, "is malformed");
    }
}
