//! A stand-in for NCCL between the simulated GPUs of several processes, which meet in a temporary folder.
//!
//! It holds callers to NCCL's documented rules: one GPU for each rank, the communicator's GPU current at each call, and the
//! same calls in the same order on all ranks. Its copies go on the caller's stream, so [`order`](super::order) sees any
//! race with other streams, and memory is checked as for any copy.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use super::Handle;
use crate::fault::Status;

unsafe extern "C" {
    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, size: usize, stream: Handle) -> Status;
    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, size: usize, stream: Handle) -> Status;
    safe fn cuStreamSynchronize(stream: Handle) -> Status;
    safe fn cuCtxGetDevice(device: &mut MaybeUninit<i32>) -> Status;
}

/// `ncclInvalidUsage`.
const INVALID_USAGE: i32 = 5;
const PATIENCE: Duration = Duration::from_secs(120);

/// It holds the name of the folder.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

struct Communicator {
    folder: PathBuf,
    rank: usize,
    size: usize,
    device: i32,
    calls: usize,
}

type Outcome<T = ()> = Result<T, String>;

fn code(outcome: Outcome) -> i32 {
    outcome.inspect_err(|why| eprintln!("gpusim: NCCL: {why}")).map_or(INVALID_USAGE, |()| 0)
}

fn require(condition: bool, rule: &str) -> Outcome {
    condition.then_some(()).ok_or_else(|| rule.to_owned())
}

fn current_device() -> Outcome<i32> {
    let mut device = MaybeUninit::new(0);
    require(cuCtxGetDevice(&mut device) == Status::Success, "no context is current")?;
    // SAFETY: it was made with a value.
    Ok(unsafe { device.assume_init() })
}

impl Communicator {
    /// Every rank's bytes for the next call, which all must describe alike.
    fn exchange(&mut self, call: &str, bytes: &[u8]) -> Outcome<Vec<Vec<u8>>> {
        self.calls += 1;
        let (path, start) =
            (|rank: usize| self.folder.join(format!("{}.{rank}", self.calls)), Instant::now());
        let partial = path(self.rank).with_extension(format!("partial{}", self.rank));
        let written = std::fs::write(&partial, [call.as_bytes(), b"\n", bytes].concat());
        written.and_then(|()| std::fs::rename(partial, path(self.rank))).map_err(|why| why.to_string())?;
        let read = |rank| loop {
            if let Ok(contents) = std::fs::read(path(rank)) {
                let payload = contents.strip_prefix(format!("{call}\n").as_bytes());
                return payload.map(<[u8]>::to_vec).ok_or(format!("rank {rank}'s call is not {call}"));
            }
            require(start.elapsed() < PATIENCE, "a rank has not made the call")?;
            std::thread::sleep(Duration::from_micros(200));
        };
        (0..self.size).map(read).collect()
    }

    /// Sends `bytes` from `source`, and writes to `target` what `combine` makes of all ranks' bytes.
    fn collective(
        &mut self,
        call: &str,
        [source, target]: [u64; 2],
        bytes: usize,
        stream: Handle,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Vec<u8>,
    ) -> Outcome {
        require(current_device()? == self.device, "the communicator's GPU is not current")?;
        let (mut own, is_done) = (vec![0_u8; bytes], |status| {
            status == Status::Success && cuStreamSynchronize(stream) == Status::Success
        });
        // SAFETY: the host's buffer has that many bytes, and the simulator checks the GPU's.
        let status = unsafe { cuMemcpyDtoHAsync_v2(own.as_mut_ptr() as u64, source, bytes, stream) };
        require(is_done(status), "the source cannot be read")?;
        let result = combine(self.exchange(&format!("{call} of {bytes} bytes"), &own)?);
        // SAFETY: as above.
        let status = unsafe { cuMemcpyHtoDAsync_v2(target, result.as_ptr() as u64, result.len(), stream) };
        require(is_done(status), "the target cannot be written")
    }
}

/// The bytes of an `ncclDataType_t`.
fn size_of_type(kind: i32) -> usize {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2][kind as usize]
}

fn sum(parts: Vec<Vec<u8>>, kind: i32, op: i32) -> Vec<u8> {
    macro_rules! sum {
        ($T:ty) => {{
            let element = |part: &Vec<u8>, at: usize| <$T>::from_ne_bytes(part.as_chunks().0[at]);
            let total = |at| parts.iter().map(|part| element(part, at)).sum::<$T>().to_ne_bytes();
            (0..parts[0].len() / size_of::<$T>()).flat_map(total).collect()
        }};
    }
    match (op, kind) {
        (0, 4) => sum!(i64),
        (0, 7) => sum!(f32),
        (0, 8) => sum!(f64),
        _ => unimplemented!("NCCL's reduction {op} of the type {kind}"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> i32 {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    id.0.copy_from_slice(format!("{:128}", format!("gpusim-nccl-{}-{time}", std::process::id())).as_bytes());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(
    handle: &mut MaybeUninit<Box<Communicator>>,
    size: i32,
    id: UniqueId,
    rank: i32,
) -> i32 {
    code(current_device().and_then(|device| {
        let folder = std::env::temp_dir().join(String::from_utf8_lossy(&id.0).trim_end());
        std::fs::create_dir_all(&folder).map_err(|why| why.to_string())?;
        let mut communicator =
            Communicator { folder, rank: rank as usize, size: size as usize, device, calls: 0 };
        let devices = communicator.exchange(&format!("init of {size} ranks"), &device.to_ne_bytes())?;
        require(
            devices.iter().filter(|other| **other == device.to_ne_bytes()).count() == 1,
            "two ranks have one GPU",
        )?;
        handle.write(communicator.into());
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    kind: i32,
    op: i32,
    own: &mut Communicator,
    stream: Handle,
) -> i32 {
    code(own.collective("all-reduce", [from, to], count * size_of_type(kind), stream, |parts| {
        sum(parts, kind, op)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduceScatter(
    from: u64,
    to: u64,
    count: usize,
    kind: i32,
    op: i32,
    own: &mut Communicator,
    stream: Handle,
) -> i32 {
    let (share, rank) = (count * size_of_type(kind), own.rank);
    code(own.collective("reduce-scatter", [from, to], share * own.size, stream, |parts| {
        sum(parts, kind, op)[rank * share..][..share].into()
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    kind: i32,
    own: &mut Communicator,
    stream: Handle,
) -> i32 {
    code(own.collective("all-gather", [from, to], count * size_of_type(kind), stream, |parts| parts.concat()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    count: usize,
    kind: i32,
    root: i32,
    own: &mut Communicator,
    stream: Handle,
) -> i32 {
    let call = format!("broadcast from {root}");
    code(own.collective(&call, [from, to], count * size_of_type(kind), stream, |mut parts| {
        parts.swap_remove(root as usize)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(_: &mut Communicator, error: &mut i32) -> i32 {
    *error = 0;
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(_: Box<Communicator>) -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_: i32) -> *const c_char {
    c"invalid usage".as_ptr()
}
