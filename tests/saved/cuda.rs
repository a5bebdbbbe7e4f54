//! Saved code on a GPU: a real one where there is one, and else the simulator.

use fusegraph::{DType, Device, Graph, Options, Program, ProgramFile};

use crate::damage::{join, split};
use crate::{VERSION_1, assert_runs_as, bytes_of, data, sampler, tokens, training, transformer};

fn gpu() -> Device {
    gpusim_harness::ensure_cuda();
    Device::cuda(0).unwrap()
}

#[test]
fn a_file_of_version_1_runs_its_own_code() {
    let program = Program::load_bytes(VERSION_1, &gpu()).unwrap();
    assert_runs_as(&program, &sampler::graph(), &sampler::runs());
    assert_eq!(program.compilations(), 0);
}

#[test]
fn a_plan_that_this_release_would_not_make_is_listed_as_it_was_saved() {
    let (mut index, tensors) = split(VERSION_1);
    index["cuda"][0]["notes"][0]["ops"] = ["as saved"][..].into();
    let program = Program::load_bytes(join(1, &index, tensors), &gpu()).unwrap();
    assert!(
        program.explain().to_string().contains("as saved")
            && program.explain().to_html().contains("as saved")
    );
    assert_runs_as(&program, &sampler::graph(), &sampler::runs());
}

#[test]
fn a_program_on_a_gpu_saves_code_for_it_and_all_its_sizes() {
    let (gpu, graph) = (gpu(), transformer());
    let original = graph.compile(&gpu, Options::new().dim_range("length", 1..=24)).unwrap();
    let file = ProgramFile::from_bytes(original.to_bytes().unwrap()).unwrap();
    assert_eq!(file.best_device(), gpu);
    let program = file.load(&gpu, file.options()).unwrap();
    assert_runs_as(&program, &graph, &[1, 2, 3, 24].map(tokens));
    assert_eq!(
        (program.compilations(), program.explain().after_fusion),
        (0, original.explain().after_fusion)
    );

    // Narrower ranges keep the code, and wider ones or another graph cannot.
    assert_eq!(file.load(&gpu, file.options().dim_range("length", 2..=3)).unwrap().compilations(), 0);
    let wider = file.load(&gpu, file.options().dim_range("length", 1..=25)).unwrap();
    assert_runs_as(&wider, &graph, &[tokens(25)]);
    assert_eq!(wider.compilations(), 1);
    [file.graph(), &graph].iter().for_each(|graph| graph.output("negated", -graph.node("y")));
    assert_runs_as(&file.load(&gpu, file.options()).unwrap(), &graph, &[tokens(2)]);
}

#[test]
fn a_tuned_program_is_saved_with_the_kernels_that_it_runs() {
    let (gpu, graph) = (gpu(), Graph::new());
    graph.output("y", graph.input("x", DType::F32, [3, 40]).exp().sum(1));
    let tuned = graph.compile(&gpu, Options::new().tune(true)).unwrap();
    let loaded = Program::load_bytes(tuned.to_bytes().unwrap(), &gpu).unwrap();
    // Each way to run the kernel adds in its own order.
    let bits = |program: &Program| program.run([("x", data(&[3, 40]))])?.get("y")?.to_vec::<f32>();
    assert_eq!((bits(&loaded).unwrap(), loaded.compilations()), (bits(&tuned).unwrap(), 0));
}

#[test]
fn a_training_step_runs_from_saved_code() {
    let (gpu, (graph, runs)) = (gpu(), training());
    let program = Program::load_bytes(bytes_of(&graph, Options::new().targets(["sm_75"])), &gpu).unwrap();
    assert_runs_as(&program, &graph, &runs);
    assert_eq!(program.compilations(), 0);
}
