//! Forked children, as a pre-fork server makes them: they are right, they end, and they get threads.
#![cfg(target_os = "linux")]

mod seeded;
#[path = "onnx/writer.rs"]
#[expect(dead_code, reason = "one plain model is enough")]
mod writer;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use fusegraph::{DType, Device, Graph, Options, Program, ProgramFile, Tensor};
use seeded::noise;
use writer::{F32, Model};

const WIDTH: usize = 160;
/// A child that has not ended after this many seconds is killed, and so fails.
const DEADLINE: u32 = 60;

/// Runs `work` in `count` children at once, and asserts that none panics or hangs.
#[track_caller]
fn in_children(count: usize, mut work: impl FnMut()) {
    // SAFETY: each child only runs `work`, and then ends without returning into the test harness.
    let start = |_| unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(DEADLINE);
            libc::_exit(catch_unwind(AssertUnwindSafe(&mut work)).is_err().into());
        }
        child
    };
    for child in Vec::from_iter((0..count).map(start)) {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    }
}

/// Layers whose weights are large enough to be left in the file.
fn model() -> Vec<u8> {
    let layer = |model: Model, number: usize| {
        let weights = noise([WIDTH, WIDTH], number).to_vec::<f32>().unwrap();
        let lines = format!("p{number} = MatMul h{number} w{number} \n h{} = Tanh p{number}", number + 1);
        model.floats(&format!("w{number}"), &[WIDTH as i64; 2], &weights).nodes(&lines)
    };
    (0..40).fold(Model::default().input("h0", F32, &format!("rows {WIDTH}")), layer).outputs("h40").bytes(17)
}

fn answer(program: &Program, rows: usize) -> Vec<f32> {
    program.run([("h0", noise([rows, WIDTH], 99))]).unwrap().get("h40").unwrap().to_vec().unwrap()
}

fn compile(graph: &Graph) -> Program {
    graph.compile(&Device::cpu(), Options::new().threads(2)).unwrap()
}

#[test]
fn children_read_the_weights_of_a_file_that_their_parent_opened() {
    let folder = tempfile::tempdir().unwrap();
    let (onnx, saved) = (folder.path().join("model.onnx"), folder.path().join("model.fgp"));
    std::fs::write(&onnx, model()).unwrap();
    let graph = Graph::from_onnx(&onnx).unwrap();
    let program = compile(&graph);
    program.save(&saved).unwrap();
    let (wanted, file) = (answer(&program, 2), ProgramFile::open(&saved).unwrap());
    in_children(6, || {
        for _ in 0..10 {
            assert!(answer(&compile(&graph), 2) == wanted);
            assert!(answer(&file.load(&Device::cpu(), file.options()).unwrap(), 2) == wanted);
        }
    });
}

#[test]
fn a_child_gets_threads_of_its_own() {
    let program = compile(&Graph::from_onnx_bytes(&model()).unwrap());
    let wanted = answer(&program, 64);
    in_children(1, || {
        assert!(answer(&program, 64) == wanted);
        assert_eq!(std::fs::read_dir("/proc/self/task").unwrap().count(), 2);
    });
}

#[test]
fn a_fork_in_the_middle_of_other_threads_work_leaves_nothing_locked() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [graph.dim("n")]);
    graph.output("y", (x * 2.0).sum(0));
    let program = compile(&graph);
    let work = |length: usize| {
        let ones = Tensor::from_vec(vec![1.0_f32; length], [length]).unwrap();
        let outputs = program.run([("x", ones)]).unwrap();
        assert_eq!(outputs.get("y").unwrap().item::<f32>().unwrap(), 2.0 * length as f32);
        assert_eq!(x.dim(0) * length + 1 - 1, graph.dim("n") * length);
    };
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (1..9).cycle().take_while(|_| !is_over.load(Relaxed)).for_each(work));
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| in_children(300, || work(7))));
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_child_has_the_runs_that_were_submitted_and_can_submit_more() {
    let graph = Graph::new();
    let count = graph.state("count", Tensor::scalar(0_i64));
    graph.assign(count, count + 1);
    let mut session = Some(compile(&graph).session().unwrap());
    (0..200).for_each(|_| drop(session.as_mut().unwrap().submit(()).unwrap()));
    in_children(2, || {
        let mut session = session.take().unwrap();
        Device::cpu().synchronize();
        session.submit(()).unwrap().wait().unwrap();
        assert_eq!(session.state("count").unwrap().item::<i64>().unwrap(), 201);
    });
    assert_eq!(session.unwrap().state("count").unwrap().item::<i64>().unwrap(), 200);
}

#[test]
fn a_child_is_told_that_its_parents_gpu_is_not_for_it() {
    gpusim_harness::ensure_cuda();
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, ()) + 1.0);
    let program = graph.compile(&Device::cuda(0).unwrap(), Options::new()).unwrap();
    in_children(1, || {
        assert!(program.run([("x", 1.0)]).unwrap_err().to_string().contains("forked"));
        assert_eq!(Device::best(), Device::cpu());
    });
}
