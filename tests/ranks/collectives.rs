//! The collectives as ops, and their gradients.

use fusegraph::ndarray::array;
use fusegraph::{DType, Device, ErrorKind, Graph, Options, Tensor, World};

use crate::seeded::data;
use crate::{Job, as_rank, passes};

fn doubles(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).unwrap().to_vec().unwrap()
}

fn on_the_cpu_and_on_gpus(ranks: usize) {
    let job = Job::new();
    passes(&mut job.command(ranks));
    passes(&mut job.on_gpus(ranks));
}

#[test]
fn each_collective_moves_any_type() {
    let Some(world) = as_rank() else { return on_the_cpu_and_on_gpus(3) };
    let rank = world.rank() as f64;
    for dtype in [DType::F32, DType::F64, DType::F16, DType::U8, DType::I64] {
        let graph = Graph::new();
        let x = graph.input("x", DType::F64, [graph.dim("n")]).cast(dtype);
        graph.output("sum", x.all_reduce(world));
        graph.output("all", x.slice(0, ..1).all_gather(world));
        graph.output("part", x.reduce_scatter(world));
        graph.output("last", x.broadcast(world, 2));
        graph.output("none", x.slice(0, ..0).all_reduce(world));
        let x = array![rank, 10.0 * rank, 7.0];
        let program = graph.compile(&Device::best(), Options::new()).unwrap();
        let outputs = program.run([("x", &x)]).unwrap();
        let wanted = [
            vec![3.0, 30.0, 21.0],
            vec![0.0, 1.0, 2.0],
            vec![[3.0, 30.0, 21.0][world.rank()]],
            vec![2.0, 20.0, 7.0],
            vec![],
        ];
        assert_eq!(Vec::from_iter(outputs.iter().map(|(_, it)| doubles(it))), wanted, "{dtype}");
        assert!(program.verify([("x", &x)]).unwrap().is_none());
        assert_eq!(program.to_bytes().unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

#[test]
fn a_matmul_split_across_ranks_equals_the_whole_one() {
    let Some(world) = as_rank() else { return on_the_cpu_and_on_gpus(2) };
    let (graph, own) = (Graph::new(), 32 * world.rank()..32 * (world.rank() + 1));
    let (x, first, second) =
        (graph.constant(data(&[6, 20])), graph.constant(data(&[20, 64])), graph.constant(data(&[64, 9])));
    let whole = x.matmul(first).relu().matmul(second);
    // Megatron's split: the first matrix by columns, and the second by rows.
    let own_first = first.slice(1, own.clone());
    let split = x.matmul(own_first).relu().matmul(second.slice(0, own.clone())).all_reduce(world);
    // Each rank's loss is half of the whole one.
    let slopes = [graph.grad(whole.sum(..), first).slice(1, own), graph.grad(split.sum(..) / 2, own_first)];
    graph.output(
        "differences",
        graph.stack(0, [(whole - split).abs().max(..), (slopes[0] - slopes[1]).abs().max(..)]),
    );
    graph.output("size", slopes[1].abs().max(..));
    let outputs = graph.run(()).unwrap();
    assert_eq!(doubles(outputs.get("differences").unwrap()), [0.0; 2]);
    assert!(outputs.get("size").unwrap().item::<f32>().unwrap() > 1.0);
}

#[test]
fn gradients_are_those_of_the_sum_of_all_losses() {
    let Some(world) = as_rank() else { return passes(&mut Job::new().command(2)) };
    let (graph, factor) = (Graph::new(), world.rank() + 1);
    let x = graph.input("x", DType::F32, [2]);
    for (name, y) in [
        ("gather", x.all_gather(world)),
        ("scatter", x.reduce_scatter(world)),
        ("broadcast", x.broadcast(world, 1)),
    ] {
        graph.output(
            name,
            graph.grad((y * (graph.iota(y.dim(0)) + 1).cast(DType::F32) * factor as f32).sum(0), x),
        );
    }
    let outputs = graph.run([("x", &array![1.0_f32, 1.0])]).unwrap();
    let wanted = [[[3.0, 6.0], [1.0, 2.0], [0.0, 0.0]], [[9.0, 12.0], [1.0, 2.0], [3.0, 6.0]]];
    assert_eq!(Vec::from_iter(outputs.iter().map(|(_, it)| doubles(it))), wanted[world.rank()]);
}

#[test]
fn a_world_of_one_has_no_collectives() {
    let (world, graph) = (World::join().unwrap(), Graph::new());
    assert_eq!((world.rank(), world.size()), (0, 1));
    let x = graph.input("x", DType::F32, [4]).exp().all_reduce(world).reduce_scatter(world).all_gather(world);
    graph.output("y", x.broadcast(world, 0).relu());
    assert_eq!(graph.compile(&Device::cpu(), Options::new()).unwrap().explain().kernels.len(), 1);
    _ = x.broadcast(world, 1);
    assert!(graph.check().unwrap_err().to_string().contains("no rank 1"));
}

#[test]
fn each_rank_has_its_own_gpu() {
    let Some(world) = as_rank() else { return passes(&mut Job::new().on_gpus(2)) };
    assert_eq!(Device::best(), Device::cuda(world.rank()).unwrap());
}

#[test]
fn mpichs_own_abi_works_too() {
    let Some(world) = as_rank() else {
        let (job, library) = (Job::new(), gpusim_harness::mpi_folder().join("lib/libmpi.so.12"));
        return passes(job.command(2).env("FUSEGRAPH_MPI", library));
    };
    let graph = Graph::new();
    let ones = [DType::F32, DType::F64, DType::I64]
        .map(|dtype| graph.full(dtype, [1], 1).all_reduce(world).cast(DType::U8));
    graph.output("y", graph.concat(0, ones).all_gather(world));
    assert_eq!(doubles(graph.run(()).unwrap().get("y").unwrap()), [2.0; 6]);
}
