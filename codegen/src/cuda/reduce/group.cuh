// Reductions among the threads that share a row: butterfly shuffles within a warp, shared memory between
// warps, and scratch memory between blocks.

constexpr u32 WHOLE_WARP = 0xffffffff;

// Combines the values of each group of LANES threads, SPACING apart in a warp, and gives all of them
// the result.
template <int LANES, auto COMBINE, int SPACING = 1, class T> DEVICE T reduce_lanes(T value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = COMBINE(value, T(__shfl_xor_sync(WHOLE_WARP, +value, distance * SPACING)));
    }
    return value;
}

// A row is shared by THREADS threads in each of SPLITS blocks. Adjacent threads take adjacent points of a row
// or, if STRIDED, the same point of adjacent rows. A group may take a vector of rows at once, with a Pack
// where it would have one value.
template <int BLOCK, int THREADS, bool STRIDED, int SPLITS> struct RowGroup {
    static constexpr int ROWS = BLOCK / THREADS, SIZE = THREADS * SPLITS;
    static constexpr bool IS_STRIDED = STRIDED;

    static DEVICE int thread() { return STRIDED ? threadIdx.x / ROWS : threadIdx.x % THREADS; }
    static DEVICE int row_in_block() { return STRIDED ? threadIdx.x % ROWS : threadIdx.x / THREADS; }
    static DEVICE int split() { return blockIdx.x % SPLITS; }
    static DEVICE int member() { return split() * THREADS + thread(); }

    // Groups past the last row repeat it, so that every thread reaches every barrier.
    template <class Index> static DEVICE Index row(Index rows) {
        return op::min<Index>(Index(blockIdx.x / SPLITS) * ROWS + row_in_block(), rows - 1);
    }

    // Combines a value from each of the row's threads in this block, and gives all of them the result.
    template <auto COMBINE, class T, int WIDTH> static DEVICE Pack<T, WIDTH> reduce(Pack<T, WIDTH> values) {
        constexpr int SPACING = STRIDED ? ROWS : 1, IN_WARP = SPACING < 32 ? 32 / SPACING : 1;
        constexpr int LANES = THREADS < IN_WARP ? THREADS : IN_WARP, GROUPS = THREADS / LANES;
#pragma unroll
        for (T& value : values.items) value = reduce_lanes<LANES, COMBINE, SPACING>(value);
        if constexpr (GROUPS > 1) {
            __shared__ T groups[WIDTH][GROUPS][ROWS];
#pragma unroll
            for (int lane = 0; lane < WIDTH; ++lane) {
                if (thread() % LANES == 0) groups[lane][thread() / LANES][row_in_block()] = values[lane];
            }
            __syncthreads();
#pragma unroll
            for (int lane = 0; lane < WIDTH; ++lane) {
                values[lane] = groups[lane][0][row_in_block()];
#pragma unroll
                for (int group = 1; group < GROUPS; ++group) {
                    values[lane] = COMBINE(values[lane], groups[lane][group][row_in_block()]);
                }
            }
            __syncthreads();
        }
        return values;
    }

    // Where one split's partial result for this row is kept from one launch to the next.
    template <class T, int WIDTH>
    static DEVICE Pack<T, WIDTH>& partial(u64* partials, int reduction, int split) {
        const u32 block = reduction * gridDim.x + blockIdx.x / SPLITS * SPLITS + split;
        return reinterpret_cast<Pack<T, WIDTH>*>(partials + block * ROWS * WIDTH)[row_in_block()];
    }

    // Stores this block's partial result for later launches.
    template <auto COMBINE, class T, int WIDTH>
    static DEVICE void publish(u64* partials, int reduction, Pack<T, WIDTH> values) {
        values = reduce<COMBINE>(values);
        if (thread() == 0) partial<T, WIDTH>(partials, reduction, split()) = values;
    }

    // Combines the partial results of an earlier launch with `values`, which are the identity.
    template <auto COMBINE, class T, int WIDTH>
    static DEVICE Pack<T, WIDTH> collect(u64* partials, int reduction, Pack<T, WIDTH> values) {
#pragma unroll 4
        for (int first = 0; first < SPLITS; first += THREADS) {
            if (first + thread() >= SPLITS) break;
            const Pack<T, WIDTH> published = partial<T, WIDTH>(partials, reduction, first + thread());
#pragma unroll
            for (int lane = 0; lane < WIDTH; ++lane) values[lane] = COMBINE(values[lane], published[lane]);
        }
        return reduce<COMBINE>(values);
    }

    template <auto COMBINE, class T> static DEVICE T reduce(T value) {
        return reduce<COMBINE>(splat<T, 1>(value))[0];
    }

    template <auto COMBINE, class T> static DEVICE void publish(u64* partials, int reduction, T value) {
        publish<COMBINE>(partials, reduction, splat<T, 1>(value));
    }

    template <auto COMBINE, class T> static DEVICE T collect(u64* partials, int reduction, T identity) {
        return collect<COMBINE>(partials, reduction, splat<T, 1>(identity))[0];
    }
};
