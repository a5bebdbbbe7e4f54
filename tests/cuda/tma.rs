//! The warp-specialised TMA kernels. Without a Hopper GPU, each test runs on a simulated one.

use std::collections::VecDeque;

use fusegraph::{Attention, Conv, DType, Graph, Node, Options, Outputs, Precision, Tensor};

use crate::environment::{child, passes};
use crate::seeded::noise;
use crate::{Case, Pair, data, gpu};

pub fn on_hopper(test: impl FnOnce()) {
    if gpu().compute_capability() == Some((9, 0)) {
        return test();
    }
    passes(&mut child("sm_90", &["--exact", std::thread::current().name().unwrap()]));
}

fn halves(shape: &[usize]) -> Tensor {
    data(shape).cast(DType::F16).unwrap()
}

/// An `f32` that is stored in 16 bits, and channels-last if a conv reads it.
fn computed<'c>(case: &'c Case, shape: &[usize]) -> Node<'c> {
    case.input(shape).maximum(-0.75)
}

fn in_f16() -> Options {
    Options::new().precision(Precision::F16)
}

/// Asserts that every matmul, conv and attention of the graph uses TMA, at the sizes that `explain` assumes.
#[track_caller]
fn assert_uses_tma(graph: &Graph) {
    let program = graph.compile(&fusegraph::Device::cpu(), in_f16().targets(["sm_90"])).unwrap();
    for kernel in program.explain().kernels.iter().filter(|it| ["contract", "attention"].contains(&it.kind)) {
        assert!(
            kernel.source.as_ref().unwrap().contains("TensorMap"),
            "{:?} does not use TMA",
            kernel.results
        );
    }
}

#[test]
fn every_tile_is_exact_with_a_residual() {
    on_hopper(|| {
        let graph = Graph::new();
        let rows = graph.dim("rows");
        let x = graph.input("x", DType::F32, (rows, 136));
        let residual = graph.input("residual", DType::F32, (rows, 200));
        graph.output("y", (x.abs().matmul(data(&[136, 200])) + data(&[200]) + residual).relu());
        assert_uses_tma(&graph);
        let pair = Pair::with(&graph, in_f16(), 0.0);
        for rows in [0, 3, 65, 2200, 26_000] {
            pair.check(&[data(&[rows, 136]), data(&[rows, 200])]);
        }
    });
}

#[test]
fn a_named_k_may_be_empty_or_split() {
    on_hopper(|| {
        let graph = Graph::new();
        let x = graph.input("x", DType::F16, (graph.dim("depth"), 40));
        let y = graph.input("y", DType::F16, (graph.dim("depth"), 24));
        graph.output("z", x.transpose(0, 1).matmul(y));
        assert_uses_tma(&graph);
        let pair = Pair::with(&graph, in_f16(), 0.0);
        for depth in [0, 1, 200, 2056, 16_392] {
            pair.check(&[halves(&[depth, 40]), halves(&[depth, 24])]);
        }
    });
}

#[test]
fn operands_may_be_batched_sliced_and_transposed() {
    on_hopper(|| {
        let case = Case::default();
        let (a, b) = (case.given(halves(&[2, 3, 40, 72])), case.given(halves(&[2, 3, 72, 48])));
        case.output(a.matmul(b));
        case.output(a.slice(3, 8..29).matmul(b.slice(2, 3..24).slice(3, 8..41)));
        case.output(a.transpose(1, 2).matmul(halves(&[72, 33])));
        case.output(a.transpose(2, 3).matmul(a).transpose(2, 3));
        assert_uses_tma(&case.graph);
        case.check_with(in_f16(), 0.0);
    });
}

#[test]
fn windows_of_every_kind_are_exact() {
    on_hopper(|| {
        let case = Case::default();
        let x = computed(&case, &[3, 72, 9, 7]);
        case.output(x.conv(data(&[40, 72, 3, 3]), Conv::new().pad(1)).relu());
        case.output(x.conv(data(&[16, 72, 3, 2]), Conv::new().pad([2, 0]).dilation([2, 1]).stride([1, 2])));
        case.output(x.conv(data(&[16, 72, 1, 3]), Conv::new().pad_ends(0, 2).stride([3, 1])));
        case.output(x.conv(data(&[24, 72, 1, 1]), Conv::new().stride(2)));
        case.output(computed(&case, &[1, 16, 12, 11]).conv(data(&[8, 16, 2, 2]), Conv::new().stride(2)));
        case.output(computed(&case, &[1, 32, 150]).conv(data(&[8, 32, 3]), Conv::new().pad(40).dilation(30)));
        let volume = computed(&case, &[2, 16, 4, 5, 6]);
        case.output(volume.conv(data(&[8, 16, 2, 3, 1]), Conv::new().pad([0, 2, 1]).stride([1, 2, 3])));
        assert_uses_tma(&case.graph);
        // A tensor map cannot describe these.
        case.output(x.conv(data(&[8, 72, 2, 2]), Conv::new().stride(9).pad(3)));
        case.output(volume.conv(data(&[8, 16, 1, 1, 2]), Conv::new().pad([0, 0, 17])));
        case.output(volume.conv(data(&[8, 16, 1, 1, 2]), Conv::new().pad([0, 0, 16]).dilation([1, 1, 32])));
        case.check_with(in_f16(), 0.0);
    });
}

#[test]
fn attention_takes_any_lengths_and_a_mask() {
    on_hopper(|| {
        let graph = Graph::new();
        let (queries, keys) = (graph.dim("queries"), graph.dim("keys"));
        let query = graph.input("query", DType::F16, (2, 4, queries, 24));
        let key = graph.input("key", DType::F16, (2, 2, keys, 24));
        let value = graph.input("value", DType::F16, (2, 2, keys, 72));
        graph.output("y", query.attention(key, value, Attention::new().causal(true)));
        assert_uses_tma(&graph);
        let pair = Pair::with(&graph, in_f16(), 2e-3);
        for (queries, keys) in [(1, 1), (5, 128), (70, 700), (3, 0), (4500, 9)] {
            pair.check(&[halves(&[2, 4, queries, 24]), halves(&[2, 2, keys, 24]), halves(&[2, 2, keys, 72])]);
        }

        let case = Case::default();
        let products = case.given(halves(&[2, 70, 64])).matmul(case.given(halves(&[2, 64, 136])));
        let weights = (products * 0.5 / 3.0 + case.given(halves(&[70, 136]))).softmax(-1);
        case.output(weights.matmul(case.given(halves(&[2, 136, 64]))));
        assert_uses_tma(&case.graph);
        assert_eq!(case.check_with(in_f16(), 4e-3).kinds(), ["attention"]);
    });
}

/// `setmaxnreg.inc` blocks until the block has the registers to give, which the simulator does not show.
#[test]
fn blocks_start_with_all_the_registers_that_their_warps_share_out() {
    gpu();
    let graph = Graph::new();
    let input = |name: &str, shape: &[usize]| graph.input(name, DType::F16, shape);
    graph.output("narrow", input("a", &[400_000, 2048]).matmul(halves(&[2048, 8])));
    graph.output("wide", input("b", &[60_000, 2048]).matmul(input("c", &[2048, 256])));
    let heads = input("heads", &[1, 40, 512, 16]);
    graph.output("attention", heads.attention(heads, heads, Attention::new()));
    let program = graph.compile(&fusegraph::Device::cpu(), in_f16().targets(["sm_90"])).unwrap();
    let kernels = program.explain().kernels.iter();
    let sharing = kernels.filter(|it| it.source.as_ref().unwrap().contains("__launch_bounds__(384"));
    assert_eq!(Vec::from_iter(sharing.map(|it| it.registers)), [Some((2 * 232 + 40) / 3); 3]);
}

#[test]
fn replays_on_fresh_data_in_moving_buffers_have_the_bits_of_plain_launches() {
    on_hopper(|| {
        let graph = Graph::new();
        let x = graph.input("x", DType::F16, [1, 8, 8, 32]);
        let image = x.cast(DType::F32).permute([0, 3, 1, 2]).abs();
        let pixels = image.conv(data(&[32, 32, 3, 3]), Conv::new().pad(1)).permute([0, 2, 3, 1]);
        let tokens = pixels.reshape([1, 1, 64, 32]).layer_norm(data(&[32]), data(&[32]), 1e-5);
        graph.output("mixed", tokens.attention(tokens, tokens, Attention::new()));
        // Its operand is the input itself, so its tensor map moves. Its K is long enough to be split.
        let long = graph.input("long", DType::F16, [8, 8192]);
        graph.output("split", long.matmul(halves(&[8192, 8])));
        assert_uses_tma(&graph);
        let kernels = graph.compile(&gpu(), in_f16()).unwrap().kernels().unwrap();
        assert!(kernels.iter().any(|kernel| kernel.launches.len() == 2), "no matmul is split");

        let program = graph.compile(&gpu(), in_f16()).unwrap();
        assert!(program.explain().kernels.iter().any(|kernel| kernel.stream > 0));
        let inputs = |seed: usize| {
            let fresh =
                |shape: &[usize]| noise(shape, seed).cast(DType::F16).unwrap().to_device(&gpu()).unwrap();
            [("x", fresh(&[1, 8, 8, 32])), ("long", fresh(&[8, 8192]))]
        };
        let bits = |outputs: &Outputs| {
            let values =
                outputs.iter().flat_map(|(_, it)| it.cast(DType::F32).unwrap().to_vec::<f32>().unwrap());
            values.map(f32::to_bits).collect::<Vec<_>>()
        };
        // A program's first run has no CUDA graph.
        let plain = |seed| bits(&graph.compile(&gpu(), in_f16()).unwrap().run(inputs(seed)).unwrap());
        let (wanted, mut kept) = ([0, 1, 2, 3, 4].map(plain), VecDeque::new());
        for seed in (0..wanted.len()).cycle().take(200) {
            let given = inputs(seed);
            let outputs = program.run(given.clone()).unwrap();
            assert!(bits(&outputs) == wanted[seed], "a replay differs");
            // Three sets of buffers take turns, so each meets all five sets of data.
            kept.push_back((given, outputs));
            kept.drain(..kept.len().saturating_sub(2));
        }
        gpu().check_feature("graph-replay").unwrap();
    });
}
