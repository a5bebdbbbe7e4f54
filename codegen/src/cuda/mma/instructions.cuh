// One wrapper for each PTX instruction that the matrix kernels need, `wgmma` apart.

// An f32 that is rounded to TensorFloat-32 as it enters a tensor core.
struct tf32 { f32 value; };
DEVICE f32 widen(tf32 x) { return x.value; }

// The format of a GEMM of bytes, whose left operand is unsigned all the same. Its `i32` sums are held as the bits of floats.
using int8 = i8;

// Shared memory is named by 32-bit addresses. A block's dynamic part starts here.
DEVICE u32 shared_memory() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return u32(__cvta_generic_to_shared(dynamic_shared));
}

template <class T> DEVICE T* in_shared(u32 address) {
    return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Hides how an address was computed. The compiler then keeps it in a register through a loop, instead of
// recomputing it at each step.
template <class T> DEVICE T opaque(T address) {
    if constexpr (sizeof address == 4) asm("" : "+r"(address));
    else asm("" : "+l"(address));
    return address;
}

// Stores 8 or 16 bytes at once. The compiler splits some plain stores, whose parts then share banks.
template <class T, int WIDTH> DEVICE void store_shared(u32 target, Pack<T, WIDTH> pack) {
    const auto words = bit_cast<Pack<f32, sizeof pack / 4>>(pack);
    if constexpr (sizeof pack == 8) {
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};"
                     :: "r"(target), "f"(words[0]), "f"(words[1]) : "memory");
    } else {
        asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                     :: "r"(target), "f"(words[0]), "f"(words[1]), "f"(words[2]), "f"(words[3]) : "memory");
    }
}

#if __CUDA_ARCH__ >= 800
constexpr bool HAS_CP_ASYNC = true;
#else
constexpr bool HAS_CP_ASYNC = false;
#endif

// Starts to copy 16 bytes to shared memory, or zeros if the source is not `present`.
DEVICE void cp_async(u32 target, const void* source, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(target), "l"(source), "r"(present ? 16 : 0) : "memory");
}

// Makes a group of the copies started since the last call.
DEVICE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the last PENDING.
template <int PENDING> DEVICE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// Two values of a 16-bit format in one word.
template <class Format> DEVICE u32 narrow_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
    u32 word;
#define CVT(TYPE) asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low))
    if constexpr (is_same<Format, f16>) CVT("f16");
    else CVT("bf16");
#undef CVT
    return word;
#else
    return narrow<Format>(low).bits | u32(narrow<Format>(high).bits) << 16;
#endif
}

DEVICE u32 round_to_tf32(f32 x) {
    u32 word;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
    return word;
}

// `exp2(x)` to a few more bits than a tensor core's operands have.
DEVICE f32 approximate_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}

// A warp's share of 16 rows by 32 bytes of K, as four blocks of 8 rows by 16 bytes. In a left operand the
// blocks step through M first, and in a right operand through K first.
using Fragment = Pack<u32, 4>;

// Lane `l` points at row `l % 8` of block `l / 8`.
template <class Format, bool TRANSPOSED> DEVICE Fragment ldmatrix(u32 source) {
    Fragment words;
#define LDMATRIX(MODIFIER)                                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(source) : "memory")
    if constexpr (TRANSPOSED) LDMATRIX(".trans");
    else LDMATRIX("");
#undef LDMATRIX
    if constexpr (is_same<Format, tf32>) {
#pragma unroll
        for (u32& word : words.items) word = round_to_tf32(__uint_as_float(word));
    }
    return words;
}

// Adds `lhs` times 8 columns of a right operand to a 16 by 8 accumulator.
template <class Format> DEVICE void mma_sync(f32 (&sums)[4], Fragment lhs, u32 low_k, u32 high_k) {
#if __CUDA_ARCH__ >= 800
#define MMA(SHAPE, TYPE)                                                                 \
    asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 "                  \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                     \
        : "r"(lhs[0]), "r"(lhs[1]), "r"(lhs[2]), "r"(lhs[3]), "r"(low_k), "r"(high_k))
    if constexpr (is_same<Format, int8>) {
        Pack<i32, 4> words = {__float_as_int(sums[0]), __float_as_int(sums[1]), __float_as_int(sums[2]), __float_as_int(sums[3])};
        asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
            : "r"(lhs[0]), "r"(lhs[1]), "r"(lhs[2]), "r"(lhs[3]), "r"(low_k), "r"(high_k));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = __int_as_float(words[i]);
    } else if constexpr (is_same<Format, f16>) MMA("m16n8k16", "f16");
    else if constexpr (is_same<Format, bf16>) MMA("m16n8k16", "bf16");
    else MMA("m16n8k8", "tf32");
#undef MMA
#else
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(lhs[2 * half]), "r"(lhs[2 * half + 1]), "r"(half ? high_k : low_k));
    }
#endif
}
