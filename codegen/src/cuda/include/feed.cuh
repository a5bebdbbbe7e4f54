// Hopper's copy engine (TMA), and blocks in which some warps feed it while the others compute.

// How a tensor lies in memory, and the shape of the boxes that are copied from it. The driver encodes it.
struct alignas(64) TensorMap { u64 words[16]; };

// An `mbarrier`. A phase ends once its arrivals have come, and the bytes that they announced.
struct Barrier {
    u32 address;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void announce(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(address), "r"(bytes) : "memory");
    }

    // One arrival for the whole warp.
    DEVICE void arrive() const {
        asm volatile("{ .reg .pred first; setp.eq.u32 first, %1, 0;\n"
                     "@first mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     :: "r"(address), "r"(lane_number()) : "memory");
    }

    // Waits for the latest phase of this parity to end. The phase before the first counts as ended.
    DEVICE void wait(u32 parity) const {
        asm volatile("{ .reg .pred ended; again:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                     "@!ended bra again; }" :: "r"(address), "r"(parity) : "memory");
    }
};

#define COPY(RANK, MODE, COORDINATES, AFTER, ...)                                                  \
    asm volatile("cp.async.bulk.tensor." #RANK "d.shared::cluster.global" MODE                     \
                 ".mbarrier::complete_tx::bytes [%0], [%1, {" COORDINATES "}], [%2]" AFTER ";"     \
                 :: "r"(target), "l"(map), "r"(full.address), __VA_ARGS__ : "memory")
#define AT_3 "r"(at[0]), "r"(at[1]), "r"(at[2])

// Starts to copy the box whose first element is `at` these coordinates, innermost first. What lies
// outside the tensor is zero.
template <int RANK> DEVICE void start_box(u32 target, const TensorMap* map, Barrier full, Array<i32, RANK> at) {
    if constexpr (RANK == 2) COPY(2, "", "%3, %4", "", "r"(at[0]), "r"(at[1]));
    else if constexpr (RANK == 3) COPY(3, "", "%3, %4, %5", "", AT_3);
    else if constexpr (RANK == 4) COPY(4, "", "%3, %4, %5, %6", "", AT_3, "r"(at[3]));
    else COPY(5, "", "%3, %4, %5, %6, %7", "", AT_3, "r"(at[3]), "r"(at[4]));
}

// The same for a run of a conv's windows, of which the first starts `at` these coordinates. Each gives
// the channels of the pixel that lies `by` this much further in.
template <int RANK>
DEVICE void start_box(u32 target, const TensorMap* map, Barrier full, Array<i32, RANK> at,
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

// Starts to fill a slice, with a box for each of its panels.
template <class Target, int RANK, class... Taps>
DEVICE void start_slice(Target slice, const TensorMap* map, Barrier full, Array<i32, RANK> at, Taps... by) {
#pragma unroll
    for (int panel = 0; panel < Target::PANELS; ++panel, at[0] += Target::CHUNKS * Target::CHUNK) {
        start_box(slice.address + panel * Target::PANEL_BYTES, map, full, at, by...);
    }
}

// Stages in shared memory that feeders fill and crews empty, round and round. Each warp keeps its own place.
template <int STAGES, int STAGE_BYTES> struct Ring {
    static constexpr int BYTES = STAGES * STAGE_BYTES, BARRIER_BYTES = 16 * STAGES;

    u32 stages, barriers;
    u32 place = 0, lap = 0;

    // A full stage, and where its readers say that they are done with it.
    struct Held { u32 stage; Barrier done; };

    DEVICE void init(u32 feeders, u32 reading_warps) const {
#pragma unroll
        for (int i = 0; i < 2 * STAGES; ++i) Barrier{barriers + 8 * i}.init(i % 2 ? reading_warps : feeders);
    }

    // Has `load` start to put a slice at `offset` in the next stage, once that is empty.
    template <class Target, class Load, class Index> DEVICE void fill(u32 offset, Load load, Index step) {
        empty().wait(lap ^ 1);
        full().announce(Target::BYTES);
        load(Target{stages + place * STAGE_BYTES + offset}, full(), step);
        next();
    }

    DEVICE Held take() {
        full().wait(lap);
        const Held held{stages + place * STAGE_BYTES, empty()};
        next();
        return held;
    }

    // Passes over stages that are another crew's.
    DEVICE void skip(u32 count) {
        lap ^= (place + count) / STAGES % 2;
        place = (place + count) % STAGES;
    }

    DEVICE Barrier full() const { return {barriers + 16 * place}; }
    DEVICE Barrier empty() const { return {barriers + 16 * place + 8}; }
    DEVICE void next() {
        if (++place == STAGES) place = 0, lap ^= 1;
    }
};

// A block whose first WARPS warps compute, and whose last four are feeders, with one thread at work in each.
template <int WARPS> struct Roles {
    // What is left for each computing thread once the feeders have given up all but a few registers.
    static constexpr int FEEDING = WARPS == 8 ? 40 : 32, COMPUTING = WARPS == 8 ? 232 : 160;

    // Calls `init()` in one thread, and then `feed(feeder)` or `compute(warp)` in each warp.
    template <class Init, class Feed, class Compute>
    static DEVICE void play(Init init, Feed feed, Compute compute) {
        if (threadIdx.x == 0) {
            init();
            publish_stores();
        }
        __syncthreads();
        const u32 warp = warp_number();
        if (warp >= WARPS) {
            if constexpr (WARPS > 4) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(FEEDING));
            if (is_elected()) feed(warp - WARPS);
        } else {
            if constexpr (WARPS > 4) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COMPUTING));
            begin_kernel();
            compute(warp);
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

DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" :: "l"(map)); }
