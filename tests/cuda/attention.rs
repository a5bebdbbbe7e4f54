//! Attention kernels, in every precision and at the edges of every tile.

use fusegraph::{Attention, DType, Graph, Options, Precision, Tensor};

use crate::gemm::{PRECISIONS, options};
use crate::{Case, Pair, data};

#[test]
fn attention_is_one_kernel_at_any_length() {
    for (precision, tolerance) in PRECISIONS.into_iter().zip([2e-5, 1e-3, 1e-3, 8e-3]) {
        let graph = Graph::new();
        let query = graph.input("query", DType::F32, (2, 4, graph.dim("queries"), 24));
        let key = graph.input("key", DType::F32, (2, 2, graph.dim("keys"), 24));
        let value = graph.input("value", DType::F32, (2, 2, graph.dim("keys"), 72));
        graph.output("y", query.attention(key, value, Attention::new().causal(true)));
        let pair = Pair::with(&graph, options(precision), tolerance);
        assert_eq!(pair.kinds(), ["attention"]);
        for (queries, keys) in [(1, 1), (5, 64), (70, 130), (3, 0)] {
            pair.check(&[data(&[2, 4, queries, 24]), data(&[2, 2, keys, 24]), data(&[2, 2, keys, 72])]);
        }
    }
}

#[test]
fn sixteen_bit_attention_takes_heads_of_any_width() {
    for (heads, features) in [(1, 256), (1, 80), (128, 32)] {
        let case = Case::default();
        let half = |length| case.given(data(&[1, heads, length, features]).cast(DType::F16).unwrap());
        let keys = if heads == 1 { 300 } else { 9 };
        case.output(half(66).attention(half(keys), half(keys), Attention::new()));
        assert_eq!(case.check_with(Options::new(), 2e-3).kinds(), ["attention"]);
    }
}

#[test]
fn attention_may_divide_its_products() {
    let case = Case::default();
    let products = case.input(&[1, 2, 5, 16]).matmul(case.input(&[1, 2, 16, 70]));
    case.output((products / 3.0).softmax(-1).matmul(case.input(&[1, 2, 70, 8])));
    assert_eq!(case.check_with(options(Precision::F16), 1e-3).kinds(), ["attention"]);
}

#[test]
fn attention_survives_rows_that_are_masked_in_part_or_whole() {
    let masked = |at: usize| match (at / 100, at % 100) {
        (0, _) | (1, ..70) | (2, 10..) => f32::NEG_INFINITY,
        (3, 80) => f32::NAN,
        _ => 0.0,
    };
    for zeroes_nan in [false, true] {
        let case = Case::default();
        let mask = case.given(Tensor::from_vec((0..500).map(masked).collect(), [5, 100]).unwrap());
        let weights = (case.input(&[1, 2, 5, 16]).matmul(case.input(&[1, 2, 16, 100])) + mask).softmax(-1);
        let weights = if zeroes_nan { weights.is_nan().select(0.0, weights) } else { weights };
        case.output(weights.matmul(case.input(&[1, 2, 100, 8])));
        assert_eq!(case.check().kinds(), ["attention"]);
    }
}

#[test]
fn tensor_core_softmax_takes_scores_of_any_size() {
    // Each row has its own offset, which moves its maximum to one side of the limit for the FMA or across it.
    let mask = |at: usize| match (at / 300, at % 300) {
        (0, _) => f32::MIN,
        (1, ..200) | (2, 100..) => -1e30,
        (3, key) => 704.0 + (key / 32) as f32,
        (4, _) => -4096.0,
        (5, 250) => f32::NAN,
        (6, 150) => f32::INFINITY,
        (7, _) | (8, ..290) => f32::NEG_INFINITY,
        _ => 0.0,
    };
    let case = Case::default();
    let half = |shape: &[usize]| case.given(data(shape).cast(DType::F16).unwrap()).cast(DType::F32);
    let (query, key, value) = (half(&[1, 2, 40, 32]), half(&[1, 2, 300, 32]), half(&[1, 2, 300, 32]));
    let mask = case.given(Tensor::from_vec((0..40 * 300).map(mask).collect(), [40, 300]).unwrap());
    case.output((query.matmul(key.transpose(2, 3)) * 0.25 + mask).softmax(-1).matmul(value));
    let large = data(&[1, 2, 40, 32]).to_vec::<f32>().unwrap().into_iter().map(|it| it * 4096.0).collect();
    let large = Tensor::from_vec(large, [1, 2, 40, 32]).unwrap().cast(DType::F16).unwrap();
    for query in [query, case.given(large).cast(DType::F32)] {
        for scale in [0.25, -0.25, -2.0] {
            // With the same keys, the outputs would share their scores.
            case.output(query.attention(
                half(&[1, 2, 300, 32]),
                value,
                Attention::new().scale(scale).causal(true),
            ));
        }
    }
    let pair = case.check_with(options(Precision::F16), 1e-3);
    assert_eq!(pair.kinds().into_iter().filter(|&kind| kind == "attention").count(), 7);
}

#[test]
fn few_queries_split_their_keys_among_blocks() {
    for (precision, tolerance) in PRECISIONS.into_iter().zip([2e-5, 1e-3, 1e-3, 8e-3]) {
        let graph = Graph::new();
        let query = graph.input("query", DType::F32, (1, 4, graph.dim("queries"), 32));
        let [key, value] =
            ["key", "value"].map(|name| graph.input(name, DType::F32, (1, 2, graph.dim("keys"), 32)));
        graph.output("all", query.attention(key, value, Attention::new()));
        graph.output("window", query.attention(value, key, Attention::new().causal(true).window(90)));
        let pair = Pair::with(&graph, options(precision), tolerance);
        for (queries, keys) in [(1, 256), (3, 1100)] {
            pair.check(&[data(&[1, 4, queries, 32]), data(&[1, 2, keys, 32]), data(&[1, 2, keys, 32])]);
        }
    }
}
