//! Matmuls, convs and attention.

use fusegraph::{Attention, Conv, DType, Device, Graph, Node, Options, Precision, Tensor};

use crate::{Case, SPECIAL, doubles, noise};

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
pub fn conv_case(input: &[usize], filter: &[usize], options: Conv) -> Case {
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
