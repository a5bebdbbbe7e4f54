//! Tiny graphs of the kinds that engines get wrong: rewrites that look safe, and edges of definitions.

mod expect;

use expect::{check, tensor};
use fusegraph::half::f16;
use fusegraph::{Attention, Conv, DType, Graph, Node, Pool, Recurrent, Tensor};

const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

/// A batch norm that gives `(x - mean) * gamma / 2 + beta`.
fn halving_norm<'g>(x: Node<'g>, gamma: &[f32], beta: f64, mean: f64) -> Node<'g> {
    x.batch_norm(tensor(&[gamma.len()], gamma), beta, mean, 3.0, 1.0)
}

#[test]
fn more_inputs_than_a_kernel_has_parameters() {
    check(|case| {
        let sum = (0..600).map(|number| case.input(&[1], [number as f32])).reduce(|a, b| a + b);
        case.expect(sum.unwrap(), &[1], [179_700]);
    });
}

#[test]
fn more_matrices_than_a_grid_axis_has_blocks() {
    check(|case| {
        let scaled = |item: usize| [item as f32, 0.0, 0.0, 1.0];
        let a = case.input(&[70_000, 2, 2], Vec::from_iter((0..70_000).flat_map(scaled)));
        let b = case.input(&[70_000, 2, 2], [1.0, 2.0, 3.0, 4.0].repeat(70_000));
        case.expect(a.matmul(b), &[70_000, 2, 2], Vec::from_iter((0..70_000).flat_map(|i| [i, 2 * i, 3, 4])));
    });
}

#[test]
fn shared_producers_are_not_inlined_exponentially() {
    check(|case| case.expect((0..64).fold(case.input(&[1], [1.0]), |x, _| x + x), &[1], [2_f64.powi(64)]));
}

#[test]
fn a_huge_constant_is_never_stored() {
    // The reference back end stores every value by design, so this runs on the best device only.
    let graph = Graph::new();
    let corner = graph.full(DType::F32, [1 << 18, 1 << 18], 1).slice(0, ..1).slice(1, ..1);
    graph.output("y", corner + graph.input("x", DType::F32, ()));
    assert_eq!(graph.run([("x", 2.0)]).unwrap().get("y").unwrap().item::<f32>().unwrap(), 3.0);
}

#[test]
fn argmax_takes_the_first_of_a_tie() {
    check(|case| {
        let mut rows = vec![0.0; 2000];
        (rows[5], rows[700], rows[999]) = (1.0, 1.0, 1.0);
        let x = case.input(&[2, 1000], rows);
        case.expect(x.argmax(1), &[2], [5, 0]);
        case.expect(999 - x.flip(1).argmax(1), &[2], [999, 999]);
    });
}

#[test]
fn uneven_padding_goes_to_the_right_end() {
    check(|case| {
        let (x, weight) = (case.input(&[1, 1, 3], [1.0, 2.0, 3.0]), tensor(&[1, 1, 2], [1_f32, 10.0]));
        case.expect(x.conv(&weight, Conv::new().pad_ends(0, 1)), &[1, 1, 3], [21, 32, 3]);
        case.expect(x.conv(&weight, Conv::new().pad_ends(1, 0)), &[1, 1, 3], [10, 21, 32]);
        let spread =
            x.conv_transpose(tensor(&[1, 1, 3], [1_f32, 10.0, 100.0]), Conv::new().stride(2).pad_ends(0, 1));
        case.expect(spread, &[1, 1, 6], [1, 10, 102, 20, 203, 30]);
    });
}

#[test]
fn pooling_windows_at_the_edges() {
    check(|case| {
        let x = case.input(&[1, 1, 3], [-2.0, -4.0, -6.0]);
        // An overhang is not padding, a window cannot start in the padding, and zeros are not padding either.
        case.expect(x.avg_pool(Pool::new(2).ceil(true).count_padding(true)), &[1, 1, 2], [-3, -6]);
        case.expect(x.max_pool(Pool::new(2).pad(1).ceil(true)), &[1, 1, 2], [-2, -4]);
        case.expect(x.pad(2, 1, 2, 0).max_pool(Pool::new(2)), &[1, 1, 3], [0, -4, 0]);
    });
}

#[test]
fn backward_empty_and_unaligned_slices() {
    check(|case| {
        let x = case.input(&[2, 9], Vec::from_iter((0..18_u8).map(f32::from)));
        case.expect(x.slice(0, ..1).flip(1).step_by(1, 2), &[1, 5], [8, 6, 4, 2, 0]);
        case.expect::<f32>(x.flip(1).slice(1, 4..4), &[2, 0], []);
        case.expect(-x.slice(1, 1..), &[2, 8], Vec::from_iter((1..9).chain(10..18).map(|x| -x)));
    });
}

#[test]
fn a_bias_may_run_along_the_rows() {
    check(|case| {
        let product =
            case.input(&[2, 2], [1.0, 2.0, 3.0, 4.0]).matmul(tensor(&[2, 2], [1_f32, 0.0, 0.0, 1.0]));
        case.expect(product + tensor(&[2, 1], [10_f32, 20.0]), &[2, 2], [11, 12, 23, 24]);
    });
}

#[test]
fn a_norm_folds_along_the_axis_of_the_filters() {
    check(|case| {
        let x = case.input(&[1, 2, 1, 1], [1.0, 10.0]);
        let spread = x.conv_transpose(tensor(&[2, 2, 1, 1], [1_f32, 2.0, 3.0, 4.0]), Conv::new());
        case.expect(halving_norm(spread, &[2.0, 20.0], 0.0, 0.0), &[1, 2, 1, 1], [31, 420]);

        let weight = case.graph.constant(tensor(&[2, 2], [1_f32, 3.0, 2.0, 6.0]));
        let scaled = x.flatten(1).matmul(weight.transpose(0, 1)) * 0.5 + tensor(&[2], [2_f32, 4.0]);
        case.expect(halving_norm(scaled, &[2.0, 4.0], 1.0, 1.0), &[1, 2], [17.5, 69.0]);
    });
}

#[test]
fn folding_leaves_other_readers_their_values() {
    check(|case| {
        let weight = case.graph.constant(tensor(&[1, 1, 1], [2_f32]));
        let convolved = case.input(&[1, 1, 2], [-1.0, 2.0]).conv(weight, Conv::new()) + 1.0;
        let normal = halving_norm(convolved, &[6.0], 1.0, 2.0);
        case.expect(convolved, &[1, 1, 2], [-1, 5]);
        case.expect(normal, &[1, 1, 2], [-8, 10]);
        case.expect(normal.relu(), &[1, 1, 2], [0, 10]);

        let [first, second] = [1.0, 5.0].map(|x| case.input(&[1, 1, 1], [x]).conv(weight, Conv::new()));
        case.expect(halving_norm(first, &[6.0], 0.0, 0.0), &[1, 1, 1], [6]);
        case.expect(second, &[1, 1, 1], [10]);
    });
}

#[test]
fn reductions_of_no_axes_and_of_no_elements() {
    check(|case| {
        let (x, nothing) = (case.input(&[2], [-2.0, 3.0]), case.input(&[0, 2], []));
        case.expect((x * x).sum([]), &[2], [4, 9]);
        case.expect(nothing.max(0), &[2], [-INF, -INF]);
        case.expect(nothing.sum(0), &[2], [0, 0]);
        case.expect(case.graph.concat(0, [nothing, x.unsqueeze(0)]), &[1, 2], [-2, 3]);
    });
}

#[test]
fn variance_survives_narrow_types_and_large_means() {
    check(|case| {
        let narrow = case.give("narrow", tensor(&[2, 2], [-6e4, 6e4, 3.0, 3.0].map(f16::from_f32)));
        case.expect(narrow.layer_norm(1, 0, 1e-12), &[2, 2], [-1, 1, 0, 0]);
        let far = case.input(&[1, 4], [10_001.0, 9_999.0, 10_001.0, 9_999.0]);
        case.expect(far.layer_norm(1, 0, 0.0), &[1, 4], [1, -1, 1, -1]);
    });
}

#[test]
fn look_alikes_on_another_axis_keep_their_axis() {
    check(|case| {
        let x = case.input(&[2, 2], [1.0, 10.0, 3.0, 2.0]);
        let centered = x - x.mean_keepdims(0);
        case.expect(centered / (centered.pow(2).mean_keepdims(0) + 1e-12).sqrt(), &[2, 2], [-1, 1, 1, -1]);

        let (query, key) = (case.input(&[1, 2, 1], [0.0, 0.0]), case.input(&[1, 3, 1], [1.0, 2.0, 3.0]));
        let weights = (query.matmul(key.transpose(1, 2)) / 8.0).softmax(1);
        case.expect(weights.matmul(key), &[1, 2, 1], [3, 3]);

        let zeros = case.input(&[1, 2, 2], [0.0; 4]);
        case.expect(zeros.softmax([1, 2]), &[1, 2, 2], [0.25; 4]);
        case.expect(zeros.softmax(1), &[1, 2, 2], [0.5; 4]);
    });
}

#[test]
fn integer_division_truncates() {
    check(|case| {
        let (a, b) =
            (case.give("a", tensor(&[3], [-7_i64, 7, -7])), case.give("b", tensor(&[3], [2_i64, -2, -2])));
        case.expect(a / b, &[3], [-3, -3, 3]);
        case.expect(a % b, &[3], [-1, 1, -1]);
    });
}

#[test]
fn a_lossy_cast_is_not_skipped() {
    check(|case| {
        case.expect(case.input(&[3], [0.5, -0.9, 2.0]).cast(DType::I32).cast(DType::Bool), &[3], [0, 0, 1]);
    });
}

#[test]
fn rows_that_are_masked_whole() {
    check(|case| {
        let weights = case.input(&[3, 2], [-INF, -INF, -INF, 0.0, f32::MIN, f32::MIN]).softmax(-1);
        case.expect(weights, &[3, 2], [NAN, NAN, 0.0, 1.0, 0.5, 0.5]);
        case.expect(weights.is_nan().select(0, weights), &[3, 2], [0.0, 0.0, 0.0, 1.0, 0.5, 0.5]);

        let (zeros, value) = (case.input(&[1, 1, 2, 1], [0.0; 2]), case.input(&[1, 1, 2, 1], [1.0, 3.0]));
        let mask = case.give("mask", tensor(&[2, 2], [false, false, true, true]));
        case.expect(zeros.attention(zeros, value, Attention::new().mask(mask)), &[1, 1, 2, 1], [0, 2]);
    });
}

#[test]
fn nan_and_infinity_pass_through() {
    check(|case| {
        let (x, y) = (case.input(&[3], [NAN, 1.0, -1.0]), case.input(&[3], [0.0, NAN, 0.0]));
        case.expect(x.relu(), &[3], [NAN, 1.0, 0.0]);
        case.expect(x.maximum(y), &[3], [NAN, NAN, 0.0]);
        case.expect(x.minimum(y), &[3], [NAN, NAN, -1.0]);
        case.expect(x.clamp(0, 6), &[3], [NAN, 1.0, 0.0]);

        let special = case.input(&[3], [INF, NAN, 1.0]);
        case.expect(special * 0.0, &[3], [NAN, NAN, 0.0]);
        case.expect(special - special, &[3], [NAN, NAN, 0.0]);
    });
}

#[test]
fn special_constants_keep_their_bits() {
    for constant in [NAN, -INF, 1e-38] {
        check(|case| case.expect(case.input(&[1], [0.0]).greater(1).select(0.0, constant), &[1], [constant]));
    }
}

#[test]
fn activations_saturate_without_overflow() {
    check(|case| {
        let x = case.input(&[3], [-1e4, 100.0, 1e4]);
        case.expect(x.softplus(), &[3], [0, 100, 10_000]);
        case.expect(x.gelu_tanh(), &[3], [0, 100, 10_000]);
        case.expect(x.tanh(), &[3], [-1, 1, 1]);
        case.expect(x.sigmoid(), &[3], [0, 1, 1]);
    });
}

#[test]
fn negative_positions_count_from_the_end() {
    check(|case| {
        let positions = case.give("positions", tensor(&[2], [-1_i64, -3]));
        case.expect(case.input(&[3], [1.0, 2.0, 3.0]).take(0, positions), &[2], [3, 1]);
    });
}

#[test]
fn names_are_only_text() {
    check(|case| {
        let names = ["a.b", "a/b", "a_b", "0", "float", "x:0", "*/ #error", "größe\"\\\n"];
        let terms = (0..).zip(names).map(|(bit, name)| case.give(name, tensor(&[1], [(1 << bit) as f32])));
        case.expect(terms.reduce(|a, b| a + b).unwrap().named("y */ z"), &[1], [255]);
    });
}

#[test]
fn outputs_that_no_op_computes() {
    check(|case| {
        let (x, _unused) = (case.input(&[2], [1.0, 2.0]), case.input(&[1], [0.0]));
        case.expect(x, &[2], [1, 2]);
        case.expect(x, &[2], [1, 2]);
        case.expect(case.graph.constant(tensor(&[1], [7_f32])), &[1], [7]);
    });
}

#[test]
fn padding_is_not_fed_to_the_op_before_it() {
    check(|case| {
        let padded = case.input(&[2], [0.0, 0.0]).exp().pad(0, 1, 1, 0);
        case.expect(padded, &[4], [0, 1, 1, 0]);
        case.expect(padded.sum(0), &[], [2]);
    });
}

#[test]
fn a_value_read_both_straight_and_transposed() {
    check(|case| {
        let rectified = case.input(&[2, 2], [1.0, 2.0, -3.0, 4.0]).transpose(0, 1).relu();
        case.expect(rectified + rectified.transpose(0, 1), &[2, 2], [2, 2, 2, 8]);
    });
}

#[test]
fn upsampling_goes_by_the_centres_of_elements() {
    check(|case| {
        let x = case.input(&[1, 1, 2], [0.0, 4.0]);
        case.expect(x.upsample_nearest(2), &[1, 1, 4], [0, 0, 4, 4]);
        case.expect(x.upsample_linear(2), &[1, 1, 4], [0, 1, 3, 4]);
    });
}

fn column(values: &[f32]) -> Tensor {
    tensor(&[values.len(), 1], values)
}

#[test]
fn a_reverse_layer_starts_at_each_sequence_s_own_end() {
    check(|case| {
        let lengths = case.give("lengths", tensor(&[2], [3_i32, 2]));
        let layer = Recurrent::rnn(column(&[1.0]), column(&[1.0]), Node::relu).lengths(lengths).reverse(true);
        let (outputs, state) = case.input(&[3, 2, 1], [1.0, 10.0, 2.0, 20.0, 4.0, 40.0]).recurrent(layer);
        case.expect(outputs, &[3, 2, 1], [7, 30, 6, 20, 4, 0]);
        case.expect(state[0], &[2, 1], [7, 30]);
    });
}

#[test]
fn a_gru_s_reset_gate_scales_the_state_s_bias() {
    check(|case| {
        let layer = || Recurrent::gru(column(&[0.0; 3]), column(&[0.0; 3]));
        let (x, bias) = (case.input(&[1, 1, 1], [0.0]), tensor(&[3], [0_f32, 0.0, 1.0]));
        case.expect(x.recurrent(layer().state_bias(&bias)).0, &[1, 1, 1], [0.5_f64.tanh() / 2.0]);
        case.expect(x.recurrent(layer().bias(&bias)).0, &[1, 1, 1], [1_f64.tanh() / 2.0]);
    });
}
