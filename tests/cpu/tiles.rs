//! The tile interpreter: maps, reductions, pools, gathers and scatters.

use fusegraph::{Conv, DType, Device, Options, Pool, Tensor};

use crate::{Case, SPECIAL, doubles, noise, vector};

const INTEGERS: [DType; 8] =
    [DType::U8, DType::U16, DType::U32, DType::U64, DType::I8, DType::I16, DType::I32, DType::I64];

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
fn every_second_word_is_loaded_and_stored() {
    for (rows, pairs) in [(1, 1), (7, 8), (13, 9), (6, 16), (50, 25), (3, 150), (2, 2100)] {
        // An odd width ends the buffer at the last even word.
        Case::new([noise([rows, 2 * pairs], 1), noise([rows, 2 * pairs - 1], 2)], |[x, odd]| {
            let [real, imaginary] = [0, 1].map(|part| x.reshape((rows, pairs, 2)).slice(2, part..=part));
            let even = odd.pad(1, 0, 1, 0).reshape((rows, pairs, 2)).slice(2, ..1);
            let pooled = odd.reshape((1, rows, -1)).max_pool(Pool::new(1).stride(2));
            vec![real * imaginary + even, pooled, x.rotary_interleaved(noise([rows, pairs], 3))]
        })
        .check();
    }
}
