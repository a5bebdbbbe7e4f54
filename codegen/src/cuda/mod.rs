//! Kernel IR to CUDA C++.
//!
//! [`Candidates`] lists the few [configurations](Config) that may run one kernel, each with the sizes that it
//! suits and its launch geometry, as plain data over the kernel's parameters. Printing one gives a signature,
//! index arithmetic and the body. The hard parts are templates, in the `.cuh` file beside each printer.
//!
//! Each folder imports only those above it:
//!
//! | folder | job |
//! | --- | --- |
//! | `config` | Strategies, limits and launch geometry |
//! | `emit` | Prints signatures, indices and bodies |
//! | `pointwise`, `reduce`, `scan` | The memory-bound kernels |
//! | `mma` | Tiles, pipelines and epilogues |
//! | `gemm`, `attention` | The kernels that are built from those |
//!
//! A kernel's arguments are, in order: its buffers; its parameters, as `i32`, or `i64` with
//! [64-bit indices](Variant::index64); if it has [lookups](crate::ir::Kernel::lookups), a pointer to the `u32`
//! that a failure sets, a pointer to an `i64` for each lookup of the program, and the number of its first as an
//! `i32`; if it [updates in place](crate::ir::Kernel::in_place_loads), a pointer to that `u32`; if it takes several [passes](Geometry::passes), a pointer to scratch memory and the
//! number of the pass as an `i32`; and last its [tensor maps](Geometry::maps).

mod attention;
mod candidates;
mod config;
mod emit;
mod gemm;
mod hardware;
mod headers;
mod index_bound;
mod mma;
mod pointwise;
mod probe;
mod reduce;
mod scan;
mod target;
mod vector;

pub use candidates::{Candidates, Variant};
pub use config::{Config, Count, Geometry, Limit, Operation, TensorMap, TileShape};
pub use gemm::packing::{PackedAxis, Packing};
pub use hardware::Hardware;
pub use headers::{BOUNDED_WAITS, HEADERS, Headers, translation_unit};
pub use index_bound::MAX_INDEX32;
pub use probe::{Probe, Problem};
pub use target::{MmaKind, Target};
