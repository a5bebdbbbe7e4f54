//! Grows a random graph: sizes, inputs with their data, and the choice of operands.

use std::collections::HashMap;

use fastrand::Rng;
use fusegraph::{DType, Device, Dim, Graph, Node, Options, Precision, Tensor};

use crate::bounds::{Bounds, Format};
use crate::ops::{OPS, Op};

/// How many times each program runs, each with other values of the named sizes.
pub const RUNS: usize = 3;

/// The most elements of a value, in most graphs and in the few large ones.
const MAX_ELEMENTS: [usize; 2] = [40_000, 400_000];
const MAX_RANK: usize = 5;
/// The largest magnitude of a value, which `f16` holds.
const MAX_MAGNITUDE: f64 = 30_000.0;
/// The largest error of a value. Most elements are about 1, so more could hide a fault.
const MAX_ERROR: f64 = 0.05;

const SMALL_SIZES: [usize; 8] = [1, 2, 2, 3, 3, 4, 5, 7];
/// Primes, and sizes at the edges of vectors and tiles.
const AWKWARD_SIZES: [usize; 18] = [8, 9, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 97, 128, 129, 257];
/// Sizes at which work is split among threads, blocks and panels.
const LARGE_SIZES: [usize; 7] = [192, 300, 512, 1031, 2048, 4099, 70_001];

const TYPES: [DType; 13] = {
    use DType::*;
    [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64]
};

#[derive(Clone, Copy)]
pub struct Value<'g> {
    pub node: Node<'g>,
    pub bounds: Bounds,
}

impl<'g> Value<'g> {
    /// A node that has only elements of this value, and zeros.
    pub fn moved(self, node: Node<'g>) -> Self {
        Self { node, ..self }
    }

    pub fn is_float(self) -> bool {
        self.node.dtype().is_float()
    }
}

pub struct Generator<'g> {
    pub graph: &'g Graph,
    pub random: Rng,
    pub precision: Precision,
    pub winograd: bool,
    /// Whether data may hold NaN and infinity.
    pub special: bool,
    /// The values that the next op can use, oldest first.
    pub pool: Vec<Value<'g>>,
    /// Each input's name, and its data for each run.
    pub inputs: Vec<(String, [Tensor; RUNS])>,
    /// The ops of this graph, each as often as it is to be tried. With some left out and others
    /// favoured, rare ops meet far more often than in an even mix.
    ops: Vec<Op>,
    /// Sizes that this graph uses often, since equal sizes let axes be mistaken for one another.
    favourites: Vec<Dim>,
    is_large: bool,
    names: [Dim; 2],
    sizes: HashMap<Dim, [usize; RUNS]>,
}

impl<'g> Generator<'g> {
    pub fn new(graph: &'g Graph, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let narrow = [Precision::TF32, Precision::F16, Precision::BF16].get(random.usize(..16));
        let share = |(weight, op): (usize, Op)| vec![op; 1 + weight * [0, 0, 4, 4, 30][random.usize(..5)]];
        let ops = OPS.into_iter().flat_map(share).collect();
        let mut generator = Self {
            ops,
            favourites: Vec::new(),
            graph,
            precision: narrow.copied().unwrap_or_default(),
            winograd: random.u8(..4) == 0,
            special: random.u8(..5) == 0,
            is_large: random.u8(..20) == 0,
            random,
            pool: Vec::new(),
            inputs: Vec::new(),
            names: ["m", "n"].map(|name| graph.dim(name)),
            sizes: HashMap::new(),
        };
        // An input with no elements gives the named sizes their values.
        let shapes = [(); RUNS].map(|()| [0, generator.size(), generator.size()]);
        graph.input("sizes", DType::U8, (0, generator.names[0], generator.names[1]));
        let data = shapes.map(|shape| Tensor::from_vec(Vec::<u8>::new(), shape).unwrap());
        generator.inputs.push(("sizes".into(), data));
        if generator.random.bool() {
            generator.favourites = generator.shape(2);
        }
        generator
    }

    /// Adds `count` values, each made by a random op.
    pub fn grow(&mut self, count: usize) {
        let wanted = self.pool.len() + count;
        while self.pool.len() < wanted {
            let made = if self.pool.is_empty() || self.one_in(20) {
                let (dtype, rank) = (self.dtype(), self.pick(&[0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4]));
                let shape = self.shape(rank);
                self.leaf(dtype, &shape)
            } else {
                let (op, operand) = (self.ops[self.random.usize(..self.ops.len())], self.recent());
                op(self, operand)
            };
            let admitted = made.and_then(|value| self.admit(value));
            self.pool.extend(admitted);
        }
    }

    /// `value`, if it is small enough to run quickly and sharp enough to show a fault.
    fn admit(&mut self, value: Value<'g>) -> Option<Value<'g>> {
        let is_sharp = value.bounds.magnitude <= MAX_MAGNITUDE && value.bounds.error <= MAX_ERROR;
        (is_sharp && self.is_small(&value.node.shape())).then_some(value)
    }

    fn is_small(&mut self, shape: &[Dim]) -> bool {
        shape.len() <= MAX_RANK && self.volume(shape) <= MAX_ELEMENTS[usize::from(self.is_large)]
    }

    /// The most elements that a shape has in any run, with its empty axes counted as 1.
    pub fn volume(&mut self, shape: &[Dim]) -> usize {
        let sizes: Vec<_> = shape.iter().map(|&dim| self.sizes(dim)).collect();
        let volume = |run: usize| sizes.iter().map(|size| size[run].max(1)).fold(1, usize::saturating_mul);
        (0..RUNS).map(volume).fold(0, usize::max)
    }

    /// The result of an op, whose `bounds` leave out its rounding.
    pub fn result(&self, node: Node<'g>, bounds: Bounds) -> Value<'g> {
        let is_float = node.dtype().is_float();
        Value { node, bounds: if is_float { bounds.rounded(self.format(node)) } else { Bounds::INTEGER } }
    }

    pub fn format(&self, node: Node<'g>) -> Format {
        Format::of(node.dtype(), self.precision)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.random.usize(..odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    pub fn dtype(&mut self) -> DType {
        if self.one_in(3) { self.pick(&TYPES) } else { DType::F32 }
    }

    pub fn size(&mut self) -> usize {
        match self.random.u8(..60) {
            0 => 0,
            1..10 if self.is_large => self.pick(&LARGE_SIZES),
            1..22 => self.pick(&AWKWARD_SIZES),
            _ => self.pick(&SMALL_SIZES),
        }
    }

    pub fn dim(&mut self) -> Dim {
        match self.random.choice(&self.favourites).copied() {
            Some(favourite) if !self.one_in(4) => favourite,
            _ if self.one_in(5) => self.names[self.random.usize(..2)],
            _ => self.size().into(),
        }
    }

    pub fn shape(&mut self, rank: usize) -> Vec<Dim> {
        (0..rank).map(|_| self.dim()).collect()
    }

    pub fn axis(&mut self, value: Value<'g>) -> Option<isize> {
        self.random.choice(0..value.node.rank() as isize)
    }

    /// What a size is in each run.
    fn sizes(&mut self, dim: Dim) -> [usize; RUNS] {
        *self.sizes.entry(dim).or_insert_with(|| {
            let graph = Graph::new();
            graph.input("sizes", DType::U8, (0, self.names[0], self.names[1]));
            graph.output("size", dim);
            let program = graph.compile(&Device::reference(), Options::new()).unwrap();
            let run = |data| program.run([("sizes", data)])?.get("size")?.item::<i64>();
            self.inputs[0].1.each_ref().map(|data| run(data).unwrap() as usize)
        })
    }

    pub fn least(&mut self, dim: Dim) -> usize {
        self.sizes(dim).into_iter().fold(usize::MAX, usize::min)
    }

    pub fn most(&mut self, dim: Dim) -> usize {
        self.sizes(dim).into_iter().fold(0, usize::max)
    }

    /// A value from the pool: mostly the last, so that chains are long.
    pub fn recent(&mut self) -> Value<'g> {
        let first = if self.one_in(4) { 0 } else { self.pool.len() - 1 };
        let number = self.random.usize(first..self.pool.len());
        self.limited(self.pool[number], 60.0)
    }

    /// `value`, brought down to a few units if it can be larger than `limit`.
    pub fn limited(&mut self, value: Value<'g>, limit: f64) -> Value<'g> {
        let Value { node, bounds } = value;
        if bounds.magnitude <= limit {
            return value;
        }
        // A remainder keeps more of what went before, but it has steps.
        let node = if bounds.is_exact() && !self.one_in(4) { node % 3 } else { node.clamp(-3, 3) };
        Value { node, bounds: Bounds { magnitude: 3.0, grain: bounds.grain.min(1.0), ..bounds } }
    }

    /// A new input or constant.
    pub fn leaf(&mut self, dtype: DType, shape: &[Dim]) -> Option<Value<'g>> {
        let is_constant = !self.pool.is_empty() && self.random.bool();
        self.leaf_with(dtype, shape, self.special, is_constant)
    }

    /// A new leaf with finite elements, which is mostly a constant.
    pub fn weight(&mut self, dtype: DType, shape: &[Dim]) -> Option<Value<'g>> {
        let is_constant = !self.one_in(4);
        self.leaf_with(dtype, shape, false, is_constant)
    }

    fn leaf_with(
        &mut self,
        dtype: DType,
        shape: &[Dim],
        special: bool,
        is_constant: bool,
    ) -> Option<Value<'g>> {
        self.is_small(shape).then_some(())?;
        let (magnitude, grain) = self.pick(&[(1.0, 1.0), (2.0, 1.0), (4.0, 1.0), (1.0, 0.25), (3.0, 0.125)]);
        let bounds = Bounds { magnitude, grain, error: 0.0, special: special && self.random.bool() };
        let sizes: Vec<_> = shape.iter().map(|&dim| self.sizes(dim)).collect();
        let mut data =
            |run: usize| self.data(dtype, &Vec::from_iter(sizes.iter().map(|size| size[run])), bounds);
        let data: [Tensor; RUNS] = std::array::from_fn(&mut data);
        let is_fixed = shape.iter().all(|dim| dim.known().is_some());
        let node = if is_fixed && is_constant {
            self.graph.constant(&data[0])
        } else {
            let name = format!("input {}", self.inputs.len());
            self.inputs.push((name.clone(), data));
            self.graph.input(&name, dtype, shape)
        };
        Some(self.result(node, bounds))
    }

    fn data(&mut self, dtype: DType, shape: &[usize], bounds: Bounds) -> Tensor {
        let count = shape.iter().product();
        let wide = if dtype.is_float() {
            let steps = (bounds.magnitude / bounds.grain) as i32;
            let float = |_| match bounds.special && self.one_in(count / 2 + 2) {
                true => self.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]),
                false => f64::from(self.random.i32(-steps..=steps)) * bounds.grain,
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

    /// A value that broadcasts to `shape`: mostly an earlier one, so that the graph has diamonds.
    pub fn operand(&mut self, dtype: DType, shape: &[Dim]) -> Option<Value<'g>> {
        let fits = |value: &Value<'g>| value.node.dtype() == dtype && broadcasts(&value.node.shape(), shape);
        let fitting: Vec<_> = self.pool.iter().copied().filter(fits).collect();
        match self.random.u8(..10) {
            0..3 if !fitting.is_empty() => {
                let value = self.pick(&fitting);
                Some(self.limited(value, 60.0))
            }
            3 | 4 => {
                let value = self.recent();
                self.adapted(value, dtype, shape)
            }
            5 => {
                let node =
                    self.graph.full(dtype, (), self.random.u8(..if dtype == DType::Bool { 2 } else { 4 }));
                Some(self.result(node, Bounds::whole(3.0)))
            }
            6 | 7 => {
                let kept = self.random.usize(..=shape.len());
                let narrow = |&dim: &Dim| if self.random.bool() { dim } else { 1.into() };
                let shape: Vec<_> = shape[kept..].iter().map(narrow).collect();
                self.leaf(dtype, &shape)
            }
            _ => self.leaf(dtype, shape),
        }
    }

    /// An earlier value that `value` broadcasts to, as a row's sum does to the row.
    pub fn larger(&mut self, value: Value<'g>) -> Option<Value<'g>> {
        let fits = |other: &Value<'g>| {
            other.node.dtype() == value.node.dtype() && broadcasts(&value.node.shape(), &other.node.shape())
        };
        let found = self.random.choice(Vec::from_iter(self.pool.iter().copied().filter(fits)))?;
        Some(self.limited(found, 60.0))
    }

    /// As [`Self::operand`], but of exactly `shape`.
    pub fn full_operand(&mut self, dtype: DType, shape: &[Dim]) -> Option<Value<'g>> {
        let value = if self.random.bool() { self.leaf(dtype, shape)? } else { self.operand(dtype, shape)? };
        self.admit(value.moved(value.node.expand(shape)))
    }

    /// `value` cast, and then cropped or padded until it broadcasts to `shape`.
    pub fn adapted(&mut self, value: Value<'g>, dtype: DType, shape: &[Dim]) -> Option<Value<'g>> {
        let value = self.cast(value, dtype)?;
        let mut node = value.node;
        while node.rank() > shape.len() {
            node = if node.rank() > 1 { node.flatten(-2) } else { resized(node, 0, 1.into()).squeeze(0) };
        }
        for (axis, &size) in (1..=node.rank() as isize).zip(shape.iter().rev()) {
            if node.dim(-axis) != 1.into() {
                node = resized(node, -axis, size);
            }
        }
        Some(value.moved(node))
    }

    pub fn cast(&mut self, value: Value<'g>, dtype: DType) -> Option<Value<'g>> {
        let node = value.node.cast(dtype);
        match (value.is_float(), dtype.is_float()) {
            (true, true) => Some(self.result(node, value.bounds)),
            (false, true) => Some(self.result(node.clamp(-5, 5), Bounds::whole(5.0))),
            (_, false) => value.bounds.is_exact().then(|| self.result(node, Bounds::INTEGER)),
        }
    }
}

fn broadcasts(from: &[Dim], to: &[Dim]) -> bool {
    from.len() <= to.len()
        && from.iter().rev().zip(to.iter().rev()).all(|(from, to)| from == to || *from == 1.into())
}

/// `node` cropped or padded with zeros at the end of an axis.
fn resized(node: Node<'_>, axis: isize, size: Dim) -> Node<'_> {
    node.pad(axis, 0, size - node.dim(axis), 0)
}
