//! Control flow, sequences, and models that are run on sizes other than the usual ones.

use fusegraph::{Device, ErrorKind, Graph, Options, Program, Tensor};

use crate::counting;
use crate::expect::{Case, tensor};
use crate::writer::{BOOL, F32, I64, Message, Model, branching, node};

fn looping(line: &str, body: &Model) -> Message {
    node(line).bytes(5, Message::default().bytes(1, "body").bytes(6, &body.0))
}

/// The start of a loop's body, which passes its condition on.
fn body() -> Model {
    Model::default().input("step", I64, "").input("goes_on", BOOL, "")
}

/// The program, and the same from a saved file.
fn programs(graph: &Graph) -> [Program; 2] {
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    [Program::load_bytes(program.to_bytes().unwrap(), &Device::cpu()).unwrap(), program]
}

fn y<const N: usize>(program: &Program, inputs: [(&str, Tensor); N]) -> fusegraph::Result<Vec<f32>> {
    program.run(inputs)?.get("y")?.to_vec()
}

#[test]
fn a_counted_loop_is_a_scan_and_needs_no_host() {
    let body = body().input("sum", F32, "").nodes("item = Gather x step \n next = Add sum item");
    let model = Model::default().input("x", F32, "n").floats("zero", &[], &[0.0]).nodes("n = Size x");
    let graph =
        model.node(looping("total y = Loop n _ zero", &body.outputs("goes_on next next"))).outputs("y");
    let case = Case::new(graph.load(16));
    assert_eq!(case.graph.node("y").shape(), [case.graph.dim("n")].into());
    _ = case.give("x", counting(&[4]));
    case.expect(case.graph.node("y"), &[4], [0.0_f32, 1.0, 3.0, 6.0]);
    case.run();
}

#[test]
fn a_loop_may_stop_early_with_a_carry_that_grows() {
    let lines = "twice = Concat all all axis=0 \n sum = ReduceSum twice keepdims=0 \n more = Less sum limit";
    let body = body().input("all", F32, "?").nodes(lines).outputs("more twice sum");
    for (starts, all, sums) in [(true, 8, &[2.0_f32, 4.0, 8.0][..]), (false, 1, &[])] {
        let model =
            Model::default().input("x", F32, "1").input("starts", BOOL, "").floats("limit", &[], &[5.0]);
        let case = Case::new(model.node(looping("y sums = Loop _ starts x", &body)).outputs("y").load(16));
        _ = (case.give("x", tensor(&[1], [1.0_f32])), case.give("starts", Tensor::scalar(starts)));
        case.expect(case.graph.node("y"), &[all], vec![1.0_f32; all]);
        case.expect(case.graph.node("sums"), &[sums.len()], sums);
        case.run();
    }
}

#[test]
fn a_loop_fills_a_sequence_with_tensors_of_any_size() {
    let lines = "end = Unsqueeze step axis \n part = Slice x axis end \n longer = SequenceInsert parts part";
    let body = body().input("parts", F32, "").nodes(lines).outputs("goes_on longer");
    let model =
        Model::default().input("x", F32, "3").input("n", I64, "").vector("axis", &[0]).scalar("at", -2);
    let model = model.nodes("none = SequenceEmpty").node(looping("all = Loop n _ none", &body));
    let case = Case::new(
        model.nodes("y = ConcatFromSequence all axis=0 \n z = SequenceAt all at").outputs("y").load(16),
    );
    _ = (case.give("x", tensor(&[3], [5.0_f32, 6.0, 7.0])), case.give("n", Tensor::scalar(4_i64)));
    case.expect(case.graph.node("y"), &[6], [5.0_f32, 5.0, 6.0, 5.0, 6.0, 7.0]);
    case.expect(case.graph.node("z"), &[2], [5.0_f32, 6.0]);
    case.run();
}

#[test]
fn the_branches_of_an_if_may_differ_in_rank() {
    let squeezed = Model::default().nodes("a = Squeeze x axis").outputs("a");
    let model = Model::default().input("x", F32, "n 2").vector("axis", &[0]).vector("one", &[1]);
    let model = model.nodes("n = Shape x end=1 \n is_one = Equal n one");
    let model =
        model.node(branching("y = If is_one", &squeezed, &Model::default().nodes("b = Neg x").outputs("b")));
    for program in programs(&model.outputs("y").load(16)) {
        let shape =
            |rows| program.run([("x", counting(&[rows, 2]))]).unwrap().get("y").unwrap().shape().to_vec();
        assert_eq!([shape(1), shape(3)], [vec![2], vec![3, 2]]);
    }
}

#[test]
fn a_named_size_of_one_broadcasts() {
    let model = Model::default().input("a", F32, "n").input("b", F32, "m").nodes("y = Add a b");
    for program in programs(&model.outputs("y").load(13)) {
        let sum = |a, b| y(&program, [("a", counting(&[a])), ("b", counting(&[b]))]);
        assert_eq!(sum(3, 3).unwrap(), [0.0, 2.0, 4.0]);
        assert_eq!([sum(3, 1).unwrap(), sum(1, 3).unwrap()], [[0.0, 1.0, 2.0]; 2]);
        assert!(sum(0, 1).unwrap().is_empty());
        assert_eq!(sum(3, 2).unwrap_err().kind(), ErrorKind::Input);
    }
}

#[test]
fn one_name_may_have_two_sizes() {
    let model = Model::default().input("a", F32, "n").input("b", F32, "n").nodes("y = Concat a b axis=0");
    for program in programs(&model.outputs("y").load(13)) {
        assert_eq!(y(&program, [("a", counting(&[1])), ("b", counting(&[2]))]).unwrap(), [0.0, 0.0, 1.0]);
    }
}

#[test]
fn an_initializer_that_is_an_input_is_a_default() {
    let model = Model::default().input("x", F32, "2").input("w", F32, "2").floats("w", &[2], &[3.0, 5.0]);
    let with_version = Message(model.nodes("y = Mul x w").outputs("y").bytes(13)).integer(1, 8);
    for program in programs(&Graph::from_onnx_bytes(&with_version.0).unwrap()) {
        assert_eq!(program.inputs().len(), 1);
        assert_eq!(y(&program, [("x", counting(&[2]))]).unwrap(), [0.0, 5.0]);
        assert_eq!(y(&program, [("x", counting(&[2])), ("w", counting(&[2]))]).unwrap(), [0.0, 1.0]);
    }
}

#[test]
fn a_loop_that_counts_as_tensorflow_s_do_is_a_scan() {
    let lines = "next = Add at one \n a = Cast next to=1 \n b = Cast end to=1 \n more = Less a b \n item = Gather all at";
    let body = body().input("at", I64, "").input("end", I64, "").input("all", F32, "n").nodes(lines);
    let model =
        Model::default().input("x", F32, "n").scalar("one", 1).nodes("n = Size x \n starts = Less one n");
    let model =
        model.node(looping("last m same y = Loop _ starts one n x", &body.outputs("more next end all item")));
    let graph = model.outputs("y").load(16);
    assert!(
        graph.explain(&Device::cpu(), Options::new()).unwrap().kernels.iter().any(|it| it.loop_depth == 1)
    );
    for program in programs(&graph) {
        assert_eq!(y(&program, [("x", counting(&[4]))]).unwrap(), [1.0, 2.0, 3.0]);
        assert!(y(&program, [("x", counting(&[1]))]).unwrap().is_empty());
    }
}

#[test]
fn the_first_step_may_change_the_rank_of_a_carry() {
    let body = body().input("unread", F32, "").nodes("next = Neg x").outputs("goes_on next");
    let model = Model::default().input("x", F32, "2 1").input("n", I64, "").floats("none", &[], &[0.0]);
    for program in programs(&model.node(looping("y = Loop n _ none", &body)).outputs("y").load(16)) {
        let run = |steps: i64| y(&program, [("x", counting(&[2, 1])), ("n", Tensor::scalar(steps))]);
        assert_eq!(run(2).unwrap(), [0.0, -1.0]);
        assert!(run(0).unwrap_err().to_string().contains("takes no step"));
    }
}

#[test]
fn a_loop_of_no_steps_does_not_run_its_body() {
    let body = body().input("sum", F32, "").nodes("item = Gather x step \n next = Add sum item");
    let model = Model::default().input("x", F32, "n").floats("start", &[], &[7.0]).nodes("n = Size x");
    for program in programs(
        &model.node(looping("y = Loop n _ start", &body.outputs("goes_on next"))).outputs("y").load(16),
    ) {
        assert_eq!([0, 3].map(|n| y(&program, [("x", counting(&[n]))]).unwrap()), [[7.0], [10.0]]);
    }
}

#[test]
fn a_shape_that_rests_on_a_branch_s_guards_is_checked() {
    let sum = Model::default().nodes("sum = Add a b").outputs("sum");
    let model = Model::default().input("a", F32, "n").input("b", F32, "m").input("holds", BOOL, "");
    let model =
        model.node(branching("z = If holds", &sum, &sum)).nodes("size = Shape z \n y = Cast size to=1");
    for program in programs(&model.outputs("y").load(16)) {
        let inputs = [("a", counting(&[1])), ("b", counting(&[3])), ("holds", Tensor::scalar(true))];
        assert_eq!(y(&program, inputs).unwrap(), [3.0]);
    }
}

#[test]
fn a_loop_may_append_at_some_steps_only() {
    let appended = Model::default().nodes("longer = SequenceInsert kept item").outputs("longer");
    let body = body().input("kept", F32, "").nodes("item = Gather x step \n is_set = Cast item to=9");
    let body = body.node(branching("next = If is_set", &appended, &Model::default().outputs("kept")));
    let model = Model::default().input("x", F32, "n").nodes("n = Size x \n none = SequenceEmpty");
    let model = model.node(looping("all = Loop n _ none", &body.outputs("goes_on next")));
    for program in
        programs(&model.nodes("y = ConcatFromSequence all axis=0 new_axis=1").outputs("y").load(16))
    {
        assert_eq!(y(&program, [("x", tensor(&[4], [3.0_f32, 0.0, 5.0, 0.0]))]).unwrap(), [3.0, 5.0]);
    }
}

#[test]
fn guesses_about_ranks_may_be_wrong_together() {
    let model = Model::default().input("x", F32, "n m").nodes("y = Squeeze x");
    for program in programs(&model.outputs("y").load(16)) {
        for (given, wanted) in [([2, 3], &[2, 3][..]), ([1, 3], &[3]), ([2, 1], &[2]), ([1, 1], &[])] {
            assert_eq!(program.run([("x", counting(&given))]).unwrap().get("y").unwrap().shape(), wanted);
        }
    }
}

#[test]
fn each_step_draws_other_random_numbers() {
    let body = body().nodes("drawn = RandomUniform shape=[1]").outputs("goes_on drawn");
    let graph = Model::default().scalar("n", 3).node(looping("y = Loop n _", &body)).outputs("y").load(16);
    let drawn = y(&programs(&graph)[0], []).unwrap();
    assert!(drawn[0] != drawn[1] && drawn[1] != drawn[2], "{drawn:?}");
}

#[test]
fn a_loop_s_body_must_give_a_condition() {
    let model = Model::default().scalar("n", 3).node(looping("y = Loop n _", &body())).outputs("y");
    let error = Graph::from_onnx_bytes(&model.bytes(16)).unwrap_err();
    assert!(error.kind() == ErrorKind::Format && error.to_string().contains("no condition"), "{error}");
}
