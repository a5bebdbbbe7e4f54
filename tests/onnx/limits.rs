//! The limits that `docs/onnx.md` states, and small files that would otherwise take much time or memory.

use fusegraph::{ErrorKind, Graph};

use crate::counting;
use crate::files::assert_fails;
use crate::writer::{BOOL, F32, Message, Model, branching, node, stored};

/// Asserts that a model is refused as bytes and as a file.
#[track_caller]
fn assert_refused(bytes: &[u8], cause: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    assert_fails(Graph::from_onnx(&file), ErrorKind::Unsupported, cause);
    assert_fails(Graph::from_onnx_bytes(bytes), ErrorKind::Unsupported, cause);
}

/// `body`, which gives `y`, within this many branches.
fn nested(body: Model, depth: usize) -> Model {
    (0..depth).fold(body, |inner, _| {
        Model::default().node(branching("y = If yes", &inner.outputs("y"), &Model::default()))
    })
}

fn function(name: &str, nodes: impl IntoIterator<Item = Message>) -> Message {
    let function = Message::default().bytes(1, name).bytes(10, "own").bytes(4, "x").bytes(5, "y");
    nodes.into_iter().fold(function, |function, node| function.bytes(7, node))
}

fn with_functions(call: Message, functions: impl IntoIterator<Item = Message>) -> Vec<u8> {
    let model = Message(Model::default().input("x", F32, "2").node(call).outputs("y").bytes(17));
    functions.into_iter().fold(model, |model, function| model.bytes(25, function)).0
}

#[test]
fn entries_are_counted_before_they_are_decoded() {
    let attributes = Message(Message::default().bytes(5, []).0.repeat(1 << 22));
    assert_refused(&Model::default().node(attributes).bytes(17), "more than 4194304 nodes");
}

#[test]
fn subgraphs_nest_thirty_deep() {
    let model = |depth| {
        let yes = stored("yes", BOOL, &[]).integer(5, 1);
        nested(Model::default().nodes("y = Neg x"), depth).initializer(yes).input("x", F32, "2").outputs("y")
    };
    let outputs = model(30).load(17).run([("x", counting(&[2]))]).unwrap();
    assert_eq!(outputs.get("y").unwrap().as_slice::<f32>().unwrap(), [0.0, -1.0]);
    assert_refused(&model(31).bytes(17), "nest more than 30 deep");
}

#[test]
fn functions_that_double_are_refused() {
    let calls =
        |level: usize| [format!("z = own:F{level} x"), format!("y = own:F{level} z")].map(|line| node(&line));
    let doubling = (1..40).map(|level| function(&format!("F{level}"), calls(level - 1)));
    let functions = doubling.chain([function("F0", vec![node("y = Neg x"); 100])]);
    assert_fails(
        Graph::from_onnx_bytes(&with_functions(node("y = own:F39 x"), functions)),
        ErrorKind::Unsupported,
        "grow too large",
    );
}

#[test]
fn a_subgraph_cannot_deepen_as_it_is_passed_on() {
    let body = |graph: Model| Message::default().bytes(1, "body").bytes(6, &graph.0);
    let deeper = nested(Model::default().nodes("y = If yes then_branch=@body"), 25);
    let recursive = function("F", [node("y = own:F x").bytes(5, body(deeper))]);
    let call = node("y = own:F x").bytes(5, body(Model::default()));
    assert_refused(&with_functions(call, [recursive]), "nest more than 30 deep");
}

#[test]
fn an_input_has_sixteen_axes_at_most() {
    let model = |rank| Model::default().input("x", F32, &"1 ".repeat(rank)).outputs("x");
    assert_eq!(model(16).load(17).node("x").rank(), 16);
    assert_refused(&model(17).bytes(17), "\"x\" has more than 16 axes");
}

#[test]
fn a_long_chain_of_offsets_is_followed() {
    // Each offset is computed from the one before, in eight elements, so that the last has 80,000 behind it.
    let start = Model::default().input("x", F32, "n").vector("at0", &[0; 8]).vector("step", &[1; 8]);
    let lines = (1..=10_000).map(|step| {
        let last = step - 1;
        format!("at{step} = Add at{last} step \n end{step} = ReduceMax at{step} \n y{step} = ConstantOfShape end{step} \n")
    });
    let graph = start.nodes(&lines.collect::<String>()).outputs("y10000").load(13);
    assert_eq!(graph.node("y10000").shape(), [10_000].into());
}

#[test]
fn a_large_tensor_of_named_sizes_is_data() {
    let model =
        Model::default().input("x", F32, "n").scalar("zero", 0).scalar("one", 1).scalar("many", 5_000);
    let lines = "n = Shape x \n all = Range zero many one \n less = Min all n \n most = ReduceMax less
        y = ConstantOfShape most";
    let graph = model.nodes(lines).outputs("y").load(13);
    assert_eq!(graph.run([("x", crate::counting(&[7]))]).unwrap().get("y").unwrap().shape(), [7]);
}

#[test]
fn a_huge_file_is_judged_without_being_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 36).unwrap();
    assert_fails(Graph::from_onnx(&file), ErrorKind::Format, "not an ONNX model");
    // The head of a documentation string of 4 GiB.
    std::fs::write(&file, [6 << 3 | 2, 0x80, 0x80, 0x80, 0x80, 0x10]).unwrap();
    file.as_file().set_len(1 << 36).unwrap();
    assert_fails(Graph::from_onnx(&file), ErrorKind::Unsupported, "more than 2 GiB");
}
