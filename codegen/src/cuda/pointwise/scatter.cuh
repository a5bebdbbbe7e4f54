// A parallel scatter with the result of applying its updates in order, and no atomics. Each destination is
// hashed to one of several warps. Every warp reads all the indices in order, and applies the updates it owns.

// `destination(update)` is equal for updates that collide, and `apply(update)` carries one out. If IS_SLICED,
// all lanes apply each update, each at a point of its own.
template <bool IS_SLICED, class Index, class Destination, class Apply>
DEVICE void scatter_bucket(Index updates, u32 bucket, u32 buckets, Destination destination, Apply apply) {
    // The indices that each lane has in flight.
    constexpr int BATCH = 4;
    const u32 lane = threadIdx.x % 32;
    for (Index first = 0; first < updates; first += 32 * BATCH) {
        Index destinations[BATCH];
#pragma unroll
        for (int item = 0; item < BATCH; ++item) {
            destinations[item] = destination(op::min<Index>(first + 32 * item + Index(lane), updates - 1));
        }
#pragma unroll
        for (int item = 0; item < BATCH; ++item) {
            const Index start = first + 32 * item;
            // Fibonacci hashing, as destinations are often multiples of a stride.
            const bool is_own = start + Index(lane) < updates &&
                                __umulhi(u32(destinations[item]) * 0x9e3779b9, buckets) == bucket;
            u32 pending = __ballot_sync(WHOLE_WARP, is_own);
            if constexpr (IS_SLICED) {
                for (; pending != 0; pending &= pending - 1) apply(start + __ffs(pending) - 1);
            } else if (pending != 0) {
                // In each round a lane goes ahead if no earlier one with its destination is still pending.
                const u32 earlier = __match_any_sync(WHOLE_WARP, destinations[item]) & ((1u << lane) - 1);
                while (pending != 0) {
                    const bool goes = (pending >> lane & 1) && (pending & earlier) == 0;
                    if (goes) apply(start + Index(lane));
                    __syncwarp();
                    pending &= ~__ballot_sync(WHOLE_WARP, goes);
                }
            }
        }
    }
}
