//! Kernels whose points are independent: elementwise, transpose and scatter.

pub(crate) mod elementwise;
pub(crate) mod scatter;
pub(crate) mod transpose;
