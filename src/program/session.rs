//! `Session`: one line of runs with its own state, and runs that go on in the background.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use super::run::States;
use super::values::Given;
use super::{Buffers, Inputs, Outputs, Program};
use crate::device::InFlight;
use crate::error::{Result, ensure, error};
use crate::fork;
use crate::graph::is_optimizers;
use crate::tensor::{DType, Tensor};

/// Runs a [`Program`] again and again, keeping its [state](crate::Graph::state) on the device.
///
/// A run that fails leaves the state as it was, unless its error names states that it was updating in place.
/// Dropping a session waits for the runs that were [submitted](Self::submit) to it.
///
/// ```
/// # use fusegraph::{Device, Graph, Options, Tensor};
/// let graph = Graph::new();
/// let count = graph.state("count", Tensor::scalar(0_i64));
/// graph.assign(count, count + 1);
/// let mut session = graph.compile(&Device::cpu(), Options::new())?.session()?;
/// session.run(())?;
/// session.submit(())?.wait()?;
/// assert_eq!(session.state("count")?.item::<i64>()?, 2);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Debug)]
pub struct Session {
    pub(super) program: Program,
    states: Arc<Mutex<States>>,
    /// Whether the ranks of data-parallel training may differ in their parameters.
    is_changed: bool,
    /// Once a run has been submitted.
    worker: Option<Worker>,
    last: Option<Pending>,
}

// A thread that was left to itself might still be calling the driver while the process shuts that down.
impl Drop for Session {
    fn drop(&mut self) {
        if let Some(Worker { thread, queue, .. }) = self.take_worker() {
            drop(queue);
            // If it panicked, those who waited for its runs have been told.
            _ = thread.join();
        }
    }
}

/// The thread that does submitted runs.
#[derive(Debug)]
struct Worker {
    thread: JoinHandle<()>,
    queue: mpsc::Sender<Job>,
    /// The process that has the thread, by its [`fork::generation`].
    generation: usize,
}

struct Job {
    inputs: Vec<(String, Given<'static>)>,
    pending: Pending,
    _in_flight: InFlight,
}

/// A run that was [submitted](Session::submit). Dropping this does not stop it.
#[derive(Clone, Debug)]
pub struct Pending(Arc<OnceLock<Result<Outputs>>>);

impl Pending {
    /// Whether the run has ended, so that [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.0.get().is_some()
    }

    /// Waits for the run to end.
    pub fn wait(&self) -> Result<Outputs> {
        self.0.wait().clone()
    }
}

// Whoever waits must wake, even if the thread that had the job is gone.
impl Drop for Job {
    fn drop(&mut self) {
        self.pending.0.get_or_init(|| Err(error!(Internal, "the thread of submitted runs has stopped")));
    }
}

fn locked(states: &Mutex<States>) -> MutexGuard<'_, States> {
    states.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Program {
    /// A session whose states have their initial values.
    pub fn session(&self) -> Result<Session> {
        let mut session = Session {
            program: self.clone(),
            states: Arc::default(),
            is_changed: true,
            worker: None,
            last: None,
        };
        session.reset();
        Ok(session)
    }
}

impl Session {
    /// The states, once all submitted runs have ended.
    pub(super) fn settled(&self) -> MutexGuard<'_, States> {
        self.last.iter().for_each(|last| _ = last.0.wait());
        locked(&self.states)
    }

    /// The same, for the user to change.
    pub(super) fn changed(&mut self) -> MutexGuard<'_, States> {
        self.is_changed = true;
        self.settled()
    }

    /// Makes all ranks start from rank 0's parameters.
    fn align_ranks(&mut self) -> Result<()> {
        let is_changed = std::mem::take(&mut self.is_changed);
        if is_changed { self.program.0.broadcast_states(&mut self.settled()) } else { Ok(()) }
    }

    /// Runs the program, and then gives each assigned state its new value.
    pub fn run<'a>(&mut self, inputs: impl Into<Inputs<'a>>) -> Result<Outputs> {
        self.align_ranks()?;
        self.program.0.run(inputs.into(), None, &mut self.settled())
    }

    /// As [`run`](Self::run), with the outputs written into the caller's buffers.
    pub fn run_into<'a>(&mut self, inputs: impl Into<Inputs<'a>>, buffers: Buffers<'_>) -> Result<()> {
        self.align_ranks()?;
        self.program.0.run(inputs.into(), Some(buffers), &mut self.settled()).map(drop)
    }

    /// Runs another program on this session's states, matched by name: evaluation after training, or
    /// decoding after a prefill. States that are new to the session start from their initial values.
    pub fn run_with<'a>(&mut self, program: &Program, inputs: impl Into<Inputs<'a>>) -> Result<Outputs> {
        let (own, other) = (&self.program.0.signature, &program.0.signature);
        let reads = |name: &&Arc<str>| {
            other.states.iter().any(|state| state.output.is_none() && other.ports[state.input].name == **name)
        };
        let is_training = own.assigned().any(|name| is_optimizers(name));
        if program.0.learnt.get().is_none() && is_training {
            own.assigned().find(reads).into_iter().for_each(|name| _ = program.0.learnt.set(name.clone()));
        }
        program.0.run(inputs.into(), None, &mut self.settled())
    }

    /// Queues a run after those submitted before, and returns without waiting for any of them.
    /// The inputs are copied to the device first, while earlier runs go on.
    pub fn submit<'a>(&mut self, inputs: impl Into<Inputs<'a>>) -> Result<Pending> {
        self.align_ranks()?;
        let device = self.program.device();
        let inputs = inputs
            .into()
            .0
            .into_iter()
            .map(|(name, value)| Ok((name.to_owned(), value.owned(name, device)?)));
        let (inputs, pending) = (inputs.collect::<Result<_>>()?, Pending(Arc::default()));
        let job = Job { inputs, pending: pending.clone(), _in_flight: InFlight::new(device) };
        let worker = self.take_worker().map_or_else(|| self.start_worker(), Ok)?;
        // A job that cannot be sent is dropped, which ends it with an error.
        self.worker = worker.queue.send(job).is_ok().then_some(worker);
        Ok(self.last.insert(pending).clone())
    }

    /// The worker, if this process has its thread. A forked child must touch neither that nor its queue.
    fn take_worker(&mut self) -> Option<Worker> {
        std::mem::forget(self.worker.take_if(|worker| worker.generation != fork::generation()));
        self.worker.take()
    }

    fn start_worker(&self) -> Result<Worker> {
        let ((queue, jobs), program, states) =
            (mpsc::channel::<Job>(), self.program.clone(), self.states.clone());
        let work = move || {
            for job in jobs {
                let inputs =
                    Inputs(job.inputs.iter().map(|(name, value)| (name.as_str(), value.clone())).collect());
                job.pending.0.get_or_init(|| program.0.run(inputs, None, &mut locked(&states)));
            }
        };
        let thread = thread::Builder::new().name("fusegraph-session".into()).spawn(work);
        thread
            .map(|thread| Worker { thread, queue, generation: fork::generation() })
            .map_err(|why| error!(OutOfMemory, "could not start a thread: {why}").with_source(why))
    }

    /// A state's present value. Later runs do not change the tensor.
    pub fn state(&self, name: &str) -> Result<Tensor> {
        self.stored(name)?.to_device(self.program.device())
    }

    /// A state as it is held. One that no run has used yet may be on the host, or lazy.
    fn stored(&self, name: &str) -> Result<Tensor> {
        self.settled().get(name).cloned().ok_or_else(|| error!(Input, "there is no state {name:?}"))
    }

    /// Gives a state a value of the same type and shape.
    pub fn set_state(&mut self, name: &str, value: impl Into<Tensor>) -> Result<()> {
        let value = self.fitted(name, &value.into())?;
        self.changed().insert(name.into(), value);
        Ok(())
    }

    pub(super) fn fitted(&self, name: &str, value: &Tensor) -> Result<Tensor> {
        let old = self.stored(name)?;
        let fits = (old.dtype(), old.shape()) == (value.dtype(), value.shape());
        ensure!(fits, Input, "the state {name:?} is {old:?}, and cannot take {value:?}");
        value.to_device(self.program.device())
    }

    /// Shortens each sequence of the [KV cache](crate::KvCache) `name` to at most its length in `lengths`. Zeros empty it.
    pub fn truncate(&mut self, name: &str, lengths: &[usize]) -> Result<()> {
        let old = self.stored(name)?;
        let fits = old.dtype() == DType::I64 && old.shape() == [lengths.len()];
        ensure!(
            fits,
            Input,
            "the state {name:?} is {old:?}, and not the lengths of {} sequences",
            lengths.len()
        );
        let shorter = old
            .to_vec::<i64>()?
            .into_iter()
            .zip(lengths)
            .map(|(old, &new)| old.min(new.try_into().unwrap_or(old)));
        self.set_state(name, Tensor::from_vec(shorter.collect(), [lengths.len()])?)
    }

    /// Puts every state back to its initial value.
    pub fn reset(&mut self) {
        let signature = &self.program.0.signature;
        let initial = signature
            .states
            .iter()
            .map(|state| (signature.ports[state.input].name.clone(), state.initial.clone()));
        let initial = initial.collect();
        *self.changed() = initial;
    }
}
