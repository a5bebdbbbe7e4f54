//! What `Program::kernels` lists is enough to run a program without the engine.

use std::collections::BTreeMap;
use std::ffi::c_void;

use cudarc::driver::{CudaContext, result};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use fusegraph::{DType, Device, Graph, KernelArgument, Options, Tensor};

use crate::{assert_close, data, gpu};

fn zeros(bytes: usize) -> Tensor {
    Tensor::from_vec(vec![0_u8; bytes], [bytes]).unwrap()
}

#[test]
fn listed_kernels_can_be_compiled_and_launched_by_hand() {
    let (gpu, graph) = (gpu(), Graph::new());
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 16));
    let order = Tensor::from_vec((0..16_i64).rev().collect(), [16]).unwrap();
    graph.output("y", x.take(1, order).softmax(1).matmul(data(&[16, 24])).relu());
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    let kernels = program.kernels_at([("rows", 5)]).unwrap();
    assert!(kernels.iter().map(|it| &it.name).eq(program.explain().kernels.iter().map(|it| &it.name)));
    assert!(program.kernels_at([]).unwrap_err().to_string().contains("\"rows\" needs a value"));

    let context = CudaContext::new(0).unwrap();
    context.bind_to_thread().unwrap();
    let mut memory = BTreeMap::new();
    for kernel in &kernels {
        let options = vec!["-arch=sm_80".into(), "-std=c++17".into()];
        let ptx = compile_ptx_with_opts(&kernel.source, CompileOptions { options, ..Default::default() });
        let ptx = std::ffi::CString::new(ptx.unwrap().to_src()).unwrap();
        for launch in &kernel.launches {
            let mut place = |key: String, value: Tensor| {
                memory.entry(key).or_insert_with(|| value.to_device(&gpu).unwrap()).cuda_address().unwrap()
            };
            let word = |(number, argument): (usize, &KernelArgument)| match argument {
                KernelArgument::Input(name) => place(name.clone(), data(&[5, 16])),
                KernelArgument::Output(name) => place(name.clone(), data(&[5, 24])),
                KernelArgument::Weight(weight) => place(format!("{} {number}", kernel.name), weight.clone()),
                KernelArgument::Temporary { number, bytes, .. } => place(number.to_string(), zeros(*bytes)),
                KernelArgument::Scratch(bytes) => place(kernel.name.clone(), zeros(*bytes)),
                KernelArgument::FailureFlag => place("failed".into(), zeros(4)),
                &KernelArgument::Int32(value) => value as u64,
                other => panic!("{other:?} is not needed at these sizes"),
            };
            let mut words: Vec<u64> = launch.arguments.iter().enumerate().map(word).collect();
            let mut pointers: Vec<*mut c_void> =
                words.iter_mut().map(|word| (&raw mut *word).cast()).collect();
            let (grid, block) = ((launch.blocks, 1, 1), (launch.threads, 1, 1));
            // SAFETY: the PTX is NVRTC's, and the arguments are those that the listing gives.
            unsafe {
                let module = result::module::load_data(ptx.as_ptr().cast()).unwrap();
                let name = std::ffi::CString::new(&*launch.function).unwrap();
                let function = result::module::get_function(module, name).unwrap();
                result::launch_kernel(
                    function,
                    grid,
                    block,
                    launch.shared_bytes,
                    result::stream::null(),
                    &mut pointers,
                )
                .unwrap();
                result::stream::synchronize(result::stream::null()).unwrap();
            }
        }
    }
    assert_eq!(memory["failed"].to_vec::<u8>().unwrap(), [0; 4]);
    assert_close("y", &memory["y"], program.run([("x", data(&[5, 16]))]).unwrap().get("y").unwrap(), 2e-5);
}
