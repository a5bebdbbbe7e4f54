// Block-quantised weights: decoding them in registers, and a GEMV that streams them with 16-byte loads.

enum class Shift { Constant, ZeroPoints, Offsets };

// Stands for a pointer to the weight number `at`, which is `(code - zero_point) * scale + offset`.
template <class Code, int BITS, int BLOCK, Shift SHIFT, class Scale, class Shifts, class Index> struct Encoded {
    const Code* codes;
    const Scale* scales;
    const Shifts* shifts;
    i32 zero_point;
    Index at;

    DEVICE Encoded operator+(Index step) const { return {codes, scales, shifts, zero_point, at + step}; }

    // The codes' 128-byte line with this number, if it has some of the next `count` weights.
    DEVICE void prefetch_line(int line, Index count) const {
        const Index skipped = line * (1024 / BITS);
        if (skipped < count) prefetch(codes + (at + skipped) / (8 / BITS));
    }
};

template <int BITS, int BLOCK, Shift SHIFT, class Index, class Code, class Scale, class Shifts>
DEVICE auto make_encoded(const Code* codes, const Scale* scales, const Shifts* shifts, i32 zero_point) {
    return Encoded<Code, BITS, BLOCK, SHIFT, Scale, Shifts, Index>{codes, scales, shifts, zero_point, 0};
}

// WIDTH weights of one block, from a multiple of WIDTH on. As with `Fetched`, nothing touches them before their use.
template <class Code, int BITS, Shift SHIFT, class Scale, class Shifts, int WIDTH> struct FetchedCodes {
    static constexpr int PER_WORD = 32 / BITS, WORDS = (WIDTH + PER_WORD - 1) / PER_WORD;
    Pack<u32, WORDS> words;
    // The first weight's place in its word.
    u32 first;
    Scale scale;
    Shifts shift;
    i32 zero_point;

    // Below 2^23, an integer is the low bits of the float that is so much larger, which spares a conversion.
    DEVICE f32 centered(int lane) const {
        constexpr u32 BIAS = 1 << 23, FLIP = is_signed<Code> ? 128 : 0;
        const u32 code = words[lane / PER_WORD] >> BITS * (first + lane % PER_WORD) & (1 << BITS) - 1;
        i32 zero = zero_point;
        if constexpr (SHIFT == Shift::ZeroPoints) zero = shift;
        return __uint_as_float(code ^ (0x4b000000 | FLIP)) - f32(i32(BIAS + FLIP) + zero);
    }

    DEVICE f32 operator[](int lane) const {
        if constexpr (SHIFT == Shift::Offsets) return fmaf(centered(lane), widen(scale), widen(shift));
        else return centered(lane) * widen(scale);
    }
};

// Zeros where `guard` is false.
template <int WIDTH, class Code, int BITS, int BLOCK, Shift SHIFT, class Scale, class Shifts, class Index>
DEVICE auto fetch(Encoded<Code, BITS, BLOCK, SHIFT, Scale, Shifts, Index> source, bool guard) {
    using Result = FetchedCodes<Code, BITS, SHIFT, Scale, Shifts, WIDTH>;
    Result fetched = {};
    const Bits<Index> at = source.at;
    fetched.zero_point = source.zero_point;
    fetched.first = WIDTH < Result::PER_WORD ? at % Result::PER_WORD : 0;
    if (guard) {
        fetched.words = load<Result::WORDS>(reinterpret_cast<const u32*>(source.codes) + at / Result::PER_WORD);
        fetched.scale = source.scales[at / BLOCK];
        if constexpr (SHIFT != Shift::Constant) fetched.shift = source.shifts[at / BLOCK];
    }
    return fetched;
}

// One row times COLUMNS columns for each warp of the block, and gives each lane the sum of column `lane % COLUMNS`.
//
// A lane takes WIDTH weights of each column at a step, and has all those loads in flight at once. The block stages
// the row in shared memory, where a gap after each lane's elements keeps the lanes in different banks.
template <int THREADS, int COLUMNS, int WIDTH, bool PDL, class Index, class Row, class Column>
DEVICE f32 blocks_gemv(Index depth, Row row_at, Column column_start) {
    constexpr int STEPS = 2, SPAN = 32 * WIDTH * STEPS, PITCH = WIDTH + 4;
    __shared__ Pack<f32, 4> staged[32 * STEPS * PITCH / 4];
    const int lane = threadIdx.x % 32;
    if constexpr (PDL) {
        // The weights are on their way to L2 while this waits for the kernel that writes the row.
        for (int column = 0; column < COLUMNS; ++column) column_start(column).prefetch_line(lane, depth);
        pdl_begin();
    }
    f32 sums[COLUMNS] = {};
#pragma unroll 1
    for (Index start = 0; start < depth; start += SPAN) {
        decltype(fetch<WIDTH>(column_start(0), true)) weights[STEPS][COLUMNS];
#pragma unroll
        for (int item = 0; item < STEPS * COLUMNS; ++item) {
            const Index k = start + (item / COLUMNS * 32 + lane) * WIDTH;
            weights[item / COLUMNS][item % COLUMNS] = fetch<WIDTH>(column_start(item % COLUMNS) + k, k < depth);
        }
        if (start > 0) __syncthreads();
#pragma unroll 4
        for (int k = threadIdx.x; k < SPAN && start + k < depth; k += THREADS) {
            reinterpret_cast<f32*>(staged)[k / WIDTH * PITCH + k % WIDTH] = row_at(start + k);
        }
        __syncthreads();
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if (start + (step * 32 + lane) * WIDTH >= depth) break;
#pragma unroll
            for (int quad = 0; quad < WIDTH / 4; ++quad) {
                const Pack<f32, 4> x = staged[(step * 32 + lane) * PITCH / 4 + quad];
#pragma unroll
                for (int item = 0; item < 4 * COLUMNS; ++item) {
                    sums[item / 4] = fmaf(x[item % 4], weights[step][item / 4][4 * quad + item % 4], sums[item / 4]);
                }
            }
        }
    }
    f32 own = 0;
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
        const f32 total = reduce_lanes<32, op::add<f32>>(sums[column]);
        if (lane % COLUMNS == column) own = total;
    }
    return own;
}
