//! A group: nodes that one kernel computes, each at the point of a shared space that its mapping gives.
//!
//! A node may join only if its operands are at hand at the same point. In `x - max(x)` along the rows of `[8, 32]`,
//! the space has an `Outer` axis `a` of 8 and an `Inner` axis `b` of 32. The mapping of `x` is `[[a], [b]]`, that of the
//! maximum `[[a], []]`, and that of its broadcast `[[a], [Repeat(32)]]`. The repeat covers exactly the `Inner` axes,
//! so the two [meet](Group::meet), and the subtraction joins with the mapping of `x`, as a second pass over the row.

use fusegraph_codegen::ir::Role;
use rustc_hash::FxHashMap;

use super::gemm::Gemm;
use super::space::{Digits, Factor, Mapping, Space};
use super::storage::Region;
use crate::graph::{NodeId, ScanId, View};
use crate::tensor::Dim;

/// A kernel that reduces a longer row makes no second pass over it. Such rows are few, so that pass would have few
/// threads, where a pointwise kernel has them all.
const MAX_TWO_PASS_ROW: i64 = 1 << 17;

pub(super) struct Group {
    pub kind: Kind,
    pub space: Space,
    pub scope: Option<ScanId>,
    /// In an order where operands come first.
    pub members: Vec<(NodeId, Mapping)>,
    /// For each member that is a reduction, the mapping of its operand.
    pub reduced: FxHashMap<NodeId, Mapping>,
    /// Values that it writes into the buffer of a concat, a scatter, a scan or an output.
    pub destinations: Vec<(NodeId, Mapping, Region)>,
    pub budget: Budget,
    /// Whether a node outside it has read one of its members.
    pub is_read: bool,
    /// Why it is not part of the kernel whose result it reads.
    pub reason: &'static str,
}

/// How much of a kernel's budget of ops and pointers a group uses, or a value adds. It is an upper bound.
#[derive(Clone, Copy, Default)]
pub(super) struct Budget {
    pub ops: usize,
    pub pointers: usize,
}

impl Budget {
    pub const OP: Self = Self { ops: 1, pointers: 0 };
    /// A load or a store.
    pub const ACCESS: Self = Self { ops: 1, pointers: 1 };

    /// Whether a kernel this large compiles quickly, and its pointers leave room for over 100 sizes in the
    /// 4 KiB of arguments that CUDA 12.0 allows.
    pub fn fits(self) -> bool {
        self.ops <= 4096 && self.pointers <= 400
    }
}

impl std::ops::Add for Budget {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { ops: self.ops + other.ops, pointers: self.pointers + other.pointers }
    }
}

pub(super) enum Kind {
    Pointwise,
    Reduction,
    /// Its first member is a matmul or a conv.
    Contract(Gemm),
    /// Its one member is an attention.
    Attention(Gemm),
    /// Its one member is a scatter, a running sum or a top-k.
    Alone,
    /// No kernel: the point after which the result of a scan or a concat is complete.
    Barrier,
}

impl Group {
    pub fn new(kind: Kind, space: Space, scope: Option<ScanId>, reason: &'static str) -> Self {
        Self {
            kind,
            space,
            scope,
            members: Vec::new(),
            reduced: FxHashMap::default(),
            destinations: Vec::new(),
            budget: Budget::default(),
            is_read: false,
            reason,
        }
    }

    /// Whether further nodes can join it.
    pub fn is_open(&self) -> bool {
        matches!(self.kind, Kind::Pointwise | Kind::Reduction | Kind::Contract(_))
    }

    /// The mapping of a view of shape `to`, given its operand's, if it has all the same elements.
    pub fn follow(&mut self, view: &View, mut mapping: Mapping, to: &[Dim]) -> Option<Mapping> {
        match view {
            View::Reshape => self.space.regroup(mapping.into_iter().flatten(), to),
            View::Permute(order) => Some(order.iter().map(|&axis| mapping[axis].clone()).collect()),
            View::Expand => {
                let stretched = mapping
                    .iter_mut()
                    .zip(to)
                    .filter(|(digits, size)| digits.is_empty() && **size != Dim::ONE);
                stretched.for_each(|(digits, &size)| digits.push(Factor::Repeat(size)));
                Some(mapping)
            }
            _ => None,
        }
    }

    /// The mapping of an elementwise function of values with these mappings, if they meet at each point.
    /// A value that is one for each row meets the row's points when it is broadcast along them.
    pub fn meet(&mut self, mappings: &[Mapping]) -> Option<Mapping> {
        let Some(broadcast) = mappings.iter().find(|mapping| repeats(mapping)) else {
            return mappings
                .iter()
                .all(|other| self.same(&mappings[0], other, None))
                .then(|| mappings[0].clone());
        };
        let inner = self.space.inner_leaves();
        let length: Dim = inner.iter().map(|&axis| self.space[axis].extent).product();
        if !mappings.iter().all(|mapping| !repeats(mapping) || self.is_per_row(mapping))
            || length.known().is_some_and(|length| length > MAX_TWO_PASS_ROW)
        {
            return None;
        }
        let mapping = match mappings.iter().find(|mapping| !repeats(mapping)) {
            Some(whole) => whole.clone(),
            None => self.spread(broadcast, inner)?,
        };
        let meets = |other: &Mapping| self.same(&mapping, other, repeats(other).then_some(Role::Inner));
        mappings.iter().all(meets).then_some(mapping)
    }

    /// `mapping` with the row's axes in place of its broadcasts.
    fn spread(&mut self, mapping: &Mapping, inner: Vec<usize>) -> Option<Mapping> {
        let is_repeat = |factor: &Factor| matches!(factor, Factor::Repeat(_));
        let sizes: Vec<Dim> =
            mapping.iter().flatten().filter(|f| is_repeat(f)).map(|&f| self.space.extent(f)).collect();
        let mut dealt = self.space.regroup(inner.into_iter().map(Factor::Axis), &sizes)?.into_iter();
        let mut replace = |factor: &Factor| match is_repeat(factor) {
            true => dealt.next().unwrap_or_default(),
            false => Digits::from_slice(&[*factor]),
        };
        Some(mapping.iter().map(|digits| digits.iter().flat_map(&mut replace).collect()).collect())
    }

    fn same(&self, a: &Mapping, b: &Mapping, hidden: Option<Role>) -> bool {
        let resolve = |digits: &Digits| self.space.resolve(digits.iter().copied(), hidden);
        a.iter().map(resolve).eq(b.iter().map(resolve))
    }

    /// Makes this group one that can reduce a value with this mapping along `axes`, if it can be.
    pub fn reduce_along(&mut self, mapping: &Mapping, axes: &[usize]) -> bool {
        let digits = self.space.resolve(axes.iter().flat_map(|&axis| mapping[axis].clone()), None);
        let leaves = digits
            .iter()
            .filter_map(|factor| if let Factor::Axis(leaf) = factor { Some(*leaf) } else { None });
        let leaves: Vec<usize> = leaves.collect();
        match self.kind {
            Kind::Pointwise => {
                leaves.into_iter().for_each(|leaf| self.space.set_role(leaf, Role::Inner));
                self.kind = Kind::Reduction;
                true
            }
            Kind::Reduction => {
                let inner = self.space.inner_leaves();
                inner.len() == leaves.len() && leaves.iter().all(|leaf| inner.contains(leaf))
            }
            _ => false,
        }
    }

    /// Whether a value with this mapping is one for each row of a reduction kernel.
    pub fn is_per_row(&self, mapping: &Mapping) -> bool {
        let shown = |hidden| self.space.resolve(mapping.iter().flatten().copied(), hidden);
        matches!(self.kind, Kind::Reduction) && shown(Some(Role::Inner)) == shown(None)
    }
}

/// Whether a mapping has a broadcast in it.
pub(super) fn repeats(mapping: &Mapping) -> bool {
    mapping.iter().flatten().any(|factor| matches!(factor, Factor::Repeat(_)))
}
