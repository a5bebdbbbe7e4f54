//! Backpropagation through time: a scan's gradient is a reversed scan over its saved carries, each
//! step of which computes the body again and then differentiates it.

use std::collections::BTreeSet;

use super::{Backward, zeros_like};
use crate::error::Result;
use crate::graph::{Node, NodeData, NodeId, Op, Scan, ScanId, with_origins};

/// A scan taken apart.
struct Parts<'g> {
    scan: ScanId,
    carries: Vec<Node<'g>>,
    /// The next carries, and then the emitted values.
    returned: Vec<Node<'g>>,
    elements: Vec<Node<'g>>,
    /// The other nodes of the body, in order.
    body: Vec<Node<'g>>,
    /// The nodes outside the body that it uses, and that need a gradient.
    captured: Vec<Node<'g>>,
}

impl<'g> Backward<'g> {
    fn take_apart(&self, whole: Node<'g>, scan: ScanId, count: usize) -> Parts<'g> {
        let operands: Vec<_> = whole.read(|node| node.operands.to_vec());
        let (mut inside, mut captured, mut pending) =
            (BTreeSet::new(), BTreeSet::new(), operands[count..].to_vec());
        let store = self.graph.store();
        let is_leaf = |id: NodeId| matches!(store.dag[id].op, Op::Carry { scan: own, .. } | Op::Element(own) if own == scan);
        while let Some(id) = pending.pop() {
            // The bodies of nested scans are part of this one, even where they use nothing of it.
            if store.dag[id].scopes.iter().all(|&other| other < scan) {
                captured.extend(self.active.get(&id));
            } else if inside.insert(id) && !is_leaf(id) {
                pending.extend(&store.dag[id].operands);
            }
        }
        let nodes = |ids: &mut dyn Iterator<Item = NodeId>| ids.map(|id| self.graph.at(id)).collect();
        Parts {
            scan,
            carries: nodes(&mut operands[..count].iter().copied()),
            returned: nodes(&mut operands[count..].iter().copied()),
            elements: nodes(&mut inside.iter().copied().filter(|&id| store.dag[id].op == Op::Element(scan))),
            body: nodes(&mut inside.iter().copied().filter(|&id| !is_leaf(id))),
            captured: nodes(&mut captured.into_iter()),
        }
    }

    pub(super) fn through_scan(&mut self, whole: Node<'g>) -> Result<()> {
        let Op::Scan { scan, steps, carries: count } = whole.primitive() else { return Ok(()) };
        let (graph, parts) = (self.graph, self.take_apart(whole, scan, count));
        let mut upstream: Vec<Option<Node<'g>>> = vec![None; parts.returned.len()];
        let results: Vec<_> = graph.store().dag.users(whole.id).collect();
        for result in results {
            if let (Op::Result(number), Some(&gradient)) =
                (graph.at(result).primitive(), self.adjoints.get(&result))
            {
                upstream[number] = Some(upstream[number].map_or(gradient, |sum| sum + gradient));
            }
        }
        // A scan emits its carries last, for this use.
        let saved = parts.returned.len() - count..parts.returned.len();
        let saved = saved.map(|number| graph.apply(Op::Result(number), &[whole]));
        let sequences = parts.elements.iter().map(|element| Ok(element.operand(0)));
        let leaves = saved.chain(sequences).collect::<Result<Vec<_>>>()?;
        let emitted: Vec<usize> =
            (count..upstream.len()).filter(|&number| upstream[number].is_some()).collect();
        let carried: Vec<usize> = (0..count).filter(|&slot| parts.carries[slot].dtype().is_float()).collect();
        let moving: Vec<usize> =
            (0..parts.elements.len()).filter(|&at| self.active.contains(&parts.elements[at].id)).collect();

        let initial = (
            carried
                .iter()
                .map(|&slot| upstream[slot].unwrap_or_else(|| zeros_like(parts.carries[slot])))
                .collect::<Vec<_>>(),
            parts.captured.iter().map(|&node| zeros_like(node)).collect::<Vec<_>>(),
        );
        let sequences = (
            leaves,
            emitted.iter().filter_map(|&number| upstream[number]).collect::<Vec<_>>(),
            graph.iota(steps),
        );
        let (mut outcome, origins) = (Ok(()), whole.read(|node| node.origins.clone()));
        let ((of_initial, of_captured), of_elements) = graph.scan(
            initial,
            sequences,
            Scan::new().reverse(true),
            |(of_next, sums), (leaves, of_emitted, _)| {
                let variables = leaves.iter().filter(|leaf| leaf.dtype().is_float()).chain(&parts.captured);
                let mut step = Backward::new(graph, variables.map(|node| node.id).collect());
                with_origins(origins, || {
                    let seeds = carried.iter().zip(of_next).chain(emitted.iter().zip(of_emitted));
                    outcome = step.through_body(
                        &parts,
                        &leaves,
                        seeds.map(|(&number, seed)| (number, seed)).collect(),
                    );
                    let of_carries = carried.iter().map(|&slot| step.gradient(leaves[slot])).collect();
                    let sums = sums
                        .into_iter()
                        .zip(&parts.captured)
                        .map(|(sum, &node)| sum + step.gradient(node))
                        .collect();
                    (
                        (of_carries, sums),
                        moving.iter().map(|&at| step.gradient(leaves[count + at])).collect::<Vec<_>>(),
                    )
                })
            },
        );
        outcome?;
        let sources = carried
            .iter()
            .map(|&slot| parts.carries[slot])
            .chain(moving.iter().map(|&at| parts.elements[at]));
        let targets = sources.map(|leaf| leaf.operand(0)).chain(parts.captured.iter().copied());
        targets
            .zip([of_initial, of_elements, of_captured].concat())
            .for_each(|(node, gradient)| self.add(node, gradient));
        Ok(())
    }

    /// Copies a body onto new carries and elements, and differentiates the copy from the given
    /// gradients of what it returns.
    fn through_body(
        &mut self,
        parts: &Parts<'g>,
        leaves: &[Node<'g>],
        seeds: Vec<(usize, Node<'g>)>,
    ) -> Result<()> {
        let first = NodeId::new(self.graph.store().dag.len());
        let old_leaves = parts.carries.iter().chain(&parts.elements).map(|node| node.id);
        let mut copies = old_leaves.zip(leaves.iter().copied()).collect();
        let body = parts
            .body
            .iter()
            .map(|node| (node.id, NodeData { original: Some(node.id), ..node.read(Clone::clone) }));
        self.graph.copy_nodes(body.collect(), parts.scan + 1, &mut copies)?;
        let last = NodeId::new(self.graph.store().dag.len() - 1);
        self.activate(first, last);
        for (number, seed) in seeds {
            let returned = parts.returned[number];
            self.add(copies.get(&returned.id).copied().unwrap_or(returned), seed);
        }
        self.run(first)
    }
}
