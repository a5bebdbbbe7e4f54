//! Times the simulator on the kinds of kernel that models spend their time in.

use std::time::Instant;

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

const SIDE: u32 = 1024;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    gpusim_harness::simulator();
    let options = CompileOptions { arch: Some("sm_80"), ..CompileOptions::default() };
    let source = format!("constexpr int SIDE = {SIDE};\n{}", include_str!("speed.cu"));
    let context = CudaContext::new(0)?;
    let module = context.load_module(compile_ptx_with_opts(source, options)?)?;
    let stream = context.default_stream();
    let elements = SIDE * SIDE;
    let input = stream.clone_htod(&vec![0.5f32; elements as usize])?;
    let mut output = stream.alloc_zeros::<f32>(elements as usize)?;

    let giga_macs = f64::from(SIDE).powi(3) / 1e9;
    for (name, blocks, launches, work, unit) in [
        ("register_tiles", elements / (128 * 128), 2, giga_macs, "GMAC"),
        ("tensor_cores", elements / (128 * 128), 2, giga_macs, "GMAC"),
        ("pointwise", elements / 256, 10, f64::from(elements) / 1e6, "million elements"),
        ("pointwise", 1, 10_000, 1.0, "launches of one block"),
    ] {
        let kernel = module.load_function(name)?;
        let shape = LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        let start = Instant::now();
        for _ in 0..launches {
            // SAFETY: each kernel takes these two buffers.
            unsafe { stream.launch_builder(&kernel).arg(&input).arg(&mut output).launch(shape) }?;
            stream.synchronize()?;
        }
        println!("{name}: {:.1} {unit} a second", work * f64::from(launches) / start.elapsed().as_secs_f64());
    }
    Ok(())
}
