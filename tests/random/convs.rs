//! Random 3x3 convs on awkward data, with default options. Each output is held to a bound of its own: that of a
//! direct conv, which depends only on the inputs in its window.

use fastrand::Rng;
use fusegraph::ndarray::{Array4, ArrayD, s};
use fusegraph::{Conv, DType, Device, Graph, Options};

/// A direct conv's error is at most its number of terms, 216 at least, times this share of their magnitudes.
const UNIT: f64 = f32::EPSILON as f64 / 2.0;
const TERMS: f64 = 216.0;

/// Roughly normal, with every bit of the mantissa in use.
fn bell(random: &mut Rng) -> f32 {
    (0..4).map(|_| random.f64() - 0.5).sum::<f64>() as f32
}

/// Weights, and whether they are whole numbers. Half are like learnt ones.
fn weights(random: &mut Rng, filters: usize, channels: usize) -> (Array4<f32>, bool) {
    let kind = random.u8(..14);
    let weights = Array4::from_shape_fn((filters, channels, 3, 3), |(filter, channel, y, x)| {
        let weight = bell(random) / 8.0;
        match kind {
            0 | 1 => f32::from(random.i8(..)),
            2 => weight.abs(),
            3 if (y, x) == (2, 2) => 0.0,
            4 if (filter % channels, y, x) == (channel, 1, 1) => 1.0,
            4 => weight * 1e-6,
            5 if filter % 2 != channel % 2 => 0.0,
            6 if channel == 0 && filter % 2 == 0 => 0.0,
            7 if channel == 0 => weight * 1e-7,
            8 => weight * 10_f32.powi(-(filter as i32 % 9)),
            _ => weight,
        }
    });
    (weights, kind < 2)
}

/// Images, and whether they are whole numbers.
fn images(random: &mut Rng, shape: [usize; 4]) -> (Array4<f32>, bool) {
    let is_whole = random.u8(..5) == 0;
    let mut images =
        Array4::from_shape_fn(shape, |_| if is_whole { f32::from(random.u8(..16)) } else { bell(random) });
    for _ in 0..random.usize(..4) {
        let [image, channel, y, x] = shape.map(|size| random.usize(..size));
        match random.u8(..if is_whole { 2 } else { 9 }) {
            0 => images.slice_mut(s![image, .., ..y, x..]).fill(0.0),
            1 => {
                images[[image, channel, y, x]] =
                    [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][random.usize(..3)]
            }
            2 => images[[image, channel, y, x]] = 10_f32.powf(8.0 * random.f32()),
            3 => images.slice_mut(s![image, .., y, x]).fill(-(10_f32.powf(4.0 * random.f32()))),
            4 => images.slice_mut(s![image, .., y.., ..]).mapv_inplace(|value| value * 1e-5),
            5 => images.slice_mut(s![.., 0, .., ..]).fill(1e7),
            6 => images.mapv_inplace(|value| value.max(0.0)),
            7 => images.mapv_inplace(|value| value.clamp(-1.0, 1.0) * 1e33),
            _ => images.slice_mut(s![.., .., y % 3..;3, x % 3..;3]).mapv_inplace(|value| value * 1e3),
        }
    }
    (images, is_whole)
}

/// Checks one conv, and returns whether Winograd's algorithm computed any of it.
fn check_seed(device: &Device, seed: u64) -> bool {
    let random = &mut Rng::with_seed(seed);
    let [channels, filters] =
        [[24, 25, 32, 40, 72], [48, 49, 64, 72, 100]].map(|sizes| sizes[random.usize(..5)]);
    let shape = [random.usize(1..3), channels, random.usize(5..24), random.usize(5..24)];
    let ((weights, are_whole), (images, is_whole)) =
        (weights(random, filters, channels), images(random, shape));
    let padding = Conv::new().pad(random.usize(..3));
    let run =
        |device: &Device, options: Options, images: &Array4<f32>, weights: &Array4<f32>| -> ArrayD<f32> {
            let graph = Graph::new();
            graph.output("y", graph.input("x", DType::F32, shape).conv(weights, padding.clone()));
            graph
                .compile(device, options)
                .unwrap()
                .run([("x", images)])
                .unwrap()
                .get("y")
                .unwrap()
                .to_array()
                .unwrap()
        };
    let got = run(device, Options::new(), &images, &weights);
    let wanted = run(&Device::reference(), Options::new(), &images, &weights);
    let magnitudes = run(&Device::reference(), Options::new(), &images.abs(), &weights.abs());
    for (((at, &got), &wanted), &magnitude) in got.indexed_iter().zip(&wanted).zip(&magnitudes) {
        let bound = if is_whole && are_whole { 0.0 } else { TERMS * UNIT * f64::from(magnitude) };
        let is_close = wanted.is_finite() && (f64::from(got) - f64::from(wanted)).abs() <= bound;
        let agrees = is_close || got == wanted || (got.is_nan() && wanted.is_nan());
        assert!(agrees, "seed {seed} at {at:?}: {got} instead of {wanted}, with a bound of {bound:.1e}");
    }
    let direct = run(device, Options::new().winograd(false), &images, &weights);
    got.iter().zip(&direct).any(|(got, direct)| (got - direct).abs() > 0.0)
}

#[test]
fn cpu_convs_keep_to_the_bound_of_a_direct_one() {
    let seeds = super::seeds(0..400);
    let (all, by_winograd) =
        (seeds.clone().count(), seeds.filter(|&seed| check_seed(&Device::cpu(), seed)).count());
    assert!(by_winograd >= all / 4, "only {by_winograd} of {all} convs go by Winograd's algorithm");
}
