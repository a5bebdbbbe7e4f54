//! AVX-512 and AVX2 vectors.

use std::arch::x86_64::*;

use super::{Routine, Vector, Words, methods, operators, unsafe_methods};

const TO_NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
const DOWN: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

pub fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
}

/// Whether it has the dot products of bytes and of `bf16`.
pub fn dots_of_avx512() -> [bool; 2] {
    [is_x86_feature_detected!("avx512vnni"), is_x86_feature_detected!("avx512bf16")]
}

/// # Safety
/// The processor must have these features, and `arguments` must be valid for the routine.
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn with_avx2<R: Routine>(arguments: &R::Arguments) {
    // SAFETY: the caller's promise.
    unsafe { R::run::<Avx2>(arguments) }
}

/// # Safety
/// As for [`with_avx2`].
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl")]
pub unsafe fn with_avx512<R: Routine>(arguments: &R::Arguments) {
    // SAFETY: the caller's promise.
    unsafe { R::run::<Avx512>(arguments) }
}

#[derive(Clone, Copy)]
pub struct Avx512(pub(super) __m512);

operators!(Avx512, |a, b|
    Add::add => _mm512_add_ps(a, b),
    Sub::sub => _mm512_sub_ps(a, b),
    Mul::mul => _mm512_mul_ps(a, b),
    Div::div => _mm512_div_ps(a, b),
    BitAnd::bitand => _mm512_and_ps(a, b),
    BitOr::bitor => _mm512_or_ps(a, b),
    BitXor::bitxor => _mm512_xor_ps(a, b),
);

impl Vector for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    unsafe_methods! {
        fn splat(value: f32) -> Self => Self(_mm512_set1_ps(value));
        fn load(source: *const f32) -> Self => Self(_mm512_loadu_ps(source));
        fn store(self, target: *mut f32) => _mm512_storeu_ps(target, self.0);
        fn load_half(source: *const u16) -> Self => Self(_mm512_cvtph_ps(_mm256_loadu_si256(source.cast())));
        fn store_half(self, target: *mut u16) =>
            _mm256_storeu_si256(target.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        fn stream(self, target: *mut f32) => _mm512_stream_ps(target, self.0);
        // Zen's prefetchers learn nothing from masked loads.
        fn load_first(source: *const f32, count: usize) -> Self =>
            if count == Self::LANES { Self::load(source) } else { Self(_mm512_maskz_loadu_ps(!(!0_u32 << count) as u16, source)) };
        fn store_first(self, target: *mut f32, count: usize) =>
            _mm512_mask_storeu_ps(target, !(!0_u32 << count) as u16, self.0);
        fn store_even(self, target: *mut f32, count: usize) => for first in [0, 8] {
            let doubled = self.permute(self.with_words(|lane| (first + lane / 2) as i32));
            let mask = 0x5555_5555_u32 >> (32 - 2 * count) >> (2 * first);
            _mm512_mask_storeu_ps(target.wrapping_add(2 * first), mask as u16, doubled.0);
        };
    }

    // The processor's max and min give their second operand when either is NaN.
    methods! {
        mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c),
        sqrt(a) => _mm512_sqrt_ps(a),
        floor(a) => _mm512_roundscale_ps::<DOWN>(a),
        round(a) => _mm512_roundscale_ps::<TO_NEAREST>(a),
        at_least(a, bound) => _mm512_max_ps(bound, a),
        at_most(a, bound) => _mm512_min_ps(bound, a),
        scale(a, exponent) => _mm512_scalef_ps(a, exponent),
        rough_reciprocal(a) => _mm512_rcp14_ps(a),
        // An infinite operand makes the excess NaN, which is replaced so that the estimate stands.
        quotient(a, divisor, reciprocal) => {
            let estimate = _mm512_mul_ps(a, reciprocal);
            let excess = _mm512_min_ps(_mm512_fmsub_ps(estimate, divisor, a), _mm512_set1_ps(f32::MAX));
            _mm512_fnmadd_ps(excess, reciprocal, estimate)
        },
        equal(a, b) => _mm512_castsi512_ps(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b))),
        less(a, b) => _mm512_castsi512_ps(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b))),
        less_equal(a, b) => _mm512_castsi512_ps(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b))),
        select(mask, set, clear) => _mm512_mask_blend_ps(_mm512_movepi32_mask(_mm512_castps_si512(mask)), clear, set),
    }

    #[inline(always)]
    fn exchange(self, distance: usize) -> Self {
        // SAFETY: `self` exists, so the processor has the instructions.
        unsafe {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            Self(_mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(distance as i32)), self.0))
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx2(pub(super) __m256);

operators!(Avx2, |a, b|
    Add::add => _mm256_add_ps(a, b),
    Sub::sub => _mm256_sub_ps(a, b),
    Mul::mul => _mm256_mul_ps(a, b),
    Div::div => _mm256_div_ps(a, b),
    BitAnd::bitand => _mm256_and_ps(a, b),
    BitOr::bitor => _mm256_or_ps(a, b),
    BitXor::bitxor => _mm256_xor_ps(a, b),
);

/// The mask of the first `count` of eight lanes.
///
/// # Safety
/// The processor has AVX, and `count` is at most 8.
#[inline(always)]
unsafe fn mask(count: usize) -> __m256i {
    static EDGE: [[i32; 8]; 2] = [[-1; 8], [0; 8]];
    // SAFETY: the caller's promise keeps the eight lanes within the table.
    unsafe { _mm256_loadu_si256(EDGE.as_ptr().cast::<i32>().add(8 - count).cast()) }
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const MIN_LOGARITHM: f32 = -88.0;

    unsafe_methods! {
        fn splat(value: f32) -> Self => Self(_mm256_set1_ps(value));
        fn load(source: *const f32) -> Self => Self(_mm256_loadu_ps(source));
        fn store(self, target: *mut f32) => _mm256_storeu_ps(target, self.0);
        fn load_half(source: *const u16) -> Self => Self(_mm256_cvtph_ps(_mm_loadu_si128(source.cast())));
        fn store_half(self, target: *mut u16) =>
            _mm_storeu_si128(target.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        fn stream(self, target: *mut f32) => _mm256_stream_ps(target, self.0);
        fn load_first(source: *const f32, count: usize) -> Self =>
            if count == Self::LANES { Self::load(source) } else { Self(_mm256_maskload_ps(source, mask(count))) };
        fn store_first(self, target: *mut f32, count: usize) =>
            if count == Self::LANES { self.store(target) } else { _mm256_maskstore_ps(target, mask(count), self.0) };
    }

    methods! {
        mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c),
        sqrt(a) => _mm256_sqrt_ps(a),
        floor(a) => _mm256_round_ps::<DOWN>(a),
        round(a) => _mm256_round_ps::<TO_NEAREST>(a),
        at_least(a, bound) => _mm256_max_ps(bound, a),
        at_most(a, bound) => _mm256_min_ps(bound, a),
        // In two factors, each of which is a normal number.
        scale(a, exponent) => {
            let biased = _mm256_add_epi32(_mm256_cvtps_epi32(exponent), _mm256_set1_epi32(2 * 127));
            let half = _mm256_srai_epi32::<1>(biased);
            let first = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(half));
            let second = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_sub_epi32(biased, half)));
            _mm256_mul_ps(_mm256_mul_ps(a, first), second)
        },
        // Adding 2^23 leaves the biased exponent in the lowest bits.
        scale_to_normal(a, exponent) => {
            let biased = _mm256_add_ps(exponent, _mm256_set1_ps(((1 << 23) + 127) as f32));
            _mm256_mul_ps(a, _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(biased))))
        },
        equal(a, b) => _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b),
        less(a, b) => _mm256_cmp_ps::<_CMP_LT_OQ>(a, b),
        less_equal(a, b) => _mm256_cmp_ps::<_CMP_LE_OQ>(a, b),
        select(mask, set, clear) => _mm256_blendv_ps(clear, set, mask),
    }

    #[inline(always)]
    fn exchange(self, distance: usize) -> Self {
        // SAFETY: `self` exists, so the processor has the instructions.
        unsafe {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            Self(_mm256_permutevar8x32_ps(
                self.0,
                _mm256_xor_si256(lanes, _mm256_set1_epi32(distance as i32)),
            ))
        }
    }
}
