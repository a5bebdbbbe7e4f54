//! Streams, loops, replays and tensors that stay on the GPU.

use std::collections::BTreeSet;

use fusegraph::{DType, Device, Dim, ErrorKind, Graph, Inputs, Options, Program, Recurrent, Scan, Tensor};

use crate::{Pair, assert_close, data, gpu};

/// Three matmuls that can run side by side, and their sum.
fn branches() -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 16));
    let branch = |scale: f64, width| {
        (x * scale).softmax(1).matmul(data(&[16, width])).tanh().matmul(data(&[width, 16]))
    };
    graph.output("y", branch(1.0, 8) + branch(2.0, 12) + branch(3.0, 20));
    graph
}

#[test]
fn branches_on_several_streams_are_right_when_replayed_with_new_data() {
    let pair = Pair::new(&branches());
    let streams: BTreeSet<usize> =
        pair.program.explain().kernels.iter().map(|kernel| kernel.stream).collect();
    assert!(streams.len() > 1, "{}", pair.program.explain());
    let values = data(&[6, 9 * 16]).to_vec::<f32>().unwrap();
    for input in values.chunks(9 * 16) {
        pair.check(&[Tensor::from_vec(input.to_vec(), [9, 16]).unwrap()]);
    }
}

#[test]
fn loops_run_for_any_number_of_steps() {
    let graph = Graph::new();
    let xs = graph.input("xs", DType::F32, (graph.dim("steps"), 3, 5));
    let lstm = || Recurrent::lstm(data(&[28, 5]), data(&[28, 7]));
    graph.output("states", xs.bidirectional(lstm(), lstm()).0);
    let (total, totals) = graph.scan(graph.constant(data(&[5])), xs, Scan::new(), |total, rows| {
        graph.scan(total, rows, Scan::new().reverse(true), |total, row| (total * 0.5 + row, total))
    });
    graph.output("total", total);
    graph.output("totals", totals);
    let pair = Pair::new(&graph);
    for steps in [4, 4, 4, 1, 0, 7] {
        pair.check(&[data(&[steps, 3, 5])]);
    }
}

#[test]
fn outputs_stay_on_the_gpu_and_feed_the_next_run() {
    let pair = Pair::new(&branches());
    let (mut got, mut wanted) = (data(&[5, 16]).to_device(&gpu()).unwrap(), data(&[5, 16]));
    for _ in 0..5 {
        got = pair.program.run([("x", &got)]).unwrap().get("y").unwrap().clone();
        wanted = pair.reference.run([("x", &wanted)]).unwrap().get("y").unwrap().clone();
        assert_eq!(got.device(), gpu());
        assert_close("y", &got, &wanted, 1e-4);
    }
}

#[test]
fn a_replay_follows_its_inputs_and_outputs_to_new_buffers() {
    let graph = branches();
    let rows = graph.node("y");
    let (_, sums) =
        graph.scan(graph.constant(data(&[16])), rows + graph.node("x"), Scan::new(), |sum, row| {
            let sum = (sum + row).tanh();
            (sum, sum)
        });
    graph.output("sums", sums);
    let pair = Pair::new(&graph);
    // All stay alive, so no two runs share an address, and a later run must not write an earlier one's.
    let values = data(&[8, 3 * 16]).to_vec::<f32>().unwrap();
    let on_gpu =
        |values: &[f32]| Tensor::from_vec(values.to_vec(), [3, 16]).unwrap().to_device(&gpu()).unwrap();
    let inputs: Vec<Tensor> = values.chunks(3 * 16).map(on_gpu).collect();
    let runs: Vec<_> = inputs.iter().map(|x| pair.program.run([("x", x)]).unwrap()).collect();
    for (x, run) in inputs.iter().zip(runs) {
        for ((name, got), (_, wanted)) in run.iter().zip(pair.reference.run([("x", x)]).unwrap().iter()) {
            assert_close(name, got, wanted, 2e-5);
        }
    }
}

#[test]
fn bounded_sizes_are_compiled_with_the_program_and_others_are_refused() {
    let pair = Pair::with(&branches(), Options::new().dim_range("rows", 1..=40), 2e-5);
    assert_eq!(pair.program.compilations(), 1);
    [1, 2, 3, 32, 33, 40].into_iter().for_each(|rows| pair.check(&[data(&[rows, 16])]));
    assert_eq!(pair.program.compilations(), 1);
    for rows in [0, 41] {
        let error = pair.program.run([("x", data(&[rows, 16]))]).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("the size \"rows\" is {rows}, but the program was compiled for 1 to 40")
        );
    }
    let refusal = |options| branches().compile(&Device::cpu(), options).unwrap_err().to_string();
    assert!(refusal(Options::new().dim_range("row", 1..9)).contains("the named sizes are [\"rows\"]"));
    assert!(refusal(Options::new().dim_range("rows", 4..4)).contains("is empty"));
}

#[test]
fn a_gpu_describes_itself() {
    let gpu = gpu();
    assert_eq!((gpu.to_string(), "cuda".parse::<Device>().unwrap()), ("cuda:0".to_owned(), gpu.clone()));
    assert_eq!(Device::list()[..2], [Device::cpu(), Device::best()]);
    assert!(gpu.compute_capability() >= Some((7, 5)) && !gpu.name().is_empty());
    let memory = gpu.memory().unwrap();
    assert!(0 < memory.free && memory.free <= memory.total);
    assert_eq!(Device::cuda(999).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!("cuda:no such model".parse::<Device>().unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!("cuda:-1".parse::<Device>().unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn a_target_is_explained_with_its_registers() {
    gpusim_harness::ensure_cuda();
    let explain = |target| branches().compile(&Device::cpu(), Options::new().targets([target]));
    for kernel in &explain("sm_90").unwrap().explain().kernels {
        assert!(kernel.registers > Some(0) && kernel.spill_bytes == Some(0), "{kernel}");
    }
    assert!(explain("sm_9").unwrap_err().to_string().contains("sm_75, sm_80"));
}

#[test]
fn every_kind_of_kernel_works_with_64_bit_indices() {
    // Each kernel counts from `start`, so one that is far away needs wide indices and no more memory.
    let build = |start: i64| {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, (graph.dim("rows"), 16));
        let first = x.dim(0) * start;
        let ramp =
            |length: Dim| (graph.iota(first + length).slice(0, first..) - first).cast(DType::F32) / 8.0;
        let y = (x.matmul(data(&[16, 16])) + ramp(16.into())).tanh();
        let attended = (y.matmul(x.transpose(0, 1)) + ramp(x.dim(0))).softmax(1).matmul(x);
        graph.output("y", (attended + ramp(16.into())).softmax(1));
        graph.output("sums", (x + ramp(16.into())).cumsum(1));
        graph
    };
    let pair =
        Pair { program: build(1 << 32).compile(&gpu(), Options::new()).unwrap(), ..Pair::new(&build(0)) };
    for rows in [1, 40] {
        pair.check(&[data(&[rows, 16])]);
    }
}

#[test]
fn an_index_error_names_the_op_its_line_and_the_index() {
    let graph = Graph::new();
    let (table, ids) =
        (graph.input("table", DType::F32, (graph.dim("n"), 2)), graph.input("ids", DType::I64, [3]));
    let id = |number: i64| ids.slice(0, number..=number);
    let (rows, first_line) = (id(0).embedding(table), line!());
    let sum = rows + table.take(1, id(1)).sum(0);
    graph.output("y", table.scatter(0, id(2).reshape((1, 1)), sum));

    let (cpu, gpu) = (Device::cpu(), gpu());
    let compile = |device: &Device| graph.compile(device, Options::new()).unwrap();
    let with_code = graph.compile(&gpu, Options::new().targets(["sm_75", "sm_80"])).unwrap();
    let saved = Program::load_bytes(with_code.to_bytes().unwrap(), &gpu).unwrap();
    for program in [compile(&cpu), compile(&Device::reference()), compile(&gpu), saved] {
        let run = |ids: [i64; 3]| {
            program
                .run(Inputs::new().with("table", (&[0.0_f32; 10][..], [5, 2])).with("ids", (&ids[..], [3])))
        };
        for (ids, op, line, index, size) in [
            ([5, 0, 0], "embedding", 0, 5, 5),
            ([4, -3, 0], "take", 1, -3, 2),
            ([0, 1, 1 << 40], "scatter", 2, 1_i64 << 40, 5),
        ] {
            let error = run(ids).unwrap_err();
            let (message, start) = (error.to_string(), format!("{op} at {}:{}:", file!(), first_line + line));
            let end = format!(": the index {index} is out of range for an axis of size {size}");
            let is_named = error.kind() == ErrorKind::IndexOutOfRange && message.starts_with(&start);
            assert!(is_named && message.ends_with(&end), "on {}: {error:?}", program.device());
            run([0; 3]).unwrap();
        }
    }
}
