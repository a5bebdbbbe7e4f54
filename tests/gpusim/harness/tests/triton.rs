//! Runs the kernels that `make_ptx_cases.py` compiled with Triton, and compares with its answers.
//!
//! Triton's code generator is proven on hardware, so these cases fix what the instructions mean
//! independently of fusegraph's kernels. `tests/gpusim/ptx-cases` generates them and runs this.

use std::collections::HashMap;
use std::ffi::c_void;
use std::path::Path;

use cudarc::driver::{CudaContext, DevicePtr, DriverError, result, sys};
use half::{bf16, f16};
use serde_json::Value;

/// The data of a version 1 `.npy` file.
fn read_array(folder: &Path, name: &Value) -> Vec<u8> {
    let file = std::fs::read(folder.join(name.as_str().unwrap())).unwrap();
    file[10 + usize::from(u16::from_le_bytes([file[8], file[9]]))..].to_vec()
}

fn numbers(bytes: &[u8], dtype: &Value) -> Vec<f64> {
    fn each<const SIZE: usize>(bytes: &[u8], decode: impl Fn([u8; SIZE]) -> f64) -> Vec<f64> {
        bytes.as_chunks().0.iter().copied().map(decode).collect()
    }
    match dtype.as_str().unwrap() {
        "fp16" => each(bytes, |bytes| f16::from_le_bytes(bytes).into()),
        "bf16" => each(bytes, |bytes| bf16::from_le_bytes(bytes).into()),
        "fp32" => each(bytes, |bytes| f32::from_le_bytes(bytes).into()),
        "i32" => each(bytes, |bytes| i32::from_le_bytes(bytes).into()),
        // Each half apart, since an `f64` cannot hold the whole.
        "i64" => each(bytes, |bytes| u32::from_le_bytes(bytes).into()),
        other => panic!("unknown type {other}"),
    }
}

fn field<T: serde::de::DeserializeOwned>(object: &Value, name: &str) -> T {
    serde_json::from_value(object[name].clone()).unwrap()
}

fn tensor_map(parameter: &Value, address: u64) -> Result<Vec<u64>, DriverError> {
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    let list = |name| field::<Vec<u32>>(parameter, name);
    let wide_list = |name| field::<Vec<u64>>(parameter, name);
    // SAFETY: each list is as long as the rank asks, and the numbers are values of the enums.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            std::mem::transmute::<u32, sys::CUtensorMapDataType>(field(parameter, "tensorDataType")),
            field(parameter, "tensorRank"),
            address as *mut c_void,
            wide_list("globalDim").as_ptr(),
            wide_list("globalStrides").as_ptr(),
            list("boxDim").as_ptr(),
            list("elementStrides").as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            std::mem::transmute::<u32, sys::CUtensorMapSwizzle>(field(parameter, "swizzle")),
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        .result()?;
    }
    Ok(map.opaque.to_vec())
}

fn run_case(folder: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let case: Value = serde_json::from_slice(&std::fs::read(folder.join("case.json"))?)?;
    let target: String = field(&case, "target");
    if gpusim_harness::is_simulated() {
        gpusim_harness::simulator().set("ARCH", target);
        // Triton puts no proxy fence between `cp.async` and `wgmma`.
        gpusim_harness::simulator().set("UNFENCED_COPIES", 1);
    }
    let context = CudaContext::new(0)?;
    let stream = context.default_stream();
    let (mut buffers, mut arguments) = (HashMap::new(), Vec::new());
    for parameter in case["params"].as_array().unwrap() {
        let value = &parameter["value"];
        arguments.push(match parameter["kind"].as_str().unwrap() {
            "null" => vec![0],
            "scalar" if parameter["type"] == "f32" => vec![(value.as_f64().unwrap() as f32).to_bits().into()],
            "scalar" => vec![value.as_i64().unwrap() as u64],
            kind => {
                let buffer = stream.clone_htod(&read_array(folder, &parameter["file"]))?;
                let address = buffer.device_ptr(&stream).0;
                buffers.insert(&parameter["file"], buffer);
                if kind == "buffer" { vec![address] } else { tensor_map(parameter, address)? }
            }
        });
    }

    let ptx = std::ffi::CString::new(std::fs::read(folder.join("kernel.ptx"))?)?;
    let mut pointers: Vec<*mut c_void> =
        arguments.iter_mut().map(|words| words.as_mut_ptr().cast()).collect();
    let shared_bytes: u32 = field(&case, "dynamic_shared_bytes");
    // SAFETY: the PTX ends with a zero, and `case.json` lists the kernel's parameters.
    unsafe {
        let module = result::module::load_data(ptx.as_ptr().cast())?;
        let function = result::module::get_function(module, field(&case, "entry"))?;
        let opt_in = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        result::function::set_function_attribute(function, opt_in, shared_bytes as i32)?;
        let (grid, block) = (field(&case, "grid"), field(&case, "block"));
        result::launch_kernel(function, grid, block, shared_bytes, stream.cu_stream(), &mut pointers)?;
    }

    for output in case["outputs"].as_array().unwrap() {
        let actual = numbers(&stream.clone_dtoh(&buffers[&output["file"]])?, &output["dtype"]);
        let expected = numbers(&read_array(folder, &output["expected"]), &output["dtype"]);
        let (absolute, relative): (f64, f64) = (field(output, "atol"), field(output, "rtol"));
        let is_close =
            |at: &usize| (actual[*at] - expected[*at]).abs() <= absolute + relative * expected[*at].abs();
        if let Some(at) = (0..expected.len()).find(|at| !is_close(at)) {
            return Err(format!("{}[{at}] is {}, not {}", output["file"], actual[at], expected[at]).into());
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the cases that tests/gpusim/ptx-cases generates"]
fn triton_kernels_give_numpys_answers() {
    gpusim_harness::ensure_cuda();
    let folders = std::env::var_os("PTX_CASES").expect("PTX_CASES lists the folders of cases");
    let mut cases: Vec<_> = std::env::split_paths(&folders)
        .flat_map(|folder| folder.read_dir().unwrap().map(|entry| entry.unwrap().path()))
        .collect();
    cases.sort();
    let fails = |case: &&std::path::PathBuf| {
        run_case(case).inspect_err(|error| eprintln!("{}: {error}", case.display())).is_err()
    };
    let failures = cases.iter().filter(fails).count();
    println!("{} of {} cases pass", cases.len() - failures, cases.len());
    assert!(failures == 0 && !cases.is_empty());
}
