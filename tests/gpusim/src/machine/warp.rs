//! A warp: its registers, 32 lanes to a row, and where each of its lanes is in the program.
//!
//! Lanes at one instruction run together. The group that is furthest back runs first, so groups
//! that a branch has split meet again at the first instruction that they share.

use super::asynchronous::InFlight;
use super::block::Block;
use super::{Flow, Instruction, Kernel};
use crate::fault::{Result, ensure};

/// One bit for each lane.
pub type Mask = u32;
pub const ALL_LANES: Mask = !0;

/// The lanes of a mask, in order.
#[inline(always)]
pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// A value for each lane, computed by a loop plain enough to be vectorised.
#[inline(always)]
pub fn each_lane<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; 32] {
    let mut values = [T::default(); 32];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

/// The lanes for which a condition holds.
#[inline(always)]
pub fn lanes_where(mut condition: impl FnMut(usize) -> bool) -> Mask {
    (0..32).fold(0, |mask, lane| mask | u32::from(condition(lane)) << lane)
}

/// A row of the register file. A 64-bit value keeps its upper half in the next row; a predicate is
/// 0 or 1; the bits above a narrow value mean nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Register(pub u32);

impl Register {
    pub fn upper(self) -> Self {
        Self(self.0 + 1)
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Row([u32; 32]);

/// A type that a register can be read or written as.
pub trait Value: Copy + Default + 'static {
    const IS_WIDE: bool = size_of::<Self>() == 8;
    fn from_raw(bits: u64) -> Self;
    fn to_raw(self) -> u64;
}

macro_rules! values {
    ($($type:ty: $from:expr, $to:expr;)*) => {$(
        impl Value for $type {
            #[inline(always)]
            fn from_raw(bits: u64) -> Self { ($from)(bits) }
            #[inline(always)]
            fn to_raw(self) -> u64 { ($to)(self) }
        }
    )*};
    ($($integer:ty),*) => { values!($($integer: |bits| bits as $integer, |value| value as u64;)*); };
}

values!(u16, i16, u32, i32, u64, i64);
values! {
    bool: |bits| bits as u32 != 0, u64::from;
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    f64: f64::from_bits, f64::to_bits;
}

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Group {
    pub at: u32,
    pub mask: Mask,
    is_stalled: bool,
}

pub struct Warp {
    pub index: usize,
    /// The lanes that have not exited.
    pub live: Mask,
    /// The live lanes that are not running now, furthest back first.
    pub groups: Vec<Group>,
    /// The local memory of each lane in turn.
    pub local: Vec<u8>,
    pub in_flight: InFlight,
    pub steps: u64,
    /// The kernel may start before earlier ones end, and this warp has not waited for them.
    pub is_early: bool,
    rows: Vec<Row>,
}

impl Warp {
    pub fn new(kernel: &Kernel, index: usize) -> Self {
        let (rows, local) = (vec![Row([!0; 32]); kernel.rows], vec![0; 32 * kernel.local_bytes]);
        let mut warp = Self {
            index,
            live: 0,
            groups: vec![],
            local,
            in_flight: InFlight::default(),
            steps: 0,
            is_early: false,
            rows,
        };
        for &(register, value) in &kernel.constants {
            warp.set(register, ALL_LANES, [value; 32]);
        }
        warp
    }

    /// Puts the warp at the start of a block.
    pub fn start(&mut self, block: &Block) {
        let first = 32 * self.index as u32;
        self.live = ALL_LANES >> (first + 32).saturating_sub(block.launch.geometry.threads());
        self.join(0, self.live);
        // All ones is a NaN or -1, which shows in a result. A fault would be wrong here, since the
        // compiler itself loads padding and unused array elements from local memory.
        self.local.fill(!0);
        self.in_flight = InFlight::default();
        (self.steps, self.is_early) = (0, block.launch.kernel.overlaps);
        for (register, special) in &block.launch.kernel.specials {
            self.set(*register, ALL_LANES, each_lane(|lane| special(block, first + lane as u32)));
        }
    }

    #[inline(always)]
    pub fn row(&self, register: Register) -> &[u32; 32] {
        &self.rows[register.0 as usize].0
    }

    #[inline(always)]
    pub fn get<T: Value>(&self, register: Register) -> [T; 32] {
        let lower = self.row(register);
        let upper = if T::IS_WIDE { self.row(register.upper()) } else { &[0; 32] };
        each_lane(|lane| T::from_raw(u64::from(lower[lane]) | u64::from(upper[lane]) << 32))
    }

    #[inline(always)]
    pub fn set<T: Value>(&mut self, register: Register, mask: Mask, values: [T; 32]) {
        self.set_row(register, mask, each_lane(|lane| values[lane].to_raw() as u32));
        if T::IS_WIDE {
            self.set_row(register.upper(), mask, each_lane(|lane| (values[lane].to_raw() >> 32) as u32));
        }
    }

    #[inline(always)]
    fn set_row(&mut self, register: Register, mask: Mask, values: [u32; 32]) {
        let row = &mut self.rows[register.0 as usize].0;
        *row = match mask {
            ALL_LANES => values,
            _ => each_lane(|lane| if mask & 1 << lane != 0 { values[lane] } else { row[lane] }),
        };
    }

    /// The value in the first lane of `mask`, for operands that all lanes agree on.
    pub fn first<T: Value>(&self, register: Register, mask: Mask) -> T {
        self.get(register)[mask.trailing_zeros() as usize]
    }

    /// The lanes in which a predicate is true.
    #[inline(always)]
    pub fn truth(&self, predicate: Register) -> Mask {
        let row = self.row(predicate);
        lanes_where(|lane| row[lane] != 0)
    }

    /// Runs until every lane has exited or must wait.
    pub fn run(&mut self, block: &mut Block) -> Result {
        self.groups.iter_mut().for_each(|group| group.is_stalled = false);
        while let Some(next) = self.groups.iter().position(|group| !group.is_stalled) {
            let mut group = self.groups.remove(next);
            let meeting = self.groups.get(next).map_or(u32::MAX, |ahead| ahead.at);
            self.run_group(block, &mut group, meeting).map_err(|fault| {
                fault.at(format_args!(
                    "warp {}, `{}`",
                    self.index, block.launch.kernel.texts[group.at as usize]
                ))
            })?;
        }
        Ok(())
    }

    /// Runs one group until it branches, stalls, exits or reaches the group at `meeting`.
    fn run_group(&mut self, block: &mut Block, group: &mut Group, meeting: u32) -> Result {
        let (instructions, start, mask) = (&block.launch.kernel.instructions[..], group.at, group.mask);
        let (flow, active) = loop {
            if group.at == meeting {
                self.steps += u64::from(meeting - start);
                self.join(meeting, mask);
                return Ok(());
            }
            let Instruction { operation, guard, members } = &instructions[group.at as usize];
            let active = guard.map_or(mask, |(predicate, flip)| mask & (self.truth(predicate) ^ flip));
            if active != 0 {
                if members.is_some_and(|members| self.awaited(members, active) & !mask != 0) {
                    break (Flow::Stall, mask);
                }
                match operation(self, block, active)? {
                    Flow::Next => {}
                    flow => break (flow, active),
                }
            }
            group.at += 1;
        };
        self.steps += u64::from(group.at - start) + u64::from(!matches!(flow, Flow::Stall));
        let limit = block.launch.settings.step_limit;
        ensure!(self.steps <= limit, LaunchTimeout, "hang: the warp has run over {limit} instructions");
        match flow {
            Flow::Stall | Flow::Next => {
                let place = self.groups.partition_point(|other| other.at < group.at);
                self.groups.insert(place, Group { is_stalled: true, ..*group });
                return Ok(());
            }
            Flow::Jump(target) => self.join(target, active),
            Flow::JumpEach(targets) => {
                lanes(active).for_each(|lane| self.join(self.row(targets)[lane], 1 << lane))
            }
            Flow::Exit => self.live &= !active,
        }
        self.join(group.at + 1, mask & !active);
        Ok(())
    }

    /// The live lanes that any active lane names in its member mask.
    fn awaited(&self, members: Register, active: Mask) -> Mask {
        let row = self.row(members);
        self.live & (0..32).fold(0, |all, lane| all | if active & 1 << lane != 0 { row[lane] } else { 0 })
    }

    /// Adds lanes to the group at an instruction.
    fn join(&mut self, at: u32, mask: Mask) {
        if mask == 0 {
            return;
        }
        let place = self.groups.partition_point(|group| group.at < at);
        match self.groups.get_mut(place) {
            Some(group) if group.at == at => {
                *group = Group { at, mask: group.mask | mask, is_stalled: false }
            }
            _ => self.groups.insert(place, Group { at, mask, is_stalled: false }),
        }
    }
}
