//! Checks a family of tensor-core kernels against the plain kernel, the first time that a GPU needs it.

use fusegraph_codegen::cuda::{Candidates, Config, Hardware, MmaKind, Target};
use fusegraph_codegen::ir::{
    Access, Atom, Attention, Axis, Buffer, Contract, Index, Inst, Kernel, Op, Role, Size, Skeleton, Store,
    Type, Value, Window, ZeroedRows,
};
use parking_lot::Mutex;

use super::trial::Trial;
use crate::Precision;
use crate::device::cuda::Gpu;
use crate::error::{Result, bail};
use crate::tensor::DType;

/// The sizes of the problems. They end inside a tile, and take more steps than a pipeline has stages.
const ROWS: i64 = 136;
const COLUMNS: i64 = 264;
const K: i64 = 328;
const FEATURES: i64 = 64;
/// A matmul's sums are exact. Attention's weights are rounded differently by each family.
const ATTENTION_TOLERANCE: f32 = 1.0 / 128.0;

/// Kernels that are made of the same instructions.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Subject {
    ordinal: usize,
    mma: MmaKind,
    precision: Precision,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Matmul,
    /// Only TMA has instructions of its own for convs: the im2col mode.
    Conv,
    Attention,
}

/// What this process has checked, each with what was wrong with it. It is locked during a check.
static VERDICTS: Mutex<Vec<(Subject, Option<String>)>> = Mutex::new(Vec::new());

/// Whether `mma` may run kernels like this one. Only a family that the target has may be asked about.
pub(super) fn is_trusted(gpu: Gpu, target: Target, kernel: &Kernel, mma: MmaKind) -> Result<bool> {
    let has_windows = kernel.axes_with(Role::Tap).len() + kernel.axes_with(Role::Row).len() > 1;
    let (precision, kind) = match &kernel.skeleton {
        _ if mma == MmaKind::Plain => return Ok(true),
        Skeleton::Contract(it) if mma == MmaKind::Tma && has_windows => (it.precision, Kind::Conv),
        Skeleton::Contract(it) => (it.precision, Kind::Matmul),
        Skeleton::Attention(it) => (it.precision, Kind::Attention),
        _ => return Ok(true),
    };
    let subject = Subject { ordinal: gpu.ordinal(), mma, precision, kind };
    let mut verdicts = VERDICTS.lock();
    if let Some((_, fault)) = verdicts.iter().find(|(known, _)| *known == subject) {
        return Ok(fault.is_none());
    }
    let fault =
        check(gpu, target, subject)?.inspect(|fault| tracing::warn!("{fault}; slower kernels take over"));
    let is_trusted = fault.is_none();
    verdicts.push((subject, fault));
    Ok(is_trusted)
}

/// An error if any check on this GPU has failed.
pub(crate) fn self_check_verdict(gpu: Gpu) -> Result<()> {
    let verdicts = VERDICTS.lock();
    let mut on_gpu = verdicts.iter().filter(|(subject, _)| subject.ordinal == gpu.ordinal());
    match on_gpu.find_map(|(_, fault)| fault.as_ref()) {
        Some(fault) => bail!(Device, "{fault}"),
        None => Ok(()),
    }
}

/// Runs each of the family's tiles, and describes the first difference.
fn check(gpu: Gpu, target: Target, subject: Subject) -> Result<Option<String>> {
    let Subject { mma, precision, kind, .. } = subject;
    let _stage = tracing::info_span!("checking tensor cores").entered();
    let (name, (kernel, elements), tolerance) = match kind {
        Kind::Matmul => ("matmul", matmul(precision), 0.0),
        Kind::Conv => ("conv", conv(precision), 0.0),
        Kind::Attention => ("attention", attention(precision), ATTENTION_TOLERANCE),
    };
    let candidates = Candidates::new(&kernel, Hardware { target, ..gpu.hardware() });
    let legal = candidates.legal(&[]);
    let of = |mma| legal.iter().filter(move |it| it.mma() == mma && it.geometry.passes == 1);
    let configs: Vec<Config> = of(MmaKind::Plain).take(1).chain(of(mma)).cloned().collect();
    let results = Trial {
        gpu,
        kernel: &kernel,
        candidates: &candidates,
        configs: &configs,
        params: &[],
        elements: &elements,
    }
    .results()?;

    let mut pairs = results[1..].iter().flat_map(|result| result.iter().zip(&results[0]));
    let difference = pairs.find(|&(got, wanted)| got.is_nan() || (got - wanted).abs() > tolerance);
    Ok(difference.map(|(got, wanted)| {
        format!(
            "self-check failed on the {}: a {precision} {name} with {mma} gives {got} where the plain \
             kernel gives {wanted}",
            gpu.name()
        )
    }))
}

/// A kernel and the elements of its buffers.
type Problem = (Kernel, Vec<usize>);

/// Both operands are row-major, so the right one is read transposed.
fn matmul(precision: Precision) -> Problem {
    let axes = [(Role::Row, ROWS), (Role::Column, COLUMNS), (Role::Depth, K)];
    problem(precision, &axes, [&[0, 2], &[2, 1], &[0, 1]], |[lhs, rhs, target]| {
        gemm(Contract { lhs, rhs, windows: Vec::new(), precision }, target)
    })
}

/// Two images of 9 by 8 pixels, under windows that differ along each axis in every way.
fn conv(precision: Precision) -> Problem {
    use Role::{Column, Depth, Row, Tap};
    let axes = [(Row, 2), (Row, 5), (Row, 6), (Column, FEATURES), (Tap, 3), (Tap, 2), (Depth, FEATURES)];
    let window = |axis: usize, [stride, dilation]: [i64; 2], sizes: [i64; 3]| {
        let [padding, size, step] = sizes.map(Size::Fixed);
        Window { row: 1 + axis, tap: 4 + axis, stride, dilation, padding, size, step }
    };
    let windows = vec![window(0, [2, 1], [1, 9, 8 * FEATURES]), window(1, [1, 2], [0, 8, FEATURES])];
    let image = 9 * 8 * FEATURES;
    let (kernel, mut elements) =
        problem(precision, &axes, [&[0, 6], &[3, 4, 5, 6], &[0, 1, 2, 3]], |[mut lhs, rhs, target]| {
            lhs.index.terms[0].1 = Size::Fixed(image);
            gemm(Contract { lhs, rhs, windows, precision }, target)
        });
    elements[0] = 2 * image as usize;
    (kernel, elements)
}

fn gemm(contract: Contract, target: Access) -> (Skeleton, Vec<Store>) {
    (Skeleton::Contract(contract), vec![Store { target, value: Value(0), per_row: false }])
}

fn attention(precision: Precision) -> Problem {
    let axes = [(Role::Row, ROWS), (Role::Column, FEATURES), (Role::Key, K), (Role::Depth, FEATURES)];
    problem(precision, &axes, [&[0, 3], &[2, 3], &[2, 1], &[0, 1]], |[query, key, value, output]| {
        let attention =
            Attention { query, key, value, output, score: Value(0), zeroed: ZeroedRows::None, precision };
        (Skeleton::Attention(attention), Vec::new())
    })
}

/// A GEMM or attention on row-major `tensors`, each given by its axes. The last is the result.
fn problem<const N: usize>(
    precision: Precision,
    axes: &[(Role, i64)],
    tensors: [&[usize]; N],
    skeleton: impl FnOnce([Access; N]) -> (Skeleton, Vec<Store>),
) -> Problem {
    let elements = |along: &[usize]| along.iter().map(|&axis| axes[axis].1).product::<i64>();
    let (skeleton, stores) = skeleton(std::array::from_fn(|buffer| {
        let along = tensors[buffer];
        let term = |place: usize| (Atom::Axis(along[place]), Size::Fixed(elements(&along[place + 1..])));
        let mut terms: Vec<_> = (0..along.len()).map(term).collect();
        terms.sort_by_key(|&(atom, _)| atom);
        Access { buffer, index: Index { offset: Size::Fixed(0), terms } }
    }));
    let buffer = |written| {
        let dtype = if written { DType::F32 } else { precision.storage() };
        Buffer { dtype, written, alignment: 16, packable: false }
    };
    let kernel = Kernel {
        axes: axes.iter().map(|&(role, extent)| Axis { extent: Size::Fixed(extent), role }).collect(),
        buffers: (1..=N).map(|count| buffer(count == N)).collect(),
        params: Vec::new(),
        body: vec![Inst { op: Op::Product, ty: Type::Data(DType::F32) }],
        stores,
        skeleton,
    };
    (kernel, tensors.map(|along| elements(along) as usize).into())
}
