//! Tests of the simulator itself, through cudarc and the real NVRTC.

mod faults;
mod gpu;
mod hopper;
mod instructions;
mod maths;
mod staging;
mod streams;
