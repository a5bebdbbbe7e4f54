//! A stand-in for NVIDIA's `libcuda.so` that interprets PTX and checks every access.
//!
//! `driver` answers the C API. It has `ptx` read a module, `isa` turn each statement into a
//! closure over 32 lanes, and `machine` run a grid of them. `docs/simulator.md` is the manual.

mod driver;
mod fault;
mod isa;
mod machine;
mod ptx;
mod settings;
mod staged;
