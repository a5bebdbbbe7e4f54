// A part of an operand in shared memory, laid out for every kind of instruction that multiplies it.
//
// An operand is a set of lines (the left one's rows, or the right one's columns) that run along the depth.

enum class Side { Left, Right };

DEVICE u32 lane_number() { return threadIdx.x % 32; }

// LINES lines, DEPTH deep. A row in memory is a line or, if TRANSPOSED, all the lines at one depth.
// Long rows are cut into panels. Within a panel the 16-byte chunks of each row are permuted as
// `wgmma` expects, so that the same chunk of eight neighbouring rows covers every bank once.
template <class Format, int LINES, int DEPTH_, bool TRANSPOSED_> struct Slice {
    static constexpr bool TRANSPOSED = TRANSPOSED_, IS_IN_REGISTERS = false;
    static constexpr int DEPTH = DEPTH_, CHUNK = 16 / sizeof(Format), BYTES = LINES * DEPTH * sizeof(Format);
    static constexpr int ROWS = TRANSPOSED ? DEPTH : LINES, ROW_BYTES = BYTES / ROWS;
    static constexpr int WIDTH = ROW_BYTES % 128 == 0 ? 128 : 64, CHUNKS = WIDTH / 16;
    static constexpr int PANELS = ROW_BYTES / WIDTH, PANEL_BYTES = ROWS * WIDTH;
    static_assert(ROW_BYTES % 64 == 0 && BYTES % 1024 == 0);

    u32 address;

    static DEVICE u32 offset(u32 row, u32 chunk) {
        return chunk / CHUNKS * PANEL_BYTES + row * WIDTH + (chunk ^ row * WIDTH / 128) % CHUNKS * 16;
    }

    // The chunk that is `rows` below and `chunks` after a thread's `own`, whose row and chunk have no
    // bits in common with those. The permutation then carries over as one `xor`.
    DEVICE u32 at(u32 own, u32 rows, u32 chunks) const {
        const u32 near = offset(rows % 8, chunks % CHUNKS);
        const u32 far = offset(rows / 8 * 8, chunks / CHUNKS * CHUNKS);
        return ((address + own) ^ near) + far;
    }

    // For FMA: chunk number `chunk` of line `line + below`.
    DEVICE Pack<Format, CHUNK> read(u32 line, int below, int chunk) const {
        static_assert(!TRANSPOSED);
        return load<CHUNK>(in_shared<Format>(at(offset(line, 0), below, chunk)));
    }

    // For `mma`: 16 lines from `line + below` on, and the 32 bytes number `step` of their depth.
    template <Side SIDE> DEVICE Fragment fragment(u32 line, int below, int step) const {
        const u32 row = lane_number() % 8, odd = lane_number() / 8 % 2, late = lane_number() / 16;
        const u32 lines = SIDE == Side::Left ? odd : late, deep = SIDE == Side::Left ? late : odd;
        const u32 own =
            TRANSPOSED ? offset(8 * deep + row, line / 8 + lines) : offset(line + 8 * lines + row, deep);
        return load_fragment<Format, TRANSPOSED>(
            at(opaque(own), TRANSPOSED ? 16 * step : below, TRANSPOSED ? below / 8 : 2 * step));
    }

    // For `wgmma`: the lines from `line` on, which is a multiple of 64, and the same 32 bytes.
    DEVICE u64 for_warpgroup(u32 line, int step) const {
        const u32 start = TRANSPOSED ? line / 64 * PANEL_BYTES : line * WIDTH;
        const int deeper =
            TRANSPOSED ? 16 * step * WIDTH : 32 * step / WIDTH * PANEL_BYTES + 32 * step % WIDTH;
        return describe<WIDTH, TRANSPOSED ? PANEL_BYTES : 16>(address + start) + deeper / 16;
    }
};
