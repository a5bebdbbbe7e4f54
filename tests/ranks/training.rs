//! Data-parallel training against one process on the whole batch.

use std::ops::Range;

use fusegraph::ndarray::Axis;
use fusegraph::{DType, Device, Graph, Inputs, Layers, Optimizer, Options, Session, Tensor, Tensors, World};

use crate::seeded::noise;
use crate::{Job, as_rank, file, passes};

const STEPS: usize = 50;

/// With a `world` each rank starts from other weights, which rank 0's must replace.
fn session(world: Option<World>, is_sharded: bool) -> Session {
    let graph = Graph::new();
    let (mut layers, batch) = (Layers::new(&graph, world.map_or(0, World::rank) as u64), graph.dim("batch"));
    let hidden = layers.linear("hidden", graph.input("x", DType::F32, (batch, 5)), 13).tanh();
    let y = layers.linear("head", hidden, 3);
    let errors = y - graph.input("target", DType::F32, (batch, 3));
    let (optimizer, total) =
        (Optimizer::adamw(0.01).clip_norm(0.2).shard(is_sharded), (errors * errors).sum(..));
    let optimizer =
        world.into_iter().fold(optimizer, |optimizer, world| optimizer.data_parallel(world, batch));
    optimizer.minimize((errors * errors).mean(..), layers.parameters());
    graph.output("loss", world.into_iter().fold(total, |total, world| total.all_reduce(world)));
    graph.compile(&Device::best(), Options::new()).unwrap().session().unwrap()
}

/// Batches have from 1 to 11 examples, so the ranks' shares are unequal, and at times empty.
fn train(session: &mut Session, world: Option<World>, steps: Range<usize>) -> Vec<f32> {
    let (rank, ranks) = world.map_or((0, 1), |world| (world.rank(), world.size()));
    let step = |step: usize| {
        let examples = 11 - step % 11;
        let own = Vec::from_iter((rank..examples).step_by(ranks));
        let share =
            |width| Tensor::from(noise([examples, width], step).view::<f32>().unwrap().select(Axis(0), &own));
        let outputs = session.run(Inputs::new().with("x", share(5)).with("target", share(3))).unwrap();
        outputs.get("loss").unwrap().item::<f32>().unwrap() / examples as f32
    };
    steps.map(step).collect()
}

#[track_caller]
fn assert_follows(losses: &[f32], first_step: usize) {
    let alone = train(&mut session(None, false), None, 0..first_step + losses.len());
    assert!(
        losses.iter().zip(&alone[first_step..]).all(|(a, b)| (a - b).abs() <= 1e-5),
        "{losses:?}\n{alone:?}"
    );
}

#[test]
fn ranks_follow_one_process_on_the_whole_batch() {
    let Some(world) = as_rank() else {
        for ranks in [2, 4] {
            passes(&mut Job::new().command(ranks));
            passes(&mut Job::new().on_gpus(ranks));
        }
        return;
    };
    for is_sharded in [false, true] {
        let mut session = session(Some(world), is_sharded);
        assert_follows(&train(&mut session, Some(world), 0..STEPS), 0);
        let moments = session.state("optimizer.mean.hidden.weight").unwrap().elements();
        assert_eq!(moments, if is_sharded { 65_usize.div_ceil(world.size()) } else { 65 });

        let graph = Graph::new();
        let parameters = session.parameters().unwrap();
        let own = graph.concat(0, parameters.iter().map(|(_, it)| graph.constant(it).flatten(0)));
        graph.output("is_equal", own.equal(own.broadcast(world, 0)).min(0));
        assert!(graph.run(()).unwrap().get("is_equal").unwrap().item::<bool>().unwrap());
    }
}

#[test]
fn a_checkpoint_resumes_on_any_number_of_ranks() {
    let Some(world) = as_rank() else {
        let job = Job::new();
        return [3, 2, 1, 4].into_iter().for_each(|ranks| passes(&mut job.command(ranks)));
    };
    let (path, mut session) = (file("checkpoint.safetensors"), session(Some(world), world.size() != 2));
    let first_step = Tensors::load(&path)
        .map_or(0, |file| file.get("optimizer.steps").unwrap().item::<i64>().unwrap() as usize);
    assert_eq!(first_step, 10 * [3, 2, 1, 4].iter().position(|&ranks| ranks == world.size()).unwrap());
    if first_step > 0 {
        session.load(&path).unwrap();
    }
    assert_follows(&train(&mut session, Some(world), first_step..first_step + 10), first_step);
    session.save(&path).unwrap();
    assert_eq!(Tensors::load(&path).unwrap().get("optimizer.mean.head.weight").unwrap().shape(), [3, 13]);
    assert!(session.save(file("no folder/checkpoint.safetensors")).is_err());
}

#[test]
fn an_overflow_on_one_rank_makes_all_skip_the_step() {
    let Some(world) = as_rank() else { return passes(&mut Job::new().command(2)) };
    for is_sharded in [false, true] {
        let graph = Graph::new();
        let w = graph.state("w", Tensor::from_vec(vec![1.0_f32; 2], [2]).unwrap());
        let loss = w.slice(0, ..1).sum(0) * graph.input("x", DType::F32, ()) + w.sum(0);
        Optimizer::sgd(1.0).loss_scaling(true).data_parallel(world, 1).shard(is_sharded).minimize(loss, &[w]);
        let mut session = graph.compile(&Device::cpu(), Options::new()).unwrap().session().unwrap();
        for (x, wanted) in [([0.0, f32::INFINITY], [1.0, 1.0]), ([2.0, 4.0], [-3.0, 0.0])] {
            session.run([("x", x[world.rank()])]).unwrap();
            assert_eq!(session.state("w").unwrap().to_vec::<f32>().unwrap(), wanted);
        }
    }
}

#[test]
fn a_large_model_sends_buckets_between_parts_of_its_backward_pass() {
    let Some(world) = as_rank() else { return passes(&mut Job::new().command(2)) };
    let graph = Graph::new();
    let weights = ["first", "second"]
        .map(|name| graph.state(name, Tensor::from_fn([2600, 2600], |_| 0.0_f32).unwrap()));
    let y =
        weights.iter().fold(graph.input("x", DType::F32, (2, 2600)), |x, &weight| x.matmul(weight).sigmoid());
    Optimizer::sgd(1.0).data_parallel(world, 2).minimize(y.sum(..), &weights);
    let explanation = graph.explain(&Device::cpu(), Options::new()).unwrap();
    let large = explanation.kernels.iter().map(|kernel| kernel.kind).filter(|&kind| kind == "contract");
    assert_eq!(large.count(), 5, "{explanation}");
    assert_eq!(format!("{graph:?}").matches("AllReduce").count(), 2);
}
