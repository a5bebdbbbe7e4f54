// An operand's tile in swizzled shared memory, in a layout that FMA, `ldmatrix`, `wgmma` and TMA all take.

enum class Side { Left, Right };

DEVICE u32 lane_number() { return threadIdx.x % 32; }

// TILE_MN by TILE_K elements. Rows in memory run along K (K-major) or, if TRANSPOSED, along M or N
// (MN-major). Long rows are cut into panels. Within a panel each row's 16-byte chunks are swizzled as `wgmma`
// expects, so that the same chunk of eight adjacent rows covers every bank once.
template <class Format, int TILE_MN, int TILE_K_, bool TRANSPOSED_> struct SmemTile {
    static constexpr bool TRANSPOSED = TRANSPOSED_, IS_IN_REGISTERS = false;
    static constexpr int TILE_K = TILE_K_, CHUNK = 16 / sizeof(Format),
                         BYTES = TILE_MN * TILE_K * sizeof(Format);
    static constexpr int ROWS = TRANSPOSED ? TILE_K : TILE_MN, ROW_BYTES = BYTES / ROWS;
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

    // For FMA: chunk number `chunk` of row `mn + below`.
    DEVICE Pack<Format, CHUNK> read(u32 mn, int below, int chunk) const {
        static_assert(!TRANSPOSED);
        return load<CHUNK>(in_shared<Format>(at(offset(mn, 0), below, chunk)));
    }

    // For `mma.sync`: 16 rows from `mn + below` on, and the 32 bytes number `step` along K.
    template <Side SIDE> DEVICE Fragment fragment(u32 mn, int below, int step) const {
        const u32 row = lane_number() % 8, odd = lane_number() / 8 % 2, late = lane_number() / 16;
        const u32 mn_block = SIDE == Side::Left ? odd : late, k_block = SIDE == Side::Left ? late : odd;
        const u32 own =
            TRANSPOSED ? offset(8 * k_block + row, mn / 8 + mn_block) : offset(mn + 8 * mn_block + row, k_block);
        return ldmatrix<Format, TRANSPOSED>(
            at(opaque(own), TRANSPOSED ? 16 * step : below, TRANSPOSED ? below / 8 : 2 * step));
    }

    // For `wgmma`: the descriptor of the rows from `mn` on, which is a multiple of 64, and the same 32 bytes.
    DEVICE u64 wgmma_operand(u32 mn, int step) const {
        const u32 start = TRANSPOSED ? mn / 64 * PANEL_BYTES : mn * WIDTH;
        const int k_offset =
            TRANSPOSED ? 16 * step * WIDTH : 32 * step / WIDTH * PANEL_BYTES + 32 * step % WIDTH;
        return smem_descriptor<WIDTH, TRANSPOSED ? PANEL_BYTES : 16>(address + start) + k_offset / 16;
    }
};
