//! A decoder's `past` inputs and `present` outputs as states of a fixed capacity: [`Onnx::kv_cache`](super::Onnx::kv_cache).
//!
//! A past is the start of its state, and is as long as the attention mask less the new tokens. Appending to it is a
//! scatter into the state, which a session does in place.

use std::cell::RefCell;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::error::{Result, bail, ensure, error};
use crate::graph::{Graph, Node, NodeId, Origins, with_origins};
use crate::tensor::{DType, Dim, Tensor};

const MASK: &str = "attention_mask";
/// The state that counts the cached tokens.
const LENGTH: &str = "past_length";
/// What tells a merged decoder whether there is a past.
const BRANCH: &str = "use_cache_branch";
/// The axis of the positions in `[batch, heads, positions, length]`.
const AXIS: isize = 2;

/// What becomes of a model's ports, as found from its plain graph.
pub struct Plan {
    /// By the name of each past: that of its present, and its initial state.
    pasts: BTreeMap<String, (String, Tensor)>,
    /// The input that has the new tokens on its second axis.
    tokens: String,
    /// Whether no past is left as an input, as those of cross-attention are.
    is_whole: bool,
    /// The named size of the batch, if there is one.
    pub batch: Option<(String, usize)>,
}

impl Plan {
    pub fn new(plain: &Graph, capacity: usize) -> Result<Self> {
        let (inputs, outputs, mut pasts) = (plain.inputs(), plain.outputs(), BTreeMap::new());
        let (mut batch, mut is_whole) = (None, true);
        for past in inputs.iter().filter(|input| input.name.starts_with("past")) {
            let name = past.name.replacen("past_key_values", "past", 1).replacen("past", "present", 1);
            let present = outputs.iter().find(|output| *output.name == name && !name.contains("encoder"));
            let Some(present) = present.filter(|it| it.shape.len() == 4 && past.shape.len() == 4) else {
                is_whole = false;
                continue;
            };
            let known = |axis: usize| {
                let size = past.shape[axis].known().or(present.shape[axis].known());
                size.map(|size| size as usize).ok_or_else(|| {
                    error!(
                        Input,
                        "the KV cache needs the size {} of {:?}: pin it", past.shape[axis], past.name
                    )
                })
            };
            batch = batch.or(past.shape[0].known().is_none().then(|| (past.shape[0].to_string(), 1)));
            let initial =
                Tensor::zeros(past.dtype, &[known(0).unwrap_or(1), known(1)?, capacity, known(3)?])?;
            pasts.insert(past.name.to_string(), (name, initial));
        }
        ensure!(
            !pasts.is_empty(),
            Input,
            "the model has no KV cache: no `past` input has a `present` output"
        );
        let has_tokens = |name: &&str| inputs.iter().any(|it| *it.name == **name && it.shape.len() >= 2);
        let Some(tokens) = ["input_ids", "inputs_embeds"].into_iter().find(has_tokens) else {
            bail!(Input, "a KV cache needs the new tokens in the input \"input_ids\" or \"inputs_embeds\"")
        };
        Ok(Self { pasts, tokens: tokens.into(), is_whole, batch })
    }

    /// Whether an input of the model is none of the graph's.
    pub fn replaces(&self, input: &str) -> bool {
        self.pasts.contains_key(input) || self.is_whole && input == BRANCH
    }
}

/// The caches of one graph.
#[derive(Default)]
pub struct Caches<'g> {
    /// By the name of each present: its state.
    states: RefCell<FxHashMap<String, Node<'g>>>,
    /// For each node that is the start of a state, or of a state that has been appended to: the whole.
    wholes: RefCell<FxHashMap<NodeId, Node<'g>>>,
}

impl<'g> Caches<'g> {
    /// What stands for an input that the plan replaces. The graph has all its other inputs by now.
    pub fn declare(&self, graph: &'g Graph, plan: &Plan, input: &str) -> Result<Node<'g>> {
        let Some((present, initial)) = plan.pasts.get(input) else {
            return Ok(graph.full(DType::Bool, [1], true));
        };
        let (tokens, state) = (graph.node(&plan.tokens), graph.state(input, initial));
        if graph.inputs().iter().all(|port| port.name() != MASK) {
            _ = graph.input(MASK, DType::I64, (tokens.dim(0), graph.dim("total_sequence_length")));
        }
        let (total, tokens, capacity) = (graph.node(MASK).dim(-1), tokens.dim(1), state.dim(AXIS));
        graph.require(total, capacity, || {
            format!("the KV cache is full: it has room for {capacity} tokens")
        })?;
        graph.require(tokens, total, || format!("{MASK:?} must cover the past and the new tokens"))?;
        if self.states.borrow().is_empty() {
            let count = || {
                let length = graph.state(LENGTH, Tensor::scalar(0_i64));
                let missing = (graph.constant(total - tokens) - length).maximum(0);
                graph.assign(length, graph.iota(1).take(0, missing) + total);
                Ok(())
            };
            with_origins(Origins::new(), || {
                graph.attempt("finding the mask's past tokens in the KV cache", count)
            });
        }
        self.states.borrow_mut().insert(present.clone(), state);
        Ok(self.start(state, total - tokens))
    }

    fn start(&self, whole: Node<'g>, length: Dim) -> Node<'g> {
        let start = whole.slice(AXIS, ..length);
        self.wholes.borrow_mut().insert(start.id, whole);
        start
    }

    /// If `past` is a cache: its first `length` positions, after `new` has been written at `positions`.
    pub fn written(
        &self,
        past: Node<'g>,
        positions: Node<'g>,
        new: Node<'g>,
        length: Dim,
    ) -> Option<Node<'g>> {
        let whole = self.wholes.borrow().get(&past.id).copied()?;
        Some(self.start(scattered(whole, positions, new), length))
    }

    /// Concatenates, without a copy if that appends to a cache.
    pub fn concat(&self, graph: &'g Graph, axis: isize, pieces: &[Node<'g>]) -> Node<'g> {
        let appended = match *pieces {
            [past, new]
                if [AXIS, AXIS - 4].contains(&axis) && self.wholes.borrow().contains_key(&past.id) =>
            {
                let (length, added) = (past.dim(AXIS), new.dim(AXIS));
                self.written(past, graph.iota(added) + length, new, length + added)
            }
            _ => None,
        };
        appended.unwrap_or_else(|| graph.concat(axis, pieces.iter().copied()))
    }

    /// Makes a model's output the new value of its state, if it has one, and says whether it has.
    pub fn assign(&self, output: &str, present: Node<'g>) -> bool {
        let (graph, state) = (present.graph(), self.states.borrow().get(output).copied());
        let Some(state) = state else { return false };
        let copied = || scattered(state, graph.iota(present.dim(AXIS)), present);
        graph.assign(state, self.wholes.borrow().get(&present.id).copied().unwrap_or_else(copied));
        true
    }
}

/// `cache` with `new` at `positions`, which broadcast to `[batch, heads, tokens]`.
fn scattered<'g>(cache: Node<'g>, positions: Node<'g>, new: Node<'g>) -> Node<'g> {
    cache.scatter(AXIS, positions.trailed(1).expand(new.shape()), new)
}
