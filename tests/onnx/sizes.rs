//! Shape arithmetic on named sizes, and what is pinned where that is not enough.

use fusegraph::{ErrorKind, Graph, Onnx, Shape, Tensor};

use crate::counting;
use crate::expect::{Case, tensor};
use crate::writer::{BOOL, F32, I64, Model, branching};

fn output(graph: &Graph, x: Tensor) -> Tensor {
    graph.run([("x", x)]).unwrap().get("y").unwrap().clone()
}

/// A vector `x` whose size is `n`, as the vector `s` has it and the scalar `length`.
fn vector() -> Model {
    Model::default().input("x", F32, "n").nodes("s = Shape x \n length = Squeeze s")
}

#[test]
fn the_usual_arithmetic_keeps_sizes_named() {
    let model = Model::default().input("x", F32, "batch length 6").outputs("y");
    let graph = (model.vector("heads", &[2, -1]).vector("keep", &[-1]).vector("one", &[1]).scalar("two", 2))
        .nodes(
            "outer = Shape x end=2
             split = Concat outer heads axis=0
             y = Reshape x split
             unset = Equal outer keep
             target = Where unset one outer
             mask = Expand one target
             count = ReduceProd outer keepdims=0
             even = Range two count two",
        )
        .load(18);
    let (batch, length) = (graph.dim("batch"), graph.dim("length"));
    assert_eq!(graph.node("y").shape(), (batch, length, 2, 3).into());
    assert_eq!(graph.node("mask").shape(), (batch, length).into());
    assert_eq!(graph.node("even").shape(), [(batch * length - 1) / 2].into());
}

#[test]
fn slices_of_a_named_size_are_python_s() {
    let bounds = [i64::MIN, -7, -2, -1, 0, 1, 3, i32::MAX.into(), i64::MAX];
    for (size, step) in [1_i64, 2, 5].into_iter().flat_map(|size| [-2, -1, 1, 3].map(|step| (size, step))) {
        let mut model = Model::default().input("x", F32, "n").vector("step", &[step]).outputs("x");
        for start in bounds {
            model = model.vector(&start.to_string(), &[start]);
            model = model
                .nodes(&bounds.map(|end| format!("{start}:{end} = Slice x {start} {end} _ step")).join("\n"));
        }
        let case = Case::new(model.load(13));
        _ = case.give("x", counting(&[size as usize]));
        for (start, end) in bounds.into_iter().flat_map(|start| bounds.map(|end| (start, end))) {
            let [first, last] = [start, end].map(|bound| if bound < 0 { bound + size } else { bound });
            let places: Vec<i64> = match step > 0 {
                true => (first.clamp(0, size)..last.clamp(0, size)).step_by(step as usize).collect(),
                false => (last.clamp(-1, size) + 1..=first.clamp(0, size - 1))
                    .rev()
                    .step_by(-step as usize)
                    .collect(),
            };
            case.expect(case.graph.node(&format!("{start}:{end}")), &[places.len()], places);
        }
        case.run();
    }
}

#[test]
fn integer_and_float_arithmetic_on_sizes_is_exact() {
    type Answer = fn(i64) -> i64;
    let cases: [(&str, Answer); 7] = [
        ("long = Add s four \n shift = Mod two long \n rest = Mod four s \n count = Add shift rest", |n| {
            2 + 4 % n
        }),
        ("minus = Neg s \n count = Mod minus four", |n| (-n).rem_euclid(4)),
        ("less = Sub s four \n half = Div less two \n count = Add half four", |n| (n - 4) / 2 + 4),
        ("big = Greater s four \n count = Where big two s", |n| if n > 4 { 2 } else { n }),
        ("less = Sub s four \n count = Abs less", |n| (n - 4).abs()),
        ("f = Cast s to=1 \n m = Mul f 1.5 \n count = Cast m to=7", |n| n * 3 / 2),
        ("f = Cast s to=1 \n d = Div f 1.5 \n c = Ceil d \n count = Cast c to=7", |n| (2 * n + 2) / 3),
    ];
    for (lines, answer) in cases {
        let model = vector().vector("two", &[2]).vector("four", &[4]).floats("1.5", &[], &[1.5]).nodes(lines);
        let graph = model.nodes("y = ConstantOfShape count").outputs("y").load(13);
        for n in 1..10 {
            assert_eq!(output(&graph, counting(&[n])).shape(), [answer(n as i64) as usize], "{lines} at {n}");
        }
    }
}

#[test]
fn a_slice_is_plain_where_earlier_ops_rule_out_small_sizes() {
    let model = Model::default().input("x", F32, "1 1 n").vector("cut", &[-2]).vector("end", &[i64::MAX]);
    let lines = "pooled = MaxPool x kernel_shape=[8] strides=[4] \n y = Slice pooled cut end last";
    let graph = model
        .vector("last", &[2])
        .nodes("wide = MaxPool x kernel_shape=[12]")
        .nodes(lines)
        .outputs("y")
        .load(13);
    assert_eq!(graph.node("y").shape(), (1, 1, 2).into());
}

#[test]
fn sizes_whose_expressions_outgrow_the_algebra_are_derived() {
    let shorten = |step: usize| format!("x{} = Slice x{step} cut end", step + 1);
    let model = Model::default().input("x0", F32, "n").vector("cut", &[-900]).vector("end", &[-1]);
    let bytes = model.nodes(&Vec::from_iter((0..20).map(shorten)).join("\n")).outputs("x20").bytes(13);
    let graph = Graph::from_onnx_bytes(&bytes).unwrap();
    assert_eq!(graph.run([("x0", counting(&[50]))]).unwrap().get("x20").unwrap().shape(), [30]);
}

#[test]
fn a_size_is_pinned_only_where_the_algebra_fails() {
    let model = Model::default().input("x", F32, "batch n").nodes(
        "s = Shape x start=1 \n f = Cast s to=1 \n r = Sqrt f \n side = Cast r to=7
         batch = Shape x end=1 \n square = Concat batch side side axis=0 \n y = Reshape x square",
    );
    let bytes = model.outputs("y").bytes(18);
    assert_eq!(output(&Graph::from_onnx_bytes(&bytes).unwrap(), counting(&[2, 16])).shape(), [2, 4, 4]);
    for options in [Onnx::new().dim("n", 9), Onnx::new().example("x", counting(&[2, 9]))] {
        let graph = options.load_bytes(&bytes).unwrap();
        assert_eq!(graph.inputs()[0].shape(), &Shape::from((graph.dim("batch"), 9)));
        assert_eq!(output(&graph, counting(&[5, 9])).shape(), [5, 3, 3]);
    }
    assert_eq!(Onnx::new().dim("m", 9).load_bytes(&bytes).unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn a_named_size_that_an_example_broadcasts_is_pinned() {
    let bytes = Model::default()
        .input("x", F32, "?")
        .floats("w", &[3], &[1.0; 3])
        .nodes("y = Add x w")
        .outputs("y")
        .bytes(13);
    let graph = Onnx::new().example("x", counting(&[1])).load_bytes(&bytes).unwrap();
    assert_eq!(output(&graph, counting(&[1])).shape(), [3]);
}

#[test]
fn an_input_that_decides_a_shape_is_pinned_and_held_to_its_value() {
    let model = Model::default().input("x", F32, "n 3").input("axes", I64, "1").nodes("y = ReduceSum x axes");
    let bytes = model.outputs("y").bytes(13);
    assert!(
        Graph::from_onnx_bytes(&bytes).unwrap_err().to_string().contains("example of the input \"axes\"")
    );
    let misspelt = Onnx::new().example("axis", tensor(&[1], [1_i32])).load_bytes(&bytes).unwrap_err();
    assert!(misspelt.to_string().contains("there is no input \"axis\""), "{misspelt}");
    let options = Onnx::new().example("x", counting(&[1, 3])).example("axes", tensor(&[1], [1_i32]));
    let graph = options.load_bytes(&bytes).unwrap();
    let run = |axis: i64| graph.run([("x", counting(&[2, 3])), ("axes", tensor(&[1], [axis]))]);
    assert_eq!(run(1).unwrap().get("y").unwrap().to_vec::<f32>().unwrap(), [3.0, 12.0]);
    assert_eq!(run(0).unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn only_the_branch_that_is_taken_is_imported() {
    let taken = Model::default().floats("own", &[], &[10.0]).nodes("inner = Add later own").outputs("inner");
    let other = Model::default().nodes("inner = StringSplit later").outputs("inner");
    let model =
        vector().node(branching("y = If is_sized", &taken, &other)).nodes("later = Neg x").outputs("y");

    let graph = model.clone().scalar("zero", 0).nodes("is_sized = GreaterOrEqual length zero").load(16);
    assert_eq!(output(&graph, counting(&[2])).to_vec::<f32>().unwrap(), [10.0, 9.0]);
    let error = Graph::from_onnx_bytes(&model.input("is_sized", BOOL, "").bytes(16)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[test]
fn a_difference_of_rounded_quotients_is_not_taken_for_exact() {
    let lines =
        "n = Cast s to=1 \n more = Add n three \n a = Div more three \n b = Div n three \n gap = Sub a b
                 count = Cast gap to=7 \n y = ConstantOfShape count";
    let bytes = vector().floats("three", &[], &[3.0]).nodes(lines).outputs("y").bytes(13);
    let graph = Onnx::new().example("x", counting(&[2])).load_bytes(&bytes).unwrap();
    assert_eq!(output(&graph, counting(&[2])).shape(), [(5.0_f32 / 3.0 - 2.0 / 3.0) as usize]);
}

#[test]
fn a_range_may_have_any_step() {
    let model = Model::default().input("x", I64, "").scalar("start", 0).scalar("limit", 5);
    let graph = model.nodes("y = Range start limit x").outputs("y").load(13);
    let counts = [2, 5, i64::MAX, -1].map(|step| output(&graph, Tensor::scalar(step)).shape()[0]);
    assert_eq!(counts, [3, 1, 1, 0]);
}
