//! fusegraph's half of `training.py`: trains one of its models from the weights and the batch in a
//! file, and prints the losses and the median time of a step as JSON.

use std::time::Instant;

use fusegraph::{
    Attention, Conv, Device, Graph, Inputs, Layers, Node, Optimizer, Options, Pool, Recurrent, Tensors,
};

fn conv_net<'g>(layers: &mut Layers<'g>, mut x: Node<'g>) -> Node<'g> {
    for (block, filters) in [16, 32].into_iter().enumerate() {
        x = layers.conv(&format!("conv{block}"), x, filters, 3, Conv::new().pad(1));
        x = layers.batch_norm(&format!("norm{block}"), x).relu();
    }
    x.max_pool(Pool::new(2)).flatten(1)
}

fn lstm<'g>(layers: &mut Layers<'g>, x: Node<'g>) -> Node<'g> {
    let [input, state] =
        ["ih", "hh"].map(|kind| layers.uniform(&format!("lstm.weight_{kind}_l0"), (256, 64), 0.0));
    x.transpose(0, 1).recurrent(Recurrent::lstm(input, state)).1[0]
}

fn transformer<'g>(layers: &mut Layers<'g>, x: Node<'g>) -> Node<'g> {
    let normed = layers.layer_norm("norm0", x);
    let [query, key, value] = ["query", "key", "value"]
        .map(|name| layers.linear(name, normed, 256).reshape((x.dim(0), x.dim(1), 4, 64)).transpose(1, 2));
    let mixed = query.attention(key, value, Attention::new().causal(true)).transpose(1, 2).reshape(x.shape());
    let x = x + layers.linear("mix", mixed, 256);
    let normed = layers.layer_norm("norm1", x);
    let wide = layers.linear("widen", normed, 1024).gelu();
    (x + layers.linear("narrow", wide, 256)).mean(1)
}

fn main() -> fusegraph::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [model, file, steps, threads] = &arguments[..] else {
        eprintln!("run this through benches/training.py");
        return Ok(());
    };
    let [steps, threads] = [steps, threads].map(|count| count.parse::<usize>().expect("a count"));
    let file = Tensors::load(file)?;
    let (x, labels) = (file.get("x")?, file.get("labels")?);

    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0).training(true);
    let body = match model.as_str() {
        "conv_net" => conv_net,
        "lstm" => lstm,
        _ => transformer,
    };
    let features = body(&mut layers, graph.input("x", x.dtype(), x.shape()));
    let loss = layers.linear("head", features, 10).cross_entropy(graph.input(
        "labels",
        labels.dtype(),
        labels.shape(),
    ));
    Optimizer::adamw(graph.constant(1e-3)).minimize(loss, layers.parameters());
    graph.output("loss", loss);

    let mut session = graph.compile(&Device::cpu(), Options::new().threads(threads))?.session()?;
    for (name, weight) in file.iter().filter(|(name, _)| name.contains('.')) {
        session.set_state(name, weight)?;
    }
    let (mut losses, mut times) = (Vec::new(), Vec::new());
    for _ in 0..steps {
        let start = Instant::now();
        losses.push(session.run(Inputs::from([("x", x), ("labels", labels)]))?.get("loss")?.item::<f32>()?);
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    println!(r#"{{"losses": {losses:?}, "median_ms": {}}}"#, times[steps / 2]);
    Ok(())
}
