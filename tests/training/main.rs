//! Gradients, state and training, on the CPU and on CUDA.

mod gradients;
mod learning;
mod memory;
mod state;
#[path = "../support/mod.rs"]
mod support;
