//! From the scheduler's plan to a launch plan, with the source of its functions and its weights' tensors.

use std::ops::RangeInclusive;

use fusegraph_codegen::cuda::{self as codegen, Candidates, Count, Hardware, MAX_INDEX32};
use rustc_hash::FxHashMap;

use super::formula::{Expr, Formula, Formulas, Limit, Verdict};
use super::plan::{
    ALIGNMENT, Argument, Buffer, Call, Cursor, Function, Launch, LaunchPlan, Lookup, Motion, PackedAxis,
    Packing, Place, Pointer, Step, Task, TensorMap, Variant, Weight,
};
use super::sources::Sources;
use crate::error::{Result, ensure};
use crate::fuse::{self, Home};
use crate::schedule::{self, Plan};
use crate::tensor::{DType, Tensor};

/// A launch plan and what it takes to carry it out. Its launches are numbered as the scheduler's.
pub(crate) struct Lowered {
    pub plan: LaunchPlan,
    pub sources: Sources,
    /// What the plan's weights are made from.
    pub tensors: Vec<Tensor>,
    /// Whether every named size has an upper bound.
    pub is_bounded: bool,
}

/// Plans for `hardware`, leaving out the variants that no sizes within the bounds of `formulas` call for.
/// What is in `formulas` already stays valid in the plan.
pub(crate) fn lower(plan: &Plan, hardware: Hardware, formulas: Formulas) -> Result<Lowered> {
    let candidate_sets = plan.work.kernels.iter().map(|kernel| Candidates::new(kernel, hardware)).collect();
    lower_with(plan, candidate_sets, formulas)
}

/// As [`lower`], with given candidates for each kernel.
pub(crate) fn lower_with(
    plan: &Plan,
    candidate_sets: Vec<Candidates>,
    mut formulas: Formulas,
) -> Result<Lowered> {
    let work = &plan.work;
    let bounded = |(kernel, candidates): (usize, Candidates)| {
        candidates.within(parameter_ranges(work, kernel, &mut formulas))
    };
    let candidate_sets: Vec<_> = candidate_sets.into_iter().enumerate().map(bounded).collect();
    let mut lowering = Lowering {
        work,
        candidate_sets: &candidate_sets,
        formulas,
        offsets: vec![Expr::Known(0); work.buffers.len()],
        buffers: Vec::new(),
        buffer_numbers: FxHashMap::default(),
        weights: Vec::new(),
        tensors: Vec::new(),
        forms: Vec::new(),
        function_numbers: FxHashMap::default(),
        lookups: Vec::new(),
        bad_indices: None,
    };
    let slot_bytes = lowering.workspace(&plan.slots);
    let workspace_bytes = lowering.reserve_bad_indices(slot_bytes);
    let launches = work.launches.iter().map(|launch| lowering.launch(launch)).collect::<Result<_>>()?;
    let Lowering { mut formulas, buffers, weights, tensors, forms, lookups, .. } = lowering;

    let function = |&(kernel, variant): &(usize, codegen::Variant)| {
        let geometry = &candidate_sets[kernel].configs[variant.config].geometry;
        let (kind, width) =
            (work.kernels[kernel].skeleton.name(), if variant.index64 { "_index64" } else { "" });
        let name = format!("{kind}_{kernel}_variant_{}{width}", variant.config);
        Function {
            name,
            threads: geometry.threads,
            shared_bytes: geometry.shared_bytes,
            blocks_per_sm: geometry.is_persistent.then_some(geometry.blocks_per_sm),
            pdl: candidate_sets[kernel].hardware.target.supports_pdl(),
        }
    };
    let functions = forms.iter().map(function).collect();
    let task = |task: &schedule::Task| Task {
        step: step(&task.step),
        stream: task.stream,
        waits: task.waits.clone(),
    };
    let loops = work.loops.iter().map(|scan| formulas.dim(scan.steps)).collect();
    Ok(Lowered {
        is_bounded: formulas.are_bounded(),
        plan: LaunchPlan {
            formulas: formulas.finish(),
            buffers,
            weights,
            workspace_bytes,
            in_place: work.in_place.clone(),
            functions,
            launches,
            loops,
            streams: plan.streams,
            tasks: plan.tasks.iter().map(task).collect(),
            lookups,
        },
        sources: Sources::new(work, candidate_sets, forms),
        tensors,
    })
}

/// The values that each of a kernel's parameters can take, in any of its launches.
fn parameter_ranges(work: &fuse::Work, kernel: usize, formulas: &mut Formulas) -> Vec<RangeInclusive<i64>> {
    let range = |param: usize| {
        let launches = work.launches.iter().filter(|launch| launch.kernel == kernel);
        let ranges = launches.map(|launch| {
            let value = formulas.dim(launch.params[param]);
            formulas.range(value)
        });
        let (min, max) = ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        min..=max
    };
    (0..work.kernels[kernel].params.len()).map(range).collect()
}

fn step(scheduled: &schedule::Step) -> Step {
    match scheduled {
        schedule::Step::Launch(launch) => Step::Launch(*launch),
        schedule::Step::Loop(scope, body) => Step::Loop(*scope, body.iter().map(step).collect()),
    }
}

struct Lowering<'a> {
    work: &'a fuse::Work,
    candidate_sets: &'a [Candidates],
    formulas: Formulas,
    /// Where each of the work's buffers is in the workspace, if that is its home.
    offsets: Vec<Expr>,
    buffers: Vec<Buffer>,
    /// A constant of the work has a buffer for each layout that it is read in.
    buffer_numbers: FxHashMap<(usize, Option<Packing>), usize>,
    weights: Vec<Weight>,
    tensors: Vec<Tensor>,
    /// The kernel and the variant of each function.
    forms: Vec<(usize, codegen::Variant)>,
    function_numbers: FxHashMap<(usize, codegen::Variant), usize>,
    lookups: Vec<Lookup>,
    /// The buffer with an `i64` for each lookup, if there are any, and its offset in the workspace.
    bad_indices: Option<(usize, Expr)>,
}

impl Lowering<'_> {
    /// Lays the slots out one after another, and returns where they end.
    fn workspace(&mut self, slots: &[schedule::Slot]) -> Expr {
        let formulas = &mut self.formulas;
        slots.iter().fold(Expr::Known(0), |start, slot| {
            slot.buffers.iter().for_each(|&buffer| self.offsets[buffer] = start);
            let largest = slot.bytes.iter().fold(Expr::Known(0), |max, &bytes| {
                let bytes = formulas.dim(bytes);
                formulas.push(Formula::Max(max, bytes))
            });
            let bytes = formulas.round_up(largest, ALIGNMENT as i64);
            formulas.push(Formula::Sum(start, bytes))
        })
    }

    /// Makes room after `start` for the index that each lookup leaves if it fails, and returns where that ends.
    fn reserve_bad_indices(&mut self, start: Expr) -> Expr {
        let work = self.work;
        let count: usize = work.launches.iter().map(|launch| work.kernels[launch.kernel].lookups()).sum();
        let bytes = count * size_of::<i64>();
        if count > 0 {
            self.bad_indices = Some((self.buffers.len(), start));
            self.buffers.push(Buffer {
                place: Place::Workspace(start),
                dtype: DType::I64,
                bytes: Expr::Known(bytes as i64),
            });
        }
        self.formulas.push(Formula::Sum(start, Expr::Known(bytes.next_multiple_of(ALIGNMENT) as i64)))
    }

    /// Lists a launch's lookups, and gives the arguments with which its kernel reports their failure.
    fn failure_arguments(&mut self, launch: &fuse::Launch, pointers: &mut Vec<Pointer>) -> Vec<Argument> {
        let (first, count) = (self.lookups.len(), self.work.kernels[launch.kernel].lookups());
        let Some((buffer, start)) = self.bad_indices.filter(|_| count > 0) else { return Vec::new() };
        for site in 0..count {
            let noted = launch.notes.lookups.get(site);
            self.lookups.push(Lookup {
                origin: noted.and_then(|lookup| Some(lookup.origin.as_ref()?.to_string())),
                size: noted.map_or(Expr::Known(0), |lookup| self.formulas.dim(lookup.size)),
                offset: self
                    .formulas
                    .push(Formula::Sum(start, Expr::Known(((first + site) * size_of::<i64>()) as i64))),
            });
        }
        pointers.push(Pointer { buffer, written: true, cursors: Vec::new() });
        vec![
            Argument::FailureFlag,
            Argument::Pointer(pointers.len() - 1),
            Argument::Int32(Expr::Known(first as i64)),
        ]
    }

    fn launch(&mut self, launch: &fuse::Launch) -> Result<Launch> {
        let pointers = (0..launch.arguments.len()).map(|place| self.pointer(launch, place));
        let mut pointers = pointers.collect::<Result<_>>()?;
        let failure = self.failure_arguments(launch, &mut pointers);
        let params: Vec<Expr> = launch.params.iter().map(|&param| self.formulas.dim(param)).collect();
        let candidates = &self.candidate_sets[launch.kernel];
        let narrow = |formulas: &mut Formulas| formulas.count(&candidates.index_bound(Count::from), &params);
        let widths = match self.formulas.at_most(narrow, MAX_INDEX32) {
            Verdict::Always => vec![(false, None)],
            Verdict::Never => vec![(true, None)],
            Verdict::Depends(limit) => vec![(false, Some(limit)), (true, None)],
        };

        let mut variants = Vec::new();
        for (index64, fits) in widths {
            for (number, config) in
                candidates.configs.iter().enumerate().filter(|it| !index64 || it.1.has_index64())
            {
                let Some(limits) = self.open_limits(&config.limits, &params) else { continue };
                let variant = self.variant(launch, candidates.variant(number, index64), &params, &failure);
                variants.push(Variant { limits: limits.iter().copied().chain(fits).collect(), ..variant });
                if limits.is_empty() {
                    break;
                }
            }
        }
        Ok(Launch { pointers, variants })
    }

    /// The limits that the bounds leave open, or `None` if one of them never holds.
    fn open_limits(&mut self, limits: &[codegen::Limit], params: &[Expr]) -> Option<Vec<Limit>> {
        let mut open = Vec::new();
        for limit in limits {
            let count = |formulas: &mut Formulas| formulas.count(&limit.count, params);
            match self.formulas.at_most(count, limit.max) {
                Verdict::Always => {}
                Verdict::Never => return None,
                Verdict::Depends(limit) => open.push(limit),
            }
        }
        Some(open)
    }

    /// The calls of one form of a kernel, with the arguments that the emitter declares.
    fn variant(
        &mut self,
        launch: &fuse::Launch,
        variant: codegen::Variant,
        params: &[Expr],
        failure: &[Argument],
    ) -> Variant {
        let function = *self.function_numbers.entry((launch.kernel, variant)).or_insert_with_key(|&form| {
            self.forms.push(form);
            self.forms.len() - 1
        });
        let geometry = &self.candidate_sets[launch.kernel].configs[variant.config].geometry;
        let blocks = self.formulas.count(&geometry.blocks, params);
        let map = |map: &codegen::TensorMap| TensorMap {
            pointer: map.buffer,
            offset: Expr::of(map.offset, params),
            axes: map.axes.iter().map(|axis| axis.map(|size| Expr::of(size, params))).collect(),
            box_dims: map.box_dims,
            windows: map.windows.clone(),
        };
        let maps: Vec<_> = geometry.maps.iter().map(map).collect();
        let call = |pass: u32| {
            let mut arguments: Vec<_> = (0..launch.arguments.len()).map(Argument::Pointer).collect();
            arguments.extend(params.iter().copied().map(if variant.index64 {
                Argument::Int64
            } else {
                Argument::Int32
            }));
            arguments.extend(failure);
            if geometry.passes > 1 {
                arguments.extend([Argument::Scratch, Argument::Int32(Expr::Known(pass.into()))]);
            }
            Call { function, blocks, arguments, maps: maps.clone() }
        };
        let calls = (0..geometry.passes).map(call).collect();
        let scratch = Formula::Product(blocks, Expr::Known(geometry.scratch_per_block as i64));
        Variant { limits: Vec::new(), scratch_bytes: self.formulas.push(scratch), calls }
    }

    fn pointer(&mut self, launch: &fuse::Launch, place: usize) -> Result<Pointer> {
        let argument = &launch.arguments[place];
        let fuse::Buffer { dtype, home, .. } = &self.work.buffers[argument.buffer];
        let packing =
            self.candidate_sets[launch.kernel].packing.as_ref().filter(|packing| packing.buffer == place);
        let can_be_packed = matches!(home, Home::Constant(_)) && argument.cursors.is_empty();
        ensure!(packing.is_none() || can_be_packed, Internal, "a packable buffer is not a fixed constant");
        let cursor = |cursor: &fuse::Cursor| Cursor {
            scope: cursor.scope,
            stride: self.formulas.dim(cursor.stride * dtype.size()),
            motion: match cursor.motion {
                fuse::Motion::Advance => Motion::Advance,
                fuse::Motion::Current => Motion::Current,
                fuse::Motion::Next => Motion::Next,
            },
        };
        Ok(Pointer {
            cursors: argument.cursors.iter().map(cursor).collect(),
            buffer: self.buffer(argument.buffer, packing.map(Packing::from)),
            written: self.work.kernels[launch.kernel].buffers[place].written,
        })
    }

    fn buffer(&mut self, number: usize, packing: Option<Packing>) -> usize {
        let source = &self.work.buffers[number];
        *self.buffer_numbers.entry((number, packing)).or_insert_with_key(|(_, packing)| {
            let place = match &source.home {
                &Home::Input(input) => Place::Input(input),
                &Home::Output(output) => Place::Output(output),
                Home::Workspace => Place::Workspace(self.offsets[number]),
                Home::Constant(tensor) => {
                    self.weights.push(Weight { tensor: self.tensors.len(), packing: packing.clone() });
                    self.tensors.push(tensor.clone());
                    Place::Weight(self.weights.len() - 1)
                }
            };
            let (dtype, elements) =
                packing.as_ref().map_or((source.dtype, source.elements), |it| (it.dtype, it.elements.into()));
            self.buffers.push(Buffer { place, dtype, bytes: self.formulas.dim(elements * dtype.size()) });
            self.buffers.len() - 1
        })
    }
}

impl From<&codegen::Packing> for Packing {
    fn from(packing: &codegen::Packing) -> Self {
        let &codegen::Packing { buffer: _, dtype, elements, offset, ref axes } = packing;
        let axis = |&codegen::PackedAxis { extent, source_stride, target_stride }| PackedAxis {
            extent,
            source_stride,
            target_stride,
        };
        Self { dtype, elements, offset, axes: axes.iter().map(axis).collect() }
    }
}
