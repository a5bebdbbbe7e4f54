// The tile scheduler, and the epilogue with its staging in shared memory.

// A tile's coordinates: its first row and column, and the rows and columns of the whole result.
template <class Index> struct TileCoord { Index top, left, rows, columns; };

template <class Accumulator, class Index> DEVICE Index count_tiles(Index rows, Index columns) {
    return (rows + Accumulator::ROWS - 1) / Accumulator::ROWS *
           ((columns + Accumulator::COLUMNS - 1) / Accumulator::COLUMNS);
}

// Maps `block` to a tile, and leaves the batch index in it. Tiles go row by row within raster groups of 2,048
// columns (a threadblock swizzle), so that concurrent blocks cover a square and share operands in L2.
template <class Accumulator, class Index>
DEVICE TileCoord<Index> schedule_tile(Index& block, Index rows, Index columns) {
    constexpr int GROUP = 2048 / Accumulator::COLUMNS;
    const Index down = op::max<Index>((rows + Accumulator::ROWS - 1) / Accumulator::ROWS, 1);
    const Index across = op::max<Index>((columns + Accumulator::COLUMNS - 1) / Accumulator::COLUMNS, 1);
    Index group = divmod(block, down * across), row = group, first = 0;
    if (across > GROUP) {
        row = divmod(group, down * GROUP);
        first = group * GROUP;
    }
    const Index column = first + divmod(row, op::min<Index>(across - first, GROUP));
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

// Stages a tile's accumulator in memory, so that each thread gets vectors of VECTOR results along a row or,
// if COLUMN_MAJOR, along a column, and adjacent threads get adjacent vectors. A line is such a row or column.
//
// `epilogue_op(row, column)` loads what a vector needs, and returns a function of its accumulator values.
template <class Accumulator, int VECTOR, bool COLUMN_MAJOR> struct Epilogue {
    template <class Other> using For = Epilogue<Other, VECTOR, COLUMN_MAJOR>;
    static constexpr int LINES = COLUMN_MAJOR ? Accumulator::COLUMNS : Accumulator::ROWS;
    static constexpr int LENGTH = COLUMN_MAJOR ? Accumulator::ROWS : Accumulator::COLUMNS;
    // The padding puts the lines that a warp writes together in different banks.
    static constexpr int PITCH = LENGTH + (COLUMN_MAJOR ? 4 : 8), SIZE = LINES * PITCH;
    static constexpr int LANES =
        LENGTH / VECTOR < Accumulator::THREADS ? LENGTH / VECTOR : Accumulator::THREADS;
    static constexpr int SPACING = Accumulator::THREADS / LANES, ACCESS_WIDTH = VECTOR < 4 ? VECTOR : 4;
    static_assert(VECTOR <= (COLUMN_MAJOR ? 4 : 8));

    // A vector of 8 is read in halves. Those of every other four vectors are swapped, to use every bank.
    static DEVICE u32 at(u32 line, u32 start, u32 within) {
        // Two lines of a warp's patch fill the banks, and are shuffled instead of padded.
        if (LENGTH == 16) return (line * 16 + start) ^ line / 2 % 4 * 8;
        return line * PITCH + start + (VECTOR == 8 ? within ^ (line * LENGTH + start) / 32 % 2 * 4 : within);
    }

    // Puts all of this thread's sums in a `place`, which is in global memory or in shared memory.
    template <class Coordinate> static DEVICE void scatter(Accumulator& accum, Coordinate place) {
        accum.for_each_pair([&](int i, int j, f32* pair) {
            if constexpr (COLUMN_MAJOR) {
                const u32 line = accum.patch_start(j) + accum.column_in_patch();
                put(place, at(line, accum.row(i), 0), Pack<f32, 1>{{pair[0]}});
                put(place, at(line + 1, accum.row(i), 0), Pack<f32, 1>{{pair[1]}});
            } else {
                put(place, at(accum.row(i), accum.patch_start(j), accum.column_in_patch()),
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

    // Runs the epilogue on one of SPLITS shares of the lines. `read(offset)` gives ACCESS_WIDTH values.
    // BATCH lines go together, so that their loads overlap.
    template <int SPLITS, int BATCH, class Index, class Read, class EpilogueOp>
    static DEVICE void gather(TileCoord<Index> coord, u32 split, Read read, EpilogueOp epilogue_op) {
        const Index rows = coord.rows - coord.top, columns = coord.columns - coord.left;
        const u32 lines = op::min<Index>(COLUMN_MAJOR ? columns : rows, LINES);
        const u32 length = op::min<Index>(COLUMN_MAJOR ? rows : columns, LENGTH);
        const u32 thread = threadIdx.x % Accumulator::THREADS;
        constexpr int STRIDE = SPLITS * SPACING;
#pragma unroll 1
        for (u32 base = 0; base < LENGTH; base += LANES * VECTOR) {
            const u32 start = base + thread % LANES * VECTOR;
            if (start >= length) break;
#pragma unroll 1
            for (u32 first = split * SPACING + thread / LANES; first < lines; first += BATCH * STRIDE) {
                overlap<BATCH>([&](int i) {
                    // Past the last line a thread repeats its first, as a branch would hold back the loads.
                    const u32 line = first + i * STRIDE < lines ? first + i * STRIDE : first;
                    const auto end = epilogue_op(coord.top + Index(COLUMN_MAJOR ? start : line),
                                            coord.left + Index(COLUMN_MAJOR ? line : start));
                    return [=] { end(read_vector(read, line, start)); };
                });
                if (BATCH * STRIDE >= LINES) break;
            }
        }
    }

    template <class Read> static DEVICE Pack<f32, VECTOR> read_vector(Read read, u32 line, u32 start) {
        Pack<f32, ACCESS_WIDTH> parts[VECTOR / ACCESS_WIDTH];
#pragma unroll
        for (int j = 0; j < VECTOR / ACCESS_WIDTH; ++j) parts[j] = read(at(line, start, j * ACCESS_WIDTH));
        Pack<f32, VECTOR> vector;
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) vector[j] = parts[j / ACCESS_WIDTH][j % ACCESS_WIDTH];
        return vector;
    }

    // Runs the epilogue on sums that are staged in shared memory, in batches of at most MAX lines.
    template <int MAX, class Index, class EpilogueOp>
    static DEVICE void gather_shared(u32 base, TileCoord<Index> coord, EpilogueOp epilogue_op) {
        const auto read = [=](u32 offset) { return load<ACCESS_WIDTH>(in_shared<f32>(base + 4 * offset)); };
        constexpr int ITEMS = (LINES + SPACING - 1) / SPACING;
        gather<1, (ITEMS < MAX ? ITEMS : MAX)>(coord, 0, read, epilogue_op);
    }

    // Runs the epilogue of the whole tile, through shared memory.
    template <class Index, class EpilogueOp>
    static DEVICE void run(Accumulator& accum, TileCoord<Index> coord, EpilogueOp epilogue_op) {
        scatter(accum, shared_memory());
        __syncthreads();
        gather_shared<4>(shared_memory(), coord, epilogue_op);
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
    static DEVICE void run(Accumulator& accum, TileCoord<Index> coord, EpilogueOp epilogue_op) {
        run(accum, shared_memory() + warp_number() * BYTES, coord, epilogue_op);
    }

    template <class Index, class EpilogueOp>
    static DEVICE void run(Accumulator& accum, u32 base, TileCoord<Index> coord, EpilogueOp epilogue_op) {
        // One copy of `epilogue_op` serves every patch, or a long one would outgrow the instruction cache.
#pragma unroll 1
        for (int number = 0; number < PATCHES; ++number) {
            TileCoord<Index> own = coord;
            own.top += accum.top + number / ACROSS * Accumulator::SPACING;
            own.left += accum.left + number % ACROSS * WIDTH;
            if (own.top >= own.rows || own.left >= own.columns) continue;
            __syncwarp();
            scatter<0>(accum, number, base);
            __syncwarp();
            Own::template gather_shared<(Own::SPACING < 4 ? 8 : 4)>(base, own, epilogue_op);
        }
    }

    // Registers can be named only by constants.
    template <int NUMBER> static DEVICE void scatter(Accumulator& accum, int number, u32 base) {
        if (number == NUMBER) {
            Patch patch(0);
            patch.for_each_pair([&](int i, int j, f32* pair) {
                const f32* source = &accum.sums[NUMBER / ACROSS][NUMBER % ACROSS * Patch::ACROSS + j][2 * i];
                pair[0] = source[0], pair[1] = source[1];
            });
            Own::scatter(patch, base);
        } else if constexpr (NUMBER + 1 < PATCHES) {
            scatter<NUMBER + 1>(accum, number, base);
        }
    }
};
