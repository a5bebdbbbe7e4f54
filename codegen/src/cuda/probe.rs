//! Probes: small GEMM and attention problems that use a GPU's instructions in the same way as a real kernel.
//!
//! A probe has the kernel's tile, precision and operand layouts, and no epilogue. Its extents end inside a tile,
//! and it runs more steps than a pipeline has stages.

use std::fmt;

use super::attention;
use super::candidates::Candidates;
use super::config::{Config, Count, TileShape};
use super::gemm::problem::operands;
use super::hardware::Hardware;
use super::mma::operand::Operand;
use super::vector::is_contiguous;
use crate::ir::{
    Access, Atom, Attention, Axis, Buffer, Contract, Index, Inst, Kernel, KernelKind, Op, Role, Size, Store,
    Type, Value, Window, ZeroedRows,
};
use crate::{DType, Precision};

/// The K of a matmul, and the keys of attention.
const LONG: i64 = 328;
/// How far an extent is from a whole number of tiles. It keeps rows aligned to 16 bytes.
const RAGGED: i64 = 8;
/// A conv's stride, dilation, padding and taps along each spatial axis, from the outermost.
const WINDOWS: [[i64; 4]; 3] = [[2, 1, 1, 3], [1, 2, 0, 2], [1, 1, 1, 2]];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    pub problem: Problem,
    pub precision: Precision,
    pub tile: TileShape,
    /// A persistent kernel gets one block for all its tiles, so that its pipeline carries over from tile to tile
    /// and both consumers have work.
    pub has_one_block: bool,
}

/// An operand is transposed if it is not contiguous along K. `is_small_k` says that K, the channels or the
/// keys are few enough for a pipeline stage of half the usual size, which has the 64-byte swizzle in a GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Problem {
    Matmul {
        transposed: [bool; 2],
        is_small_k: bool,
    },
    /// A conv that TMA loads in the im2col mode. To any other kernel, a conv is a matmul.
    Im2col {
        spatial_axes: usize,
        is_one_image: bool,
        is_small_k: bool,
    },
    Attention {
        head_size: i64,
        transposed: [bool; 3],
        is_small_k: bool,
    },
}

impl Probe {
    /// The probe that stands for a configuration of `kernel`, if that is a tiled one.
    pub(super) fn of(kernel: &Kernel, config: &Config) -> Option<Self> {
        let tile = config.tile()?;
        let is_transposed = |operand: Operand<'_>| {
            !kernel.axes_among(operand.k).pop().is_some_and(|axis| is_contiguous(operand.access, axis))
                && !kernel.buffers[operand.access.buffer].packed
        };
        let at_most = |roles: &[Role], max| Count::points(kernel, roles).fixed().is_some_and(|it| it <= max);
        let im2col = config.geometry.maps.first().filter(|map| !map.windows.is_empty());
        let (problem, precision) = match (&kernel.kind, im2col) {
            (KernelKind::Attention(it), _) => {
                let head_size = attention::multistage::features(kernel, it);
                let transposed = attention::multistage::operands(kernel, it).map(is_transposed);
                (
                    Problem::Attention { head_size, transposed, is_small_k: at_most(&[Role::Key], 64) },
                    it.precision,
                )
            }
            (KernelKind::Contract(it), Some(map)) => {
                let is_one_image = map.axes.last().is_some_and(|&[images, _]| images == Size::Fixed(1));
                let (spatial_axes, is_small_k) = (map.windows.len(), at_most(&[Role::Depth], 32));
                (Problem::Im2col { spatial_axes, is_one_image, is_small_k }, it.precision)
            }
            (KernelKind::Contract(it), None) => {
                let is_small_k = at_most(&[Role::Tap, Role::Depth], small_k(it.precision));
                (
                    Problem::Matmul { transposed: operands(kernel, it).map(is_transposed), is_small_k },
                    it.precision,
                )
            }
            _ => return None,
        };
        Some(Self {
            problem,
            precision,
            tile: TileShape { splits: tile.splits.min(2), ..tile },
            has_one_block: true,
        })
    }

    /// The probe's kernel, and the elements of each of its buffers. The last buffer is the result, in `f32`.
    pub fn kernel(self) -> (Kernel, Vec<usize>) {
        match self.problem {
            Problem::Matmul { transposed, is_small_k } => self.matmul(transposed, is_small_k),
            Problem::Im2col { spatial_axes, is_one_image, is_small_k } => {
                self.conv(&WINDOWS[..spatial_axes], is_one_image, is_small_k)
            }
            Problem::Attention { head_size, transposed, is_small_k } => {
                self.attention(head_size, transposed, is_small_k)
            }
        }
    }

    /// The one way to run the probe's [kernel](Self::kernel): with the legal tile that is most like its own.
    pub fn candidates(self, kernel: &Kernel, hardware: Hardware) -> Candidates {
        let (candidates, own) = (Candidates::new(kernel, hardware), self.tile);
        let differences = |it: TileShape| {
            [
                it.mma != own.mma,
                it.rows != own.rows,
                it.columns != own.columns,
                it.is_ping_pong != own.is_ping_pong,
                it.splits != own.splits,
            ]
        };
        let tiled = candidates.legal(&[]).into_iter().filter(|config| config.tile().is_some());
        let mut config = tiled.min_by_key(|it| it.tile().map(differences)).expect("a probe has tiles");
        if config.geometry.is_persistent && self.has_one_block {
            config.geometry.blocks = Count::from(1);
        }
        candidates.only(&config)
    }

    /// The M of a GEMM: three tiles, so that the first consumer comes to a second.
    fn rows(self) -> i64 {
        2 * self.tile.rows + RAGGED
    }

    fn columns(self) -> i64 {
        self.tile.columns - RAGGED
    }

    fn matmul(self, [lhs, rhs]: [bool; 2], is_small_k: bool) -> (Kernel, Vec<usize>) {
        let k = if is_small_k { small_k(self.precision) - RAGGED } else { LONG };
        // Rows of bytes stay aligned too.
        let k = if self.precision == Precision::INT8 { k - RAGGED } else { k };
        let axes = [(Role::Row, self.rows()), (Role::Column, self.columns()), (Role::Depth, k)];
        self.dense(&axes, [&layout([0, 2], lhs), &layout([1, 2], rhs), &[0, 1]], |[lhs, rhs, target]| {
            gemm(Contract::matmul(lhs, rhs, self.precision), target)
        })
    }

    fn conv(self, windows: &[[i64; 4]], is_one_image: bool, is_small_k: bool) -> (Kernel, Vec<usize>) {
        let (images, channels) = (if is_one_image { 1 } else { 3 }, if is_small_k { 32 } else { 64 });
        // The outermost spatial axis takes up the rows that the others leave.
        let mut outputs = vec![5; windows.len()];
        outputs[0] = self.rows() / (images * outputs[1..].iter().product::<i64>()) + 2;

        let mut axes = Vec::from_iter((!is_one_image).then_some((Role::Row, images)));
        let (first_row, column) = (axes.len(), axes.len() + windows.len());
        axes.extend(outputs.iter().map(|&extent| (Role::Row, extent)));
        axes.push((Role::Column, self.columns()));
        axes.extend(windows.iter().map(|&[.., taps]| (Role::Tap, taps)));
        axes.push((Role::Depth, channels));

        let (mut conv_windows, mut image) = (Vec::new(), channels);
        for (axis, &[stride, dilation, padding, taps]) in windows.iter().enumerate().rev() {
            let size = (outputs[axis] - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding;
            let (row, tap) = (first_row + axis, column + 1 + axis);
            let [padding, step] = [padding, image].map(Size::Fixed);
            conv_windows
                .insert(0, Window { row, tap, stride, dilation, padding, size: Size::Fixed(size), step });
            image *= size;
        }
        let [weights, result] = [column..axes.len(), 0..column + 1].map(Vec::from_iter);
        let (kernel, mut elements) =
            self.dense(&axes, [&[axes.len() - 1], &weights, &result], |[mut lhs, rhs, target]| {
                if !is_one_image {
                    lhs.index.terms.insert(0, (Atom::Axis(0), Size::Fixed(image)));
                }
                gemm(Contract { windows: conv_windows, ..Contract::matmul(lhs, rhs, self.precision) }, target)
            });
        elements[0] = (images * image) as usize;
        (kernel, elements)
    }

    fn attention(
        self,
        head_size: i64,
        [query, key, value]: [bool; 3],
        is_small_k: bool,
    ) -> (Kernel, Vec<usize>) {
        let (queries, keys) = (self.tile.rows + RAGGED, if is_small_k { 64 - RAGGED } else { LONG });
        let axes = [
            (Role::Row, queries),
            (Role::Column, self.columns()),
            (Role::Key, keys),
            (Role::Depth, head_size),
        ];
        let tensors = [&layout([0, 3], query)[..], &layout([2, 3], key), &layout([1, 2], value), &[0, 1]];
        self.dense(&axes, tensors, |[query, key, value, output]| {
            let (score, zeroed, precision) = (Value(0), ZeroedRows::None, self.precision);
            (
                KernelKind::Attention(Attention {
                    query,
                    key,
                    value,
                    output,
                    score,
                    range: None,
                    zeroed,
                    precision,
                }),
                Vec::new(),
            )
        })
    }

    /// A kernel on row-major `tensors`, each given by its axes. The last is the result.
    fn dense<const N: usize>(
        self,
        axes: &[(Role, i64)],
        tensors: [&[usize]; N],
        kind: impl FnOnce([Access; N]) -> (KernelKind, Vec<Store>),
    ) -> (Kernel, Vec<usize>) {
        let elements = |along: &[usize]| along.iter().map(|&axis| axes[axis].1).product::<i64>();
        let (kind, stores) = kind(std::array::from_fn(|buffer| {
            let along = tensors[buffer];
            let term = |place: usize| (Atom::Axis(along[place]), Size::Fixed(elements(&along[place + 1..])));
            let mut terms: Vec<_> = (0..along.len()).map(term).collect();
            terms.sort_by_key(|&(atom, _)| atom);
            Access { buffer, index: Index { offset: Size::Fixed(0), terms } }
        }));
        let has_bytes = self.precision == Precision::INT8;
        let buffer = |number: usize| {
            let written = number + 1 == N;
            let dtype = if written {
                DType::F32
            } else if has_bytes && number == 0 {
                DType::U8
            } else {
                self.precision.storage()
            };
            Buffer { dtype, written, alignment: 16, packable: false, packed: false }
        };
        let mut body = vec![Inst {
            op: Op::Accumulator,
            ty: Type::Data(if has_bytes { DType::I32 } else { DType::F32 }),
        }];
        body.extend(
            has_bytes.then_some(Inst { op: Op::Cast(DType::F32, Value(0)), ty: Type::Data(DType::F32) }),
        );
        let stores =
            stores.into_iter().map(|store| Store { value: Value(body.len() - 1), ..store }).collect();
        let kernel = Kernel {
            axes: axes.iter().map(|&(role, extent)| Axis { extent: Size::Fixed(extent), role }).collect(),
            buffers: (0..N).map(buffer).collect(),
            params: Vec::new(),
            body,
            stores,
            kind,
        };
        (kernel, tensors.map(|along| elements(along) as usize).into())
    }
}

/// The elements in 64 bytes.
fn small_k(precision: Precision) -> i64 {
    64 / precision.storage().size() as i64
}

/// The axes of an operand, from the outermost.
fn layout([mn, k]: [usize; 2], is_transposed: bool) -> [usize; 2] {
    if is_transposed { [k, mn] } else { [mn, k] }
}

fn gemm(contract: Contract, target: Access) -> (KernelKind, Vec<Store>) {
    (KernelKind::Contract(contract), vec![Store { target, value: Value(0), per_row: false }])
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problem, precision, tile, .. } = *self;
        let when = |is_so: bool, text| if is_so { text } else { "" };
        match problem {
            Problem::Matmul { transposed, is_small_k } => {
                let [lhs, rhs] = transposed.map(|it| when(it, "transposed "));
                write!(f, "{precision} matmul of {lhs}A and {rhs}B{}", when(is_small_k, " with a short K"))
            }
            Problem::Im2col { spatial_axes, is_one_image, is_small_k } => {
                let images = if is_one_image { "one image" } else { "several images" };
                write!(
                    f,
                    "{precision} {spatial_axes}-D conv of {images}{}",
                    when(is_small_k, " with few channels")
                )
            }
            Problem::Attention { head_size, .. } => {
                write!(f, "{precision} attention with heads of {head_size}")
            }
        }?;
        write!(f, ", tile {tile}")
    }
}
