//! Staged failures, the count of live resources, and the counters.

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::{DriverError, result};
use gpusim_harness::simulator;

use crate::gpu::{Gpu, assert_fault, compile};

const INCREMENT: &str = "extern \"C\" __global__ void test(int* x) { *x += 1; }";

#[test]
fn the_nth_allocation_fails_alone_or_with_all_that_follow() {
    let (gpu, failure) = (Gpu::new("sm_80"), Some(DriverError(CUDA_ERROR_OUT_OF_MEMORY)));
    for (setting, third) in [("FAIL_ALLOCATION", None), ("EXHAUST_MEMORY", failure)] {
        simulator().set(setting, 2);
        let errors = [(); 3].map(|()| gpu.stream.alloc_zeros::<u8>(1).err());
        assert_eq!(
            (errors, simulator().recover(), simulator().recover()),
            ([None, failure, third], true, false)
        );
    }
}

#[test]
fn the_nth_launch_fails_and_resources_are_still_counted() {
    let gpu = Gpu::new("sm_80");
    let before = simulator().live_resources();
    let (kernel, buffer) = (gpu.kernel(INCREMENT), gpu.upload(&[0]));
    assert_eq!(simulator().live_resources(), before + 2);
    drop(buffer);
    simulator().set("FAIL_LAUNCH", 2);
    assert_eq!(gpu.run(&kernel, [1, 1], &[1]).unwrap(), [2]);
    assert_fault(gpu.run(&kernel, [1, 1], &[1]), CUDA_ERROR_LAUNCH_FAILED, &["staged"]);
    drop(kernel);
    assert_eq!((simulator().live_resources(), simulator().recover()), (before, true));
}

#[test]
fn the_device_is_lost_from_the_nth_call_until_it_is_revived() {
    let (_gpu, lost) = (Gpu::new("sm_80"), Err(DriverError(CUDA_ERROR_UNKNOWN)));
    simulator().set("LOSE_DEVICE", 2);
    assert_eq!([(); 3].map(|()| result::ctx::synchronize()), [Ok(()), lost, lost]);
    assert_eq!((simulator().recover(), result::ctx::synchronize()), (true, Ok(())));
}

#[test]
fn a_driver_can_be_a_stub_or_old_or_without_devices() {
    let gpu = Gpu::new("sm_80");
    let while_set = |name, value, normal, call: &dyn Fn() -> Result<(), DriverError>| {
        simulator().set(name, value);
        let result = call();
        simulator().set(name, normal);
        call().unwrap();
        result.unwrap_err().0
    };
    assert_eq!(while_set("STUB", 1, 0, &result::init), CUDA_ERROR_STUB_LIBRARY);
    assert_eq!(while_set("DEVICES", 0, 1, &result::init), CUDA_ERROR_NO_DEVICE);
    let load = || gpu.context.load_module(compile(INCREMENT, "sm_80")).map(drop);
    assert_eq!(while_set("DRIVER_VERSION", 11_040, 13_990, &load), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
}

#[test]
fn counters_see_strides() {
    let gpu = Gpu::new("sm_80");
    let path = format!("{}/counters-{}.jsonl", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    simulator().set("COUNTERS", &path);
    for stride in [1, 8] {
        let kernel = gpu.kernel(&format!(
            "extern \"C\" __global__ void test(int* x) {{
                 __shared__ int s[256];
                 int t = threadIdx.x * {stride};
                 s[t] = x[t];
                 __syncthreads();
                 x[t] = s[0];
             }}"
        ));
        gpu.run(&kernel, [1, 32], &[0; 256]).unwrap();
    }
    simulator().set("COUNTERS", "");
    let lines = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    let names = ["global_load_bytes", "unique_store_bytes", "sectors_per_request", "bank_conflicts"];
    let read = |line: &str| {
        let record: serde_json::Value = serde_json::from_str(line).unwrap();
        names.map(|name| record[name].as_f64().unwrap())
    };
    assert_eq!(lines.lines().map(read).collect::<Vec<_>>(), [[128., 128., 4., 0.], [128., 128., 32., 7.]]);
}
