//! Files as exporters write them, damaged ones, and the refusal of what cannot run.

use fusegraph::{Device, ErrorKind, Graph, Onnx, Options};

use crate::counting;
use crate::expect::Case;
use crate::writer::{BOOL, F32, I64, Message, Model, branching, external, node, stored};

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(loaded: fusegraph::Result<T>, kind: ErrorKind, cause: &str) {
    let error = loaded.expect_err(cause);
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

#[test]
fn a_sorted_file_is_read_in_its_own_order() {
    let model = Model::default().input("x", F32, "2 3").outputs("y");
    let model = model.nodes("a = MatMul x x \n b = MatMul x x \n c = MatMul x x \n y = Sum b c a");
    assert_eq!(Graph::from_onnx_bytes(&model.bytes(13)).unwrap_err().node(), Some("a"));
}

#[test]
fn unsorted_nodes_and_weights_listed_as_inputs() {
    let wrong_hint = Model::default().input("größe*/", I64, "9 9").0.0;
    let model = Model::default()
        .input("x:0", F32, "2")
        .input("w", F32, "2")
        .floats("w", &[2], &[10.0, 20.0])
        .nodes("y = ai.onnx:Neg größe*/ \n größe*/ = Add x:0 w")
        .outputs("y y w");
    let case = Case::new(Model(model.0.bytes(13, &wrong_hint[2..])).load(7));
    assert_eq!((case.graph.inputs().len(), case.graph.outputs().len()), (1, 2));
    _ = case.give("x:0", counting(&[2]));
    case.expect(case.graph.node("y"), &[2], [-10, -21]);
    case.expect(case.graph.node("größe*/") * 2, &[2], [20, 42]);
    case.run();
}

#[test]
fn a_graph_that_is_given_in_two_parts_is_one() {
    let parts =
        [Model::default().floats("w", &[1], &[3.0]), Model::default().nodes("y = Neg w").outputs("y")];
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, parts.map(|part| part.bytes(13)).concat()).unwrap();
    let outputs = Graph::from_onnx(&file).unwrap().run(()).unwrap();
    assert_eq!(outputs.get("y").unwrap().item::<f32>().unwrap(), -3.0);
}

#[test]
fn typed_fields_in_place_of_raw_data() {
    let model = Model::default()
        .initializer(stored("f32", F32, &[2]).bytes(4, bytemuck::cast_slice(&[1.5_f32, -2.0])))
        .initializer(stored("f64", 11, &[1]).bytes(10, 0.25_f64.to_le_bytes()))
        .initializer(stored("f16", 10, &[1]).integer(5, 0xc100))
        .initializer(stored("bf16", 16, &[1]).integer(5, 0x4040))
        .initializer(stored("i8", 3, &[2]).integers(5, &[-128, 7]))
        .initializer(stored("u32", 12, &[1]).integer(11, 4_000_000_000))
        .initializer(stored("bool", BOOL, &[3]).integers(5, &[0, 1, 256]))
        .initializer(stored("empty", F32, &[0, 3]));
    let case = Case::new(model.outputs("f32").load(13));
    let answers: [(&str, &[f64]); 7] = [
        ("f32", &[1.5, -2.0]),
        ("f64", &[0.25]),
        ("f16", &[-2.5]),
        ("bf16", &[3.0]),
        ("i8", &[-128.0, 7.0]),
        ("u32", &[4e9]),
        ("bool", &[0.0, 1.0, 1.0]),
    ];
    for (name, values) in answers {
        assert_eq!(case.graph.node(name).dtype().to_string(), name);
        case.expect(case.graph.node(name), &[values.len()], values);
    }
    case.expect::<f32>(case.graph.node("empty"), &[0, 3], []);
    case.run();
}

#[test]
#[cfg(unix)]
fn external_data_is_read_from_the_model_s_folder_only() {
    let root = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshot"));
    std::fs::create_dir(&blobs).and(std::fs::create_dir(&snapshot)).unwrap();
    std::fs::write(blobs.join("data"), [&[0][..], bytemuck::cast_slice(&[3.0_f32, 4.0])].concat()).unwrap();
    std::os::unix::fs::symlink("../blobs/data", snapshot.join("weights")).unwrap();
    std::os::unix::fs::symlink("../blobs/model", snapshot.join("model.onnx")).unwrap();
    let bytes = |size: i64, entries: &[_]| {
        Model::default().initializer(external("w", &[size], entries)).outputs("w").bytes(17)
    };
    let load = |size: i64, entries: &[_]| {
        std::fs::write(blobs.join("model"), bytes(size, entries)).unwrap();
        Graph::from_onnx(snapshot.join("model.onnx"))
    };

    let good = [("location", "./weights"), ("offset", "1"), ("length", "8")];
    for entries in [good, [good[0], good[1], ("length", "0")]] {
        let outputs = load(2, &entries).unwrap().run(()).unwrap();
        assert_eq!(outputs.get("w").unwrap().to_vec::<f32>().unwrap(), [3.0, 4.0]);
    }
    // These are longer than the tensor, which could be read from their text.
    for (text, kind) in
        [("version https://git-lfs.github.com/spec/v1", "Git LFS"), ("<!doctype html>", "HTML")]
    {
        std::fs::write(snapshot.join("text"), text).unwrap();
        assert_fails(load(2, &[("location", "text")]), ErrorKind::Format, kind);
    }
    let absolute = blobs.join("data");
    for outside in ["../blobs/data", "a/../../blobs/data", absolute.to_str().unwrap()] {
        assert_fails(load(2, &[("location", outside)]), ErrorKind::Format, "outside the model's folder");
    }
    assert_fails(load(1 << 40, &good[..1]), ErrorKind::Format, "ends before");
    assert_fails(load(1, &good), ErrorKind::Format, "takes 4 bytes");
    assert_fails(load(2, &[("location", "absent")]), ErrorKind::Io, "absent");
    assert_fails(load(0, &[("location", ".")]), ErrorKind::Format, "not a file");
    assert_fails(Graph::from_onnx_bytes(&bytes(2, &good)), ErrorKind::Input, "by its path");
}

#[test]
fn a_model_s_files_are_listed_wherever_it_names_them() {
    let tensor = |location| external(location, &[1], &[("location", location)]);
    let constant = |location| {
        node("c = Constant").bytes(5, Message::default().bytes(1, "value").bytes(5, tensor(location)))
    };
    let branch = Model::default().initializer(tensor("branch")).initializer(tensor("main"));
    let model = Model::default().initializer(tensor("main")).floats("large", &[20_000], &[0.0; 20_000]);
    let model = model.node(constant("constant")).node(branching("y = If c", &branch, &Model::default()));
    let function = Message::default().bytes(7, constant("function"));
    let folder = tempfile::tempdir().unwrap();
    let files = ["model.onnx", "branch", "constant", "function", "main"].map(|name| folder.path().join(name));
    std::fs::write(&files[0], Message(model.bytes(17)).bytes(25, function)).unwrap();
    assert_eq!(Onnx::files(&files[0]).unwrap(), files);
}

#[test]
fn an_error_shows_control_characters_escaped() {
    let model = Model::default().input("x", F32, "\x1b[2J\u{9b}\u{202e}é").outputs("x");
    let error = model.load(13).run(()).unwrap_err();
    assert_eq!(error.to_string(), r#"the input "x", f32[\u001b[2J\u009b\u202eé], is missing"#);
}

#[test]
fn a_model_s_own_functions_are_inlined() {
    // Each goes from `a` to `b`.
    let load = |calls: &str, functions: &[(&str, &[&str])]| {
        let model = Message(Model::default().input("x", F32, "2 2").nodes(calls).outputs("y").bytes(12));
        let model = functions.iter().fold(model, |model, (name, lines)| {
            let function = Message::default().bytes(1, name).bytes(10, "own").bytes(4, "a").bytes(5, "b");
            model.bytes(25, lines.iter().fold(function, |function, line| function.bytes(7, node(line))))
        });
        Graph::from_onnx_bytes(&model.0)
    };
    let total: (_, &[_]) = ("Total", &["x = own:Square a", "b = ReduceSum x axes=@along"]);
    let calls = "y = own:Total x along=[0] \n all = own:Total x";
    let case = Case::new(load(calls, &[total, ("Square", &["b = Mul a a"])]).unwrap());
    _ = case.give("x", counting(&[2, 2]));
    case.expect(case.graph.node("y"), &[1, 2], [4, 10]);
    case.expect(case.graph.node("all"), &[1, 1], [14]);
    case.run();
    assert_fails(
        load("y = own:Endless x", &[("Endless", &["b = own:Endless a"])]),
        ErrorKind::Unsupported,
        "nest",
    );
}

#[test]
fn one_error_lists_all_that_is_unsupported() {
    let branch = Model::default().nodes("inner = StringSplit x").outputs("inner");
    let model = Model::default().input("x", F32, "2 2").input("words", 8, "1").nodes(
        "first = TfIdfVectorizer x
         second = TfIdfVectorizer first
         custom = com.example:Relu second
         padded = Pad custom x mode=mirror
         narrow = Cast padded to=17
         odd = Relu x strength=2
         y mean = BatchNormalization x x1 x1 x1 x1",
    );
    let model =
        model.floats("x1", &[2], &[1.0; 2]).node(branching("z = If first", &branch, &branch)).outputs("y");
    let error = Graph::from_onnx_bytes(&model.bytes(13)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let listed = [
        r#"Pad with mode = "mirror", in node "padded""#,
        r#"output 1 of BatchNormalization, in node "y""#,
        r#"the attribute strength of Relu, in node "odd""#,
        r#"the element type 17 (8-bit float), in node "narrow""#,
        r#"the element type 8 (string), in input "words""#,
        r#"the operator StringSplit, in node "inner" and 1 more"#,
        r#"the operator TfIdfVectorizer, in node "first" and 1 more"#,
        r#"the operator com.example.Relu, in node "custom""#,
    ];
    assert_eq!(error.to_string().lines().skip(1).map(str::trim).collect::<Vec<_>>(), listed);
}

#[test]
fn an_import_error_has_its_node_or_the_decoders_error() {
    let model = Model::default().input("x", F32, "2 3").nodes("y = MatMul x x").outputs("y");
    let error = Graph::from_onnx_bytes(&model.bytes(13)).unwrap_err();
    assert_eq!((error.op(), error.node(), error.location()), (Some("MatMul"), Some("y"), None));
    let error = Graph::from_onnx_bytes(b"\x08\x08\x0f").unwrap_err();
    assert!(std::error::Error::source(&error).is_some(), "{error}");
}

#[test]
fn a_broken_model_is_an_error_that_names_the_cause() {
    let base = Model::default().input("x", F32, "2 3").outputs("y");
    let load = |model: Model| Graph::from_onnx_bytes(&model.bytes(13));
    let with_nodes = |lines: &str| load(base.clone().nodes(lines));
    let with_tensor = |tensor: Message| load(base.clone().initializer(tensor));
    assert_fails(Graph::from_onnx_bytes(b""), ErrorKind::Format, "it is empty");
    assert_fails(Graph::from_onnx_bytes(b"\x08\x08"), ErrorKind::Format, "no graph");
    assert_fails(Graph::from_onnx_bytes(b"version https://git-lfs"), ErrorKind::Format, "Git LFS pointer");
    assert_fails(Graph::from_onnx("absent.onnx"), ErrorKind::Io, "absent.onnx");
    assert_fails(with_nodes("y = Relu ghost"), ErrorKind::Format, "\"ghost\"");
    assert_fails(with_nodes("y = Relu z \n z = Relu y"), ErrorKind::Format, "cycle");
    assert_fails(with_nodes("y = Relu x \n y = Neg x"), ErrorKind::Format, "two nodes");
    assert_fails(with_nodes("d = Size x \n y = OneHot d d x axis=5"), ErrorKind::Graph, "axis 5");
    let whole_alpha = Message::default().bytes(1, "alpha").integer(3, 2).integer(20, 2);
    assert_fails(
        load(base.clone().node(node("y = Elu x").bytes(5, whole_alpha))),
        ErrorKind::Format,
        "alpha must be a float",
    );
    assert_fails(with_nodes("y = Relu x x"), ErrorKind::Unsupported, "input 1 of Relu");
    assert_fails(
        with_nodes("d = Size x \n z = Sub d d \n y = Range z d z"),
        ErrorKind::Graph,
        "the step is 0",
    );
    assert_fails(with_nodes("y = Add x"), ErrorKind::Format, "input 1 is missing");
    assert_fails(
        with_nodes("y = MatMul x x"),
        ErrorKind::Graph,
        "MatMul node \"y\": cannot multiply f32[2, 3]",
    );
    assert_fails(
        with_tensor(stored("y", F32, &[1 << 40]).bytes(9, [0; 4])),
        ErrorKind::Format,
        "there are 4",
    );
    assert_fails(with_tensor(stored("y", I64, &[1 << 40]).integer(7, 1)), ErrorKind::Format, "there are 8");
    assert_fails(
        with_tensor(stored("y", F32, &[1 << 40, 1 << 40])),
        ErrorKind::Format,
        "cannot have the shape",
    );
    assert_fails(with_tensor(stored("y", F32, &[-1])), ErrorKind::Format, "cannot have the shape");
}

#[test]
fn no_damage_to_a_file_causes_a_panic() {
    let model = Model::default()
        .input("x", F32, "n 2 4 4")
        .floats("w", &[2, 2, 1, 2], &[0.5; 8])
        .vector("rest", &[-1])
        .vector("zero", &[0])
        .nodes(
            "c = ConvTranspose x w strides=[1,2]
             p at = MaxPool c kernel_shape=[2,2] pads=[1,0,0,1]
             s = Shape p
             n = Gather s zero
             to = Concat n rest axis=0
             f = Reshape p to
             y = Einsum f f equation=ab,cb->ac",
        );
    let bytes = model.outputs("y").bytes(17);
    let compile = |bytes: &[u8]| Graph::from_onnx_bytes(bytes)?.compile(&Device::reference(), Options::new());
    compile(&bytes).unwrap();
    let mut refused = 0;
    for at in 0..bytes.len() {
        let replaced = [0, 1, 3, 0x7f, 0xff].map(|byte| [&bytes[..at], &[byte], &bytes[at + 1..]].concat());
        for error in
            replaced.iter().map(Vec::as_slice).chain([&bytes[..at]]).filter_map(|bytes| compile(bytes).err())
        {
            assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
            refused += 1;
        }
    }
    assert!(refused > 3 * bytes.len());
}

/// `y = x · w + b`, where `w` is large enough to be left in its file, and starts at an odd place there.
fn large_model(weight: f32) -> Vec<u8> {
    let model = Model::default().input("x", F32, "1 200").floats("w", &[200, 100], &[weight; 20_000]);
    model.floats("b", &[1], &[1.0]).nodes("p = MatMul x w \n y = Add p b").outputs("y").bytes(17)
}

#[test]
fn large_weights_outlive_their_file_s_name() {
    let folder = tempfile::tempdir().unwrap();
    let (path, other) = (folder.path().join("model.onnx"), folder.path().join("other.onnx"));
    std::fs::write(&path, large_model(2.0)).and(std::fs::write(&other, large_model(3.0))).unwrap();
    let (case, trained) = (Case::new(Graph::from_onnx(&path).unwrap()), Graph::from_onnx(&path).unwrap());
    std::fs::rename(other, &path).and(std::fs::remove_file(&path)).unwrap();
    _ = case.give("x", counting(&[1, 200]));
    case.expect(case.graph.node("y"), &[1, 100], [39_801; 100]);
    case.expect(case.graph.node("w").sum(0), &[100], [400; 100]);
    case.expect(case.graph.node("w"), &[200, 100], [2; 20_000]);
    case.run();
    assert_eq!(trained.make_trainable(|name| name == "w").len(), 1);
    let session = trained.compile(&Device::cpu(), Options::new()).unwrap().session().unwrap();
    assert_eq!(session.state("w").unwrap().as_slice::<f32>().unwrap(), [2.0; 20_000]);
}

#[test]
fn a_file_that_is_written_to_spoils_no_program() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, large_model(2.0)).unwrap();
    file.as_file().set_modified(std::time::UNIX_EPOCH).unwrap();
    let graph = Graph::from_onnx(&file).unwrap();
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    std::fs::write(&file, large_model(3.0)).unwrap();
    let outputs = program.run([("x", &counting(&[1, 200]))]).unwrap();
    assert_eq!(outputs.get("y").unwrap().as_slice::<f32>().unwrap(), [39_801.0; 100]);
    let error = graph.compile(&Device::cpu(), Options::new()).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("load the model again"), "{error}");
}

#[test]
fn a_large_model_that_is_cut_short_is_refused() {
    let (file, bytes) = (tempfile::NamedTempFile::new().unwrap(), large_model(2.0));
    for length in (1..80).chain([40_000, bytes.len() - 40, bytes.len() - 1]) {
        std::fs::write(&file, &bytes[..length]).unwrap();
        assert_fails(Graph::from_onnx(&file), ErrorKind::Format, "not an ONNX model");
    }
}
