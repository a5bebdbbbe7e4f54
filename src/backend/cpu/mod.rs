//! The CPU back end: fused kernels on SIMD loops and all cores, with no code generated at run time.
//!
//! Compiling packs the weights. The first run at each set of sizes *binds* the plan: every kernel
//! picks its tiling and becomes a [`Runnable`]. Later runs only work out pointers.

mod attention;
mod bound;
mod caches;
mod context;
mod contract;
mod nest;
mod simd;
mod tile;
mod weights;

use std::sync::Arc;

use smallvec::SmallVec;

use self::bound::Bound;
use self::caches::Caches;
use self::context::{Context, Fault, Needs, Runnable, Scratch};
use self::simd::Simd;
use self::weights::Weights;
use super::{Destination, Executable, Stopwatch, index_out_of_range};
use crate::device::{HostMemory, Memory, threads};
use crate::error::{Result, bail};
use crate::fork::Mutex;
use crate::schedule::Plan;
use crate::tensor::{Location, Sizes};

/// How many sets of sizes stay bound.
const BOUND_PLANS: usize = 64;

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
}

pub(crate) fn compile(mut plan: Plan, options: Settings) -> Result<Box<dyn Executable>> {
    let _stage = tracing::info_span!("packing weights").entered();
    let threads = options.threads.unwrap_or_else(threads::available).clamp(1, threads::MOST);
    let machine = Machine { simd: Simd::chosen()?, caches: Caches::get(), threads };
    let weights = Weights::take(&mut plan.work, machine, options.winograd)?;
    Ok(Box::new(CpuProgram { plan, weights, machine, bound: Mutex::default(), workspaces: Mutex::default() }))
}

struct CpuProgram {
    plan: Plan,
    weights: Weights,
    machine: Machine,
    /// The most recently used is last.
    bound: Mutex<Vec<(Sizes, Arc<Bound>)>>,
    /// Those that no run is using.
    workspaces: Mutex<Vec<HostMemory>>,
}

impl CpuProgram {
    fn bound(&self, sizes: &Sizes) -> Result<Arc<Bound>> {
        let mut cache = self.bound.lock();
        if let Some(found) = cache.iter().rposition(|(other, _)| other == sizes) {
            let bound = cache[found].1.clone();
            cache[found..].rotate_left(1);
            return Ok(bound);
        }
        drop(cache);
        let bound = Arc::new(Bound::new(&self.plan, &self.weights, self.machine, sizes)?);
        let mut cache = self.bound.lock();
        if cache.len() == BOUND_PLANS {
            cache.remove(0);
        }
        cache.push((sizes.clone(), bound.clone()));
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
        // SAFETY: the caller has checked the inputs, the outputs and the graph's constraints against these
        // sizes. The workspace is as large as the bound plan asks, and its constants and weights belong to `self`.
        let result = unsafe { bound.run(inputs, outputs, workspace.bytes_mut(), stopwatch) };
        self.workspaces.lock().push(workspace);
        result.or_else(|Fault { launch, site, index }| {
            let lookup = &self.plan.work.launches[launch].notes.lookups[site];
            Err(index_out_of_range(lookup.origin.as_ref(), index, sizes.eval(lookup.size)?))
        })
    }
}
