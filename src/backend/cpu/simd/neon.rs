//! NEON vectors, which every AArch64 processor has.

use std::arch::aarch64::*;

use super::{Vector, Words, methods, operators, unsafe_methods};

#[derive(Clone, Copy)]
pub struct Neon(float32x4_t);

operators!(Neon, |a, b|
    Add::add => vaddq_f32(a, b),
    Sub::sub => vsubq_f32(a, b),
    Mul::mul => vmulq_f32(a, b),
    Div::div => vdivq_f32(a, b),
    BitAnd::bitand => vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b))),
    BitOr::bitor => vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b))),
    BitXor::bitxor => vreinterpretq_f32_u32(veorq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b))),
);

impl Vector for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    unsafe_methods! {
        fn splat(value: f32) -> Self => Self(vdupq_n_f32(value));
        fn load(source: *const f32) -> Self => Self(vld1q_f32(source));
        fn store(self, target: *mut f32) => vst1q_f32(target, self.0);
    }

    // The processor's max and min give NaN when either operand is.
    methods! {
        mul_add(a, b, c) => vfmaq_f32(c, a, b),
        sqrt(a) => vsqrtq_f32(a),
        floor(a) => vrndmq_f32(a),
        round(a) => vrndnq_f32(a),
        at_least(a, bound) => vmaxq_f32(a, bound),
        at_most(a, bound) => vminq_f32(a, bound),
        max(a, b) => vmaxq_f32(a, b),
        min(a, b) => vminq_f32(a, b),
        // In two factors, each of which is a normal number.
        scale(a, exponent) => {
            let biased = vaddq_s32(vcvtq_s32_f32(exponent), vdupq_n_s32(2 * 127));
            let half = vshrq_n_s32::<1>(biased);
            let first = vreinterpretq_f32_s32(vshlq_n_s32::<23>(half));
            let second = vreinterpretq_f32_s32(vshlq_n_s32::<23>(vsubq_s32(biased, half)));
            vmulq_f32(vmulq_f32(a, first), second)
        },
        equal(a, b) => vreinterpretq_f32_u32(vceqq_f32(a, b)),
        less(a, b) => vreinterpretq_f32_u32(vcltq_f32(a, b)),
        less_equal(a, b) => vreinterpretq_f32_u32(vcleq_f32(a, b)),
        select(mask, set, clear) => vbslq_f32(vreinterpretq_u32_f32(mask), set, clear),
    }

    #[inline(always)]
    fn exchange(self, distance: usize) -> Self {
        // SAFETY: every AArch64 processor has NEON.
        Self(unsafe { if distance == 1 { vrev64q_f32(self.0) } else { vextq_f32::<2>(self.0, self.0) } })
    }
}

// SAFETY: it is 4 words.
unsafe impl Words for Neon {
    methods! {
        mul_add_double(a, b, c) =>
            vreinterpretq_f32_f64(vfmaq_f64(vreinterpretq_f64_f32(c), vreinterpretq_f64_f32(a), vreinterpretq_f64_f32(b))),
    }

    #[inline(always)]
    unsafe fn dot_bytes<const NATIVE: bool>(self, unsigned: Self, signed: Self) -> Self {
        // `sdot` takes signed bytes, so 128 is taken from the unsigned ones, and its products are added apart.
        let offset = self.with_words(|_| 0x8080_8080_u32 as i32);
        // SAFETY: the caller's promise.
        unsafe {
            let surplus = self.constant(0.0).dot_nibbles::<NATIVE>(offset, signed);
            self.dot_nibbles::<NATIVE>(unsigned ^ offset, signed).sub_integer(surplus)
        }
    }

    /// Here the first bytes may be any signed ones.
    #[inline(always)]
    unsafe fn dot_nibbles<const NATIVE: bool>(mut self, a: Self, b: Self) -> Self {
        // SAFETY: the caller's promise; the instruction touches only these registers.
        unsafe {
            if NATIVE {
                std::arch::asm!(
                    ".arch_extension dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) self.0, in(vreg) a.0, in(vreg) b.0, options(pure, nomem, nostack, preserves_flags)
                );
                return self;
            }
            let (a, b) = (vreinterpretq_s8_f32(a.0), vreinterpretq_s8_f32(b.0));
            let [low, high] = [vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)];
            self.add_integer(Self(vreinterpretq_f32_s32(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)))))
        }
    }
}
