//! What fuses into what. Every graph here is also checked against the reference, on both back ends.

mod support;

use fusegraph::{Attention, Conv, Device, Graph, Node, Options, Pool, Recurrent, Scan};
use support::{input, noise, verified};

#[track_caller]
fn assert_kernels(graph: &Graph, kinds: &[&str]) {
    let program = verified(graph);
    let found: Vec<_> = program.explain().kernels.iter().map(|kernel| kernel.kind).collect();
    assert_eq!(found, kinds, "\n{}", program.explain());
}

/// conv + batch norm, with `weight` making each parameter from a name and a shape.
fn conv_norm<'g>(x: Node<'g>, weight: impl Fn(&str, &[usize]) -> Node<'g>) -> Node<'g> {
    let [gamma, beta, mean, variance] = ["gamma", "beta", "mean", "variance"].map(|name| weight(name, &[8]));
    x.conv(weight("filter", &[8, 8, 3, 3]), Conv::new().pad(1)).batch_norm(
        gamma,
        beta,
        mean,
        variance.abs(),
        0.1,
    )
}

#[test]
fn conv_norm_relu_is_one_kernel() {
    for (constant, residual) in [(true, false), (true, true), (false, false), (false, true)] {
        let graph = Graph::new();
        let x = input(&graph, "x", (graph.dim("batch"), 8, 9, 7));
        let y = conv_norm(x, |name, shape| match constant {
            true => graph.constant(noise(shape, name.len())),
            false => input(&graph, name, shape),
        });
        graph.output("y", if residual { y + x } else { y }.relu());
        assert_kernels(&graph, &["contract"]);
    }
}

#[test]
fn explain_names_the_ops_that_were_fused() {
    let graph = Graph::new();
    graph.output(
        "y",
        conv_norm(input(&graph, "x", (1, 8, 4, 4)), |_, shape| graph.constant(noise(shape, 3))).relu(),
    );
    assert_eq!(verified(&graph).explain().kernels[0].ops, ["conv", "batch_norm", "relu"]);
}

#[test]
fn elementwise_work_is_one_kernel_however_it_is_shared() {
    let graph = Graph::new();
    let (x, y) = (input(&graph, "x", (graph.dim("rows"), 33)), input(&graph, "y", (33, graph.dim("rows"))));
    let (a, b) = (x.sigmoid(), (y.transpose(0, 1) + input(&graph, "bias", [33])).tanh());
    graph.output("sum", a + b * a);
    graph.output("product", (a * b).exp());
    assert_kernels(&graph, &["map"]);
}

#[test]
fn a_long_chain_is_cut_only_when_a_kernel_is_full() {
    for (length, kernels) in [(100, 1), (300, 2)] {
        let graph = Graph::new();
        graph.output("y", (0..length).fold(input(&graph, "x", [3]), |x, _| x.abs() * 0.5 - x * 0.25 + 1.0));
        assert_kernels(&graph, &vec!["map"; kernels]);
    }
}

#[test]
fn reductions_take_the_work_around_them() {
    let graph = Graph::new();
    let shape = (graph.dim("rows"), 3, 48);
    let h = (input(&graph, "x", shape) + input(&graph, "y", shape)).tanh();
    graph.output("y", h.layer_norm(noise([48], 1), noise([48], 2), 1e-5).softmax(-1));
    graph.output("largest", h.max(-1));
    assert_kernels(&graph, &["row"]);
}

#[test]
fn moments_of_one_value_share_a_kernel() {
    let graph = Graph::new();
    let x = input(&graph, "x", (6, 20));
    let (mean, square) = (x.mean_keepdims(1), (x * x).mean_keepdims(1));
    graph.output("y", (x - mean) / (square - mean * mean).sqrt());
    assert_kernels(&graph, &["row"]);
}

#[test]
fn a_norm_fuses_across_reshapes() {
    let graph = Graph::new();
    let x = input(&graph, "x", (graph.dim("batch"), 6, 4, 5));
    let groups = x.reshape((x.dim(0), 2, -1));
    graph.output("y", ((groups - groups.mean_keepdims(2)).reshape(x.shape()) * noise([6, 1, 1], 1)).swish());
    assert_kernels(&graph, &["row"]);
}

#[test]
fn reductions_along_different_axes_do_not_fuse() {
    let graph = Graph::new();
    graph.output("y", input(&graph, "x", (7, 7)).softmax(1).softmax(0));
    assert_kernels(&graph, &["row", "row"]);
}

#[test]
fn a_value_read_through_a_transpose_is_stored_first() {
    let graph = Graph::new();
    let product = input(&graph, "x", (9, 4)).matmul(noise([4, 9], 1));
    graph.output("y", product + product.transpose(0, 1));
    assert_kernels(&graph, &["contract", "map"]);
}

#[test]
fn a_matmul_takes_an_epilogue_across_a_reshape() {
    let graph = Graph::new();
    let x = input(&graph, "x", (graph.dim("batch"), graph.dim("length"), 16));
    graph.output(
        "y",
        (x.reshape((-1, 16)).matmul(noise([16, 16], 1)) + noise([16], 2)).reshape(x.shape()).gelu() + x,
    );
    assert_kernels(&graph, &["contract"]);
}

#[test]
fn an_activation_stays_with_its_conv_and_not_with_the_pool() {
    let graph = Graph::new();
    let y = input(&graph, "x", (2, 3, 12, 12)).conv(noise([5, 3, 3, 3], 1), Conv::new()).relu();
    graph.output("y", y.max_pool(Pool::new(3).stride(2).pad(1)));
    let program = verified(&graph);
    let ops: Vec<_> = program.explain().kernels.iter().map(|kernel| kernel.ops.join("+")).collect();
    assert_eq!(ops, ["conv+relu", "max_pool"]);
}

#[test]
fn producers_write_straight_into_a_concat() {
    let graph = Graph::new();
    let x = input(&graph, "x", (1, 4, 6, 6));
    let branches = (1..4).map(|seed| x.conv(noise([seed + 2, 4, 3, 3], seed), Conv::new().pad(1)).relu());
    graph.output("y", graph.concat(1, branches).conv(noise([2, 12, 1, 1], 9), Conv::new()));
    assert_kernels(&graph, &["contract"; 4]);
}

#[test]
fn self_attention_is_three_kernels() {
    let graph = Graph::new();
    let (batch, length) = (graph.dim("batch"), graph.dim("length"));
    let x = input(&graph, "x", (batch, length, 32));
    let [query, key, value] = [1, 2, 3].map(|seed| {
        (x.matmul(noise([32, 32], seed)) + noise([32], seed)).reshape((batch, length, 4, 8)).transpose(1, 2)
    });
    let mixed = query.attention(key, value, Attention::new().causal(true)).transpose(1, 2).reshape(x.shape());
    graph.output("y", mixed.matmul(noise([32, 32], 4)) + x);
    assert_kernels(&graph, &["contract", "attention", "contract"]);
}

#[test]
fn scales_on_queries_and_keys_cost_no_kernel() {
    type Projections = for<'g> fn(Node<'g>) -> [Node<'g>; 3];
    let projections: [Projections; 3] = [
        |x| [1, 2, 3].map(|seed| x.matmul(noise([32, 32], seed)).reshape((2, -1, 4, 8)).transpose(1, 2)),
        |x| {
            let all = x.matmul(noise([32, 96], 1)) + noise([96], 2);
            [32, 0, 64].map(|first| all.slice(2, first..first + 32).reshape((2, -1, 4, 8)).transpose(1, 2))
        },
        |x| {
            let all = x.matmul(noise([32, 96], 1)).reshape((2, -1, 3, 4, 8)).permute([2, 0, 3, 1, 4]);
            [0, 1, 2].map(|part| all.slice(0, part..=part).squeeze(0))
        },
    ];
    for project in projections {
        let graph = Graph::new();
        let [query, key, value] = project(input(&graph, "x", (2, graph.dim("length"), 32)));
        graph.output("y", (query * 0.6).matmul(key.transpose(2, 3) / 1.7).softmax(-1).matmul(value));
        assert_kernels(&graph, &["contract", "attention"]);
    }
}

#[test]
fn masked_attention_is_one_kernel() {
    let graph = Graph::new();
    let x = input(&graph, "x", (2, graph.dim("length"), 8));
    let mask = input(&graph, "mask", (x.dim(1), 1)).greater(0);
    graph.output("y", x.attention(x, x, Attention::new().mask(mask)));
    assert_kernels(&graph, &["attention"]);
}

#[test]
fn attention_whose_weights_are_read_elsewhere_stays_apart() {
    let graph = Graph::new();
    let x = input(&graph, "x", (2, 6, 8));
    let weights = x.matmul(x.transpose(1, 2)).softmax(-1);
    graph.output("y", weights.matmul(x));
    graph.output("weights", weights);
    assert_kernels(&graph, &["contract", "row", "contract"]);
}

#[test]
fn an_lstm_step_is_two_kernels_with_the_projection_hoisted() {
    let graph = Graph::new();
    let x = input(&graph, "x", (graph.dim("steps"), 2, 6));
    graph.output("y", x.recurrent(Recurrent::lstm(noise([16, 6], 1), noise([16, 4], 2))).0);
    let program = verified(&graph);
    let kernels = &program.explain().kernels;
    let in_loop: Vec<_> =
        kernels.iter().filter(|kernel| kernel.loop_depth == 1).map(|kernel| kernel.kind).collect();
    assert_eq!(in_loop, ["contract", "map"], "\n{}", program.explain());
}

#[test]
fn scans_nest() {
    let graph = Graph::new();
    let x = input(&graph, "x", (graph.dim("outer"), 4, 3));
    let (last, rows) = graph.scan(graph.constant(noise([3], 1)), x, Scan::new(), |outer, block| {
        graph.scan(outer * 0.5, block, Scan::new().reverse(true), |inner, row| {
            ((inner * outer + row).tanh(), inner)
        })
    });
    graph.output("last", last);
    graph.output("rows", rows);
    assert!(verified(&graph).explain().kernels.iter().any(|kernel| kernel.loop_depth == 2));
}

#[test]
fn a_carry_that_no_step_reads_is_overwritten_after_its_initial_value() {
    let graph = Graph::new();
    let (xs, initial) = (input(&graph, "xs", (4, 3)), input(&graph, "initial", [3]));
    let (last, ()) = graph.scan(initial.exp(), xs, Scan::new(), |_, x| (x.tanh(), ()));
    graph.output("last", last);
    verified(&graph);
}

#[test]
fn a_broadcast_as_long_as_a_row_is_not_taken_for_the_row() {
    let graph = Graph::new();
    let weights = input(&graph, "x", (3, 4)).softmax(-1);
    graph.output("repeated", weights.unsqueeze(1).expand((3, 4, 4)));
    graph.output("negated", -weights.unsqueeze(2).expand((3, 4, 4)));
    verified(&graph);
}

#[test]
fn constants_equal_work_and_dead_work_cost_no_kernels() {
    let graph = Graph::new();
    let (x, weight) = (input(&graph, "x", (3, 8)), graph.constant(noise([8, 8], 1)));
    let twice = || x.matmul(weight.matmul(weight).softmax(0));
    _ = x.matmul(noise([8, 2], 2));
    graph.output("y", twice() * twice());
    assert_kernels(&graph, &["contract"]);
}

#[test]
fn independent_branches_land_on_different_streams() {
    let graph = Graph::new();
    let x = input(&graph, "x", (1, 4, 8, 8));
    let branch = |seed: usize| {
        (0..2).fold(x, |x, layer| x.conv(noise([4, 4, 3, 3], seed + layer), Conv::new().pad(1)).relu())
    };
    graph.output("left", branch(10));
    graph.output("right", branch(20));
    let streams: Vec<_> = verified(&graph).explain().kernels.iter().map(|kernel| kernel.stream).collect();
    assert_eq!(streams, [0, 0, 1, 1]);
}

#[test]
fn without_fusion_each_op_is_a_kernel() {
    let graph = Graph::new();
    graph.output("y", (input(&graph, "x", [9]) * 2.0 + 1.0).relu());
    let options = Options::new().fuse(false);
    assert_eq!(graph.compile(&Device::cpu(), options.clone()).unwrap().explain().kernels.len(), 3);
    assert!(graph.verify(&Device::cpu(), options, [("x", noise([9], 1))]).unwrap().is_none());
}
