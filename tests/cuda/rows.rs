//! Row and Sweep kernels, on each side of every length at which their strategy changes.

use fusegraph::{Conv, DType, Graph, Pool, Tensor};

use crate::{Case, Pair, data};

#[test]
fn rows_of_any_length_take_two_rounds_of_compilation() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [graph.dim("rows"), graph.dim("length")]);
    graph.output("softmax", (x * 3.0).softmax(1) * 100.0);
    graph.output("sum", x.sum(1));
    graph.output("column softmax", x.log_softmax(0));
    let pair = Pair::new(&graph);
    let lengths = [0, 1, 31, 64, 65, 128, 129, 1024, 1025, 4097, 8192, 8193, 33_000];
    for shape in lengths.into_iter().flat_map(|length| [[3, length], [length, 2]]) {
        pair.check(&[data(&shape)]);
    }
    assert_eq!(pair.program.compilations(), 2);
}

#[test]
fn rows_of_a_fixed_length_use_vectors_and_small_teams() {
    for length in [3, 12, 40, 384, 1000, 4100] {
        let case = Case::default();
        let (x, gamma) = (case.input(&[37, length]), case.input(&[length]));
        case.output((x + gamma).layer_norm(gamma, data(&[length]), 1e-5));
        assert_eq!(case.check().kinds(), ["row"]);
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
fn sweeps_keep_their_order() {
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
