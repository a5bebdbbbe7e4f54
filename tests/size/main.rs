//! Very large graphs and tensors work, and what is past a limit is refused.
//!
//! The tests that need gigabytes are ignored: `cargo test --test size -- --ignored --test-threads 1`.

mod indexing;
mod limits;
mod shapes;

use fusegraph::Device;
use shapes::exercise;

const OPS: usize = 200_000;

fn gpu() -> Device {
    gpusim_harness::ensure_cuda();
    Device::cuda(0).unwrap()
}

#[test]
fn a_long_chain() {
    exercise(shapes::chain, OPS, &Device::cpu(), drop);
}

#[test]
fn a_wide_fan_out() {
    exercise(shapes::fan_out, OPS, &Device::cpu(), drop);
}

#[test]
fn a_tall_ladder_of_diamonds() {
    exercise(shapes::ladder, OPS, &Device::cpu(), drop);
}

#[test]
fn thousands_of_pieces_views_products_states_and_scans() {
    for build in [shapes::concat, shapes::views, shapes::products, shapes::states, shapes::scans] {
        exercise(build, OPS / 50, &Device::cpu(), drop);
        exercise(build, OPS / 50, &Device::reference(), drop);
    }
}

#[test]
#[ignore = "NVRTC takes long over kernels of thousands of ops"]
fn large_graphs_on_cuda_and_the_reference() {
    for build in [shapes::chain, shapes::ladder] {
        exercise(build, OPS, &gpu(), drop);
        exercise(build, OPS, &Device::reference(), drop);
    }
}
