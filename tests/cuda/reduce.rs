//! Reduction, scan and top-k kernels, on each side of every length at which their strategy changes.

use fusegraph::{Conv, DType, Graph, Options, Pool, Precision, Tensor};

use crate::{Case, Pair, data};

#[test]
fn rows_of_any_length_take_two_rounds_of_compilation() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [graph.dim("rows"), graph.dim("length")]);
    graph.output("softmax", (x * 3.0).softmax(1) * 100.0);
    graph.output("sum", x.sum(1));
    graph.output("column softmax", x.log_softmax(0));
    let pair = Pair::new(&graph);
    let lengths = [0, 1, 16, 17, 128, 129, 256, 257, 1024, 1025, 2049, 8192, 8193, 66_000];
    for shape in lengths.into_iter().flat_map(|length| [[3, length], [length, 2]]) {
        pair.check(&[data(&shape)]);
    }
    assert_eq!(pair.program.compilations(), 2);
}

#[test]
fn rows_of_a_fixed_length_use_vectors_and_small_groups() {
    for (rows, length) in [(37, 3), (37, 12), (37, 40), (600, 384), (37, 1000), (5, 4100), (2, 40_000)] {
        let case = Case::default();
        let (x, gamma) = (case.input(&[rows, length]), case.input(&[length]));
        case.output((x + gamma).layer_norm(gamma, data(&[length]), 1e-5));
        assert_eq!(case.check().kinds(), ["row"]);
    }
}

#[test]
fn columns_are_taken_in_vectors_through_every_pass() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("batch"), graph.dim("length"), 12));
    let shared = graph.input("shared", DType::F32, (graph.dim("length"), 1));
    graph.output("softmax", (x * 3.0 + shared.exp()).softmax(1) * 100.0);
    graph.output("largest", x.argmax(1));
    graph.output("spread", (x - x.mean_keepdims([0, 1])).abs().sum([0, 1]));
    let pair = Pair::new(&graph);
    for (batch, length) in [(2, 1), (3, 16), (3, 17), (1, 1025), (1, 8200)] {
        pair.check(&[data(&[batch, length, 12]), data(&[length, 1])]);
    }
    for length in [7, 100, 3000] {
        let case = Case::default();
        case.output(case.input(&[length, 24]).log_softmax(0));
        case.check();
    }
    let case = Case::default();
    case.output(case.input(&[33, 65_601]).sum(0));
    case.check();
}

#[test]
fn several_named_axes_reduce_together() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("batch"), 3, graph.dim("length"), 4));
    graph.output("centred", x - x.mean_keepdims([0, 2, 3]));
    graph.output("refolded", x.transpose(0, 2).reshape((x.dim(0), 3, x.dim(2), 4)).sum(2));
    let pair = Pair::new(&graph);
    for (batch, length) in [(1, 1), (7, 9), (64, 3), (13, 700)] {
        pair.check(&[data(&[batch, 3, length, 4])]);
    }
}

#[test]
fn depthwise_convs_are_exact_in_strips_and_alone() {
    for precision in [Precision::F32, Precision::F16] {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, (2, graph.dim("height"), graph.dim("width"), 8));
        let (x, conv) = (x.permute([0, 3, 1, 2]), || Conv::new().groups(8));
        let trained = graph.input("trained", DType::F32, [8, 1, 2, 3]);
        graph.output("plain", (x.conv(data(&[8, 1, 3, 3]), conv().pad(1)) + x).relu());
        graph.output("strided", x.conv(data(&[8, 1, 5, 5]), conv().pad(2).stride([1, 2])));
        graph.output("dilated", x.conv(trained, conv().pad_ends(3, 1).dilation(2)));
        let pair = Pair::with(&graph, Options::new().precision(precision), 0.0);
        for (height, width) in [(1, 1), (5, 11), (130, 203)] {
            pair.check(&[data(&[2, height, width, 8]), data(&[8, 1, 2, 3])]);
        }
    }
}

#[test]
fn every_type_reduces() {
    let case = Case::default();
    let x = case.input(&[5, 300]);
    for dtype in [DType::I8, DType::U16, DType::I32, DType::I64, DType::F64] {
        let x = (x * 100.0).cast(dtype);
        for node in [x.sum(1), x.max(1), x.min(0), x.slice(1, ..5).product(1), x.argmax(1)] {
            case.output(node);
        }
    }
    case.output(x.greater(0.9).max(1));
    case.output(x.log().max(1));
    case.check();
}

#[test]
fn windows_are_pooled() {
    let case = Case::default();
    let x = case.input(&[2, 5, 11, 9]);
    case.output(x.max_pool(Pool::new(3).stride(2).pad(1)));
    case.output(x.avg_pool(Pool::new([2, 3]).pad(1)));
    case.output(x.mean([0, 2, 3]));
    let channels_last = x.conv(data(&[8, 5, 1, 1]), Conv::new());
    case.output(channels_last.max_pool(Pool::new(3).stride(2).pad(1)));
    let averaged = channels_last.avg_pool(Pool::new(3).pad(1));
    case.output(averaged.conv(data(&[8, 1, 3, 3]), Conv::new().groups(8).pad(1)).max([2, 3]));
    case.check();
}

#[test]
fn scans_and_top_k_keep_their_order() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [graph.dim("rows"), graph.dim("length")]);
    graph.output("sums", x.cumsum(1));
    graph.output("column sums", (x * 16.0).cast(DType::I16).cumsum(0));
    graph.output("top", x.top_k(1, 4).1);
    let pair = Pair::new(&graph);
    for shape in [[300, 4], [3, 33], [2, 1024], [2, 1300]] {
        pair.check(&[data(&shape)]);
    }
    let awkward = vec![-0.0, f32::NEG_INFINITY, 0.0, f32::NAN, -1.0, f32::INFINITY];
    pair.check(&[Tensor::from_vec(awkward, [1, 6]).unwrap()]);
}

/// Values with many ties, among them both zeros, both infinities and NaN.
fn with_ties(shape: [usize; 2]) -> Tensor {
    let value = |at: usize| match at * 7919 % 1009 {
        0 => f32::NAN,
        1 | 2 => f32::INFINITY,
        3 | 4 => f32::NEG_INFINITY,
        5..50 => -0.0,
        other => (other % 101) as f32 - 50.0,
    };
    Tensor::from_vec((0..shape[0] * shape[1]).map(value).collect(), shape).unwrap()
}

#[test]
fn top_k_takes_any_k_of_a_row_of_any_length() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [graph.dim("rows"), graph.dim("length")]);
    let k = graph.input("k", DType::F32, [graph.dim("k")]).dim(0);
    graph.output("largest", x.top_k(1, k).1);
    graph.output("of doubles", x.cast(DType::F64).top_k(1, k).1);
    let pair = Pair::new(&graph);
    let short = [(70, 1, 1), (70, 32, 5), (9, 33, 33), (9, 256, 0), (2, 257, 64), (2, 2048, 2048), (0, 9, 2)];
    let long = [(2, 2049, 1), (1, 2049, 0), (2, 4100, 4100), (1, 9000, 2500), (1, 80_000, 50)];
    for (rows, length, k) in short.into_iter().chain(long) {
        pair.check(&[with_ties([rows, length]), data(&[k])]);
    }
    for step in [1.0, 0.0, -1.0] {
        let sorted = Tensor::from_vec((0..7000).map(|at| at as f32 * step).collect(), [1, 7000]).unwrap();
        pair.check(&[sorted, data(&[100])]);
    }
}

#[test]
fn top_k_of_a_fixed_size_runs_along_any_axis_of_any_type() {
    let case = Case::default();
    let x = case.given(with_ties([300, 7]));
    case.output(x.top_k(1, 2).1);
    case.output(x.top_k(0, 10).1);
    case.output(x.cast(DType::I8).top_k(0, 300).1);
    case.output(case.given(with_ties([5000, 3])).cast(DType::I64).top_k(0, 3).1);
    case.check();
}
