//! Kernels whose results each depend on a whole row: scan (prefix sum) and top-k.

pub(crate) mod cumulative_sum;
mod row;
pub(crate) mod top_k;
