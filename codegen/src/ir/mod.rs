//! The kernel IR: what a fused kernel computes, with no word on threads, tiles or barriers.
//!
//! A [`Kernel`] is a box of loop [axes](Axis), a straight-line SSA body evaluated at each point of
//! the box, and a [`KernelKind`] that says how the points combine. Views have already become index
//! expressions. Nothing in a kernel names a graph, so kernels equal in structure compare equal.
//!
//! Any extent may be 0 at run time. A kernel with no point to store at does nothing; a sum over
//! nothing is 0, and other reductions give their [identity](ReduceOp::identity).

mod analysis;
mod body;
mod encoding;
mod index;
mod kind;
mod text;

pub use analysis::AxisSet;
pub use body::{BinaryOp, Inst, Op, ReduceOp, Scalar, Type, UnaryOp, Value};
pub use encoding::{Blocks, Encoding, Shift};
pub use index::{Access, Atom, Index, Size};
pub use kind::{Attention, Contract, KernelKind, Window, ZeroedRows};

use crate::DType;

/// One fused kernel, generic in the integer type `S` of its extents and strides.
///
/// Kernels are made with `S` = [`Size`], and [`Kernel::bind`] turns those into numbers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel<S = Size> {
    /// The loops, sorted by [`Role`]. Within a role the last axis is the one that moves fastest in
    /// memory, and axes that are contiguous for every access have been merged. At most 64.
    pub axes: Vec<Axis<S>>,
    /// The pointer arguments. A buffer that is written is read only by a Scatter that combines or by an
    /// [in-place update](Self::in_place_loads), and overlaps no other, except that written buffers may be disjoint parts of one tensor, interleaved.
    pub buffers: Vec<Buffer>,
    /// The integer arguments, which [`Size::Param`] refers to.
    pub params: Vec<Param>,
    /// Instruction `i` defines `Value(i)` and uses only earlier values.
    pub body: Vec<Inst<S>>,
    pub stores: Vec<Store<S>>,
    pub kind: KernelKind<S>,
}

/// A loop from 0 to `extent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis<S = Size> {
    pub extent: S,
    pub role: Role,
}

/// What an axis is to its kernel. Each [`KernelKind`] says which roles it has, and how many of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// Points along it are independent.
    Outer,
    /// Reduced, scanned, or scattered in order.
    Inner,
    /// A GEMM's batch: both operands move along it.
    Batch,
    /// A GEMM's M: only the left operand moves along it. In attention, the queries.
    Row,
    /// A GEMM's N: only the right operand moves along it. In attention, the features of a value.
    Column,
    /// The keys that a query attends to.
    Key,
    /// A position in a conv's filter. Summed over.
    Tap,
    /// A GEMM's K; in a conv, a group's input channels. Summed over.
    Depth,
}

/// A pointer argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    pub dtype: DType,
    pub written: bool,
    /// On a GPU the address is a multiple of this many bytes: a power of two, at most 16.
    pub alignment: usize,
    /// The buffer is a constant that this kernel reads only as its [`Contract::rhs`] or that operand's [`Encoding`], through
    /// fixed strides over fixed extents. A back end may rearrange it once, ahead of all runs.
    pub packable: bool,
    /// The back end has rearranged it, and padded it with zeros to whole vectors. Fusion never sets this.
    pub packed: bool,
}

/// An integer argument, computed from the named sizes. It may be negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Param {
    /// A power of two, at most 64, that divides every value the argument can take.
    pub multiple_of: i64,
}

/// A write of `value`, rounded to the buffer's type if that is a 16-bit float.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store<S = Size> {
    pub target: Access<S>,
    pub value: Value,
    /// In a reduction kernel: done once for each row, and not at each point along the `Inner` axes.
    pub per_row: bool,
}

impl Kernel {
    /// The same kernel with each parameter replaced by its value.
    pub fn bind(&self, params: &[i64]) -> Kernel<i64> {
        self.map_sizes(&mut |size| size.get(params))
    }

    /// A number that divides `size` whatever the parameters are; 0 if `size` is 0.
    pub fn divisor(&self, size: Size) -> i64 {
        match size {
            Size::Fixed(value) => value.abs(),
            Size::Param(param) => self.params[param].multiple_of,
        }
    }
}

impl<S: Copy> Kernel<S> {
    /// The loads of a pointwise kernel from buffers that it writes. Each gives the old value of the element that is
    /// stored at the same point. A kernel that has any does nothing if an earlier one of the run has failed.
    pub fn in_place_loads(&self) -> impl Iterator<Item = Value> {
        let is_in_place =
            |op: &Op<S>| matches!(op, Op::Load { source, .. } if self.buffers[source.buffer].written);
        (0..self.body.len()).filter(move |&value| is_in_place(&self.body[value].op)).map(Value)
    }

    /// Replaces the body. `copy` is given the new body so far, and each old instruction with its operands
    /// renumbered. It appends what stands for that instruction, and returns the value, or `None` if it is dead.
    pub fn rewrite_body(&mut self, mut copy: impl FnMut(&mut Vec<Inst<S>>, Value, Inst<S>) -> Option<Value>) {
        let (old, mut values) = (std::mem::take(&mut self.body), Vec::new());
        for (number, mut inst) in old.into_iter().enumerate() {
            inst.op.operands_mut().into_iter().for_each(|operand| *operand = values[operand.0]);
            values.push(copy(&mut self.body, Value(number), inst).unwrap_or(Value(usize::MAX)));
        }
        let score = match &mut self.kind {
            KernelKind::Attention(Attention { score, range, .. }) => {
                range.iter_mut().flatten().chain([score]).collect()
            }
            _ => Vec::new(),
        };
        let stored = self
            .stores
            .iter_mut()
            .flat_map(|store| store.target.index.values_mut().chain([&mut store.value]));
        stored.chain(score).for_each(|value| *value = values[value.0]);
    }

    /// The same kernel with `f` applied to every extent, stride and offset.
    pub fn map_sizes<T>(&self, f: &mut impl FnMut(S) -> T) -> Kernel<T> {
        Kernel {
            axes: self.axes.iter().map(|axis| Axis { extent: f(axis.extent), role: axis.role }).collect(),
            buffers: self.buffers.clone(),
            params: self.params.clone(),
            body: self.body.iter().map(|inst| Inst { op: inst.op.map_sizes(f), ty: inst.ty }).collect(),
            stores: (self.stores.iter())
                .map(|store| Store {
                    target: store.target.map_sizes(f),
                    value: store.value,
                    per_row: store.per_row,
                })
                .collect(),
            kind: self.kind.map_sizes(f),
        }
    }
}
