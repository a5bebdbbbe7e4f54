//! Explanations and profiles: their figures, against ones worked out by hand, and the web page's data.

use fusegraph::ndarray::{Array, Array1, Array2};
use fusegraph::{Conv, DType, Device, ErrorKind, Explanation, Graph, Options, Precision, Scan, Totals};
use serde_json::{Value, json};

fn explain(graph: &Graph) -> Explanation {
    graph.compile(&Device::cpu(), Options::new()).unwrap().explain().clone()
}

fn figures(totals: Totals) -> (usize, u64, u64) {
    (totals.kernels, totals.bytes, totals.flops)
}

/// `relu(x · w + b)`, from `[rows, 32]` to `[rows, 16]`.
fn layer() -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("rows"), 32));
    let bias = Array1::<f32>::linspace(0.0, 1.0, 16);
    graph.output("y", (x.matmul(Array2::<f32>::ones((32, 16))) + bias).relu());
    graph
}

#[test]
fn fusion_saves_the_traffic_between_ops_and_no_arithmetic() {
    let explanation = explain(&layer()).at([("rows", 10)]).unwrap();
    let (x, weights, y) = (10 * 32 * 4, (32 * 16 + 16) * 4, 10 * 16 * 4);
    let flops = 10 * 16 * (2 * 32 + 2);
    assert_eq!(figures(explanation.before_fusion), (3, x + weights + 5 * y, flops));
    assert_eq!(figures(explanation.after_fusion), (1, x + weights + y, flops));
    assert_eq!(explanation.kernels[0].extents, "rows rows, columns 16, depth 32");
    assert!(explanation.kernels[0].places[0].starts_with("matmul at tests/explain.rs:"));
    let memory = explanation.memory;
    assert_eq!((memory.weights, memory.workspace, memory.peak), (weights, 0, x + weights + y));
}

#[test]
fn weights_are_narrowed_for_a_gpu() {
    gpusim_harness::ensure_cuda();
    let options = Options::new().precision(Precision::F16).targets(["sm_80"]);
    let program = layer().compile(&Device::cpu(), options).unwrap();
    assert_eq!(program.explain().memory.weights, 32 * 16 * 2 + 16 * 4);
}

#[test]
fn an_element_counts_once_however_often_it_is_read() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (1, 4, 8, 8));
    graph.output("y", x.conv(Array::<f32, _>::ones((16, 4, 3, 3)), Conv::new().pad(1)));
    let conv = explain(&graph);
    assert_eq!(figures(conv.after_fusion), (1, (256 + 576 + 1024) * 4, 1024 * 36 * 2));
    assert_eq!(conv.before_fusion, conv.after_fusion);

    let graph = Graph::new();
    let (table, tokens) =
        (graph.input("table", DType::F32, (1000, 8)), graph.input("tokens", DType::I64, [5]));
    graph.output("y", table.take(0, tokens));
    let lookup = explain(&graph);
    assert_eq!(figures(lookup.after_fusion), (1, 5 * 8 + 2 * 5 * 8 * 4, 0));
    assert_eq!(lookup.before_fusion, lookup.after_fusion);
}

#[test]
fn a_kernel_in_a_scan_counts_once_for_each_step() {
    let graph = Graph::new();
    let (first, xs) =
        (graph.input("first", DType::F32, [8]), graph.input("xs", DType::F32, (graph.dim("steps"), 8)));
    let (last, ()) = graph.scan(first, xs, Scan::new(), |sum, x| ((sum + x).tanh(), ()));
    graph.output("last", last);
    let explanation = explain(&graph).at([("steps", 7)]).unwrap();
    let step = explanation.kernels.iter().find(|kernel| kernel.loop_depth == 1).unwrap();
    assert_eq!((step.launches, step.bytes, step.flops), (7, 7 * 3 * 32, 7 * 16));
    assert_eq!(figures(explanation.before_fusion), (2, 7 * 5 * 32, 7 * 16));
}

#[test]
fn sizes_must_be_known_but_may_be_absurd() {
    let explanation = explain(&layer());
    assert_eq!(explanation.sizes, [("rows".to_owned(), 64)]);
    let bounded = layer().compile(&Device::cpu(), Options::new().dim_range("rows", 1..=8)).unwrap();
    assert_eq!(bounded.explain().sizes, [("rows".to_owned(), 8)]);
    assert_eq!(explanation.at([("columns", 1)]).unwrap_err().kind(), ErrorKind::Input);
    assert_eq!(explanation.at([("rows", 0)]).unwrap().after_fusion.flops, 0);
    assert_eq!(explanation.at([("rows", usize::MAX)]).unwrap().memory.peak, u64::MAX);
}

#[test]
fn a_profile_times_each_kernel_at_the_sizes_of_its_inputs() {
    let graph = layer();
    graph.output("z", graph.node("y").softmax(0));
    let x = Array2::<f32>::ones((10, 32));
    gpusim_harness::ensure_cuda();
    for device in [Device::cpu(), Device::cuda(0).unwrap()] {
        let program = graph.compile(&device, Options::new()).unwrap();
        let profile = program.profile([("x", &x)], 2).unwrap();
        assert_eq!((&profile.sizes[..], profile.kernels.len()), (&[("rows".to_owned(), 10)][..], 2));
        assert!(profile.kernels.iter().all(|kernel| !kernel.time.unwrap().is_zero()), "{profile}");
        assert!(profile.to_string().contains("FLOP/s") && !program.explain().to_string().contains("FLOP/s"));
        assert_eq!(program.profile([("x", &x)], 0).unwrap_err().kind(), ErrorKind::Input);
    }
}

#[test]
fn the_page_holds_the_graph_and_names_stay_text() {
    let name = "</script><!--<script>alert(1)</script>{data}\u{1b}[2J";
    let graph = Graph::new();
    let x = graph.input(name, DType::F32, (graph.dim(name), 4));
    graph.output("y", x.matmul(Array2::<f32>::ones((4, 4))).softmax(0) + x);
    let explanation = explain(&graph);
    assert!(!explanation.to_string().contains('\u{1b}'));

    let page = explanation.to_html();
    assert_eq!((page.matches("<script").count(), page.matches("</script").count()), (2, 2));
    let data = page.split_once("type=\"application/json\">").unwrap().1.split_once('<').unwrap().0;
    let data: Value = serde_json::from_str(data).unwrap();
    assert!(data["sources"][1].as_str().unwrap().starts_with("// Fuses: softmax, add."));
    let node = |number: &Value| data["nodes"][number.as_u64().unwrap() as usize]["name"].clone();
    let edges: Vec<Value> = data["edges"]
        .as_array()
        .unwrap()
        .iter()
        .map(|edge| json!([node(&edge[0]), node(&edge[1])]))
        .collect();
    let wanted = [["contract_0", "row_1"], ["row_1", "y"], [name, "contract_0"], [name, "row_1"]];
    assert!(edges.len() == 4 && wanted.iter().all(|edge| edges.contains(&json!(edge))), "{edges:?}");
}
