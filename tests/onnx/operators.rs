//! Rules of operators that differ between opsets, or that the standard's cases do not reach.

use fusegraph::{ErrorKind, Graph, Onnx};

use crate::counting;
use crate::expect::{Case, tensor};
use crate::files::assert_fails;
use crate::writer::{BOOL, F32, I64, Message, Model, node, stored};

/// Checks the `y` that `lines` make of an `x` that counts from 0, first with the sizes of
/// `x` written as numbers and then with its last one named.
#[track_caller]
fn check(model: &Model, opset: i64, x: &[usize], lines: &str, shape: &[usize], values: &[f32]) {
    let mut axes: Vec<String> = x.iter().map(usize::to_string).collect();
    for last in [x[x.len() - 1].to_string(), "n".to_owned()] {
        axes[x.len() - 1] = last;
        let case =
            Case::new(model.clone().input("x", F32, &axes.join(" ")).nodes(lines).outputs("y").load(opset));
        _ = case.give("x", counting(x));
        case.expect(case.graph.node("y"), shape, values);
        case.run();
    }
}

#[test]
fn older_opsets_have_attributes_and_rules_of_their_own() {
    let model = &Model::default().floats("zero", &[], &[0.0]).floats("scales", &[2], &[1.0, 2.0]);
    let softmax = "flat = Mul x zero \n y = Softmax flat axis=1";
    check(model, 11, &[1, 2, 2], softmax, &[1, 2, 2], &[0.25; 4]);
    check(model, 13, &[1, 2, 2], softmax, &[1, 2, 2], &[0.5; 4]);
    check(model, 9, &[5], "y = Slice x starts=[1] ends=[-1]", &[3], &[1.0, 2.0, 3.0]);
    check(model, 7, &[3], "y = Pad x pads=[2,-1] mode=edge", &[4], &[0.0, 0.0, 0.0, 1.0]);
    check(model, 7, &[3], "a y = Split x split=[1,2]", &[2], &[1.0, 2.0]);
    check(model, 9, &[3], "y at = TopK x k=2", &[2], &[2.0, 1.0]);
    check(model, 11, &[2], "y = Unsqueeze x axes=[-1,0]", &[1, 2, 1], &[0.0, 1.0]);
    check(model, 10, &[1, 2], "y = Resize x scales mode=linear", &[1, 4], &[0.0, 0.5, 1.0, 1.0]);
    check(model, 9, &[1, 2], "y = Upsample x scales", &[1, 4], &[0.0, 0.0, 1.0, 1.0]);
}

#[test]
fn a_negative_class_counts_from_the_end_from_opset_11() {
    let model = &Model::default().scalar("class", -1).scalar("depth", 2);
    check(model, 9, &[2], "y = OneHot class depth x", &[2], &[0.0, 0.0]);
    check(model, 11, &[2], "y = OneHot class depth x", &[2], &[0.0, 1.0]);
}

#[test]
fn slopes_are_for_channels_before_opset_7() {
    let (model, lines) =
        (&Model::default().floats("slope", &[2], &[1.0, 10.0]), "n = Neg x \n y = PRelu n slope");
    check(model, 6, &[1, 2, 2], lines, &[1, 2, 2], &[0.0, -1.0, -20.0, -30.0]);
    check(model, 7, &[1, 2, 2], lines, &[1, 2, 2], &[0.0, -10.0, -2.0, -30.0]);
}

#[test]
fn a_mask_for_one_key_broadcasts_in_opset_23_and_is_padded_later() {
    let model = Model::default().floats("query", &[1, 1, 1, 1], &[0.0]).floats("long", &[1, 3], &[0.0; 3]);
    let model = &model.initializer(stored("mask", BOOL, &[1, 1]).integer(5, 1)).floats("scalar", &[], &[1.0]);
    let line = |mask: &str| format!("y = Attention query x x {mask}");
    check(model, 23, &[1, 1, 2, 1], &line("mask"), &[1; 4], &[0.5]);
    check(model, 24, &[1, 1, 2, 1], &line("mask"), &[1; 4], &[0.0]);
    check(model, 24, &[1, 1, 2, 1], &line("scalar"), &[1; 4], &[0.5]);
    let long = model.clone().input("x", F32, "1 1 2 1").nodes(&line("long")).outputs("y");
    assert_fails(Graph::from_onnx_bytes(&long.bytes(24)), ErrorKind::Graph, "longer than the 2 keys");
}

#[test]
fn vectors_empty_tensors_and_empty_lists() {
    let model = Model::default().floats("one", &[1], &[1.0]).floats("large", &[1], &[1e6]);
    let model = &model.vector("none", &[]).vector("zero", &[0]);
    check(model, 15, &[2], "y = BatchNormalization x large one one large", &[2], &[-999.0, 1.0]);
    check(model, 13, &[2, 0], "y = Hardmax x", &[2, 0], &[]);
    check(model, 13, &[1, 2], "y = Squeeze x none", &[1, 2], &[0.0, 1.0]);
    check(model, 18, &[2], "y = Resize x _ _ zero mode=linear antialias=1", &[0], &[]);
}

#[test]
fn a_slice_may_start_past_two_to_the_31() {
    let model = Model::default().input("x", F32, "n").vector("start", &[3 << 30]).vector("end", &[i64::MAX]);
    let model = model.nodes("part = Slice x start end \n y = Shape part").outputs("y");
    assert_ne!(model.load(13).node("part").dim(0), 0.into());
    let pinned = Onnx::new().dim("n", (3 << 30) + 5).load_bytes(&model.bytes(13)).unwrap();
    assert_eq!(pinned.node("part").dim(0), 5.into());
    let model = &Model::default().vector("start", &[-(3 << 30)]).vector("end", &[3 << 30]);
    check(model, 13, &[2], "y = Slice x start end", &[2], &[0.0, 1.0]);
}

#[test]
fn automatic_padding_puts_the_odd_element_at_the_named_end() {
    let model =
        &Model::default().floats("w", &[1, 1, 2], &[1.0, 10.0]).floats("t", &[1, 1, 3], &[1.0, 10.0, 100.0]);
    check(model, 18, &[1, 1, 3], "y = Conv x w auto_pad=SAME_UPPER", &[1, 1, 3], &[10.0, 21.0, 2.0]);
    check(model, 18, &[1, 1, 3], "y = Conv x w auto_pad=SAME_LOWER", &[1, 1, 3], &[0.0, 10.0, 21.0]);
    check(model, 18, &[1, 1, 3], "y = Conv x w auto_pad=SAME_UPPER strides=[2]", &[1, 1, 2], &[10.0, 2.0]);
    let transposed = |end: &str| format!("y = ConvTranspose x t auto_pad=SAME_{end} strides=[2]");
    check(model, 18, &[1, 1, 2], &transposed("UPPER"), &[1, 1, 4], &[0.0, 0.0, 1.0, 10.0]);
    check(model, 18, &[1, 1, 2], &transposed("LOWER"), &[1, 1, 4], &[0.0, 1.0, 10.0, 100.0]);
}

#[test]
fn resizing_follows_its_coordinate_mode() {
    let model = &Model::default().floats("scales", &[1], &[2.0]);
    let cases = [
        ("asymmetric nearest_mode=floor", [0.0, 0.0, 1.0, 1.0]),
        ("half_pixel nearest_mode=floor", [0.0, 0.0, 0.0, 1.0]),
        ("asymmetric mode=linear", [0.0, 0.5, 1.0, 1.0]),
        ("half_pixel mode=linear", [0.0, 0.25, 0.75, 1.0]),
    ];
    for (mode, values) in cases {
        check(
            model,
            18,
            &[2],
            &format!("y = Resize x _ scales coordinate_transformation_mode={mode}"),
            &[4],
            &values,
        );
    }
}

#[test]
fn an_average_counts_its_overhang_only_when_dilated() {
    let pool = |more: &str| {
        format!("y = AveragePool x kernel_shape=[2] strides=[3] ceil_mode=1 count_include_pad=1 {more}")
    };
    check(&Model::default(), 22, &[1, 1, 4], &pool(""), &[1, 1, 2], &[0.5, 3.0]);
    check(&Model::default(), 22, &[1, 1, 4], &pool("dilations=[2]"), &[1, 1, 2], &[1.0, 1.5]);
}

#[test]
fn einsum_of_several_operands_and_with_an_implicit_output() {
    let model = &Model::default();
    check(model, 12, &[2, 2], "y = Einsum x x x equation=ij,jk,kl->li", &[2, 2], &[6.0, 22.0, 11.0, 39.0]);
    check(model, 12, &[2, 2], "y = Einsum x x equation=ii,ba", &[2, 2], &[0.0, 6.0, 3.0, 9.0]);
    check(model, 12, &[2, 2], "y = Einsum x x equation=...i,...i", &[2], &[1.0, 13.0]);
}

#[test]
fn a_gru_resets_its_state_before_or_after_the_transform() {
    let model =
        &Model::default().floats("w", &[1, 3, 1], &[0.0; 3]).floats("b", &[1, 6], &[0., 0., 0., 0., 0., 1.]);
    for (order, candidate) in [(0, 1.0_f32), (1, 0.5)] {
        let line = format!("y = GRU x w w b linear_before_reset={order}");
        check(model, 14, &[1, 1, 1], &line, &[1; 4], &[candidate.tanh() / 2.0]);
    }
}

#[test]
fn each_coordinate_of_a_tuple_must_be_in_range() {
    let model = Model::default().input("x", F32, "3 2").input("at", I64, "2").nodes("y = GatherND x at");
    let graph = model.outputs("y").load(13);
    let run = |at: [i64; 2]| graph.run([("x", counting(&[3, 2])), ("at", tensor(&[2], at))]);
    let error = run([0, 2]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::IndexOutOfRange);
    assert_eq!((error.op(), error.node(), error.location()), (Some("GatherND"), Some("y"), None));
    assert_eq!(error.to_string(), "GatherND node \"y\": the index 2 is out of range for an axis of size 2");
    assert_eq!(run([1, -1]).unwrap().get("y").unwrap().item::<f32>().unwrap(), 3.0);
}

#[test]
fn numbers_keep_the_precision_that_the_standard_gives_them() {
    let model = &Model::default().floats("scale", &[2], &[1.2, 1.0]).floats("minus", &[], &[-1.0]);
    let nearest = "y = Resize x _ scale coordinate_transformation_mode=asymmetric nearest_mode=floor";
    check(model, 13, &[6, 1], nearest, &[7, 1], &[0.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    let odd = &model.clone().scalar("odd", (1 << 24) + 1);
    check(odd, 15, &[2], "sign = Pow minus odd \n y = Add x sign", &[2], &[-1.0, 0.0]);
    let far = &model.clone().scalar("zero", 0).scalar("five", 5).scalar("far", i64::MAX);
    check(far, 13, &[2], "at = Range zero five far \n y = Gather x at", &[1], &[0.0]);
    let large =
        &model.clone().floats("large", &[1, 1, 2, 1], &[1e5, -1e5]).floats("flat", &[1, 1, 2, 1], &[0.0; 2]);
    let mixed = "q = Cast x to=10 \n k = Cast flat to=10 \n half = Attention q k large \n y = Cast half to=1";
    check(large, 23, &[1, 1, 1, 1], mixed, &[1; 4], &[0.0]);
}

#[test]
fn attributes_that_contradict_the_inputs_are_refused() {
    let model = Model::default().floats("w", &[1, 1, 3], &[0.0; 3]).floats("r", &[1, 1, 1], &[0.0]);
    let model = model.floats("scales", &[3], &[1.0; 3]).vector("sizes", &[1, 1, 3]).outputs("y");
    for (shape, opset, line, words) in [
        ("3", 11, "y = Softmax x", "axis 1"),
        ("1 1 3", 11, "y = Conv x w kernel_shape=[2]", "kernel_shape [2]"),
        ("1 1 3 3", 11, "y = ConvTranspose x x output_shape=[5]", "fewer than 2 axes"),
        ("1 1 3", 14, "y = RNN x w r hidden_size=2", "hidden_size is 2"),
        ("1 1 1 1", 23, "y = Attention x x x q_num_heads=3", "q_num_heads is 3"),
        ("1 1 3", 13, "y = Resize x _ scales sizes", "both scales and sizes"),
    ] {
        let error = Graph::from_onnx_bytes(&model.clone().input("x", F32, shape).nodes(line).bytes(opset));
        let error = error.unwrap_err().to_string();
        assert!(error.contains(words), "{line}: {error}");
    }
}

#[test]
fn only_weights_are_offered_for_training() {
    let constant = |name: &str, values: &[f32]| {
        let tensor = stored("", F32, &[values.len() as i64]).bytes(9, bytemuck::cast_slice(values));
        node(&format!("{name} = Constant")).bytes(5, Message::default().bytes(1, "value").bytes(5, tensor))
    };
    let pairs = ["gamma", "beta", "mean", "variance", "scales"].into_iter();
    let model = pairs
        .fold(Model::default(), |model, name| model.floats(name, &[2], &[1.0; 2]))
        .floats("onnx::MatMul_1", &[2, 1], &[1.0, 2.0])
        .floats("bias", &[1], &[0.5])
        .floats("mask", &[2], &[0.0, f32::MIN])
        .floats("half", &[], &[0.5])
        .floats("epsilon", &[1], &[1e-5])
        .floats("ceiling", &[1], &[6.0])
        .node(constant("exponent", &[2.0]))
        .node(constant("table", &[3.0, 4.0]))
        .input("x", F32, "n 2")
        .nodes(
            "a = BatchNormalization x gamma beta mean variance \n b = Resize a _ scales \n c = Pow b exponent
             d = Add c epsilon \n e = Sqrt d \n f = Mul e half \n g = Mul f table \n h = Add g mask
             i = Min h ceiling \n j = MatMul i onnx::MatMul_1 \n y = Add j bias",
        );
    let (graph, mut offered) = (model.outputs("y").load(17), Vec::new());
    let states = graph.make_trainable(|name| {
        offered.push(name.to_owned());
        true
    });
    assert_eq!(offered, ["beta", "bias", "gamma", "onnx::MatMul_1"]);
    assert_eq!(states.len(), 4);

    let all_in_nodes = Model::default().node(constant("w", &[1.0, 2.0])).node(constant("two", &[2.0]));
    let graph = all_in_nodes.input("x", F32, "2").nodes("a = Mul x w \n y = Mul a two").outputs("y").load(17);
    assert_eq!(graph.make_trainable(|name| name != "w").len(), 0);
    assert_eq!(graph.make_trainable(|_| true).len(), 1);
}

#[test]
fn a_computed_size_of_zero_never_gives_another_shape_than_the_standard_s() {
    let model = Model::default().input("x", F32, "a b").input("like", F32, "c d");
    let graph = model.nodes("sizes = Shape like \n y = Reshape x sizes").outputs("y").load(17);
    let run = |x: [usize; 2], like: [usize; 2]| graph.run([("x", counting(&x)), ("like", counting(&like))]);
    assert_eq!(run([2, 3], [3, 2]).unwrap().get("y").unwrap().shape(), [3, 2]);
    assert_eq!(run([0, 5], [0, 7]).unwrap().get("y").unwrap().shape(), [0, 7]);
    assert_eq!(run([0, 5], [0, 0]).unwrap().get("y").unwrap().shape(), [0, 5]);
}

#[test]
fn a_tiny_scale_of_attention_comes_before_the_products() {
    let scale = Message::default().bytes(1, "scale");
    let scale = Message([&scale.0[..], &[2 << 3 | 5], &1e-37_f32.to_le_bytes()].concat());
    let model =
        ["q", "k", "v"].into_iter().fold(Model::default(), |model, name| model.input(name, F32, "1 1 2 1"));
    let case = Case::new(model.node(node("y = Attention q k v").bytes(5, scale)).outputs("y").load(23));
    for (name, values) in [("q", [1e20_f32, -1e20]), ("k", [1e20, 2e20]), ("v", [1.0, 5.0])] {
        _ = case.give(name, tensor(&[1, 1, 2, 1], values));
    }
    case.expect(case.graph.node("y"), &[1, 1, 2, 1], [5, 1]);
    case.run();
}

#[test]
fn the_spellings_of_old_exporters_are_read() {
    let model = &Model::default().floats("ones", &[1, 2], &[1.0; 2]).floats("shifts", &[1, 2], &[5.0, 7.0]);
    check(
        model,
        8,
        &[1, 1, 2],
        "y = BatchNormalization x ones shifts x0 ones spatial=0 \n x0 = Sub ones ones",
        &[1, 1, 2],
        &[5.0, 8.0],
    );
    check(
        model,
        11,
        &[1, 1, 2],
        "y = MaxPool x kernel_shape=[2] pads=[1,0] auto_pad=",
        &[1, 1, 2],
        &[0.0, 1.0],
    );
    check(model, 8, &[1, 1, 2, 3], "y = Crop x border=[1,1,0,0]", &[1, 1, 1, 2], &[4.0, 5.0]);
}

#[test]
fn an_unknown_operator_may_be_ones_own() {
    let model = Model::default()
        .input("x", F32, "2")
        .nodes("y z = com.example:Scale x factors=[2,3] shift=5")
        .outputs("y z");
    let importer = fusegraph::Onnx::new().operator("com.example.Scale", |node| {
        node.numbers("factors")
            .into_iter()
            .map(|factor| node.input(0) * factor + node.numbers("shift")[0])
            .collect()
    });
    let case = Case::new(importer.load_bytes(&model.bytes(21)).unwrap());
    _ = case.give("x", tensor(&[2], [1.0_f32, 2.0]));
    case.expect(case.graph.node("z"), &[2], [8.0_f32, 11.0]);
    case.run();
}
