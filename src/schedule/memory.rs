//! Slots of the workspace: a buffer reuses one whose last buffer is provably dead.

use super::streams::Clock;
use super::{Slot, Task, accesses};
use crate::fuse::{StorageClass, Work};

/// How many of the most recently freed slots are tried, which keeps planning linear.
const SEARCHED_SLOTS: usize = 64;

pub(super) fn assign(work: &Work, tasks: &[Task], clocks: &[Clock]) -> Vec<Slot> {
    // The tasks that touch each buffer, in order.
    let mut users = vec![Vec::<usize>::new(); work.buffers.len()];
    let mut touched = vec![Vec::new(); tasks.len()];
    for (number, task) in tasks.iter().enumerate() {
        for (buffer, _) in accesses(work, &task.step) {
            if matches!(work.buffers[buffer].class, StorageClass::Workspace)
                && users[buffer].last() != Some(&number)
            {
                users[buffer].push(number);
                touched[number].push(buffer);
            }
        }
    }

    let (mut slots, mut sizes) = (Vec::<Slot>::new(), Vec::<i64>::new());
    let (mut slot_of, mut ends) = (vec![0; work.buffers.len()], Vec::<Clock>::new());
    let mut free = Vec::<usize>::new();
    for (number, buffers) in touched.iter().enumerate() {
        for &buffer in buffers.iter().filter(|&&buffer| users[buffer][0] == number) {
            let (bytes, mut start, mut end) =
                (work.buffers[buffer].bytes(), clocks[number].clone(), clocks[number].clone());
            for &user in &users[buffer] {
                start.iter_mut().zip(&clocks[user]).for_each(|(all, this)| *all = (*all).min(*this));
                end[tasks[user].stream] = user + 1;
            }
            let size = work.env.typical(bytes);
            let is_over = |slot: usize| ends[slot].iter().zip(&start).all(|(end, start)| end <= start);
            // The smallest slot that is large enough, or else the one that grows least.
            let waste = |&at: &usize| (sizes[free[at]] < size, sizes[free[at]].abs_diff(size));
            let best =
                (0..free.len()).rev().take(SEARCHED_SLOTS).filter(|&at| is_over(free[at])).min_by_key(waste);
            let slot = best.map(|at| free.remove(at)).unwrap_or_else(|| {
                slots.push(Slot { buffers: Vec::new(), bytes: Vec::new() });
                sizes.push(0);
                ends.push(Clock::new());
                slots.len() - 1
            });
            slots[slot].buffers.push(buffer);
            if !slots[slot].bytes.iter().any(|&other| work.env.at_most(bytes, other)) {
                slots[slot].bytes.retain(|other| !work.env.at_most(*other, bytes));
                slots[slot].bytes.push(bytes);
            }
            (sizes[slot], ends[slot], slot_of[buffer]) = (sizes[slot].max(size), end, slot);
        }
        free.extend(
            buffers
                .iter()
                .filter(|&&buffer| users[buffer].last() == Some(&number))
                .map(|&buffer| slot_of[buffer]),
        );
    }
    slots
}
