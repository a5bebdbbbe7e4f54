// A block's tile of a matrix product, held in registers.

// The warps stand in two rows. In each 16 by 8 patch of its warp's part, a thread holds two
// neighbouring columns of two rows that are 8 apart, as tensor cores want it.
template <class Format, int ROWS, int COLUMNS, int THREADS> struct Tile {
    using Left = Slice<Format, ROWS>;
    using Right = Slice<Format, COLUMNS>;
    struct Stage {
        Left lhs;
        Right rhs;
    };

    static constexpr int WARPS_ACROSS = THREADS / 64, HEIGHT = ROWS / 2, WIDTH = COLUMNS / WARPS_ACROSS;
    static constexpr int DOWN = HEIGHT / 16, ACROSS = WIDTH / 8, DEPTH = Left::DEPTH;
    // A large tile leaves through shared memory in two halves, with room for padding.
    static constexpr int BAND = ROWS * COLUMNS > 64 * 64 ? HEIGHT : ROWS, BAND_SIZE = BAND * (COLUMNS + 8);

    f32 sums[DOWN][ACROSS][4] = {};

    static DEVICE int lane() { return threadIdx.x % 32; }
    static DEVICE int top() { return threadIdx.x / 32 / WARPS_ACROSS * HEIGHT; }
    static DEVICE int left() { return threadIdx.x / 32 % WARPS_ACROSS * WIDTH; }

    DEVICE void add_with_tensor_cores(Left& lhs, Right& rhs) {
#pragma unroll
        for (int chunk = 0; chunk < 4; chunk += 2) {
            const Format* rows = lhs.at(top() + lane() % 16, chunk + lane() / 16);
            const Format* columns = rhs.at(left() + lane() % 16, chunk + lane() / 16);
            Fragment right[ACROSS / 2];
#pragma unroll
            for (int j = 0; j < ACROSS / 2; ++j) right[j] = load_fragment(columns + 16 * j * DEPTH);
#pragma unroll
            for (int i = 0; i < DOWN; ++i) {
                const Fragment row = load_fragment(rows + 16 * i * DEPTH);
#pragma unroll
                for (int j = 0; j < ACROSS; ++j) {
                    multiply_fragments<Format>(sums[i][j], row, right[j / 2], j % 2);
                }
            }
        }
    }

    DEVICE void add_with_fma(Left& lhs, Right& rhs) {
        constexpr int CHUNK = Left::CHUNK;
#pragma unroll(DOWN * ACROSS > 4 ? 1 : 4)
        for (int chunk = 0; chunk < 4; ++chunk) {
            const Format* rows = lhs.at(top() + lane() / 4, chunk);
            const Format* columns = rhs.at(left() + lane() % 4 * 2, chunk);
            Pack<Format, CHUNK> right[2 * ACROSS];
#pragma unroll
            for (int j = 0; j < 2 * ACROSS; ++j) {
                right[j] = load<CHUNK>(columns + (j / 2 * 8 + j % 2) * DEPTH);
            }
#pragma unroll
            for (int i = 0; i < 2 * DOWN; ++i) {
                const auto row = load<CHUNK>(rows + 8 * i * DEPTH);
#pragma unroll
                for (int k = 0; k < CHUNK; ++k) {
#pragma unroll
                    for (int j = 0; j < 2 * ACROSS; ++j) {
                        f32& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                        sum = fmaf(widen(row[k]), widen(right[j][k]), sum);
                    }
                }
            }
        }
    }

    // Adds the product of two slices.
    DEVICE void add(Left& lhs, Right& rhs) {
        if constexpr (has_tensor_cores<Format>) add_with_tensor_cores(lhs, rhs);
        else add_with_fma(lhs, rhs);
    }

    // Adds the product over the whole depth, loading STAGES - 1 slices ahead of the one in use.
    template <int STAGES, class LoadLeft, class LoadRight, class Index>
    DEVICE void accumulate(Stage (&stages)[STAGES], LoadLeft load_left, LoadRight load_right, Index depth) {
        constexpr int LEAD = (STAGES - 1) * DEPTH;
        int stage = 0;
#pragma unroll 1
        for (Index ahead = 0; ahead < depth + LEAD; ahead += DEPTH) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            if (ahead < depth) {
                load_left(stages[stage].lhs, ahead);
                load_right(stages[stage].rhs, ahead);
            }
            commit_copies();
            stage = stage + 1 == STAGES ? 0 : stage + 1;
            if (ahead >= LEAD) add(stages[stage].lhs, stages[stage].rhs);
        }
        __syncthreads();
    }

    // Calls `visit(row, column, sum, next)` for each pair of neighbours that this thread holds.
    template <class Visit> DEVICE void for_each_pair(Visit visit) {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i) {
#pragma unroll
            for (int j = 0; j < ACROSS; ++j) {
                f32* pair = &sums[i / 2][j][i % 2 * 2];
                visit(top() + 8 * i + lane() / 4, left() + 8 * j + lane() % 4 * 2, pair[0], pair[1]);
            }
        }
    }

    // Calls `finish(row, column, products)` for each run of RUN columns. The sums pass through
    // `band`, so that neighbouring threads get neighbouring runs or, if DOWNWARD, neighbouring rows.
    template <int RUN, bool DOWNWARD, class Index, class Finish>
    DEVICE void drain(f32* band, Span<Index> rows, Span<Index> columns, Finish finish) {
        constexpr int PITCH = COLUMNS + (DOWNWARD ? 1 : 8), RUNS = COLUMNS / RUN;
#pragma unroll 1
        for (int first = 0; first < ROWS; first += BAND) {
            if (first > 0) __syncthreads();
            if (top() / BAND * BAND == first) {
                for_each_pair([&](int row, int column, f32 sum, f32 next) {
                    f32* target = band + (row - first) * PITCH + column;
                    if constexpr (DOWNWARD) target[0] = sum, target[1] = next;
                    else store_shared(target, Pack<f32, 2>{{sum, next}});
                });
            }
            __syncthreads();
#pragma unroll 2
            for (u32 run = threadIdx.x; run < BAND * RUNS; run += THREADS) {
                const int down = DOWNWARD ? run % BAND : run / RUNS;
                const int across = (DOWNWARD ? run / BAND : run % RUNS) * RUN;
                const Index row = rows.first + first + down, column = columns.first + across;
                if (row < rows.end && column < columns.end) {
                    finish(row, column, load<RUN>(band + down * PITCH + across));
                }
            }
        }
    }
};

// One tile of a matmul or of a conv, which is a matmul whose left operand is read through windows.
template <class Format, int ROWS, int COLUMNS, int THREADS, Fetch LHS, Fetch RHS, int RUN, bool DOWNWARD,
          class Index, class Lhs, class Rhs, class Finish>
DEVICE void contract(Span<Index> rows, Span<Index> columns, Index depth, Lhs lhs, Rhs rhs, Finish finish) {
    using Sums = Tile<Format, ROWS, COLUMNS, THREADS>;
    __shared__ union {
        typename Sums::Stage stages[ROWS + COLUMNS > 128 ? 3 : 4];
        f32 band[Sums::BAND_SIZE];
    } shared;

    Sums sums;
    sums.accumulate(shared.stages, make_loader<Format, ROWS, THREADS, LHS>(lhs, rows, depth),
                    make_loader<Format, COLUMNS, THREADS, RHS>(rhs, columns, depth), depth);
    sums.template drain<RUN, DOWNWARD>(shared.band, rows, columns, finish);
}
