//! Operators that are built in another way, or with a loop, where a size is named.

use std::f64::consts::TAU;

use crate::counting;
use crate::expect::{Case, tensor};
use crate::writer::{F32, I64, Model};

/// The real and imaginary parts of the first `bins` of a real signal's transform, by the definition.
fn spectrum(signal: &[f32], bins: usize) -> Vec<f32> {
    let sum = |bin: usize, part: fn(f64) -> f64| {
        let angle = |time: usize| -TAU * (bin * time) as f64 / signal.len() as f64;
        signal.iter().enumerate().map(|(time, &x)| f64::from(x) * part(angle(time))).sum::<f64>() as f32
    };
    (0..bins).flat_map(|bin| [sum(bin, f64::cos), sum(bin, f64::sin)]).collect()
}

fn noise(length: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..length).map(|_| random.f32() - 0.5).collect()
}

#[test]
fn fourier_transforms_take_any_length() {
    // One stage, two, and a large prime.
    for length in [5, 120, 131] {
        for axes in [format!("1 {length} 1"), "1 n 1".to_owned()] {
            let lines = "y = DFT x onesided=1 \n shape = Shape x start=1 end=2 \n z = DFT y shape onesided=1 inverse=1";
            let case = Case::new(Model::default().input("x", F32, &axes).nodes(lines).outputs("y").load(20));
            let (signal, bins) = (noise(length), length / 2 + 1);
            _ = case.give("x", tensor(&[1, length, 1], &signal[..]));
            case.expect(case.graph.node("y"), &[1, bins, 2], spectrum(&signal, bins));
            case.expect(case.graph.node("z"), &[1, length, 1], signal);
            case.run();
        }
    }
}

#[test]
fn an_stft_has_as_many_frames_as_fit() {
    let model = Model::default().input("x", F32, "1 n").scalar("step", 30).scalar("length", 80);
    let (case, signal) =
        (Case::new(model.nodes("y = STFT x step _ length").outputs("y").load(17)), noise(150));
    _ = case.give("x", tensor(&[1, 150], &signal[..]));
    let frames = signal.windows(80).step_by(30).flat_map(|frame| spectrum(frame, 41));
    case.expect(case.graph.node("y"), &[1, 3, 41, 2], Vec::from_iter(frames));
    case.run();
}

#[test]
fn roi_align_takes_any_number_of_regions() {
    // The images are ramps, so a bin's mean is the value at its centre.
    let (regions, means) = ([1.0_f32, 1.0, 7.0, 4.0, 2.0, 2.0, 3.0, 3.0], [18.0_f32, 21.0, 57.75, 58.25]);
    for (count, ratio) in [(0, 0), (0, 2), (35, 0), (35, 2)] {
        let model =
            Model::default().input("x", F32, "2 1 h w").input("rois", F32, "n 4").input("images", I64, "n");
        let lines = format!("y = RoiAlign x rois images output_width=2 sampling_ratio={ratio}");
        let case = Case::new(model.nodes(&lines).outputs("y").load(16));
        _ = case.give("x", counting(&[2, 1, 5, 8]));
        _ = case.give("rois", tensor(&[2 * count, 4], regions.repeat(count)));
        _ = case.give("images", tensor(&[2 * count], [0_i64, 1].repeat(count)));
        case.expect(case.graph.node("y"), &[2 * count, 1, 1, 2], means.repeat(count));
        case.run();
    }
}

#[test]
fn a_determinant_pivots_and_may_be_zero() {
    let case = Case::new(Model::default().input("x", F32, "2 n n").nodes("y = Det x").outputs("y").load(22));
    let matrices = [[0_u8, 2, 0, 3, 0, 0, 0, 1, 4], [0, 1, 2, 0, 3, 4, 0, 5, 6]];
    _ = case.give("x", tensor(&[2, 3, 3], matrices.map(|matrix| matrix.map(f32::from)).concat()));
    case.expect(case.graph.node("y"), &[2], [-24.0_f32, 0.0]);
    case.run();
}
