//! ONNX Runtime's own operators. `tests/conformance/make_vendor_cases.py` compares each with that runtime.

use fusegraph::{Device, ErrorKind, Graph, Options};

use crate::expect::{Case, tensor};
use crate::files::assert_fails;
use crate::writer::{F32, I64, Model};

const GROUP_QUERY: &str =
    "y keys values = com.microsoft:GroupQueryAttention q k v past past last total num_heads=2 kv_num_heads=1";

/// One head of one feature, whose scores are all 0, so that each output is the mean of the values that it sees.
fn decoder(line: &str) -> Model {
    let model = Model::default().input("q", F32, "batch tokens 2").input("v", F32, "batch tokens 1");
    let model = model.input("past", F32, "batch 1 past 1").input("last", I64, "batch").scalar("total", 3);
    model.nodes("k = Neg v").nodes(line).outputs("y values")
}

fn step(line: &str, last: [i64; 2]) -> Case {
    let case = Case::new(decoder(line).load(21));
    _ = case.give("q", tensor(&[2, 1, 2], [0.0_f32; 4]));
    _ = case.give("v", tensor(&[2, 1, 1], [6.0_f32, 8.0]));
    _ = case.give("past", tensor(&[2, 1, 4, 1], [1.0, 2.0, f32::NAN, f32::NAN, 4.0, f32::NAN, 9.0, 9.0]));
    _ = case.give("last", tensor(&[2], last));
    case
}

#[test]
fn each_row_of_a_cache_is_filled_to_its_own_length() {
    for (attribute, means) in [("", [3, 6]), ("local_window_size=2", [4, 6]), ("local_window_size=1", [6, 8])]
    {
        let case = step(&format!("{GROUP_QUERY} {attribute}"), [2, 1]);
        case.expect(case.graph.node("y"), &[2, 1, 2], means.map(|mean| [mean; 2]).concat());
        case.expect(case.graph.node("values"), &[2, 1, 4, 1], [1, 2, 6, 0, 4, 8, 0, 0]);
        case.run();
    }
}

#[test]
fn a_length_past_the_cache_fails_the_run() {
    let zeros = |shape: &[usize]| tensor(shape, vec![0.0_f32; shape.iter().product()]);
    let (q, v, past, last) =
        (zeros(&[1, 1, 2]), zeros(&[1, 1, 1]), zeros(&[1, 1, 4, 1]), tensor(&[1], [4_i64]));
    let outputs = decoder(GROUP_QUERY).load(21).run([("q", &q), ("v", &v), ("past", &past), ("last", &last)]);
    assert_eq!(outputs.unwrap_err().kind(), ErrorKind::IndexOutOfRange);
}

#[test]
fn attention_is_one_kernel() {
    let model = Model::default().input("x", F32, "batch tokens 32").input("w", F32, "32 96");
    let model = model.input("lengths", I64, "batch").input("total", I64, "").input("angles", F32, "64 8");
    for line in [
        "Attention x w _ lengths unidirectional=1",
        "MultiHeadAttention x x x _ lengths",
        "GroupQueryAttention x x x _ _ lengths total angles angles kv_num_heads=2 do_rotary=1 smooth_softmax=1",
    ] {
        let graph =
            model.clone().nodes(&format!("y = com.microsoft:{line} num_heads=2")).outputs("y").load(21);
        let explanation = graph.explain(&Device::cpu(), Options::new()).unwrap();
        let kernels = explanation.kernels.iter().filter(|kernel| kernel.kind == "attention");
        assert_eq!(kernels.count(), 1, "{explanation}");
    }
}

#[test]
fn what_is_wrong_or_not_implemented_is_named() {
    use ErrorKind::{Format, Graph as Invalid, Unsupported};
    for (from, to, kind, cause) in [
        ("total", "total qk_output=1", Unsupported, "with qk_output = \"1\""),
        ("total", "total _ _ _ _ _ v", Unsupported, "input 12 of com.microsoft.GroupQueryAttention"),
        ("total", "total _ _ _ _ _ _ _ _ _ last", Unsupported, "input 16 of"),
        ("total", "total do_rotary=1", Format, "input 7 is missing"),
        ("past past", "past _", Format, "input 4 is missing"),
        ("last", "v", Invalid, "must be integers"),
        ("kv_num_heads=1", "kv_num_heads=0", Invalid, "kv_num_heads is 0"),
    ] {
        assert_fails(Graph::from_onnx_bytes(&decoder(&GROUP_QUERY.replace(from, to)).bytes(21)), kind, cause);
    }
}
