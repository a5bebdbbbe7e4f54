//! A vector's lanes as 32-bit words: integer arithmetic, conversions, and the dot products of packed words.
//!
//! The defaults go lane by lane, which the compiler vectorises for the simpler instruction sets.

use super::{MAX_LANES, scalar};

/// Operations on the bits of a [`Vector`](super::Vector).
///
/// # Safety
/// `Self` is up to [`MAX_LANES`] words, and any bits are a valid value.
pub(in crate::backend::cpu) unsafe trait Words: Copy {
    /// The lanes, followed by zeros.
    #[inline(always)]
    fn words(self) -> [i32; MAX_LANES] {
        let mut words = [0; MAX_LANES];
        // SAFETY: the array is as wide as any vector.
        unsafe { words.as_mut_ptr().cast::<Self>().write_unaligned(self) };
        words
    }

    /// Another vector, with `word(lane)` in each lane.
    #[inline(always)]
    fn with_words(self, word: impl Fn(usize) -> i32) -> Self {
        let mut words = [0; MAX_LANES];
        for (lane, slot) in words[..size_of::<Self>() / 4].iter_mut().enumerate() {
            *slot = word(lane);
        }
        // SAFETY: `self` exists, so the processor has such vectors, and any bits are valid.
        unsafe { words.as_ptr().cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    fn zip_words(self, other: Self, function: impl Fn(i32, i32) -> i32) -> Self {
        let (a, b) = (self.words(), other.words());
        self.with_words(|lane| function(a[lane], b[lane]))
    }

    #[inline(always)]
    fn add_integer(self, other: Self) -> Self {
        self.zip_words(other, i32::wrapping_add)
    }

    #[inline(always)]
    fn sub_integer(self, other: Self) -> Self {
        self.zip_words(other, i32::wrapping_sub)
    }

    #[inline(always)]
    fn mul_integer(self, other: Self) -> Self {
        self.zip_words(other, i32::wrapping_mul)
    }

    /// By fewer than 32 bits.
    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        self.zip_words(self, |word, _| word << bits)
    }

    /// By fewer than 32 bits, filling with zeros.
    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        self.zip_words(self, |word, _| (word as u32 >> bits) as i32)
    }

    /// From `i32` to the nearest `f32`.
    #[inline(always)]
    fn to_float(self) -> Self {
        self.zip_words(self, |word, _| (word as f32).to_bits() as i32)
    }

    /// Truncates an `f32` that is within the range of `i32`.
    #[inline(always)]
    fn to_integer(self) -> Self {
        self.zip_words(self, |word, _| f32::from_bits(word as u32) as i32)
    }

    /// The `f16` in the lower half of each word, as `f32`.
    #[inline(always)]
    fn widen_half(self) -> Self {
        self.zip_words(self, |word, _| scalar::from_half(word as u16).to_bits() as i32)
    }

    /// The lanes that `lanes` names, modulo their number.
    #[inline(always)]
    fn permute(self, lanes: Self) -> Self {
        let words = self.words();
        self.zip_words(lanes, |_, lane| words[lane as usize % (size_of::<Self>() / 4)])
    }

    /// Another vector, of bytes that are extended with zeros, or with their sign.
    ///
    /// # Safety
    /// A byte for each lane can be read.
    #[inline(always)]
    unsafe fn load_bytes<const SIGNED: bool>(self, source: *const u8) -> Self {
        // SAFETY: the caller's promise.
        let byte = |lane: usize| unsafe { *source.add(lane) };
        self.with_words(|lane| if SIGNED { (byte(lane) as i8).into() } else { byte(lane).into() })
    }

    /// Another vector, of `bf16` as `f32`.
    ///
    /// # Safety
    /// An element for each lane can be read.
    #[inline(always)]
    unsafe fn load_bf16(self, source: *const u16) -> Self {
        // SAFETY: the caller's promise.
        self.with_words(|lane| i32::from(unsafe { *source.add(lane) }) << 16)
    }

    /// Another vector, with an `f64` in each pair of words.
    ///
    /// # Safety
    /// It can be read, at any alignment.
    #[inline(always)]
    unsafe fn load_double(self, source: *const f64) -> Self {
        // SAFETY: the caller's promise.
        let halves = unsafe { source.cast::<[i32; 2]>().read_unaligned() };
        self.with_words(|lane| halves[lane % 2])
    }

    /// Writes the lowest byte of each lane.
    ///
    /// # Safety
    /// A byte for each lane can be written.
    #[inline(always)]
    unsafe fn store_bytes(self, target: *mut u8) {
        for (lane, &word) in self.words()[..size_of::<Self>() / 4].iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { *target.add(lane) = word as u8 };
        }
    }

    /// `self * factor + addend`, where each pair of words is an `f64`.
    #[inline(always)]
    fn mul_add_double(self, factor: Self, addend: Self) -> Self {
        let [a, b, mut c] =
            [self, factor, addend].map(|it| bytemuck::cast::<_, [f64; MAX_LANES / 2]>(it.words()));
        for lane in 0..size_of::<Self>() / 8 {
            c[lane] += a[lane] * b[lane];
        }
        let words: [i32; MAX_LANES] = bytemuck::cast(c);
        self.with_words(|lane| words[lane])
    }

    /// Adds to each `i32` the four products of an unsigned and a signed byte, exactly, as VNNI's `vpdpbusd` does.
    ///
    /// # Safety
    /// If it is `NATIVE`, the processor has [that instruction](super::Simd::has_byte_dot).
    #[inline(always)]
    unsafe fn dot_bytes<const NATIVE: bool>(self, unsigned: Self, signed: Self) -> Self {
        let product = |a: i32, b: i32, byte: u32| (a >> (8 * byte) & 255) * (b << (24 - 8 * byte) >> 24);
        self.add_integer(unsigned.zip_words(signed, |a, b| (0..4).map(|byte| product(a, b, byte)).sum()))
    }

    /// [`Self::dot_bytes`] where the unsigned bytes are below 16, which no 16-bit sum of two products can overflow.
    ///
    /// # Safety
    /// As `dot_bytes`.
    #[inline(always)]
    unsafe fn dot_nibbles<const NATIVE: bool>(self, unsigned: Self, signed: Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { self.dot_bytes::<NATIVE>(unsigned, signed) }
    }

    /// Adds to each `f32` the two products of `bf16`, as `vdpbf16ps` does, which takes subnormal numbers as 0.
    ///
    /// # Safety
    /// The processor has [that instruction](super::Simd::has_bf16_dot).
    #[inline(always)]
    unsafe fn dot_bf16(self, _a: Self, _b: Self) -> Self {
        unreachable!("this instruction set has no dot product of bf16")
    }
}
