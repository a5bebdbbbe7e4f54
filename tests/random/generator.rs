//! Grows a random graph: its sizes, its ops and their operands.

use std::collections::HashMap;

use fastrand::Rng;
use fusegraph::{DType, Device, Dim, Graph, Node, Options, Precision, Tensor};

use crate::bounds::{Bounds, Format};
use crate::leaves::State;
use crate::ops::{self, OPS, Op};
use crate::slope::Slope;

/// How many times each program runs, each with other values of the named sizes.
pub const RUNS: usize = 3;

/// The most elements of a value, in most graphs and in the few large ones.
const MAX_ELEMENTS: [usize; 2] = [40_000, 400_000];
const MAX_RANK: usize = 5;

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
    pub slope: Slope,
}

impl<'g> Value<'g> {
    /// A node that has only zeros and elements of this value, each once at most.
    pub fn moved(self, node: Node<'g>) -> Self {
        Self { node, ..self }
    }

    /// As [`Self::moved`], with each element up to `count` times.
    pub fn repeated(self, node: Node<'g>, count: usize) -> Self {
        Self { node, slope: self.slope.repeated(count), ..self }
    }

    pub fn is_float(self) -> bool {
        self.node.dtype().is_float()
    }
}

pub struct Generator<'g> {
    pub graph: &'g Graph,
    pub random: Rng,
    pub precision: Precision,
    /// Whether its convs lean to the shapes and weights that suit Winograd's algorithm.
    pub winograd: bool,
    /// Whether data may hold NaN and infinity.
    pub special: bool,
    /// The values that the next op can use, oldest first.
    pub pool: Vec<Value<'g>>,
    /// Each input's name, and its data for each run.
    pub inputs: Vec<(String, [Tensor; RUNS])>,
    pub states: Vec<State<'g>>,
    /// The inputs, states and constants that gradients are taken by.
    pub leaves: Vec<Value<'g>>,
    /// The values to compare.
    pub outputs: Vec<Value<'g>>,
    /// How many scans the next op is inside.
    pub open_scans: usize,
    /// How many branches it is inside.
    pub open_bodies: usize,
    /// Whether the graph ends in a gradient, so that every value must have one with bounds.
    is_trained: bool,
    /// The type of most values.
    usual_type: DType,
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
        let narrow = [Precision::TF32, Precision::F16, Precision::BF16].get(random.usize(..12));
        let share = |(weight, op): (usize, Op)| vec![op; 1 + weight * [0, 0, 4, 4, 30][random.usize(..5)]];
        let ops = OPS.into_iter().flat_map(share).collect();
        let is_trained = random.u8(..4) == 0;
        let usual_type = [DType::F16, DType::BF16].get(random.usize(..16)).copied().unwrap_or(DType::F32);
        let mut generator = Self {
            is_trained,
            usual_type,
            states: Vec::new(),
            leaves: Vec::new(),
            outputs: Vec::new(),
            open_scans: 0,
            open_bodies: 0,
            ops,
            favourites: Vec::new(),
            graph,
            precision: narrow.copied().unwrap_or_default(),
            winograd: random.u8(..4) == 0,
            special: random.u8(..4) == 0 && !is_trained,
            is_large: random.u8(..20) == 0,
            random,
            pool: Vec::new(),
            inputs: Vec::new(),
            names: ["m", "n"].map(|name| graph.dim(name)),
            sizes: HashMap::new(),
        };
        // An input with no elements gives the named sizes their values.
        let shapes = [(); RUNS].map(|()| [0, generator.size(), generator.size()]);
        _ = graph.input("sizes", DType::U8, (0, generator.names[0], generator.names[1]));
        let data = shapes.map(|shape| Tensor::from_vec(Vec::<u8>::new(), shape).unwrap());
        generator.inputs.push(("sizes".into(), data));
        if generator.random.bool() {
            generator.favourites = generator.shape(2);
        }
        generator
    }

    /// Grows the whole graph, and returns the options to compile it with.
    pub fn generate(&mut self) -> Options {
        let count = self.random.usize(2..if self.is_trained { 10 } else { 16 });
        self.grow(count);
        for (number, value) in self.pool.clone().into_iter().rev().enumerate() {
            let is_output = number == 0 && !self.is_trained || self.one_in(5);
            self.outputs.extend(is_output.then_some(value));
        }
        if self.is_trained {
            let mut latest = self.pool.clone().into_iter().rev().flat_map(|value| [value; 3]);
            let gradient = latest.find_map(|value| ops::gradient(self, value));
            self.pool.extend(gradient);
        }
        if self.outputs.is_empty() {
            self.outputs.extend(self.pool.last());
        }
        ops::assign_states(self);
        Options::new().precision(self.precision).fuse(!self.one_in(12)).threads(self.random.usize(1..4))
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
        let gradient = value.slope.gradient(Bounds::whole(2.0));
        let is_sharp = value.bounds.is_sharp()
            && (!self.is_trained || gradient.is_some_and(|it| it.is_exact() || it.is_sharp()));
        (is_sharp && self.is_small(&value.node.shape())).then_some(value)
    }

    pub fn is_small(&mut self, shape: &[Dim]) -> bool {
        shape.len() <= MAX_RANK && self.volume(shape) <= MAX_ELEMENTS[usize::from(self.is_large)]
    }

    /// The most elements that a shape has in any run, with its empty axes counted as 1.
    pub fn volume(&mut self, shape: &[Dim]) -> usize {
        let sizes: Vec<_> = shape.iter().map(|&dim| self.sizes(dim)).collect();
        let volume = |run: usize| sizes.iter().map(|size| size[run].max(1)).fold(1, usize::saturating_mul);
        (0..RUNS).map(volume).fold(0, usize::max)
    }

    /// The slope of `value` once it is broadcast to the shape of `node`.
    pub fn spread(&mut self, value: Value<'g>, node: Node<'g>) -> Slope {
        let [from, to] = [value.node, node].map(|node| self.sizes(node.shape().elements()));
        value.slope.repeated((0..RUNS).map(|run| to[run] / from[run].max(1)).fold(1, usize::max))
    }

    /// The result of an op, whose `bounds` and `slope` leave out its rounding.
    pub fn result(&self, node: Node<'g>, bounds: Bounds, slope: Slope) -> Value<'g> {
        let format = self.format(node);
        match node.dtype().is_float() {
            true => Value { node, bounds: bounds.rounded(format), slope: slope.rounded(format) },
            false => Self::integer(node),
        }
    }

    /// A value of integers or bools.
    pub fn integer(node: Node<'g>) -> Value<'g> {
        Value { node, bounds: Bounds::INTEGER, slope: Slope::FLAT }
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
        if self.one_in(3) { self.pick(&TYPES) } else { self.usual_type }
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
    pub fn sizes(&mut self, dim: Dim) -> [usize; RUNS] {
        if let Some(size) = dim.known() {
            return [size as usize; RUNS];
        }
        *self.sizes.entry(dim).or_insert_with(|| {
            let graph = Graph::new();
            _ = graph.input("sizes", DType::U8, (0, self.names[0], self.names[1]));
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
        let Value { node, bounds, slope } = value;
        if bounds.magnitude <= limit {
            return value;
        }
        // A remainder keeps more of what went before, but it has steps.
        let (node, slope) = match bounds.is_exact() && !self.one_in(4) {
            true => (node % 3, slope),
            false => (node.clamp(-3, 3), slope.kinked(bounds)),
        };
        Value { node, bounds: Bounds { magnitude: 3.0, grain: bounds.grain.min(1.0), ..bounds }, slope }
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
                Some(self.result(node, Bounds::whole(3.0), Slope::FLAT))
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
        self.is_small(shape).then_some(())?;
        let node = value.node.expand(shape);
        let slope = self.spread(value, node);
        self.admit(Value { node, slope, ..value })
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
            (true, true) => Some(self.result(node, value.bounds, value.slope)),
            (false, true) => Some(self.result(node.clamp(-5, 5), Bounds::whole(5.0), Slope::FLAT)),
            (_, false) => value.bounds.is_exact().then(|| Self::integer(node)),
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
