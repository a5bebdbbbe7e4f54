//! What `Program::kernels` lists is enough to run a program without the engine.

use std::collections::BTreeMap;
use std::ffi::{CString, c_void};

use cudarc::driver::{CudaContext, result, sys};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use fusegraph::{DType, Device, Graph, Kernel, KernelArgument, Options, Precision, Tensor, TensorMap};

use crate::tma::on_hopper;
use crate::{assert_close, data, gpu};

/// Room for any argument, with the alignment of a tensor map.
#[repr(align(128))]
struct Slot([u64; 16]);

fn zeros(bytes: usize) -> Tensor {
    Tensor::from_vec(vec![0_u8; bytes], [bytes]).unwrap()
}

fn encode(map: &TensorMap, address: u64) -> Slot {
    assert!(map.windows.is_empty() && map.box_dims[0] == 64);
    let (mut slot, box_dims) = (Slot([0; 16]), [map.box_dims[0], map.box_dims[1], 1, 1, 1]);
    // SAFETY: the slot has a map's size and alignment, and each list has an item for every axis.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            (&raw mut slot).cast(),
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            map.extents.len() as u32,
            address.wrapping_add_signed(2 * map.offset) as _,
            map.extents.as_ptr(),
            map.stride_bytes.as_ptr(),
            box_dims.as_ptr(),
            [1; 5].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    status.result().map(|()| slot).unwrap()
}

/// Compiles and launches the kernels of a program with one input and one output, and returns that output.
fn run_by_hand(kernels: &[Kernel], architecture: &str, input: &Tensor, output_shape: &[usize]) -> Tensor {
    let (gpu, mut memory) = (gpu(), BTreeMap::new());
    CudaContext::new(0).unwrap().bind_to_thread().unwrap();
    for kernel in kernels {
        let options = vec![format!("-arch={architecture}"), "-std=c++17".into()];
        let ptx = compile_ptx_with_opts(&kernel.source, CompileOptions { options, ..Default::default() });
        let ptx = CString::new(ptx.unwrap().to_src()).unwrap();
        for launch in &kernel.launches {
            let mut place = |key: String, value: Tensor| {
                memory.entry(key).or_insert_with(|| value.to_device(&gpu).unwrap()).cuda_address().unwrap()
            };
            let mut slots = Vec::<Slot>::new();
            for (number, argument) in launch.arguments.iter().enumerate() {
                let word = match argument {
                    KernelArgument::Input(name) => place(name.clone(), input.clone()),
                    KernelArgument::Output(_) => place("output".into(), data(output_shape)),
                    KernelArgument::Weight(weight) => {
                        place(format!("{} {number}", kernel.name), weight.clone())
                    }
                    KernelArgument::Temporary { number, bytes, .. } => {
                        place(number.to_string(), zeros(*bytes))
                    }
                    KernelArgument::Scratch(bytes) => place(kernel.name.clone(), zeros(*bytes)),
                    KernelArgument::FailureFlag => place("failed".into(), zeros(4)),
                    &KernelArgument::Int32(value) => value as u64,
                    KernelArgument::TensorMap(map) => {
                        slots.push(encode(map, slots[map.pointer].0[0]));
                        continue;
                    }
                    other => panic!("{other:?} is not needed at these sizes"),
                };
                slots.push(Slot([word; 16]));
            }
            let mut pointers: Vec<*mut c_void> =
                slots.iter_mut().map(|slot| (&raw mut *slot).cast()).collect();
            let (grid, block, stream) =
                ((launch.blocks, 1, 1), (launch.threads, 1, 1), result::stream::null());
            let opt_in = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the PTX is NVRTC's, and the arguments are those that the listing gives.
            unsafe {
                let module = result::module::load_data(ptx.as_ptr().cast()).unwrap();
                let function =
                    result::module::get_function(module, CString::new(&*launch.function).unwrap()).unwrap();
                result::function::set_function_attribute(function, opt_in, launch.shared_bytes as i32)
                    .unwrap();
                result::launch_kernel(function, grid, block, launch.shared_bytes, stream, &mut pointers)
                    .unwrap();
                result::stream::synchronize(stream).unwrap();
            }
        }
    }
    assert!(memory.get("failed").is_none_or(|flag| flag.to_vec::<u8>().unwrap() == [0; 4]));
    memory["output"].clone()
}

#[test]
fn listed_kernels_can_be_compiled_and_launched_by_hand() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 16));
    let order = Tensor::from_vec((0..16_i64).rev().collect(), [16]).unwrap();
    graph.output("y", x.take(1, order).softmax(1).matmul(data(&[16, 24])).relu());
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    let kernels = program.kernels_at([("rows", 5)]).unwrap();
    assert!(kernels.iter().map(|it| &it.name).eq(program.explain().kernels.iter().map(|it| &it.name)));
    assert!(program.kernels_at([]).unwrap_err().to_string().contains("\"rows\" needs a value"));

    let x = data(&[5, 16]);
    let wanted = program.run([("x", &x)]).unwrap();
    assert_close("y", &run_by_hand(&kernels, "sm_80", &x, &[5, 24]), wanted.get("y").unwrap(), 2e-5);
}

#[test]
fn on_hopper_the_listed_kernels_are_those_with_tensor_maps() {
    on_hopper(|| {
        let (graph, x) = (Graph::new(), data(&[40, 72]));
        graph.output("y", graph.input("x", DType::F32, [40, 72]).abs().matmul(data(&[72, 24])));
        let program = graph.compile(&gpu(), Options::new().precision(Precision::F16)).unwrap();
        let kernels = program.kernels().unwrap();
        assert!(matches!(kernels[1].launches[0].arguments[..], [.., KernelArgument::TensorMap(_)]));
        let wanted = program.run([("x", &x)]).unwrap();
        assert_close("y", &run_by_hand(&kernels, "sm_90a", &x, &[40, 24]), wanted.get("y").unwrap(), 0.0);
    });
}
