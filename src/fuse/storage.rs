//! Where stored nodes live: their buffers, types and strides.

use rustc_hash::{FxHashMap, FxHashSet};

use super::address::{Body, Inside, Position, combine, row_major};
use super::layout::Layouts;
use super::space::{Mapping, Space};
use super::work::{Argument, Buffer, Cursor, Home, Loop, Motion};
use crate::graph::{Dag, NodeId, Op, ScanId, View};
use crate::tensor::{DType, Dim};

/// The halves of a carry's buffer start on multiples of this many elements.
const CARRY_ALIGNMENT: i64 = 16;
/// The most views that one direct read looks through, which keeps the work for many readers linear.
pub(super) const MAX_VIEWS: usize = 64;

/// A node's elements in memory.
#[derive(Clone)]
pub(super) struct Region {
    pub argument: Argument,
    pub offset: Dim,
    pub strides: Vec<Dim>,
}

impl Region {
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

/// An operand that a skeleton reads straight from memory.
#[derive(Clone)]
pub(super) struct Direct {
    /// The stored node that the operand is a view of.
    pub base: NodeId,
    /// Relative to the offset of the base's region.
    pub address: Position,
}

/// Hands out buffers to nodes, the first time that each is asked for.
pub(super) struct Storage<'d> {
    dag: &'d Dag,
    layouts: Layouts,
    pub buffers: Vec<Buffer>,
    pub loops: Vec<Loop>,
    /// Outputs that no node has for its own buffer, and that are filled by a copy.
    pub copied_outputs: Vec<usize>,
    /// Outputs that are states updated in place.
    pub in_place: Vec<usize>,
    /// For each node, whether it is an output.
    returned: Vec<bool>,
    /// Nodes whose buffer is an output's.
    outputs: FxHashMap<NodeId, usize>,
    /// Nodes that must be stored because they are read [directly](Self::direct), or searched for an extreme.
    pub read_directly: FxHashSet<NodeId>,
    /// Nodes that are stored in a type of their readers' choosing: a product's, or a wide one for a search.
    pub narrowed: FxHashMap<NodeId, DType>,
    scopes: FxHashMap<ScanId, usize>,
    regions: FxHashMap<NodeId, Region>,
    /// For each `Element` node: its sequence's base, and the offset and strides within that.
    sequences: FxHashMap<NodeId, (NodeId, Dim, Vec<Dim>)>,
}

impl<'d> Storage<'d> {
    pub fn new(dag: &'d Dag) -> Self {
        let (mut outputs, mut copied_outputs) = (FxHashMap::default(), Vec::new());
        for (number, &(_, mut id)) in dag.outputs.iter().enumerate() {
            while dag[id].op == Op::View(View::Reshape) {
                id = dag[id].operands[0];
            }
            let lives_elsewhere =
                matches!(dag[id].op, Op::Input(_) | Op::Constant(_)) || final_carry(dag, id).is_some();
            if lives_elsewhere || *outputs.entry(id).or_insert(number) != number {
                copied_outputs.push(number);
            }
        }
        let scans = dag.ids().filter_map(|id| match dag[id].op {
            Op::Scan { scan, steps, .. } => Some((scan, steps, dag[id].scope())),
            _ => None,
        });
        let scans: Vec<_> = scans.collect();
        let scopes: FxHashMap<_, _> = scans.iter().enumerate().map(|(scope, scan)| (scan.0, scope)).collect();
        let loops =
            scans.iter().map(|&(_, steps, outer)| Loop { steps, scope: outer.map(|scan| scopes[&scan]) });
        Self {
            dag,
            layouts: Layouts::choose(dag, |id| outputs.contains_key(&id)),
            buffers: Vec::new(),
            loops: loops.collect(),
            copied_outputs,
            in_place: Vec::new(),
            returned: dag.returned(),
            outputs,
            read_directly: FxHashSet::default(),
            narrowed: FxHashMap::default(),
            scopes,
            regions: FxHashMap::default(),
            sequences: FxHashMap::default(),
        }
    }

    pub fn is_output(&self, id: NodeId) -> bool {
        self.outputs.contains_key(&id)
    }

    /// Has a scatter update a state in place, if it is that state's new value and its only reader.
    pub fn update_in_place(&mut self, scatter: NodeId) -> bool {
        let (dag, data) = (self.dag, self.dag[scatter].operands[0]);
        let state = if let Op::Input(input) = dag[data].op { dag.state(input) } else { None };
        let is_only = dag.users(data).nth(1).is_none() && !self.returned[data.index()];
        let output = self.outputs.get(&scatter).copied();
        let output = output.filter(|_| is_only && state.is_some_and(|state| state.output == output));
        self.in_place.extend(output);
        output.is_some()
    }

    /// Whether anything has asked for this node's region, or will at the end of a run.
    pub fn is_wanted(&self, id: NodeId) -> bool {
        self.regions.contains_key(&id) || self.is_output(id)
    }

    /// The number of the loop that runs a scan.
    pub fn scope(&self, scan: ScanId) -> usize {
        self.scopes[&scan]
    }

    fn strides(&self, id: NodeId) -> Vec<Dim> {
        match self.sequences.get(&id) {
            Some((_, _, strides)) => strides[1..].to_vec(),
            None => self.layouts.strides(self.dag, id),
        }
    }

    /// Arranges for `id` to be read at `at` by an affine address. As many views as allow that are
    /// looked through, and what is under them is stored.
    pub fn direct(&mut self, body: &mut Body, mut id: NodeId, at: &[Position]) -> Direct {
        let (dag, mut at) = (self.dag, at.to_vec());
        let address = |id, at: &[Position]| combine(Dim::ZERO, at.iter().zip(self.strides(id)));
        let mut best = Direct { base: id, address: address(id, &at) };
        for _ in 0..MAX_VIEWS {
            let Op::View(view) = &dag[id].op else { break };
            let operand = dag[id].operands[0];
            let (source, inside) = body.look_through(view, &at, &dag[id].shape, &dag[operand].shape);
            if inside != Inside::Always {
                break;
            }
            (id, at) = (operand, source);
            // Stopping above a reshape or permute costs the same copy as stopping below it, and
            // gives the reader the layout that it asked for.
            let is_rearranged = matches!(view, View::Reshape | View::Permute(_));
            let address = address(id, &at);
            if address.values().next().is_none() && (!is_rearranged || !matches!(dag[id].op, Op::View(_))) {
                best = Direct { base: id, address };
            }
        }
        self.read_directly.insert(best.base);
        best
    }

    /// Arranges for an `Element` node to be read from its sequence in place.
    pub fn add_sequence(&mut self, element: NodeId) {
        let sequence = self.dag[element].operands[0];
        let mut space = Space::default();
        let role = fusegraph_codegen::ir::Role::Outer;
        let mapping: Mapping =
            self.dag[sequence].shape.iter().map(|&size| space.add_digits(size, role, true)).collect();
        let mut body = Body::new(space);
        let at = body.positions(&mapping);
        let Direct { base, address } = self.direct(&mut body, sequence, &at);
        let strides = (0..at.len()).map(|axis| address.stride(axis).unwrap_or(Dim::ZERO)).collect();
        self.sequences.insert(element, (base, address.offset, strides));
    }

    /// The memory that a node is read from.
    pub fn region(&mut self, id: NodeId) -> Region {
        if let Some(region) = self.regions.get(&id) {
            return region.clone();
        }
        let node = &self.dag[id];
        let (dtype, elements) = (node.dtype, node.shape.elements());
        let region = match (&node.op, self.outputs.get(&id), final_carry(self.dag, id)) {
            (Op::Input(number), ..) => self.allocate(id, dtype, elements, Home::Input(*number)),
            (Op::Constant(constant), ..) => {
                self.allocate(id, dtype, elements, Home::Constant(constant.0.clone()))
            }
            (Op::Carry { scan, .. }, ..) => {
                let half = self.half(id);
                self.allocate(id, dtype.widened(), half * 2, Home::Workspace).moved(
                    self.scope(*scan),
                    half,
                    Motion::Current,
                )
            }
            (Op::Element(scan), ..) => {
                let (base, offset, strides) = self.sequences[&id].clone();
                let base = self.region(base);
                Region { offset: base.offset + offset, strides, ..base }.at_step(self.scope(*scan))
            }
            (.., Some((carry, steps))) => {
                Region { offset: steps % 2 * self.half(carry), ..self.first_half(carry) }
            }
            (_, Some(&number), _) => self.allocate(id, dtype, elements, Home::Output(number)),
            _ => {
                // Only what a product would round anyway is stored narrow. Anything else might overflow.
                let dtype = self.narrowed.get(&id).filter(|_| !matches!(node.op, Op::Scatter(..))).copied();
                self.allocate(id, dtype.unwrap_or(node.dtype.widened()), elements, Home::Workspace)
            }
        };
        self.regions.insert(id, region.clone());
        region
    }

    /// The memory of an output that is filled by a copy.
    pub fn output_region(&mut self, number: usize) -> Region {
        let id = self.dag.outputs[number].1;
        let (dtype, shape) = (self.dag[id].dtype, &self.dag[id].shape);
        let region = self.allocate(id, dtype, shape.elements(), Home::Output(number));
        Region { strides: row_major(shape).collect(), ..region }
    }

    /// Where a carry's initial value goes.
    pub fn first_half(&mut self, carry: NodeId) -> Region {
        let mut region = self.region(carry);
        region.argument.cursors.clear();
        region
    }

    /// Where a step puts a carry's next value.
    pub fn next_half(&mut self, carry: NodeId, scan: ScanId) -> Region {
        self.first_half(carry).moved(self.scope(scan), self.half(carry), Motion::Next)
    }

    fn half(&self, carry: NodeId) -> Dim {
        (self.dag[carry].shape.elements() + CARRY_ALIGNMENT - 1) / CARRY_ALIGNMENT * CARRY_ALIGNMENT
    }

    fn allocate(&mut self, id: NodeId, dtype: DType, elements: Dim, home: Home) -> Region {
        self.buffers.push(Buffer { dtype, elements, home });
        let argument = Argument { buffer: self.buffers.len() - 1, cursors: Default::default() };
        Region { argument, offset: Dim::ZERO, strides: self.strides(id) }
    }
}

/// If `id` is the final value of a carry: that carry, and the number of steps.
fn final_carry(dag: &Dag, id: NodeId) -> Option<(NodeId, Dim)> {
    let Op::Result(number) = dag[id].op else { return None };
    let scan = &dag[dag[id].operands[0]];
    let Op::Scan { steps, carries, .. } = scan.op else { return None };
    (number < carries).then(|| (scan.operands[number], steps))
}
