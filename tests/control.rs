//! Branches, `while` loops and sizes from data, through the graph API.

mod expect;
#[expect(dead_code, reason = "the inputs here are written out")]
mod support;

use expect::{check, tensor};
use fusegraph::{Buffers, DType, Device, ErrorKind, Graph, Options, Program, Tensor};
use support::{devices, input};

fn vector(values: &[f32]) -> Tensor {
    tensor(&[values.len()], values)
}

/// The graph on each device, and from a saved file on each.
fn programs(graph: &Graph, options: &Options) -> Vec<Program> {
    let compile = |device: &Device| graph.compile(device, options.clone()).unwrap();
    let (devices, saved) = (devices(), compile(&Device::reference()));
    let load = |device: &Device| Program::load_bytes(saved.to_bytes().unwrap(), device).unwrap();
    let mut programs: Vec<_> = devices.iter().flat_map(|device| [compile(device), load(device)]).collect();
    programs.push(saved);
    programs
}

fn y(program: &Program, x: &[f32]) -> fusegraph::Result<Vec<f32>> {
    program.run([("x", vector(x))])?.get("y")?.to_vec()
}

#[test]
fn only_the_branch_that_is_taken_can_fail() {
    let graph = Graph::new();
    let x = input(&graph, "x", [graph.dim("n")]);
    // One branch looks past the end of a short input, and the other needs an even length.
    let looked_up = || x.take(0, x.slice(0, ..1).cast(DType::I64));
    graph.output("y", graph.cond(x.sum(0).greater(0), looked_up, || x.reshape((-1, 2)).sum(1)));
    for program in programs(&graph, &Options::new()) {
        assert_eq!(y(&program, &[2.0, 5.0, 7.0]).unwrap(), [7.0]);
        assert_eq!(y(&program, &[9.0, -20.0, 1.0, 2.0]).unwrap(), [-11.0, 3.0]);
        assert_eq!(y(&program, &[9.0]).unwrap_err().kind(), ErrorKind::IndexOutOfRange);
        assert_eq!(y(&program, &[-9.0]).unwrap_err().kind(), ErrorKind::Input);
    }
}

#[test]
fn an_empty_selection_flows_through() {
    let graph = Graph::new();
    let x = input(&graph, "x", [graph.dim("n")]);
    let kept = x.masked(x.greater(0));
    let gram = kept.unsqueeze(1).matmul(kept.unsqueeze(0));
    graph.output("y", graph.concat(0, [kept, gram.sum(..).unsqueeze(0)]));
    for program in programs(&graph, &Options::new()) {
        assert_eq!(y(&program, &[1.0, -1.0, 2.0]).unwrap(), [1.0, 2.0, 9.0]);
        assert_eq!(y(&program, &[-1.0]).unwrap(), [0.0]);
        assert_eq!(y(&program, &[]).unwrap(), [0.0]);
    }
}

#[test]
fn what_lies_between_two_host_ops_is_fused_and_compiled_once() {
    let graph = Graph::new();
    let x = input(&graph, "x", [graph.dim("n")]);
    graph.output("y", (x.masked(x.exp().greater(1)) * 2.0).tanh() + x.sum(0) * 0.0);
    for device in devices() {
        let program = graph.compile(&device, Options::new()).unwrap();
        let kernels = program.explain().kernels.len();
        assert!(kernels <= 3 && kernels == graph.explain(&device, Options::new()).unwrap().kernels.len());
        y(&program, &[1.0, -1.0, 3.0]).unwrap();
        let compilations = program.compilations();
        (1..9).for_each(|length| assert_eq!(y(&program, &vec![1.0; length]).unwrap().len(), length));
        assert_eq!(program.compilations(), compilations);
        assert!(program.verify([("x", vector(&[1.0, -2.0, 3.0]))]).unwrap().is_none());
    }
}

#[test]
fn a_loop_can_be_bounded() {
    let graph = Graph::new();
    let x = input(&graph, "x", [1]);
    graph.output("y", graph.while_loop(x, |x| x.sum(0).less(100), |x| x * 2.0));
    for program in programs(&graph, &Options::new().max_loop_steps(7)) {
        assert_eq!(y(&program, &[1.0]).unwrap(), [128.0]);
        assert_eq!(y(&program, &[500.0]).unwrap(), [500.0]);
        let error = y(&program, &[0.0]).unwrap_err();
        assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("7 steps"), "{error}");
    }
}

#[test]
fn a_size_past_the_limit_names_its_op() {
    let graph = Graph::new();
    graph.output("y", graph.full(DType::F32, [input(&graph, "x", [1]).cast(DType::I64).to_dim()], 1));
    for program in programs(&graph, &Options::new()) {
        assert_eq!(y(&program, &[2.0]).unwrap(), [1.0; 2]);
        for size in [-1.0, 1e15] {
            let error = y(&program, &[size]).unwrap_err();
            assert!(error.kind() == ErrorKind::Input && error.to_string().contains("to_dim"), "{error}");
        }
    }
}

#[test]
fn gradients_pass_through_branches_and_masks() {
    for (sign, wanted) in [(1.0, [2.0_f32, -4.0, 6.0]), (-1.0, [3.0, 0.0, 3.0])] {
        check(|case| {
            let (graph, x) = (&case.graph, case.input(&[3], [1.0, -2.0, 3.0]));
            let condition = case.input(&[], [sign]).greater(0);
            let chosen = graph.cond(condition, || x * x, || x.masked(x.greater(0)) * 3.0);
            case.expect(graph.grad(chosen.sum(0), x), &[3], wanted);
        });
    }
}

#[test]
fn states_and_buffers_work_in_segments() {
    let graph = Graph::new();
    let (x, total) = (input(&graph, "x", [3]), graph.state("total", vector(&[0.0])));
    let kept = x.masked(x.greater(0));
    graph.assign(total, total + kept.sum(0));
    graph.output("y", total + kept.slice(0, 0..1));
    for device in devices() {
        let mut session = graph.compile(&device, Options::new()).unwrap().session().unwrap();
        session.run([("x", vector(&[1.0, -5.0, 2.0]))]).unwrap();
        assert_eq!(session.state("total").unwrap().to_vec::<f32>().unwrap(), [3.0]);
        let mut out = [0.0_f32];
        session.run_into([("x", vector(&[-1.0, 4.0, 2.0]))], Buffers::new().with("y", &mut out[..])).unwrap();
        assert_eq!(out, [7.0]);
    }
}

#[test]
fn what_has_no_meaning_is_refused_by_name() {
    let refusal = |build: fn(&Graph)| {
        let graph = Graph::new();
        build(&graph);
        graph
            .compile(&Device::cpu(), Options::new().targets(["sm_90"]))
            .and_then(|it| it.kernels())
            .unwrap_err()
            .to_string()
    };
    type Build = fn(&Graph);
    let cases: [(&str, Build); 4] = [
        ("nonzero", |graph| graph.output("y", input(graph, "x", [2]).nonzero())),
        ("outside", |graph| {
            let (x, inner) = (input(graph, "x", ()), std::cell::Cell::new(None));
            _ = graph.cond(x.greater(0), || inner.replace(Some(x.exp())).unwrap_or(x), || x);
            graph.output("y", inner.get().unwrap());
        }),
        ("rank", |graph| {
            let x = input(graph, "x", [1]);
            graph.output("y", graph.cond(x.greater(0), || x, || x.sum(0)));
        }),
        ("no gradient", |graph| {
            let x = input(graph, "x", ());
            graph.output("y", graph.grad(graph.while_loop(x, |x| x.less(9), |x| x * x), x));
        }),
    ];
    for (cause, build) in cases {
        assert!(refusal(build).contains(cause), "{}", refusal(build));
    }
}
