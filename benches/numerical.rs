//! fusegraph's half of `numerical.py`: runs one case on one thread on the arrays in a file, and prints the median time and
//! the result's mean magnitude as JSON. With `PROFILE` set, it then profiles a run.

use std::time::Instant;

use fusegraph::{Conv, DType, Device, Graph, Inputs, Node, Options, Scan, Tensors};

fn repeated<'g>(start: Node<'g>, steps: usize, step: impl Fn(Node<'g>) -> Node<'g>) -> Node<'g> {
    let graph = start.graph();
    graph.scan(start, graph.iota(steps), Scan::new(), |x, _| (step(x), ())).0
}

/// The sum of the four neighbours of each inner point, and those points.
fn neighbours(grid: Node<'_>) -> [Node<'_>; 2] {
    let inner = |row: i64, column: i64| {
        grid.slice(0, row..).slice(0, ..grid.dim(0) - 2).slice(1, column..).slice(1, ..grid.dim(1) - 2)
    };
    [inner(0, 1) + inner(2, 1) + inner(1, 0) + inner(1, 2), inner(1, 1)]
}

fn bordered(inner: Node<'_>) -> Node<'_> {
    inner.pad(0, 1, 1, 0).pad(1, 1, 1, 0)
}

fn diffused(grid: Node<'_>) -> Node<'_> {
    let [around, centre] = neighbours(grid);
    centre + (around - centre * 4) * 0.2
}

fn k_means<'g>(points: Node<'g>, centres: Node<'g>) -> Node<'g> {
    let nearest = ((centres * centres).sum(1) - points.matmul(centres.transpose(0, 1)) * 2).argmin(1);
    let zeros = |columns| points.graph().full(DType::F32, (centres.dim(0), columns), 0);
    let counts = zeros(1.into()).scatter_add(0, nearest.unsqueeze(1), 1);
    zeros(points.dim(1)).scatter_add(0, nearest.unsqueeze(1), points) / counts
}

fn case<'g>(name: &str, x: Node<'g>, y: Node<'g>) -> Node<'g> {
    let graph = x.graph();
    match name {
        "heat" | "heat_f64" => repeated(x, 1000, |grid| bordered(diffused(grid))),
        "heat_padded_first" => repeated(x, 1000, |grid| diffused(bordered(grid))),
        "heat_conv" => repeated(x, 1000, |grid| grid.conv(y, Conv::new().pad(1))),
        "n_body" => {
            let apart = x.unsqueeze(0) - x.unsqueeze(1);
            (apart * ((apart * apart).sum_keepdims(2) + 0.01).pow(-1.5)).sum(1)
        }
        "k_means" => repeated(y, 10, |centres| k_means(x, centres)),
        "monte_carlo" => {
            let draws = graph.normal(DType::F32, [4 << 20], x.cast(DType::I64));
            ((draws * 0.2 + 0.03).exp() * 100 - 100).relu().mean(0)
        }
        "logistic_f64" => repeated(graph.full(DType::F64, [x.dim(1)], 0), 50, |weights| {
            weights - (x.matmul(weights).sigmoid() - y).matmul(x) / x.dim(0)
        }),
        "matmul" | "matmul_f64" | "spectrogram" => x.matmul(y),
        "sort" => x.sort(0).0,
        "median" => x.sort(0).0.take(0, x.dim(0) / 2),
        "top_50" => x.top_k(0, 50).0,
        "fft" => x.fft(),
        "sin" => x.sin(),
        "softplus" => x.softplus(),
        "jacobi" => {
            let step = |(grid, _): (Node<'g>, Node<'g>)| {
                let next = bordered(neighbours(grid)[0] * 0.25 + 0.001);
                (next, (next - grid).abs().max(..))
            };
            graph.while_loop((x, graph.constant(1.0)), |(_, change)| change.greater(1e-5), step).0
        }
        _ => panic!("there is no case {name:?}"),
    }
}

fn main() -> fusegraph::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [name, file, runs] = &arguments[..] else {
        eprintln!("run this through benches/numerical.py");
        return Ok(());
    };
    let (graph, arrays) = (Graph::new(), Tensors::load(file)?);
    let nodes =
        Vec::from_iter(arrays.iter().map(|(name, array)| graph.input(name, array.dtype(), array.shape())));
    graph.output("result", case(name, nodes[0], nodes[nodes.len() - 1]));
    let (program, inputs) =
        (graph.compile(&Device::cpu(), Options::new().threads(1))?, Inputs::from_iter(arrays.iter()));

    let result = program.run(inputs.clone())?.get("result")?.cast(DType::F64)?.to_vec::<f64>()?;
    let mut times = Vec::new();
    for _ in 0..runs.parse().expect("a count") {
        let start = Instant::now();
        program.run(inputs.clone())?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    let magnitude = result.iter().map(|it| it.abs()).sum::<f64>() / result.len() as f64;
    println!(r#"{{"magnitude": {magnitude}, "median_ms": {}}}"#, times[times.len() / 2]);
    if std::env::var_os("PROFILE").is_some() {
        eprintln!("{:#}", program.profile(inputs, 3)?);
    }
    Ok(())
}
