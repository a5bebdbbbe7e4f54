//! Graphs within graphs, frozen graphs, and users' own ops.

mod expect;
mod seeded;

use expect::tensor;
use fusegraph::ndarray::array;
use fusegraph::{
    CustomOp, DType, Device, ErrorKind, Graph, Layers, Optimizer, Options, Program, Scan, Tensor,
};
use seeded::noise;

/// As [`expect::check`], on CUDA too. The driver is looked for once, so the simulator must be there by then.
fn check(build: impl FnOnce(&expect::Case)) {
    gpusim_harness::ensure_cuda();
    expect::check(build);
}

/// `y` is `x · w`, and `positives` the elements of `x` above 0.
fn model() -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 2));
    let y = x.matmul(graph.constant(array![[1.0_f32], [10.0]]).named("w")).named("product");
    graph.output(
        "y",
        graph.scan(graph.constant(0.0), y.squeeze(1), Scan::new(), |sum, y| (sum + y, sum + y)).1,
    );
    graph.output("positives", x.masked(x.greater(0)));
    graph
}

#[test]
fn a_graph_is_called_on_any_sizes_and_any_number_of_times() {
    check(|case| {
        let (model, x) = (model(), case.input(&[2, 2], [1.0, -2.0, 3.0, 4.0]));
        let [all, last] = [x, x.slice(0, 1..)].map(|x| case.graph.call(&model, [("x", x)]));
        case.expect(all[0], &[2], [-19.0_f32, 24.0]);
        case.expect(last[0], &[1], [43.0_f32]);
        case.expect(case.graph.concat(0, [all[1], last[1]]), &[5], [1.0_f32, 3.0, 4.0, 3.0, 4.0]);
        let shared = case.graph.make_trainable(|_| true);
        case.expect(case.graph.grad(all[0].sum(0) + last[0].sum(0), shared)[0], &[2, 1], [8.0_f32, 4.0]);
    });
}

#[test]
fn a_call_replaces_weights_and_inner_values() {
    check(|case| {
        let graph = &case.graph;
        let outputs = graph.call_with(&model(), [], |name, value| match name {
            "w" => value * 2,
            "product" => value + graph.node("x").sum_keepdims(1),
            _ => value,
        });
        _ = case.give("x", tensor(&[1, 2], [1.0_f32, 2.0]));
        case.expect(outputs[0], &[1], [45.0_f32]);
        assert_eq!(
            graph.names(),
            ["answer", "positives", "product", "w", "x", "y"].map(|it| graph
                .names()
                .into_iter()
                .find(|name| name.starts_with(it))
                .unwrap())
        );
    });
}

#[test]
fn a_call_that_does_not_fit_is_named() {
    for (name, shape, cause) in
        [("z", [1, 2], "has no input \"z\""), ("x", [1, 3], "is f32[rows, 2], and cannot take f32[1, 3]")]
    {
        let graph = Graph::new();
        assert_eq!(graph.call(&model(), [(name, graph.input("in", DType::F32, shape))]).len(), 2);
        let error = graph.check().unwrap_err().to_string();
        assert!(error.contains(&cause.replace("rows", "1")), "{error}");
    }
    let graph = model();
    _ = graph.node("prodcut");
    assert!(graph.check().unwrap_err().to_string().contains("[\"product\""));
}

fn network(training: bool) -> Graph {
    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0).training(training);
    let hidden = layers.linear("hidden", graph.input("x", DType::F32, (graph.dim("batch"), 3)), 8);
    let hidden = layers.batch_norm("norm", hidden).relu();
    let y = layers.linear("head", hidden, 2);
    if training {
        Optimizer::adamw(0.1)
            .minimize(y.mean_squared_error(graph.input("target", DType::F32, ())), layers.parameters());
    }
    graph.output("y", y);
    graph
}

#[test]
fn a_frozen_graph_has_what_was_learnt_and_the_unfrozen_one_is_not_saved_unawares() {
    let (device, x, folder) = (Device::cpu(), noise([4, 3], 1), tempfile::tempdir().unwrap());
    let mut session = network(true).compile(&device, Options::new()).unwrap().session().unwrap();
    (0..5).for_each(|_| drop(session.run([("x", &x), ("target", &Tensor::scalar(3.0_f32))]).unwrap()));
    let evaluation = network(false).compile(&device, Options::new()).unwrap();
    let wanted =
        session.run_with(&evaluation, [("x", &x)]).unwrap().get("y").unwrap().to_array::<f32>().unwrap();
    assert!(evaluation.to_bytes().unwrap_err().to_string().contains("Graph::freeze"));
    assert_eq!(
        network(false).save_onnx(folder.path().join("a.onnx")).unwrap_err().kind(),
        ErrorKind::Unsupported
    );

    let parameters = session.parameters().unwrap();
    assert_eq!(parameters.iter().len(), 8);
    let frozen = network(false).freeze(&parameters, ["y"]).unwrap();
    frozen.save_onnx(folder.path().join("b.onnx")).unwrap();
    let saved =
        Program::load_bytes(frozen.compile(&device, Options::new()).unwrap().to_bytes().unwrap(), &device)
            .unwrap();
    let written =
        Graph::from_onnx(folder.path().join("b.onnx")).unwrap().compile(&device, Options::new()).unwrap();
    for program in [saved, written] {
        let got = program.run([("x", &x)]).unwrap().get("y").unwrap().to_array::<f32>().unwrap();
        assert!(
            (got - &wanted).iter().all(|error| error.abs() < 1e-5) && program.explain().kernels.len() == 2
        );
    }

    // In training, a batch norm's statistics are not the optimiser's, but the outputs do not need them either.
    let trained = network(true).freeze(&parameters, ["y"]).unwrap();
    assert_eq!(Vec::from_iter(trained.inputs().iter().map(|port| port.name().to_owned())), ["x"]);
    let error = network(false).freeze(&Default::default(), ["y"]).unwrap_err();
    assert!(error.to_string().contains("no value is given for the state \"hidden.weight\""), "{error}");
}

#[test]
fn freezing_keeps_the_states_that_runs_move_on() {
    let graph = Graph::new();
    let [count, step] = ["count", "step"].map(|name| graph.state(name, Tensor::scalar(0_i64)));
    graph.assign(count, count + step);
    let values = [("count", 10_i64), ("step", 3)].map(|(name, value)| (name, Tensor::scalar(value)));
    let frozen = graph.freeze(&values.into_iter().collect(), ["count"]).unwrap();
    let mut session = frozen.compile(&Device::cpu(), Options::new()).unwrap().session().unwrap();
    assert_eq!(
        [(); 2].map(|()| session.run(()).unwrap().get("count").unwrap().item::<i64>().unwrap()),
        [10, 13]
    );
    assert!(session.state("step").is_err());
}

#[test]
fn weights_are_chosen_by_shape_and_use() {
    let graph = Graph::new();
    let [table, matrix] = ["a", "b"].map(|name| graph.constant(noise([4, 4], name.len())).named(name));
    let y = graph.input("ids", DType::I64, [2]).embedding(table).matmul(matrix.transpose(0, 1));
    graph.output("y", y + graph.constant(noise([4], 3)).named("c"));
    let mut offered = Vec::new();
    graph.make_trainable_if(|weight| {
        offered.push(format!("{} {:?} {}", weight.name, weight.shape, weight.used_by.concat()));
        false
    });
    assert_eq!(offered, ["a [4, 4] embedding", "b [4, 4] matmul", "c [4] add"]);
}

const ROW_NUMBERS: &str = r#"
extern "C" __global__ void add_rows(const float* x, float* y, long long count, long long rows, long long columns) {
    const long long at = blockIdx.x * 256ll + threadIdx.x;
    if (at < count) y[at] = x[at] + at / columns;
}"#;

fn add_rows_on_the_host(inputs: &[Tensor]) -> Result<Vec<Tensor>, Box<dyn std::error::Error + Send + Sync>> {
    let x = inputs[0].view::<f32>()?;
    Ok(vec![Tensor::from_fn(x.shape(), |at| x[at] + at[0] as f32)?])
}

#[test]
fn a_custom_op_runs_its_kernel_on_a_gpu_and_its_closure_elsewhere() {
    gpusim_harness::ensure_cuda();
    let (gpu, x) = (Device::cuda(0).unwrap(), noise([70, 9], 1));
    let graph_of = |op: &CustomOp| {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, (graph.dim("rows"), 9));
        let y =
            graph.custom(op, [x * 2], [(x.dtype(), x.shape())])[0].with_gradient(x, |upstream| upstream * 2);
        graph.output(
            "y",
            y - graph.iota(x.dim(0)).cast(DType::F32).unsqueeze(1) - x * graph.grad(y.sum(..), x),
        );
        graph
    };
    // SAFETY: the kernel takes these arguments, and writes each element of the result.
    let with_source = |op: CustomOp, source| unsafe { op.cuda(source) };
    let (bare, closure) = (CustomOp::new("add_rows"), CustomOp::new("add_rows").cpu(add_rows_on_the_host));
    let kernel = with_source(bare.clone(), ROW_NUMBERS);
    for (op, device) in [(&closure, Device::cpu()), (&closure, gpu.clone()), (&kernel, gpu.clone())] {
        let outputs = graph_of(op).compile(&device, Options::new()).unwrap().run([("x", &x)]).unwrap();
        assert!(outputs.get("y").unwrap().to_vec::<f32>().unwrap().iter().all(|error| error.abs() < 1e-5));
    }

    let run = |op: &CustomOp, device: &Device| {
        graph_of(op).compile(device, Options::new())?.run([("x", &x)]).map(drop)
    };
    let saved = graph_of(&closure).compile(&Device::cpu(), Options::new()).unwrap().to_bytes().map(drop);
    for (outcome, cause) in [
        (run(&bare, &gpu), "neither a closure nor CUDA source"),
        (run(&kernel, &Device::cpu()), "only CUDA source"),
        (run(&with_source(bare.clone(), "not C++"), &gpu), "could not compile"),
        (run(&with_source(CustomOp::new("other"), ROW_NUMBERS), &gpu), "function \"other\""),
        (run(&bare.clone().cpu(|_| Ok(Vec::new())), &gpu), "it gives []"),
        (run(&bare.clone().cpu(|_| Err("out of luck".into())), &gpu), "out of luck"),
        (saved, "saving the custom op \"add_rows\""),
    ] {
        assert!(
            outcome.as_ref().is_err_and(|error| error.to_string().contains(cause)),
            "{cause}: {outcome:?}"
        );
    }
}

#[test]
fn a_nan_is_traced_to_its_op_past_those_that_reach_no_output() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [2]);
    let guarded = x.greater(0).select(x.log(), 0);
    let (root, line) = ((x + 2).sqrt(), line!());
    graph.output("y", graph.scan(graph.constant(0.0), guarded + root, Scan::new(), |sum, x| (sum + x, ())).0);
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    let find = |first: f32| program.find_nan([("x", &array![first, 1.0])]).unwrap();
    assert_eq!(find(-1.0), None);
    assert!(find(-3.0).unwrap().starts_with(&format!("sqrt at {}:{line}", file!())));
    assert_eq!(find(f32::NAN).unwrap(), "the input or state \"x\"");
}

#[test]
fn tensors_print_their_values() {
    assert_eq!(format!("{:.1}", tensor(&[2, 2], [1.0_f32, 2.5, -3.0, 4.0])), "[[1.0, 2.5],\n [-3.0, 4.0]]");
    assert!(noise([1000, 1000], 1).to_string().lines().count() < 20);
}
