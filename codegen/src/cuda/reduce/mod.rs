//! Reduction kernels, with the elementwise work before, between and after the reductions fused in.

mod group;
mod passes;
mod print;

pub(crate) use group::{WARP, configs, is_strided};
pub(crate) use print::print;
