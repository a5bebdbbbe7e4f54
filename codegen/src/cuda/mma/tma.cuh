// Hopper's Tensor Memory Accelerator (TMA), its mbarrier pipeline, and warp specialisation.

// A TMA descriptor: a tensor's layout and the shape of the boxes that are loaded from it. The driver encodes
// it.
struct alignas(64) TensorMap { u64 words[16]; };

// A phase completes once all arrivals, and all the bytes that they expect, have come.
struct MBarrier {
    u32 address;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void arrive_expect_bytes(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(address), "r"(bytes) : "memory");
    }

    // One arrival for the whole warp.
    DEVICE void arrive() const {
        asm volatile("{ .reg .pred first; setp.eq.u32 first, %1, 0;\n"
                     "@first mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     :: "r"(address), "r"(lane_number()) : "memory");
    }

    // Waits for the latest phase of this parity to complete. The phase before the first counts as complete.
    DEVICE void wait(u32 parity) const {
#ifdef BOUNDED_WAITS
        // The self-check must not hang, and a trap would cost it the context. So after a second the thread exits.
        asm volatile("{ .reg .pred ended, in_time; .reg .u64 now, deadline;\n"
                     "mov.u64 now, %%globaltimer; add.u64 deadline, now, 1000000000; again:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1, 10000000;\n"
                     "@ended bra done;\n"
                     "mov.u64 now, %%globaltimer; setp.lt.u64 in_time, now, deadline;\n"
                     "@in_time bra again;\n"
                     "exit; done: }" :: "r"(address), "r"(parity) : "memory");
#else
        asm volatile("{ .reg .pred ended; again:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                     "@!ended bra again; }" :: "r"(address), "r"(parity) : "memory");
#endif
    }
};

#define COPY(RANK, MODE, COORDINATES, AFTER, ...)                                                  \
    asm volatile("cp.async.bulk.tensor." #RANK "d.shared::cluster.global" MODE                     \
                 ".mbarrier::complete_tx::bytes [%0], [%1, {" COORDINATES "}], [%2]" AFTER ";"     \
                 :: "r"(target), "l"(map), "r"(full.address), __VA_ARGS__ : "memory")
#define AT_3 "r"(at[0]), "r"(at[1]), "r"(at[2])

// Starts to load the box whose first element is `at` these coordinates, innermost first. Elements outside the
// tensor are zero.
template <int RANK> DEVICE void tma_load(u32 target, const TensorMap* map, MBarrier full, Array<i32, RANK> at) {
    if constexpr (RANK == 2) COPY(2, "", "%3, %4", "", "r"(at[0]), "r"(at[1]));
    else if constexpr (RANK == 3) COPY(3, "", "%3, %4, %5", "", AT_3);
    else if constexpr (RANK == 4) COPY(4, "", "%3, %4, %5, %6", "", AT_3, "r"(at[3]));
    else COPY(5, "", "%3, %4, %5, %6, %7", "", AT_3, "r"(at[3]), "r"(at[4]));
}

// The im2col mode: a run of a conv's windows, of which the first starts `at` these coordinates. Each gives
// the channels of the pixel at the offset `by` within it.
template <int RANK>
DEVICE void tma_load(u32 target, const TensorMap* map, MBarrier full, Array<i32, RANK> at,
                      Array<i32, RANK - 2> by) {
#define BY(AXIS) "h"(u16(by[AXIS]))
    if constexpr (RANK == 3) {
        COPY(3, ".im2col", "%3, %4, %5", ", {%6}", AT_3, BY(0));
    } else if constexpr (RANK == 4) {
        COPY(4, ".im2col", "%3, %4, %5, %6", ", {%7, %8}", AT_3, "r"(at[3]), BY(0), BY(1));
    } else {
        COPY(5, ".im2col", "%3, %4, %5, %6, %7", ", {%8, %9, %10}", AT_3, "r"(at[3]), "r"(at[4]), BY(0),
             BY(1), BY(2));
    }
#undef BY
}
#undef AT_3
#undef COPY

// Starts to load a shared-memory tile, with one box for each of its panels.
template <class Target, int RANK, class... Taps>
DEVICE void tma_load_tile(Target smem_tile, const TensorMap* map, MBarrier full, Array<i32, RANK> at,
                          Taps... by) {
#pragma unroll
    for (int panel = 0; panel < Target::PANELS; ++panel, at[0] += Target::CHUNKS * Target::CHUNK) {
        tma_load(smem_tile.address + panel * Target::PANEL_BYTES, map, full, at, by...);
    }
}

// A circular buffer of stages in shared memory, each with a full and an empty mbarrier. Producers fill the
// stages and consumers release them. Each warp keeps its own position.
template <int STAGES, int STAGE_BYTES> struct TmaPipeline {
    static constexpr int BYTES = STAGES * STAGE_BYTES, BARRIER_BYTES = 16 * STAGES;

    u32 stages, barriers;
    u32 index = 0, phase = 0;

    // A full stage, and the barrier on which its consumers release it.
    struct FullStage { u32 stage; MBarrier release; };

    DEVICE void init(u32 producers, u32 consumer_warps) const {
#pragma unroll
        for (int i = 0; i < 2 * STAGES; ++i) MBarrier{barriers + 8 * i}.init(i % 2 ? consumer_warps : producers);
    }

    // Waits for the next stage to be empty, and has `load` start to put a tile at `offset` in it.
    template <class Target, class Load, class Index> DEVICE void fill(u32 offset, Load load, Index step) {
        empty().wait(phase ^ 1);
        full().arrive_expect_bytes(Target::BYTES);
        load(Target{stages + index * STAGE_BYTES + offset}, full(), step);
        next();
    }

    DEVICE FullStage wait_full() {
        full().wait(phase);
        const FullStage held{stages + index * STAGE_BYTES, empty()};
        next();
        return held;
    }

    // Skips the stages that belong to the other consumer.
    DEVICE void skip(u32 count) {
        phase ^= (index + count) / STAGES % 2;
        index = (index + count) % STAGES;
    }

    DEVICE MBarrier full() const { return {barriers + 16 * index}; }
    DEVICE MBarrier empty() const { return {barriers + 16 * index + 8}; }
    DEVICE void next() {
        if (++index == STAGES) index = 0, phase ^= 1;
    }
};

// Warp specialisation. A block's first WARPS warps are consumers. Its last four are producers, with one
// elected thread at work in each.
template <int WARPS> struct WarpRoles {
    // Registers per thread after `setmaxnreg` has moved most of the producers' to the consumers.
    static constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
    static_assert(WARPS == 4 || WARPS == 8);

    // Calls `init()` in one thread, and then `produce(producer)` or `consume(warp)` in each warp. A producer is one
    // thread, or with WHOLE_WARPS, all of its warp.
    template <bool WHOLE_WARPS = false, class Init, class Produce, class Consume>
    static DEVICE void dispatch(Init init, Produce produce, Consume consume) {
        if (threadIdx.x == 0) {
            init();
            fence_async_proxy();
        }
        __syncthreads();
        const u32 warp = warp_number();
        if (warp >= WARPS) {
            if constexpr (WARPS > 4)
                asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
            if (WHOLE_WARPS || is_elected()) produce(warp - WARPS);
        } else {
            if constexpr (WARPS > 4)
                asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
            pdl_begin();
            consume(warp);
        }
    }

    // The compiler knows that only one lane passes, which it does not for a test of the lane's number.
    static DEVICE bool is_elected() {
        u32 elected;
        asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
                     : "=r"(elected));
        return elected;
    }
};

DEVICE void prefetch_tensor_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" :: "l"(map)); }
