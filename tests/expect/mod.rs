//! Builds a graph with its inputs and its right answers side by side, and runs it on every device and from a saved program.

use std::cell::RefCell;

use fusegraph::{DType, Device, Element, Graph, Inputs, Node, Options, Program, Tensor};

/// Of an element's own size, plus that of the largest finite one.
const TOLERANCE: f64 = 1e-5;

pub struct Case {
    pub graph: Graph,
    inputs: RefCell<Vec<(String, Tensor)>>,
    answers: RefCell<Vec<(String, Tensor)>>,
}

pub fn tensor<T: Element>(shape: &[usize], values: impl Into<Vec<T>>) -> Tensor {
    Tensor::from_vec(values.into(), shape).unwrap()
}

impl Case {
    pub fn new(graph: Graph) -> Self {
        Self { graph, inputs: RefCell::default(), answers: RefCell::default() }
    }

    /// The input `name`, declared if it is new, which the runs are given `value` for.
    pub fn give(&self, name: &str, value: Tensor) -> Node<'_> {
        if self.graph.inputs().iter().all(|port| port.name() != name) {
            _ = self.graph.input(name, value.dtype(), value.shape());
        }
        self.inputs.borrow_mut().push((name.to_owned(), value));
        self.graph.node(name)
    }

    /// A new input of `F32`.
    pub fn input(&self, shape: &[usize], values: impl Into<Vec<f32>>) -> Node<'_> {
        let name = format!("input {}", self.inputs.borrow().len());
        self.give(&name, tensor(shape, values))
    }

    /// Makes `node` an output that must have this shape and these values.
    #[track_caller]
    pub fn expect<T: Element>(&self, node: Node<'_>, shape: &[usize], values: impl Into<Vec<T>>) {
        let name = format!("answer {} ({})", self.answers.borrow().len(), std::panic::Location::caller());
        self.graph.output(&name, node);
        self.answers.borrow_mut().push((name, tensor(shape, values)));
    }

    pub fn run(&self) {
        let floats = |tensor: &Tensor| tensor.cast(DType::F64).unwrap().to_vec::<f64>().unwrap();
        let devices = Device::list().into_iter().chain([Device::reference()]);
        let mut programs: Vec<_> =
            devices.map(|it| self.graph.compile(&it, Options::new()).unwrap()).collect();
        programs.push(Program::load_bytes(programs[0].to_bytes().unwrap(), &Device::cpu()).unwrap());
        for program in programs {
            let device = program.device();
            let inputs = self.inputs.borrow();
            let outputs =
                program.run(Inputs::from_iter(inputs.iter().map(|(name, value)| (&name[..], value))));
            let outputs = outputs.unwrap();
            for (name, answer) in self.answers.borrow().iter() {
                let output = outputs.get(name).unwrap();
                assert_eq!(output.shape(), answer.shape(), "{name} on {device}");
                let (got, want) = (floats(output), floats(answer));
                let largest =
                    want.iter().filter(|x| x.is_finite()).fold(0.0, |largest, x| x.abs().max(largest));
                let tolerance = if answer.dtype().is_float() { TOLERANCE } else { 0.0 };
                for (index, (got, want)) in got.into_iter().zip(want).enumerate() {
                    let is_close =
                        want.is_finite() && (got - want).abs() <= tolerance * (want.abs() + largest);
                    let agrees = is_close || got == want || (got.is_nan() && want.is_nan());
                    assert!(agrees, "{name} on {device}: element {index} is {got}, not {want}");
                }
            }
        }
    }
}

/// Runs what `build` adds to an empty graph.
pub fn check(build: impl FnOnce(&Case)) {
    let case = Case::new(Graph::new());
    build(&case);
    case.run();
}
