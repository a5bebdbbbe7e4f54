//! The CPU back end against the reference: each of its paths, at the edges of its tiles.
//!
//! `FUSEGRAPH_SIMD` picks the instruction set; one test runs all the others again with each narrower one.

mod seeded;

use std::process::Command;

use fusegraph::{
    Attention, Conv, DType, Device, ErrorKind, Graph, Inputs, Node, Options, Pool, Precision, Program,
    Recurrent, Tensor,
};
use seeded::noise;

fn vector<T: fusegraph::Element>(elements: &[T]) -> Tensor {
    Tensor::from_vec(elements.to_vec(), [elements.len()]).unwrap()
}

fn doubles(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).unwrap().to_vec().unwrap()
}

/// A graph of some inputs.
struct Case {
    graph: Graph,
    inputs: Vec<(String, Tensor)>,
}

impl Case {
    fn new<const N: usize>(
        inputs: [Tensor; N],
        build: impl for<'g> Fn([Node<'g>; N]) -> Vec<Node<'g>>,
    ) -> Self {
        let graph = Graph::new();
        let inputs: Vec<_> = (0..).zip(inputs).map(|(number, input)| (format!("x{number}"), input)).collect();
        let nodes =
            std::array::from_fn(|n| graph.input(&inputs[n].0, inputs[n].1.dtype(), inputs[n].1.shape()));
        (0..).zip(build(nodes)).for_each(|(number, node)| graph.output(&format!("y{number}"), node));
        Self { graph, inputs }
    }

    fn run(&self, device: Device, options: Options) -> Vec<Tensor> {
        let inputs: Inputs = self.inputs.iter().map(|(name, input)| (name.as_str(), input)).collect();
        let outputs = self.graph.compile(&device, options).unwrap().run(inputs).unwrap();
        outputs.iter().map(|(_, output)| output.clone()).collect()
    }

    /// Integers are the reference's; floats are within `tolerance` times their own size plus the
    /// tensor's mean size. One thread and three give the same bits.
    #[track_caller]
    fn check_with(&self, options: Options, tolerance: f64) {
        let wanted = self.run(Device::reference(), Options::new());
        let [alone, shared] = [1, 3].map(|threads| self.run(Device::cpu(), options.clone().threads(threads)));
        for (number, ((want, got), again)) in wanted.iter().zip(&alone).zip(&shared).enumerate() {
            let place = format!("output {number} of {:?}", self.inputs);
            assert_eq!((got.dtype(), got.shape()), (want.dtype(), want.shape()), "{place}");
            if !want.dtype().is_float() {
                let [want, got, again] =
                    [want, got, again].map(|x| x.cast(DType::I64).unwrap().to_vec::<i64>().unwrap());
                assert!(got == want && again == want, "{place}: {got:?} instead of {want:?}");
                continue;
            }
            let [want, got, again] = [want, got, again].map(doubles);
            let sizes = want.iter().map(|x| x.abs()).filter(|&size| size < 1e4);
            let mean = sizes.sum::<f64>() / want.len() as f64;
            for (index, ((&want, &got), again)) in want.iter().zip(&got).zip(again).enumerate() {
                let is_close = want.is_finite() && (got - want).abs() <= tolerance * (want.abs() + mean);
                assert!(
                    is_close || got == want || (got.is_nan() && want.is_nan()),
                    "{place} at {index}: {got} instead of {want}"
                );
                assert!(
                    got.to_bits() == again.to_bits() || (got.is_nan() && again.is_nan()),
                    "{place} at {index}: threads differ"
                );
            }
        }
    }

    #[track_caller]
    fn check(&self) {
        self.check_with(Options::new().winograd(false), 1e-5);
    }
}

const SPECIAL: [f32; 16] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.5,
    7.0,
    300.0,
    -300.0,
    3e9,
    -1e20,
    1e-30,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
];

#[test]
fn maps_at_every_edge_of_a_tile() {
    for (rows, width) in [
        (1, 1),
        (1, 17),
        (70, 3),
        (65, 16),
        (3, 1023),
        (2, 1025),
        (130, 100),
        (40, 2500),
        (300, 1000),
        (0, 5),
    ] {
        let inputs = [noise([rows, width], 1), noise([width], 2), noise([rows, 1], 3)];
        Case::new(inputs, |[x, along, down]| {
            let gate = (x * 1.5 + along.exp()).sigmoid();
            vec![
                (gate * down + (1.0 - gate) * (x - down).tanh()).relu(),
                gate.transpose(0, 1),
                x.flip(1).pad(0, 1, 2, 7.0_f32),
            ]
        })
        .check();
    }
}

/// Results that are too large for the caches are stored past them, where they are aligned.
#[test]
fn a_map_larger_than_the_caches() {
    let (rows, width) = (12_000, 1004);
    let case = Case::new([noise([rows, 1], 1), noise([width], 2)], |[down, along]| vec![down - along]);
    let [down, along] = [0, 1].map(|input| case.inputs[input].1.as_slice::<f32>().unwrap());
    let results = case.run(Device::cpu(), Options::new());
    for (row, down) in results[0].as_slice::<f32>().unwrap().chunks(width).zip(down) {
        assert!(row.iter().zip(along).all(|(&result, along)| result == down - along));
    }
}

#[test]
fn floats_keep_their_special_values() {
    for dtype in [DType::F32, DType::F64] {
        Case::new([vector(&SPECIAL).cast(dtype).unwrap()], |[x]| {
            let y = x.unsqueeze(1);
            let mut results =
                vec![-x, x.abs(), x.sign(), x.floor(), x.ceil(), x.round(), x.sqrt(), x.exp(), x.expm1()];
            results.extend([
                x.log(),
                x.sigmoid(),
                x.tanh(),
                x.erf(),
                x.sin(),
                x.relu(),
                x.clamp(-1.0, 2.0),
                x.is_nan(),
            ]);
            results.extend([
                x + y,
                x - y,
                x * y,
                x / y,
                x % y,
                x.pow(y),
                x.maximum(y),
                x.minimum(y),
                x * y + x,
                y - x * y,
            ]);
            results.extend([x.less(y), x.less_equal(y), x.equal(y), x.not_equal(y), x.less(y).select(x, y)]);
            results
        })
        .check();
    }
}

const INTEGERS: [DType; 8] =
    [DType::U8, DType::U16, DType::U32, DType::U64, DType::I8, DType::I16, DType::I32, DType::I64];

#[test]
fn integers_wrap_and_never_trap() {
    let values =
        vector(&[0, 1, -1, 2, 7, -7, 8, 63, 64, 127, -128, 255, -32768, i32::MIN.into(), i64::MAX, i64::MIN]);
    for dtype in INTEGERS {
        Case::new([values.cast(dtype).unwrap()], |[x]| {
            let y = x.unsqueeze(1);
            let mut results =
                vec![-x, !x, x.abs(), x.sign(), x + y, x - y, x * y, x / y, x % y, x.pow(y), (x * y) / 3];
            results.extend([
                x & y,
                x | y,
                x ^ y,
                x << y,
                x >> y,
                x.maximum(y),
                x.minimum(y),
                x.less(y),
                x.less_equal(y),
            ]);
            results.extend([(x * y).sum(0), (x + y).max(1), x.cumsum(0), x.argmax(0), x.top_k(0, 5).1]);
            results
        })
        .check();
    }
}

#[test]
fn casts_between_all_types() {
    let all: Vec<_> =
        INTEGERS.into_iter().chain([DType::Bool, DType::F16, DType::BF16, DType::F32, DType::F64]).collect();
    for &from in &all {
        let case = Case::new([vector(&SPECIAL).cast(from).unwrap()], |[x]| {
            all.iter().map(|&to| x.cast(to)).collect()
        });
        case.check_with(Options::new(), 0.0);
    }
}

#[test]
fn fast_functions_are_within_their_stated_errors() {
    // Every 1,021st number up to 87, of either sign.
    let positive = (0..87_f32.to_bits()).step_by(1021).map(f32::from_bits).filter(|x| *x > 1e-30);
    let xs: Vec<f32> = positive.flat_map(|x| [x, -x]).collect();
    let case = Case::new([vector(&xs)], |[x]| vec![x.exp(), x.sigmoid(), x.tanh(), x.erf()]);
    type Exact = fn(f64) -> f64;
    let functions: [(Exact, f64); 4] =
        [(f64::exp, 1.5e-7), (|x| 1.0 / (1.0 + (-x).exp()), 2.5e-7), (f64::tanh, 5e-7), (libm::erf, 5e-7)];
    for (got, (exact, bound)) in case.run(Device::cpu(), Options::new()).iter().zip(functions) {
        let errors = xs.iter().zip(doubles(got)).map(|(&x, got)| (got / exact(x.into()) - 1.0).abs());
        let worst = errors.max_by(f64::total_cmp).unwrap();
        assert!(worst <= bound, "{worst:e} is over {bound:e}");
    }
    let limits = Case::new([vector(&[-0.0, 9.5, -9.5, f32::INFINITY])], |[x]| vec![x.tanh(), x.erf()]);
    let sigmoid = Case::new([vector(&[f32::NEG_INFINITY, 0.0, f32::INFINITY])], |[x]| vec![x.sigmoid()]);
    assert_eq!(doubles(&sigmoid.run(Device::cpu(), Options::new())[0]), [0.0, 0.5, 1.0]);
    for got in limits.run(Device::cpu(), Options::new()) {
        let bits: Vec<_> = got.as_slice::<f32>().unwrap().iter().map(|x| x.to_bits()).collect();
        assert_eq!(bits, [-0.0, 1.0, -1.0, 1.0].map(f32::to_bits));
    }
}

#[test]
fn division_by_a_constant_is_rounded_correctly() {
    let mut xs: Vec<f32> = noise([50_000], 1).to_vec().unwrap();
    xs.splice(..0, SPECIAL.into_iter().chain([f32::MAX]).chain((0..200).map(|whole| whole as f32)));
    let divisors = [1.0, 3.0, 7.0, 49.0, 2_f32.sqrt(), 2_f32.next_down(), 0.3, -5.0, 0.0, f32::INFINITY];
    let case = Case::new([vector(&xs)], |[x]| divisors.map(|divisor| x / divisor).into());
    for (got, divisor) in case.run(Device::cpu(), Options::new()).iter().zip(divisors) {
        for (&x, got) in xs.iter().zip(got.as_slice::<f32>().unwrap()) {
            let want = x / divisor;
            assert!(
                got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()),
                "{x} / {divisor} is not {got}"
            );
        }
    }
}

#[test]
fn reductions_along_every_kind_of_axis() {
    let shapes = [
        [1, 1, 1],
        [5, 3, 2],
        [3, 70, 17],
        [2, 2, 9000],
        [2500, 2, 20],
        [40, 33, 64],
        [3, 0, 4],
        [1, 300, 300],
    ];
    for shape in shapes {
        for axes in [&[0][..], &[1], &[2], &[0, 2], &[1, 2], &[0, 1, 2]] {
            Case::new([noise(shape, 1)], |[x]| {
                let mut results = vec![x.abs().sum(axes), (x * 0.001 + 1.0).cast(DType::F64).product(axes)];
                if shape[1] > 0 {
                    results.extend([
                        (x * 3.0).softmax(axes),
                        x.min(axes),
                        x.log().max(axes),
                        x.less(0.9).min(axes),
                    ]);
                }
                results
            })
            .check();
        }
    }
}

#[test]
fn long_sums_stay_accurate() {
    let tenths = |shape: [usize; 2]| Tensor::from_vec(vec![0.1_f32; shape[0] * shape[1]], shape).unwrap();
    for shape in [[1 << 22, 1], [1 << 18, 16]] {
        Case::new([tenths(shape)], |[x]| vec![x.sum(0), x.cumsum(0)]).check_with(Options::new(), 1e-6);
    }
}

#[test]
fn pooling_after_a_conv_and_on_an_input() {
    for channels in [3, 20, 64] {
        Case::new([noise([2, channels, 11, 14], 1)], |[x]| {
            let y = x.conv(noise([channels, channels, 1, 1], 2), Conv::new());
            let pool = || Pool::new(3).stride(2).pad(1);
            vec![x.max_pool(pool()), y.max_pool(pool()), y.avg_pool(pool()), y.mean([2, 3])]
        })
        .check();
    }
}

#[test]
fn matmuls_at_every_edge_of_a_tile() {
    let sizes = [
        [1, 1, 1],
        [1, 300, 200],
        [200, 300, 1],
        [2, 1030, 170],
        [1, 7, 3300],
        [7, 5, 17],
        [13, 64, 65],
        [270, 9, 300],
        [11, 2100, 70],
        [5, 0, 3],
        [0, 4, 4],
    ];
    for [rows, depth, columns] in sizes {
        let inputs = [noise([rows, depth], 1), noise([depth, columns], 2), noise([rows, columns], 3)];
        Case::new(inputs, |[x, y, residual]| {
            // Sums of any depth stay near the size of the clamp's bounds.
            let x = x / (depth as f64).sqrt().max(1.0);
            let product = |seed| x.matmul(noise([depth, columns], seed));
            let in_registers = (x.matmul(y) + noise([columns], 4) + residual).clamp(-1.0, 2.0);
            vec![in_registers, (product(5) + residual).gelu(), (-x).matmul(y).transpose(0, 1)]
        })
        .check();
        let transposed = [noise([2, depth, rows], 1), noise([2, columns, depth], 2)];
        Case::new(transposed, |[x, y]| vec![x.transpose(1, 2).matmul(y.transpose(1, 2))]).check();
        Case::new([noise([rows, depth], 1), noise([columns, depth], 2)], |[x, y]| {
            vec![x.matmul(y.transpose(0, 1))]
        })
        .check();
    }
}

#[test]
fn activations_in_registers_and_their_near_misses() {
    let (special, ones) = (Tensor::from_vec(SPECIAL.to_vec(), [16, 1]).unwrap(), [1.0_f32; 19]);
    Case::new([special], |[x]| {
        let product =
            |scale: f32| x.matmul(Tensor::from_vec(ones.map(|one| one * scale).to_vec(), [1, 19]).unwrap());
        let [a, b, c, d, e, f] = [1.0, -1.0, 0.5, 2.0, -2.0, 0.25].map(product);
        let (reused, stored) = ((c * 0.2 + 0.5).clamp(0.0, 1.0), (d + 3.0).clamp(0.0, 6.0));
        vec![
            a * (a * 0.25 + 0.5).clamp(0.0, 1.0),
            (b + 3.0).clamp(0.0, 6.0) * b / 6.0,
            c * reused - reused,
            d * stored,
            stored,
            e * (e + 3.0).clamp(0.0, 6.0) + e,
            f.minimum(0.5),
        ]
    })
    .check();
}

/// A conv of an input, and the same conv of a value that is channels-last.
fn conv_case(input: &[usize], filter: &[usize], options: Conv) -> Case {
    Case::new([noise(input, 1)], |[x]| {
        let bias = noise([&filter[..1], &vec![1; input.len() - 2]].concat(), 3);
        let mix = |channels| noise([&[channels; 2][..], &vec![1; input.len() - 2]].concat(), 4);
        let conv = |x, seed| Node::conv(x, noise(filter, seed), options.clone());
        let inner = x.conv(mix(input[1]), Conv::new()).tanh();
        let hidden = (conv(inner, 5) + &bias).relu().conv(mix(filter[0]), Conv::new());
        vec![conv(x, 2).swish(), hidden]
    })
}

#[test]
fn convs_of_every_form() {
    let padded = |padding: usize| Conv::new().pad(padding);
    conv_case(&[2, 3, 19, 17], &[20, 3, 7, 7], padded(3).stride(2)).check();
    conv_case(&[1, 3, 8, 8], &[5, 3, 4, 4], Conv::new().stride(4)).check();
    conv_case(&[2, 17, 9, 8], &[70, 17, 3, 3], padded(1)).check();
    conv_case(&[1, 130, 5, 5], &[9, 130, 3, 3], padded(2).dilation(2)).check();
    conv_case(&[1, 16, 7, 7], &[8, 16, 1, 1], Conv::new().stride(2)).check();
    conv_case(&[1, 16, 2, 2], &[8, 16, 1, 1], padded(2)).check();
    conv_case(&[2, 12, 6, 7], &[18, 4, 3, 2], Conv::new().groups(3).pad_ends([0, 2], [1, 0])).check();
    conv_case(&[1, 2, 3, 2], &[4, 2, 2, 3], padded(5).stride(3)).check();
    conv_case(&[2, 14, 30], &[6, 14, 5], Conv::new()).check();
    conv_case(&[1, 4, 4, 5, 6], &[7, 4, 3, 3, 3], padded(1)).check();
    conv_case(&[1, 5, 6, 6], &[10, 1, 3, 3], padded(1).groups(5)).check();
}

#[test]
fn depthwise_convs() {
    for (channels, taps, stride) in [(2, 3, 1), (16, 3, 2), (72, 5, 1), (300, 3, 1), (33, 7, 2), (20, 1, 1)] {
        let options = Conv::new().groups(channels).pad(taps / 2).stride(stride);
        conv_case(&[2, channels, 9, 15], &[channels, 1, taps, taps], options).check();
    }
    let groups = |channels: usize| Conv::new().groups(channels);
    conv_case(&[1, 140, 3, 70], &[140, 1, 3, 5], groups(140).stride(2)).check();
    conv_case(&[1, 200, 5, 4], &[200, 1, 7, 7], groups(200).pad(3)).check();
    conv_case(&[1, 9, 8, 21], &[9, 1, 3, 3], groups(9).pad(2).dilation(2)).check();
    conv_case(&[2, 70, 300], &[70, 1, 3], groups(70).pad_ends([2], [0])).check();
    conv_case(&[3, 17, 3], &[17, 1, 3], groups(17)).check();
    conv_case(&[1, 10, 4, 5, 6], &[10, 1, 3, 2, 3], groups(10).pad(1)).check();
}

#[test]
fn convs_with_narrow_groups_few_filters_or_few_channels() {
    let padded = |groups: usize| Conv::new().groups(groups).pad(1);
    for (groups, depth, columns) in
        [(13, 8, 8), (33, 4, 4), (9, 1, 2), (40, 3, 4), (1, 32, 1), (1, 16, 3), (2, 144, 7), (3, 1, 1)]
    {
        conv_case(&[2, groups * depth, 9, 11], &[groups * columns, depth, 3, 3], padded(groups)).check();
    }
    conv_case(&[1, 2, 70, 90], &[2, 1, 11, 9], padded(2).stride(2).dilation(2)).check();
    conv_case(&[1, 48, 5, 5], &[48, 4, 1, 1], Conv::new().groups(12)).check();
    Case::new([noise([1, 32, 6, 7], 1)], |[x]| {
        fn shuffled(x: Node<'_>) -> Node<'_> {
            x.reshape((1, 8, 4, 6, 7)).transpose(1, 2).reshape(x.shape())
        }
        let conv = |x, seed| Node::conv(x, noise([32, 4, 3, 3], seed), padded(8));
        let by_group = conv(x, 5).reshape((1, 8, 4, 6, 7)) * noise([8, 1, 1, 1], 6) + 1;
        // Only the first group has NaN.
        let spoilt = x.graph().concat(1, [x.slice(1, ..4).log(), x.slice(1, 4..)]);
        vec![shuffled(conv(shuffled(x), 2).relu()), conv(spoilt, 3), by_group]
    })
    .check();
}

#[test]
fn winograd_is_close_and_can_be_turned_off() {
    for (input, filters, padding) in [
        ([1, 48, 8, 8], 128, 1),
        ([2, 25, 15, 18], 70, 1),
        ([1, 64, 26, 33], 30, 0),
        ([1, 24, 10, 9], 130, 2),
        ([1, 300, 7, 7], 300, 1),
    ] {
        let case = conv_case(&input, &[filters, input[1], 3, 3], Conv::new().pad(padding));
        case.check_with(Options::new(), 2e-5);
        let [on, off] =
            [true, false].map(|on| doubles(&case.run(Device::cpu(), Options::new().winograd(on))[0]));
        assert_ne!(on, off);
    }
}

#[test]
fn tiles_that_winograd_cannot_take_get_the_same_epilogue() {
    for side in [10, 22] {
        let mut x = noise([2, 40, side, side], 1).to_vec::<f32>().unwrap();
        (x[3], x[5 * side + 4], x[41 * side * side - 1]) = (f32::NAN, 1e3, f32::INFINITY);
        let inputs = [Tensor::from_vec(x, [2, 40, side, side]).unwrap(), noise([2, 72, side, side], 2)];
        let case = Case::new(inputs, |[x, residual]| {
            let conv = |seed| x.conv(noise([72, 40, 3, 3], seed), Conv::new().pad(1)) + noise([72, 1, 1], 4);
            let [gamma, beta, mean] = [5, 6, 7].map(|seed| noise([72], seed));
            vec![(conv(3).batch_norm(gamma, beta, mean, 2.0, 0.0) + residual).relu(), (conv(8) * 0.01).tanh()]
        });
        case.check_with(Options::new(), 2e-5);
    }
}

#[test]
fn sixteen_bit_weights_under_few_and_many_rows() {
    for dtype in [DType::F16, DType::BF16] {
        let weights = |shape: &[usize]| noise(shape, 2).cast(dtype).unwrap();
        for (rows, depth, columns) in [(5, 70, 33), (25, 2, 9), (31, 1302, 150)] {
            Case::new([noise([rows, depth], 1)], |[x]| {
                vec![x.matmul(x.graph().constant(weights(&[depth, columns])).cast(DType::F32)).swish()]
            })
            .check();
        }
        Case::new([noise([1, 130, 6, 7], 1)], |[x]| {
            vec![x.conv(x.graph().constant(weights(&[70, 130, 3, 3])).cast(DType::F32), Conv::new().pad(1))]
        })
        .check();
    }
}

#[test]
fn narrow_precisions_round_the_operands() {
    for (precision, dtype) in [(Precision::F16, DType::F16), (Precision::BF16, DType::BF16)] {
        // From 1 to 2, products of `bf16` have exact sums, in whichever order the processor's dot product takes them.
        let positive = |tensor: Tensor| Tensor::from(tensor.view::<f32>().unwrap().mapv(|x| x.abs() + 1.0));
        let (x, weight) = (positive(noise([9, 40], 1)), positive(noise([40, 21], 2)));
        let round = |tensor: &Tensor| tensor.cast(dtype).unwrap().cast(DType::F32).unwrap();
        let got = Case::new([x.clone()], |[x]| vec![x.matmul(&weight)])
            .run(Device::cpu(), Options::new().precision(precision));
        let want =
            Case::new([round(&x)], |[x]| vec![x.matmul(round(&weight))]).run(Device::cpu(), Options::new());
        assert_eq!(doubles(&got[0]), doubles(&want[0]));
        Case::new([x.cast(dtype).unwrap()], |[x]| vec![x.matmul(weight.cast(dtype).unwrap())])
            .check_with(Options::new(), 1e-2);
    }
}

#[test]
fn attention_at_every_edge_of_a_tile() {
    for [queries, keys, depth, features] in
        [[1, 1, 4, 4], [1, 70, 16, 8], [3, 301, 40, 19], [7, 16, 5, 17], [65, 65, 32, 80], [100, 131, 8, 8]]
    {
        let inputs =
            [[queries, depth], [keys, depth], [keys, features]].map(|[a, b]| noise([1, 2, a, b], a + 7 * b));
        let [query, key, value] = inputs;
        let case = Case::new([query, key, value, noise([queries, keys], 4)], |[query, key, value, mask]| {
            let attend = |options| query.attention(key, value, options);
            vec![
                attend(Attention::new()),
                attend(Attention::new().causal(true).scale(2.0)).transpose(2, 3),
                attend(Attention::new().mask(mask.less(0.0)).soft_cap(3.0)),
            ]
        });
        case.check();
        case.check_with(Options::new().precision(Precision::F16), 1e-2);
    }
}

#[test]
fn gathers_scatters_and_sweeps() {
    for (rows, width) in [(5, 1), (40, 3), (9, 1100)] {
        let places = |shape: &[usize], size: usize| {
            let scaled = doubles(&noise(shape, 9)).into_iter().map(|x| (x * size as f64) as i64);
            Tensor::from_vec(scaled.collect(), shape).unwrap()
        };
        let inputs = [
            noise([rows, width], 1),
            places(&[rows, width], rows),
            places(&[rows, width], width),
            places(&[7], rows),
        ];
        Case::new(inputs, |[x, down, along, few]| {
            let mut results =
                vec![x.take(0, few) * 2.0, x.gather(0, down), x.gather(1, along), x.cumsum(0), x.cumsum(1)];
            results.extend([
                x.scatter(0, down, -x),
                x.scatter(1, along, -x),
                x.scatter_add(0, down, x),
                x.scatter_add(1, along, x),
                x.scatter_add(0, few.unsqueeze(1), x.take(0, few)),
                x.scatter(0, few.unsqueeze(1), x.slice(0, ..1) * few.cast(DType::F32).cumsum(0).unsqueeze(1)),
            ]);
            results.extend([x.log().top_k(0, 3).1, x.round().top_k(1, width).1]);
            results
        })
        .check();
    }
}

#[test]
fn an_index_out_of_range_fails_one_run() {
    let graph = Graph::new();
    graph.output("y", graph.input("ids", DType::I64, [2]).embedding(noise([4, 3], 1)));
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    for bad in [4, -5, i64::MAX, i64::MIN] {
        assert_eq!(program.run([("ids", vector(&[0, bad]))]).unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        let good = program.run([("ids", vector(&[0_i64, -3]))]).unwrap();
        assert_eq!(doubles(good.get("y").unwrap()), doubles(&noise([4, 3], 1))[..6]);
    }
}

#[test]
fn both_directions_of_a_recurrent_layer() {
    Case::new([noise([9, 2, 5], 1)], |[x]| {
        let layer = |seed| Recurrent::lstm(noise([4 * 20, 5], seed), noise([4 * 20, 20], seed + 1));
        vec![x.bidirectional(layer(2), layer(4)).0]
    })
    .check();
}

#[test]
fn many_threads_run_one_program_at_more_sizes_than_stay_bound() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 96));
    graph.output("y", x.matmul(noise([96, 80], 1)).softmax(1));
    let [cpu, reference] = [Device::cpu(), Device::reference()]
        .map(|device| graph.compile(&device, Options::new().threads(2)).unwrap());
    let call = |first: usize| {
        for rows in (first..100).chain(0..first) {
            let run = |program: &Program| {
                doubles(program.run([("x", noise([rows, 96], rows))]).unwrap().get("y").unwrap())
            };
            assert!(
                run(&cpu).iter().zip(run(&reference)).all(|(got, want)| (got - want).abs() < 1e-5),
                "{rows} rows"
            );
        }
    };
    std::thread::scope(|scope| {
        [0, 30, 60].into_iter().for_each(|first| drop(scope.spawn(move || call(first))))
    });
}

#[test]
fn narrower_instruction_sets_pass_too() {
    if std::env::var_os("FUSEGRAPH_SIMD").is_some() {
        return;
    }
    let levels = [
        #[cfg(target_arch = "x86_64")]
        ("avx2", is_x86_feature_detected!("avx512f")),
        ("portable", true),
    ];
    for (level, _) in levels.into_iter().filter(|&(_, is_narrower)| is_narrower) {
        let output =
            Command::new(std::env::current_exe().unwrap()).env("FUSEGRAPH_SIMD", level).output().unwrap();
        assert!(output.status.success(), "with {level}:\n{}", String::from_utf8_lossy(&output.stdout));
    }
}

/// Results larger than the last-level cache are stored past it, where a row is aligned.
#[test]
fn results_too_large_for_the_caches() {
    let (rows, columns) = (20_000, 1028);
    let (x, shift) = (noise([rows, columns], 0), noise([columns], 1));
    let case = Case::new([x.clone(), shift.clone()], |[x, shift]| vec![(x + shift).relu()]);
    let got = case.run(Device::cpu(), Options::new())[0].to_vec::<f32>().unwrap();
    let [x, shift] = [x, shift].map(|it| it.to_vec::<f32>().unwrap());
    assert!(got.into_iter().eq(x.iter().zip(shift.iter().cycle()).map(|(x, shift)| (x + shift).max(0.0))));
}

/// Each kind of kernel, on few enough elements for `tests/miri`.
mod small {
    use super::*;

    #[test]
    fn maps_and_reductions() {
        Case::new([noise([3, 19], 1), noise([19], 2)], |[x, along]| {
            let y = (x * along).tanh();
            vec![y.transpose(0, 1), y.flip(1).pad(0, 1, 2, 7.0_f32), y.sum(0), y.softmax(1), x.argmax(1)]
        })
        .check();
    }

    #[test]
    fn matmuls() {
        for [rows, depth, columns] in [[1, 9, 19], [7, 5, 17], [9, 3, 1]] {
            let inputs = [noise([rows, depth], 1), noise([depth, columns], 2), noise([columns, depth], 3)];
            Case::new(inputs, |[x, y, z]| {
                let fixed = x.matmul(noise([depth, columns], 4)) + noise([columns], 5);
                vec![fixed.relu(), x.matmul(y).tanh(), x.matmul(z.transpose(0, 1))]
            })
            .check();
        }
    }

    #[test]
    fn convs() {
        conv_case(&[1, 3, 5, 4], &[5, 3, 3, 3], Conv::new().pad(1).stride(2)).check();
        conv_case(&[1, 4, 3, 3], &[6, 2, 2, 2], Conv::new().groups(2)).check();
        conv_case(&[1, 9, 3, 5], &[9, 1, 3, 3], Conv::new().groups(9).pad(1)).check();
    }

    #[test]
    fn attention() {
        Case::new([noise([1, 1, 3, 5], 1), noise([1, 1, 18, 5], 2)], |[query, key]| {
            vec![query.attention(key, key, Attention::new().causal(true))]
        })
        .check();
    }

    #[test]
    fn gathers_scatters_and_sweeps() {
        let places = Tensor::from_vec(vec![0_i64, -1, 1, 2, -3, 0], [3, 2]).unwrap();
        Case::new([noise([3, 2], 1), places], |[x, at]| {
            vec![x.take(0, at), x.gather(0, at), x.scatter_add(0, at, x), x.cumsum(0), x.top_k(0, 2).1]
        })
        .check();
    }
}

#[test]
fn interiors_and_borders() {
    for shape in [[1, 3, 67, 45], [2, 40, 9, 130]] {
        Case::new([noise(shape, 1)], |[x]| {
            let pools = [Pool::new(3).pad(1), Pool::new(5).stride(2).pad(2)];
            let padded = x.pad(2, 3, 1, -2).pad(3, 0, 4, 7).flip(3).step_by(2, 3);
            let stencil = x.pad(3, 1, -1, 0) + x.pad(3, -2, 2, 1) * x.pad(2, -1, 1, 0);
            pools
                .into_iter()
                .flat_map(|it| [x.max_pool(it.clone()), x.avg_pool(it)])
                .chain([padded, stencil])
                .collect()
        })
        .check_with(Options::new(), 1e-6);
    }
}

#[test]
fn long_rows_with_ties_are_ranked_and_columns_summed() {
    Case::new([noise([37, 700], 1)], |[x]| {
        let coarse = (x * 9.0).floor();
        let rows = [x, coarse, coarse.cast(DType::F64), coarse.cast(DType::I32), coarse.sqrt()];
        let ranks = rows.into_iter().flat_map(|row| [1, 50, 700].map(|count| row.top_k(1, count).1));
        ranks.chain([coarse.cumsum(0), coarse.cast(DType::I64).cumsum(0)]).collect()
    })
    .check_with(Options::new(), 0.0);
}

#[test]
fn a_batch_of_matmuls_whose_named_depth_is_1() {
    let graph = Graph::new();
    let depth = graph.dim("depth");
    graph.output(
        "y",
        graph.input("x", DType::F32, (2, 2, depth)).matmul(graph.input("w", DType::F32, (2, depth, 1))),
    );
    let inputs = [("x", (&[1.0_f32, 2.0, 3.0, 4.0][..], [2, 2, 1])), ("w", (&[10.0, 100.0][..], [2, 1, 1]))];
    let outputs = graph.compile(&Device::cpu(), Options::new()).unwrap().run(inputs).unwrap();
    assert_eq!(doubles(outputs.get("y").unwrap()), [10.0, 20.0, 300.0, 400.0]);
}

#[test]
fn few_rows_by_a_matrix_that_is_an_input() {
    for (rows, size, dtype) in [
        (1, 300, DType::F32),
        (7, 531, DType::F32),
        (4, 3, DType::F32),
        (2, 32, DType::F16),
        (5, 48, DType::BF16),
    ] {
        Case::new([noise([3, rows, size], 1), noise([3, size, size], 2).cast(dtype).unwrap()], |[x, w]| {
            let w = w.cast(DType::F32);
            vec![x.matmul(w).relu() + x, x.matmul(w.transpose(1, 2))]
        })
        .check_with(Options::new(), 1e-5);
    }
}

#[test]
fn transposed_convs_whose_phases_differ() {
    for (taps, stride, pad) in [(3, 2, 1), (5, 3, 0), (5, 2, 3), (7, 4, 2)] {
        let outputs = Case::new([noise([2, 6, 5, 7], 1), noise([6, 5, taps, taps + 1], 2)], |[x, w]| {
            let options = Conv::new().stride(stride).pad(pad).groups(2);
            // The last is a matmul and col2im, on an axis of dilated taps.
            let dilated = w.unsqueeze(2);
            let other =
                Conv::new().stride([2, stride, stride]).dilation([2, 1, 1]).pad([0, pad, pad]).groups(2);
            let (by_phases, by_matmul) =
                (x.conv_transpose(w, options), x.unsqueeze(2).conv_transpose(dilated, other));
            vec![by_phases, by_matmul]
        })
        .run(Device::cpu(), Options::new());
        let [a, b] = [0, 1].map(|output| doubles(&outputs[output]));
        assert!(a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4), "{taps} taps");
    }
}
