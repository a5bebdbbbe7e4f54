//! Runs a decoded kernel over a grid, block by block, on as many threads as the work repays.

pub mod asynchronous;
pub mod block;
pub mod bulk;
pub mod counters;
pub mod footprint;
pub mod global;
pub mod memory;
pub mod races;
pub mod shared;
pub mod tensor_map;
pub mod warp;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::fault::Result;
use crate::ptx::Bounds;
use crate::settings::Settings;
use block::Block;
use counters::Counters;
use footprint::Footprint;
use global::Heap;
use warp::{Mask, Register, Warp};

/// Where each state space lies among generic addresses. Each window is 4 GiB long.
pub const SHARED_WINDOW: u64 = 1 << 32;
pub const LOCAL_WINDOW: u64 = 2 << 32;
pub const PARAMETER_WINDOW: u64 = 3 << 32;

/// The warp instructions left in a launch below which starting threads costs more than it saves.
const WORTH_THREADS: u64 = 100_000;

/// Where the lanes that ran an instruction go next.
pub enum Flow {
    Next,
    Jump(u32),
    /// Each lane goes to the instruction that its value in this register names.
    JumpEach(Register),
    /// The instruction cannot finish yet, and is tried again after others have run.
    Stall,
    Exit,
}

pub type Operation = Box<dyn Fn(&mut Warp, &mut Block, Mask) -> Result<Flow> + Send + Sync>;

pub struct Instruction {
    pub operation: Operation,
    /// The predicate, and what to flip its lanes with.
    pub guard: Option<(Register, Mask)>,
    /// The mask of the lanes that must all be here before any runs the instruction.
    pub members: Option<Register>,
}

/// The value of a special register such as `%tid.x`, in the thread with the given index.
pub type Special = Box<dyn Fn(&Block, u32) -> u32 + Send + Sync>;

pub struct Kernel {
    pub name: String,
    pub instructions: Vec<Instruction>,
    /// The text of each instruction, for reports.
    pub texts: Vec<String>,
    pub rows: usize,
    pub constants: Vec<(Register, u64)>,
    pub specials: Vec<(Register, Special)>,
    pub parameters: Vec<Range<usize>>,
    pub bounds: Bounds,
    /// It waits for earlier kernels by itself, so it may start before they end.
    pub overlaps: bool,
    pub local_bytes: usize,
    pub shared_bytes: usize,
    /// The narrowest access that may reach shared memory, which is how finely races are tracked.
    pub shared_grain: usize,
}

/// Laid out as in the driver API's launch structures.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
}

impl Geometry {
    pub fn threads(&self) -> u32 {
        self.block.iter().product()
    }
}

/// The position of the `index`th item of a box, whose x axis runs fastest.
pub fn position(index: u64, shape: [u32; 3]) -> [u32; 3] {
    let [width, height, _] = shape.map(u64::from);
    [index % width, index / width % height, index / width / height].map(|coordinate| coordinate as u32)
}

pub struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub geometry: Geometry,
    pub parameters: &'a [u8],
    pub heap: &'a Heap,
    pub settings: &'a Settings,
}

impl Launch<'_> {
    /// Runs the grid, and returns the global memory that it touched and what it counted.
    pub fn run(&self) -> Result<(Footprint, Counters)> {
        let blocks: u64 = self.geometry.grid.iter().map(|&size| u64::from(size)).product();
        let next = AtomicU64::new(1);
        let work = |(mut block, mut warps): (Block, Vec<Warp>)| loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= blocks {
                return Ok((block.global.footprint(), block.counters));
            }
            block.run(index, &mut warps).inspect_err(|_| next.store(blocks, Ordering::Relaxed))?;
        };

        let (mut block, mut warps) = self.new_worker();
        block.run(0, &mut warps)?;
        let is_long = block.counters.instructions.saturating_mul(blocks - 1) > WORTH_THREADS;
        let threads = if is_long && !self.settings.global_races {
            self.settings.threads.min(blocks as usize - 1)
        } else {
            1
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(|| work(self.new_worker()))).collect();
            let own: Result<_> = work((block, warps));
            let (mut footprint, mut counters) = own?;
            for other in others {
                let (touched, counted) = other.join().expect("a worker reports faults as values")?;
                footprint.absorb(touched);
                counters.absorb(&counted);
            }
            Ok((footprint, counters))
        })
    }

    fn new_worker(&self) -> (Block<'_>, Vec<Warp>) {
        let warps =
            (0..self.geometry.threads().div_ceil(32)).map(|index| Warp::new(self.kernel, index as usize));
        (Block::new(self), warps.collect())
    }
}
