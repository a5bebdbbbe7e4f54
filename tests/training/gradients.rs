//! Every gradient rule against central differences in `f64`.

use fusegraph::{
    Attention, Conv, DType, Device, Graph, Node, Options, Pool, Precision, Recurrent, Scan, Tensor,
    ndarray::array,
};

use crate::support::{devices, input, noise, verified};

type Function = for<'g> fn(Node<'g>) -> Node<'g>;

/// A constant of the same type as `x`.
fn like<'g>(x: Node<'g>, shape: &[usize], seed: usize) -> Node<'g> {
    x.graph().constant(noise(shape, seed)).cast(x.dtype())
}

/// A graph from `x` to a weighted sum of `function(x)`, `"loss"`, and its `"gradient"`.
fn graph_of(function: Function, dtype: DType, shape: &[usize]) -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", dtype, shape);
    let y = function(x);
    let loss = (y * like(x, &y.shape().known().unwrap(), 77)).sum(..);
    graph.output("loss", loss);
    graph.output("gradient", graph.grad(loss, x));
    graph
}

/// Checks the `f64` gradient against differences, and the `f32` one, where matmul and conv are
/// primitives with rules of their own, against the `f64` one.
fn check(name: &str, shape: &[usize], function: Function) {
    let compile = |dtype| graph_of(function, dtype, shape).compile(&Device::cpu(), Options::new()).unwrap();
    let (wide, narrow, x) = (compile(DType::F64), compile(DType::F32), noise(shape, 5));
    let point = x.cast(DType::F64).unwrap().to_vec::<f64>().unwrap();
    let run = |point: &[f64], output| {
        wide.run([("x", (point, shape))]).unwrap().get(output).unwrap().to_vec::<f64>().unwrap()
    };
    let gradient = run(&point, "gradient");
    let rounded = narrow.run([("x", x)]).unwrap().get("gradient").unwrap().to_vec::<f32>().unwrap();
    assert!(gradient.iter().any(|&slope| slope != 0.0), "{name}: the gradient is all zeros");
    for at in 0..point.len() {
        let loss = |step: f64| {
            let mut moved = point.clone();
            moved[at] += step;
            run(&moved, "loss")[0]
        };
        let (slope, difference) = (gradient[at], (loss(1e-6) - loss(-1e-6)) / 2e-6);
        assert!(
            (slope - difference).abs() < 1e-6 * (1.0 + slope.abs()),
            "{name}[{at}]: {slope}, not {difference}"
        );
        assert!((slope - f64::from(rounded[at])).abs() < 1e-4 * (1.0 + slope.abs()), "{name}[{at}] in f32");
    }
}

macro_rules! check_each {
    ($shape:expr, $x:ident => $($function:expr),* $(,)?) => {
        $(check(stringify!($function), &$shape, |$x| $function);)*
    };
}

#[test]
fn elementwise() {
    check_each!([2, 3], x =>
        -x, x.abs(), (x + 2.0).sqrt(), x.exp(), x.expm1(), (x + 2.0).log(), (x * 0.5).log1p(), x.sigmoid(), x.erf(),
        x.sin(), x.cos(), x.tan(), (x * 0.5).asin(), (x * 0.5).acos(), x.atan(), x.sinh(), x.cosh(), x.tanh(),
        x.asinh(), (x + 3.0).acosh(), (x * 0.5).atanh(), x * x.floor() + x.sign(), x.relu(), x.clamp(-0.3, 0.3),
        x.cast(DType::F64).exp().cast(x.dtype()), x.leaky_relu(0.1), x.swish(), x.gelu(), x.gelu_tanh(), x.softplus(),
        x - x.flip(1) * x, x / (x.flip(0) + 2.0), (x * 9.0) % (x.flip(1) + 2.0), (x + 2.0).pow(x.flip(1)),
        x.maximum(x.flip(0)), x.minimum(x.flip(0)), x.less(0.1).select(x * x, x.exp()),
    );
}

#[test]
fn views_and_reductions() {
    check_each!([2, 3, 5], x =>
        x.reshape((5, 6)), x.permute([2, 0, 1]), x.slice(0, ..1) * x.slice(1, 1..2), x.step_by(2, 2), x.flip(2).step_by(2, 3),
        x.pad(2, 2, -1, 3.0), x.windows(2, 2, 2, 2), x.graph().concat(1, [x, x.exp(), x.slice(1, 1..)]),
        x.sum([0, 2]), x.mean(1), x.max(-1), x.min(..), x.product(1), x.cumsum(2), x.top_k(2, 2).0,
        x.softmax(1), x.log_softmax(-1), x.layer_norm(x.slice(0, ..1).slice(1, ..1).reshape([5]), like(x, &[5], 1), 1e-5),
        x.rms_norm(like(x, &[5], 1), 1e-5), x.max_pool(Pool::new(2).stride(1).pad(1)), x.avg_pool(Pool::new(3).stride(2).pad(1)),
        x.upsample_nearest(2), x.upsample_linear(2), x.cross_entropy(array![[0_i64, 4, 2], [1, 1, 3]]),
    );
}

#[test]
fn indexing_with_repeats() {
    check_each!([4, 2], x =>
        x.take(0, array![3_i64, 0, 3, -1]),
        x.scatter(0, array![[1_i64], [1], [3], [1]], x.exp()),
        x.scatter_add(0, array![[1_i64], [1], [3], [1]], x.exp()),
    );
}

#[test]
fn products() {
    check_each!([2, 4, 3], x =>
        x.matmul(x.transpose(1, 2)), x.matmul(x.sum(0).transpose(0, 1)), x.sum(0).matmul(x.transpose(1, 2)),
        x.attention(x.exp(), x.sin(), Attention::new().causal(true)),
    );
    // `x` is the image and, cut down, the filter too.
    check_each!([4, 4, 5, 4], x =>
        x.conv(x.slice(2, ..3).slice(3, ..2), Conv::new().pad(1)),
        x.conv(x.slice(2, ..2).slice(3, ..1), Conv::new().stride([2, 3])),
        x.conv(x.slice(1, ..2).slice(2, ..2).slice(3, ..2), Conv::new().groups(2).dilation(2).stride(2).pad_ends(0, 1)),
        x.conv(x.slice(1, ..1).slice(2, ..3).slice(3, ..3), Conv::new().groups(4).pad(3)),
        x.conv_transpose(x.slice(1, ..2).slice(2, ..3).slice(3, ..2), Conv::new().stride(2)),
    );
}

fn nested_scan(x: Node<'_>) -> Node<'_> {
    let (graph, gain) = (x.graph(), x.mean([0, 1]));
    let (last, rows) = graph.scan(gain, x, Scan::new(), |outer, block| {
        graph.scan(outer, block, Scan::new().reverse(true), |inner, row| {
            ((inner * outer + row * gain).tanh(), inner)
        })
    });
    rows + last
}

#[test]
fn scans() {
    check_each!([4, 2, 2], x =>
        x.recurrent(Recurrent::lstm(x.reshape((8, 2)), x.reshape((8, 2)).sin())).0,
        x.recurrent(Recurrent::gru(like(x, &[6, 2], 1), x.slice(0, ..3).reshape((6, 2))).reverse(true).lengths(array![4_i64, 2])).0,
        nested_scan(x),
    );
}

fn slope<'g>(y: Node<'g>, x: Node<'g>) -> Node<'g> {
    x.graph().backward(y, y, x)
}

#[test]
fn gradients_have_gradients() {
    check_each!([2, 2, 4], x =>
        slope(x.softmax(-1), x), slope(x.avg_pool(Pool::new(3).stride(1)), x),
        slope(x.conv(x.slice(2, ..2), Conv::new().stride(2)), x), slope(nested_scan(x), x),
    );
}

#[test]
fn a_product_with_zeros_and_a_detached_factor() {
    let graph = Graph::new();
    let x = input(&graph, "x", (2, 3));
    graph.output("product", graph.grad(x.product(1).sum(0), x));
    graph.output("detached", graph.grad((x * x.detach()).sum(..), x));
    let x = Tensor::from(array![[2.0_f32, 0.0, 3.0], [0.0, 0.0, 5.0]]);
    let outputs = graph.compile(&Device::cpu(), Options::new()).unwrap().run([("x", &x)]).unwrap();
    assert_eq!(outputs.get("product").unwrap().to_vec::<f32>().unwrap(), [0.0, 6.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(outputs.get("detached").unwrap().to_vec::<f32>().unwrap(), x.to_vec::<f32>().unwrap());
}

#[test]
fn softplus_is_smooth_at_zero() {
    check("softplus", &[3], |x| (x - x.graph().constant(noise([3], 5)).cast(x.dtype())).softplus());
}

/// A value that a product reads may be stored in 16 bits.
#[test]
fn a_maximum_is_found_again_whatever_it_is_rounded_to() {
    // With the sum of the gradient: one for each maximum, or nothing where the limit is the maximum.
    let cases: [(Function, f32); 2] =
        [(|x| x.max(-1), 8.0), (|x| x.slice(-1, ..1).squeeze(-1).maximum(3.3), 0.0)];
    for ((extreme, total), dtype) in cases.into_iter().flat_map(|it| [(it, DType::F32), (it, DType::BF16)]) {
        let graph = Graph::new();
        let x = input(&graph, "x", (4, 2, 64)).cast(dtype).tanh();
        let y = extreme(x);
        let product = y.matmul(graph.full(dtype, (2, 1), 1));
        // This is 1, but not until the product is known.
        let upstream = product.less(100).cast(dtype);
        graph.output("total", graph.backward(product, upstream, x).cast(DType::F32).sum(..));
        for device in devices() {
            let program = graph.compile(&device, Options::new().precision(Precision::BF16)).unwrap();
            let outputs = program.run([("x", noise([4, 2, 64], 1))]).unwrap();
            let got = outputs.get("total").unwrap().item::<f32>().unwrap();
            assert!((got - total).abs() < 1e-2, "{got} for {total} in {dtype} on {device}");
        }
    }
}

#[test]
fn backward_passes_are_right_on_both_back_ends() {
    verified(&graph_of(
        |x| x.conv(x.slice(2, ..3).slice(3, ..3), Conv::new().stride(2).pad(1)).relu(),
        DType::F32,
        &[4, 4, 6, 6],
    ));
    verified(&graph_of(
        |x| x.recurrent(Recurrent::lstm(x.reshape((8, 2)), x.reshape((8, 2)))).0,
        DType::F32,
        &[4, 2, 2],
    ));
}
