//! Reads a saved program, and runs it on the CPU if it is small.
//!
//! An input that starts with `{` is an index, a zero byte and the data. It is framed with the right lengths
//! and checksums, so that it reaches the decoder. Any other input is a whole file.

#![no_main]

use fusegraph::{Device, ProgramFile};
use fusegraph_fuzz::{attempt, file, json, run_if_small};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

/// The index, and the zero byte with the data.
fn split(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()))
}

/// As `docs/format.md` lays a file out.
fn framed(bytes: &[u8]) -> Vec<u8> {
    let (index, rest) = split(bytes);
    let (start, data) = ((32 + index.len()).next_multiple_of(64), rest.get(1..).unwrap_or_default());
    let lengths = [start + data.len() + 4, index.len()].map(|length| (length as u64).to_le_bytes());
    let mut file = [b"\x89FGP\r\n\x1a\n\x01\0\0\0", lengths.as_flattened()].concat();
    file.extend(crc32fast::hash(&file).to_le_bytes());
    file.extend(index);
    file.resize(start, 0);
    file.extend(data);
    file.extend(crc32fast::hash(&file).to_le_bytes());
    file
}

fuzz_target!(|bytes: &[u8]| {
    let whole = if bytes.starts_with(b"{") { framed(bytes) } else { bytes.to_vec() };
    let read = || match bytes.len().is_multiple_of(2) {
        true => ProgramFile::open(file("program.fgp", &whole)),
        false => ProgramFile::from_bytes(whole),
    };
    if let Some(saved) = attempt(read) {
        run_if_small(saved.graph(), || saved.load(&Device::cpu(), saved.options().threads(1)));
    }
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, room: usize, seed: u32| {
    let (random, (index, rest)) = (&mut fastrand::Rng::with_seed(seed.into()), split(&bytes[..length]));
    let changed = (random.u8(..8) > 0).then(|| json::mutate(index, random)).flatten();
    let changed = changed.map(|index| [&index, rest].concat()).filter(|changed| changed.len() <= room);
    let Some(changed) = changed else { return fuzzer_mutate(bytes, length, room) };
    bytes[..changed.len()].copy_from_slice(&changed);
    changed.len()
});
