//! Outputs: which nodes are computed straight into an output's buffer, and which outputs need a copy.

use rustc_hash::FxHashMap;

use crate::graph::{Dag, NodeId, Op, View};
use crate::tensor::Dim;

pub(super) struct Outputs {
    /// The nodes whose buffer is an output's, with that output's number.
    owners: FxHashMap<NodeId, usize>,
    /// The outputs whose value already has another buffer: an input, a constant, a carry or an earlier output.
    pub copied: Vec<usize>,
    /// The outputs that are a scatter into their own state, which nothing else reads. Sorted.
    pub in_place: Vec<usize>,
}

impl Outputs {
    pub fn of(dag: &Dag) -> Self {
        let mut outputs = Self { owners: FxHashMap::default(), copied: Vec::new(), in_place: Vec::new() };
        let returned = dag.returned();
        for (number, &(_, mut id)) in dag.outputs.iter().enumerate() {
            while dag[id].op == Op::View(View::Reshape) {
                id = dag[id].operands[0];
            }
            let has_buffer =
                matches!(dag[id].op, Op::Input(_) | Op::Constant(_)) || final_carry(dag, id).is_some();
            if has_buffer || *outputs.owners.entry(id).or_insert(number) != number {
                outputs.copied.push(number);
            } else if let (Op::Scatter(..), &[data, ..]) = (&dag[id].op, &dag[id].operands[..])
                && let Op::Input(input) = dag[data].op
                && dag.state(input).is_some_and(|state| state.output == Some(number))
                && dag.users(data).nth(1).is_none()
                && !returned[data.index()]
            {
                outputs.in_place.push(number);
            }
        }
        outputs
    }

    /// The output whose buffer is this node's.
    pub fn number(&self, id: NodeId) -> Option<usize> {
        self.owners.get(&id).copied()
    }

    pub fn has(&self, id: NodeId) -> bool {
        self.owners.contains_key(&id)
    }

    pub fn is_in_place(&self, id: NodeId) -> bool {
        self.number(id).is_some_and(|number| self.in_place.binary_search(&number).is_ok())
    }
}

/// If `id` is the final value of a carry: that carry, and the number of steps.
pub(super) fn final_carry(dag: &Dag, id: NodeId) -> Option<(NodeId, Dim)> {
    let Op::Result(number) = dag[id].op else { return None };
    let scan = &dag[dag[id].operands[0]];
    let Op::Scan { steps, carries, .. } = scan.op else { return None };
    (number < carries).then(|| (scan.operands[number], steps))
}
