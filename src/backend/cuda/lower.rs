//! From the scheduler's plan to a launch plan, with the source of its functions and its weights' tensors.

use std::ops::RangeInclusive;

use fusegraph_codegen::cuda::{self as codegen, Candidates, Count, Hardware, MAX_INDEX32};
use rustc_hash::FxHashMap;

use super::plan::{ALIGNMENT, Argument, Call, Function, LaunchPlan, Lookup, TensorMap, Variant, Weight};
use super::sources::Sources;
use crate::backend::formula::{Expr, Formula, Formulas, Limit, Verdict};
use crate::backend::plan::{Base, Buffer, Pointer, RunPlan, WeightForm};
use crate::error::Result;
use crate::fuse;
use crate::schedule::Plan;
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

    // A constant is a weight for each layout that it is read in.
    let (mut weights, mut tensors, mut numbers) = (Vec::new(), Vec::new(), FxHashMap::default());
    let run = RunPlan::new(plan, &mut formulas, |launch, place, tensor| {
        let (launch, buffer) = (&work.launches[launch], work.launches[launch].arguments[place].buffer);
        let packing = candidate_sets[launch.kernel].packing.clone();
        let packing = packing.and_then(|(packed, packing)| (packed == place).then_some(packing));
        let fuse::Buffer { dtype, elements, .. } = work.buffers[buffer];
        let (dtype, elements) =
            packing.as_ref().map_or((dtype, elements), |it| (it.dtype, it.elements.into()));
        let number = *numbers.entry((buffer, packing)).or_insert_with_key(|(_, packing)| {
            weights.push(Weight { tensor: tensors.len(), packing: packing.clone() });
            tensors.push(tensor.clone());
            weights.len() - 1
        });
        WeightForm { number, dtype, elements }
    });
    let mut lowering = Lowering {
        work,
        candidate_sets: &candidate_sets,
        formulas,
        run,
        function_variants: Vec::new(),
        function_numbers: FxHashMap::default(),
        lookups: Vec::new(),
        bad_indices: None,
    };
    lowering.reserve_bad_indices();
    let variants = (0..work.launches.len()).map(|launch| lowering.variants(launch)).collect();
    let Lowering { formulas, run, function_variants, lookups, .. } = lowering;

    let function = |&(kernel, variant): &(usize, codegen::Variant)| {
        let geometry = &candidate_sets[kernel].configs[variant.config].geometry;
        let (kind, width) = (work.kernels[kernel].kind.name(), if variant.index64 { "_index64" } else { "" });
        let name = format!("{kind}_{kernel}_variant_{}{width}", variant.config);
        Function {
            name,
            threads: geometry.threads,
            shared_bytes: geometry.shared_bytes,
            blocks_per_sm: geometry.is_persistent.then_some(geometry.blocks_per_sm),
            pdl: candidate_sets[kernel].hardware.target.supports_pdl(),
        }
    };
    let functions = function_variants.iter().map(function).collect();
    Ok(Lowered {
        is_bounded: formulas.are_bounded(),
        plan: LaunchPlan {
            run: RunPlan { formulas: formulas.finish(), ..run },
            weights,
            functions,
            variants,
            lookups,
        },
        sources: Sources::new(work, candidate_sets, function_variants),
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

struct Lowering<'a> {
    work: &'a fuse::Work,
    candidate_sets: &'a [Candidates],
    formulas: Formulas,
    run: RunPlan,
    /// The kernel and the variant of each function.
    function_variants: Vec<(usize, codegen::Variant)>,
    function_numbers: FxHashMap<(usize, codegen::Variant), usize>,
    lookups: Vec<Lookup>,
    /// The buffer with an `i64` for each lookup, if there are any, and its offset in the workspace.
    bad_indices: Option<(usize, Expr)>,
}

impl Lowering<'_> {
    /// Makes room at the end of the workspace for the index that each lookup leaves if it fails.
    fn reserve_bad_indices(&mut self) {
        let work = self.work;
        let count: usize = work.launches.iter().map(|launch| work.kernels[launch.kernel].lookups()).sum();
        let (bytes, start) = (count * size_of::<i64>(), self.run.workspace_bytes);
        if count > 0 {
            self.bad_indices = Some((self.run.buffers.len(), start));
            self.run.buffers.push(Buffer {
                base: Base::Workspace(start),
                dtype: DType::I64,
                bytes: Expr::Known(bytes as i64),
            });
        }
        self.run.workspace_bytes =
            self.formulas.push(Formula::Sum(start, Expr::Known(bytes.next_multiple_of(ALIGNMENT) as i64)));
    }

    /// Lists a launch's lookups, and gives the arguments with which its kernel reports a failure or learns of one.
    fn failure_arguments(&mut self, number: usize) -> Vec<Argument> {
        let launch = &self.work.launches[number];
        let (first, kernel) = (self.lookups.len(), &self.work.kernels[launch.kernel]);
        let count = kernel.lookups();
        let Some((buffer, start)) = self.bad_indices.filter(|_| count > 0) else {
            return kernel.in_place_loads().take(1).map(|_| Argument::FailureFlag).collect();
        };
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
        let pointers = &mut self.run.launches[number].pointers;
        pointers.push(Pointer { buffer, written: true, cursors: Vec::new() });
        vec![
            Argument::FailureFlag,
            Argument::Pointer(pointers.len() - 1),
            Argument::Int32(Expr::Known(first as i64)),
        ]
    }

    fn variants(&mut self, launch: usize) -> Vec<Variant> {
        let (failure, params) = (self.failure_arguments(launch), self.run.launches[launch].params.clone());
        let launch = &self.work.launches[launch];
        let candidates = &self.candidate_sets[launch.kernel];
        let index_bound =
            |formulas: &mut Formulas| formulas.count(&candidates.index_bound(Count::from), &params);
        let widths = match self.formulas.at_most(index_bound, MAX_INDEX32) {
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
        variants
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

    /// The calls of one variant of a kernel, with the arguments that the emitter declares.
    fn variant(
        &mut self,
        launch: &fuse::Launch,
        variant: codegen::Variant,
        params: &[Expr],
        failure: &[Argument],
    ) -> Variant {
        let function = *self.function_numbers.entry((launch.kernel, variant)).or_insert_with_key(|&key| {
            self.function_variants.push(key);
            self.function_variants.len() - 1
        });
        let geometry = &self.candidate_sets[launch.kernel].configs[variant.config].geometry;
        let blocks = self.formulas.count(&geometry.blocks, params);
        let map = |map: &codegen::TensorMap| TensorMap {
            pointer: map.pointer,
            offset: map.offset.get(params),
            axes: map.axes.iter().map(|axis| axis.map(|size| size.get(params))).collect(),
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
}
