//! Prints what every kind of kernel has: its signature, its index arithmetic and its body.

pub(crate) mod body;
pub(crate) mod printer;
pub(crate) mod unroll;
