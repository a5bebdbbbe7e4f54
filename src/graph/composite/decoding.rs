//! The ops of language models that are not attention: rotary position embeddings, and sampling a token.

use crate::error::ensure;
use crate::graph::{Node, Operand};
use crate::tensor::Dim;

/// The options of [`Node::sample_token`]: by default a temperature of 1, with every token in the draw.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f64,
    top_k: Option<usize>,
    top_p: f64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: None, top_p: 1.0 }
    }
}

impl Sampling {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the logits are divided by. At 0 the likeliest token is taken.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only among this many of the likeliest tokens.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: Some(count), ..self }
    }

    /// Then draws only among the fewest likeliest tokens whose probabilities add up to this share.
    pub fn top_p(self, share: f64) -> Self {
        Self { top_p: share, ..self }
    }
}

impl<'g> Node<'g> {
    /// Rotary position embedding (RoPE): turns each feature of the last axis's first half with its counterpart in the
    /// second, as transformers does. `angles` has one for each pair, and broadcasts on the other axes.
    ///
    /// ```
    /// # use fusegraph::{DType, Graph};
    /// # let graph = Graph::new();
    /// let queries = graph.input("queries", DType::F32, (8, 20, 64));
    /// let frequencies = (graph.iota(32).cast(DType::F32) * (-10_000_f64.ln() / 32.0)).exp();
    /// let turned = queries.rotary(graph.iota(20).cast(DType::F32).unsqueeze(1) * frequencies);
    /// assert_eq!(turned.shape(), queries.shape());
    /// ```
    #[track_caller]
    pub fn rotary(self, angles: impl Operand<'g>) -> Self {
        self.graph.op("rotary", || self.rotated_by(angles, false))
    }

    /// As [`rotary`](Self::rotary), with neighbouring features as the pairs, as GPT-J and Llama's GGUF files have them.
    #[track_caller]
    pub fn rotary_interleaved(self, angles: impl Operand<'g>) -> Self {
        self.graph.op("rotary", || self.rotated_by(angles, true))
    }

    fn rotated_by(self, angles: impl Operand<'g>, interleaved: bool) -> crate::Result<Self> {
        let (x, angles) = (self.widened()?, self.graph.operand(angles, None)?.widened()?);
        let message = || format!("the angles {angles:?} must have one for each pair of features of {self:?}");
        self.graph.require_equal(angles.dim(-1) * 2, self.dim(-1), message)?;
        Ok(x.rotated(self.dim(-1), [angles.cos(), angles.sin()].map(|it| it.cast(x.dtype())), interleaved)
            .cast(self.dtype()))
    }

    /// Turns the first `length` features in pairs, by the angles with these cosines and sines. The parts of a pair are
    /// neighbours if they are `interleaved`, and otherwise half of `length` apart.
    pub(crate) fn rotated(self, length: Dim, angles: [Self; 2], interleaved: bool) -> Self {
        // The two parts of each pair lie along an axis of their own, so a flip swaps them.
        let (axis, pairs) =
            if interleaved { (-1, [length / 2, 2.into()]) } else { (-2, [2.into(), length / 2]) };
        let [cos, sin] = angles.map(|table| table.unsqueeze(axis));
        let is_real = self.graph.iota(2).equal(0).trailed(usize::from(!interleaved));
        let pairs = self
            .slice(-1, ..length)
            .reshape([&self.shape()[..self.rank().saturating_sub(1)], &pairs].concat());
        let turned = pairs * cos + pairs.flip(axis) * is_real.select(-sin, sin);
        self.graph.concat(-1, [turned.flatten(-2), self.slice(-1, length..)])
    }

    /// Draws a token, as `I64`, from each row of these logits. `uniform` has a random number from 0 up to 1 for each row.
    ///
    /// ```
    /// # use fusegraph::{Graph, Sampling, ndarray::array};
    /// let graph = Graph::new();
    /// let logits = graph.constant(array![1.0_f32, 4.0, 3.9, -2.0]);
    /// graph.output("token", logits.sample_token(Sampling::new().temperature(0.7).top_k(2), 0.99));
    /// assert_eq!(graph.run(())?.get("token")?.item::<i64>()?, 2);
    /// # Ok::<(), fusegraph::Error>(())
    /// ```
    #[track_caller]
    pub fn sample_token(
        self,
        Sampling { temperature, top_k, top_p }: Sampling,
        uniform: impl Operand<'g>,
    ) -> Self {
        self.graph.op("sample_token", || {
            ensure!(
                (0.0..f64::INFINITY).contains(&temperature),
                Graph,
                "the temperature must be 0 or more, not {temperature}"
            );
            ensure!(top_p > 0.0 && top_p <= 1.0, Graph, "top_p must be above 0 and at most 1, not {top_p}");
            ensure!(top_k != Some(0), Graph, "top_k must be at least 1");
            let (logits, vocabulary) = (self.widened()?, self.dim(-1));
            if temperature == 0.0 {
                return Ok(logits.argmax(-1));
            }
            let count = top_k.map_or(vocabulary, |count| vocabulary.min(count.min(i64::MAX as usize)));
            let (logits, tokens) = match top_k.is_some() || top_p < 1.0 {
                true => logits.top_k(-1, count),
                false => (logits, self.graph.iota(count).expand(self.shape())),
            };
            let weights = ((logits - logits.max_keepdims(-1)) / temperature).exp();
            let totals = weights.cumsum(-1);
            let is_kept = (totals - weights).less(totals.max_keepdims(-1) * top_p) & weights.greater(0);
            let drawn = self.graph.operand(uniform, None)?.cast(logits.dtype()).unsqueeze(-1)
                * is_kept.select(totals, 0).max_keepdims(-1);
            // The last token that is kept and whose share starts at or before the number drawn.
            let place = (is_kept & (totals - weights).less_equal(drawn))
                .select(self.graph.iota(count), 0)
                .max_keepdims(-1);
            Ok(tokens.gather(-1, place).squeeze(-1))
        })
    }
}
