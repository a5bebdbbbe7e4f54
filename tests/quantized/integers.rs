//! GEMMs and convs of bytes, whose sums are exact.

use fusegraph::{Conv, DType, Graph, Inputs, Node, Options, Tensor};

use crate::{bytes, check, programs};

fn centered(codes: Node<'_>, zero_point: i32) -> Node<'_> {
    codes.cast(DType::I32) - zero_point
}

#[test]
fn sums_of_extreme_bytes_do_not_saturate() {
    let (rows, depth, columns) = (7, 1024, 70);
    let weight = |column: usize| if column.is_multiple_of(2) { i8::MIN } else { i8::MAX };
    let graph = Graph::new();
    let weights = graph.constant(Tensor::from_fn([depth, columns], |at| weight(at[1])).unwrap());
    graph.output("y", centered(graph.input("x", DType::U8, [rows, depth]), 0).matmul(centered(weights, 0)));
    let x = Tensor::from_fn([rows, depth], |_| u8::MAX).unwrap();
    let wanted = Vec::from_iter((0..rows * columns).map(|at| 255 * depth as i32 * i32::from(weight(at))));
    for program in programs(&graph, Options::new()) {
        assert_eq!(program.run([("x", &x)]).unwrap().get("y").unwrap().to_vec::<i32>().unwrap(), wanted);
        assert!(program.explain().memory.weights < 2 * (depth * columns) as u64, "{}", program.explain());
    }
}

#[test]
fn matmuls_of_any_bytes_and_zero_points_are_exact() {
    let graph = Graph::new();
    let x = graph.input("x", DType::U8, (graph.dim("rows"), 301));
    let by_column = graph.constant(bytes::<u8>(&[67], 3)).cast(DType::I32);
    let [signed, unsigned] =
        [bytes::<i8>(&[301, 67], 1), bytes::<u8>(&[301, 67], 2)].map(|it| graph.constant(it));
    graph.output("plain", centered(x, 0).matmul(centered(signed, 0)));
    graph.output("shifted", centered(x, 131).matmul(unsigned.cast(DType::I32) - by_column));
    graph.output("signed", centered(x.cast(DType::I8), -5).matmul(centered(signed, 3)));
    graph.output("of inputs", centered(x, 9).matmul(centered(x, 200).transpose(0, 1)));
    let runs = [1, 5, 70].map(|rows| Inputs::new().with("x", bytes::<u8>(&[rows, 301], 4)));
    check(&graph, Options::new(), &runs, 0.0);
}

#[test]
fn convs_of_bytes_pad_with_the_zero_point() {
    for (channels, groups, taps, stride) in [(3, 1, 3, 2), (16, 1, 1, 1), (16, 2, 3, 1), (12, 12, 3, 1)] {
        let graph = Graph::new();
        let x = graph.input("x", DType::U8, [2, channels, 9, 11]);
        let weights = graph.constant(bytes::<i8>(&[24, channels / groups, taps, taps], 1));
        let options = Conv::new().pad(taps / 2).stride(stride).groups(groups);
        graph.output("symmetric", centered(x, 117).conv(centered(weights, 0), options.clone()));
        graph.output("shifted", centered(x, 117).conv(centered(weights, -7), options));
        check(&graph, Options::new(), &[Inputs::new().with("x", bytes::<u8>(&[2, channels, 9, 11], 2))], 0.0);
    }
}

#[test]
fn a_chain_of_quantised_convs_is_one_kernel_for_each() {
    let graph = Graph::new();
    let mut x = graph.input("x", DType::U8, [1, 16, 8, 8]);
    for layer in 0..3 {
        let weights = graph.constant(bytes::<i8>(&[16, 16, 1, 1], layer)).cast(DType::F32) * (1.0 / 256.0);
        let y = ((x.cast(DType::F32) - 8) * 0.25).conv(weights, Conv::new()).relu();
        x = ((y * 2).round() + 8).cast(DType::U8);
    }
    graph.output("y", x);
    for program in
        check(&graph, Options::new(), &[Inputs::new().with("x", bytes::<u8>(&[1, 16, 8, 8], 9))], 0.0)
    {
        let explanation = program.explain();
        assert!(explanation.kernels.len() <= 4 && explanation.memory.weights < 3 * 2 * 256, "{explanation}");
    }
}

#[test]
fn a_quantised_shortcut_is_stored_in_bytes() {
    let graph = Graph::new();
    let layer = |x, seed| {
        let weights = graph.constant(bytes::<i8>(&[16, 16, 1, 1], seed)).cast(DType::F32) * (1.0 / 256.0);
        let codes = ((Node::conv(x, weights, Conv::new()) * 2).round() + 100).cast(DType::U8);
        (codes.cast(DType::F32) - 100) * 0.5
    };
    let x = (graph.input("x", DType::U8, [1, 16, 8, 8]).cast(DType::F32) - 8) * 0.25;
    graph.output("y", (layer(layer(x, 0), 1) + layer(x, 2) + 0.0).round().cast(DType::I8));
    for program in
        check(&graph, Options::new(), &[Inputs::new().with("x", bytes::<u8>(&[1, 16, 8, 8], 9))], 0.0)
    {
        let explanation = program.explain();
        let mut results = explanation.kernels.iter().flat_map(|kernel| &kernel.results);
        assert!(results.all(|result| result.contains("8[")), "{explanation}");
    }
}
