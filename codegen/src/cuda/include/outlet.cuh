// Where a block's tile lies in the result, and how its sums get there.

// The tile's first row and column, and the rows and columns of the whole result.
template <class Index> struct Region { Index top, left, rows, columns; };

template <class Sums, class Index> DEVICE Index count_tiles(Index rows, Index columns) {
    return (rows + Sums::ROWS - 1) / Sums::ROWS * ((columns + Sums::COLUMNS - 1) / Sums::COLUMNS);
}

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

// Calls `begin(i)` for each number below COUNT, and only then the functions that those calls return.
template <int COUNT, class Begin> DEVICE void overlap(Begin begin) {
    if constexpr (COUNT > 0) {
        const auto end = begin(COUNT - 1);
        overlap<COUNT - 1>(begin);
        end();
    }
}

// Regroups a tile's sums in memory, so that each thread gets runs of RUN neighbours along a row or, if
// DOWNWARD, along a column, and neighbouring threads get neighbouring runs.
//
// `finish(row, column)` loads what a run needs, and returns a function that takes the run's sums.
template <class Sums, int RUN, bool DOWNWARD> struct Outlet {
    template <class Other> using For = Outlet<Other, RUN, DOWNWARD>;
    static constexpr int LINES = DOWNWARD ? Sums::COLUMNS : Sums::ROWS;
    static constexpr int LENGTH = DOWNWARD ? Sums::ROWS : Sums::COLUMNS;
    // The padding puts the lines that a warp writes together in different banks.
    static constexpr int PITCH = LENGTH + (DOWNWARD ? 4 : 8), SIZE = LINES * PITCH;
    static constexpr int LANES = LENGTH / RUN < Sums::THREADS ? LENGTH / RUN : Sums::THREADS;
    static constexpr int SPACING = Sums::THREADS / LANES, PIECE = RUN < 4 ? RUN : 4;
    static_assert(RUN <= (DOWNWARD ? 4 : 8));

    // A run of 8 is read in halves. Those of every other four runs are swapped, to use every bank.
    static DEVICE u32 at(u32 line, u32 start, u32 within) {
        // Two lines of a warp's patch fill the banks, and are shuffled instead of padded.
        if (LENGTH == 16) return (line * 16 + start) ^ line / 2 % 4 * 8;
        return line * PITCH + start + (RUN == 8 ? within ^ (line * LENGTH + start) / 32 % 2 * 4 : within);
    }

    // Puts all of this thread's sums in a `place`, which is in global memory or in shared memory.
    template <class Place> static DEVICE void scatter(Sums& sums, Place place) {
        sums.for_each_pair([&](int i, int j, f32* pair) {
            if constexpr (DOWNWARD) {
                const u32 line = sums.patch_start(j) + sums.column_in_patch();
                put(place, at(line, sums.row(i), 0), Pack<f32, 1>{{pair[0]}});
                put(place, at(line + 1, sums.row(i), 0), Pack<f32, 1>{{pair[1]}});
            } else {
                put(place, at(sums.row(i), sums.patch_start(j), sums.column_in_patch()),
                    Pack<f32, 2>{{pair[0], pair[1]}});
            }
        });
    }

    template <int WIDTH> static DEVICE void put(f32* global, u32 offset, Pack<f32, WIDTH> pack) {
        store(global + offset, pack);
    }

    template <int WIDTH> static DEVICE void put(u32 shared, u32 offset, Pack<f32, WIDTH> pack) {
        if constexpr (WIDTH == 1) store(in_shared<f32>(shared + 4 * offset), pack);
        else store_shared(shared + 4 * offset, pack);
    }

    // Finishes the runs of one of PARTS shares of the lines. `read(offset)` gives a piece of a run.
    // BATCH lines are finished together, so that their loads overlap.
    template <int PARTS, int BATCH, class Index, class Read, class Finish>
    static DEVICE void gather(Region<Index> region, u32 part, Read read, Finish finish) {
        const Index rows = region.rows - region.top, columns = region.columns - region.left;
        const u32 lines = op::min<Index>(DOWNWARD ? columns : rows, LINES);
        const u32 length = op::min<Index>(DOWNWARD ? rows : columns, LENGTH);
        const u32 thread = threadIdx.x % Sums::THREADS;
        constexpr int STRIDE = PARTS * SPACING;
#pragma unroll 1
        for (u32 turn = 0; turn < LENGTH; turn += LANES * RUN) {
            const u32 start = turn + thread % LANES * RUN;
            if (start >= length) break;
#pragma unroll 1
            for (u32 first = part * SPACING + thread / LANES; first < lines; first += BATCH * STRIDE) {
                overlap<BATCH>([&](int i) {
                    // Past the last line a thread repeats its first, as a branch would hold back the loads.
                    const u32 line = first + i * STRIDE < lines ? first + i * STRIDE : first;
                    const auto end = finish(region.top + Index(DOWNWARD ? start : line),
                                            region.left + Index(DOWNWARD ? line : start));
                    return [=] { end(read_run(read, line, start)); };
                });
                if (BATCH * STRIDE >= LINES) break;
            }
        }
    }

    template <class Read> static DEVICE Pack<f32, RUN> read_run(Read read, u32 line, u32 start) {
        Pack<f32, PIECE> pieces[RUN / PIECE];
#pragma unroll
        for (int j = 0; j < RUN / PIECE; ++j) pieces[j] = read(at(line, start, j * PIECE));
        Pack<f32, RUN> run;
#pragma unroll
        for (int j = 0; j < RUN; ++j) run[j] = pieces[j / PIECE][j % PIECE];
        return run;
    }

    // Finishes sums that were scattered to shared memory, in batches of at most MOST lines.
    template <int MOST, class Index, class Finish>
    static DEVICE void gather_shared(u32 base, Region<Index> region, Finish finish) {
        const auto read = [=](u32 offset) { return load<PIECE>(in_shared<f32>(base + 4 * offset)); };
        constexpr int TURNS = (LINES + SPACING - 1) / SPACING;
        gather<1, (TURNS < MOST ? TURNS : MOST)>(region, 0, read, finish);
    }

    // Finishes the whole tile, through shared memory.
    template <class Index, class Finish>
    static DEVICE void drain(Sums& sums, Region<Index> region, Finish finish) {
        scatter(sums, shared_memory());
        __syncthreads();
        gather_shared<4>(shared_memory(), region, finish);
    }
};

// Finishes a warp's part of a tile with no help from other warps, 16 rows by WIDTH columns at a time.
template <class Sums, class Exit, int WIDTH> struct WarpOutlet {
    using Patch = Tile<Family::Mma, typename Sums::Format, 16, WIDTH, 1, 1>;
    using Own = typename Exit::template For<Patch>;
    static constexpr int BYTES = 4 * Own::SIZE, ACROSS = Sums::COLUMNS / WIDTH, PATCHES = Sums::DOWN * ACROSS;

    template <class Index, class Finish>
    static DEVICE void drain(Sums& sums, u32 base, Region<Index> region, Finish finish) {
        // One copy of `finish` serves every patch, or a long one would outgrow the instruction cache.
#pragma unroll 1
        for (int number = 0; number < PATCHES; ++number) {
            Region<Index> own = region;
            own.top += sums.top + number / ACROSS * Sums::SPACING, own.left += number % ACROSS * WIDTH;
            if (own.top >= own.rows || own.left >= own.columns) continue;
            __syncwarp();
            scatter<0>(sums, number, base);
            __syncwarp();
            Own::template gather_shared<(Own::SPACING < 4 ? 8 : 4)>(base, own, finish);
        }
    }

    // Registers can be named only by constants.
    template <int NUMBER> static DEVICE void scatter(Sums& sums, int number, u32 base) {
        if (number == NUMBER) {
            Patch patch(0);
            patch.for_each_pair([&](int i, int j, f32* pair) {
                const f32* source = &sums.sums[NUMBER / ACROSS][NUMBER % ACROSS * Patch::ACROSS + j][2 * i];
                pair[0] = source[0], pair[1] = source[1];
            });
            Own::scatter(patch, base);
        } else if constexpr (NUMBER + 1 < PATCHES) {
            scatter<NUMBER + 1>(sums, number, base);
        }
    }
};
