//! Matmul and conv kernels, in every precision and at the edges of every tile.

use fusegraph::{Conv, DType, Graph, Options, Precision, Tensor};

use crate::{Case, Pair, data, gpu};

pub const PRECISIONS: [Precision; 4] = [Precision::F32, Precision::TF32, Precision::F16, Precision::BF16];

pub fn options(precision: Precision) -> Options {
    Options::new().precision(precision)
}

#[test]
fn every_tile_is_exact_in_every_precision() {
    for precision in PRECISIONS {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, (graph.dim("rows"), 72));
        graph.output("y", (x.abs().matmul(data(&[72, 132])) + data(&[132])).relu());
        let pair = Pair::with(&graph, options(precision), 0.0);
        for rows in [0, 1, 2, 31, 65, 2200, 6500] {
            pair.check(&[data(&[rows, 72])]);
        }
    }
}

#[test]
fn operands_may_have_any_strides_and_type() {
    for precision in [Precision::F32, Precision::F16] {
        let case = Case::default();
        let (a, b) = (case.input(&[2, 35, 19]), case.input(&[19, 41]));
        case.output(a.matmul(b));
        case.output(a.transpose(1, 2).matmul(a.flip(2)).transpose(1, 2));
        case.output(a.matmul(b.slice(1, 3..5)));
        let half = |shape| case.given(data(shape).cast(DType::F16).unwrap());
        case.output(half(&[20, 8]).matmul(half(&[8, 24])));
        case.output(case.input(&[20, 0]).matmul(case.input(&[0, 24])) + 1.0);
        case.output(case.input(&[1, 40_000]).matmul(case.input(&[40_000, 1])));
        case.check_with(options(precision), 0.0);
    }
}

#[test]
fn sixteen_bit_operands_may_be_transposed_in_any_tile() {
    for batch in [1, 101] {
        let case = Case::default();
        let half =
            |shape: [usize; 2]| case.given(data(&[batch, shape[0], shape[1]]).cast(DType::F16).unwrap());
        let (wide, tall) = (half([72, 104]), half([104, 72]));
        case.output(wide.matmul(wide.transpose(1, 2)));
        case.output(tall.transpose(1, 2).matmul(tall.abs()).transpose(1, 2));
        if batch == 1 {
            case.output(wide.matmul(half([104, 256])));
        }
        case.check_with(Options::new(), 0.0);
    }
}

#[test]
fn a_long_k_is_split_among_blocks() {
    for (precision, depths) in [(Precision::F32, [3, 520, 1032]), (Precision::F16, [2056, 4104, 16_392])] {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, (graph.dim("depth"), 40));
        let y = graph.input("y", DType::F32, (graph.dim("depth"), 24));
        graph.output("z", (x.transpose(0, 1).matmul(y) + data(&[24])).relu());
        let pair = Pair::with(&graph, options(precision), 0.0);
        depths.into_iter().for_each(|depth| pair.check(&[data(&[depth, 40]), data(&[depth, 24])]));
    }
}

#[test]
fn operands_are_rounded_to_the_precision_and_f32_is_not() {
    let x = 1.0 + 2.0_f32.powi(-9) + 2.0_f32.powi(-13);
    let tensor_float = if gpu().compute_capability() < Some((8, 0)) { x } else { 1.0 + 2.0_f32.powi(-9) };
    for (precision, wanted) in PRECISIONS.into_iter().zip([x, tensor_float, 1.0 + 2.0_f32.powi(-9), 1.0]) {
        let graph = Graph::new();
        let identity = Tensor::from(fusegraph::ndarray::Array2::<f32>::eye(16));
        graph.output("y", graph.input("x", DType::F32, [16, 16]).matmul(identity));
        let program = graph.compile(&gpu(), options(precision)).unwrap();
        let outputs = program.run([("x", Tensor::from_vec(vec![x; 256], [16, 16]).unwrap())]).unwrap();
        assert_eq!(outputs.get("y").unwrap().to_vec::<f32>().unwrap(), [wanted; 256], "{precision}");
    }
}

#[test]
fn both_tf32_operands_round_to_nearest_with_ties_away_from_zero() {
    // Truncation would give 1 for the first two, and rounding ties to even would for the second.
    let unit = 2.0_f32.powi(-10);
    let given = [1.0 + 0.75 * unit, -1.0 - 0.5 * unit, 1.0 + 0.25 * unit, f32::INFINITY];
    let has_tf32 = gpu().compute_capability() >= Some((8, 0));
    let wanted = if has_tf32 { [1.0 + unit, -1.0 - unit, 1.0, f32::INFINITY] } else { given };
    let filled = |value: f32| Tensor::from_vec(vec![value; 256], [16, 16]).unwrap();
    let graph = Graph::new();
    let (x, mean) = (graph.input("x", DType::F32, [16, 16]), graph.constant(filled(1.0 / 16.0)));
    graph.output("left", x.matmul(mean));
    graph.output("right", mean.matmul(x));
    graph.output("weights", graph.input("mean", DType::F32, [16, 16]).matmul(filled(given[0])));
    let program = graph.compile(&gpu(), options(Precision::TF32)).unwrap();
    for (x, rounded) in given.into_iter().zip(wanted) {
        let outputs = program.run([("x", filled(x)), ("mean", filled(1.0 / 16.0))]).unwrap();
        for (name, value) in [("left", rounded), ("right", rounded), ("weights", wanted[0])] {
            assert_eq!(outputs.get(name).unwrap().to_vec::<f32>().unwrap(), [value; 256], "{name} of {x}");
        }
    }
}

#[test]
fn convs_of_every_kind_are_exact() {
    for precision in [Precision::F32, Precision::BF16] {
        let case = Case::default();
        let (image, x) = (case.input(&[2, 3, 13, 11]), case.input(&[2, 16, 9, 7]).abs());
        case.output(image.conv(data(&[20, 3, 7, 7]), Conv::new().stride(2).pad(3)));
        case.output(x.conv(data(&[40, 16, 3, 3]), Conv::new().pad(2).dilation([2, 1])).relu());
        case.output(x.conv(case.input(&[16, 16, 1, 3]), Conv::new().pad([0, 1])) + x);
        case.output(x.conv(data(&[18, 8, 2, 2]), Conv::new().groups(2).stride(2)));
        case.output(x.conv(data(&[16, 1, 3, 3]), Conv::new().groups(16).pad(1)));
        case.output(x.conv(data(&[12, 4, 3, 3]), Conv::new().groups(4).pad_ends(0, 2)));
        case.output(x.conv(data(&[2, 16, 3, 3]), Conv::new().pad(1)));
        case.output(case.input(&[1, 4, 5, 6, 7]).conv(data(&[8, 4, 2, 3, 3]), Conv::new().pad(1)));
        case.check_with(options(precision), 0.0);
    }
}

#[test]
fn a_batch_may_outnumber_the_second_axis_of_a_grid() {
    let case = Case::default();
    let x = case.input(&[70_000, 2, 2]);
    case.output(x.matmul(x).softmax(-1));
    case.check();
}
