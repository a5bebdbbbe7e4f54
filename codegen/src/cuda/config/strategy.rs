//! The strategies and their parameters, as plain data. Each kind of kernel's folder chooses and prints its own.

use std::fmt;

use crate::cuda::target::MmaKind;
use crate::cuda::vector::Vector;
use crate::ir::Window;

/// How a kernel's work is divided among threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Strategy {
    /// Each thread takes a few points, or vectors of them.
    Elementwise(Elementwise),
    /// Each block transposes a square tile of some operands through shared memory.
    Transpose(Transpose),
    /// Each thread takes a strip of a depthwise conv's results.
    Depthwise(DepthwiseStrip),
    /// Each warp takes a few columns of a GEMV of quantised weights, and each lane `width` weights at a time.
    BlocksGemv { width: i64, pdl: bool },
    /// A group of threads reduces or scans each row.
    Reduction(RowGroup),
    /// Each block finds the top-k of a chunk of a row, and a second pass merges the chunks.
    ChunkedTopK,
    /// Updates that may collide are applied in order.
    Scatter(Scatter),
    /// Each block computes one tile of a GEMM or of attention, and loads its own operands.
    Multistage(Tile),
    /// Persistent blocks in which producer warps load operands with TMA and consumer warpgroups run `wgmma`.
    WarpSpecialized(WarpSpecialized),
}

/// What one thread takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Elementwise {
    pub vector: Option<Vector>,
    pub unroll: i64,
}

/// Who applies a scatter's updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scatter {
    /// One thread applies all the updates that may collide.
    Serial,
    /// Destinations are hashed into buckets, and a warp applies the updates of one bucket. Its lanes take
    /// different updates or, if indices do not vary along the axis `slice`, adjacent points of one update.
    Bucketed { slice: Option<usize> },
}

/// The two axes that a block's square spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transpose {
    pub loaded: usize,
    pub stored: usize,
}

/// The results that one thread computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DepthwiseStrip {
    pub channels: Vector,
    /// The window that slides along the strip.
    pub window: Window,
    pub length: i64,
}

/// The threads that share a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowGroup {
    /// The threads per row in one block.
    pub threads: i64,
    /// Neighbouring threads take neighbouring rows, and not neighbouring points of one.
    pub strided: bool,
    /// The blocks that share a row.
    pub splits: i64,
    /// Across the rows if the group is strided, and otherwise along them.
    pub vector: Option<Vector>,
    /// The maximum number of vectors per thread, if the loops are fully unrolled.
    pub unroll: Option<i64>,
}

/// The part of a GEMM that one block computes, and the pipeline that loads its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tile {
    pub mma: MmaKind,
    /// Each side is a power of two, or a multiple of 64 in a warp-specialised kernel with no split-K.
    pub rows: i64,
    pub columns: i64,
    /// The grid of the block's warps: how many down, and how many across.
    pub warps: [i64; 2],
    /// The K extent of each pipeline stage, and so of one step (k-iteration) of the main loop. In attention, its keys.
    pub tile_k: i64,
    pub stages: i64,
    /// The split-K factor: the blocks that share the tile, each summing over a part of K.
    pub splits: i64,
    /// If each warp stages its own results for the epilogue, the columns that it stages at a time. Otherwise
    /// the block stages the whole tile.
    pub epilogue_columns: Option<i64>,
}

/// The shape of a warp-specialised block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WarpSpecialized {
    pub tile: Tile,
    /// The sets of consumer warps, each with tiles of its own. Two run a ping-pong schedule.
    pub consumers: i64,
    /// The occupancy.
    pub blocks_per_sm: i64,
}

/// What tells a kernel's tiles apart. It prints as the tile's name, such as `tma-128x128-pingpong`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileShape {
    pub mma: MmaKind,
    pub rows: i64,
    pub columns: i64,
    pub is_ping_pong: bool,
    /// The split-K factor.
    pub splits: i64,
}

impl fmt::Display for TileShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mma, rows, columns, is_ping_pong, splits } = *self;
        write!(f, "{}-{rows}x{columns}{}", mma.name(), if is_ping_pong { "-pingpong" } else { "" })?;
        if splits > 1 { write!(f, "-split{splits}") } else { Ok(()) }
    }
}
