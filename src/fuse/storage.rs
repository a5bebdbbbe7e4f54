//! Storage: the buffer and the strides that each node has, should it be stored.
//!
//! A buffer is numbered as the node that it is for. Those of copied outputs come after the nodes.

use rustc_hash::FxHashMap;

use super::address::{Position, combine, row_major};
use super::layout::Layouts;
use super::outputs::{Outputs, final_carry};
use super::work::{Argument, Buffer, Cursor, Loop, Motion, StorageClass};
use crate::graph::{Dag, NodeId, Op, ScanId};
use crate::tensor::{DType, Dim};

/// The halves of a carry's buffer start on multiples of this many elements.
const CARRY_ALIGNMENT: i64 = 16;

/// A node's elements in memory.
#[derive(Clone)]
pub(super) struct Region {
    pub argument: Argument,
    pub offset: Dim,
    pub strides: Vec<Dim>,
}

impl Region {
    fn at_start(buffer: usize, strides: Vec<Dim>) -> Self {
        Self { argument: Argument { buffer, cursors: Default::default() }, offset: Dim::ZERO, strides }
    }

    pub fn address(&self, at: &[Position]) -> Position {
        combine(self.offset, at.iter().zip(self.strides.iter().copied()))
    }

    fn moved(mut self, scope: usize, stride: Dim, motion: Motion) -> Self {
        self.argument.cursors.push(Cursor { scope, stride, motion });
        self
    }

    /// The part of a sequence that belongs to the current step of a loop.
    pub fn at_step(mut self, scope: usize) -> Self {
        let stride = self.strides.remove(0);
        self.moved(scope, stride, Motion::Advance)
    }
}

pub(super) struct Storage<'d> {
    dag: &'d Dag,
    pub outputs: &'d Outputs,
    layouts: &'d Layouts<'d>,
    /// The type of each node's buffer in the workspace.
    types: &'d [DType],
    /// The `Scan` nodes, in the order of their loops.
    scans: Vec<NodeId>,
    scopes: FxHashMap<ScanId, usize>,
}

impl<'d> Storage<'d> {
    pub fn new(dag: &'d Dag, outputs: &'d Outputs, layouts: &'d Layouts<'d>, types: &'d [DType]) -> Self {
        let scans = dag
            .ids()
            .filter_map(|id| if let Op::Scan { scan, .. } = dag[id].op { Some((id, scan)) } else { None });
        let (scans, scopes) = scans.enumerate().map(|(scope, (id, scan))| (id, (scan, scope))).unzip();
        Self { dag, outputs, layouts, types, scans, scopes }
    }

    /// The number of the loop that runs a scan.
    pub fn scope(&self, scan: ScanId) -> usize {
        self.scopes[&scan]
    }

    pub fn loops(&self) -> Vec<Loop> {
        let loops = self.scans.iter().map(|&id| &self.dag[id]).filter_map(|node| match node.op {
            Op::Scan { steps, .. } => {
                Some(Loop { steps, scope: node.scope().map(|outer| self.scope(outer)) })
            }
            _ => None,
        });
        loops.collect()
    }

    pub fn buffer(&self, number: usize) -> Buffer {
        let copied = number.checked_sub(self.dag.len());
        let id = copied.map_or(NodeId::new(number), |output| self.dag.outputs[output].1);
        let (dtype, elements) = (self.dag[id].dtype, self.dag[id].shape.elements());
        let (dtype, elements, class) = match (&self.dag[id].op, copied.or(self.outputs.number(id))) {
            (_, Some(output)) => (dtype, elements, StorageClass::Output(output)),
            (Op::Input(input), _) => (dtype, elements, StorageClass::Input(*input)),
            (Op::Constant(constant), _) => (dtype, elements, StorageClass::Constant(constant.0.clone())),
            (Op::Carry { .. }, _) => (dtype.widened(), self.half(id) * 2, StorageClass::Workspace),
            _ => (self.types[number], elements, StorageClass::Workspace),
        };
        Buffer { dtype, elements, class }
    }

    /// The memory that a node is read from.
    pub fn region(&self, id: NodeId) -> Region {
        match (&self.dag[id].op, final_carry(self.dag, id)) {
            (&Op::Carry { scan, .. }, _) => {
                self.whole(id).moved(self.scope(scan), self.half(id), Motion::Current)
            }
            (&Op::Element(scan), _) => {
                let sequence = self.layouts.sequence(id);
                let base = self.region(sequence.base);
                Region { offset: base.offset + sequence.offset, strides: sequence.strides.clone(), ..base }
                    .at_step(self.scope(scan))
            }
            (_, Some((carry, steps))) => Region { offset: steps % 2 * self.half(carry), ..self.whole(carry) },
            _ => self.whole(id),
        }
    }

    /// The memory of an output that is filled by a copy.
    pub fn output_region(&self, number: usize) -> Region {
        let strides = row_major(&self.dag[self.dag.outputs[number].1].shape).collect();
        Region::at_start(self.dag.len() + number, strides)
    }

    /// A carry is double-buffered. These are where its initial value goes, and where a step puts its next value.
    pub fn carry_targets(&self, carry: NodeId, scan: ScanId) -> (Region, Region) {
        (self.whole(carry), self.whole(carry).moved(self.scope(scan), self.half(carry), Motion::Next))
    }

    fn half(&self, carry: NodeId) -> Dim {
        (self.dag[carry].shape.elements() + CARRY_ALIGNMENT - 1) / CARRY_ALIGNMENT * CARRY_ALIGNMENT
    }

    fn whole(&self, id: NodeId) -> Region {
        Region::at_start(id.index(), self.layouts.strides(id))
    }
}
