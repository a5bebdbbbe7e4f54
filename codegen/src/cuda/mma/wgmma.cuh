// Hopper's `wgmma`: an asynchronous multiplication of 64 rows that the four warps of a warpgroup issue
// together.

// Lets `wgmma` read what this thread has written to shared memory, with plain stores or with copies
// that it has waited for. Both are in the generic proxy, and `wgmma` is in the asynchronous one.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A group of `wgmma` is issued between these two, after the last write to its registers.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warp's committed groups but the last PENDING.
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Stops the compiler from moving work on a register past a fence or a wait, which do not name it.
DEVICE void fence_operand(f32& value) { asm volatile("" : "+f"(value)); }
DEVICE void fence_operand(u32& value) { asm volatile("" : "+r"(value)); }

// The matrix descriptor of swizzled rows of WIDTH bytes from `address` on, in panels PANEL_BYTES apart.
// Adding 1 to a descriptor moves it by 16 bytes.
template <int WIDTH, int PANEL_BYTES> DEVICE u64 smem_descriptor(u32 address) {
    constexpr u64 SWIZZLE = WIDTH == 128 ? 1 : 2, EIGHT_ROWS = 8 * WIDTH;
    return SWIZZLE << 62 | EIGHT_ROWS / 16 << 32 | (PANEL_BYTES / 16 << 16 | address % (1 << 18) / 16);
}

// The instruction names each of a thread's accumulator registers, for N from 32 to 256.
#define NAMES_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128 NAMES_64 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_192 NAMES_128 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_256 NAMES_192 \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_8(J) "+f"(sums[J][0]), "+f"(sums[J][1]), "+f"(sums[J][2]), "+f"(sums[J][3])
#define SUMS_32(J) SUMS_8(J), SUMS_8(J + 1), SUMS_8(J + 2), SUMS_8(J + 3)
#define SUMS_64(J) SUMS_32(J), SUMS_32(J + 4)
#define SUMS_128(J) SUMS_64(J), SUMS_64(J + 8)
#define SUMS_192(J) SUMS_128(J), SUMS_64(J + 16)
#define SUMS_256(J) SUMS_128(J), SUMS_128(J + 16)
#define WGMMA_AS(K, TYPE, COLUMNS, TEXT, ...)                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k" #K ".f32." TYPE "." TYPE    \
                 " {" NAMES_##COLUMNS "}, " TEXT ";" : SUMS_##COLUMNS(0) : __VA_ARGS__)
// Only the 16-bit formats have the operands that TRANSPOSE.
#define WGMMA(COLUMNS, TEXT, TRANSPOSE, ...)                                                                 \
    if constexpr (8 * PATCHES == COLUMNS) {                                                                  \
        if constexpr (is_same<Format, f16>) WGMMA_AS(16, "f16", COLUMNS, TEXT TRANSPOSE, __VA_ARGS__);       \
        else if constexpr (is_same<Format, bf16>) WGMMA_AS(16, "bf16", COLUMNS, TEXT TRANSPOSE, __VA_ARGS__); \
        else WGMMA_AS(8, "tf32", COLUMNS, TEXT, __VA_ARGS__);                                                \
    }

// Issues one `wgmma` over 32 bytes of K, which ADDS to the accumulator or replaces it. It truncates operands
// to TensorFloat-32, so those must have been rounded.
template <class Format, bool ADDS, bool LHS_TRANSPOSED, bool RHS_TRANSPOSED, int PATCHES>
DEVICE void wgmma(f32 (&sums)[PATCHES][4], u64 lhs, u64 rhs) {
    static_assert(sizeof(Format) == 2 || !(LHS_TRANSPOSED || RHS_TRANSPOSED));
#define OPERANDS "l"(lhs), "l"(rhs), "n"(int(ADDS)), "n"(int(LHS_TRANSPOSED)), "n"(int(RHS_TRANSPOSED))
    WGMMA(32, "%16, %17, %18, 1, 1", ", %19, %20", OPERANDS)
    WGMMA(64, "%32, %33, %34, 1, 1", ", %35, %36", OPERANDS)
    WGMMA(128, "%64, %65, %66, 1, 1", ", %67, %68", OPERANDS)
    WGMMA(192, "%96, %97, %98, 1, 1", ", %99, %100", OPERANDS)
    WGMMA(256, "%128, %129, %130, 1, 1", ", %131, %132", OPERANDS)
#undef OPERANDS
}

// The same with the left operand in registers.
template <class Format, bool ADDS, bool, bool RHS_TRANSPOSED, int PATCHES>
DEVICE void wgmma(f32 (&sums)[PATCHES][4], Fragment lhs, u64 rhs) {
    static_assert(8 * PATCHES <= 128);
#define OPERANDS \
    "r"(lhs[0]), "r"(lhs[1]), "r"(lhs[2]), "r"(lhs[3]), "l"(rhs), "n"(int(ADDS)), "n"(int(RHS_TRANSPOSED))
    WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1", ", %22", OPERANDS)
    WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1", ", %38", OPERANDS)
    WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1", ", %70", OPERANDS)
#undef OPERANDS
}
