//! Saved programs: what comes back from a file, on the CPU and on a GPU, and what a bad file does.

mod command;
mod cuda;
mod damage;
mod sampler;
#[path = "../seeded/mod.rs"]
mod seeded;

use fusegraph::{
    Attention, Conv, DType, Device, ErrorKind, Graph, Inputs, Layers, Optimizer, Options, Pool, Precision,
    Program, ProgramFile, Tensor, include_program,
};
use seeded::data;

/// The [sampler](sampler::graph) in version 1 of the format. Every release must run this very file.
static VERSION_1: &[u8] = include_program!("version-1.fgp");

#[track_caller]
fn assert_close(name: &str, got: &Tensor, wanted: &Tensor) {
    assert_eq!((got.dtype(), got.shape()), (wanted.dtype(), wanted.shape()), "{name}");
    let [got, wanted] = [got, wanted].map(|tensor| tensor.cast(DType::F64).unwrap().to_vec::<f64>().unwrap());
    let is_close = got.iter().zip(&wanted).all(|(a, b)| (a - b).abs() <= 2e-5 * b.abs().max(1.0));
    assert!(is_close, "{name} is {got:?}, not {wanted:?}");
}

/// Asserts that a session of `program` gives what one of `graph` does on the reference, run after run.
#[track_caller]
fn assert_runs_as(program: &Program, graph: &Graph, runs: &[Vec<Tensor>]) {
    let reference = graph.compile(&Device::reference(), Options::new()).unwrap();
    assert_eq!((program.inputs(), program.outputs()), (reference.inputs(), reference.outputs()));
    let mut sessions = [program, &reference].map(|program| program.session().unwrap());
    for inputs in runs {
        let inputs: Inputs = program.inputs().iter().map(|port| port.name()).zip(inputs).collect();
        let [got, wanted] = sessions.each_mut().map(|session| session.run(inputs.clone()).unwrap());
        got.iter().zip(wanted.iter()).for_each(|((name, got), (_, wanted))| assert_close(name, got, wanted));
    }
}

fn bytes_of(graph: &Graph, options: Options) -> Vec<u8> {
    graph.compile(&Device::cpu(), options).unwrap().to_bytes().unwrap()
}

/// A layer of a transformer, with a weight large enough to stay in its file.
fn transformer() -> Graph {
    let graph = Graph::new();
    let x = graph.input("tokens", DType::I64, (1, graph.dim("length"))).embedding(data(&[1100, 16]));
    let head = |scale: f64| x.matmul(graph.constant(data(&[16, 16])) * scale).unsqueeze(1);
    let attended = head(0.5).attention(head(0.25), head(1.0), Attention::new().causal(true)).squeeze(1);
    graph.output("y", (x + attended).layer_norm(data(&[16]), data(&[16]), 1e-5));
    graph
}

fn tokens(length: usize) -> Vec<Tensor> {
    vec![Tensor::from_fn([1, length], |at| 1099 - 27 * at[1] as i64).unwrap()]
}

/// A step of training a small conv net.
fn training() -> (Graph, Vec<Vec<Tensor>>) {
    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0).training(true);
    let x = layers.conv("conv", graph.input("x", DType::F32, (2, 1, 6)), 2, 3, Conv::new().stride(2).pad(1));
    let loss = layers
        .linear("head", x.tanh().max_pool(Pool::new(2).stride(1)).flatten(1), 1)
        .mean_squared_error(0.5);
    Optimizer::sgd(graph.constant(0.1)).momentum(0.9).minimize(loss, layers.parameters());
    graph.output("loss", loss);
    (graph, vec![vec![data(&[2, 1, 6])]; 4])
}

#[test]
fn a_file_of_version_1_runs_on_the_cpu() {
    let program = Program::load_bytes(VERSION_1, &Device::cpu()).unwrap();
    assert_runs_as(&program, &sampler::graph(), &sampler::runs());
}

#[test]
fn every_primitive_comes_back_fused_or_not() {
    for fuse in [true, false] {
        let bytes = bytes_of(&sampler::graph(), Options::new().fuse(fuse));
        for device in [Device::cpu(), Device::reference()] {
            assert_runs_as(
                &Program::load_bytes(bytes.clone(), &device).unwrap(),
                &sampler::graph(),
                &sampler::runs(),
            );
        }
    }
}

#[test]
fn a_training_step_comes_back_with_its_states() {
    let (graph, runs) = training();
    assert_runs_as(
        &Program::load_bytes(bytes_of(&graph, Options::new()), &Device::cpu()).unwrap(),
        &graph,
        &runs,
    );
}

#[test]
fn a_file_is_opened_mapped_or_given_at_any_alignment_and_has_the_same_kernels() {
    let (folder, graph) = (tempfile::tempdir().unwrap(), transformer());
    let (path, original) =
        (folder.path().join("a.fgp"), graph.compile(&Device::cpu(), Options::new()).unwrap());
    original.save(&path).unwrap();
    let bytes = std::fs::read(&path).unwrap();
    assert_eq!(bytes, bytes_of(&transformer(), Options::new().threads(1)));
    let shifted: &'static [u8] = &[&[0], &bytes[..]].concat().leak()[1..];
    // SAFETY: the file is only ever replaced.
    let files =
        [ProgramFile::open(&path), unsafe { ProgramFile::map(&path) }, ProgramFile::from_bytes(shifted)];
    sampler::graph().compile(&Device::cpu(), Options::new()).unwrap().save(&path).unwrap();
    let kinds = |program: &Program| program.explain().kernels.iter().map(|it| it.kind).collect::<Vec<_>>();
    assert!(kinds(&original).contains(&"attention"));
    for file in files.map(Result::unwrap) {
        let program = file.load(&Device::cpu(), file.options()).unwrap();
        drop(file);
        assert_eq!(kinds(&program), kinds(&original));
        assert_runs_as(&program, &graph, &[tokens(1), tokens(9)]);
        let again = Program::load_bytes(program.to_bytes().unwrap(), &Device::cpu()).unwrap();
        assert_runs_as(&again, &graph, &[tokens(3)]);
    }
}

#[test]
fn options_holds_ranges_and_constraints_come_back() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 8));
    let third = (x.slice(0, ..2) + 1.0) / 3.0;
    graph.output("rounded", third.matmul(data(&[8, 8])));
    graph.output("held", third.matmul(data(&[8, 9])).hold(Precision::F32));
    let options = Options::new().precision(Precision::BF16).winograd(false).dim_range("rows", 1..=4);
    let original = graph.compile(&Device::cpu(), options.clone()).unwrap();
    let file = ProgramFile::from_bytes(original.to_bytes().unwrap()).unwrap();
    assert_eq!((file.options(), file.targets()), (options, vec![]));
    let loaded = file.load(&Device::cpu(), file.options()).unwrap();
    assert!(loaded.dim_ranges().eq([("rows", 1..=4)]));
    for rows in [1, 3, 5] {
        let outcome = |program: &Program| {
            let outputs = program.run([("x", data(&[rows, 8]))]).map_err(|error| error.to_string())?;
            Ok::<Vec<_>, String>(outputs.iter().map(|(_, tensor)| tensor.to_vec::<f32>().unwrap()).collect())
        };
        assert_eq!(outcome(&loaded), outcome(&original));
        assert_eq!(outcome(&loaded).is_ok(), rows == 3);
    }
}

#[test]
fn a_save_that_fails_leaves_the_old_file_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let (source, target) = (folder.path().join("source.fgp"), folder.path().join("target.fgp"));
    std::fs::write(&source, bytes_of(&transformer(), Options::new())).unwrap();
    std::fs::write(&target, "old").unwrap();
    let program = Program::load(&source, &Device::cpu()).unwrap();
    // The large weight is read from here when its turn comes to be written.
    std::fs::write(&source, "gone").unwrap();
    assert_eq!(program.save(&target).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(std::fs::read_to_string(&target).unwrap(), "old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_program_is_saved_after_its_graph_is_gone_unless_it_was_told_not_to_keep_that() {
    let graph = Graph::new();
    let weight = Tensor::from_vec(vec![0.5_f32; 5 << 20], [5 << 10, 1 << 10]).unwrap();
    graph.output("y", graph.input("x", DType::F32, (1, 5 << 10)).matmul(weight));
    let [kept, dropped] =
        [true, false].map(|keeps| graph.compile(&Device::cpu(), Options::new().keep_graph(keeps)).unwrap());
    assert!(dropped.to_bytes().unwrap_err().to_string().contains("keep_graph"));
    drop(graph);
    assert_eq!(kept.to_bytes().unwrap().len() >> 20, 20);
}

#[test]
fn a_later_hold_does_not_change_what_a_program_saves() {
    let graph = Graph::new();
    let y = graph.input("x", DType::F32, (2, 8)).matmul(data(&[8, 8]));
    graph.output("y", y);
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    let before = program.to_bytes().unwrap();
    _ = y.hold(Precision::BF16);
    assert!(program.to_bytes().unwrap() == before && bytes_of(&graph, Options::new()) != before);
}

#[test]
fn a_file_is_of_version_2_only_if_it_needs_a_feature() {
    let version = |bytes: &[u8]| u32::from_le_bytes(bytes[8..12].try_into().unwrap());
    assert_eq!(version(&bytes_of(&transformer(), Options::new())), 1);

    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0);
    let logits = layers.linear("head", graph.input("x", DType::F32, (2, 40)), 30);
    Optimizer::adamw(graph.constant(0.1)).minimize(logits.mean_squared_error(0.5), layers.parameters());
    graph.output("class", logits.argmax(1));
    let bytes = bytes_of(&graph, Options::new());
    assert_eq!(version(&bytes), 2);
    assert!(String::from_utf8_lossy(&bytes).contains(r#""features":["zero-states","arg-reduce"]"#));
    let runs = vec![vec![data(&[2, 40])]; 3];
    assert_runs_as(&Program::load_bytes(bytes.clone(), &Device::cpu()).unwrap(), &graph, &runs);

    let (mut later, at) = (bytes.clone(), bytes.windows(10).position(|it| it == b"arg-reduce").unwrap());
    later[at..at + 10].copy_from_slice(b"time-warps");
    let end = later.len() - 4;
    let checksum = crc32fast::hash(&later[..end]);
    later[end..].copy_from_slice(&checksum.to_le_bytes());
    let error = ProgramFile::from_bytes(later).unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("time-warps"), "{error}");
}
