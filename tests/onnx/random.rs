//! The random operators, for which the standard has no cases: their distributions, seeds and repeatability.

use fusegraph::{DType, Device, Options};

use crate::expect::tensor;
use crate::writer::{BOOL, F32, Model};

const COUNT: usize = 20_000;

/// The `y` that `lines` make of an `x` of `[COUNT, 1]` quarters. Every run and device must give the same.
fn drawn(lines: &str, training: bool) -> Vec<f64> {
    let model = Model::default().input("x", F32, "n 1").input("training", BOOL, "");
    let model = model.floats("ratio", &[], &[0.75]).floats("chances", &[3], &[1.0, 0.0, 3.0]);
    let graph = model.nodes(lines).outputs("y").load(22);
    let (x, training) = (tensor(&[COUNT, 1], vec![0.25_f32; COUNT]), tensor(&[], [training]));
    let [cpu, reference] =
        [Device::cpu(), Device::reference()].map(|it| graph.compile(&it, Options::new()).unwrap());
    let [first, again, other] = [&cpu, &cpu, &reference].map(|program| {
        let outputs = program.run([("x", &x), ("training", &training)]).unwrap();
        outputs.get("y").unwrap().cast(DType::F64).unwrap().to_vec::<f64>().unwrap()
    });
    assert!(first == again && first.iter().zip(other).all(|(a, b)| (a - b).abs() < 1e-4), "{lines}");
    first
}

#[test]
fn each_has_its_mean_and_deviation() {
    let cases = [
        ("y = RandomUniformLike x", 0.5, 1.0 / 12.0),
        ("y = RandomUniform shape=[200,100] dtype=10", 0.5, 1.0 / 12.0),
        ("y = RandomNormalLike x dtype=11", 0.0, 1.0),
        ("a = RandomNormalLike x \n b = RandomNormalLike x \n y = Sub a b", 0.0, 2.0),
        ("y = Bernoulli x dtype=9", 0.25, 3.0 / 16.0),
        ("y = Dropout x ratio training", 0.25, 3.0 / 16.0),
        ("z y = Dropout x _ training seed=3", 0.5, 0.25),
        ("p = Mul x chances \n logits = Log p \n y = Multinomial logits sample_size=2", 1.5, 0.75),
    ];
    for (lines, mean, variance) in cases {
        let values = drawn(lines, true);
        let average =
            |term: &dyn Fn(f64) -> f64| values.iter().map(|&x| term(x)).sum::<f64>() / values.len() as f64;
        let (own_mean, own_variance) = (average(&|x| x), average(&|x| (x - mean).powi(2)));
        let is_close =
            (own_mean - mean).powi(2) < 1e-3 * variance && (own_variance / variance - 1.0).abs() < 0.05;
        assert!(is_close, "{lines}: the mean is {own_mean} and the variance {own_variance}");
    }
}

#[test]
fn a_seed_decides_the_numbers_and_a_run_decides_whether_dropout_drops() {
    let seeded = |name: &str, seed: i64| {
        drawn(&format!("{name} = Dropout x ratio training seed={seed} \n y = Identity {name}"), true)
    };
    assert!(seeded("a", 1) == seeded("b", 1) && seeded("a", 1) != seeded("a", 2));
    assert!(drawn("y = Dropout x ratio training", false) == [0.25; COUNT]);
}
