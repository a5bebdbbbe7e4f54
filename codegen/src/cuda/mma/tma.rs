//! Operands that TMA, Hopper's Tensor Memory Accelerator, can load: their tensor maps, and the coordinates of
//! each box.

use std::ops::Range;

use super::operand::Operand;
use crate::cuda::config::TensorMap;
use crate::cuda::emit::printer::{Printer, emit};
use crate::cuda::vector::{VECTOR_BYTES, is_contiguous};
use crate::ir::{Role, Size, Window};

/// The maximum rank of a tensor map.
const MAX_RANK: usize = 5;
/// Every stride must be a multiple of this many 16-bit elements.
const STRIDE_ALIGNMENT: i64 = VECTOR_BYTES as i64 / 2;

/// An operand as TMA addresses it.
pub(crate) struct TmaOperand<'k> {
    operand: Operand<'k>,
    /// The map's axes, innermost first.
    axes: Vec<MapAxis>,
    is_transposed: bool,
    /// Whether it takes the im2col mode: M spans several axes, or the operand is read through windows.
    is_im2col: bool,
}

struct MapAxis {
    /// The kernel's axis. `None` for the batch axis of a single image, which only the map has.
    axis: Option<usize>,
    extent: Size,
    stride: Size,
    window: Option<Window>,
}

impl<'k> TmaOperand<'k> {
    /// `None` if TMA cannot load the operand.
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
        let (mn, k) = (kernel.axes_with(operand.mn[0]), *kernel.axes_among(operand.k).last()?);
        let is_transposed = !is_contiguous(access, k);
        let is_im2col = mn.len() > 1 || !windows.is_empty();
        let mut axes: Vec<_> = [k].into_iter().chain(mn.clone().rev()).map(own).collect::<Option<_>>()?;
        (!mn.is_empty()).then_some(())?;
        if is_transposed {
            axes.swap(0, 1);
        }
        let mut others = kernel.axes_with(Role::Tap).chain(kernel.axes_with(Role::Batch)).filter_map(own);
        if is_im2col {
            (!is_transposed && others.next().is_none()).then_some(())?;
            if let Some(outermost) = axes.last().filter(|axis| axis.window.is_some()) {
                // The driver requires each stride to span the axis before it, even along an axis of 1.
                let image = outermost.extent.fixed()?.checked_mul(outermost.stride.fixed()?)?;
                let (extent, stride) = (Size::Fixed(1), Size::Fixed(image));
                axes.push(MapAxis { axis: None, extent, stride, window: None });
            }
        }
        axes.extend(others);

        let is_aligned = |size: Size| kernel.divisor(size) % STRIDE_ALIGNMENT == 0;
        let is_positive = |size: Size| size.fixed().is_none_or(|size| size > 0);
        let fits = buffer.dtype == operand.format.storage()
            && buffer.alignment >= VECTOR_BYTES
            && is_aligned(access.index.offset)
            && axes.len() <= MAX_RANK
            && axes.iter().all(|axis| is_positive(axis.extent) && is_positive(axis.stride))
            && axes[0].stride == Size::Fixed(1)
            && axes[1..].iter().all(|axis| is_aligned(axis.stride));
        let tma = Self { operand, axes, is_transposed, is_im2col };
        (fits && tma.windows().is_some()).then_some(tma)
    }

    /// The map's spatial axes, those whose window is one pixel included.
    fn spatial(&self) -> Range<usize> {
        1..if self.is_im2col { self.axes.len() - 1 } else { 1 }
    }

    /// See [`TensorMap::windows`]. `None` if they depend on named sizes or do not fit the map's bit fields.
    fn windows(&self) -> Option<Vec<[i32; 3]>> {
        let (kernel, bits) = (self.operand.kernel, 16 / self.spatial().len().max(1));
        let extent = |axis: usize| kernel.axes[axis].extent.fixed();
        let describe = |axis: &MapAxis| {
            let Some(window) = axis.window else { return Some([0, 0, 1]) };
            let first = window.padding.fixed()?.checked_neg()?;
            let span = (extent(window.row)? - 1).checked_mul(window.stride)?;
            let last = first.checked_add(span)?.checked_sub(window.size.fixed()? - 1)?;
            let offset = (extent(window.tap)? - 1).checked_mul(window.dilation)?;
            let corners = -(1 << (bits - 1))..1 << (bits - 1);
            // PTX allows one more, but CUTLASS does not use it.
            let offsets = 0..(1 << bits) - 1;
            let fits = corners.contains(&first) && corners.contains(&last) && offsets.contains(&offset);
            (fits && span >= 0 && window.stride <= 8)
                .then_some([first, last, window.stride].map(|it| it as i32))
        };
        self.axes[self.spatial()].iter().map(describe).collect()
    }

    /// The map for tiles of `tile_mn` by `tile_k`, laid out as `SmemTile` in `smem_tile.cuh`.
    pub fn map(&self, tile_mn: i64, tile_k: i64) -> TensorMap {
        let (length, rows) = if self.is_transposed { (tile_mn, tile_k) } else { (tile_k, tile_mn) };
        TensorMap {
            pointer: self.operand.access.buffer,
            offset: self.operand.access.index.offset,
            axes: self.axes.iter().map(|axis| [axis.extent, axis.stride]).collect(),
            box_dims: [if length % 64 == 0 { 64 } else { 32 }, rows as u32],
            windows: self.windows().expect("they were checked"),
        }
    }

    /// Defines `name` as the type of such a tile.
    pub fn print_smem_tile(&self, printer: &mut Printer<'_>, name: &str, tile_mn: i64, tile_k: i64) {
        emit!(
            printer,
            "using {name} = SmemTile<{}, {tile_mn}, {tile_k}, {}>;",
            self.operand.format,
            self.is_transposed
        );
    }

    /// Defines the operand as a function that starts the TMA loads of one `smem_tile` from tensor map number
    /// `map`. `locate` defines the axes of the tile's first element from `step`.
    pub fn print(
        &self,
        printer: &mut Printer<'_>,
        smem_tile: &str,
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
        places.extend(self.is_im2col.then(|| pack(self.axes[self.spatial()].iter().map(tap).collect())));
        printer.lambda(
            self.operand.name,
            &format!("{smem_tile} smem_tile, MBarrier full, Index step"),
            |printer| {
                locate(printer);
                emit!(printer, "tma_load_tile(smem_tile, map{map}, full, {});", places.join(", "));
            },
        );
    }
}
