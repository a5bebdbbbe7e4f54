//! Gives each PTX register a row of the register file.
//!
//! NVRTC names a new register for nearly every value. Those that live within one basic block share
//! rows here, which keeps an unrolled loop's registers in the first-level cache.

use crate::machine::warp::Register;
use crate::ptx::body::{Body, Operand};

#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    /// Whether the first statement that names the register sets it in all of its lanes.
    starts_with_write: bool,
}

/// The row of each register, and the number of rows used from `first_row` on.
pub fn assign(body: &Body, first_row: u32) -> (Vec<Register>, u32) {
    let mut lives: Vec<Option<Life>> = vec![None; body.registers.len()];
    let mut is_pinned = vec![false; body.registers.len()];
    for (at, statement) in body.statements.iter().enumerate() {
        // Sources go first, so that a register both read and written counts as read.
        let guard = statement.guard.iter().map(|guard| (usize::MAX, guard));
        for (place, operand) in guard.chain(statement.operands.iter().enumerate().rev()) {
            let starts_with_write =
                place == 0 && statement.guard.is_none() && !matches!(operand, Operand::Address { .. });
            operand.visit_registers(&mut |register| {
                lives[register].get_or_insert(Life { first: at, last: at, starts_with_write }).last = at;
                // An asynchronous product uses its registers after its statement.
                is_pinned[register] |= statement.name.starts_with("wgmma");
            });
        }
    }

    // Control can enter only at a label, so a life with no label in it is a straight line.
    let mut labels = body.labels.clone();
    labels.sort_unstable();
    let block_of = |at: usize| labels.partition_point(|&label| label <= at);

    let mut rows = vec![Register(0); lives.len()];
    let mut count = first_row;
    let is_wide = |register: usize| usize::from(body.registers[register].bits == 64);
    let mut fresh = |register: usize| {
        let row = Register(count);
        count += 1 + is_wide(register) as u32;
        row
    };
    let mut events = Vec::new();
    for (register, life) in lives.iter().enumerate() {
        let Some(life) = life else { continue };
        if life.starts_with_write && !is_pinned[register] && block_of(life.first) == block_of(life.last) {
            events.extend([(life.first, false, register), (life.last, true, register)]);
        } else {
            rows[register] = fresh(register);
        }
    }
    events.sort_unstable();
    let mut free = [Vec::new(), Vec::new()];
    for (_, is_end, register) in events {
        let free = &mut free[is_wide(register)];
        if is_end {
            free.push(rows[register]);
        } else {
            rows[register] = free.pop().unwrap_or_else(|| fresh(register));
        }
    }
    (rows, count)
}
