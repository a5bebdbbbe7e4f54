//! The limits of `docs/architecture.md`: a graph at one works, and one past it gets an error that names it.

use fusegraph::ndarray::array;
use fusegraph::{Conv, DType, Device, ErrorKind, Graph, Node, Options, Pool, Result, Scan, Tensor};

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn axes() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [2; 16]);
    graph.output("y", (x.permute(Vec::from_iter((0..16).rev())) * x).sum([0, 5, 15]));
    let x = Tensor::from_vec((0..1 << 16).map(|at| (at % 7) as f32).collect(), [2; 16]).unwrap();
    assert!(graph.verify(&Device::cpu(), Options::new(), [("x", x)]).unwrap().is_none());
    _ = graph.node("x").unsqueeze(0);
    assert_error(graph.check(), ErrorKind::Unsupported, "more than 16 axes");
}

/// `x` times `2^depth`, by scans of one step, each of which uses only the one around it.
fn nested(x: Node<'_>, depth: usize) -> Node<'_> {
    if depth == 0 {
        return x;
    }
    x.graph().scan(x, x.graph().iota(1), Scan::new(), |carry, _| (nested(carry + carry, depth - 1), ())).0
}

#[test]
fn nesting() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, ());
    graph.output("slope", graph.grad(nested(x, 32), x));
    let outputs = graph.compile(&Device::cpu(), Options::new()).unwrap().run([("x", 1.0)]).unwrap();
    assert_eq!(outputs.get("slope").unwrap().item::<f32>().unwrap(), 2_f32.powi(32));
    _ = nested(x, 33);
    assert_error(graph.check(), ErrorKind::Unsupported, "nested more than 32 deep");

    // No value here depends on the steps of more than two scans.
    fn loosely<'g>(steps: Node<'g>, outer: Node<'g>, depth: usize) -> Node<'g> {
        let body = |(), step| ((), if depth == 1 { outer } else { loosely(steps, step, depth - 1) + outer });
        steps.graph().scan((), steps, Scan::new(), body).1.sum(0)
    }
    let graph = Graph::new();
    _ = loosely(graph.iota(1), graph.constant(1), 33);
    assert_error(graph.check(), ErrorKind::Unsupported, "nested more than 32 deep");
}

#[test]
#[ignore = "it takes 2 GB"]
fn nodes() {
    let graph = Graph::new();
    let last = (1..1 << 22).fold(graph.input("x", DType::F32, ()), |x, _| -x);
    graph.check().unwrap();
    let _ = -last;
    assert_error(graph.check(), ErrorKind::Unsupported, "more than 4194304 primitive nodes");
}

#[test]
fn vast_work_on_constants_is_not_done_by_the_compiler() {
    let graph = Graph::new();
    let (x, size) = (graph.input("x", DType::F32, (1, 1, 4, 4)), (1 << 29) + 1);
    graph.output("y", x.avg_pool(Pool::new([size, 3]).stride(1).pad([size / 2, 1])));
    graph.output("z", graph.iota(1_i64 << 50).sum(0));
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    assert!(
        program.explain().kernels.iter().any(|kernel| kernel.extents.contains(&(1_i64 << 50).to_string()))
    );
}

/// Runs itself again with 2 GiB of address space.
#[test]
#[cfg(target_os = "linux")]
fn what_does_not_fit_in_memory_is_refused() {
    const CAPPED: &str = "SIZE_TEST_IS_CAPPED";
    if std::env::var_os(CAPPED).is_none() {
        let script =
            "ulimit -v 2097152 && exec \"$0\" --exact limits::what_does_not_fit_in_memory_is_refused";
        let mut child = std::process::Command::new("sh");
        let output = child
            .args(["-c", script])
            .arg(std::env::current_exe().unwrap())
            .env(CAPPED, "1")
            .output()
            .unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    type Build = for<'g> fn(Node<'g>) -> Node<'g>;
    // Each is given four elements as a broadcast of 2^34.
    let builds: [(&str, Build); 7] = [
        ("an output", |x| x + 1.0),
        ("a value between kernels", |x| x.exp().cumsum(0).sum(..)),
        ("a sweep", |x| x.flatten(0).top_k(0, 1).0),
        ("a scatter", |x| x.scatter(1, array![[0_i64]], 1.0).sum(..)),
        ("a matmul", |x| x.matmul(x.slice(0, ..4)).cumsum(0).sum(..)),
        ("a conv", |x| {
            x.reshape((1, 1, -1, 4))
                .conv(x.slice(0, ..4).reshape((1, 1, 4, 4)), Conv::new().pad(1))
                .cumsum(2)
                .sum(..)
        }),
        ("a scan", |x| x.graph().scan(x, x.slice(0, ..2), Scan::new(), |all, row| (all * row, ())).0.sum(..)),
    ];
    for (what, build) in builds {
        let graph = Graph::new();
        graph.output("y", build(graph.input("x", DType::F32, [4]).expand((1_i64 << 32, 4))));
        for device in [Device::cpu(), Device::reference()] {
            println!("{what} on {device}");
            let program = graph.compile(&device, Options::new().threads(2)).unwrap();
            assert_error(
                program.run([("x", &array![1.0_f32, 2.0, 3.0, 4.0])]),
                ErrorKind::OutOfMemory,
                "bytes of host memory",
            );
        }
    }
}

/// Constants are folded and packed before any run checks the named sizes.
#[test]
fn constants_are_not_worked_on_at_sizes_that_they_cannot_have() {
    let ones = |shape: &[usize]| Tensor::from_fn(shape, |_| 1_f32).unwrap();
    for device in [Device::cpu(), crate::gpu()] {
        let graph = Graph::new();
        let n = graph.input("x", DType::F32, [graph.dim("n")]).dim(0);
        graph.output("y", (graph.constant(ones(&[100_000])) + 1.0).reshape([n]).reshape([12]));
        assert_error(
            graph.compile(&device, Options::new()),
            ErrorKind::Graph,
            "[100000] be reshaped to [12]",
        );

        let graph = Graph::new();
        let n = graph.input("s", DType::F32, [graph.dim("n")]).dim(0);
        let weight = graph.constant(ones(&[3, 16])).reshape((n, 16));
        graph.output("y", graph.input("x", DType::F32, [4, 1 << 18]).matmul(weight));
        let program = graph.compile(&device, Options::new()).unwrap();
        assert_error(
            program.run([("s", ones(&[3])), ("x", ones(&[4, 1 << 18]))]),
            ErrorKind::Input,
            "matmul",
        );
    }
}

#[test]
fn a_vast_value_that_is_never_stored_cannot_wrap_the_size_of_scratch_memory() {
    let graph = Graph::new();
    let n = graph.input("x", DType::U8, (0, graph.dim("n"))).dim(1);
    graph.output("y", graph.iota(n).top_k(0, 1).1);
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    let run = |n: usize| program.run([("x", Tensor::from_vec(Vec::<u8>::new(), [0, n]).unwrap())]);
    assert_error(run((1 << 60) - 1), ErrorKind::OutOfMemory, "bytes");
    assert_error(run(1 << 61), ErrorKind::Input, "too large");
}

#[test]
fn a_value_of_named_sizes_with_more_points_than_can_be_counted_is_refused() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [graph.dim("n")]);
    graph.output("y", x.expand([x.dim(0); 4]).exp().sum([0, 1, 2]));
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    let x = Tensor::from_vec(vec![0.0_f32; 1 << 16], [1 << 16]).unwrap();
    assert_error(
        program.run([("x", x)]),
        ErrorKind::Input,
        "too large, or has an undefined size, when n = 65536",
    );
}
