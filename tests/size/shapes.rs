//! Graphs that can be made as large as wanted, and whose results are known. `benches/size.rs` times them.

use fusegraph::ndarray::{Array2, array};
use fusegraph::{DType, Device, Graph, Node, Options, Scan};

/// Makes a multiple of a positive vector in about this many ops, and says which multiple.
pub type Build = for<'g> fn(Node<'g>, usize) -> (Node<'g>, usize);

pub fn chain(x: Node<'_>, ops: usize) -> (Node<'_>, usize) {
    ((0..ops / 2).fold(x, |y, _| (y + x).maximum(x)), ops / 2 + 1)
}

pub fn fan_out(x: Node<'_>, ops: usize) -> (Node<'_>, usize) {
    let (wide, count) = (x.cast(DType::F64), ops / 2);
    let branches = Vec::from_iter((2..=count).map(|factor| wide * factor as f64));
    (branches.into_iter().fold(wide, |sum, branch| sum + branch).cast(x.dtype()), count * (count + 1) / 2)
}

pub fn ladder(x: Node<'_>, ops: usize) -> (Node<'_>, usize) {
    let count = ops.div_ceil(3);
    ((0..count).fold(x, |y, _| (y + x).maximum(y - x)), count + 1)
}

/// One buffer with as many writers as readers.
pub fn concat(x: Node<'_>, ops: usize) -> (Node<'_>, usize) {
    let (graph, count) = (x.graph(), ops / 2);
    let joined = graph.concat(0, std::iter::repeat_n(x, count)).reshape((count, -1));
    let rows = graph.concat(0, (0..count).rev().map(|row| joined.slice(0, row..=row)));
    (joined.sum(0) + rows.detach().sum(0) - joined.detach().sum(0), count)
}

pub fn views(x: Node<'_>, ops: usize) -> (Node<'_>, usize) {
    ((0..ops / 4).fold(x, |y, _| y.pad(0, 1, 0, 0).flip(0).slice(0, ..-1).flip(0)), 1)
}

/// A chain of products, each of which is an output too.
pub fn products(x: Node<'_>, ops: usize) -> (Node<'_>, usize) {
    let (graph, row) = (x.graph(), x.unsqueeze(0));
    let identity = graph.constant(Array2::<f32>::eye(4));
    let last = (0..ops / 3).fold(row, |y, number| {
        let product = y.matmul(identity);
        graph.output(&format!("product {number}"), product);
        product + row
    });
    (last.squeeze(0), ops / 3 + 1)
}

/// States that are updated in place.
pub fn states(x: Node<'_>, ops: usize) -> (Node<'_>, usize) {
    let (graph, positions) = (x.graph(), x.graph().iota(4));
    let last = (0..ops / 4).fold(x, |y, number| {
        let state = graph.state(&format!("state {number}"), array![0.0_f32, 0.0, 0.0, 0.0]);
        let updated = state.scatter_add(0, positions, y);
        graph.assign(state, updated);
        updated + x
    });
    (last, ops / 4 + 1)
}

pub fn scans(x: Node<'_>, ops: usize) -> (Node<'_>, usize) {
    let (graph, twice) = (x.graph(), x.expand((2, 4)));
    let last = (0..ops / 4).fold(x, |y, _| graph.scan(y, twice, Scan::new(), |sum, x| (sum + x, ())).0);
    (last, ops / 4 * 2 + 1)
}

/// Builds a graph, differentiates, compiles, runs, checks and drops it, all on a stack of 2 MiB.
/// `ended` is told of each of those stages.
pub fn exercise(build: Build, ops: usize, device: &Device, mut ended: impl FnMut(&'static str) + Send) {
    let work = move || {
        let graph = Graph::new();
        let x = graph.input("x", DType::F32, [4]);
        let (y, multiple) = build(x, ops);
        graph.output("y", y);
        ended("build");
        graph.output("slope", graph.grad(y.sum(0), x));
        ended("differentiate");
        let program = graph.compile(device, Options::new().threads(1)).unwrap();
        ended("compile");
        let x = array![1.0_f32, 2.0, 4.0, 8.0];
        let outputs = program.session().unwrap().run([("x", &x)]).unwrap();
        let [y, slope] = ["y", "slope"].map(|name| outputs.get(name).unwrap().to_vec::<f32>().unwrap());
        assert_eq!((y, slope), ((x * multiple as f32).to_vec(), vec![multiple as f32; 4]), "on {device}");
        ended("run");
        drop((outputs, program, graph));
        ended("drop");
    };
    std::thread::scope(|scope| {
        drop(std::thread::Builder::new().stack_size(2 << 20).spawn_scoped(scope, work).unwrap())
    });
}
