//! The memory pools, and memory that is the caller's. Pools are shared by the process, so this is one test.

mod seeded;

use fusegraph::{Buffers, DType, Device, ErrorKind, Graph, Layers, Optimizer, Options, Program, Tensor};
use seeded::noise;

#[test]
fn pools_and_foreign_memory() {
    gpusim_harness::ensure_cuda();
    for (device, steps) in [(Device::cpu(), 10_000), (Device::cuda(0).unwrap(), 200)] {
        training_keeps_memory_flat(&device, steps);
        a_limit_holds_and_a_trim_empties_the_pool(&device);
        programs_share_weights_and_a_tied_table_is_held_once(&device);
        a_training_step_holds_each_state_once(&device);
    }
    folding_holds_one_weight_at_a_time_and_explaining_none();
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

/// What `work` gives, which fails if it needs more than this many bytes more.
fn within<T>(device: &Device, bytes: usize, work: impl FnOnce() -> fusegraph::Result<T>) -> T {
    device.set_pool_limit(Some(device.pool_stats().used + bytes));
    let result = work();
    device.set_pool_limit(None);
    result.unwrap_or_else(|error| panic!("on {device}: {error}"))
}

fn programs_share_weights_and_a_tied_table_is_held_once(device: &Device) {
    let (table, weight) = (noise([2003, 128], 1), noise([128, 128], 2));
    let model = |length: usize| {
        let graph = Graph::new();
        let (tokens, table) = (graph.input("tokens", DType::I64, (1, length)), graph.constant(&table) * 0.5);
        graph.output(
            "logits",
            tokens.embedding(table).matmul(graph.constant(&weight) * 2.0).matmul(table.transpose(0, 1)),
        );
        graph
    };
    let (bytes, before) = (4 * (table.elements() + weight.elements()), device.pool_stats().used);
    let programs = [6, 1].map(|length| model(length).compile(device, Options::new()).unwrap());
    let held = device.pool_stats().used - before;
    assert!((bytes..bytes * 11 / 10).contains(&held), "{held} bytes for {bytes} on {device}");
    assert!(programs[0].to_bytes().unwrap().len() < bytes * 11 / 10);

    let tokens = Tensor::from_vec(vec![0_i64, 15, 16, 1999, 2000, 2002], [1, 6]).unwrap();
    assert!(programs[0].verify([("tokens", tokens)]).unwrap().is_none());
    let [first, second] = programs;
    drop(first);
    assert!(second.verify([("tokens", Tensor::from_vec(vec![-1_i64], [1, 1]).unwrap())]).unwrap().is_none());
}

fn a_training_step_holds_each_state_once(device: &Device) {
    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0);
    let x = (0..4).fold(graph.input("x", DType::F32, (2, 256)), |x, layer| {
        layers.linear(&format!("{layer}"), x, 256).tanh()
    });
    Optimizer::adamw(graph.constant(0.01)).minimize(x.mean_squared_error(1.0), layers.parameters());
    let (program, parameters) = (graph.compile(device, Options::new()).unwrap(), 4 * 257 * 256);
    assert!(program.to_bytes().unwrap().len() < 5 * parameters, "the moments are stored");
    // The CPU packs one weight at a time, in scratch memory.
    within(device, 17 * parameters + 4 * 256 * 256, || {
        let mut session = program.session()?;
        (0..3).try_for_each(|_| session.run([("x", noise([2, 256], 1))]).map(drop))
    });
}

fn folding_holds_one_weight_at_a_time_and_explaining_none() {
    let (cpu, graph, bytes) = (Device::cpu(), Graph::new(), 4 * 256 * 256);
    graph.output(
        "y",
        (0..16).fold(graph.input("x", DType::F32, (2, 256)), |x, seed| {
            x.matmul(graph.constant(noise([256, 256], seed)).abs() * 0.01)
        }),
    );
    let explanation = within(&cpu, bytes / 2, || graph.explain(&cpu, Options::new()));
    let program: Program = within(&cpu, 19 * bytes, || graph.compile(&cpu, Options::new()));
    assert_eq!(explanation.to_string(), program.explain().to_string());
    assert!(program.verify([("x", noise([2, 256], 1))]).unwrap().is_none());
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
