//! Operands that Hopper's copy engine can bring: their tensor maps, and the coordinates of their boxes.

use std::ops::Range;

use super::choice::{Count, Factor, Limit};
use super::operand::Operand;
use super::printer::{Printer, emit};
use super::vector::{VECTOR_BYTES, is_contiguous};
use crate::ir::{Role, Size, Window};

/// The most axes of a tensor map.
const MOST_AXES: usize = 5;
/// The elements, each of 16 bits, that every stride is a multiple of.
const GRAIN: i64 = VECTOR_BYTES as i64 / 2;

/// How 16-bit elements lie in one of a kernel's buffers, and the boxes that are copied from there.
/// A row of a box is 64 or 128 bytes, and is swizzled over that width.
#[derive(Clone, Debug)]
pub struct TensorMap {
    pub buffer: usize,
    /// Where the first element is in the buffer.
    pub offset: Size,
    /// The extent and the stride of each axis, from the innermost, whose stride is 1.
    pub axes: Vec<[Size; 2]>,
    /// A box's elements along the first axis, and its rows. Those run along the second axis.
    pub sides: [u32; 2],
    /// With any, the rows are a conv's windows instead, and run along all axes but the first. For each
    /// axis but the first and the last, this has where the first window starts, where the last one starts
    /// relative to the axis's last element, and the step between them.
    pub windows: Vec<[i32; 3]>,
}

/// An operand as the copy engine sees it.
pub(super) struct Boxes<'k> {
    operand: Operand<'k>,
    /// The map's axes, innermost first.
    axes: Vec<MapAxis>,
    is_transposed: bool,
    /// Whether a slice's lines run along several axes, or are windows.
    is_windowed: bool,
}

struct MapAxis {
    /// Which of the kernel's. A lone image has an axis that counts images, which the kernel has not.
    axis: Option<usize>,
    extent: Size,
    stride: Size,
    window: Option<Window>,
}

impl<'k> Boxes<'k> {
    /// `None` if the copy engine cannot bring the operand.
    pub fn new(operand: Operand<'k>) -> Option<Self> {
        let Operand { kernel, access, windows, .. } = operand;
        let buffer = kernel.buffers[access.buffer];
        let own = |axis: usize| {
            let window = windows.iter().copied().find(|window| window.row == axis);
            let (extent, stride) = match window {
                Some(window) => (window.size, window.step),
                None => (kernel.axes[axis].extent, access.index.stride(axis)?),
            };
            Some(MapAxis { axis: Some(axis), extent, stride, window })
        };
        let (lines, depth) = (kernel.axes_with(operand.lines[0]), *kernel.axes_among(operand.depth).last()?);
        let is_transposed = !is_contiguous(access, depth);
        let is_windowed = lines.len() > 1 || !windows.is_empty();
        let mut axes: Vec<_> =
            [depth].into_iter().chain(lines.clone().rev()).map(own).collect::<Option<_>>()?;
        (!lines.is_empty()).then_some(())?;
        if is_transposed {
            axes.swap(0, 1);
        }
        let mut others = kernel.axes_with(Role::Tap).chain(kernel.axes_with(Role::Batch)).filter_map(own);
        if is_windowed {
            (!is_transposed && others.next().is_none()).then_some(())?;
            if axes[axes.len() - 1].window.is_some() {
                let (extent, stride) = (Size::Fixed(1), Size::Fixed(GRAIN));
                axes.push(MapAxis { axis: None, extent, stride, window: None });
            }
        }
        axes.extend(others);

        let is_whole = |size: Size| kernel.divisor(size) % GRAIN == 0;
        let is_positive = |size: Size| size.fixed().is_none_or(|size| size > 0);
        let fits = buffer.dtype == operand.format.storage()
            && buffer.alignment >= VECTOR_BYTES
            && is_whole(access.index.offset)
            && axes.len() <= MOST_AXES
            && axes.iter().all(|axis| is_positive(axis.extent) && is_positive(axis.stride))
            && axes[0].stride == Size::Fixed(1)
            && axes[1..].iter().all(|axis| is_whole(axis.stride));
        let boxes = Self { operand, axes, is_transposed, is_windowed };
        (fits && boxes.windows().is_some()).then_some(boxes)
    }

    /// The map's axes along which windows slide, those of one pixel included.
    fn spatial(&self) -> Range<usize> {
        1..if self.is_windowed { self.axes.len() - 1 } else { 1 }
    }

    /// See [`TensorMap::windows`]. `None` if they are named sizes, or too large for the bits that they share.
    fn windows(&self) -> Option<Vec<[i32; 3]>> {
        let (kernel, bits) = (self.operand.kernel, 16 / self.spatial().len().max(1));
        let extent = |axis: usize| kernel.axes[axis].extent.fixed();
        let describe = |axis: &MapAxis| {
            let Some(window) = axis.window else { return Some([0, 0, 1]) };
            let first = window.padding.fixed()?.checked_neg()?;
            let span = (extent(window.row)? - 1).checked_mul(window.stride)?;
            let last = first.checked_add(span)?.checked_sub(window.size.fixed()? - 1)?;
            let reach = (extent(window.tap)? - 1).checked_mul(window.dilation)?;
            let corners = -(1 << (bits - 1))..1 << (bits - 1);
            let fits = corners.contains(&first) && corners.contains(&last) && (0..1 << bits).contains(&reach);
            (fits && span >= 0 && window.stride <= 8)
                .then_some([first, last, window.stride].map(|it| it as i32))
        };
        self.axes[self.spatial()].iter().map(describe).collect()
    }

    /// The map for slices of this many `lines` and `depths`, laid out as `Slice` in `slice.cuh`.
    pub fn map(&self, lines: i64, depths: i64) -> TensorMap {
        let (length, rows) = if self.is_transposed { (lines, depths) } else { (depths, lines) };
        TensorMap {
            buffer: self.operand.access.buffer,
            offset: self.operand.access.index.offset,
            axes: self.axes.iter().map(|axis| [axis.extent, axis.stride]).collect(),
            sides: [if length % 64 == 0 { 64 } else { 32 }, rows as u32],
            windows: self.windows().expect("they were checked"),
        }
    }

    /// Defines the type `name` of such slices.
    pub fn print_slice(&self, printer: &mut Printer<'_>, name: &str, lines: i64, depths: i64) {
        emit!(
            printer,
            "using {name} = Slice<{}, {lines}, {depths}, {}>;",
            self.operand.format,
            self.is_transposed
        );
    }

    /// Defines the operand as a function that starts to fill a `slice` type from the kernel's map number
    /// `map`. `locate` defines the axes of the slice's first element, given the `step`.
    pub fn print(
        &self,
        printer: &mut Printer<'_>,
        slice: &str,
        map: usize,
        locate: impl FnOnce(&mut Printer<'_>),
    ) {
        let start = |axis: &MapAxis| match (axis.axis, axis.window) {
            (Some(axis), Some(Window { stride, padding: Size::Fixed(padding), .. })) => {
                format!("i{axis} * {stride} + {}", -padding).replace("+ -", "- ")
            }
            (Some(axis), _) => format!("i{axis}"),
            (None, _) => "0".into(),
        };
        let tap =
            |axis: &MapAxis| axis.window.map_or("0".into(), |it| format!("i{} * {}", it.tap, it.dilation));
        let pack = |items: Vec<String>| format!("Array<i32, {}>{{{{{}}}}}", items.len(), items.join(", "));
        let mut places = vec![pack(self.axes.iter().map(start).collect())];
        places.extend(self.is_windowed.then(|| pack(self.axes[self.spatial()].iter().map(tap).collect())));
        printer.lambda(self.operand.name, &format!("{slice} slice, Barrier full, Index step"), |printer| {
            locate(printer);
            emit!(printer, "start_slice(slice, map{map}, full, {});", places.join(", "));
        });
    }
}

impl TensorMap {
    /// That no stride is negative.
    pub(super) fn limits(&self) -> impl Iterator<Item = Limit> {
        let negated = |stride| Count(vec![Factor { extents: vec![stride, Size::Fixed(-1)], divisor: 1 }]);
        let named = self.axes.iter().map(|&[_, stride]| stride).filter(|stride| stride.fixed().is_none());
        named.map(move |stride| Limit { count: negated(stride), most: 0 })
    }
}
