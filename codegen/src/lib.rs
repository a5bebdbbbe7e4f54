//! The kernel IR of [fusegraph](https://docs.rs/fusegraph) and its translation to CUDA C++.
//!
//! This crate is pure: it knows no device and no graph. Use it through `fusegraph`; apart from
//! [`DType`] and [`Precision`], which that crate re-exports, nothing here is a stable interface.

#[doc(hidden)]
pub mod cuda;
mod dtype;
#[doc(hidden)]
pub mod ir;

pub use dtype::{DType, Precision};
