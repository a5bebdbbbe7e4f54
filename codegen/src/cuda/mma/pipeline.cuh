// The multistage `cp.async` pipeline: a circular buffer of stages that are loaded some steps before their
// use.

// `load(stage, position)` issues the loads of the stage at that address, for the STEP positions from `position`
// on. It returns what it loads into registers, and `store(stage, loaded)` puts that in the stage. A
// multiplication runs between the two and hides their latency, as in CUTLASS's kernels for Turing.
//
// A `wgmma` is left running through the next step's barrier, so that the tensor cores never drain. Its stage
// is therefore refilled one step later than with other instructions.
template <class Accumulator, int STAGES, int STAGE_BYTES, int STEP, class Index, class Load, class Store>
struct Pipeline {
    static constexpr bool LAGS = Accumulator::IS_ASYNCHRONOUS;
    static constexpr int LEAD = STAGES - 1 - LAGS;
    static_assert(LEAD > 0);

    u32 base;
    // Where the next stage to be filled starts along the axis, and where the axis ends.
    Index position, end;
    Load load;
    Store store;
    // The stage to be multiplied next, and the two before it.
    u32 current = base, last = base + (STAGES - 1) * STAGE_BYTES, before_last = last - STAGE_BYTES;

    // Copies that were started before this land with the first stage.
    DEVICE void start() {
#pragma unroll 1
        for (u32 stage = base; stage != base + LEAD * STAGE_BYTES; stage += STAGE_BYTES) refill(stage, [] {});
    }

    // Where the stage to be multiplied next starts along the axis.
    DEVICE Index next() const { return position - LEAD * STEP; }
    DEVICE bool has_next() const { return position < end + LEAD * STEP; }

    // Calls `multiply(stage)` once the next stage is full, and returns its address. Any `wgmma` that reads
    // the stage before the last must have been waited for.
    template <class Multiply> DEVICE u32 advance(Multiply multiply) {
        cp_async_wait<LEAD - 1>();
        if constexpr (LAGS) fence_async_proxy();
        __syncthreads();
        if constexpr (LAGS) multiply(current), refill(before_last, [] {});
        else refill(last, [&] { multiply(current); });
        before_last = last, last = current;
        current = last == base + (STAGES - 1) * STAGE_BYTES ? base : last + STAGE_BYTES;
        return last;
    }

    // Waits for the last multiplication. Shared memory is then free for other uses.
    DEVICE void finish(Accumulator& accum) {
        accum.template wait<0>();
        cp_async_wait<0>();
        __syncthreads();
    }

    template <class Meanwhile> DEVICE void refill(u32 stage, Meanwhile meanwhile) {
        decltype(load(stage, position)) loaded = {};
        if (position < end) loaded = load(stage, position);
        cp_async_commit();
        meanwhile();
        if (position < end) store(stage, loaded);
        position += STEP;
    }
};
