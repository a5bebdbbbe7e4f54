// Where a block's tile lies in the result, and how its sums get there.

// The tile's first row and column, and the rows and columns of the whole result.
template <class Index> struct Region { Index top, left, rows, columns; };

// Takes a tile off the number of a block. Tiles are dealt row by row within bands of 2,048 columns,
// so that the blocks that run together cover a square and find each other's operands in L2.
template <class Sums, class Index> DEVICE Region<Index> take_tile(Index& block, Index rows, Index columns) {
    constexpr int BAND = 2048 / Sums::COLUMNS;
    const Index down = op::max<Index>((rows + Sums::ROWS - 1) / Sums::ROWS, 1);
    const Index across = op::max<Index>((columns + Sums::COLUMNS - 1) / Sums::COLUMNS, 1);
    Index band = peel(block, down * across), row = band, first = 0;
    if (across > BAND) {
        row = peel(band, down * BAND);
        first = band * BAND;
    }
    const Index column = first + peel(row, op::min<Index>(across - first, BAND));
    return {row * Sums::ROWS, column * Sums::COLUMNS, rows, columns};
}

// Regroups a tile's sums in memory, so that each thread gets runs of RUN neighbours along a row or, if
// DOWNWARD, along a column, and neighbouring threads get neighbouring runs.
template <class Sums, int RUN, bool DOWNWARD> struct Outlet {
    static constexpr int LINES = DOWNWARD ? Sums::COLUMNS : Sums::ROWS;
    static constexpr int LENGTH = DOWNWARD ? Sums::ROWS : Sums::COLUMNS;
    // The padding puts the lines that a warp writes together in different banks.
    static constexpr int PITCH = LENGTH + (DOWNWARD ? 4 : 8), SIZE = LINES * PITCH;
    static constexpr int LANES = LENGTH / RUN < Sums::THREADS ? LENGTH / RUN : Sums::THREADS;
    static constexpr int SPACING = Sums::THREADS / LANES, PIECE = RUN < 4 ? RUN : 4;
    static_assert(RUN <= (DOWNWARD ? 4 : 8));

    // A run of 8 is read in halves. Those of every other four runs are swapped, to use every bank.
    static DEVICE u32 at(u32 line, u32 start, u32 within) {
        return line * PITCH + start + (RUN == 8 ? within ^ (line * LENGTH + start) / 32 % 2 * 4 : within);
    }

    // Calls `write(offset, pack)` for all of this thread's sums.
    template <class Write> static DEVICE void scatter(Sums& sums, Write write) {
        sums.for_each_pair([&](int i, int j, f32* pair) {
            if constexpr (DOWNWARD) {
                const u32 offset = at(sums.patch_start(j) + sums.column_in_patch(), sums.row(i), 0);
                write(offset, Pack<f32, 1>{{pair[0]}});
                write(offset + PITCH, Pack<f32, 1>{{pair[1]}});
            } else {
                write(at(sums.row(i), sums.patch_start(j), sums.column_in_patch()),
                      Pack<f32, 2>{{pair[0], pair[1]}});
            }
        });
    }

    // Calls `finish(row, column, run)` for the runs of one of PARTS shares of the lines. `read(offset)`
    // gives a piece of a run. BATCH lines are finished together, so that their loads overlap.
    template <int PARTS, int BATCH, class Index, class Read, class Finish>
    static DEVICE void gather(Region<Index> region, u32 part, Read read, Finish finish) {
        const Index rows = region.rows - region.top, columns = region.columns - region.left;
        const u32 lines = op::min<Index>(DOWNWARD ? columns : rows, LINES);
        const u32 length = op::min<Index>(DOWNWARD ? rows : columns, LENGTH);
        constexpr int STRIDE = PARTS * SPACING;
#pragma unroll 1
        for (u32 turn = 0; turn < LENGTH; turn += LANES * RUN) {
            const u32 start = turn + threadIdx.x % LANES * RUN;
            if (start >= length) break;
#pragma unroll 1
            for (u32 first = part * SPACING + threadIdx.x / LANES; first < lines; first += BATCH * STRIDE) {
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    // Past the last line a thread repeats its first, as a branch would hold back the loads.
                    const u32 line = first + i * STRIDE < lines ? first + i * STRIDE : first;
                    Pack<f32, PIECE> pieces[RUN / PIECE];
#pragma unroll
                    for (int j = 0; j < RUN / PIECE; ++j) pieces[j] = read(at(line, start, j * PIECE));
                    Pack<f32, RUN> run;
#pragma unroll
                    for (int j = 0; j < RUN; ++j) run[j] = pieces[j / PIECE][j % PIECE];
                    finish(region.top + Index(DOWNWARD ? start : line),
                           region.left + Index(DOWNWARD ? line : start), run);
                }
            }
        }
    }

    // Finishes the whole tile, through shared memory.
    template <class Index, class Finish>
    static DEVICE void drain(Sums& sums, Region<Index> region, Finish finish) {
        const u32 base = shared_memory();
        scatter(sums, [=](u32 offset, auto pack) {
            if constexpr (DOWNWARD) store(in_shared<f32>(base + 4 * offset), pack);
            else store_shared(base + 4 * offset, pack);
        });
        __syncthreads();
        const auto read = [=](u32 offset) { return load<PIECE>(in_shared<f32>(base + 4 * offset)); };
        gather<1, (LINES >= 4 * SPACING ? 4 : 1)>(region, 0, read, finish);
    }
};
