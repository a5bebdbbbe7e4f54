//! `KvCache`: the keys and values that a decoder has seen, as states of a fixed capacity whose filled length is data.

use super::{Attention, Graph, Node, Operand};
use crate::error::ensure;
use crate::tensor::{DType, Dim, Tensor};

/// The keys and values of earlier tokens, for each layer of a decoder and each sequence of a batch.
///
/// Each run of a [`Session`](crate::Session) appends its tokens and attends to what is filled. Capacity that is not
/// used costs no time. [`Session::truncate`](crate::Session::truncate) takes tokens back.
///
/// ```
/// # use fusegraph::{Attention, DType, Device, Graph, Options, ndarray::Array4};
/// let graph = Graph::new();
/// let tokens = graph.dim("tokens");
/// let x = graph.input("x", DType::F32, (1, 4, tokens, 16));
/// let cache = graph.kv_cache("cache", [1, 1024], tokens, tokens);
/// graph.output("y", cache.attend("layer0", x, x, x, Attention::new().causal(true)));
///
/// let mut session = graph.compile(&Device::cpu(), Options::new())?.session()?;
/// session.run([("x", &Array4::<f32>::ones((1, 4, 5, 16)))])?;
/// session.run([("x", &Array4::<f32>::ones((1, 4, 1, 16)))])?;
/// assert_eq!(session.state("cache")?.to_vec::<i64>()?, [6]);
/// # Ok::<(), fusegraph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KvCache<'g> {
    name: String,
    size: [usize; 2],
    /// Each of these is `[batch, tokens]`: a new token's position, and the slot that it is written to.
    positions: Node<'g>,
    slots: Node<'g>,
    /// `[batch, 1]`: each sequence's length after this run.
    ends: Node<'g>,
}

impl Graph {
    /// A cache for `batch` sequences of up to `capacity` tokens. The state `name` holds their lengths.
    ///
    /// A run brings `tokens` tokens for each sequence. `counts`, which broadcasts to `[batch]`, says how many of those
    /// are real, and the rest are padding on the right. A run that would overfill a sequence fails, with
    /// [`ErrorKind::IndexOutOfRange`](crate::ErrorKind::IndexOutOfRange), and leaves what is cached as it was.
    #[track_caller]
    pub fn kv_cache<'g>(
        &'g self,
        name: &str,
        [batch, capacity]: [usize; 2],
        tokens: impl Into<Dim>,
        counts: impl Operand<'g>,
    ) -> KvCache<'g> {
        let (size, tokens) = ([batch, capacity], tokens.into());
        let nodes = self.attempt("kv_cache", || {
            let counts = self.operand(counts, None)?;
            ensure!(counts.dtype().is_integer(), Graph, "counts of tokens must be integers, not {counts:?}");
            ensure!(
                (1..1 << 31).contains(&capacity),
                Graph,
                "the capacity must be at least 1 and below 2^31, not {capacity}"
            );
            let lengths = self.state(name, Tensor::zeros(DType::I64, &[batch])?);
            let ends = (lengths + counts.cast(DType::I64).clamp(0, tokens)).expand([batch]).unsqueeze(1);
            let positions = lengths.unsqueeze(1) + self.iota(tokens);
            // Padding, and what does not fit, goes to a spare slot that nothing reads.
            let slots =
                positions.less(ends.minimum(Dim::from(capacity))).select(positions, Dim::from(capacity));
            Ok([lengths, positions, slots, ends])
        });
        let [lengths, positions, slots, ends] = nodes.unwrap_or_else(|| [self.poisoned(); 4]);
        self.attempt("finding room in the KV cache", || {
            let last = ends.flatten(0) - 1;
            self.assign(lengths, self.iota(capacity).take(0, last).minimum(last) + 1);
            Ok(())
        });
        KvCache { name: name.into(), size, positions, slots, ends }
    }
}

impl<'g> KvCache<'g> {
    /// The position of each new token in its sequence, as `I64` of `[batch, tokens]`.
    pub fn positions(&self) -> Node<'g> {
        self.positions
    }

    /// Appends a layer's new keys and values, and attends from the queries to all that is cached, as
    /// [`Node::attention`] does. All three are `[batch, heads, tokens, length]`.
    ///
    /// The keys and values are kept in their own type, in the states `NAME.LAYER.keys` and `NAME.LAYER.values`. So
    /// casting them to `F16` first halves the cache. A mask in `options` has a column for each place of the capacity.
    #[track_caller]
    pub fn attend(
        &self,
        layer: &str,
        query: Node<'g>,
        key: Node<'g>,
        value: Node<'g>,
        options: Attention<'g>,
    ) -> Node<'g> {
        let (graph, [batch, capacity]) = (self.positions.graph, self.size);
        graph.op("attention", || {
            let cached = [("keys", key), ("values", value)].map(|(part, new)| {
                let sizes = if let [_, heads, _, length] = new.shape()[..] {
                    heads.known().zip(length.known())
                } else {
                    None
                };
                ensure!(
                    sizes.is_some(),
                    Graph,
                    "the {part} {new:?} must be [batch, heads, tokens, length], with known heads and length"
                );
                let (heads, length) = sizes.unwrap_or_default();
                let initial =
                    Tensor::zeros(new.dtype(), &[batch, heads as usize, capacity + 1, length as usize])?;
                let state = graph.state(&format!("{}.{layer}.{part}", self.name), initial);
                let appended = state.scatter(2, self.slots.unsqueeze(1).trailed(1), new);
                graph.assign(state, appended);
                Ok(appended.slice(2, ..capacity).cast(query.dtype()))
            });
            let [keys, values] = cached;
            let options = options
                .at(self.positions.unsqueeze(1).trailed(1))
                .mask(graph.iota(capacity).less(self.ends.trailed(2)));
            Ok(query.attend(keys?, values?, options)?.output)
        })
    }
}
