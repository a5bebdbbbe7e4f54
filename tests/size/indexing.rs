//! Positions past 2^31 and 2^32. Zeroed memory that is never written costs nothing on the host.

use fusegraph::ndarray::array;
use fusegraph::{Attention, Conv, DType, Device, Element, Graph, Options, Outputs, Tensor};

use crate::gpu;

/// Three rows of this length start at 0, past 2^30 and past 2^31.
const ROW: usize = (1 << 30) + 64;

fn get<T: Element>(outputs: &Outputs, name: &str) -> Vec<T> {
    outputs.get(name).unwrap().to_vec().unwrap()
}

#[test]
fn views_of_vast_values_that_are_never_stored() {
    let graph = Graph::new();
    let (x, at) = (graph.input("x", DType::I64, [3]), graph.input("at", DType::I64, [3]));
    // Element `i` is `x[i % 3] + i`.
    let length = 3_i64 << 32;
    let vast = x.expand((length / 3, 3)).reshape([length]) + graph.iota(length);
    let far = (1_i64 << 32) + 1;
    graph.output("stepped", vast.step_by(0, far as usize));
    graph.output("flipped", vast.flip(0).slice(0, far..far + 2));
    graph.output("padded", vast.pad(0, far, 0, -1).slice(0, far - 1..far + 1));
    graph.output("taken", vast.take(0, at));
    graph.output("summed", vast.reshape((3, -1)).slice(1, -2..).sum(1));

    let element = |i: i64| [10, 200, 3000][i as usize % 3] + i;
    let inputs = [("x", array![10_i64, 200, 3000]), ("at", array![1_i64 << 31, far, -1])]
        .map(|(name, it)| (name, Tensor::from(it)));
    for device in [Device::cpu(), gpu()] {
        let outputs = graph.compile(&device, Options::new()).unwrap().run(inputs.clone()).unwrap();
        assert_eq!(get::<i64>(&outputs, "stepped"), [0, far, 2 * far].map(element));
        assert_eq!(get::<i64>(&outputs, "flipped"), [length - 1 - far, length - 2 - far].map(element));
        assert_eq!(get::<i64>(&outputs, "padded"), [-1, element(0)]);
        assert_eq!(get::<i64>(&outputs, "taken"), [1 << 31, far, length - 1].map(element));
        let sum = |row: i64| element((row << 32) - 1) + element((row << 32) - 2);
        assert_eq!(get::<i64>(&outputs, "summed"), [1, 2, 3].map(sum));
    }
}

/// Reads the first four elements of each row of a vast input with every kind of kernel, and compares
/// that with the reference's results for rows of four.
fn check_reads<T: Element>(device: &Device, value: impl Fn(u8) -> T) {
    let graph = Graph::new();
    let x = graph.input("x", T::DTYPE, (3, graph.dim("length")));
    let near = x.slice(1, ..4);
    graph.output("map", near.transpose(0, 1) + 1);
    graph.output("row", near.max(1));
    graph.output("column", near.sum(0));
    graph.output("sweep", near.cumsum(0));
    graph.output("gather", x.reshape([-1]).take(0, graph.iota(3) * x.dim(1) + 1));
    if T::DTYPE.is_float() {
        let image = near.reshape((1, 1, 3, 4));
        graph.output("matmul", near.matmul(near.transpose(0, 1)));
        graph.output("conv", image.conv(image.slice(2, 1..).slice(3, ..2), Conv::new().pad(1)));
        graph.output("attention", near.attention(near, near, Attention::new().scale(64.0)));
    }
    let run = |device: &Device, length: usize| {
        let mut elements = vec![value(0); 3 * length];
        (0..12).for_each(|at| elements[at / 4 * length + at % 4] = value(at as u8 + 1));
        graph.compile(device, Options::new()).unwrap().run([("x", (&elements[..], [3, length]))]).unwrap()
    };
    let floats = |tensor: &Tensor| tensor.cast(DType::F64).unwrap().to_vec::<f64>().unwrap();
    for ((name, got), (_, wanted)) in run(device, ROW).iter().zip(run(&Device::reference(), 4).iter()) {
        assert_eq!(floats(got), floats(wanted), "{name} on {device}");
    }
}

#[test]
fn far_bytes_are_read_on_the_cpu() {
    check_reads(&Device::cpu(), |value| value);
}

#[test]
#[ignore = "it maps 13 GB"]
fn far_floats_are_read_on_the_cpu() {
    check_reads(&Device::cpu(), f32::from);
}

#[test]
#[ignore = "it takes 7 GB in the simulator"]
fn far_bytes_are_read_on_cuda() {
    check_reads(&gpu(), |value| value);
}

#[test]
#[ignore = "it writes 3 GB"]
fn every_element_of_a_vast_output_is_written_and_summed() {
    let graph = Graph::new();
    let x = graph.input("x", DType::U8, (3, 1));
    let y = (graph.iota(ROW) >> 23).cast(DType::U8) + x;
    let y = y.reshape([-1]).scatter(0, array![-1_i64], 7);
    graph.output("y", y);
    graph.output("sum", y.cast(DType::I64).sum(0));
    let program = graph.compile(&Device::cpu(), Options::new()).unwrap();
    let outputs = program.run([("x", &array![[1_u8], [2], [3]])]).unwrap();
    let (last, rest) = outputs.get("y").unwrap().as_slice::<u8>().unwrap().split_last().unwrap();
    let mut sum = 7;
    for (row, x) in rest.chunks(ROW).zip(1..) {
        for (run, value) in row.chunks(1 << 23).zip(x..) {
            assert!(run.iter().all(|&element| element == value), "row {x} is wrong at {value}");
            sum += run.len() as i64 * i64::from(value);
        }
    }
    assert_eq!((*last, get::<i64>(&outputs, "sum")), (7, vec![sum]));
}
