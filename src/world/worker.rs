//! The thread that carries out collectives, while the thread that started them goes on computing.
//!
//! Before each, the ranks exchange a *header* that says what they are about to do. A rank that has failed or is ending sends
//! one too. So any disagreement is an error on all ranks at once, and not a hang or a sum of unrelated buffers.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::Collective;
use super::launcher::Launcher;
use super::mpi::Mpi;
use super::nccl::{Communicator, Nccl, UniqueId};
use crate::device::{Memory, cuda::Gpu, threads};
use crate::error::{Error, Result, bail, ensure, error};
use crate::fork;
use crate::tensor::{DType, Tensor, byte_count};

/// How long a collective may take, with the wait for the slowest rank, unless `FUSEGRAPH_TIMEOUT` gives other seconds.
const TIMEOUT: Duration = Duration::from_secs(600);
/// The pause between polls while the cores have other work, or once a wait has lasted `SPIN_TIME`.
const PAUSE: Duration = Duration::from_micros(100);
const SPIN_TIME: Duration = Duration::from_millis(20);
/// The most bytes of a header, which is text.
const HEADER: usize = 96;
const FAILED: &str = "has failed a run";
const ENDING: &str = "is ending";

/// The threads that wait for a collective.
static WAITING: AtomicUsize = AtomicUsize::new(0);
static WORKER: OnceLock<Worker> = OnceLock::new();

pub(super) struct Worker {
    pub rank: usize,
    pub size: usize,
    jobs: mpsc::Sender<Job>,
    /// The process that has the thread, by its [`fork::generation`].
    generation: usize,
}

enum Job {
    Run(Collective, Tensor, Transfer),
    Fail,
    End(Transfer),
}

/// The result of a collective that has been started.
#[derive(Clone, Default)]
pub(crate) struct Transfer(Arc<OnceLock<Result<Tensor>>>);

impl Transfer {
    pub fn ended(result: Result<Tensor>) -> Self {
        Self(Arc::new(result.into()))
    }

    pub fn wait(&self) -> Result<Tensor> {
        WAITING.fetch_add(1, Relaxed);
        let result = self.0.wait().clone();
        WAITING.fetch_sub(1, Relaxed);
        result
    }
}

impl Worker {
    pub fn start(launcher: Launcher) -> Result<&'static Self> {
        let ((jobs, queue), (report, joined)) = (mpsc::channel(), mpsc::channel());
        let work = move || match Link::open(&launcher) {
            Ok(link) => _ = report.send(Ok((link.mpi.rank, link.mpi.size))).map(|()| link.serve(queue)),
            Err(error) => _ = report.send(Err(error)),
        };
        let spawned = thread::Builder::new().name("fusegraph-world".into()).spawn(work);
        spawned.map_err(|why| error!(OutOfMemory, "could not start a thread: {why}").with_source(why))?;
        let (rank, size) =
            joined.recv().map_err(|_| error!(Internal, "the thread of collectives has stopped"))??;
        let worker = WORKER.get_or_init(|| Self { rank, size, jobs, generation: fork::generation() });
        #[cfg(unix)]
        // SAFETY: the handler is a plain function.
        unsafe {
            libc::atexit(end);
        }
        Ok(worker)
    }

    fn send(&self, job: impl FnOnce(Transfer) -> Job) -> Transfer {
        let transfer = Transfer::default();
        match self.generation == fork::generation() && self.jobs.send(job(transfer.clone())).is_ok() {
            true => transfer,
            false => {
                Transfer::ended(Err(error!(Collective, "this process is ending, or is a fork of a rank")))
            }
        }
    }

    pub fn submit(&self, collective: Collective, tensor: Tensor) -> Transfer {
        self.send(|transfer| Job::Run(collective, tensor, transfer))
    }

    pub fn fail(&self) {
        self.send(|_| Job::Fail);
    }
}

/// Waits for all ranks to end. After a failure it exits with 1 and without finalising MPI, so the launcher ends the others.
#[cfg(unix)]
extern "C" fn end() {
    let own = WORKER.get().filter(|worker| worker.generation == fork::generation());
    // The launcher may take the job's status from this rank alone.
    if let Some(Err(error)) = own.map(|worker| worker.send(Job::End).wait()) {
        eprintln!("fusegraph: {error}");
        // SAFETY: it ends the process, which is ending already.
        unsafe { libc::_exit(1) }
    }
}

/// The worker's own state.
struct Link {
    mpi: Mpi,
    communicator: Option<Communicator>,
    timeout: Duration,
}

impl Link {
    fn open(launcher: &Launcher) -> Result<Self> {
        let seconds = std::env::var("FUSEGRAPH_TIMEOUT").ok().map(|text| {
            let timeout = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            timeout.ok_or_else(|| error!(Input, "FUSEGRAPH_TIMEOUT is {text:?}, and not a number of seconds"))
        });
        let link = Self {
            timeout: seconds.transpose()?.unwrap_or(TIMEOUT),
            mpi: Mpi::open(launcher)?,
            communicator: None,
        };

        // Ranks on one machine take its GPUs in turn. Those that may run on the same cores share them.
        let hash = |file: &str, key: &str| {
            let text = std::fs::read_to_string(file).unwrap_or_default();
            rustc_hash::FxBuildHasher.hash_one(text.lines().find(|line| line.starts_with(key)))
        };
        let own = [hash("/proc/sys/kernel/random/boot_id", ""), hash("/proc/self/status", "Cpus_allowed:")];
        let places = link.gather(bytemuck::bytes_of(&own))?;
        let places =
            || places.as_chunks::<16>().0.iter().map(|bytes| bytemuck::pod_read_unaligned::<[u64; 2]>(bytes));
        Gpu::prefer(places().take(link.mpi.rank).filter(|other| other[0] == own[0]).count());
        threads::share_among(places().filter(|other| *other == own).count());
        Ok(link)
    }

    fn serve(mut self, queue: mpsc::Receiver<Job>) {
        let mut failure: Option<Error> = None;
        for job in queue {
            match job {
                Job::Run(collective, tensor, transfer) => {
                    let result = failure.clone().map_or_else(|| self.run(collective, &tensor), Err);
                    failure = result.as_ref().err().cloned();
                    _ = transfer.0.set(result);
                }
                Job::Fail if failure.is_none() => {
                    // The others need only this rank's header. Waiting for theirs would hold up its exit.
                    self.timeout = self.timeout.min(Duration::from_secs(2));
                    _ = self.agree(FAILED);
                    failure = Some(error!(
                        Collective,
                        "this rank has failed a run, so the ranks are no longer in step"
                    ));
                }
                Job::Fail => {}
                Job::End(transfer) => {
                    // Another rank may have long work of its own left. CUDA may have shut down already.
                    self.timeout = Duration::MAX;
                    std::mem::forget(self.communicator.take());
                    let agreed = failure.map_or_else(|| self.agree(ENDING), Err);
                    _ = transfer.0.set(agreed.map(|()| self.mpi.finalize()).map(|()| Tensor::scalar(true)));
                    return;
                }
            }
        }
    }

    fn poll(&self, mut has_ended: impl FnMut() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !has_ended()? {
            let (waited, seconds) = (start.elapsed(), self.timeout.as_secs_f64());
            ensure!(
                waited <= self.timeout,
                Collective,
                "a rank has not answered in {seconds} s; FUSEGRAPH_TIMEOUT sets that limit"
            );
            if WAITING.load(Relaxed) == 0 || waited > SPIN_TIME {
                thread::sleep(PAUSE)
            } else {
                thread::yield_now()
            }
        }
        Ok(())
    }

    /// Each rank's bytes, in order.
    fn gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let source = Tensor::from_bytes(DType::U8, &[bytes.len()], bytes)?;
        self.exchange(Collective::AllGather, &source, self.allocate(Collective::AllGather, &source)?)?
            .to_vec()
    }

    fn agree(&self, header: &str) -> Result<()> {
        let headers = self.gather(&format!("{header:HEADER$.HEADER$}").into_bytes()[..HEADER])?;
        let mut others =
            headers.chunks(HEADER).map(|other| String::from_utf8_lossy(other.trim_ascii_end())).enumerate();
        match others.find(|(_, other)| !header.starts_with(&**other)) {
            Some((rank, other)) => {
                bail!(Collective, "rank {rank} {other}, while rank {} {header}", self.mpi.rank)
            }
            None => Ok(()),
        }
    }

    /// The shape of a collective's result, and memory for it.
    fn allocate(&self, collective: Collective, source: &Tensor) -> Result<(Vec<usize>, Memory)> {
        let mut shape = source.shape().to_vec();
        match collective {
            Collective::AllGather => shape[0] *= self.mpi.size,
            Collective::ReduceScatter => shape[0] /= self.mpi.size,
            _ => {}
        }
        source.device().allocate(byte_count(source.dtype(), &shape)?).map(|memory| (shape, memory))
    }

    fn run(&mut self, collective: Collective, source: &Tensor) -> Result<Tensor> {
        let (gpu, dtype) = (source.device().gpu(), source.dtype());
        // What can fail on one rank alone comes before the header, which then says so.
        let library = gpu.filter(|_| self.communicator.is_none()).map(|_| Nccl::open()).transpose();
        let prepared = library.and_then(|library| Ok((library, self.allocate(collective, source)?)));
        let header = format!(
            "runs {collective:?} on {} of {dtype}{:?}",
            if gpu.is_some() { "a GPU" } else { "the CPU" },
            source.shape()
        );
        let agreed = self.agree(if prepared.is_ok() { &header } else { FAILED });
        let (library, (shape, memory)) = prepared?;
        agreed?;
        let Some(gpu) = gpu.filter(|_| source.elements() > 0 || library.is_some()) else {
            return self.exchange(collective, source, (shape, memory));
        };
        if let Some(library) = library {
            let id = if self.mpi.rank == 0 { library.unique_id()? } else { UniqueId([0; 128]) };
            let id = UniqueId(self.gather(&id.0)?.as_chunks().0[0]);
            self.communicator = Some(library.connect(gpu, id, self.mpi.rank, self.mpi.size)?);
        }
        let (communicator, target) =
            (self.communicator.take().expect("it has been made"), Tensor::from_memory(dtype, &shape, memory));
        // SAFETY: the ranks have agreed on the sizes. After an error the communicator is dropped, which stops it, before the tensors are.
        let ended = unsafe { communicator.start(collective, source, &target) }
            .and_then(|()| self.poll(|| communicator.has_ended()));
        self.communicator = ended.is_ok().then_some(communicator);
        ended.map(|()| target)
    }

    /// A collective on the host.
    fn exchange(
        &self,
        collective: Collective,
        source: &Tensor,
        (shape, mut memory): (Vec<usize>, Memory),
    ) -> Result<Tensor> {
        if let Memory::Host(host) = &mut memory {
            let (bytes, target) = (source.bytes()?, host.bytes_mut());
            if collective == (Collective::Broadcast { root: self.mpi.rank }) {
                target.copy_from_slice(bytes);
            }
            // SAFETY: the ranks have agreed on the sizes, and the buffers are never freed if the request does not end.
            let mut request = unsafe { self.mpi.start(collective, source.dtype(), bytes, target) }?;
            if let Err(error) = self.poll(|| self.mpi.has_ended(&mut request)) {
                std::mem::forget((source.clone(), memory));
                return Err(error);
            }
        }
        Ok(Tensor::from_memory(source.dtype(), &shape, memory))
    }
}
