// One wrapper for each PTX instruction that the matrix kernels need.

// An f32 that is rounded to TensorFloat-32 as it enters a tensor core.
struct tf32 { f32 value; };
DEVICE f32 widen(tf32 x) { return x.value; }

template <class Format>
constexpr bool has_tensor_cores =
#if __CUDA_ARCH__ >= 800
    !is_same<Format, f32>;
#else
    is_same<Format, f16>;
#endif

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Stores 8 or 16 bytes at once. The compiler splits some plain stores, whose parts then share banks.
template <class T, int WIDTH> DEVICE void store_shared(T* target, Pack<T, WIDTH> pack) {
    const auto words = bit_cast<Pack<f32, sizeof pack / 4>>(pack);
    if constexpr (sizeof pack == 8) {
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};"
                     :: "r"(shared_address(target)), "f"(words[0]), "f"(words[1]) : "memory");
    } else {
        asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                     :: "r"(shared_address(target)),
                        "f"(words[0]), "f"(words[1]), "f"(words[2]), "f"(words[3])
                     : "memory");
    }
}

// Starts to copy 16 bytes to shared memory, or zeros if the source is not `present`.
DEVICE void start_copy(void* target, const void* source, bool present) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(present ? 16 : 0)
                 : "memory");
#else
    store(static_cast<u32*>(target), load<4>(static_cast<const u32*>(source), present));
#endif
}

// Makes a group of the copies started since the last call.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the last PENDING.
template <int PENDING> DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// A warp's share of 16 lines by 32 bytes: the two halves of the lines, then the same 16 bytes deeper.
using Fragment = Pack<u32, 4>;

// Lane `l` points at the 16 bytes number `l / 16` of line `l % 16`.
template <class Format> DEVICE Fragment load_fragment(const Format* source) {
    Fragment words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(source))
                 : "memory");
    if constexpr (is_same<Format, tf32>) {
#pragma unroll
        for (u32& word : words.items) {
            asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
        }
    }
    return words;
}

// Adds `lhs` times one half of the lines of `rhs` to 16 by 8 sums.
template <class Format> DEVICE void multiply_fragments(f32 (&sums)[4], Fragment lhs, Fragment rhs, int half) {
#if __CUDA_ARCH__ >= 800
#define MMA(SHAPE, TYPE)                                                                 \
    asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 "                  \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                     \
        : "r"(lhs[0]), "r"(lhs[1]), "r"(lhs[2]), "r"(lhs[3]), "r"(rhs[half]), "r"(rhs[half + 2]))
    if constexpr (is_same<Format, f16>) MMA("m16n8k16", "f16");
    else if constexpr (is_same<Format, bf16>) MMA("m16n8k16", "bf16");
    else MMA("m16n8k8", "tf32");
#undef MMA
#else
#pragma unroll
    for (int deep = 0; deep < 4; deep += 2) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(lhs[deep]), "r"(lhs[deep + 1]), "r"(rhs[deep + half]));
    }
#endif
}
