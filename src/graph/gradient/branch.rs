//! The gradient of a branch is a branch on the same condition, which computes its values again and goes back through them.

use super::{Backward, zeros_like};
use crate::error::{Result, bail};
use crate::graph::{Dag, Extern, Host, HostKind, Node, Op, View};

impl<'g> Backward<'g> {
    pub(super) fn through_host(&mut self, whole: Node<'g>, host: &Host) -> Result<()> {
        let bodies = match &host.kind {
            HostKind::If(bodies) => bodies,
            &HostKind::Extern(Extern::Collective(world, collective)) => {
                self.add(whole.operand(0), self.adjoints[&whole.id].collective_adjoint(world, collective));
                return Ok(());
            }
            HostKind::Extern(_) => {
                bail!(Unsupported, "the op has no gradient: give it one with `Node::with_gradient`")
            }
            _ => bail!(Unsupported, "a `while_loop`, and a segment of a saved program, have no gradient"),
        };
        let graph = self.graph;
        let users: Vec<_> = graph.store().dag.users(whole.id).collect();
        let upstream = users.into_iter().filter_map(|id| match graph.at(id).primitive() {
            Op::Result(number) => Some((number, *self.adjoints.get(&id)?)),
            _ => None,
        });
        let upstream: Vec<_> = upstream.collect();
        let operands: Vec<_> =
            whole.read(|node| node.operands.clone()).into_iter().map(|id| graph.at(id)).collect();
        let mut variables: Vec<_> =
            operands.iter().copied().filter(|node| self.active.contains(&node.id)).collect();
        variables.sort_by_key(|node| node.id);
        variables.dedup_by_key(|node| node.id);

        let branch = |body: &Dag, captured: &[Node<'g>]| {
            let region = graph.open_region()?;
            // One variable may be computed from another. Their copies are not, so each gets a partial derivative.
            let copies = variables
                .iter()
                .map(|node| node.view(View::Reshape, node.shape()))
                .collect::<Result<Vec<_>>>()?;
            let copy_of = |node: &Node<'g>| {
                variables.binary_search_by_key(&node.id, |it| it.id).map_or(*node, |at| copies[at])
            };
            let outputs = graph.inline(body, &captured.iter().map(copy_of).collect::<Vec<_>>())?;
            let mut sums: Vec<_> = variables.iter().copied().map(zeros_like).collect();
            for &(number, gradient) in &upstream {
                let mut parts = copies.clone();
                graph.pull_back(outputs[number], gradient.reshape(outputs[number].shape()), &mut parts)?;
                sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum = *sum + part);
            }
            region.into_branch(&sums)
        };
        let (first, second) = operands[1..].split_at(bodies[0].inputs.len());
        let gradients =
            graph.choose(operands[0], [branch(&bodies[0], first)?, branch(&bodies[1], second)?])?;
        variables.into_iter().zip(gradients).for_each(|(variable, gradient)| self.add(variable, gradient));
        Ok(())
    }
}
