//! Layers, optimisers and mixed precision.

use fusegraph::ndarray::array;
use fusegraph::{Conv, DType, Device, Graph, Layers, Optimizer, Options, Precision, Session, Tensor};

use crate::support::{devices, input, noise};

fn scalar(session: &Session, name: &str) -> f32 {
    session.state(name).unwrap().item().unwrap()
}

#[test]
fn optimisers_follow_their_formulas() {
    // Two steps down w², from 1, at a rate of 0.1, worked out by hand.
    type Make = for<'g> fn(fusegraph::Node<'g>) -> Optimizer<'g>;
    let cases: [(Make, f32); 4] = [
        (|rate| Optimizer::sgd(rate), 0.64),
        (|rate| Optimizer::sgd(rate).momentum(0.5), 0.54),
        (|rate| Optimizer::sgd(rate).clip_norm(1.0), 0.8),
        (|rate| Optimizer::adamw(rate).momentum(0.0).square_decay(0.0).weight_decay(1.0), 0.62),
    ];
    for (make, wanted) in cases {
        let graph = Graph::new();
        let w = graph.state("w", Tensor::scalar(1.0_f32));
        make(graph.constant(0.1)).minimize(w * w, &[w]);
        let mut session = graph.compile(&Device::cpu(), Options::new()).unwrap().session().unwrap();
        (0..2).for_each(|_| drop(session.run(()).unwrap()));
        assert!(
            (scalar(&session, "w") - wanted).abs() < 1e-5,
            "{} instead of {wanted}",
            scalar(&session, "w")
        );
    }
}

fn classifier(training: bool) -> Graph {
    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 1).training(training);
    let x = layers.conv("conv", input(&graph, "x", (4, 2, 5, 5)), 8, 3, Conv::new());
    let x = layers.batch_norm("norm", x).relu().flatten(1);
    let x = layers.dropout("dropout", x, 0.1);
    let loss = layers.linear("head", x, 3).cross_entropy(array![0_i64, 1, 2, 1]);
    graph.output("loss", loss);
    if training {
        Optimizer::adamw(graph.constant(0.02)).loss_scaling(true).minimize(loss, layers.parameters());
    }
    graph
}

#[test]
fn a_small_net_learns_in_half_precision_and_is_evaluated_on_the_same_state() {
    let x = noise([4, 2, 5, 5], 1);
    for device in devices() {
        let options = Options::new().precision(Precision::F16);
        let [train, evaluate] =
            [true, false].map(|mode| classifier(mode).compile(&device, options.clone()).unwrap());
        let mut session = train.session().unwrap();
        let loss = |session: &mut Session| {
            session.run_with(&evaluate, [("x", &x)]).unwrap().get("loss").unwrap().item::<f32>()
        };
        let before = loss(&mut session).unwrap();
        session.run([("x", &x)]).unwrap();
        let compilations = train.compilations();
        (0..20).for_each(|_| drop(session.run([("x", &x)]).unwrap()));
        assert_eq!(train.compilations(), compilations);
        assert!(
            loss(&mut session).unwrap() < before / 5.0,
            "from {before} to {:?} on {device}",
            loss(&mut session)
        );
    }
}

#[test]
fn a_step_that_overflows_is_skipped_unless_the_product_is_held_in_f32() {
    for (held, steps, scale) in [(Precision::F16, 0, 32768.0), (Precision::F32, 1, 65536.0)] {
        let graph = Graph::new();
        let w = graph.state("w", array![[1.0_f32]]);
        // The gradient, 2, times the first scale is past the largest f16.
        let loss = (input(&graph, "x", (1, 1)).matmul(w).hold(held) * 2.0).sum(..);
        Optimizer::sgd(graph.constant(0.25)).loss_scaling(true).minimize(loss, &[w]);
        let mut session = graph
            .compile(&Device::cpu(), Options::new().precision(Precision::F16))
            .unwrap()
            .session()
            .unwrap();
        session.run([("x", &array![[1.0_f32]])]).unwrap();
        assert_eq!(
            (scalar(&session, "w"), scalar(&session, "optimizer.loss_scale")),
            (1.0 - 0.5 * steps as f32, scale)
        );
    }
}

#[test]
fn groups_of_parameters_have_optimisers_of_their_own() {
    let graph = Graph::new();
    let [a, b] = ["a", "b"].map(|name| graph.state(name, fusegraph::Tensor::scalar(1.0_f32)));
    Optimizer::sgd(0.25).momentum(0.5).minimize(a * b, &[a]);
    Optimizer::sgd(0.5).momentum(0.5).minimize(a * b * 3.0, &[b]);
    let mut session = graph.compile(&Device::cpu(), Options::new()).unwrap().session().unwrap();
    session.run(()).unwrap();
    let states = ["a", "b", "optimizer.velocity.a", "optimizer2.velocity.b"];
    assert_eq!(states.map(|name| scalar(&session, name)), [0.75, -0.5, 1.0, 3.0]);
}

#[test]
fn dropout_keeps_the_mean_and_changes_its_mask() {
    let graph = Graph::new();
    graph.output(
        "y",
        Layers::new(&graph, 3).training(true).dropout("dropout", graph.full(DType::F32, [4000], 1), 0.25),
    );
    let masks = devices().map(|device| {
        let mut session = graph.compile(&device, Options::new()).unwrap().session().unwrap();
        [(); 2].map(|()| session.run(()).unwrap().get("y").unwrap().to_vec::<f32>().unwrap())
    });
    assert!(masks[0] == masks[1] && masks[0][0] != masks[0][1]);
    assert!((masks[0][0].iter().sum::<f32>() / 4000.0 - 1.0).abs() < 0.03);
}

#[test]
fn named_constants_can_be_made_trainable() {
    let graph = Graph::new();
    let loss = (graph.constant(array![1.0_f32]).named("weight")
        * graph.constant(array![3.0_f32]).named("frozen"))
    .sum(..);
    Optimizer::sgd(graph.constant(1.0)).minimize(loss, &graph.make_trainable(|name| name != "frozen"));
    let mut session = graph.compile(&Device::cpu(), Options::new()).unwrap().session().unwrap();
    session.run(()).unwrap();
    assert_eq!(scalar(&session, "weight"), -2.0);
    assert!(session.state("frozen").is_err());
}
