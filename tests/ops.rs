//! The composite ops against their definitions, written out as plain loops.

mod expect;

use expect::{Case, check, tensor};
use fusegraph::ndarray::{Array1, Array2, ArrayD, Axis, Ix2, IxDyn, concatenate, indices, s};
use fusegraph::{
    Attention, Conv, DType, ErrorKind, Graph, Interpolation, Node, Padding, Pool, Recurrent, Tensor,
};

/// Values from -1 to 1 with no pattern that an op could hide a fault behind.
fn noise(shape: &[usize], seed: usize) -> ArrayD<f32> {
    let values =
        (0..shape.iter().product()).map(|index: usize| (((index + 131 * seed) as f64).powi(2) * 0.37).sin());
    ArrayD::from_shape_vec(shape, values.map(|value| value as f32).collect()).unwrap()
}

fn input<'g>(case: &'g Case, array: &ArrayD<f32>) -> Node<'g> {
    case.input(array.shape(), Vec::from_iter(array.iter().copied()))
}

#[track_caller]
fn expect(case: &Case, node: Node<'_>, answer: &ArrayD<f32>) {
    case.expect(node, answer.shape(), Vec::from_iter(answer.iter().copied()));
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

#[test]
fn activations() {
    check(|case| {
        let array = noise(&[3, 17], 0) * 4.0;
        let x = input(case, &array);
        expect(case, x.leaky_relu(0.1), &array.mapv(|x| x.max(0.1 * x)));
        expect(case, x.swish(), &array.mapv(|x| x * sigmoid(x)));
        expect(case, x.gelu(), &array.mapv(|x| x / 2.0 * (1.0 + libm::erff(x / 2_f32.sqrt()))));
        let tanh_form = |x: f32| x / 2.0 * (1.0 + (0.797_884_6 * (x + 0.044715 * x.powi(3))).tanh());
        expect(case, x.gelu_tanh(), &array.mapv(tanh_form));
        expect(case, x.softplus(), &array.mapv(|x| x.exp().ln_1p()));
        let softmax = array.exp() / array.exp().sum_axis(Axis(1)).insert_axis(Axis(1));
        expect(case, x.softmax(1), &softmax);
        expect(case, x.log_softmax(-1), &softmax.ln());
    });
}

#[test]
fn norms() {
    check(|case| {
        let (array, gamma, beta) = (noise(&[2, 6, 6], 0) + 3.0, noise(&[6], 1), noise(&[6], 2));
        let x = input(case, &array);
        let standardized = |run: usize| {
            let rows = array.to_shape((72 / run, run)).unwrap();
            let [mean, variance] = [rows.mean_axis(Axis(1)).unwrap(), rows.var_axis(Axis(1), 0.0)];
            let normal = (&rows - &mean.insert_axis(Axis(1))) / (variance + 0.01).sqrt().insert_axis(Axis(1));
            normal.to_shape(array.shape()).unwrap().into_owned()
        };
        let per_channel = |vector: &ArrayD<f32>| vector.clone().insert_axis(Axis(1));
        expect(case, x.layer_norm(&gamma, &beta, 0.01), &(standardized(6) * &gamma + &beta));
        let grouped = standardized(18) * per_channel(&gamma) + per_channel(&beta);
        expect(case, x.group_norm(2, &gamma, &beta, 0.01), &grouped);
        let rms = (array.pow2().mean_axis(Axis(2)).unwrap() + 0.01).sqrt().insert_axis(Axis(2));
        expect(case, x.rms_norm(&gamma, 0.01), &(&array / &rms * &gamma));
        let (mean, variance) = (noise(&[6], 3), noise(&[6], 4).abs());
        let normal = (&array - per_channel(&mean)) / per_channel(&(&variance + 0.01).sqrt());
        let normal = normal * per_channel(&gamma) + per_channel(&beta);
        expect(case, x.batch_norm(&gamma, &beta, &mean, &variance, 0.01), &normal);
    });
}

#[test]
fn pooling_in_one_to_three_dimensions() {
    for shape in [&[2, 3, 8][..], &[1, 2, 7, 8], &[1, 2, 5, 4, 6]] {
        let (array, count) = (noise(shape, 0), shape.len() - 2);
        let pooled = |combine: &dyn Fn(Vec<f32>) -> f32| {
            let sizes =
                shape.iter().enumerate().map(|(axis, &size)| if axis < 2 { size } else { size.div_ceil(2) });
            ArrayD::from_shape_fn(Vec::from_iter(sizes), |place| {
                let element = |tap: IxDyn| {
                    let mut index = place.clone();
                    (0..count)
                        .for_each(|axis| index[axis + 2] = (place[axis + 2] * 2 + tap[axis]).wrapping_sub(1));
                    array.get(index).copied()
                };
                combine(indices(vec![3; count]).into_iter().filter_map(element).collect())
            })
        };
        check(|case| {
            let (x, pool) = (input(case, &array), Pool::new(3).stride(2).pad(1));
            expect(
                case,
                x.max_pool(pool.clone()),
                &pooled(&|taps| taps.into_iter().fold(f32::MIN, f32::max)),
            );
            expect(
                case,
                x.avg_pool(pool.clone()),
                &pooled(&|taps| taps.iter().sum::<f32>() / taps.len() as f32),
            );
            let whole = 3_f32.powi(count as i32);
            expect(
                case,
                x.avg_pool(pool.count_padding(true)),
                &pooled(&|taps| taps.iter().sum::<f32>() / whole),
            );
        });
    }
}

#[test]
fn upsampling_and_embedding() {
    check(|case| {
        let x = case.input(&[1, 1, 2, 2], [0.0, 4.0, 8.0, 12.0]);
        case.expect(x.upsample_nearest([1, 3]), &[1, 1, 2, 6], [0, 0, 0, 4, 4, 4, 8, 8, 8, 12, 12, 12]);
        case.expect(x.upsample_linear(2), &[1, 1, 4, 4], [0, 1, 3, 4, 2, 3, 5, 6, 6, 7, 9, 10, 8, 9, 11, 12]);
        let ids = case.give("ids", tensor(&[1, 3], [1_i32, 0, 1]));
        case.expect(ids.embedding(x.reshape((2, 2))), &[1, 3, 2], [8, 12, 0, 4, 8, 12]);
    });
}

#[test]
fn transposed_conv_adds_a_copy_of_the_weight_for_each_input() {
    // Taps, strides, dilations, paddings before and after, and groups.
    let cases = [
        ([3, 2], [1, 1], [2, 1], [1, 0], [0, 1], 1),
        ([2, 2], [2, 2], [1, 1], [0, 0], [0, 0], 1),
        ([4, 6], [2, 3], [1, 1], [1, 4], [3, 2], 2),
        ([3, 3], [2, 2], [1, 1], [1, 1], [0, 0], 2),
        ([2, 3], [3, 2], [2, 2], [0, 2], [1, 0], 1),
    ];
    for (taps, stride, dilation, before, after, groups) in cases {
        let (array, weight) = (noise(&[2, 4, 4, 5], 0), noise(&[4, 3, taps[0], taps[1]], 1));
        let place = |axis: usize, index: usize, tap: usize| index * stride[axis] + tap * dilation[axis];
        let size = |axis: usize| place(axis, 3 + axis, taps[axis] - 1) + 1 - before[axis] - after[axis];
        let mut answer = ArrayD::zeros(vec![2, 3 * groups, size(0), size(1)]);
        for (at, x) in array.indexed_iter() {
            for ((filter, row, column), w) in weight.slice(s![at[1], .., .., ..]).indexed_iter() {
                let row = place(0, at[2], row).wrapping_sub(before[0]);
                let column = place(1, at[3], column).wrapping_sub(before[1]);
                if let Some(sum) = answer.get_mut([at[0], at[1] / (4 / groups) * 3 + filter, row, column]) {
                    *sum += x * w;
                }
            }
        }
        let options = Conv::new().stride(stride).dilation(dilation).pad_ends(before, after).groups(groups);
        check(|case| expect(case, input(case, &array).conv_transpose(&weight, options), &answer));
    }
}

#[test]
fn attention_with_masks_and_grouped_heads() {
    for (key_heads, causal, biased) in
        [(4, false, false), (2, true, false), (1, true, true), (2, false, true)]
    {
        let (query, key, value) =
            (noise(&[2, 4, 3, 8], 0), noise(&[2, key_heads, 5, 8], 1), noise(&[2, key_heads, 5, 6], 2));
        let bias = noise(&[4, 3, 5], 3) * f32::from(biased);
        let answer = ArrayD::from_shape_fn(vec![2, 4, 3, 6], |at| {
            let (item, head, row, shared) = (at[0], at[1], at[2], at[1] * key_heads / 4);
            let weights = Array1::from_shape_fn(5, |column| {
                let product =
                    query.slice(s![item, head, row, ..]).dot(&key.slice(s![item, shared, column, ..]));
                let is_hidden = causal && column > row + 2;
                if is_hidden { 0.0 } else { (product / 8_f32.sqrt() + bias[[head, row, column]]).exp() }
            });
            weights.dot(&value.slice(s![item, shared, .., at[3]])) / weights.sum()
        });
        check(|case| {
            let options = Attention::new().causal(causal);
            let options = if biased { options.mask(input(case, &bias)) } else { options };
            expect(
                case,
                input(case, &query).attention(input(case, &key), input(case, &value), options),
                &answer,
            );
        });
    }
}

/// The weights of a recurrent layer with a state of 4.
struct Weights {
    gates: usize,
    input: Array2<f32>,
    state: Array2<f32>,
    biases: [ArrayD<f32>; 2],
}

impl Weights {
    fn new(gates: usize, inputs: usize, seed: usize) -> Self {
        let matrix = |columns, seed| noise(&[gates * 4, columns], seed).into_dimensionality::<Ix2>().unwrap();
        let biases = [2, 3].map(|offset| noise(&[gates * 4], seed + offset));
        Self { gates, input: matrix(inputs, seed), state: matrix(4, seed + 1), biases }
    }

    fn layer<'g>(&self) -> Recurrent<'g> {
        let layer = match self.gates {
            1 => Recurrent::rnn(&self.input, &self.state, Node::tanh),
            3 => Recurrent::gru(&self.input, &self.state),
            _ => Recurrent::lstm(&self.input, &self.state),
        };
        layer.bias(&self.biases[0]).state_bias(&self.biases[1])
    }

    /// The outputs for `[steps, batch, inputs]`, one sequence and one step at a time.
    fn outputs(&self, sequences: &ArrayD<f32>, lengths: &[usize], reverse: bool) -> ArrayD<f32> {
        let mut outputs = ArrayD::zeros(vec![sequences.shape()[0], lengths.len(), 4]);
        for (item, &length) in lengths.iter().enumerate() {
            let (mut h, mut c) = (Array1::<f32>::zeros(4), [0.0; 4]);
            for step in (0..length).map(|step| if reverse { length - 1 - step } else { step }) {
                let x = self.input.dot(&sequences.slice(s![step, item, ..])) + &self.biases[0];
                let r = self.state.dot(&h) + &self.biases[1];
                for unit in 0..4 {
                    let gate = |number: usize| x[4 * number + unit] + r[4 * number + unit];
                    h[unit] = match self.gates {
                        1 => gate(0).tanh(),
                        3 => {
                            let candidate = (x[8 + unit] + sigmoid(gate(0)) * r[8 + unit]).tanh();
                            candidate + sigmoid(gate(1)) * (h[unit] - candidate)
                        }
                        _ => {
                            c[unit] = sigmoid(gate(1)) * c[unit] + sigmoid(gate(0)) * gate(2).tanh();
                            sigmoid(gate(3)) * c[unit].tanh()
                        }
                    };
                }
                outputs.slice_mut(s![step, item, ..]).assign(&h);
            }
        }
        outputs
    }
}

#[test]
fn recurrent_layers_bidirectional_stacked_and_with_lengths() {
    for gates in [1, 3, 4] {
        let (array, lengths) = (noise(&[5, 3, 2], 0), [5, 2, 0]);
        let (forward, backward, top) =
            (Weights::new(gates, 2, 1), Weights::new(gates, 2, 5), Weights::new(gates, 8, 9));
        let halves = [forward.outputs(&array, &lengths, false), backward.outputs(&array, &lengths, true)];
        let joined = concatenate(Axis(2), &[halves[0].view(), halves[1].view()]).unwrap();
        check(|case| {
            let given = case.give("lengths", tensor(&[3], lengths.map(|length| length as i64)));
            let (both, _) = input(case, &array)
                .bidirectional(forward.layer().lengths(given), backward.layer().lengths(given));
            expect(case, both, &joined);
            expect(case, both.recurrent(top.layer()).0, &top.outputs(&joined, &[5; 3], false));
        });
    }
}

#[test]
fn a_sequence_in_pieces_gives_what_it_does_whole() {
    for gates in [1, 3, 4] {
        let (array, weights) = (noise(&[6, 2, 3], 0), Weights::new(gates, 3, 1));
        check(|case| {
            let x = input(case, &array);
            let (first, state) = x.slice(0, ..2).recurrent(weights.layer());
            let (rest, _) = x.slice(0, 2..).recurrent(weights.layer().initial(state));
            expect(case, case.graph.concat(0, [first, rest]), &weights.outputs(&array, &[6, 6], false));
        });
    }
}

#[test]
fn single_gate_layers_with_no_input_transform_and_over_images() {
    check(|case| {
        let doubling = Recurrent::identity_rnn(tensor(&[1, 1], [2_f32]), |x| x).initial([1.0]);
        case.expect(case.input(&[3, 1, 1], [1.0, 0.0, 5.0]).recurrent(doubling).0, &[3, 1, 1], [3, 6, 17]);

        // Each step adds ten times the frame to the last image, moved one place to the right.
        let shifting =
            Recurrent::rnn(tensor(&[1; 4], [10_f32]), tensor(&[1, 1, 1, 3], [1_f32, 0.0, 0.0]), Node::relu);
        let frames = case.input(&[2, 1, 1, 1, 3], [1.0, 2.0, 3.0, 0.1, 0.2, -9.0]);
        case.expect(frames.recurrent(shifting).0, &[2, 1, 1, 1, 3], [10., 20., 30., 1., 12., 0.]);
    });
}

#[test]
fn a_misfit_is_an_error_that_names_the_op_and_the_caller() {
    fn zeros(shape: &[usize]) -> Tensor {
        ArrayD::<f32>::zeros(shape).into()
    }
    type Build = for<'g> fn(Node<'g>) -> Node<'g>;
    let cases: [(&str, Build); 12] = [
        ("batch_norm", |x| x.batch_norm(zeros(&[3]), 0, 0, 1, 0.0)),
        ("layer_norm", |x| x.layer_norm(zeros(&[1, 2, 4, 5]), 0, 0.0)),
        ("group_norm", |x| x.group_norm(3, 1, 0, 0.0)),
        ("max_pool", |x| x.max_pool(Pool::new(6))),
        ("avg_pool", |x| x.flatten(1).avg_pool(Pool::new(2))),
        ("upsample_linear", |x| x.upsample_linear(0)),
        ("conv_transpose", |x| x.conv_transpose(zeros(&[3, 1, 2]), Conv::new().stride(2))),
        ("attention", |x| x.attention(zeros(&[3, 4, 5]), zeros(&[3, 4, 5]), Attention::new())),
        ("embedding", |x| x.embedding(x)),
        ("recurrent", |x| x.recurrent(Recurrent::lstm(zeros(&[12, 5]), zeros(&[9, 3]))).1[1]),
        ("recurrent", |x| x.recurrent(Recurrent::gru(zeros(&[9, 5]), zeros(&[9, 3, 1]))).0),
        ("recurrent", |x| x.recurrent(Recurrent::lstm(zeros(&[4, 5]), zeros(&[4, 1])).initial([0])).0),
    ];
    for (name, build) in cases {
        let graph = Graph::new();
        _ = build(graph.input("x", DType::F32, (2, 4, 5)));
        let error = graph.check().expect_err(name);
        assert_eq!(error.kind(), ErrorKind::Graph, "{error}");
        assert!(error.to_string().starts_with(&format!("{name} at {}", file!())), "{error}");
    }
}

#[test]
fn numpys_ways_to_rearrange() {
    check(|case| {
        let x = case.input(&[4], [3.0, 1.0, 4.0, 1.0]);
        case.expect(x.pad_with(0, 2, 1, Padding::Edge), &[7], [3.0_f32, 3.0, 3.0, 1.0, 4.0, 1.0, 1.0]);
        case.expect(x.pad_with(0, 2, 1, Padding::Reflect), &[7], [4.0_f32, 1.0, 3.0, 1.0, 4.0, 1.0, 4.0]);
        case.expect(
            x.pad_with(0, 5, 1, Padding::Wrap),
            &[10],
            [1.0_f32, 3.0, 1.0, 4.0, 1.0, 3.0, 1.0, 4.0, 1.0, 3.0],
        );
        case.expect(x.roll(0, 1), &[4], [1.0_f32, 3.0, 1.0, 4.0]);
        case.expect(x.roll(0, -6), &[4], [4.0_f32, 1.0, 3.0, 1.0]);
        case.expect(x.sort(0).0, &[4], [1.0_f32, 1.0, 3.0, 4.0]);
        case.expect(x.sort(0).1, &[4], [1_i64, 3, 0, 2]);
        case.expect(x.with_slice(0, 2.., x.slice(0, ..2) * 2), &[4], [3.0_f32, 1.0, 6.0, 2.0]);
        case.expect((x + 1e4).variance(0), &[], [1.6875_f32]);
        case.expect(case.graph.einsum("i,j->", [x, x]), &[], [81.0_f32]);
    });
}

#[test]
fn atan2_has_the_quadrants_and_the_edges_of_cs() {
    let values = [0.0, -0.0, 1.0, -2.0, 2.0, 1e-30, 3e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    check(|case| {
        let (y, x) = (case.input(&[10, 1], values), case.input(&[10], values));
        case.expect(y.atan2(x), &[10, 10], values.map(|y| values.map(|x| y.atan2(x))).concat());
        let (y, x) = (case.input(&[3], [3.0, 0.0, -4.0]), case.input(&[3], [4.0, -2.0, 0.0]));
        let slopes = case.graph.grad(y.atan2(x).sum(0), [y, x]);
        case.expect(case.graph.concat(0, slopes), &[6], [0.16_f32, -0.5, 0.0, -0.12, 0.0, 0.25]);
    });
}

/// The answers are PyTorch's.
#[test]
fn images_are_resized_and_sampled() {
    const LINEAR: [f32; 4] = [3.75, 27.7778, 42.2222, 61.25];
    const CUBIC: [f32; 9] = [-0.6579, 2.9412, 14.4213, 37.662, 28.125, 26.412, 74.2824, 67.6471, 48.0263];
    check(|case| {
        let row = case.input(&[1, 1, 1, 6], [0.0, 10.0, 40.0, 20.0, 80.0, 50.0]);
        case.expect(row.resize([4], Interpolation::Nearest), &[1, 1, 1, 4], [0.0_f32, 40.0, 20.0, 50.0]);
        case.expect(row.resize([4], Interpolation::Linear), &[1, 1, 1, 4], LINEAR);
        case.expect(row.resize([9], Interpolation::Cubic), &[1, 1, 1, 9], CUBIC);
        case.expect(
            row.cast(DType::U8).resize([4], Interpolation::Linear),
            &[1, 1, 1, 4],
            LINEAR.map(|it| it.round() as u8),
        );
        let grid = case.input(&[1, 1, 3, 2], [-1.0, 0.0, 0.0, 0.0, 1.5, 0.0]);
        case.expect(row.grid_sample(grid, Interpolation::Linear, None), &[1, 1, 1, 3], [0.0_f32, 30.0, 0.0]);
        case.expect(
            row.grid_sample(grid, Interpolation::Linear, Some(Padding::Edge)),
            &[1, 1, 1, 3],
            [0.0_f32, 30.0, 50.0],
        );
    });
}

#[test]
fn a_fourier_transform_finds_a_tone_and_is_undone() {
    check(|case| {
        let tone =
            Vec::from_iter((0..70).map(|at| (std::f32::consts::TAU * (3 * at % 70) as f32 / 70.0).sin()));
        let spectrum = case.input(&[1, 70], tone.clone()).fft();
        let bin = |at| [(73, -35.0_f32), (137, 35.0)].iter().find(|it| it.0 == at).map_or(0.0, |it| it.1);
        case.expect(spectrum, &[2, 70], Vec::from_iter((0..140).map(bin)));
        case.expect(spectrum.ifft().slice(0, ..1), &[1, 70], tone);
    });
}

#[test]
fn random_numbers_have_their_moments_and_follow_their_seed() {
    check(|case| {
        let (graph, seed) = (&case.graph, case.give("seed", Tensor::scalar(5_i64)));
        let [uniform, normal] =
            [graph.uniform(DType::F32, [40_000], seed), graph.normal(DType::F32, [40_000], seed)];
        let next = graph.normal(DType::F32, [40_000], seed + 1);
        let moments = [
            uniform.mean(0),
            uniform.variance(0) * 12,
            normal.mean(0),
            normal.variance(0),
            (normal * next).mean(0),
        ];
        case.expect((graph.stack(0, moments) * 20).round().abs(), &[5], [10.0_f32, 20.0, 0.0, 20.0, 0.0]);
        case.expect(graph.uniform(DType::F32, [40_000], 5).equal(uniform).min(0), &[], [true]);
        case.expect(graph.uniform(DType::F16, [40_000], seed).max(0).less(1), &[], [true]);
    });
}
