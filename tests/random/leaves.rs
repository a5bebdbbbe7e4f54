//! The leaves of a random graph: inputs, constants and states, with their data.

use fusegraph::{DType, Dim, Node, Tensor};

use crate::bounds::Bounds;
use crate::generator::{Generator, RUNS, Value};
use crate::slope::Slope;

pub struct State<'g> {
    pub name: String,
    pub value: Value<'g>,
    /// What each run starts from, unless the run before has left a value within the state's bounds.
    pub data: [Tensor; RUNS],
    /// The bounds of its new value, if it is assigned one.
    pub next: Option<Bounds>,
}

/// What a leaf is, if its shape is fixed. Otherwise it is an input.
#[derive(Clone, Copy)]
enum Kind {
    Input,
    Constant,
    State,
}

impl<'g> Generator<'g> {
    /// A new leaf of any kind.
    pub fn leaf(&mut self, dtype: DType, shape: &[Dim]) -> Option<Value<'g>> {
        let kinds = [Kind::State, Kind::Input, Kind::Input, Kind::Input, Kind::Constant, Kind::Constant];
        let kind = self.pick(&kinds[..if self.pool.is_empty() { 4 } else { 6 }]);
        self.leaf_with(dtype, shape, self.special, kind)
    }

    /// A new leaf with finite elements, which is mostly a constant.
    pub fn weight(&mut self, dtype: DType, shape: &[Dim]) -> Option<Value<'g>> {
        let kind = if self.one_in(4) { self.pick(&[Kind::Input, Kind::State]) } else { Kind::Constant };
        self.leaf_with(dtype, shape, false, kind)
    }

    /// A new constant of `F32` like a learnt weight, whose elements use all their bits.
    pub fn learnt(&mut self, shape: &[Dim]) -> Option<Value<'g>> {
        self.is_small(shape).then_some(())?;
        let sizes = Vec::from_iter(shape.iter().map(|&dim| self.sizes(dim)[0]));
        let bounds = Bounds { magnitude: 0.125, grain: 2_f64.powi(-26), error: 0.0, special: false };
        let element = |_| self.random.i32(-(1 << 23)..1 << 23) as f32 * bounds.grain as f32;
        let data = Tensor::from_vec((0..sizes.iter().product()).map(element).collect(), sizes).unwrap();
        Some(Value { node: self.graph.constant(data), bounds, slope: Slope::FLAT })
    }

    /// A new state, whose shape must be fixed.
    pub fn state(&mut self, dtype: DType, shape: &[Dim]) -> Option<Value<'g>> {
        self.leaf_with(dtype, shape, self.special, Kind::State)
    }

    fn leaf_with(&mut self, dtype: DType, shape: &[Dim], special: bool, kind: Kind) -> Option<Value<'g>> {
        self.is_small(shape).then_some(())?;
        let (magnitude, grain) = self.pick(&[(1.0, 1.0), (2.0, 1.0), (4.0, 1.0), (1.0, 0.25), (3.0, 0.125)]);
        let bounds = Bounds { magnitude, grain, error: 0.0, special: special && self.random.bool() };
        let sizes: Vec<_> = shape.iter().map(|&dim| self.sizes(dim)).collect();
        let mut data = |run: usize| self.data(dtype, &Vec::from_iter(sizes.iter().map(|it| it[run])), bounds);
        let name = |kind: &str, number: usize| format!("{kind} {number}");

        let is_fixed = shape.iter().all(|dim| dim.known().is_some());
        Some(match if is_fixed { kind } else { Kind::Input } {
            Kind::Constant => {
                let data = data(0);
                self.variable(self.graph.constant(data), bounds)
            }
            Kind::Input => {
                let (data, name) = (std::array::from_fn(data), name("input", self.inputs.len()));
                let node = self.graph.input(&name, dtype, shape);
                self.inputs.push((name, data));
                self.variable(node, bounds)
            }
            Kind::State => {
                let (data, name): ([_; RUNS], _) =
                    (std::array::from_fn(data), name("state", self.states.len()));
                let value = self.variable(self.graph.state(&name, &data[0]), bounds);
                self.states.push(State { name, value, data, next: None });
                value
            }
        })
    }

    /// A leaf as a value, which gradients may be taken by.
    fn variable(&mut self, node: Node<'g>, bounds: Bounds) -> Value<'g> {
        let is_variable = node.dtype().is_float() && self.leaves.len() < u64::BITS as usize;
        let value = self.result(
            node,
            bounds,
            if is_variable { Slope::of_leaf(self.leaves.len()) } else { Slope::FLAT },
        );
        self.leaves.extend(is_variable.then_some(value));
        value
    }

    fn data(&mut self, dtype: DType, shape: &[usize], bounds: Bounds) -> Tensor {
        let count = shape.iter().product();
        let wide = if dtype.is_float() {
            let steps = (bounds.magnitude / bounds.grain) as i32;
            let float = |_| match bounds.special && self.one_in(count / 2 + 2) {
                true => self.pick(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]),
                false => self.random.i32(-steps..=steps) as f32 * bounds.grain as f32,
            };
            Tensor::from_vec((0..count).map(float).collect(), shape)
        } else {
            let lowest = i64::MIN >> (64 - 8 * dtype.size());
            let integer = |_| match self.random.u8(..10) {
                _ if dtype == DType::Bool => self.random.i64(0..2),
                0 => self.pick(&[lowest, !lowest, -1]),
                1 => self.random.i64(..),
                2..5 => self.random.i64(-300..300),
                _ => self.random.i64(-3..9),
            };
            Tensor::from_vec((0..count).map(integer).collect(), shape)
        };
        wide.unwrap().cast(dtype).unwrap()
    }
}
