//! What the fuzz targets share: the verdict on a read, and a run of whatever was read.
//!
//! A target fails on a panic, on an error that blames fusegraph or the memory, and on a huge allocation.
//! libFuzzer itself looks out for hangs and for the memory of the whole process.

pub mod json;
pub mod protobuf;

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::PathBuf;
use std::sync::LazyLock;

use fusegraph::{Device, ErrorKind, Graph, Inputs, Port, Program, Result, Tensor};
use tempfile::TempDir;

/// The most that the tensors may take together, and that any other allocation may. No input has 64 KiB.
const HUGE: usize = 256 << 20;
/// The largest number in a graph that is run, and the most elements of each of its values.
const SMALL: u64 = 2048;
/// What each named size is in a run.
const NAMED_SIZE: usize = 3;

/// Numbers at which arithmetic on sizes goes wrong.
const EDGES: [i64; 10] = [16, 17, 255, 1 << 16, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 59, 1 << 62, i64::MAX];

/// Without a sanitizer, libFuzzer does not see allocations.
struct Wary;

#[global_allocator]
static ALLOCATOR: Wary = Wary;

// SAFETY: it is the system's allocator, but for refusing some requests, as any allocator may.
unsafe impl GlobalAlloc for Wary {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        if layout.size() > HUGE { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Writes a file in a folder of this process's own.
pub fn file(name: &str, bytes: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
    let path = FOLDER.path().join(name);
    // Some file systems wait for the disk when a file is written over.
    _ = std::fs::remove_file(&path);
    std::fs::write(&path, bytes).unwrap();
    path
}

/// What `step` gives, unless it fails in a way that a bad file accounts for.
pub fn attempt<T>(step: impl FnOnce() -> Result<T>) -> Option<T> {
    Device::cpu().set_pool_limit(Some(HUGE));
    let is_fault = |kind| matches!(kind, ErrorKind::Internal | ErrorKind::OutOfMemory);
    step().inspect_err(|error| assert!(!is_fault(error.kind()), "{error:?}")).ok()
}

/// Runs the program that `compile` makes of `graph`, if it is small: a large one rightly takes time and memory.
pub fn run_if_small(graph: &Graph, compile: impl FnOnce() -> Result<Program>) {
    let listing = format!("{graph:?}");
    if listing.lines().count() > 400 || !listing.lines().all(is_small) {
        return;
    }
    attempt(|| {
        let program = compile()?;
        let values: Vec<_> =
            program.inputs().iter().filter_map(|port| Some((port.name(), example(port)?))).collect();
        program.session()?.run(values.iter().map(|(name, value)| (*name, value)).collect::<Inputs>())
    });
}

/// Judges a line of a graph's listing, such as `%3: f32[2, (n + 1)] = Scan { scan: 0, steps: n, .. } [1, 2]`.
fn is_small(line: &str) -> bool {
    // The product of all numbers and names is at least what any sizes written with them come to, or nearly.
    let bound = |text: &str| {
        let words = text.split(|letter: char| " ,()*+-/".contains(letter)).filter(|word| !word.is_empty());
        words.map(|word| word.parse().unwrap_or(NAMED_SIZE as u64).max(1)).fold(1, u64::saturating_mul)
    };
    let between = |start: &str, end: &str| Some(line.split_once(start)?.1.rsplit_once(end)?.0);
    let is_node = line.starts_with('%');
    let sizes = [between("[", "] = "), between("steps: ", ", carries").or(Some(""))];
    line.starts_with("output ")
        || is_node && sizes.iter().all(|text| text.is_some_and(|text| bound(text) <= SMALL))
}

/// Zeros and ones, which are also positions in range.
fn example(port: &Port) -> Option<Tensor> {
    let shape: Vec<usize> =
        port.shape().iter().map(|size| size.known().map_or(NAMED_SIZE, |size| size as usize)).collect();
    let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
    let elements = (0..count.filter(|&count| count as u64 <= SMALL)?).map(|place| place as u8 % 2).collect();
    Tensor::from_vec(elements, shape).and_then(|tensor| tensor.cast(port.dtype())).ok()
}

/// A number to put in place of `old`.
fn other_number(random: &mut fastrand::Rng, old: i64) -> i64 {
    let edge = EDGES[random.usize(..EDGES.len())];
    match random.u8(..8) {
        0 => edge,
        1 => -edge - random.i64(0..=1),
        2 => random.i64(0..32),
        3 | 4 => old.wrapping_add(random.i64(-2..=2)),
        _ => random.i64(-3..=5),
    }
}
