//! The run plan: a scheduled graph as plain data, in which every number is a formula of the named sizes.
//!
//! It says where each launch's buffers are and in what order launches run, and nothing of what they compute. So
//! it is the same for every device. A back end adds its kernels, by the numbers of the launches.

use rustc_hash::FxHashMap;

use super::formula::{Expr, Formula, Formulas};
use crate::fuse::{self, Motion, StorageClass};
use crate::schedule::{self, SLOT_ALIGNMENT, Task};
use crate::tensor::{DType, Dim, Tensor};

#[derive(Clone)]
pub(crate) struct RunPlan {
    pub formulas: Vec<Formula>,
    pub buffers: Vec<Buffer>,
    /// The bytes of the workspace's buffers. A back end may put more of its own after those.
    pub workspace_bytes: Expr,
    /// The outputs that must start a run holding their state, which is then not read as an input.
    pub in_place: Vec<usize>,
    /// Those of them that a run which fails leaves as they were.
    pub guarded: Vec<usize>,
    pub launches: Vec<Launch>,
    /// The steps of each loop.
    pub loops: Vec<Expr>,
    pub streams: usize,
    /// In the order of submission. Running them one after another is always right.
    pub tasks: Vec<Task>,
}

#[derive(Clone)]
pub(crate) struct Buffer {
    pub base: Base<Expr>,
    pub dtype: DType,
    pub bytes: Expr,
}

/// Where a buffer starts.
#[derive(Clone, Copy)]
pub(crate) enum Base<Offset = usize> {
    /// The run's input with this number, states included.
    Input(usize),
    /// The run's output with this number. The new values of states come last.
    Output(usize),
    /// The back end's weight with this number.
    Weight(usize),
    /// This many bytes into the workspace.
    Workspace(Offset),
}

/// One use of a kernel.
#[derive(Clone)]
pub(crate) struct Launch {
    pub pointers: Vec<Pointer>,
    /// Sizes at which these are the same can share the kernel's binding.
    pub params: Vec<Expr>,
}

#[derive(Clone)]
pub(crate) struct Pointer {
    pub buffer: usize,
    pub written: bool,
    /// Their moves add up.
    pub cursors: Vec<Cursor>,
}

/// Moves a pointer at each step of a loop around the launch.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<Stride = Expr> {
    /// The loop's number.
    pub scope: usize,
    pub motion: Motion,
    /// In bytes. It may be negative.
    pub stride: Stride,
}

/// A constant in the form that a back end keeps it in.
pub(crate) struct WeightForm {
    pub number: usize,
    pub dtype: DType,
    pub elements: Dim,
}

impl RunPlan {
    /// `weight(launch, argument, tensor)` places a constant that a launch reads. The caller moves `formulas`
    /// into the plan once it has added its own.
    pub fn new(
        schedule::Plan { work, tasks, streams, slots }: &schedule::Plan,
        formulas: &mut Formulas,
        mut weight: impl FnMut(usize, usize, &Tensor) -> WeightForm,
    ) -> Self {
        let (offsets, workspace_bytes) = lay_out(slots, work.buffers.len(), formulas);
        let mut donated: Vec<usize> = (0..work.buffers.len()).collect();
        work.donations.iter().for_each(|donation| donated[donation.old] = donation.new);

        let (mut buffers, mut numbers, mut launches) = (Vec::new(), FxHashMap::default(), Vec::new());
        for (number, launch) in work.launches.iter().enumerate() {
            let pointer = |(place, argument): (usize, &fuse::Argument)| {
                let source = donated[argument.buffer];
                let &fuse::Buffer { dtype, elements, ref class } = &work.buffers[source];
                let (base, form) = match *class {
                    StorageClass::Input(input) => (Base::Input(input), None),
                    StorageClass::Output(output) => (Base::Output(output), None),
                    StorageClass::Workspace => (Base::Workspace(offsets[source]), None),
                    StorageClass::Constant(ref tensor) => {
                        let form = weight(number, place, tensor);
                        (Base::Weight(form.number), Some(form))
                    }
                };
                let buffer =
                    *numbers.entry((source, form.as_ref().map(|it| it.number))).or_insert_with(|| {
                        let (dtype, elements) = form.map_or((dtype, elements), |it| (it.dtype, it.elements));
                        buffers.push(Buffer { base, dtype, bytes: formulas.dim(elements * dtype.size()) });
                        buffers.len() - 1
                    });
                let cursor = |&fuse::Cursor { scope, stride, motion }: &fuse::Cursor| Cursor {
                    scope,
                    motion,
                    stride: formulas.dim(stride * dtype.size()),
                };
                let written = work.kernels[launch.kernel].buffers[place].written;
                Pointer { buffer, written, cursors: argument.cursors.iter().map(cursor).collect() }
            };
            let pointers = launch.arguments.iter().enumerate().map(pointer).collect();
            launches.push(Launch {
                pointers,
                params: launch.params.iter().map(|&it| formulas.dim(it)).collect(),
            });
        }
        Self {
            formulas: Vec::new(),
            buffers,
            workspace_bytes,
            in_place: work.in_place.clone(),
            guarded: work.donations.iter().map(|donation| donation.output).collect(),
            launches,
            loops: work.loops.iter().map(|scan| formulas.dim(scan.steps)).collect(),
            streams: *streams,
            tasks: tasks.clone(),
        }
    }
}

/// Lays the slots out one after another. Gives the offset of each buffer that is in one, and where they end.
fn lay_out(slots: &[schedule::Slot], buffers: usize, formulas: &mut Formulas) -> (Vec<Expr>, Expr) {
    let mut offsets = vec![Expr::Known(0); buffers];
    let end = slots.iter().fold(Expr::Known(0), |start, slot| {
        slot.buffers.iter().for_each(|&buffer| offsets[buffer] = start);
        let largest = slot.bytes.iter().fold(Expr::Known(0), |max, &bytes| {
            let bytes = formulas.dim(bytes);
            formulas.push(Formula::Max(max, bytes))
        });
        let bytes = formulas.round_up(largest, SLOT_ALIGNMENT as i64);
        formulas.push(Formula::Sum(start, bytes))
    });
    (offsets, end)
}
