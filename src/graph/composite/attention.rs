//! Attention, in the spelling that the optimiser turns into one kernel.

use crate::error::{Result, ensure};
use crate::graph::builder::current_origins;
use crate::graph::gradient::RuleKind;
use crate::graph::node::Source;
use crate::graph::{Node, Operand, Scan, with_origins};
use crate::tensor::{DType, Dim, Shape};

/// The options of [`Node::attention`]: by default every query sees every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention<'g> {
    masks: Vec<Source<'g>>,
    causal: bool,
    window: Option<usize>,
    /// Of the queries among the keys, to broadcast to the scores.
    positions: Option<Node<'g>>,
    scale: Option<f64>,
    soft_cap: Option<f64>,
}

impl<'g> Attention<'g> {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a mask that broadcasts to `[.., heads, queries, keys]`. One of `Bool` is true where the
    /// query sees the key; one of floats is added to the scores. Kernels may skip hidden keys, so a NaN
    /// in one need not spread. A query that sees no key, as all
    /// its scores are -∞, gives zeros.
    pub fn mask(mut self, mask: impl Operand<'g>) -> Self {
        self.masks.push(mask.source());
        self
    }

    /// Hides later keys. The last query lines up with the last key, as when earlier keys are cached.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Hides the keys that lie this many places or more before the query's own: a sliding window.
    pub fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    pub(crate) fn at(self, positions: Node<'g>) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// What the scores are multiplied by. By default, one over the root of a query's length.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Replaces each score by `cap * tanh(score / cap)`, before any mask.
    pub fn soft_cap(self, cap: f64) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }
}

/// The most queries whose scores a backward pass holds at a time.
const CHUNK: i64 = 128;

/// Attention as a scan over chunks of the queries. A scan's gradient computes each step's values again, so as in
/// FlashAttention's backward pass, memory grows only linearly with the length.
#[derive(Clone, Copy)]
pub(in crate::graph) struct Chunked {
    causal: bool,
    window: Option<usize>,
    scale: Option<f64>,
    soft_cap: Option<f64>,
}

impl Chunked {
    fn options<'g>(self, masks: impl Iterator<Item = Node<'g>>) -> Attention<'g> {
        let Self { causal, window, scale, soft_cap } = self;
        Attention {
            masks: masks.map(Source::Node).collect(),
            causal,
            window,
            positions: None,
            scale,
            soft_cap,
        }
    }

    /// `inputs` are the query, the key, the value and any masks.
    pub fn attend<'g>(self, inputs: &[Node<'g>]) -> Result<Node<'g>> {
        let (&[query, key, value], masks) = inputs.split_first_chunk().expect("attention has three operands");
        let (graph, axis, queries) = (query.graph, query.axis(-2)?, query.dim(-2));
        let steps = ((queries + (CHUNK - 1)) / CHUNK).max(1);
        let rows = (queries + steps - 1) / steps;
        let padded = query.pad(-2, 0, steps * rows - queries, 0);
        let chunks = padded
            .reshape([&query.shape()[..axis], &[steps, rows, query.dim(-1)]].concat())
            .move_axis(axis, 0)?;
        // The padding takes the last query's place, and has no gradient.
        let places = graph.iota(steps * rows).minimum(queries - 1).reshape((steps, rows));
        let origins = current_origins();
        let ((), mixed) = graph.scan((), (chunks, places), Scan::new(), |(), (chunk, places)| {
            let step = || {
                let own = |mask: &Node<'g>| {
                    if mask.rank() < 2 || mask.dim(-2) == Dim::ONE { *mask } else { mask.take(-2, places) }
                };
                let options =
                    self.options(masks.iter().map(own)).at((places + (key.dim(-2) - queries)).trailed(1));
                Ok(chunk.attend(key, value, options)?.output)
            };
            ((), with_origins(origins, || graph.op("attention", step)))
        });
        graph.check()?;
        let mixed = mixed.move_axis(0, axis)?.reshape(padded.shape().with(axis + 1, value.dim(-1)));
        Ok(mixed.slice(-2, ..queries))
    }
}

/// The result of attention, and the values on the way to it.
pub(crate) struct Attended<'g> {
    pub output: Node<'g>,
    /// The scores scaled, then capped, then masked, and their softmax.
    pub stages: [Node<'g>; 4],
}

impl<'g> Node<'g> {
    /// `softmax(self · keyᵀ * scale) · value`, for queries of `[.., heads, queries, length]`.
    ///
    /// `key` and `value` are `[.., heads, keys, length]`. They may have fewer heads, each of which
    /// then serves a group of neighbouring query heads.
    ///
    /// ```
    /// # use fusegraph::{Attention, DType, Graph};
    /// # let graph = Graph::new();
    /// let tokens = graph.dim("tokens");
    /// let query = graph.input("query", DType::F32, (1, 8, tokens, 64));
    /// let [key, value] = ["key", "value"].map(|name| graph.input(name, DType::F32, (1, 2, tokens, 64)));
    /// let mixed = query.attention(key, value, Attention::new().causal(true));
    /// assert_eq!(mixed.shape(), query.shape());
    /// ```
    #[track_caller]
    pub fn attention(self, key: impl Operand<'g>, value: impl Operand<'g>, options: Attention<'g>) -> Self {
        self.graph.op("attention", || {
            let masks = options.masks.iter().map(|mask| self.graph.operand(mask.clone(), None));
            let inputs = [Ok(self), self.alike(key), self.alike(value)].into_iter().chain(masks);
            let (inputs, Attention { causal, window, scale, soft_cap, .. }) =
                (inputs.collect::<Result<Vec<_>>>()?, options);
            let chunked = Chunked { causal, window, scale, soft_cap };
            let output =
                self.attend(inputs[1], inputs[2], chunked.options(inputs[3..].iter().copied()))?.output;
            match self.dim(-2).at_most(CHUNK.into()) {
                true => Ok(output),
                false => output.with_rule(&inputs, RuleKind::Attention(chunked)),
            }
        })
    }

    pub(crate) fn attend(self, key: Self, value: Self, options: Attention<'g>) -> Result<Attended<'g>> {
        let (graph, rank) = (self.graph, self.rank());
        let fits = self.dtype().is_float() && rank >= 2 && key.rank() == rank && value.rank() == rank;
        ensure!(
            fits,
            Graph,
            "{self:?}, {key:?} and {value:?} must be floats with as many axes, two at least"
        );
        let (queries, keys) = (self.dim(-2), key.dim(-2));

        // A group of heads is an axis of its own, along which keys and values broadcast.
        let is_grouped = rank > 2 && ![self.dim(-3), Dim::ONE].contains(&key.dim(-3));
        let split = |node: Self| match is_grouped {
            true => {
                let shape = node.shape();
                let heads = [key.dim(-3), node.dim(-3) / key.dim(-3)];
                node.reshape(
                    [&shape[..shape.len().saturating_sub(3)], &heads, &[node.dim(-2), node.dim(-1)]].concat(),
                )
            }
            false => node,
        };
        let merged = |node: Self| {
            let batch = &node.shape()[..node.rank().saturating_sub(4)];
            Shape::from([batch, &[self.dim(-3), node.dim(-2), node.dim(-1)]].concat())
        };
        let merge = |node: Self| if is_grouped { node.reshape(merged(node)) } else { node };
        if is_grouped {
            let message =
                || format!("{} query heads do not share {} key heads evenly", self.dim(-3), key.dim(-3));
            graph.require_equal(self.dim(-3) % key.dim(-3), Dim::ZERO, message)?;
        }

        let raw_scores = split(self).matmul(split(key).transpose(-1, -2));
        let scaled = match options.scale.or(self.dim(-1).known().map(|length| (length as f64).powf(-0.5))) {
            Some(scale) => raw_scores * scale,
            None => raw_scores / self.alike(self.dim(-1))?.sqrt(),
        };
        let capped = options.soft_cap.map_or(scaled, |cap| (scaled / cap).tanh() * cap);
        let may_see_nothing = !options.masks.is_empty()
            || options.window.is_some()
            || (options.causal && (options.positions.is_some() || !queries.at_most(keys)));
        let own = || options.positions.unwrap_or_else(|| graph.iota(queries).trailed(1) + (keys - queries));
        let causal = options.causal.then(|| graph.iota(keys).less_equal(own()));
        let window = options
            .window
            .map(|size| (own() - graph.iota(keys)).less(i64::try_from(size).unwrap_or(i64::MAX)));
        let shape = merge(capped).shape();
        let masks = options.masks.into_iter().map(|mask| graph.operand(mask, None));
        let masked = masks.collect::<Result<Vec<_>>>()?.into_iter().chain(causal).chain(window).fold(
            capped,
            |scores, mask| {
                let mask = split(mask.expand(&shape));
                if mask.dtype() == DType::Bool {
                    mask.select(scores, f64::NEG_INFINITY)
                } else {
                    scores + mask
                }
            },
        );
        let weights = if may_see_nothing { masked.safe_softmax() } else { masked.softmax(-1) };
        let output = merge(weights.matmul(split(value)));
        Ok(Attended { output, stages: [scaled, capped, masked, weights].map(merge) })
    }

    /// The softmax along the last axis, with zeros for a row in which all is -∞. A NaN stays a NaN.
    ///
    /// In such a row the shift stays finite, so the exponentials are 0. In any other their sum is at least 1.
    fn safe_softmax(self) -> Self {
        let lowest = if self.dtype() == DType::F64 { f64::MIN } else { f32::MIN.into() };
        let exponentials = (self - self.max_keepdims(-1).maximum(lowest).detach()).exp();
        exponentials / exponentials.sum_keepdims(-1).maximum(0.5)
    }
}
