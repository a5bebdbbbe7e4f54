//! Quantised and narrow weights: integer GEMMs, block-quantised ones, and GGUF files.

mod blocks;
mod gguf;
mod integers;
#[path = "../seeded/mod.rs"]
mod seeded;

use std::process::Command;

use fusegraph::{DType, Device, Element, Graph, Inputs, Options, Program, Tensor};

/// Every bit pattern is as likely as any other.
fn bytes<T: Element>(shape: &[usize], seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    Tensor::from_fn(shape, |_| random.u8(..)).unwrap().cast(T::DTYPE).unwrap()
}

fn doubles(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::F64).unwrap().to_vec().unwrap()
}

/// The root mean square of the differences, as a share of that of `wanted`.
fn relative_error(got: &Tensor, wanted: &Tensor) -> f64 {
    assert_eq!(got.shape(), wanted.shape());
    let (got, wanted) = (doubles(got), doubles(wanted));
    let errors: f64 = got.iter().zip(&wanted).map(|(a, b)| (a - b).powi(2)).sum();
    (errors / wanted.iter().map(|it| it * it).sum::<f64>()).sqrt()
}

/// The graph on the CPU, the same from a saved program, and on CUDA. A run with a narrower instruction set leaves CUDA out.
fn programs(graph: &Graph, options: Options) -> Vec<Program> {
    let cpu = graph.compile(&Device::cpu(), options.clone()).unwrap();
    let mut programs = vec![Program::load_bytes(cpu.to_bytes().unwrap(), &Device::cpu()).unwrap(), cpu];
    if std::env::var_os("FUSEGRAPH_SIMD").is_none() {
        gpusim_harness::ensure_cuda();
        programs.push(graph.compile(&Device::cuda(0).unwrap(), options).unwrap());
    }
    programs
}

/// Asserts that each program's outputs are within `tolerance` of the reference's, and returns the programs.
#[track_caller]
fn check(graph: &Graph, options: Options, runs: &[Inputs<'_>], tolerance: f64) -> Vec<Program> {
    let reference = graph.compile(&Device::reference(), options.clone()).unwrap();
    let programs = programs(graph, options);
    for (run, inputs) in runs.iter().enumerate() {
        let wanted = reference.run(inputs.clone()).unwrap();
        for program in &programs {
            for ((name, got), (_, wanted)) in program.run(inputs.clone()).unwrap().iter().zip(wanted.iter()) {
                let (error, device) = (relative_error(got, wanted), program.device());
                assert!(
                    error <= tolerance,
                    "{name} of run {run} on {device} is off by {error}\n{}",
                    program.explain()
                );
            }
        }
    }
    programs
}

#[test]
fn every_instruction_set_gives_the_same_answers() {
    for level in
        ["avx512", "avx2", "portable"].into_iter().filter(|_| std::env::var_os("FUSEGRAPH_SIMD").is_none())
    {
        let run =
            Command::new(std::env::current_exe().unwrap()).env("FUSEGRAPH_SIMD", level).output().unwrap();
        let report = String::from_utf8_lossy(&run.stdout);
        assert!(
            run.status.success() || report.contains("this processor has only"),
            "with {level}:\n{report}"
        );
    }
}
