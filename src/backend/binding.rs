//! A run plan bound to one set of sizes, and the walk over its launches.

use std::sync::Arc;

use smallvec::SmallVec;

use super::formula::Values;
use super::plan::{Base, Cursor, Pointer, RunPlan};
use crate::error::{Error, Result};
use crate::schedule::Step;

/// How many sets of sizes a program keeps bound.
pub(super) const KEPT_BINDINGS: usize = 64;

/// `K` is a kernel as its back end has bound it.
pub(super) struct Binding<K> {
    launches: Vec<BoundLaunch<K>>,
    /// The steps of each loop.
    steps: Vec<usize>,
    pub workspace_bytes: usize,
}

struct BoundLaunch<K> {
    params: SmallVec<[Option<i64>; 4]>,
    kernel: Arc<K>,
    pointers: Vec<(Base, SmallVec<[Cursor<i64>; 1]>)>,
}

/// A launch at the present step of each loop around it.
pub(super) struct Visit<'a, K> {
    pub number: usize,
    launch: &'a BoundLaunch<K>,
    positions: &'a [usize],
}

impl<K> Binding<K> {
    /// Binds the plan. `bind(launch)` is called only where the launch's parameters differ from those in `earlier`.
    pub fn new<E: From<Error>>(
        plan: &RunPlan,
        values: &Values<'_>,
        earlier: Option<&Self>,
        mut bind: impl FnMut(usize) -> Result<Arc<K>, E>,
    ) -> Result<Self, E> {
        let pointer = |pointer: &Pointer| {
            let base = match plan.buffers[pointer.buffer].base {
                Base::Input(input) => Base::Input(input),
                Base::Output(output) => Base::Output(output),
                Base::Weight(weight) => Base::Weight(weight),
                Base::Workspace(offset) => Base::Workspace(values.count(offset)?),
            };
            let cursor =
                |&Cursor { scope, motion, stride }| Ok(Cursor { scope, motion, stride: values.get(stride)? });
            Ok((base, pointer.cursors.iter().map(cursor).collect::<Result<_>>()?))
        };
        let (mut launches, mut fresh) = (Vec::with_capacity(plan.launches.len()), 0);
        for (number, launch) in plan.launches.iter().enumerate() {
            let params: SmallVec<_> = launch.params.iter().map(|&param| values.get(param).ok()).collect();
            let same = earlier.map(|it| &it.launches[number]).filter(|it| it.params == params);
            fresh += usize::from(same.is_none());
            let kernel = same.map_or_else(|| bind(number), |it| Ok(it.kernel.clone()))?;
            let pointers = launch.pointers.iter().map(pointer).collect::<Result<_>>()?;
            launches.push(BoundLaunch { params, kernel, pointers });
        }
        tracing::debug!("bound {fresh} of {} launches", launches.len());
        let steps = plan.loops.iter().map(|&steps| values.count(steps)).collect::<Result<_>>()?;
        Ok(Self { launches, steps, workspace_bytes: values.count(plan.workspace_bytes)? })
    }

    pub fn kernel(&self, launch: usize) -> &K {
        &self.launches[launch].kernel
    }

    /// The sum of `count` over the launches of `step`, at every step of every loop.
    pub fn total(&self, step: &Step, count: impl Fn(&K) -> usize) -> usize {
        let each = step.launches().into_iter().map(|(launch, scopes)| {
            scopes
                .iter()
                .map(|&scope| self.steps[scope])
                .fold(count(self.kernel(launch)), usize::saturating_mul)
        });
        each.fold(0, usize::saturating_add)
    }

    /// Visits the launches of `step` in order, at every step of every loop.
    pub fn walk<E>(
        &self,
        step: &Step,
        mut visit: impl FnMut(Visit<'_, K>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.walk_at(step, &mut SmallVec::<[usize; 4]>::from_elem(0, self.steps.len()), &mut visit)
    }

    /// `positions` has the step that each loop is at.
    fn walk_at<E>(
        &self,
        step: &Step,
        positions: &mut [usize],
        visit: &mut impl FnMut(Visit<'_, K>) -> Result<(), E>,
    ) -> Result<(), E> {
        match *step {
            Step::Launch(number) => visit(Visit { number, launch: &self.launches[number], positions }),
            Step::Loop(scope, ref body) => (0..self.steps[scope]).try_for_each(|position| {
                positions[scope] = position;
                body.iter().try_for_each(|step| self.walk_at(step, positions, visit))
            }),
        }
    }
}

impl<'a, K> Visit<'a, K> {
    pub fn kernel(&self) -> &'a K {
        &self.launch.kernel
    }

    /// Each pointer's buffer, and how many bytes the loops have moved it.
    pub fn pointers(&self) -> impl Iterator<Item = (Base, i64)> {
        self.launch.pointers.iter().map(|(base, cursors)| {
            let moved = |it: &Cursor<i64>| {
                it.stride.wrapping_mul(it.motion.position(self.positions[it.scope]) as i64)
            };
            (*base, cursors.iter().map(moved).fold(0, i64::wrapping_add))
        })
    }
}
