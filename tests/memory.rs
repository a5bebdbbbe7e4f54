//! The memory pools, and memory that is the caller's. Pools are shared by the process, so this is one test.

use fusegraph::{Buffers, DType, Device, ErrorKind, Graph, Layers, Optimizer, Options, Tensor};

#[test]
fn pools_and_foreign_memory() {
    gpusim_harness::ensure_cuda();
    for (device, steps) in [(Device::cpu(), 10_000), (Device::cuda(0).unwrap(), 200)] {
        training_keeps_memory_flat(&device, steps);
        a_limit_holds_and_a_trim_empties_the_pool(&device);
    }
    a_callers_pointers_are_read_and_written(&Device::cuda(0).unwrap());
}

fn training_keeps_memory_flat(device: &Device, steps: usize) {
    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0);
    let loss = layers.linear("layer", graph.input("x", DType::F32, (4, 8)), 2).mean_squared_error(1.0);
    Optimizer::adamw(graph.constant(0.01)).minimize(loss, layers.parameters());
    let mut session = graph.compile(device, Options::new()).unwrap().session().unwrap();
    let x = Tensor::from_fn([4, 8], |at| (at[0] + at[1]) as f32).unwrap();
    let mut after = |steps| {
        (0..steps).for_each(|_| drop(session.run([("x", &x)]).unwrap()));
        device.pool_stats()
    };
    assert_eq!(after(5), after(steps));
}

fn a_limit_holds_and_a_trim_empties_the_pool(device: &Device) {
    let (tensor, used) =
        (Tensor::from_vec((0..3 << 18).collect::<Vec<i32>>(), [3 << 18]).unwrap(), device.pool_stats().used);
    device.set_pool_limit(Some(used + (4 << 20)));
    let copy = tensor.copy_to(device).unwrap();
    assert_eq!(device.pool_stats().used, used + (3 << 20));
    assert_eq!(tensor.copy_to(device).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(copy.to_vec::<i32>().unwrap(), tensor.as_slice::<i32>().unwrap());
    device.set_pool_limit(None);
    drop(copy);
    assert!(device.pool_stats().idle >= 3 << 20);
    device.trim_pool();
    assert_eq!((device.pool_stats().used, device.pool_stats().idle), (used, 0));
}

fn a_callers_pointers_are_read_and_written(device: &Device) {
    assert_eq!(format!("cuda:{}", device.name()).parse::<Device>().unwrap(), *device);
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [3]) * 2.0);
    let program = graph.compile(device, Options::new()).unwrap();
    let owner = Tensor::from_fn([7], |at| at[0] as f32).unwrap().to_device(device).unwrap();
    let (start, stream) = (owner.cuda_address().unwrap(), std::ptr::null_mut());
    // SAFETY: `owner` holds both ranges, which are apart, and is not read until the run has ended.
    unsafe {
        let x = Tensor::from_cuda(device, start + 4, DType::F32, [3], stream).unwrap();
        let y = Buffers::new().with_cuda("y", device, start + 16, DType::F32, 3, stream).unwrap();
        program.run_into([("x", x)], y).unwrap();
        assert!(Tensor::from_cuda(device, start + 1, DType::F32, [3], stream).is_err());
    }
    assert_eq!(owner.to_vec::<f32>().unwrap(), [0.0, 1.0, 2.0, 3.0, 2.0, 4.0, 6.0]);
}
