//! Writes a graph as an ONNX model of standard operators.
//!
//! Every node is translated, in order, and what no output needs is then dropped. So a [pattern](patterns) such as a softmax
//! can be written as one operator without any care for the nodes inside it. [`file`] has the messages, [`elementwise`] and
//! [`tensor_ops`] the primitives, and [`control`] the branches and loops.

mod control;
mod elementwise;
mod file;
mod patterns;
mod tensor_ops;

use std::path::Path;

use fusegraph_codegen::cuda::Operation;
use rustc_hash::FxHashMap;

use self::file::{Attribute, Body, Operator, Value};
use crate::error::{Result, bail, ensure};
use crate::graph::{Dag, Graph, NodeId, Op, ScanId};
use crate::tensor::{DType, Dim, DimForm, Number, Shape, Tensor};

/// With more bytes of weights than this, they go into a file of their own. A protobuf message is limited to twice as many.
const MAX_INLINE_BYTES: usize = 1 << 30;

impl Graph {
    /// Writes the graph as an ONNX model of opset 21, with its named sizes. Weights of more than 1 GiB go into a second
    /// file, whose name has `.data` added.
    ///
    /// A graph with states must be [frozen](Self::freeze) first. Custom ops, collectives, and the imported operators `Unique`
    /// and `NonMaxSuppression` are refused. The model does not check what the graph requires of its sizes.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.onnx");
    /// let graph = Graph::new();
    /// graph.output("y", graph.input("x", DType::F32, (graph.dim("batch"), 10)).softmax(-1));
    /// graph.save_onnx(&path)?;
    /// assert_eq!(Graph::from_onnx(&path)?.outputs(), graph.outputs());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save_onnx(&self, path: impl AsRef<Path>) -> Result<()> {
        let (main, weights) = translate(self)?;
        file::write(path.as_ref(), &main, &weights, MAX_INLINE_BYTES)
    }
}

fn translate(graph: &Graph) -> Result<(Body, Vec<(String, Tensor)>)> {
    graph.check()?;
    let dag = graph.store().dag.clone();
    ensure!(!dag.outputs.is_empty(), Graph, "the graph has no outputs: declare one with `Graph::output`");
    if let Some(state) = dag.states.first() {
        let name = &dag.inputs[state.input].name;
        bail!(
            Unsupported,
            "writing the state {name:?} to ONNX: `Graph::freeze` makes constants of trained parameters"
        );
    }
    let is_port = |name: &str| {
        dag.inputs.iter().map(|it| &it.name).chain(dag.outputs.iter().map(|it| &it.0)).any(|it| **it == *name)
    };
    let (names, mut prefix) = (graph.names(), "_".to_owned());
    while names.iter().any(|name| name.starts_with(&prefix)) {
        prefix.push('_');
    }
    let weight_names = names
        .into_iter()
        .rev()
        .filter(|name| !is_port(name))
        .filter_map(|name| Some((graph.find(&name)?, name)));
    let mut writer = Writer { prefix, weight_names: weight_names.collect(), ..Writer::default() };

    let mut main = Body::default();
    for port in &dag.inputs {
        main.inputs.push(Value {
            name: port.name.to_string(),
            dtype: port.dtype,
            shape: Some(port.shape.clone()),
        });
        writer.learn_sizes(&port.name, &port.shape);
    }
    let inputs =
        Vec::from_iter(dag.inputs.iter().map(|port| writer.cast(&port.name, port.dtype, held(port.dtype))));
    for ((name, id), value) in dag.outputs.iter().zip(writer.body(&dag, &inputs)?) {
        let (dtype, shape) = (dag[*id].dtype, Some(dag[*id].shape.clone()));
        match dag.inputs.iter().position(|port| port.name == *name) {
            Some(input) => ensure!(
                dag[*id].op == Op::Input(input),
                Graph,
                "an input and an output are both named {name:?}"
            ),
            None => {
                let value = writer.cast(&value, held(dtype), dtype);
                writer.push("Identity", &[&value], vec![name.to_string()], []);
            }
        }
        main.outputs.push(Value { name: name.to_string(), dtype, shape });
    }
    main.operators = writer.frame.operators.remove(&None).unwrap_or_default();
    let mut used = Default::default();
    main.prune(&mut used);
    writer.weights.retain(|(name, _)| used.contains(name));
    Ok((main, writer.weights))
}

/// The type that values are computed in. Runtimes have few operators for the others.
fn held(dtype: DType) -> DType {
    match dtype {
        DType::U8 | DType::I8 | DType::U16 | DType::I16 => DType::I32,
        DType::U32 | DType::U64 => DType::I64,
        DType::BF16 => DType::F32,
        other => other,
    }
}

/// Its methods add operators and return the names of their results.
#[derive(Default)]
struct Writer {
    /// Of the names that it makes up.
    prefix: String,
    count: usize,
    weight_names: FxHashMap<NodeId, String>,
    weights: Vec<(String, Tensor)>,
    small_constants: FxHashMap<(DType, Vec<usize>, Vec<u8>), String>,
    frame: Frame,
}

/// The main graph, or the body of a host op.
#[derive(Default)]
struct Frame {
    /// Those outside any scan, and those of each scan whose body is under way.
    operators: FxHashMap<Option<ScanId>, Vec<Operator>>,
    scope: Option<ScanId>,
    /// Each as a vector of one element.
    sizes: FxHashMap<Dim, String>,
}

/// A graph, with the name of each node's value so far.
struct Source<'d> {
    dag: &'d Dag,
    names: FxHashMap<NodeId, String>,
}

impl Source<'_> {
    fn operand(&self, id: NodeId, number: usize) -> &str {
        &self.names[&self.dag[id].operands[number]]
    }
}

impl Writer {
    /// Translates a graph on these inputs, and gives its outputs.
    fn body(&mut self, dag: &Dag, inputs: &[String]) -> Result<Vec<String>> {
        let (mut source, needed) =
            (Source { dag, names: FxHashMap::default() }, dag.needed(0, &dag.output_ids(), &[]));
        let mut weight_names = std::mem::take(&mut self.weight_names);
        for &id in &needed {
            let node = &dag[id];
            self.frame.scope = node.scope();
            let name = match &node.op {
                &Op::Input(input) => Ok(inputs[input].clone()),
                Op::Constant(constant) => {
                    let name = weight_names.remove(&id).unwrap_or_else(|| self.fresh());
                    self.weights.push((name.clone(), constant.0.clone()));
                    Ok(self.cast(&name, node.dtype, held(node.dtype)))
                }
                Op::Result(_) => continue,
                op if op.has_results() => {
                    let results = dag.users(id).filter(|user| needed.contains(user));
                    let results = results.filter_map(|user| {
                        if let Op::Result(number) = dag[user].op { Some((user, number)) } else { None }
                    });
                    let results = Vec::from_iter(results);
                    self.with_results(&mut source, id, &results).map(|()| String::new())
                }
                _ => self.pattern(&source, id).transpose().unwrap_or_else(|| self.primitive(&source, id)),
            };
            source.names.insert(
                id,
                name.map_err(|error| node.origins.iter().take(1).fold(error, |error, it| it.blame(error)))?,
            );
        }
        self.frame.scope = None;
        Ok(dag.outputs.iter().map(|(_, id)| source.names[id].clone()).collect())
    }

    fn fresh(&mut self) -> String {
        self.count += 1;
        format!("{}{}", self.prefix, self.count)
    }

    fn push(
        &mut self,
        kind: &str,
        inputs: &[&str],
        outputs: Vec<String>,
        attributes: impl Into<Vec<(&'static str, Attribute)>>,
    ) {
        let inputs = inputs.iter().map(|&name| name.to_owned()).collect();
        let operator = Operator { kind: kind.into(), inputs, outputs, attributes: attributes.into() };
        self.frame.operators.entry(self.frame.scope).or_default().push(operator);
    }

    fn op(&mut self, kind: &str, inputs: &[&str]) -> String {
        self.op_with(kind, inputs, [])
    }

    fn op_with(
        &mut self,
        kind: &str,
        inputs: &[&str],
        attributes: impl Into<Vec<(&'static str, Attribute)>>,
    ) -> String {
        let name = self.fresh();
        self.push(kind, inputs, vec![name.clone()], attributes);
        name
    }

    fn cast(&mut self, value: &str, from: DType, to: DType) -> String {
        if from == to {
            value.to_owned()
        } else {
            self.op_with("Cast", &[value], [("to", Attribute::Type(to))])
        }
    }

    fn constant(
        &mut self,
        dtype: DType,
        shape: &[usize],
        numbers: impl IntoIterator<Item = Number>,
    ) -> String {
        let tensor = Tensor::from_numbers(dtype, shape, numbers).expect("a few numbers fit in memory");
        let key = (dtype, shape.to_vec(), tensor.bytes().expect("it is on the host").to_vec());
        if !self.small_constants.contains_key(&key) {
            let name = self.fresh();
            self.weights.push((name.clone(), tensor));
            self.small_constants.insert(key.clone(), name);
        }
        self.small_constants[&key].clone()
    }

    fn scalar(&mut self, dtype: DType, number: i64) -> String {
        self.constant(dtype, &[], [Number::Integer(number.into())])
    }

    fn integers(&mut self, integers: impl IntoIterator<Item = i64>) -> String {
        let numbers = Vec::from_iter(integers.into_iter().map(|integer| Number::Integer(integer.into())));
        self.constant(DType::I64, &[numbers.len()], numbers)
    }

    /// Takes each named size of `shape` that has no value yet from `value`.
    fn learn_sizes(&mut self, value: &str, shape: &Shape) {
        for (axis, &size) in (0..).zip(shape.iter()) {
            if matches!(size.form(), DimForm::Name(_)) && !self.frame.sizes.contains_key(&size) {
                let name = self.op_with(
                    "Shape",
                    &[value],
                    [("start", Attribute::Integer(axis)), ("end", Attribute::Integer(axis + 1))],
                );
                self.frame.sizes.insert(size, name);
            }
        }
    }

    /// A size as a vector of one element. It is computed outside any scan.
    fn size(&mut self, size: Dim) -> Result<String> {
        if let Some(name) = self.frame.sizes.get(&size) {
            return Ok(name.clone());
        }
        let (operation, a, b) = match size.form() {
            DimForm::Known(value) => return Ok(self.integers([value])),
            DimForm::Binary(operation, a, b) => (operation, self.size(a)?, self.size(b)?),
            _ => bail!(Graph, "the size {size} is in no input's shape"),
        };
        let scope = self.frame.scope.take();
        let name = match operation {
            Operation::Sum => self.op("Add", &[&a, &b]),
            Operation::Product => self.op("Mul", &[&a, &b]),
            Operation::Min => self.op("Min", &[&a, &b]),
            Operation::Max => self.op("Max", &[&a, &b]),
            // `Mod` has the divisor's sign, so this rounds down.
            Operation::Quotient => {
                let remainder = self.op("Mod", &[&a, &b]);
                let multiple = self.op("Sub", &[&a, &remainder]);
                self.op("Div", &[&multiple, &b])
            }
        };
        self.frame.scope = scope;
        self.frame.sizes.insert(size, name.clone());
        Ok(name)
    }

    fn scalar_size(&mut self, size: Dim) -> Result<String> {
        match size.known() {
            Some(size) => Ok(self.scalar(DType::I64, size)),
            None => self.size(size).map(|vector| self.op("Squeeze", &[&vector])),
        }
    }

    fn sizes(&mut self, sizes: &[Dim]) -> Result<String> {
        if let Some(known) = sizes.iter().map(|size| size.known()).collect::<Option<Vec<_>>>() {
            return Ok(self.integers(known));
        }
        let parts = sizes.iter().map(|&size| self.size(size)).collect::<Result<Vec<_>>>()?;
        Ok(self.op_with("Concat", &borrowed(&parts), [axis(0)]))
    }
}

fn axis(axis: usize) -> (&'static str, Attribute) {
    ("axis", Attribute::Integer(axis as i64))
}

fn borrowed(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_weights_go_into_a_second_file() {
        let (graph, folder) = (Graph::new(), tempfile::tempdir().unwrap());
        let weights = [3, 5].map(|step| Tensor::from_fn([2000], |at| (step * at[0]) as f32).unwrap());
        graph.output("y", graph.input("x", DType::F32, ()) * &weights[0] - &weights[1]);
        let ((main, weights), path) = (translate(&graph).unwrap(), folder.path().join("model.onnx"));
        file::write(&path, &main, &weights, 0).unwrap();
        assert!(path.metadata().unwrap().len() < 1000);
        let y = Graph::from_onnx(&path)
            .unwrap()
            .run([("x", 2.0)])
            .unwrap()
            .get("y")
            .unwrap()
            .to_vec::<f32>()
            .unwrap();
        assert!(y.into_iter().eq((0..2000).map(|at| at as f32)));
    }
}
