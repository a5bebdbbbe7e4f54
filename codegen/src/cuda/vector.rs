//! Finds where several neighbouring points can be loaded and stored with one instruction.

use crate::ir::{Access, Atom, Kernel, Op, Size};

/// The most bytes that one instruction moves.
pub(super) const VECTOR_BYTES: usize = 16;

/// A thread takes `width` neighbouring points along `axis`, whose extent is a multiple of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Vector {
    pub axis: usize,
    pub width: i64,
}

impl Vector {
    /// The widest vector along `axis`, of at most `most` points, that some access can use.
    pub fn along(kernel: &Kernel, axis: usize, most: i64) -> Option<Self> {
        let runs: Vec<_> = accesses(kernel).filter(|access| is_contiguous(access, axis)).collect();
        let largest = runs.iter().map(|access| kernel.buffers[access.buffer].dtype.size()).max()?;
        let widths =
            [16, 8, 4, 2].into_iter().filter(|&width| width <= most.min((VECTOR_BYTES / largest) as i64));
        widths
            .map(|width| Self { axis, width })
            .find(|vector| runs.iter().any(|access| vector.covers(kernel, access)))
    }

    /// Whether each vector's elements of `access` are one aligned run, provided that the computed
    /// indices in it do not vary along the axis.
    pub fn covers(self, kernel: &Kernel, access: &Access) -> bool {
        let buffer = kernel.buffers[access.buffer];
        let others = access.index.terms.iter().filter(|(atom, _)| *atom != Atom::Axis(self.axis));
        is_contiguous(access, self.axis)
            && buffer.alignment >= buffer.dtype.size() * self.width as usize
            && (others.map(|&(_, stride)| stride))
                .chain([access.index.offset, kernel.axes[self.axis].extent])
                .all(|size| self.divides(kernel, size))
    }

    pub fn divides(self, kernel: &Kernel, size: Size) -> bool {
        kernel.divisor(size) % self.width == 0
    }
}

/// The points that a thread takes at once.
pub(super) fn width(vector: Option<Vector>) -> i64 {
    vector.map_or(1, |vector| vector.width)
}

/// Whether neighbours along `axis` are neighbours in memory.
pub(super) fn is_contiguous(access: &Access, axis: usize) -> bool {
    access.index.stride(axis) == Some(Size::Fixed(1))
}

/// What the body loads, and what the kernel stores.
pub(super) fn accesses(kernel: &Kernel) -> impl Iterator<Item = &Access> {
    let loads = kernel.body.iter().filter_map(|inst| match &inst.op {
        Op::Load { source, .. } => Some(source),
        _ => None,
    });
    loads.chain(kernel.stores.iter().map(|store| &store.target))
}
