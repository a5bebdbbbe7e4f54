//! A decoder's `past` and `present` as states.

use fusegraph::{Device, ErrorKind, Graph, Onnx, Options, Tensor};

use crate::expect::tensor;
use crate::files::assert_fails;
use crate::writer::{BOOL, F32, I64, Model, branching};

/// Its output is the sum of all the tokens that its cache holds, which `lines` append to.
fn decoder(lines: impl FnOnce(Model) -> Model) -> Vec<u8> {
    let model = Model::default().input("inputs_embeds", F32, "batch tokens 1").vector("one", &[1]);
    let model = model
        .input("past_key_values.0.key", F32, "batch 1 past 1")
        .nodes("new = Unsqueeze inputs_embeds one");
    lines(model).nodes("sum = ReduceSum present.0.key").outputs("sum present.0.key").bytes(21)
}

const APPEND: &str = "present.0.key = Concat past_key_values.0.key new axis=-2";

#[test]
fn a_session_keeps_the_past_and_a_shorter_mask_takes_tokens_back() {
    let branch = |line: &str| Model::default().nodes(line).outputs("y");
    let branches = ["y = Concat past_key_values.0.key new axis=2", "y = Identity new"].map(branch);
    let merged = branching("present.0.key = If use_cache_branch", &branches[0], &branches[1]);
    let models = [
        decoder(|model| model.nodes(APPEND)),
        decoder(|model| {
            model
                .input("attention_mask", I64, "batch total")
                .input("use_cache_branch", BOOL, "1")
                .node(merged)
        }),
        decoder(|model| {
            model.nodes("joined = Concat past_key_values.0.key new axis=2\npresent.0.key = Abs joined")
        }),
    ];
    for (number, model) in models.iter().enumerate() {
        let graph = Onnx::new().kv_cache(5).load_bytes(model).unwrap();
        for device in Device::list().into_iter().chain([Device::reference()]) {
            let mut session = graph.compile(&device, Options::new()).unwrap().session().unwrap();
            let mut run = |new: &[f32], total: usize| {
                let (new, mask) = (tensor(&[1, new.len(), 1], new), Tensor::from_fn([1, total], |_| 1_i64)?);
                session.run([("inputs_embeds", new), ("attention_mask", mask)])?.get("sum")?.item::<f32>()
            };
            let sums = [run(&[1.0, 2.0], 2), run(&[4.0], 3), run(&[8.0, 16.0], 5), run(&[32.0], 2)];
            assert_eq!(sums.map(Result::unwrap), [3.0, 7.0, 31.0, 33.0], "model {number} on {device}");
            assert_fails(run(&[1.0], 4), ErrorKind::IndexOutOfRange, "KV cache");
            assert_eq!(run(&[64.0], 3).unwrap(), 97.0);
            assert_fails(run(&[1.0], 6), ErrorKind::Input, "the KV cache is full");
        }
    }
}

#[test]
fn appending_copies_nothing() {
    let graph = Onnx::new().kv_cache(1 << 20).load_bytes(&decoder(|model| model.nodes(APPEND))).unwrap();
    let explanation = graph.explain(&Device::cpu(), Options::new()).unwrap();
    let explanation = explanation.at([("tokens", 1), ("total_sequence_length", 9)]).unwrap();
    assert!(explanation.after_fusion.bytes < 100, "{explanation}");
}

#[test]
fn a_model_with_no_cache_is_named_as_such() {
    let model = Model::default().input("x", F32, "2").nodes("y = Neg x").outputs("y").bytes(21);
    assert!(Graph::from_onnx_bytes(&model).is_ok());
    assert_fails(Onnx::new().kv_cache(8).load_bytes(&model), ErrorKind::Input, "no `past` input");
}
