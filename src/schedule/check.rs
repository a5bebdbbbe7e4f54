//! Checks a finished plan from its streams and waits alone, so that a fault in the scheduler is an
//! error at compile time and never a race.

use fusegraph_codegen::ir::KernelKind;

use super::Plan;
use crate::error::{Result, ensure};
use crate::fuse::{Donation, Motion};

/// What a launch does to a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Touch {
    /// Writes a part that no other such launch does.
    Fill,
    /// Writes over what was filled: a scatter, or a step that gives a carry its next value.
    Overwrite,
    Read,
    /// Reads a carry as the step before left it.
    ReadCarry,
}

#[derive(Clone, Copy)]
struct Use {
    task: usize,
    /// The launch's place in the order of submission.
    turn: usize,
    touch: Touch,
}

pub(super) fn check(plan: &Plan) -> Result<()> {
    let uses = uses(plan)?;
    let ended = ended(plan);
    let stream = |it: &Use| plan.tasks[it.task].stream;
    let task_precedes = |a: &Use, b: &Use| Some(a.task) <= ended[b.task][stream(a)];
    let precedes = |a: &Use, b: &Use| if a.task == b.task { a.turn < b.turn } else { task_precedes(a, b) };
    // Within a stream launches are in order, so each stream's last use of a buffer speaks for the others.
    let latest = |buffer: usize, touch: Option<Touch>| {
        let mut latest = vec![None; plan.streams];
        let chosen = uses[buffer].iter().filter(|it| touch.is_none_or(|touch| it.touch == touch));
        chosen.for_each(|it| latest[stream(it)] = Some(it));
        latest.into_iter().flatten().collect::<Vec<_>>()
    };

    for (buffer, all) in uses.iter().enumerate() {
        let [fills, overwrites] = [Touch::Fill, Touch::Overwrite].map(|touch| latest(buffer, Some(touch)));
        for it in all {
            let follows = |writes: &[&Use]| writes.iter().all(|write| precedes(write, it));
            let (is_safe, verb) = match it.touch {
                Touch::Fill => continue,
                Touch::Overwrite => (follows(&fills), "write over"),
                Touch::Read => (follows(&fills) && follows(&overwrites), "read"),
                Touch::ReadCarry => (follows(&fills), "read"),
            };
            ensure!(is_safe, Internal, "task {} may {verb} buffer {buffer} before it is written", it.task);
        }
    }
    let (fallible, mut tasks) = (super::fallible(&plan.work), vec![0; plan.work.launches.len()]);
    for (number, task) in plan.tasks.iter().enumerate() {
        task.step.launches().into_iter().for_each(|(launch, _)| tasks[launch] = number);
    }
    let last_fallible = fallible.iter().map(|&launch| tasks[launch]).max();
    for Donation { launch, old, new, .. } in &plan.work.donations {
        let follows = latest(*old, None).iter().all(|read| precedes(read, &uses[*new][0]));
        let is_safe = follows && last_fallible < Some(tasks[*launch]);
        ensure!(is_safe, Internal, "task {} may update buffer {old} too soon", tasks[*launch]);
    }
    for pair in plan.slots.iter().flat_map(|slot| slot.buffers.windows(2)) {
        let tenants = latest(pair[0], None);
        let is_free = uses[pair[1]].iter().all(|it| tenants.iter().all(|tenant| task_precedes(tenant, it)));
        ensure!(is_free, Internal, "the buffers {pair:?} share memory and may be in use at once");
    }
    Ok(())
}

/// The uses of each buffer, in the order of submission.
fn uses(Plan { work, tasks, .. }: &Plan) -> Result<Vec<Vec<Use>>> {
    let (mut uses, mut turn) = (vec![Vec::new(); work.buffers.len()], 0);
    let launches = tasks.iter().map(|task| task.step.launches()).enumerate();
    for (task, launch) in
        launches.flat_map(|(task, all)| all.into_iter().map(move |it| (task, &work.launches[it.0])))
    {
        let kernel = &work.kernels[launch.kernel];
        for (argument, formal) in launch.arguments.iter().zip(&kernel.buffers) {
            let is_scatter = matches!(kernel.kind, KernelKind::Scatter(_));
            let touch = match formal.written {
                true if is_scatter || argument.moves(Motion::Next) => Touch::Overwrite,
                true => Touch::Fill,
                false if argument.moves(Motion::Current) => Touch::ReadCarry,
                false => Touch::Read,
            };
            uses[argument.buffer].push(Use { task, turn, touch });
        }
        turn += 1;
    }
    ensure!(turn == work.launches.len(), Internal, "the kernels depend on each other in a cycle");
    Ok(uses)
}

/// For each task and stream, the number of the last task there that is sure to have ended before it starts.
fn ended(plan: &Plan) -> Vec<Vec<Option<usize>>> {
    let mut before: Vec<Vec<Option<usize>>> = Vec::new();
    let mut last = vec![None; plan.streams];
    for (number, task) in plan.tasks.iter().enumerate() {
        let mut ended = vec![None; plan.streams];
        for &earlier in task.waits.iter().chain(&last[task.stream]) {
            ended.iter_mut().zip(&before[earlier]).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
            ended[plan.tasks[earlier].stream] = ended[plan.tasks[earlier].stream].max(Some(earlier));
        }
        before.push(ended);
        last[task.stream] = Some(number);
    }
    before
}

#[cfg(test)]
mod tests {
    use super::super::{Concurrency, Step, schedule};
    use super::*;
    use crate::{DType, Graph, Node, Precision, Scan};

    /// The plan of a function of a vector, with a kernel for each op.
    fn plan(build: impl for<'g> Fn(Node<'g>) -> Node<'g>) -> Plan {
        let graph = Graph::new();
        graph.output("y", build(graph.input("x", DType::F32, [4])));
        let work = crate::fuse::fuse(&graph.into_dag().unwrap(), Precision::F32, false);
        schedule(work, Concurrency::Streams(1)).unwrap()
    }

    fn complaint_with_a_stream_for_the_last_task(mut plan: Plan) -> String {
        (plan.streams, plan.tasks.last_mut().unwrap().stream) = (2, 1);
        check(&plan).unwrap_err().to_string()
    }

    #[test]
    fn a_missing_wait_is_found() {
        let chain = plan(|x| x.exp().sqrt());
        assert!(complaint_with_a_stream_for_the_last_task(chain).contains("may read"));
        let scatter = plan(|x| x.scatter(0, x.graph().iota(4), x));
        assert!(complaint_with_a_stream_for_the_last_task(scatter).contains("may write over"));
    }

    #[test]
    fn a_loop_out_of_order_is_found() {
        let mut plan = plan(|x| x.graph().scan((), x, Scan::new(), |(), x| ((), x.exp().sqrt())).1);
        let Step::Loop(_, body) = &mut plan.tasks[0].step else { panic!("the plan is one loop") };
        body.reverse();
        assert!(check(&plan).unwrap_err().to_string().contains("may read"));
    }

    #[test]
    fn memory_that_is_reused_too_soon_is_found() {
        let mut plan = plan(|x| x.exp().sqrt().sin());
        let second = plan.slots.pop().unwrap();
        plan.slots[0].buffers.extend(second.buffers);
        assert!(check(&plan).unwrap_err().to_string().contains("share memory"));
    }
}
