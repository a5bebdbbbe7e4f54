//! Finds where several neighbouring points can be loaded and stored with one instruction.

use crate::ir::{Access, Atom, AxisSet, Kernel, Op, Size, Value};

/// The widest load or store.
pub(crate) const VECTOR_BYTES: usize = 16;
/// What stands for a named size when accesses are compared.
const ASSUMED_EXTENT: i64 = 16;

/// A thread takes `width` neighbouring points along `axis`, from a multiple of `width` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Vector {
    pub axis: usize,
    pub width: i64,
}

impl Vector {
    /// The widest vector along `axis`, of at most `max` points, that some access can use.
    pub fn along(kernel: &Kernel, axis: usize, max: i64) -> Option<Self> {
        Self::aligned(kernel, axis, max).find(|vector| vector.divides(kernel, kernel.axes[axis].extent))
    }

    /// The vectors that some access is aligned for, widest first. The largest operands decide how
    /// wide they may be: a small operand of a larger type, such as a bias, takes several instructions.
    pub fn aligned(kernel: &Kernel, axis: usize, max: i64) -> impl Iterator<Item = Self> {
        let runs: Vec<_> = accesses(kernel).filter(|access| is_contiguous(access, axis)).collect();
        let sizes =
            large_accesses(kernel, runs.clone()).map(|access| kernel.buffers[access.buffer].dtype.size());
        let max = max.min(sizes.max().map_or(0, |largest| (VECTOR_BYTES / largest) as i64));
        let vectors = [16, 8, 4, 2].map(|width| Self { axis, width }).into_iter();
        vectors.filter(move |it| it.width <= max && runs.iter().any(|access| it.is_aligned(kernel, access)))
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
pub(crate) fn width(vector: Option<Vector>) -> i64 {
    vector.map_or(1, |vector| vector.width)
}

/// Whether neighbours along `axis` are neighbours in memory.
pub(crate) fn is_contiguous(access: &Access, axis: usize) -> bool {
    access.index.stride(axis) == Some(Size::Fixed(1))
}

/// What the body loads.
pub(crate) fn loads(kernel: &Kernel) -> impl DoubleEndedIterator<Item = (Value, &Access)> {
    kernel.body.iter().enumerate().filter_map(|(value, inst)| match &inst.op {
        Op::Load { source, .. } => Some((Value(value), source)),
        _ => None,
    })
}

/// What the body loads, and what the kernel stores.
pub(crate) fn accesses(kernel: &Kernel) -> impl Iterator<Item = &Access> {
    loads(kernel).map(|(_, source)| source).chain(kernel.stores.iter().map(|store| &store.target))
}

/// Roughly how many points see different elements of `access`.
pub(crate) fn footprint(kernel: &Kernel, variation: &[AxisSet], access: &Access) -> i64 {
    let moves_along = |&axis: &usize| {
        access.index.stride(axis).is_some()
            || access.index.values().any(|value| variation[value.0].contains(axis))
    };
    let extents = (0..kernel.axes.len()).filter(moves_along).map(|axis| kernel.axes[axis].extent);
    extents.map(|extent| extent.fixed().unwrap_or(ASSUMED_EXTENT)).fold(1, i64::saturating_mul)
}

/// Those of `accesses` that are not much smaller than the largest. The rest are expected to stay in cache.
pub(crate) fn large_accesses<'k>(
    kernel: &'k Kernel,
    accesses: Vec<&'k Access>,
) -> impl Iterator<Item = &'k Access> {
    let variation = kernel.variation();
    let size = move |access| footprint(kernel, &variation, access);
    let largest = accesses.iter().copied().map(&size).max().unwrap_or(0);
    accesses.into_iter().filter(move |access| size(access) >= largest / 8)
}
