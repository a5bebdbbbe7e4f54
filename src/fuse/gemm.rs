//! The loop axes and operands of the ops that run as GEMMs: matmul, conv (an implicit GEMM) and attention (two).

use fusegraph_codegen::ir::{Atom, Role, Window};
use rustc_hash::FxHashMap;

use super::address::{Body, Position, combine, fixed, variable};
use super::layout::{Direct, Layouts};
use super::space::{Digits, Mapping, Space};
use crate::Precision;
use crate::graph::{Convolution, Dag, NodeId, Op, Sliding};
use crate::tensor::{DType, Dim};

/// A matmul, conv or attention, ready to start a group.
#[derive(Clone)]
pub(super) struct Gemm {
    /// Left and right, or query, key and value.
    pub operands: Vec<Direct>,
    pub windows: Vec<Window<Dim>>,
    /// Never `INT8`. Where that is asked for, it `rounds_lhs`.
    pub precision: Precision,
    pub rounds_lhs: bool,
    /// In attention, the mapping of the scores.
    pub scores: Mapping,
}

/// A GEMM with its space, and the mapping of its result.
pub(super) type Prepared = (Gemm, Space, Mapping);
pub(super) type Gemms = FxHashMap<NodeId, Prepared>;

pub(super) fn lay_out(dag: &Dag, layouts: &Layouts<'_>, precision: Precision) -> Gemms {
    dag.ids().filter_map(|id| Some((id, prepare(dag, id, layouts, precision)?))).collect()
}

fn prepare(dag: &Dag, id: NodeId, layouts: &Layouts<'_>, precision: Precision) -> Option<Prepared> {
    let asked = dag[id].held_precision().unwrap_or(precision);
    let rounds_lhs = asked == Precision::INT8;
    let precision = match dag[id].dtype {
        DType::F16 => Precision::F16,
        DType::BF16 => Precision::BF16,
        DType::F32 if !rounds_lhs => asked,
        _ => Precision::F32,
    };
    let gemm =
        Gemm { operands: Vec::new(), windows: Vec::new(), precision, rounds_lhs, scores: Mapping::new() };
    let mut builder = Builder { dag, id, layouts, body: Body::new(Space::default(), &dag.env), gemm };
    let mapping = match &dag[id].op {
        Op::MatMul => builder.matmul(),
        Op::Conv(convolution) => builder.conv(convolution),
        Op::Attention(_) => builder.attention(),
        _ => return None,
    };
    Some((builder.gemm, builder.body.space, mapping))
}

struct Builder<'d> {
    dag: &'d Dag,
    id: NodeId,
    layouts: &'d Layouts<'d>,
    body: Body<'d>,
    gemm: Gemm,
}

impl Builder<'_> {
    /// The size of an operand's axis, counted from the last.
    fn size(&self, operand: usize, from_end: usize) -> Dim {
        let shape = &self.dag[self.dag[self.id].operands[operand]].shape;
        shape[shape.len() - from_end]
    }

    fn axis(&mut self, extent: Dim, role: Role, locked: bool) -> Digits {
        self.body.space.add_digits(extent, role, locked)
    }

    fn batch_axes(&mut self) -> Mapping {
        let shape = &self.dag[self.id].shape;
        shape[..shape.len() - 2].iter().map(|&size| self.axis(size, Role::Batch, false)).collect()
    }

    /// Reads the next operand at `at`.
    fn read(&mut self, at: &[Position]) {
        let operand = self.dag[self.id].operands[self.gemm.operands.len()];
        self.gemm.operands.push(self.layouts.direct(&mut self.body, operand, at, true));
    }

    fn read_matrices(&mut self, batch: &Mapping, rows: &Digits, columns: &Digits) {
        self.read(&self.body.positions(&matrices(batch, rows, columns)));
    }

    fn matmul(&mut self) -> Mapping {
        let batch = self.batch_axes();
        let rows = self.axis(self.size(0, 2), Role::Row, false);
        let columns = self.axis(self.size(1, 1), Role::Column, true);
        let depth = self.axis(self.size(0, 1), Role::Depth, true);
        self.read_matrices(&batch, &rows, &depth);
        self.read_matrices(&batch, &depth, &columns);
        // Matrices that share their right operand are one tall matrix.
        let rhs = self.body.resolve(&self.gemm.operands[1].address);
        for leaf in self.body.space.all_leaves() {
            if self.body.space[leaf].role == Role::Batch && rhs.stride(leaf).is_none() {
                self.body.space.set_role(leaf, Role::Row);
            }
        }
        matrices(&batch, &rows, &columns)
    }

    fn attention(&mut self) -> Mapping {
        let batch = self.batch_axes();
        let queries = self.axis(self.size(0, 2), Role::Row, true);
        let features = self.axis(self.size(2, 1), Role::Column, true);
        let keys = self.axis(self.size(1, 1), Role::Key, true);
        let depth = self.axis(self.size(0, 1), Role::Depth, true);
        self.read_matrices(&batch, &queries, &depth);
        self.read_matrices(&batch, &depth, &keys);
        self.read_matrices(&batch, &keys, &features);
        self.gemm.scores = matrices(&batch, &queries, &keys);
        matrices(&batch, &queries, &features)
    }

    fn conv(&mut self, convolution: &Convolution) -> Mapping {
        let node = &self.dag[self.id];
        let [input, filter] = [0, 1].map(|operand| &self.dag[node.operands[operand]].shape);
        let group = self.axis(convolution.groups.into(), Role::Batch, false);
        let batch = self.axis(node.shape[0], Role::Row, false);
        let column = self.axis(node.shape[1] / convolution.groups, Role::Column, true);
        let depth = self.axis(filter[1], Role::Depth, true);
        let in_group = |digits: &Digits| group.iter().chain(digits).copied().collect::<Digits>();
        let mut output = vec![batch.clone(), in_group(&column)];
        let mut weight = vec![in_group(&column), depth.clone()];
        let mut image = self.body.positions(&vec![batch, in_group(&depth)]);

        // The image is addressed through a temporary axis for each window, to find its stride along that axis.
        let mut windows = Vec::new();
        for (axis, &Sliding { stride, dilation, padding }) in (2..).zip(&convolution.axes) {
            let (count, taps, size) = (node.shape[axis], filter[axis], input[axis]);
            let is_plain = taps == Dim::ONE
                && padding == Dim::ZERO
                && self.dag.env.at_most((count - 1) * stride + 1, size);
            let row = self.body.space.add(count, Role::Row, !is_plain);
            output.push(self.body.space.digits(row));
            if is_plain {
                let position = self.body.positions(&vec![self.body.space.digits(row)]).remove(0);
                image.push(combine(Dim::ZERO, [(&position, stride.into())]));
                weight.push(Digits::new());
            } else {
                let (tap, pixel) = (
                    self.body.space.add(taps, Role::Tap, true),
                    self.body.space.add(size, Role::Outer, true),
                );
                image.push(if size == Dim::ONE { fixed(Dim::ZERO) } else { variable(Atom::Axis(pixel)) });
                weight.push(self.body.space.digits(tap));
                windows.push((pixel, Window { row, tap, stride, dilation, padding, size, step: Dim::ZERO }));
            }
        }
        self.read(&image);
        self.read(&self.body.positions(&weight));
        for (pixel, window) in windows {
            let address = &mut self.gemm.operands[0].address;
            self.gemm.windows.push(Window { step: address.stride(pixel).unwrap_or(Dim::ZERO), ..window });
            address.terms.retain(|term| term.0 != Atom::Axis(pixel));
            self.body.space.retire(pixel);
        }
        output
    }
}

fn matrices(batch: &Mapping, rows: &Digits, columns: &Digits) -> Mapping {
    batch.iter().chain([rows, columns]).cloned().collect()
}
