//! No op panics, whatever it is given: a mistake anywhere inside it becomes the graph's error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fusegraph::{Attention, Conv, DType, Graph, Layers, Node, Pool, Recurrent, Scan};

type Op = for<'g> fn(Node<'g>, Node<'g>) -> Node<'g>;

macro_rules! ops {
    (|$x:ident, $y:ident| $($op:expr,)*) => {
        vec![$((stringify!($op), (|$x, $y| { _ = $y; $op }) as Op)),*]
    };
}

fn layers(x: Node<'_>) -> Layers<'_> {
    Layers::new(x.graph(), 0).training(true)
}

fn positions(x: Node<'_>) -> Node<'_> {
    x.cast(DType::I64)
}

fn ops() -> Vec<(&'static str, Op)> {
    ops!(
        |x, y| (x + y).leaky_relu(y).clamp(x, y).gelu(),
        x.less(y).select(x, y),
        x.softmax(1).log_softmax(..),
        positions(x).embedding(y),
        x.attention(y, y, Attention::new().causal(true)),
        x.attention(x, y, Attention::new().mask(y).soft_cap(2.0)),
        x.batch_norm(y, y, y, y, 0.0),
        x.layer_norm(y, y, 0.0),
        x.rms_norm(y, 0.0),
        x.group_norm(2, y, y, 0.0),
        x.max_pool(Pool::new(2)),
        x.avg_pool(Pool::new(3).pad(1)),
        x.recurrent(Recurrent::gru(y, y)).0,
        x.bidirectional(Recurrent::lstm(y, y), Recurrent::lstm(y, y).bias(x.sum(..))).0,
        x.upsample_nearest(2),
        x.upsample_linear(2),
        x.conv(y, Conv::new()),
        x.conv(y, Conv::new().groups(2).stride(2)),
        x.conv_transpose(y, Conv::new().stride(2)),
        x.conv_transpose(y, Conv::new().stride(3).pad(3)),
        x.gather(1, positions(y)),
        x.take(-1, positions(y)),
        x.scatter(0, positions(y), y),
        x.scatter_add(1, positions(x), y),
        x.matmul(y),
        positions(x).matmul(positions(y)).cast(DType::F32),
        x.mean(1).product_keepdims(0).max(..),
        x.argmax(1).cast(DType::F32),
        x.cumsum(1),
        x.top_k(1, 2).0,
        x.cross_entropy(positions(y)),
        x.mean_squared_error(y),
        x.reshape(y.shape()).flatten(1),
        x.unsqueeze(1).transpose(0, 1).squeeze(0),
        x.expand(y.shape()),
        x.expand(vec![2; 17]),
        x.slice(1, 1..).step_by(0, 2).flip(-1).pad(1, 1, -1, 0),
        x.windows(1, 2, 1, 1),
        x.graph().concat(1, [x, y]),
        x.graph().stack(1, [x, y]),
        x.graph().scan(y, x, Scan::new().reverse(true), |carry, it| (carry + it, carry)).1,
        x.graph().cond(x.greater(0), || x, || y),
        x.graph().cond(x.sum(..).greater(0), || x * 2, || y),
        x.graph().while_loop(x, |_| y.less(y), |it| it + y),
        x.masked(y.greater(0)),
        x.nonzero().cast(DType::F32),
        y.expand([positions(x).to_dim()]),
        layers(x).linear("layer", x, 2),
        layers(x).conv("layer", x, 2, 1, Conv::new()),
        layers(x).batch_norm("layer", x),
        layers(x).layer_norm("layer", x),
        layers(x).dropout("layer", x, 0.5),
    )
}

/// Where an operand comes from.
#[derive(Clone, Copy, Debug)]
enum Source {
    Input,
    ScanThatHasEnded,
    OtherGraph,
}

fn operand<'g>([graph, other]: &'g [Graph; 2], name: &str, source: Source, shape: &[usize]) -> Node<'g> {
    let input = |graph: &'g Graph| graph.input(name, DType::F32, shape);
    match source {
        Source::Input => input(graph),
        Source::OtherGraph => input(other),
        Source::ScanThatHasEnded => {
            let mut escaped = None;
            _ = graph.scan(input(graph), graph.iota(2), Scan::new(), |carry, _| (*escaped.insert(carry), ()));
            escaped.unwrap()
        }
    }
}

#[test]
fn no_op_or_gradient_panics() {
    use Source::*;
    let mut shapes: Vec<Vec<usize>> = [0, 1, 2, 3, 4, 9, 15, 16].map(|rank| vec![2; rank]).into();
    shapes.extend([vec![3], vec![0, 2], vec![2, 3, 1], vec![8, 2], vec![6, 2], vec![1 << 58, 2, 1]]);
    let sources = [(Input, Input), (ScanThatHasEnded, Input), (Input, ScanThatHasEnded), (Input, OtherGraph)];
    let mut panics = Vec::new();
    for (text, op) in ops() {
        for (x, y) in shapes.iter().flat_map(|x| shapes.iter().map(move |y| (x, y))) {
            for (of_x, of_y) in sources {
                let graphs = [Graph::new(), Graph::new()];
                let build = || {
                    let (x, y) = (operand(&graphs, "x", of_x, x), operand(&graphs, "y", of_y, y));
                    let result = op(x, y);
                    _ = graphs[0].grad(result.sum(..), x);
                    _ = graphs[0].backward(result, y, x);
                };
                if catch_unwind(AssertUnwindSafe(build)).is_err() {
                    panics.push(format!("{text} of {of_x:?} {x:?} and {of_y:?} {y:?}"));
                }
            }
        }
    }
    assert!(panics.is_empty(), "{} panics: {:#?}", panics.len(), &panics[..panics.len().min(20)]);
}
