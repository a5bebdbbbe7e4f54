// A block's accumulator tile in registers, and the multiplications that add to it.

// The instructions that multiply.
enum class MmaKind { Plain, Mma, Wgmma };

// The shuffle shows the compiler that all lanes agree, so descriptors stay in uniform registers.
DEVICE u32 warp_number() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }

// The warps form a grid. In each 16 by 8 patch of its warp's part, a thread holds two adjacent columns of two
// rows that are 8 apart: `mma.sync`'s layout, which every `MmaKind` keeps.
template <MmaKind MMA_KIND_, class Format_, int ROWS_, int COLUMNS_, int WARPS_DOWN, int WARPS_ACROSS>
struct Tile {
    using Format = Format_;
    static constexpr MmaKind MMA_KIND = MMA_KIND_;
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
    static constexpr int DOWN = ROWS / WARPS_DOWN / 16, ACROSS = COLUMNS / WARPS_ACROSS / 8;
    // The multiplication goes on after `add` returns, until `wait`.
    static constexpr bool IS_ASYNCHRONOUS = MMA_KIND == MmaKind::Wgmma;
    static_assert(!IS_ASYNCHRONOUS || (WARPS_ACROSS == 1 && WARPS_DOWN % 4 == 0));
    // The rows from one of a warp's patches to the next. The four warps of a `wgmma` interleave theirs.
    static constexpr int SPACING = IS_ASYNCHRONOUS ? 64 : 16;
    template <int WIDTH> using WithColumns = Tile<MMA_KIND, Format, ROWS, WIDTH, WARPS_DOWN, WARPS_ACROSS>;

    // Where this warp's part starts.
    u32 top, left;
    f32 sums[DOWN][ACROSS][4];

    DEVICE Tile(u32 warp)
        : top(IS_ASYNCHRONOUS ? warp / 4 * 64 * DOWN + warp % 4 * 16 : warp / WARPS_ACROSS * 16 * DOWN),
          left(warp % WARPS_ACROSS * 8 * ACROSS) {}

    // Calls `visit(i, j, pair)` for the two sums in this thread's row number `i` and patch number `j`.
    template <class Visit> DEVICE void for_each_pair(Visit visit) {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i) {
#pragma unroll
            for (int j = 0; j < ACROSS; ++j) visit(i, j, &sums[i / 2][j][i % 2 * 2]);
        }
    }

    DEVICE u32 row(int i) const { return top + lane_number() / 4 + i / 2 * SPACING + i % 2 * 8; }
    DEVICE u32 patch_start(int j) const { return left + 8 * j; }
    static DEVICE u32 column_in_patch() { return lane_number() % 4 * 2; }

    // Keeps the compiler from moving work on the accumulator past a `wgmma` that follows, or a wait that
    // precedes.
    DEVICE void fence_registers() {
        if constexpr (IS_ASYNCHRONOUS)
            for_each_pair([](int, int, f32* pair) { fence_operand(pair[0]), fence_operand(pair[1]); });
    }

    DEVICE void clear() {
        for_each_pair([](int, int, f32* pair) { pair[0] = pair[1] = 0; });
        fence_registers();
    }

    // Waits for all of this warp's `wgmma` groups, on any tile, but the last PENDING.
    template <int PENDING> DEVICE void wait() {
        if constexpr (IS_ASYNCHRONOUS) wgmma_wait<PENDING>();
        if constexpr (PENDING == 0) fence_registers();
    }

    // Adds the product of two operand tiles or, if it STARTS the accumulator, replaces that with it.
    template <bool STARTS = false, class Lhs, class Rhs> DEVICE void add(const Lhs& lhs, Rhs rhs) {
        if constexpr (STARTS && !IS_ASYNCHRONOUS) clear();
        if constexpr (MMA_KIND == MmaKind::Wgmma) add_with_wgmma<STARTS>(lhs, rhs);
        else if constexpr (MMA_KIND == MmaKind::Mma) add_with_mma(lhs, rhs);
        else add_with_fma(lhs, rhs);
    }

    template <bool STARTS, class Lhs, class Rhs> DEVICE void add_with_wgmma(const Lhs& lhs, Rhs rhs) {
        wgmma_fence();
        issue_wgmma<!STARTS>(lhs, rhs, 0);
#pragma unroll
        for (int step = 1; step < Rhs::TILE_K / Rhs::CHUNK / 2; ++step) issue_wgmma<true>(lhs, rhs, step);
        wgmma_commit();
    }

    template <bool ADDS, class Lhs, class Rhs> DEVICE void issue_wgmma(const Lhs& lhs, Rhs rhs, int step) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
            wgmma<Format, ADDS, Lhs::TRANSPOSED, Rhs::TRANSPOSED>(
                sums[i], lhs.wgmma_operand(top / 64 * 64 + 64 * i, step), rhs.wgmma_operand(0, step));
        }
    }

    template <class Lhs, class Rhs> DEVICE void add_with_mma(const Lhs& lhs, Rhs rhs) {
#pragma unroll
        for (int step = 0; step < Rhs::TILE_K / Rhs::CHUNK / 2; ++step) {
            Fragment rows[DOWN];
#pragma unroll
            for (int i = 0; i < DOWN; ++i) rows[i] = lhs.template fragment<Side::Left>(top, 16 * i, step);
#pragma unroll
            for (int j = 0; j < ACROSS; j += 2) {
                const Fragment columns = rhs.template fragment<Side::Right>(left, 8 * j, step);
#pragma unroll
                for (int i = 0; i < DOWN; ++i) {
                    mma_sync<Format>(sums[i][j], rows[i], columns[0], columns[1]);
                    mma_sync<Format>(sums[i][j + 1], rows[i], columns[2], columns[3]);
                }
            }
        }
    }

    template <class Lhs, class Rhs> DEVICE void add_with_fma(const Lhs& lhs, Rhs rhs) {
        constexpr int CHUNK = Rhs::CHUNK, CHUNKS = Rhs::TILE_K / CHUNK;
#pragma unroll(Lhs::IS_IN_REGISTERS ? CHUNKS : DOWN * ACROSS > 4 ? 1 : 4)
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            Pack<Format, CHUNK> rows[2 * DOWN];
#pragma unroll
            for (int i = 0; i < 2 * DOWN; ++i) rows[i] = lhs.read(row(0), 8 * i, chunk);
#pragma unroll
            for (int j = 0; j < 2 * ACROSS; ++j) {
                const auto column = rhs.read(left + column_in_patch(), j / 2 * 8 + j % 2, chunk);
#pragma unroll
                for (int k = 0; k < CHUNK; ++k) {
#pragma unroll
                    for (int i = 0; i < 2 * DOWN; ++i) {
                        f32& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                        if constexpr (is_same<Format, int8>) sum = __int_as_float(__float_as_int(sum) + u8(rows[i][k]) * column[k]);
                        else sum = fmaf(widen(rows[i][k]), widen(column[k]), sum);
                    }
                }
            }
        }
    }
};
