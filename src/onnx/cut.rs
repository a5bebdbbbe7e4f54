//! Cuts a decoded model at named values, and drops all that its outputs then do not need.

use rustc_hash::{FxHashMap, FxHashSet};

use super::decode_limits::{EntryCounter, Part};
use super::order::reads;
use super::{Onnx, proto, tensors};
use crate::error::{Result, bail, ensure};

/// Makes the cut that `options` ask for, and takes out of them the examples of the inputs that it drops.
pub fn apply(graph: &mut proto::Graph, options: &mut Onnx) -> Result<()> {
    if options.starts.is_empty() && options.ends.is_empty() {
        return Ok(());
    }
    let defined: FxHashSet<&str> = definitions(graph).collect();
    if let Some(unknown) =
        options.starts.iter().chain(&options.ends).find(|name| !defined.contains(&name[..]))
    {
        bail!(Input, "the model has no value named {unknown:?} to cut at");
    }
    let starts = declare_starts(graph, options)?;
    if !options.ends.is_empty() {
        graph.outputs =
            options.ends.iter().map(|name| proto::Value { name: name.clone(), kind: None }).collect();
    }

    // What gave a start its value no longer does.
    let is_start: FxHashSet<String> = options.starts.iter().cloned().collect();
    let given = graph.nodes.iter_mut().flat_map(|node| &mut node.outputs);
    given.filter(|name| is_start.contains(*name)).for_each(String::clear);
    let needed = needed(graph);
    if let Some(unused) = options.starts.iter().find(|name| !needed.contains(*name)) {
        bail!(Input, "no output depends on {unused:?}, so the model cannot start there");
    }
    for input in graph.inputs.iter().filter(|input| !needed.contains(&input.name)) {
        options.examples.remove(&input.name);
    }
    let stays = |name: &String| needed.contains(name) && !is_start.contains(name);
    graph.nodes.retain(|node| node.outputs.iter().any(stays));
    graph.initializers.retain(|tensor| stays(&tensor.name));
    graph
        .sparse_initializers
        .retain(|sparse| sparse.values.as_ref().is_some_and(|tensor| stays(&tensor.name)));
    graph.inputs.retain(|input| stays(&input.name));
    graph.inputs.splice(..0, starts);
    Ok(())
}

/// The new inputs, each with the type that the model declares for it, or else that of its example.
fn declare_starts(graph: &proto::Graph, options: &Onnx) -> Result<Vec<proto::Value>> {
    let (mut counter, mut hints) = (EntryCounter::default(), Vec::new());
    for bytes in graph.value_info.iter().filter(|_| !options.starts.is_empty()) {
        let mut hint = proto::Value::default();
        counter.merge(&mut hint, Part::Value, bytes.clone())?;
        hints.push(hint);
    }
    let declared: FxHashMap<&String, &proto::TensorType> =
        (hints.iter().chain(&graph.outputs).chain(&graph.inputs))
            .filter_map(|value| Some((&value.name, value.kind.as_ref()?.tensor.as_ref()?)))
            .filter(|(_, tensor)| tensor.element_type != 0)
            .collect();
    let of_initializer = |name: &String| {
        let stored = graph.initializers.iter().find(|tensor| tensor.name == *name)?;
        let axes = stored.shape.iter().map(|&size| proto::Axis { size: Some(size), name: String::new() });
        Some(proto::TensorType {
            element_type: stored.element_type,
            shape: Some(proto::Shape { axes: axes.collect() }),
        })
    };
    let of_example = |name: &String| {
        let only = options.only_example.as_ref().filter(|_| options.starts.len() == 1);
        let dtype = options.examples.get(name).or(only)?.dtype();
        let element_type = (1..=16).find(|&code| tensors::element_type(code).is_ok_and(|it| it == dtype))?;
        Some(proto::TensorType { element_type, shape: None })
    };
    let declare = |name: &String| {
        let tensor = declared
            .get(name)
            .copied()
            .cloned()
            .or_else(|| of_initializer(name))
            .or_else(|| of_example(name));
        ensure!(
            tensor.is_some(),
            Input,
            "the model declares no type for {name:?}: give an example of it, or run ONNX's shape inference first"
        );
        Ok(proto::Value { name: name.clone(), kind: Some(proto::Kind { tensor }) })
    };
    let mut seen = FxHashSet::default();
    options.starts.iter().filter(|name| seen.insert(*name)).map(declare).collect()
}

/// The names of the outputs, and of all that they are computed from.
fn needed(graph: &proto::Graph) -> FxHashSet<String> {
    let producers: FxHashMap<&str, usize> = (graph.nodes.iter().enumerate())
        .flat_map(|(number, node)| node.outputs.iter().map(move |name| (&name[..], number)))
        .collect();
    let (mut needed, mut visited) = (FxHashSet::default(), FxHashSet::default());
    let mut pending: Vec<&str> = graph.outputs.iter().map(|output| &output.name[..]).collect();
    while let Some(name) = pending.pop() {
        if !name.is_empty()
            && needed.insert(name.to_owned())
            && let Some(&number) = producers.get(name).filter(|&&number| visited.insert(number))
        {
            pending.extend(reads(&graph.nodes[number]));
        }
    }
    needed
}

/// The names of a graph's own values.
fn definitions(graph: &proto::Graph) -> impl Iterator<Item = &str> {
    let stored = graph.initializers.iter().map(|tensor| &tensor.name);
    let computed = graph.nodes.iter().flat_map(|node| &node.outputs);
    let all = graph.inputs.iter().map(|input| &input.name).chain(stored).chain(computed);
    all.map(String::as_str).filter(|name| !name.is_empty())
}
