//! Bad graphs and bad inputs get errors that name the cause.

use std::error::Error as _;
use std::io;

use fusegraph::ndarray::{Array2, array};
use fusegraph::{
    Conv, DType, Device, ErrorKind, Graph, Inputs, Node, Options, ProgramFile, Result, Scan, Tensor,
};

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn the_first_error_points_at_the_users_line() {
    let graph = Graph::new();
    let (x, y) = (graph.input("x", DType::F32, (2, 3)), graph.input("y", DType::F32, [4]));
    let (bad, line) = (x + y, line!());
    graph.output("z", bad.relu().matmul(x).softmax(5));
    let message = graph.run(()).unwrap_err().to_string();
    assert!(message.starts_with(&format!("add at {}:{line}:", file!())), "{message}");
    assert!(message.ends_with("cannot broadcast [2, 3] with [4]"), "{message}");
}

#[test]
fn an_error_has_its_op_and_line_as_data() {
    fn is_portable(_: &(impl Clone + Send + Sync + std::panic::UnwindSafe + std::panic::RefUnwindSafe)) {}

    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (2, 3));
    let (_, line) = (x.matmul(x), line!());
    let error = graph.check().unwrap_err();
    is_portable(&error);
    assert_eq!((error.op(), error.location(), error.node()), (Some("matmul"), Some((file!(), line)), None));
    assert!(error.source().is_none());
}

#[test]
fn a_failed_run_has_its_op_and_line_as_data() -> Result<()> {
    let graph = Graph::new();
    let (x, at) = (graph.input("x", DType::F32, [graph.dim("n")]), graph.input("at", DType::I64, [1]));
    let (y, line) = (x.slice(0, ..2).gather(0, at), line!());
    graph.output("y", y);
    for device in [Device::cpu(), Device::reference()] {
        let program = graph.compile(&device, Options::new())?;
        for (x, at, op) in [(array![1.0_f32], 0_i64, "slice"), (array![1.0, 2.0], 2, "gather")] {
            let error = program.run(Inputs::new().with("x", &x).with("at", &array![at])).unwrap_err();
            assert_eq!((error.op(), error.location()), (Some(op), Some((file!(), line))), "{error}");
        }
    }
    Ok(())
}

#[test]
fn a_file_error_has_the_operating_systems_as_its_source() {
    let folder = tempfile::tempdir().unwrap();
    let missing = |name| folder.path().join("missing").join(name);
    let errors = [
        Graph::from_onnx(missing("model.onnx")).unwrap_err(),
        Tensor::load(missing("x.npy")).unwrap_err(),
        Tensor::from(array![1.0_f32]).save(missing("x.npy")).unwrap_err(),
        ProgramFile::open(missing("model.fg")).unwrap_err(),
    ];
    for error in errors {
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::NotFound), "{error}");
        assert_eq!(error.op(), None);
    }
}

#[test]
fn bad_ops_are_refused() {
    type Op = fn(Node<'_>) -> Node<'_>;
    let cases: [(Op, &str); 18] = [
        (|x| x + x.cast(DType::I32), "differ in type"),
        (|x| x.cast(DType::I32).exp(), "takes floats"),
        (|x| x.cast(DType::U8) + 300, "300 is not a value of type u8"),
        (|x| x.cast(DType::U8) / 255.0, "255.0 is a float: cast the node"),
        (|x| 1.0 - x.cast(DType::U8), "1.0 is a float: cast the node"),
        (|x| x.cast(DType::I32).pow(-1.0), "-1.0 is a float: cast the node"),
        (|x| x.cast(DType::I64) * x.greater(0).select(0.5, 1.0), "differ in type"),
        (|x| x.reshape((5, -1)), "cannot reshape [2, 3, 4] to [5, -1]"),
        (|x| x.reshape((0, -1)), "cannot reshape"),
        (|x| x.sum(3), "has no axis 3"),
        (|x| x.sum([0, -3]), "given twice"),
        (|x| x.permute([0, 1]), "does not list every axis"),
        (|x| x.slice(1, 1..9), "1..9 is not within axis 1"),
        (|x| x.matmul(x), "cannot multiply"),
        (|x| x.conv(x, Conv::new().stride(0)), "stride must be at least 1"),
        (|x| x.conv(x, Conv::new().groups(2)), "does not fit the input"),
        (|x| x.conv(x, Conv::new().dilation(2)), "a window that spans 7"),
        (|x| x.expand((i64::MAX, 2, 3, 4)), "too large"),
    ];
    for (op, words) in cases {
        let graph = Graph::new();
        graph.output("y", op(graph.input("x", DType::F32, (2, 3, 4))));
        assert_error(graph.check(), ErrorKind::Graph, words);
    }
}

#[test]
fn an_assignment_that_would_drop_data_is_refused() {
    let assigning = |rows: usize, value: &dyn for<'g> Fn(Node<'g>) -> Node<'g>| {
        let graph = Graph::new();
        let state = graph.state("cache", Array2::<f32>::zeros((rows, 2)));
        graph.assign(state, value(state));
        graph
    };
    let message = "the state \"cache\" is f32[0, 2] and cannot hold f32[1, 2]: a state's shape is fixed";
    fn grown(state: Node<'_>) -> Node<'_> {
        state.graph().concat(0, [state, state.graph().input("x", DType::F32, (1, 2))])
    }
    assert_error(assigning(0, &grown).check(), ErrorKind::Graph, message);
    assert_error(assigning(1, &grown).check(), ErrorKind::Graph, "shape is fixed");
    assert_error(assigning(0, &|state| state.sum(0)).check(), ErrorKind::Graph, "shape is fixed");
    assigning(3, &|state| state.sum(0)).check().unwrap();

    let named = assigning(0, &|state| state.graph().input("x", DType::F32, (state.graph().dim("n"), 2)));
    let mut session = named.compile(&Device::cpu(), Options::new()).unwrap().session().unwrap();
    assert_error(session.run([("x", &array![[1.0_f32, 2.0]])]), ErrorKind::Input, "shape is fixed");
}

#[test]
fn a_number_that_took_another_type_has_no_silent_gradient() {
    let graph = Graph::new();
    let number = graph.constant(2.0);
    _ = graph.grad(graph.input("x", DType::F64, ()) * number, number);
    assert_error(graph.check(), ErrorKind::Graph, "has no gradient");
}

#[test]
fn nodes_stay_in_their_graph_and_their_scan() {
    let (graph, other) = (Graph::new(), Graph::new());
    let _ = graph.constant(1.0) + other.constant(1.0);
    assert_error(graph.check(), ErrorKind::Graph, "another graph");

    let mut escaped = Vec::new();
    _ = other.scan((), other.iota(3), Scan::new(), |(), step| (escaped.push(step), step));
    let _ = escaped[0] + 1;
    assert_error(other.check(), ErrorKind::Graph, "used outside it");
}

#[test]
fn bad_inputs_are_refused() {
    let graph = Graph::new();
    let (x, y) =
        (graph.input("x", DType::F32, [graph.dim("n")]), graph.input("y", DType::F32, [graph.dim("n")]));
    graph.output("z", (x + y).slice(0, ..2));
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    let (one, three) = (array![1.0_f32], array![1.0_f32, 2.0, 3.0]);
    let with_x = || Inputs::new().with("x", &three);
    for (inputs, words) in [
        (with_x(), "the input \"y\", f32[n], is missing"),
        (with_x().with("w", &three), "there is no input \"w\""),
        (with_x().with("x", &three), "given twice"),
        (with_x().with("y", &one), "must have the shape [n] where n = 3, not [1]"),
        (with_x().with("y", Tensor::scalar(1_i64)), "must be f32, not i64"),
        (with_x().with("y", (&[1.0_f32][..], [3])), "do not fill the shape [3]"),
        (Inputs::from([("x", &one), ("y", &one)]), "0..2 is not within axis 0 of [n] when n = 1"),
    ] {
        assert_error(program.run(inputs), ErrorKind::Input, words);
    }
    let outputs = program.run(with_x().with("y", &three)).unwrap();
    assert_eq!(outputs.get("z").unwrap().to_vec::<f32>().unwrap(), [2.0, 4.0]);
    assert_error(outputs.get("w"), ErrorKind::Input, "the outputs are [\"z\"]");
    assert_error(outputs.get("z").unwrap().to_vec::<f64>(), ErrorKind::Input, "holds f32");
}

#[test]
fn a_graph_that_grows_is_compiled_again() {
    let graph = Graph::new();
    assert_error(graph.run(()), ErrorKind::Graph, "no outputs");
    graph.output("a", graph.constant(2.0) * 3.0);
    assert_eq!(graph.compile(&Device::cpu(), Options::new()).unwrap().outputs().len(), 1);
    assert_eq!(graph.run(()).unwrap().iter().len(), 1);
    graph.output("b", graph.node("a") + 1.0);
    assert_eq!(graph.run(()).unwrap().get("b").unwrap().item::<f32>().unwrap(), 7.0);
}
