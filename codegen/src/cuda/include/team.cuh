// The threads that share a row, and what they compute together.

constexpr u32 WHOLE_WARP = 0xffffffff;

// Combines the values of each group of LANES neighbours in a warp, and gives all of them the result.
template <int LANES, auto COMBINE, class T> DEVICE T reduce_lanes(T value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = COMBINE(value, T(__shfl_xor_sync(WHOLE_WARP, +value, distance)));
    }
    return value;
}

// A row is shared by THREADS threads in each of PARTS blocks. Neighbouring threads take neighbouring
// points of a row or, if STRIDED, the same point of neighbouring rows.
template <int BLOCK, int THREADS, bool STRIDED, int PARTS> struct Team {
    static constexpr int ROWS = BLOCK / THREADS, SIZE = THREADS * PARTS;

    static DEVICE int thread() { return STRIDED ? threadIdx.x / ROWS : threadIdx.x % THREADS; }
    static DEVICE int row_in_block() { return STRIDED ? threadIdx.x % ROWS : threadIdx.x / THREADS; }
    static DEVICE int member() { return blockIdx.x % PARTS * THREADS + thread(); }

    // Teams past the last row repeat it, so that every thread reaches every barrier.
    template <class Index> static DEVICE Index row(Index rows) {
        return op::min<Index>(Index(blockIdx.x / PARTS) * ROWS + row_in_block(), rows - 1);
    }

    // Combines a value from each of the row's threads in this block, and gives all of them the result.
    template <auto COMBINE, class T> static DEVICE T reduce(T value) {
        constexpr int LANES = STRIDED ? 1 : THREADS < 32 ? THREADS : 32, GROUPS = THREADS / LANES;
        value = reduce_lanes<LANES, COMBINE>(value);
        if constexpr (GROUPS > 1) {
            __shared__ T groups[GROUPS][ROWS];
            if (thread() % LANES == 0) groups[thread() / LANES][row_in_block()] = value;
            __syncthreads();
            value = groups[0][row_in_block()];
#pragma unroll
            for (int group = 1; group < GROUPS; ++group) {
                value = COMBINE(value, groups[group][row_in_block()]);
            }
            __syncthreads();
        }
        return value;
    }

    // Where this row's `part` of a reduction is kept from one launch to the next.
    template <class T> static DEVICE T& partial(u64* partials, int reduction, int part) {
        const u32 block = reduction * gridDim.x + blockIdx.x / PARTS * PARTS + part;
        return *reinterpret_cast<T*>(partials + block * ROWS + row_in_block());
    }

    // Leaves this block's part of a reduction for later launches.
    template <auto COMBINE, class T> static DEVICE void publish(u64* partials, int reduction, T value) {
        value = reduce<COMBINE>(value);
        if (thread() == 0) partial<T>(partials, reduction, blockIdx.x % PARTS) = value;
    }

    // Combines the parts that an earlier launch published.
    template <auto COMBINE, class T> static DEVICE T collect(u64* partials, int reduction, T identity) {
        T value = identity;
        for (int part = thread(); part < PARTS; part += THREADS) {
            value = COMBINE(value, partial<T>(partials, reduction, part));
        }
        return reduce<COMBINE>(value);
    }
};
