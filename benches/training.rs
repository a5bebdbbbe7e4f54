//! fusegraph's half of `training.py`: trains one of its models from the weights and the batch in a
//! file, and prints the losses and the median time of a step as JSON. With `PROFILE` set, it then profiles a step.

use std::time::Instant;

use fusegraph::{
    Attention, Conv, Device, Graph, Inputs, Layers, Node, Optimizer, Options, Pool, Recurrent, Tensors, World,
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

fn resnet18<'g>(layers: &mut Layers<'g>, x: Node<'g>) -> Node<'g> {
    let mut normed = |[conv, norm]: [String; 2], x: Node<'g>, filters: usize, size: usize, stride: usize| {
        let weight = layers.uniform(&format!("{conv}.weight"), (filters, x.dim(1), size, size), 0.0);
        layers.batch_norm(&norm, x.conv(weight, Conv::new().stride(stride).pad(size / 2)))
    };
    let mut x = normed(["conv1", "bn1"].map(String::from), x, 64, 7, 2)
        .relu()
        .max_pool(Pool::new(3).stride(2).pad(1));
    for block in 0..8 {
        let names =
            |parts: [&str; 2]| parts.map(|part| format!("layer{}.{}.{part}", block / 2 + 1, block % 2));
        let (filters, stride) = (64 << (block / 2), if block > 0 && block % 2 == 0 { 2 } else { 1 });
        let y = normed(names(["conv1", "bn1"]), x, filters, 3, stride).relu();
        let y = normed(names(["conv2", "bn2"]), y, filters, 3, 1);
        x = (y + if stride == 1 {
            x
        } else {
            normed(names(["downsample.0", "downsample.1"]), x, filters, 1, 2)
        })
        .relu();
    }
    x.mean([2, 3])
}

/// A model that `training.py` has exported, with the mean of its tokens as the features.
fn imported<'g>(x: Node<'g>, path: &str) -> fusegraph::Result<Node<'g>> {
    Ok(x.graph().call(&Graph::from_onnx(path)?, [("x", x)])[0].mean(1))
}

fn main() -> fusegraph::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [model, file, steps, threads] = &arguments[..] else {
        eprintln!("run this through benches/training.py");
        return Ok(());
    };
    let [steps, threads] = [steps, threads].map(|count| count.parse::<usize>().expect("a count"));
    let (world, file) = (World::join()?, Tensors::load(file)?);
    let (x, labels) = (file.get("x")?, file.get("labels")?);

    let graph = Graph::new();
    let mut layers = Layers::new(&graph, 0).training(true);
    let input = graph.input("x", x.dtype(), x.shape());
    let features = match model.as_str() {
        "conv_net" => conv_net(&mut layers, input),
        "lstm" => lstm(&mut layers, input),
        "resnet18" => resnet18(&mut layers, input),
        "transformer" => transformer(&mut layers, input),
        path => imported(input, path)?,
    };
    let loss = layers.linear("head", features, 10).cross_entropy(graph.input(
        "labels",
        labels.dtype(),
        labels.shape(),
    ));
    let parameters = [layers.parameters().to_vec(), graph.make_trainable(|_| true)].concat();
    Optimizer::adamw(1e-4).data_parallel(world, input.dim(0)).minimize(loss, &parameters);
    graph.output("loss", loss);

    let program = graph.compile(&Device::cpu(), Options::new().threads(threads))?;
    let mut session = program.session()?;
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
    if world.rank() == 0 {
        let status = std::fs::read_to_string("/proc/self/status").expect("this is Linux");
        println!(r#"{{"losses": {losses:?}, "median_ms": {}, "status": {status:?}}}"#, times[steps / 2]);
    }
    if std::env::var_os("PROFILE").is_some() {
        eprintln!("{:#}", program.profile([("x", x), ("labels", labels)], 5)?);
    }
    Ok(())
}
