//! The CPU back end against the reference: each of its paths, at the edges of its tiles.
//!
//! `FUSEGRAPH_SIMD` picks the instruction set; one test runs all the others again with each narrower one.

mod gemm;
#[path = "../seeded/mod.rs"]
mod seeded;
mod tiles;

use std::process::Command;

use fusegraph::{
    Attention, Conv, DType, Device, ErrorKind, Graph, Inputs, Node, Options, Program, Recurrent, Tensor,
};
use gemm::conv_case;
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
