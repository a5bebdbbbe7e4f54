//! How large a graph may be. Each node is checked as it is added, whoever builds it.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::dag::NodeData;
use super::op::{Op, ScanId};
use crate::error::{Result, ensure};
use crate::tensor::{Dim, Shape};

/// The maximum number of axes that a value can have.
pub(crate) const MAX_RANK: usize = 16;
/// The maximum number of primitives in a graph that a user builds or loads.
const MAX_NODES: usize = 1 << 22;
/// The maximum number of scans that lie one within another. Later stages recurse over them.
const MAX_NESTING: usize = 32;
/// The range of strides, dilations and counts of groups.
pub(super) const STRIDES: Range<i64> = 1..1 << 31;

/// Whether the bytes of a value with these sizes fit in 63 bits, whatever its type, and however many
/// of the sizes that are 0 are left out.
pub(crate) fn is_countable(sizes: impl Iterator<Item = Dim>) -> bool {
    (sizes.filter(|&size| size != Dim::ZERO).product::<Dim>() * 8).is_defined()
}

#[derive(Default)]
pub(super) struct Limits {
    /// The graph is the optimiser's copy of one that was within the limits, and may have more nodes.
    is_copy: bool,
    /// For each scan that has others in its body, how deep those are nested.
    heights: FxHashMap<ScanId, usize>,
}

impl Limits {
    pub fn of_copy() -> Self {
        Self { is_copy: true, ..Self::default() }
    }

    fn check_shape(shape: &Shape) -> Result<()> {
        ensure!(shape.len() <= MAX_RANK, Unsupported, "{shape} has more than {MAX_RANK} axes");
        let is_countable = is_countable(shape.iter().copied());
        ensure!(is_countable, Graph, "the shape {shape} is too large, or has an undefined size");
        Ok(())
    }

    /// Counts in a node that follows `earlier` others, unless it goes past a limit.
    pub fn admit(&mut self, node: &NodeData, earlier: usize) -> Result<()> {
        Self::check_shape(&node.shape)?;
        let has_room = earlier < MAX_NODES || self.is_copy;
        ensure!(has_room, Unsupported, "the graph has more than {MAX_NODES} primitive nodes");
        let height = match node.op {
            Op::Scan { scan, .. } => 1 + self.heights.remove(&scan).unwrap_or(0),
            _ => 0,
        };
        let nesting = height + node.scopes.len();
        ensure!(nesting <= MAX_NESTING, Unsupported, "scans are nested more than {MAX_NESTING} deep");
        if let Some(outer) = node.scope().filter(|_| height > 0) {
            let max = self.heights.entry(outer).or_default();
            *max = height.max(*max);
        }
        Ok(())
    }
}
