// The tile scheduler, and the epilogue with its staging in shared memory.

// The tile's first row and column, and the rows and columns of the whole result.
template <class Index> struct Region { Index top, left, rows, columns; };

template <class Accumulator, class Index> DEVICE Index count_tiles(Index rows, Index columns) {
    return (rows + Accumulator::ROWS - 1) / Accumulator::ROWS *
           ((columns + Accumulator::COLUMNS - 1) / Accumulator::COLUMNS);
}

// Takes a tile off the number of a block, with a threadblock swizzle: tiles go row by row within bands of
// 2,048 columns, so that the blocks that run together cover a square and share their operands in L2.
template <class Accumulator, class Index>
DEVICE Region<Index> take_tile(Index& block, Index rows, Index columns) {
    constexpr int BAND = 2048 / Accumulator::COLUMNS;
    const Index down = op::max<Index>((rows + Accumulator::ROWS - 1) / Accumulator::ROWS, 1);
    const Index across = op::max<Index>((columns + Accumulator::COLUMNS - 1) / Accumulator::COLUMNS, 1);
    Index band = peel(block, down * across), row = band, first = 0;
    if (across > BAND) {
        row = peel(band, down * BAND);
        first = band * BAND;
    }
    const Index column = first + peel(row, op::min<Index>(across - first, BAND));
    return {row * Accumulator::ROWS, column * Accumulator::COLUMNS, rows, columns};
}

// Calls `begin(i)` for each number below COUNT, and only then the functions that those calls return.
template <int COUNT, class Begin> DEVICE void overlap(Begin begin) {
    if constexpr (COUNT > 0) {
        const auto end = begin(COUNT - 1);
        overlap<COUNT - 1>(begin);
        end();
    }
}

// Stages a tile's accumulator in memory, so that each thread gets runs of RUN adjacent results along a row
// or, if COLUMN_MAJOR, along a column, and adjacent threads get adjacent runs. A line is such a row or
// column.
//
// `epilogue_op(row, column)` loads what a run needs, and returns a function that takes the run's sums.
template <class Accumulator, int RUN, bool COLUMN_MAJOR> struct Epilogue {
    template <class Other> using For = Epilogue<Other, RUN, COLUMN_MAJOR>;
    static constexpr int LINES = COLUMN_MAJOR ? Accumulator::COLUMNS : Accumulator::ROWS;
    static constexpr int LENGTH = COLUMN_MAJOR ? Accumulator::ROWS : Accumulator::COLUMNS;
    // The padding puts the lines that a warp writes together in different banks.
    static constexpr int PITCH = LENGTH + (COLUMN_MAJOR ? 4 : 8), SIZE = LINES * PITCH;
    static constexpr int LANES = LENGTH / RUN < Accumulator::THREADS ? LENGTH / RUN : Accumulator::THREADS;
    static constexpr int SPACING = Accumulator::THREADS / LANES, PIECE = RUN < 4 ? RUN : 4;
    static_assert(RUN <= (COLUMN_MAJOR ? 4 : 8));

    // A run of 8 is read in halves. Those of every other four runs are swapped, to use every bank.
    static DEVICE u32 at(u32 line, u32 start, u32 within) {
        // Two lines of a warp's patch fill the banks, and are shuffled instead of padded.
        if (LENGTH == 16) return (line * 16 + start) ^ line / 2 % 4 * 8;
        return line * PITCH + start + (RUN == 8 ? within ^ (line * LENGTH + start) / 32 % 2 * 4 : within);
    }

    // Puts all of this thread's sums in a `place`, which is in global memory or in shared memory.
    template <class Coordinate> static DEVICE void scatter(Accumulator& sums, Coordinate place) {
        sums.for_each_pair([&](int i, int j, f32* pair) {
            if constexpr (COLUMN_MAJOR) {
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

    // Runs the epilogue on one of SPLITS shares of the lines. `read(offset)` gives a piece of a run. BATCH
    // lines go together, so that their loads overlap.
    template <int SPLITS, int BATCH, class Index, class Read, class EpilogueOp>
    static DEVICE void gather(Region<Index> region, u32 split, Read read, EpilogueOp epilogue_op) {
        const Index rows = region.rows - region.top, columns = region.columns - region.left;
        const u32 lines = op::min<Index>(COLUMN_MAJOR ? columns : rows, LINES);
        const u32 length = op::min<Index>(COLUMN_MAJOR ? rows : columns, LENGTH);
        const u32 thread = threadIdx.x % Accumulator::THREADS;
        constexpr int STRIDE = SPLITS * SPACING;
#pragma unroll 1
        for (u32 base = 0; base < LENGTH; base += LANES * RUN) {
            const u32 start = base + thread % LANES * RUN;
            if (start >= length) break;
#pragma unroll 1
            for (u32 first = split * SPACING + thread / LANES; first < lines; first += BATCH * STRIDE) {
                overlap<BATCH>([&](int i) {
                    // Past the last line a thread repeats its first, as a branch would hold back the loads.
                    const u32 line = first + i * STRIDE < lines ? first + i * STRIDE : first;
                    const auto end = epilogue_op(region.top + Index(COLUMN_MAJOR ? start : line),
                                            region.left + Index(COLUMN_MAJOR ? line : start));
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

    // Runs the epilogue on sums that are staged in shared memory, in batches of at most MAX lines.
    template <int MAX, class Index, class EpilogueOp>
    static DEVICE void gather_shared(u32 base, Region<Index> region, EpilogueOp epilogue_op) {
        const auto read = [=](u32 offset) { return load<PIECE>(in_shared<f32>(base + 4 * offset)); };
        constexpr int ITEMS = (LINES + SPACING - 1) / SPACING;
        gather<1, (ITEMS < MAX ? ITEMS : MAX)>(region, 0, read, epilogue_op);
    }

    // Runs the epilogue of the whole tile, through shared memory.
    template <class Index, class EpilogueOp>
    static DEVICE void run(Accumulator& sums, Region<Index> region, EpilogueOp epilogue_op) {
        scatter(sums, shared_memory());
        __syncthreads();
        gather_shared<4>(shared_memory(), region, epilogue_op);
    }
};

// The epilogue of one warp's part of a tile, with no block-wide barrier, 16 rows by WIDTH columns at a time.
template <class Accumulator, class BlockEpilogue, int WIDTH> struct WarpEpilogue {
    using Patch = Tile<MmaKind::Mma, typename Accumulator::Format, 16, WIDTH, 1, 1>;
    using Own = typename BlockEpilogue::template For<Patch>;
    static constexpr int BYTES = 4 * Own::SIZE, ACROSS = 8 * Accumulator::ACROSS / WIDTH,
                         PATCHES = Accumulator::DOWN * ACROSS;

    // Stages in the block's shared memory, which must be free.
    template <class Index, class EpilogueOp>
    static DEVICE void run(Accumulator& sums, Region<Index> region, EpilogueOp epilogue_op) {
        run(sums, shared_memory() + warp_number() * BYTES, region, epilogue_op);
    }

    template <class Index, class EpilogueOp>
    static DEVICE void run(Accumulator& sums, u32 base, Region<Index> region, EpilogueOp epilogue_op) {
        // One copy of `epilogue_op` serves every patch, or a long one would outgrow the instruction cache.
#pragma unroll 1
        for (int number = 0; number < PATCHES; ++number) {
            Region<Index> own = region;
            own.top += sums.top + number / ACROSS * Accumulator::SPACING;
            own.left += sums.left + number % ACROSS * WIDTH;
            if (own.top >= own.rows || own.left >= own.columns) continue;
            __syncwarp();
            scatter<0>(sums, number, base);
            __syncwarp();
            Own::template gather_shared<(Own::SPACING < 4 ? 8 : 4)>(base, own, epilogue_op);
        }
    }

    // Registers can be named only by constants.
    template <int NUMBER> static DEVICE void scatter(Accumulator& sums, int number, u32 base) {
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
