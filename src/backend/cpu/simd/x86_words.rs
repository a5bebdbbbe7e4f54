//! [`Words`] for AVX-512 and AVX2.
//!
//! The dot-product extensions are written in assembly, so that a routine needs no further copy for each combination of them.

use std::arch::asm;
use std::arch::x86_64::*;

use super::x86::{Avx2, Avx512};
use super::{Words, methods, unsafe_methods};

/// Implements methods from vectors to a vector, each by an expression on integer vectors.
macro_rules! integer_methods {
    ($to:ident, $from:ident; $($method:ident($this:ident $(, $other:ident)* $(; $bits:ident)?) => $body:expr),* $(,)?) => {$(
        #[inline(always)]
        fn $method(self $(, $other: Self)* $(, $bits: u32)?) -> Self {
            // SAFETY: `self` exists, so the processor has the instructions.
            unsafe {
                let ($this, $($other,)*) = ($to(self.0), $($to($other.0),)*);
                $(let $bits = _mm_cvtsi32_si128($bits as i32);)?
                Self($from($body))
            }
        }
    )*};
}

/// Defines a function that runs an instruction of the form `sums += a · b`.
macro_rules! accumulating {
    ($name:ident, $feature:literal, $vector:ty, $class:ident, $instruction:literal) => {
        /// # Safety
        /// The processor has the instruction.
        #[inline]
        #[target_feature(enable = $feature)]
        unsafe fn $name(mut sums: $vector, a: $vector, b: $vector) -> $vector {
            // SAFETY: the caller's promise; it touches only these registers.
            unsafe {
                asm!(
                    concat!($instruction, " {0}, {1}, {2}"), inout($class) sums, in($class) a, in($class) b,
                    options(pure, nomem, nostack, preserves_flags)
                );
            }
            sums
        }
    };
}

accumulating!(vpdpbusd_512, "avx512f", __m512, zmm_reg, "vpdpbusd");
accumulating!(vdpbf16ps_512, "avx512f", __m512, zmm_reg, "vdpbf16ps");
accumulating!(vpdpbusd_256, "avx2", __m256, ymm_reg, "{{vex}} vpdpbusd");

// SAFETY: it is 16 words.
unsafe impl Words for Avx512 {
    integer_methods! {
        _mm512_castps_si512, _mm512_castsi512_ps;
        add_integer(a, b) => _mm512_add_epi32(a, b),
        sub_integer(a, b) => _mm512_sub_epi32(a, b),
        mul_integer(a, b) => _mm512_mullo_epi32(a, b),
        shift_left(a; bits) => _mm512_sll_epi32(a, bits),
        shift_right(a; bits) => _mm512_srl_epi32(a, bits),
        permute(a, lanes) => _mm512_permutexvar_epi32(lanes, a),
    }

    methods! {
        to_float(a) => _mm512_cvtepi32_ps(_mm512_castps_si512(a)),
        to_integer(a) => _mm512_castsi512_ps(_mm512_cvttps_epi32(a)),
        widen_half(a) => _mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_castps_si512(a))),
        mul_add_double(a, b, c) =>
            _mm512_castpd_ps(_mm512_fmadd_pd(_mm512_castps_pd(a), _mm512_castps_pd(b), _mm512_castps_pd(c))),
    }

    unsafe_methods! {
        fn load_bf16(self, source: *const u16) -> Self =>
            Self(_mm512_castsi512_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast())))).shift_left(16);
        fn store_bytes(self, target: *mut u8) =>
            _mm_storeu_si128(target.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(self.0)));
        fn load_double(self, source: *const f64) -> Self => Self(_mm512_castpd_ps(_mm512_set1_pd(source.read_unaligned())));
        fn dot_bf16(self, a: Self, b: Self) -> Self => Self(vdpbf16ps_512(self.0, a.0, b.0));
    }

    #[inline(always)]
    unsafe fn load_bytes<const SIGNED: bool>(self, source: *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let bytes = _mm_loadu_si128(source.cast());
            Self(_mm512_castsi512_ps(if SIGNED {
                _mm512_cvtepi8_epi32(bytes)
            } else {
                _mm512_cvtepu8_epi32(bytes)
            }))
        }
    }

    // `vpmaddubsw` would saturate, so the even and the odd bytes are widened, at the same number of multiplications.
    #[inline(always)]
    unsafe fn dot_bytes<const NATIVE: bool>(self, unsigned: Self, signed: Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            if NATIVE {
                return Self(vpdpbusd_512(self.0, unsigned.0, signed.0));
            }
            let (a, b) = (_mm512_castps_si512(unsigned.0), _mm512_castps_si512(signed.0));
            let low = _mm512_and_si512(a, _mm512_set1_epi16(255));
            let even = _mm512_madd_epi16(low, _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(b)));
            let odd = _mm512_madd_epi16(_mm512_srli_epi16::<8>(a), _mm512_srai_epi16::<8>(b));
            self.add_integer(Self(_mm512_castsi512_ps(_mm512_add_epi32(even, odd))))
        }
    }

    #[inline(always)]
    unsafe fn dot_nibbles<const NATIVE: bool>(self, unsigned: Self, signed: Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            if NATIVE {
                return self.dot_bytes::<true>(unsigned, signed);
            }
            let pairs = _mm512_maddubs_epi16(_mm512_castps_si512(unsigned.0), _mm512_castps_si512(signed.0));
            self.add_integer(Self(_mm512_castsi512_ps(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))))
        }
    }
}

// SAFETY: it is 8 words.
unsafe impl Words for Avx2 {
    integer_methods! {
        _mm256_castps_si256, _mm256_castsi256_ps;
        add_integer(a, b) => _mm256_add_epi32(a, b),
        sub_integer(a, b) => _mm256_sub_epi32(a, b),
        mul_integer(a, b) => _mm256_mullo_epi32(a, b),
        shift_left(a; bits) => _mm256_sll_epi32(a, bits),
        shift_right(a; bits) => _mm256_srl_epi32(a, bits),
        permute(a, lanes) => _mm256_permutevar8x32_epi32(a, lanes),
    }

    methods! {
        to_float(a) => _mm256_cvtepi32_ps(_mm256_castps_si256(a)),
        to_integer(a) => _mm256_castsi256_ps(_mm256_cvttps_epi32(a)),
        widen_half(a) => _mm256_cvtph_ps(narrowed(a, 0xffff)),
        mul_add_double(a, b, c) =>
            _mm256_castpd_ps(_mm256_fmadd_pd(_mm256_castps_pd(a), _mm256_castps_pd(b), _mm256_castps_pd(c))),
    }

    unsafe_methods! {
        fn load_bf16(self, source: *const u16) -> Self =>
            Self(_mm256_castsi256_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(source.cast())))).shift_left(16);
        fn load_double(self, source: *const f64) -> Self => Self(_mm256_castpd_ps(_mm256_set1_pd(source.read_unaligned())));
        fn store_bytes(self, target: *mut u8) =>
            _mm_storeu_si64(target, _mm_packus_epi16(narrowed(self.0, 0xff), _mm_setzero_si128()));
    }

    #[inline(always)]
    unsafe fn load_bytes<const SIGNED: bool>(self, source: *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let bytes = _mm_loadu_si64(source);
            Self(_mm256_castsi256_ps(if SIGNED {
                _mm256_cvtepi8_epi32(bytes)
            } else {
                _mm256_cvtepu8_epi32(bytes)
            }))
        }
    }

    #[inline(always)]
    unsafe fn dot_bytes<const NATIVE: bool>(self, unsigned: Self, signed: Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            if NATIVE {
                return Self(vpdpbusd_256(self.0, unsigned.0, signed.0));
            }
            let (a, b) = (_mm256_castps_si256(unsigned.0), _mm256_castps_si256(signed.0));
            let low = _mm256_and_si256(a, _mm256_set1_epi16(255));
            let even = _mm256_madd_epi16(low, _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(b)));
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(a), _mm256_srai_epi16::<8>(b));
            self.add_integer(Self(_mm256_castsi256_ps(_mm256_add_epi32(even, odd))))
        }
    }

    #[inline(always)]
    unsafe fn dot_nibbles<const NATIVE: bool>(self, unsigned: Self, signed: Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            if NATIVE {
                return self.dot_bytes::<true>(unsigned, signed);
            }
            let pairs = _mm256_maddubs_epi16(_mm256_castps_si256(unsigned.0), _mm256_castps_si256(signed.0));
            self.add_integer(Self(_mm256_castsi256_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))))
        }
    }
}

/// The bits of each word that `mask` keeps, as 16-bit integers.
///
/// # Safety
/// The processor has AVX2.
#[inline(always)]
unsafe fn narrowed(words: __m256, mask: i32) -> __m128i {
    // SAFETY: the caller's promise.
    unsafe {
        let kept = _mm256_and_si256(_mm256_castps_si256(words), _mm256_set1_epi32(mask));
        _mm_packus_epi32(_mm256_castsi256_si128(kept), _mm256_extracti128_si256::<1>(kept))
    }
}
