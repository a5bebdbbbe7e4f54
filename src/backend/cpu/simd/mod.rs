//! Vectors of `f32`, and the choice at run time of the widest that the processor has.
//!
//! A [`Routine`] is written once against [`Vector`] and compiled for each instruction set. Everything
//! that it calls must be `#[inline(always)]`, as only then is it compiled with that set enabled.

pub(super) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
pub(super) mod scalar;
mod words;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_words;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

pub(super) use self::words::Words;
use crate::error::{Result, error};
use crate::fork::Lazy;

/// The lanes of the widest vector.
pub(super) const MAX_LANES: usize = 16;

/// In bytes.
pub(super) const CACHE_LINE: usize = 64;

/// A SIMD register of `f32`. A value exists only on a processor that has its instructions.
///
/// A *mask* is a vector whose lanes have all their bits set or all clear.
pub(super) trait Vector:
    Words
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    const LANES: usize;
    const REGISTERS: usize;
    /// NR, the width of the GEMM's register tile, in vectors.
    const PANEL_VECTORS: usize = Self::REGISTERS / 8;
    /// The logarithm of a power of two at which `scale_to_normal` gives 0.
    const MIN_LOGARITHM: f32 = -105.0;

    /// # Safety
    /// The processor has this instruction set.
    unsafe fn splat(value: f32) -> Self;
    /// # Safety
    /// As `splat`, and `LANES` elements can be read.
    unsafe fn load(source: *const f32) -> Self;
    /// # Safety
    /// `LANES` elements can be written.
    unsafe fn store(self, target: *mut f32);

    /// `self * factor + addend`, rounded once where the processor can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    /// To the nearest integer, ties to even.
    fn round(self) -> Self;
    /// The larger of `self`, which stays if it is NaN, and a bound.
    fn at_least(self, bound: Self) -> Self;
    /// The smaller of `self`, which stays if it is NaN, and a bound.
    fn at_most(self, bound: Self) -> Self;
    /// `self * 2^exponent`, for a whole exponent of at most 252 in magnitude.
    fn scale(self, exponent: Self) -> Self;
    fn equal(self, other: Self) -> Self;
    fn less(self, other: Self) -> Self;
    fn less_equal(self, other: Self) -> Self;
    /// `set` where this mask is set, and `clear` elsewhere.
    fn select(self, set: Self, clear: Self) -> Self;
    /// Each lane `i` swapped with lane `i ^ distance`, for a power of two below `LANES`.
    fn exchange(self, distance: usize) -> Self;

    /// The first `count` lanes, at most `LANES`, from memory; the others are 0.
    ///
    /// # Safety
    /// As `splat`, and `count` elements can be read.
    #[inline(always)]
    unsafe fn load_first(source: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller's promise, and `lanes` is as wide as any vector.
        unsafe {
            if count == Self::LANES {
                return Self::load(source);
            }
            source.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    /// Writes the first `count` lanes, at most `LANES`.
    ///
    /// # Safety
    /// `count` elements can be written.
    #[inline(always)]
    unsafe fn store_first(self, target: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if count == Self::LANES {
                return self.store(target);
            }
            target.copy_from_nonoverlapping(self.lanes().as_ptr(), count);
        }
    }

    /// Writes the first `count` lanes, from 1 to `LANES`, to every second element, and touches none between.
    ///
    /// # Safety
    /// Those elements can be written.
    #[inline(always)]
    unsafe fn store_even(self, target: *mut f32, count: usize) {
        for (lane, &value) in self.lanes()[..count].iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { *target.add(2 * lane) = value };
        }
    }

    /// Stores past the caches, which spares reading what is overwritten.
    ///
    /// # Safety
    /// As `store`. The target is aligned as a vector is, and nothing touches it until this thread has
    /// called [`end_streaming`].
    #[inline(always)]
    unsafe fn stream(self, target: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { self.store(target) }
    }

    /// Reads `LANES` of `f16`.
    ///
    /// # Safety
    /// As `load`.
    #[inline(always)]
    unsafe fn load_half(source: *const u16) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller's promise, and `lanes` is as wide as any vector.
        unsafe {
            (0..Self::LANES).for_each(|lane| lanes[lane] = scalar::from_half(*source.add(lane)));
            Self::load(lanes.as_ptr())
        }
    }

    /// Writes the lanes as the nearest `f16`.
    ///
    /// # Safety
    /// As `store`.
    #[inline(always)]
    unsafe fn store_half(self, target: *mut u16) {
        let lanes = self.lanes();
        // SAFETY: the caller's promise.
        (0..Self::LANES).for_each(|lane| unsafe { *target.add(lane) = scalar::to_half(lanes[lane]) });
    }

    /// `scale` for an exponent from that of `MIN_LOGARITHM` to 128, where the result may be infinite.
    #[inline(always)]
    fn scale_to_normal(self, exponent: Self) -> Self {
        self.scale(exponent)
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn lanes(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: `lanes` is as wide as any vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    /// Another vector, with `value` in every lane.
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        // SAFETY: `self` exists, so the processor has the instructions.
        unsafe { Self::splat(value) }
    }

    /// Another vector, of the first of these lanes.
    #[inline(always)]
    fn with_lanes(self, lanes: &[f32; MAX_LANES]) -> Self {
        // SAFETY: `self` exists, and the array is as wide as any vector.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    /// The mask of the first `count` lanes.
    #[inline(always)]
    fn first_lanes(self, count: usize) -> Self {
        const POSITIONS: [f32; MAX_LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        self.with_lanes(&POSITIONS).less(self.constant(count as f32))
    }

    /// `1 / self`, to 14 bits at least.
    #[inline(always)]
    fn rough_reciprocal(self) -> Self {
        self.constant(1.0) / self
    }

    /// `self / divisor`, for a divisor of 1 or more. Where dividing is slow, it multiplies by `reciprocal`, and is
    /// corrected once. If that is the rounded reciprocal, the quotient is rounded correctly too, unless
    /// `self` is near underflow; there, and with a rough reciprocal, it may be off in the last bit.
    #[inline(always)]
    fn quotient(self, divisor: Self, _reciprocal: Self) -> Self {
        self / divisor
    }

    /// The opposite mask.
    #[inline(always)]
    fn not(self) -> Self {
        self ^ self.constant(f32::from_bits(!0))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self & self.constant(f32::from_bits(!0 >> 1))
    }

    #[inline(always)]
    fn neg(self) -> Self {
        self ^ self.constant(-0.0)
    }

    /// The larger, or NaN if either is.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.equal(other).select(self.at_least(other), other)
    }

    /// The smaller, or NaN if either is.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        other.equal(other).select(self.at_most(other), other)
    }
}

/// Implements operators on a vector type, each by an expression that uses its intrinsics.
macro_rules! operators {
    ($vector:ident, |$a:ident, $b:ident| $($trait:ident::$method:ident => $body:expr),* $(,)?) => {$(
        impl std::ops::$trait for $vector {
            type Output = Self;

            #[inline(always)]
            #[allow(unused_unsafe, reason = "the portable vector needs no intrinsics")]
            fn $method(self, other: Self) -> Self {
                let ($a, $b) = (self.0, other.0);
                // SAFETY: `self` exists, so the processor has the instructions.
                Self(unsafe { $body })
            }
        }
    )*};
}

/// Implements methods of [`Vector`] from vectors to a vector, each by an expression that uses intrinsics.
macro_rules! methods {
    ($($method:ident($this:ident $(, $other:ident)*) => $body:expr),* $(,)?) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "the portable vector needs no intrinsics")]
        fn $method(self $(, $other: Self)*) -> Self {
            let ($this, $($other,)*) = (self.0, $($other.0,)*);
            // SAFETY: `self` exists, so the processor has the instructions.
            Self(unsafe { $body })
        }
    )*};
}

/// Implements unsafe methods of [`Vector`], each by an expression that uses intrinsics.
macro_rules! unsafe_methods {
    ($(fn $method:ident $parameters:tt $(-> $result:ty)? => $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "the portable vector needs no intrinsics")]
        unsafe fn $method $parameters $(-> $result)? {
            // SAFETY: the method's contract covers the instruction set and the lanes that it accesses. A masked
            // instruction touches no other lane.
            unsafe { $body }
        }
    )*};
}

/// An array of an expression's values, in which each of the named arrays stands for its element. A closure
/// would not do, as it need not be compiled with its caller's instruction set.
macro_rules! each {
    ($first:ident $(, $other:ident)* => $value:expr) => {{
        let mut results = $first;
        for index in 0..results.len() {
            let ($first, $($other,)*) = ($first[index], $($other[index],)*);
            results[index] = $value;
        }
        results
    }};
}

pub(super) use each;
use {methods, operators, unsafe_methods};

/// A loop that is compiled once for each instruction set.
pub(super) trait Routine {
    type Arguments;

    /// # Safety
    /// The processor has `V`'s instructions, and `arguments` is what its type says that it must be.
    unsafe fn run<V: Vector>(arguments: &Self::Arguments);
}

/// A compiled routine. Its arguments must be what their type says.
pub(super) type Compiled<Arguments> = unsafe fn(&Arguments);

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Simd {
    level: Level,
    /// Whether it has a dot product of bytes: VNNI, or NEON's `sdot`.
    pub has_byte_dot: bool,
    /// Whether it has a dot product of `bf16`.
    pub has_bf16_dot: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Simd {
    /// Those that this processor has, by name, widest first.
    pub fn available() -> Vec<(&'static str, Self)> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            ("avx512", Level::Avx512, x86::has_avx512(), x86::dots_of_avx512()),
            #[cfg(target_arch = "x86_64")]
            ("avx2", Level::Avx2, x86::has_avx2(), [is_x86_feature_detected!("avxvnni"), false]),
            #[cfg(target_arch = "aarch64")]
            ("neon", Level::Neon, true, [std::arch::is_aarch64_feature_detected!("dotprod"), false]),
            ("portable", Level::Portable, true, [false; 2]),
        ];
        let present = levels.into_iter().filter(|level| level.2);
        present
            .map(|(name, level, _, [has_byte_dot, has_bf16_dot])| {
                (name, Self { level, has_byte_dot, has_bf16_dot })
            })
            .collect()
    }

    /// The one that `FUSEGRAPH_SIMD` names, or else the widest.
    pub fn chosen() -> Result<Self> {
        static CHOSEN: Lazy<Result<Simd>> = Lazy::new(|| {
            let available = Simd::available();
            let Some(wanted) = std::env::var_os("FUSEGRAPH_SIMD").filter(|name| !name.is_empty()) else {
                return Ok(available[0].1);
            };
            available.iter().find(|(name, _)| wanted == *name).map(|&(_, simd)| simd).ok_or_else(|| {
                let names = available.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
                error!(Unavailable, "FUSEGRAPH_SIMD is {wanted:?}, but this processor has only: {names}")
            })
        });
        CHOSEN.clone()
    }

    /// `R`, compiled for this instruction set.
    pub fn compiled<R: Routine>(self) -> Compiled<R::Arguments> {
        match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => x86::with_avx512::<R>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::with_avx2::<R>,
            #[cfg(target_arch = "aarch64")]
            Level::Neon => R::run::<neon::Neon>,
            Level::Portable => R::run::<portable::Portable>,
        }
    }

    /// Whether it is AVX2 or AVX-512, on a processor and not in Miri.
    pub fn is_x86(self) -> bool {
        cfg!(all(target_arch = "x86_64", not(miri))) && self.level != Level::Portable
    }

    /// The lanes of a vector.
    pub fn lanes(self) -> usize {
        self.geometry().0
    }

    /// NR: the columns of the GEMM's register tile.
    pub fn panel(self) -> usize {
        self.geometry().0 * self.geometry().1
    }

    fn geometry(self) -> (usize, usize) {
        fn of<V: Vector>() -> (usize, usize) {
            (V::LANES, V::PANEL_VECTORS)
        }
        match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => of::<x86::Avx512>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => of::<x86::Avx2>(),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => of::<neon::Neon>(),
            Level::Portable => of::<portable::Portable>(),
        }
    }
}

/// Asks for the cache line at `address`, which need not be valid, to be brought into the second-level cache.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Completes this thread's [streaming stores](Vector::stream).
pub(super) fn end_streaming() {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    #[allow(unused_unsafe, reason = "newer compilers know that it is safe")]
    // SAFETY: every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
