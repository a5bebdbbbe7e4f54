//! Dynamic quantisation of a left operand: each group of a row is rounded to `i8` with a scale of its own, as in ggml's Q8_1.

use fusegraph_codegen::ir::Shift;

use super::decode::Panels;
use crate::backend::cpu::simd::{Routine, Vector};
use crate::backend::cpu::tile::{Combine, Max, Sum};

/// The elements of a group, unless the weights' blocks are shorter.
pub(super) const GROUP: usize = 32;

#[repr(C, align(16))]
pub(super) struct Group {
    /// For 4-bit weights, each 8 have the even ones first, as a word's low and high nibbles do.
    pub codes: [u8; GROUP],
    pub scale: f32,
    /// What the integer sum starts from, to take out the weights' constant zero point.
    pub start: i32,
    /// The sum of the rounded elements.
    pub sum: f32,
}

/// The routine that quantises one row.
pub(super) struct Quantize {
    pub source: *const f32,
    pub target: *mut Group,
    pub groups: usize,
    pub weights: *const Panels,
}

impl Routine for Quantize {
    type Arguments = Self;

    #[inline(always)]
    unsafe fn run<V: Vector>(&Self { source, target, groups, weights }: &Self) {
        // SAFETY: the caller's promise. A group is whole vectors.
        unsafe {
            let Panels { bits, block, shift, .. } = *weights;
            let (length, zero) = (block.min(GROUP), if let Shift::Constant(zero) = shift { zero } else { 0 });
            for group in 0..groups {
                let (source, mut largest, mut sums) =
                    (source.add(group * length), V::splat(0.0), V::splat(0.0));
                for lane in (0..length).step_by(V::LANES) {
                    largest = largest.max(V::load(source.add(lane)).abs());
                }
                // With NaN or infinity in the group, its scale spoils the sums whatever the codes are.
                let (scale, mut codes) = (
                    (Max::across(largest) / V::splat(127.0)).at_least(V::splat(f32::MIN_POSITIVE)),
                    [0; GROUP],
                );
                for lane in (0..length).step_by(V::LANES) {
                    let rounded = (V::load(source.add(lane)) / scale).round();
                    rounded.to_integer().store_bytes(codes.as_mut_ptr().add(lane));
                    sums = sums + rounded;
                }
                if bits == 4 {
                    codes = std::array::from_fn(|at| codes[at / 8 * 8 + at % 4 * 2 + at % 8 / 4]);
                }
                let (scale, sum) = (scale.lanes()[0], Sum::across(sums).lanes()[0]);
                target.add(group).write(Group { codes, scale, start: -zero * sum as i32, sum: sum * scale });
            }
        }
    }
}
