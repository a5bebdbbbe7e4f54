//! Float GEMMs whose weights stay in 4, 8 or 16 bits.

use fusegraph::{DType, Device, Graph, Inputs, Node, Options, Precision, Quantization, Tensor};

use crate::seeded::noise;
use crate::{bytes, check, programs, relative_error};

const ROWS: [usize; 4] = [1, 3, 6, 70];

fn runs(depth: usize) -> [Inputs<'static>; 4] {
    ROWS.map(|rows| Inputs::new().with("x", noise([rows, depth], rows)))
}

/// Values for each block of each row, at each of the row's elements.
fn spread(graph: &Graph, values: Tensor, block: usize) -> Node<'_> {
    let (rows, blocks) = (values.shape()[0], values.shape()[1]);
    graph.constant(values).cast(DType::F32).unsqueeze(2).expand([rows, blocks, block]).flatten(1)
}

#[test]
fn blocks_of_any_length_and_shift_stay_narrow() {
    let (columns, depth) = (83, 256);
    for (bits, block, shift) in [
        (4, 32, "constant"),
        (4, 16, "offsets"),
        (4, 128, "zero points"),
        (8, 32, "zero points"),
        (8, 256, "constant"),
    ] {
        let graph = Graph::new();
        let packed = graph.constant(bytes::<u8>(&[columns, depth * bits / 8], 1));
        let shifts = Tensor::from_vec(vec![0_u8, 4], [2]).unwrap();
        let codes =
            if bits == 4 { (packed.unsqueeze(2) >> shifts & 15).flatten(1) } else { packed }.cast(DType::F32);
        let shape = [columns, depth / block];
        let floats = |seed| spread(&graph, noise(shape, seed).cast(DType::F16).unwrap(), block);
        let zero_points = Tensor::from_fn(shape, |at| ((at[0] + 3 * at[1]) % 16) as u8).unwrap();
        let weights = match shift {
            "constant" => (codes - (1 << (bits - 1))) * floats(2),
            "offsets" => codes * floats(2) + floats(3),
            _ => (codes - spread(&graph, zero_points, block)) * floats(2),
        };
        let x = graph.input("x", DType::F32, (graph.dim("rows"), depth));
        graph.output("y", (x.matmul(weights.transpose(0, 1)) + noise([columns], 4)).relu());
        for (precision, tolerance) in [(Precision::F32, 2e-6), (Precision::INT8, 1e-2)] {
            for program in check(&graph, Options::new().precision(precision), &runs(depth), tolerance) {
                let (explanation, most) = (program.explain(), columns * depth * (bits + 3) / 8);
                assert!(
                    explanation.kernels.len() == 1 && explanation.memory.weights < most as u64,
                    "{explanation}"
                );
            }
        }
    }
}

#[test]
fn sixteen_bit_weights_are_not_widened() {
    for dtype in [DType::F16, DType::BF16] {
        let graph = Graph::new();
        let weights = graph.constant(noise([90, 130], 1).cast(dtype).unwrap()).cast(DType::F32);
        graph.output(
            "y",
            graph.input("x", DType::F32, (graph.dim("rows"), 130)).matmul(weights.transpose(0, 1)),
        );
        for program in check(&graph, Options::new(), &runs(130), 2e-6) {
            assert!(program.explain().memory.weights < 3 * 90 * 130, "{}", program.explain());
        }
    }
}

#[test]
fn quantising_on_request_shrinks_a_tied_table_and_costs_what_rounding_does() {
    let graph = Graph::new();
    let table = graph.constant(noise([300, 96], 1));
    let hidden =
        graph.input("ids", DType::I64, [graph.dim("tokens")]).embedding(table).matmul(noise([96, 96], 2));
    graph.output("logits", hidden.matmul(table.transpose(0, 1)));
    let inputs = Inputs::new().with("ids", Tensor::from_vec(vec![0_i64, 299, 64, 17, 150], [5]).unwrap());
    let exact = graph.compile(&Device::reference(), Options::new()).unwrap().run(inputs.clone()).unwrap();
    // Rounding a uniform weight to steps of `1 / n` is off by `1 / 2n` of it, and three roundings add up.
    for (quantization, bits, steps) in [(Quantization::Int8, 8.5, 127.0), (Quantization::Int4, 4.5, 8.0)] {
        let programs = programs(&graph, Options::new().quantize(quantization));
        let first = programs[0].run(inputs.clone()).unwrap();
        for program in programs {
            let outputs = program.run(inputs.clone()).unwrap();
            assert!(relative_error(outputs.get("logits").unwrap(), first.get("logits").unwrap()) < 2e-6);
            let error = relative_error(outputs.get("logits").unwrap(), exact.get("logits").unwrap()) * steps;
            assert!((0.5..1.2).contains(&error), "{quantization} is off by {error} steps");
            let (explanation, wanted) = (program.explain(), 396.0 * 96.0 * bits / 8.0);
            assert!(explanation.memory.weights as f64 <= 1.05 * wanted, "{explanation}");
        }
    }
}
