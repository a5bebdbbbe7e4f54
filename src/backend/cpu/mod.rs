//! The CPU back end: fused kernels on SIMD loops and all cores, with no code generated at run time.
//!
//! Compiling packs the weights. The first run at each set of sizes *binds* the plan: every kernel
//! picks its tiling and becomes a [`Runnable`]. Later runs only work out pointers.

mod attention;
mod bound;
mod caches;
mod context;
mod contract;
mod loops;
mod nest;
mod simd;
mod tied;
mod tile;
mod tiling;
mod weights;

use std::sync::Arc;

use fusegraph_codegen::ir::Kernel;
use smallvec::SmallVec;

use self::bound::Bound;
use self::caches::Caches;
use self::context::{Context, Fault, Needs, Runnable, Scratch};
use self::simd::Simd;
use self::weights::{Requests, Weight};
use super::binding::KEPT_BINDINGS;
use super::formula::Formulas;
use super::plan::RunPlan;
use super::recent::Recent;
use super::{Destination, Executable, Stopwatch, index_out_of_range};
use crate::device::{HostMemory, Memory, threads};
use crate::error::{Result, bail};
use crate::fork::Mutex;
use crate::fuse::Launch;
use crate::schedule::Plan;
use crate::tensor::{Location, ShapeEnv, Sizes};

/// The options that concern this back end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    /// The most threads that work on one run. By default, as many as the process may keep busy.
    pub threads: Option<usize>,
    /// Whether 3x3 convs may trade multiplications for additions, and a little accuracy.
    pub winograd: bool,
}

/// What kernels are tiled for.
#[derive(Clone, Copy)]
struct Machine {
    simd: Simd,
    caches: Caches,
    threads: usize,
    winograd: bool,
}

pub(crate) fn compile(
    mut scheduled: Plan,
    Settings { threads, winograd }: Settings,
) -> Result<Box<dyn Executable>> {
    let _stage = tracing::info_span!("packing weights").entered();
    let threads = threads.unwrap_or_else(threads::available).clamp(1, threads::MAX_THREADS);
    let machine = Machine { simd: Simd::chosen()?, caches: Caches::get(), threads, winograd };
    let mut requests = Requests::new(tied::read_packed(&mut scheduled.work, machine));
    let (mut formulas, work) = (Formulas::new(ShapeEnv::default()), &scheduled.work);
    let plan = RunPlan::new(&scheduled, &mut formulas, |launch, place, tensor| {
        requests.add(work, &work.launches[launch], place, tensor, machine)
    });
    // Only the requests hold the constants now, so each can be freed once it is packed.
    drop(scheduled.work.buffers);
    Ok(Box::new(CpuProgram {
        plan: RunPlan { formulas: formulas.finish(), ..plan },
        kernels: scheduled.work.kernels,
        launches: scheduled.work.launches,
        weights: requests.make(threads)?,
        machine,
        bound: Mutex::default(),
        workspaces: Mutex::default(),
    }))
}

struct CpuProgram {
    plan: RunPlan,
    kernels: Vec<Kernel>,
    launches: Vec<Launch>,
    weights: Vec<Weight>,
    machine: Machine,
    bound: Mutex<Recent<Arc<Bound>, KEPT_BINDINGS>>,
    /// Those that no run is using.
    workspaces: Mutex<Vec<HostMemory>>,
}

impl CpuProgram {
    fn bound(&self, sizes: &Sizes) -> Result<Arc<Bound>> {
        if let Some(bound) = self.bound.lock().get(sizes) {
            return Ok(bound.clone());
        }
        let latest = self.bound.lock().latest().cloned();
        let bound = Arc::new(Bound::new(self, sizes, latest.as_deref())?);
        self.bound.lock().insert(sizes, bound.clone());
        Ok(bound)
    }
}

impl Executable for CpuProgram {
    fn run(
        &self,
        sizes: &Sizes,
        inputs: &[Location<'_>],
        outputs: &mut [Destination<'_>],
        stopwatch: Option<&Stopwatch>,
    ) -> Result<()> {
        let bound = self.bound(sizes)?;
        let mut addresses = SmallVec::<[*mut u8; 16]>::new();
        for input in inputs {
            let Location::Host(bytes) = input else { bail!(Internal, "a CPU program's input is on a GPU") };
            addresses.push(bytes.as_ptr().cast_mut());
        }
        for output in outputs {
            addresses.push(match output {
                Destination::Host(bytes) => bytes.as_mut_ptr(),
                Destination::Device(Memory::Host(memory)) => memory.bytes_mut().as_mut_ptr(),
                Destination::Device(_) => bail!(Internal, "a CPU program's output is on a GPU"),
            });
        }
        let idle =
            self.workspaces.lock().pop().filter(|memory| memory.bytes().len() >= bound.workspace_bytes());
        let mut workspace = idle.map_or_else(|| HostMemory::allocate(bound.workspace_bytes()), Ok)?;
        let (inputs, outputs) = addresses.split_at(inputs.len());
        // SAFETY: the caller has checked the inputs, the outputs and the graph's guards against these
        // sizes. The workspace is as large as the bound plan asks, and its constants and weights belong to `self`.
        let result = unsafe { bound.run(self, inputs, outputs, workspace.bytes_mut(), stopwatch) };
        self.workspaces.lock().push(workspace);
        result.or_else(|Fault { launch, site, index }| {
            let lookup = &self.launches[launch].notes.lookups[site];
            Err(index_out_of_range(lookup.origin.as_ref(), index, sizes.eval(lookup.size)?))
        })
    }
}
