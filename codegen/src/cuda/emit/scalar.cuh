// Element types, conversions between them, and the operations of a kernel's body.

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

// These are only stored: arithmetic on them is done in f32.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;
template <class T> constexpr bool is_signed = T(-1) < T(1);

// The unsigned type in which arithmetic on T wraps.
template <bool WIDE> struct Word { using Type = u32; };
template <> struct Word<true> { using Type = u64; };
template <class T> using Bits = typename Word<sizeof(T) == 8>::Type;

template <class To, class From> DEVICE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> DEVICE T widen(T x) { return x; }
DEVICE f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE f32 widen(f16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <class T, class Wide> DEVICE T narrow(Wide x) {
    T result;
    if constexpr (is_same<T, f16>) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
    } else if constexpr (is_same<T, bf16>) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
        const u32 bits = __float_as_uint(x);
        result.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    } else {
        result = T{x};
    }
    return result;
}

namespace op {

// Rounds towards zero and marks an inexact result in its last bit, so that rounding it again to a
// shorter format gives what one rounding would have.
DEVICE f32 round_to_odd(f32 x) { return x; }
DEVICE f32 round_to_odd(f64 x) {
    const f32 truncated = __double2float_rz(x);
    return __uint_as_float(__float_as_uint(truncated) | u32(truncated != x));
}

template <class To, class From> DEVICE auto cast(From x) {
    if constexpr (is_same<To, f16> || is_same<To, bf16>) {
        if constexpr (is_float<From>) return widen(narrow<To>(round_to_odd(x)));
        else return cast<To>(f64(x));
    } else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
        constexpr To highest = To(~0ull >> (64 - 8 * sizeof(To) + is_signed<To>)), lowest = To(~highest);
        return x != x ? To(0) : x <= From(lowest) ? lowest : x >= From(highest) ? highest : To(x);
    } else {
        return To(x);
    }
}

template <class T> DEVICE T bit_not(T a) { return T(~a); }
DEVICE bool bit_not(bool a) { return !a; }
template <class T> DEVICE T bit_and(T a, T b) { return T(a & b); }
template <class T> DEVICE T bit_or(T a, T b) { return T(a | b); }
template <class T> DEVICE T bit_xor(T a, T b) { return T(a ^ b); }

template <class T> DEVICE T neg(T a) {
    if constexpr (is_float<T>) return -a;
    else return T(0 - Bits<T>(a));
}

template <class T> DEVICE T abs(T a) {
    if constexpr (is_float<T>) return ::fabs(a);
    else if constexpr (is_signed<T>) return a < 0 ? neg(a) : a;
    else return a;
}

template <class T> DEVICE T sign(T a) { return a > T(0) ? T(1) : a == T(0) || a != a ? a : T(-1); }

template <class T> DEVICE T add(T a, T b) {
    if constexpr (is_float<T>) return a + b;
    else return T(Bits<T>(a) + Bits<T>(b));
}

template <class T> DEVICE T sub(T a, T b) {
    if constexpr (is_float<T>) return a - b;
    else return T(Bits<T>(a) - Bits<T>(b));
}

// The intrinsics are never fused into a later sum, so a product is the same wherever it is used.
// Fused, `x * s - max(x * s)` would leave a rounding error large enough to overflow a softmax.
template <class T> DEVICE T mul(T a, T b) {
    if constexpr (is_same<T, f32>) return __fmul_rn(a, b);
    else if constexpr (is_same<T, f64>) return __dmul_rn(a, b);
    else return T(Bits<T>(a) * Bits<T>(b));
}

template <class T> DEVICE T div(T a, T b) {
    if constexpr (is_same<T, f32>) return __fdiv_rn(a, b);
    else if constexpr (is_same<T, f64>) return __ddiv_rn(a, b);
    else return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? neg(a) : T(a / b);
}

// A division by what many points share, with no branch: the reciprocal is worked out once, and one step
// of Newton's method rounds the quotient as `div` does, unless the remainder underflows.
DEVICE f32 div_shared(f32 a, f32 b) {
    // The reciprocal of a scaled divisor is a normal number.
    const f32 scale = ::fabs(b) < 0x1p-126f ? 0x1p24f : ::fabs(b) > 0x1p126f ? 0x1p-2f : 1.0f;
    const f32 dividend = mul(a, scale), divisor = mul(b, scale), reciprocal = 1.0f / divisor;
    const f32 estimate = mul(dividend, reciprocal), remainder = fmaf(-estimate, divisor, dividend);
    // Zeros and infinities are right already, and the step would spoil them.
    const f32 left = ::fabs(remainder);
    return left > 0 && left <= 0x1.fffffep127f ? fmaf(remainder, reciprocal, estimate) : estimate;
}

template <class T> DEVICE T rem(T a, T b) {
    if constexpr (is_float<T>) return ::fmod(a, b);
    else return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T> DEVICE T pow(T base, T exponent) {
    if constexpr (is_float<T>) {
        return ::pow(base, exponent);
    } else {
        if constexpr (is_signed<T>) {
            if (exponent < 0 && base != 1 && base != -1) return 0;
        }
        T power = 1;
        for (Bits<T> rest = exponent; rest != 0; rest >>= 1, base = mul(base, base)) {
            if (rest & 1) power = mul(power, base);
        }
        return power;
    }
}

template <class T> DEVICE T max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T min(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
template <> DEVICE f32 max(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
template <> DEVICE f32 min(f32 a, f32 b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

template <class T> DEVICE T shift_left(T a, T count) {
    return Bits<T>(count) < 8 * sizeof(T) ? T(Bits<T>(a) << count) : T(0);
}

template <class T> DEVICE T shift_right(T a, T count) {
    constexpr int WIDTH = 8 * sizeof(T);
    return Bits<T>(count) < WIDTH ? T(a >> count) : is_signed<T> ? T(a >> (WIDTH - 1)) : T(0);
}

template <class T> DEVICE T round(T a) { return ::rint(a); }
template <class T> DEVICE T sigmoid(T a) { return T(1) / (T(1) + ::exp(-a)); }

}  // namespace op
