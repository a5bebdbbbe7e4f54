//! Graphs whose answers a careless rewrite would change: constants near products, masks, and plain numbers.

mod expect;

use expect::{check, tensor};
use fusegraph::{Attention, Conv, DType, Device, Graph, Node, Options};

const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

#[test]
fn a_scale_after_a_conv_neither_overflows_its_weights_nor_flushes_them() {
    check(|case| {
        let conv =
            |x: f32, weight: f32| case.input(&[1, 1, 1], [x]).conv(tensor(&[1, 1, 1], [weight]), Conv::new());
        case.expect(conv(3e-36, 1e3) / 1e-36, &[1, 1, 1], [3e3]);
        case.expect(conv(3e30, 1e-20) * 1e-30, &[1, 1, 1], [3e-20]);
    });
}

#[test]
fn a_whole_sum_that_is_divided_stays_exact() {
    check(|case| {
        let multiples = Vec::from_iter((0..64_u8).flat_map(|n| [f32::from(n); 7]));
        let x = case.input(&[64, 7, 1], multiples);
        let sums = x.conv(tensor(&[1, 7, 1], [1_f32; 7]), Conv::new());
        case.expect((sums / 7.0).floor().flatten(0), &[64], Vec::from_iter(0..64));
    });
}

#[test]
fn adding_and_taking_away_a_large_number_rounds() {
    check(|case| {
        let y = case.input(&[1, 1, 3], [0.2, 0.1, -0.9]).conv(tensor(&[1, 1, 1], [2_f32]), Conv::new()) + 0.2;
        case.expect(y + 12_582_912.0 - 12_582_912.0, &[1, 1, 3], [1, 0, -2]);
    });
}

#[test]
fn a_batch_norm_takes_a_large_mean_away_exactly() {
    check(|case| {
        let x = case.input(&[2, 1], [1_000_001.0, 999_997.0]);
        case.expect(x.batch_norm(1, 0, 1e6, 9, 0.0), &[2, 1], [1.0 / 3.0, -1.0]);
    });
}

fn spelled_attention<'g>(query: Node<'g>, key: Node<'g>, value: Node<'g>) -> Node<'g> {
    query.matmul(key.transpose(-1, -2)).softmax(-1).matmul(value)
}

#[test]
fn scales_on_queries_and_keys_keep_the_scores_finite() {
    check(|case| {
        let value = case.input(&[2, 1], [1.0, 5.0]);
        let weighted = (1.0 + 5.0 * 1_f64.exp()) / (1.0 + 1_f64.exp());
        for (size, scale) in [(1e20, 1e-20), (1e-25, 1e25)] {
            let (query, key) = (case.input(&[1, 1], [size]), case.input(&[2, 1], [0.0, size]));
            case.expect(spelled_attention(query * scale, key * scale, value), &[1, 1], [weighted]);
        }
        let (query, key) = (case.input(&[1, 1], [3e19]), case.input(&[2, 1], [2e19, 3e19]));
        case.expect(spelled_attention(query * 0.5, key / 2.0, value), &[1, 1], [5]);
    });
}

#[test]
fn only_a_query_that_sees_no_key_gives_zeros() {
    check(|case| {
        let (query, value) = (case.input(&[4, 1], [1.0; 4]), case.input(&[3, 1], [1.0, 3.0, 9.0]));
        let key = case.input(&[3, 1], [0.0, NAN, INF]);
        let sees = [[false; 3], [true, false, false], [true, true, false], [true, false, true]];
        let options = Attention::new().mask(case.give("sees", tensor(&[4, 3], sees.concat())));
        case.expect(query.attention(key, value, options), &[4, 1], [0.0, 1.0, NAN, NAN]);

        let bias =
            case.input(&[4, 3], [[-INF; 3], [f32::MIN; 3], [0.0, NAN, 0.0], [-INF, 0.0, -INF]].concat());
        let mixed = query.attention(value * 0.0, value, Attention::new().mask(bias));
        case.expect(mixed, &[4, 1], [0.0, 13.0 / 3.0, NAN, 3.0]);
    });
}

#[test]
fn a_query_that_sees_no_key_has_a_gradient_of_zero() {
    check(|case| {
        let (query, key) = (case.input(&[2, 1], [1.0, 0.0]), case.input(&[2, 1], [0.0, 2.0]));
        let options = Attention::new().mask(case.input(&[2, 2], [-INF, -INF, 0.0, 0.0]));
        let (of_query, of_key) = case.graph.grad(query.attention(key, key, options).sum(..), (query, key));
        case.expect(of_query, &[2, 1], [0, 1]);
        case.expect(of_key, &[2, 1], [0.5, 0.5]);
    });
}

#[test]
fn plain_numbers_take_the_type_that_they_meet_with_all_their_digits() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F64, [2]);
    let (is_first, tenth) = (x.greater(0), graph.constant(0.1));
    let cases = [
        (x * is_first.select(0.1, 0.2), [0.1, -0.2]),
        (is_first.select(0.1, 0.2) * x, [0.1, -0.2]),
        (x * -(is_first.select(0.1, 0.2) + 0.3), [-0.4, 0.5]),
        (is_first.select(1, 0.1) * x, [1.0, -0.1]),
        (is_first.select(3, 0) + x, [4.0, -1.0]),
        (is_first.select(x, tenth), [1.0, 0.1]),
        (is_first.select(tenth, x), [0.1, -1.0]),
        (tenth.cast(DType::F64).expand([2]), [0.1; 2]),
    ];
    (0..).zip(cases).for_each(|(number, (node, _))| graph.output(&format!("y{number}"), node));
    for device in [Device::cpu(), Device::reference()] {
        let outputs =
            graph.compile(&device, Options::new()).unwrap().run([("x", tensor(&[2], [1.0, -1.0]))]).unwrap();
        for ((name, output), (_, wanted)) in outputs.iter().zip(cases) {
            assert_eq!(output.to_vec::<f64>().unwrap(), wanted, "{name} on {device}");
        }
    }
}
