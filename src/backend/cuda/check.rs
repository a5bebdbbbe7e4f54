//! Checks a launch plan that comes from a file, so that it refers to nothing that is not there.
//!
//! What its kernels do, and which arguments they take, is beyond checking: they are code.

use super::plan::{Argument, LaunchPlan, PackedAxis, Packing, TensorMap};
use crate::backend::plan::Base;
use crate::error::{Result, ensure};
use crate::schedule::Step;
use crate::tensor::Tensor;

/// Far more than any plan has use for.
const MAX_STREAMS: usize = 64;
const MAX_PACKED_AXES: usize = 64;
const MAX_PACKED_ELEMENTS: usize = 1 << 40;

impl LaunchPlan {
    /// Checks that it refers only to what there is, in a program with this many inputs and outputs.
    pub fn check(&self, inputs: usize, outputs: usize, tensors: &[Tensor]) -> Result<()> {
        let run = &self.run;
        let buffers = run.buffers.iter().all(|buffer| match buffer.base {
            Base::Input(input) => input < inputs,
            Base::Output(output) => output < outputs,
            Base::Weight(weight) => weight < self.weights.len(),
            Base::Workspace(_) => true,
        });
        let weights = self.weights.iter().all(|weight| {
            let fits = |tensor: &Tensor| {
                weight.packing.as_ref().is_none_or(|it| is_in_bounds(it, tensor.elements()))
            };
            tensors.get(weight.tensor).is_some_and(fits)
        });
        let launches = run.launches.iter().zip(&self.variants).all(|(launch, variants)| {
            let exists = |argument: &Argument| !matches!(*argument, Argument::Pointer(it) if it >= launch.pointers.len());
            let is_sound = |map: &TensorMap| map.pointer < launch.pointers.len();
            let mut calls = variants.iter().flat_map(|variant| &variant.calls);
            variants.last().is_some_and(|variant| variant.limits.is_empty())
                && calls.all(|call| {
                    call.function < self.functions.len() && call.arguments.iter().all(exists) && call.maps.iter().all(is_sound)
                })
                && launch.pointers.iter().all(|pointer| {
                    pointer.buffer < run.buffers.len() && pointer.cursors.iter().all(|it| it.scope < run.loops.len())
                })
        });
        let tasks = run.tasks.iter().enumerate().all(|(number, task)| {
            task.stream < run.streams
                && task.waits.iter().all(|&earlier| earlier < number)
                && self.has(&task.step)
        });
        let streams = (1..=MAX_STREAMS).contains(&run.streams);
        let parts = [
            ("buffers", buffers),
            ("weights", weights),
            ("launches", launches),
            ("tasks", tasks),
            ("streams", streams),
        ];
        for (part, is_sound) in parts {
            ensure!(is_sound, Format, "the {part} of a launch plan are out of range");
        }
        Ok(())
    }

    fn has(&self, step: &Step) -> bool {
        match step {
            Step::Launch(launch) => *launch < self.variants.len(),
            Step::Loop(scope, body) => {
                *scope < self.run.loops.len() && body.iter().all(|step| self.has(step))
            }
        }
    }
}

/// Whether a packing's copy stays within a source of this many elements and within its target.
fn is_in_bounds(packing: &Packing, source_elements: usize) -> bool {
    let points = packing
        .axes
        .iter()
        .try_fold(1_usize, |points, axis| points.checked_mul(axis.extent.try_into().ok()?));
    let is_small = packing.axes.len() <= MAX_PACKED_AXES && packing.elements <= MAX_PACKED_ELEMENTS;
    let is_inside = |start: i64, stride: fn(&PackedAxis) -> i64, elements: usize| {
        let spans = packing.axes.iter().map(|axis| i128::from(axis.extent - 1) * i128::from(stride(axis)));
        let (low, high) = spans.fold((0, 0), |(low, high), span| (low + span.min(0), high + span.max(0)));
        i128::from(start) + low >= 0 && i128::from(start) + high < elements as i128
    };
    match points.filter(|&points| is_small && points <= packing.elements) {
        None => false,
        Some(0) => true,
        Some(_) => {
            is_inside(packing.offset, |axis| axis.source_stride, source_elements)
                && is_inside(0, |axis| axis.target_stride, packing.elements)
        }
    }
}
