//! Models that are cut at named values, and their metadata.

use fusegraph::{ErrorKind, Graph, Onnx};

use crate::counting;
use crate::expect::Case;
use crate::files::assert_fails;
use crate::writer::{BOOL, F32, Message, Model, branching, stored};

/// Only its middle is supported: from `early` to `late`. Only `early` has a declared type.
fn model() -> Vec<u8> {
    let hint = Model::default().input("early", F32, "n").0.0;
    let model = Model::default().input("words", 8, "n").input("x", F32, "n").input("limit", F32, "");
    let model = model.floats("w", &[1], &[10.0]).initializer(stored("labels", 8, &[0])).outputs("y").nodes(
        "early = other:Tokenize words \n sum = Add early x \n late = Mul sum w \n y = other:Select late limit labels",
    );
    Model(model.0.bytes(13, &hint[2..])).bytes(17)
}

fn load(starts: &str, ends: &str) -> fusegraph::Result<Graph> {
    Onnx::new().start_at(starts.split_whitespace()).end_at(ends.split_whitespace()).load_bytes(&model())
}

fn inputs(graph: &Graph) -> Vec<String> {
    graph.inputs().iter().map(|port| format!("{} {}{}", port.name(), port.dtype(), port.shape())).collect()
}

#[test]
fn what_lies_outside_a_cut_does_not_matter() {
    assert_fails(load("", "late"), ErrorKind::Unsupported, "other.Tokenize");
    assert_fails(load("early", ""), ErrorKind::Unsupported, "other.Select");
    let case = Case::new(load("early early", "late sum").unwrap());
    assert_eq!(inputs(&case.graph), ["early f32[n]", "x f32[n]"]);
    assert_eq!(Vec::from_iter(case.graph.outputs().iter().map(|port| port.name())), ["late", "sum"]);
    _ = (case.give("early", counting(&[2])), case.give("x", counting(&[2])));
    case.expect(case.graph.node("late"), &[2], [0, 20]);
    case.run();
}

#[test]
fn a_start_has_the_type_of_its_weight_or_its_example() {
    assert_fails(load("sum", "late"), ErrorKind::Input, "declares no type for \"sum\"");
    let onnx = Onnx::new().example("sum", counting(&[2, 3])).example("limit", counting(&[]));
    let graph = onnx.start_at(["sum", "w"]).end_at(["late"]).load_bytes(&model()).unwrap();
    assert_eq!(inputs(&graph), ["sum f32[sum_0, sum_1]", "w f32[1]"]);
}

#[test]
fn a_cut_at_a_wrong_value_is_an_error() {
    assert_fails(load("", "lat"), ErrorKind::Input, "no value named \"lat\"");
    assert_fails(load("erly", "late"), ErrorKind::Input, "no value named \"erly\"");
    assert_fails(load("early", "x"), ErrorKind::Input, "no output depends on \"early\"");
}

#[test]
fn a_cut_keeps_what_branches_read_and_the_other_outputs_of_a_node() {
    let branch = Model::default().nodes("sum = Add left right").outputs("sum");
    let model = Model::default().input("x", F32, "4").initializer(stored("yes", BOOL, &[]).integer(5, 1));
    let model =
        model.nodes("left right = Split x").node(branching("y = If yes", &branch, &branch)).outputs("y");
    let onnx = Onnx::new().start_at(["left"]).example("left", counting(&[2]));
    let case = Case::new(onnx.load_bytes(&model.bytes(13)).unwrap());
    _ = (case.give("left", crate::expect::tensor(&[2], [10.0_f32, 20.0])), case.give("x", counting(&[4])));
    case.expect(case.graph.node("y"), &[2], [12, 23]);
    case.run();
}

#[test]
fn metadata_is_read_from_any_model_and_never_stops_one_from_loading() {
    let with = |model, value: &[u8]| {
        Message(model).bytes(14, Message::default().bytes(1, "alphabet").bytes(2, value)).0
    };
    let (bytes, file) = (with(model(), "a\nß".as_bytes()), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, &bytes).unwrap();
    assert_eq!(Onnx::metadata(&file).unwrap()["alphabet"], "a\nß");
    assert_eq!(Onnx::metadata_from_bytes(&bytes).unwrap().len(), 1);
    assert!(Onnx::metadata_from_bytes(&model()).unwrap().is_empty());

    let damaged = with(Model::default().input("x", F32, "2").outputs("x").bytes(17), b"\xff");
    assert_eq!(Onnx::metadata_from_bytes(&damaged).unwrap_err().kind(), ErrorKind::Format);
    Graph::from_onnx_bytes(&damaged).unwrap();
}
