//! Finds where several neighbouring points can be loaded and stored with one instruction.

use crate::ir::{Access, Atom, AxisSet, Kernel, Op, Size, Value};

/// The most bytes that one instruction moves.
pub(super) const VECTOR_BYTES: usize = 16;
/// What stands for a named size when accesses are compared.
const ASSUMED_EXTENT: i64 = 16;

/// A thread takes `width` neighbouring points along `axis`, from a multiple of `width` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Vector {
    pub axis: usize,
    pub width: i64,
}

impl Vector {
    /// The widest vector along `axis`, of at most `most` points, that some access can use.
    pub fn along(kernel: &Kernel, axis: usize, most: i64) -> Option<Self> {
        Self::aligned(kernel, axis, most).find(|vector| vector.divides(kernel, kernel.axes[axis].extent))
    }

    /// The vectors that some access is aligned for, widest first. The bulk of the data decides how
    /// wide they may be: a small operand of a larger type, such as a bias, takes several instructions.
    pub fn aligned(kernel: &Kernel, axis: usize, most: i64) -> impl Iterator<Item = Self> {
        let runs: Vec<_> = accesses(kernel).filter(|access| is_contiguous(access, axis)).collect();
        let sizes = bulk(kernel, runs.clone()).map(|access| kernel.buffers[access.buffer].dtype.size());
        let most = most.min(sizes.max().map_or(0, |largest| (VECTOR_BYTES / largest) as i64));
        let vectors = [16, 8, 4, 2].map(|width| Self { axis, width }).into_iter();
        vectors.filter(move |it| it.width <= most && runs.iter().any(|access| it.is_aligned(kernel, access)))
    }

    /// Whether the axis is made of whole vectors, and `access` [is aligned](Self::is_aligned) for them.
    pub fn covers(self, kernel: &Kernel, access: &Access) -> bool {
        self.is_aligned(kernel, access) && self.divides(kernel, kernel.axes[self.axis].extent)
    }

    /// Whether a vector's elements of `access` are one aligned run, provided that the computed
    /// indices in it do not vary along the axis.
    pub fn is_aligned(self, kernel: &Kernel, access: &Access) -> bool {
        let buffer = kernel.buffers[access.buffer];
        let stays = |axis: usize| axis == self.axis || kernel.axes[axis].extent == Size::Fixed(1);
        let others = access.index.terms.iter().filter(|term| !matches!(term.0, Atom::Axis(it) if stays(it)));
        is_contiguous(access, self.axis)
            && buffer.alignment >= VECTOR_BYTES.min(buffer.dtype.size() * self.width as usize)
            && others.map(|term| term.1).chain([access.index.offset]).all(|size| self.divides(kernel, size))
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

/// What the body loads.
pub(super) fn loads(kernel: &Kernel) -> impl DoubleEndedIterator<Item = (Value, &Access)> {
    kernel.body.iter().enumerate().filter_map(|(value, inst)| match &inst.op {
        Op::Load { source, .. } => Some((Value(value), source)),
        _ => None,
    })
}

/// What the body loads, and what the kernel stores.
pub(super) fn accesses(kernel: &Kernel) -> impl Iterator<Item = &Access> {
    loads(kernel).map(|(_, source)| source).chain(kernel.stores.iter().map(|store| &store.target))
}

/// Roughly how many points see different elements of `access`.
pub(super) fn footprint(kernel: &Kernel, variation: &[AxisSet], access: &Access) -> i64 {
    let moves_along = |&axis: &usize| {
        access.index.stride(axis).is_some()
            || access.index.values().any(|value| variation[value.0].contains(axis))
    };
    let extents = (0..kernel.axes.len()).filter(moves_along).map(|axis| kernel.axes[axis].extent);
    extents.map(|extent| extent.fixed().unwrap_or(ASSUMED_EXTENT)).fold(1, i64::saturating_mul)
}

/// Those of `accesses` that are not much smaller than the largest. The rest stay in the cache.
pub(super) fn bulk<'k>(kernel: &'k Kernel, accesses: Vec<&'k Access>) -> impl Iterator<Item = &'k Access> {
    let variation = kernel.variation();
    let size = move |access| footprint(kernel, &variation, access);
    let largest = accesses.iter().copied().map(&size).max().unwrap_or(0);
    accesses.into_iter().filter(move |access| size(access) >= largest / 8)
}
