//! Ways to train in less memory: attention's backward pass, recomputation and gradient accumulation.

use fusegraph::{Attention, DType, Device, Graph, Layers, Node, Optimizer, Options, Tensor};

use crate::support::noise;

fn workspace(graph: &Graph) -> u64 {
    graph.explain(&Device::cpu(), Options::new()).unwrap().memory.workspace
}

#[test]
fn attentions_gradient_in_chunks_is_that_of_its_formula() {
    gpusim_harness::ensure_cuda();
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (4, graph.dim("tokens"), 8));
    let (bias, key, value) =
        (x.slice(0, ..1).matmul(x.slice(0, 1..2).transpose(1, 2)), x.slice(0, ..2).sin(), x.slice(0, 2..));
    let fused = x.attention(key, value, Attention::new().causal(true).window(200).mask(bias));
    let [key, value] = [key, value].map(|it| it.take(0, graph.iota(4) / 2));
    let distance = graph.iota(x.dim(1)).unsqueeze(1) - graph.iota(x.dim(1));
    let scores = x.matmul(key.transpose(1, 2)) / 8_f64.sqrt() + bias;
    let spelled = (distance.greater_equal(0) & distance.less(200))
        .select(scores, f64::NEG_INFINITY)
        .softmax(-1)
        .matmul(value);
    let [got, wanted] = [fused, spelled].map(|y| graph.grad((y * y).sum(..), x));
    graph.output("error", (got - wanted).abs().max(..) / wanted.abs().max(..));
    for device in [Device::cpu(), Device::cuda(0).unwrap()] {
        let program = graph.compile(&device, Options::new()).unwrap();
        for tokens in [5, 257] {
            let outputs = program.run([("x", noise([4, tokens, 8], tokens))]).unwrap();
            assert!(
                outputs.get("error").unwrap().item::<f32>().unwrap() < 1e-5,
                "{tokens} tokens on {device}"
            );
        }
    }
}

#[test]
fn training_attention_takes_memory_linear_in_the_length() {
    let [short, long] = [2048, 4096].map(|tokens| {
        let graph = Graph::new();
        let (mut layers, x) = (Layers::new(&graph, 0), graph.input("ids", DType::I64, (1, tokens)));
        let x = layers.embedding("tokens", x, 100, 64);
        let y = layers.attention("mix", x, 4, Attention::new().causal(true));
        Optimizer::adamw(1e-3).minimize(y.mean_squared_error(0), layers.parameters());
        workspace(&graph)
    });
    assert!(long as f64 <= 2.1 * short as f64 && long < 4 * 4096 * 4096 * 4 / 3, "{short} {long}");
}

#[test]
fn recomputation_keeps_the_gradients_and_drops_the_activations() {
    let [kept, recomputed] = [false, true].map(|recomputes| {
        let graph = Graph::new();
        let (mut layers, mut x) = (Layers::new(&graph, 0), graph.input("x", DType::F32, (512, 8)));
        for block in 0..8 {
            let mut body = |x| -> Node<'_> {
                let wide = layers.linear(&format!("widen{block}"), x, 256).gelu();
                x + layers.linear(&format!("narrow{block}"), wide, 8)
            };
            x = if recomputes { graph.recompute(x, body) } else { body(x) };
        }
        graph.output("slope", graph.grad(x.mean_squared_error(0), layers.parameters()[0]));
        let outputs = graph.run([("x", noise([512, 8], 1))]).unwrap();
        (outputs.get("slope").unwrap().to_array::<f32>().unwrap(), workspace(&graph))
    });
    assert!(
        (&kept.0 - recomputed.0).iter().all(|error| error.abs() < 1e-6)
            && kept.0.iter().any(|it| it.abs() > 1e-3)
    );
    assert!(2 * recomputed.1 < kept.1, "{} {}", recomputed.1, kept.1);
}

#[test]
fn accumulated_runs_take_the_steps_of_their_joint_batch() {
    let [whole, accumulated] = [1, 3].map(|runs| {
        let graph = Graph::new();
        let (mut layers, x) = (Layers::new(&graph, 0), graph.input("x", DType::F32, (6 / runs, 4)));
        let loss = layers.linear("line", x, 2).mean_squared_error(1);
        Optimizer::adamw(0.1)
            .clip_norm(0.5)
            .loss_scaling(true)
            .accumulate(runs)
            .minimize(loss, layers.parameters());
        let mut session = graph.compile(&Device::cpu(), Options::new()).unwrap().session().unwrap();
        for step in 0..4 {
            for part in noise([6, 4], step).as_slice::<f32>().unwrap().chunks(24 / runs) {
                session.run([("x", Tensor::from_vec(part.to_vec(), [6 / runs, 4]).unwrap())]).unwrap();
            }
        }
        assert_eq!(session.state("optimizer.steps").unwrap().item::<i64>().unwrap(), 4);
        session.state("line.weight").unwrap().to_array::<f32>().unwrap()
    });
    assert!((whole - accumulated).iter().all(|error| error.abs() < 1e-5));
}

#[test]
fn a_gradient_of_ones_own_is_never_lost_in_a_body() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, ());
    let y = graph.cond(x.greater(0), || x.round().with_gradient(x, |upstream| upstream), || x);
    _ = graph.grad(y, x);
    assert!(graph.check().unwrap_err().to_string().contains("a gradient of your own inside a branch"));
}
