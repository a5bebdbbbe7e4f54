//! Snapshots of the kernel IR for a few patterns, taken from the compiler's log.
//!
//! After a deliberate change, run with `UPDATE_SNAPSHOTS=1` and review the difference in `tests/ir/*.txt`.

#[path = "../seeded/mod.rs"]
mod seeded;

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use fusegraph::{Attention, Conv, DType, Device, Graph, Node, Options, Pool, Precision, Recurrent, Shape};
use seeded::noise;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Holds the fuser's last message. Earlier ones come from constant folding.
#[derive(Default)]
struct LastMessage(Mutex<String>);

impl Subscriber for LastMessage {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target() == "fusegraph::fuse"
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| *self.0.lock().unwrap() = format!("{value:?}"));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn ir(graph: &Graph, options: Options) -> String {
    let log = Arc::new(LastMessage::default());
    tracing::subscriber::with_default(log.clone(), || graph.compile(&Device::cpu(), options).unwrap());
    log.0.lock().unwrap().replacen("kernels:\n", "", 1)
}

#[track_caller]
fn assert_snapshot(name: &str, graph: &Graph, options: Options) {
    let (path, found) = (format!("{}/tests/ir/{name}.txt", env!("CARGO_MANIFEST_DIR")), ir(graph, options));
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(&path, &found).unwrap();
    }
    let wanted = std::fs::read_to_string(&path).unwrap();
    assert!(found.lines().eq(wanted.lines()), "the IR is not that of {path}:\n{found}");
}

fn input<'g>(graph: &'g Graph, name: &str, shape: impl Into<Shape>) -> Node<'g> {
    graph.input(name, DType::F32, shape)
}

#[test]
fn conv_batch_norm_relu() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("batch"), 64, 56, 56));
    let [gamma, beta, mean, variance] = [1, 2, 3, 4].map(|seed| graph.constant(noise([64], seed)));
    let y = x.conv(noise([64, 64, 3, 3], 5), Conv::new().pad(1));
    graph.output("y", y.batch_norm(gamma, beta, mean, variance.abs(), 1e-5).relu());
    assert_snapshot("conv_batch_norm_relu", &graph, Options::new().precision(Precision::F16));
}

#[test]
fn a_pool_and_a_concat_between_convs() {
    let graph = Graph::new();
    let x = input(&graph, "x", (2, 4, 8, 8));
    let branches = [1, 2].map(|seed| x.conv(noise([4, 4, 1, 1], seed), Conv::new()).relu());
    let joined = graph.concat(1, branches).conv(noise([6, 8, 3, 3], 3), Conv::new());
    graph.output("y", joined.max_pool(Pool::new(2)).conv(noise([2, 6, 1, 1], 4), Conv::new()));
    assert_snapshot("pool_and_concat", &graph, Options::new().precision(Precision::F16));
}

#[test]
fn a_group_norm_of_an_embedding() {
    let graph = Graph::new();
    let tokens = graph.input("tokens", DType::I64, [graph.dim("length")]);
    let x = graph.constant(noise([100, 12], 1)).take(0, tokens);
    let groups = x.reshape((x.dim(0), 3, 4));
    graph.output("y", (groups - groups.mean_keepdims(2)).reshape(x.shape()) * noise([12], 2));
    assert_snapshot("group_norm", &graph, Options::new());
}

#[test]
fn causal_self_attention() {
    let graph = Graph::new();
    let x = input(&graph, "x", (2, graph.dim("length"), 32));
    let [query, key, value] =
        [1, 2, 3].map(|seed| x.matmul(noise([32, 32], seed)).reshape((2, x.dim(1), 4, 8)).transpose(1, 2));
    let mixed = query.attention(key, value, Attention::new().causal(true)).transpose(1, 2).reshape(x.shape());
    graph.output("y", mixed.matmul(noise([32, 32], 4)) + x);
    assert_snapshot("attention", &graph, Options::new().precision(Precision::BF16));
}

#[test]
fn an_lstm() {
    let graph = Graph::new();
    let x = input(&graph, "x", (graph.dim("steps"), 2, 6));
    graph.output("y", x.recurrent(Recurrent::lstm(noise([16, 6], 1), noise([16, 4], 2))).0);
    assert_snapshot("lstm", &graph, Options::new());
}

#[test]
fn the_gradient_of_a_max_pool() {
    let graph = Graph::new();
    let x = input(&graph, "x", (1, 2, 7));
    graph.output("gradient", graph.grad(x.tanh().max_pool(Pool::new(3).stride(2).pad(1)).sum(..), x));
    assert_snapshot("max_pool_gradient", &graph, Options::new());
}

#[test]
fn a_cache_that_is_updated_in_place() {
    let graph = Graph::new();
    let (cache, position) = (graph.state("cache", noise([6, 8], 1)), graph.input("at", DType::I64, (1, 1)));
    let updated = cache.scatter(0, position, input(&graph, "x", (1, 8)));
    graph.assign(cache, updated);
    graph.output("y", updated.cumsum(0));
    assert_snapshot("cache", &graph, Options::new());
}
