// A ring of stages in shared memory that are filled some steps before they are multiplied.

// `load(stage, position)` fills the stage at that address for the STEP positions from `position` on.
// Unless it only COPIES, it makes plain stores too.
//
// An asynchronous product is left running through the next step's barrier, so that the tensor cores
// never drain. Its stage is therefore refilled one step later than that of any other product.
template <class Sums, int STAGES, int STAGE_BYTES, int STEP, bool COPIES, class Index, class Load>
struct Pipeline {
    static constexpr bool LAGS = Sums::IS_ASYNCHRONOUS;
    static constexpr int LEAD = STAGES - 1 - LAGS;
    static_assert(LEAD > 0);

    u32 base;
    Index position, end;
    Load load;
    u32 reading = 0, writing = 0;

    // Copies that were started before this land with the first stage.
    DEVICE void start() {
#pragma unroll 1
        for (int step = 0; step < LEAD; ++step) refill();
    }

    // Calls `multiply(stage)` once the next stage is full, and returns its address. The products that
    // read the stage before the last must have been waited for.
    template <class Multiply> DEVICE u32 advance(Multiply multiply) {
        wait_for_copies<LEAD - 1>();
        if constexpr (LAGS && !COPIES) publish_stores();
        __syncthreads();
        const u32 stage = take(reading);
        if constexpr (!LAGS) refill();
        multiply(stage);
        if constexpr (LAGS) refill();
        return stage;
    }

    // Waits for the last product. Shared memory is then free for other uses.
    DEVICE void finish(Sums& sums) {
        sums.template wait<0>();
        wait_for_copies<0>();
        __syncthreads();
    }

    DEVICE void refill() {
        const u32 stage = take(writing);
        if (position < end) load(stage, position);
        position += STEP;
        commit_copies();
    }

    DEVICE u32 take(u32& offset) {
        const u32 stage = base + offset;
        offset = offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
        return stage;
    }
};
