// One tile of a matmul or an implicit-GEMM conv, after CUTLASS's multistage main loop, with optional split-K.

// The main loop over K from `first` to `end`, in steps of TILE_K.
template <int TILE_K, int STAGES, class Accumulator, class Index, class Lhs, class Rhs>
DEVICE void main_loop(Accumulator& accum, TileCoord<Index> coord, Index first, Index end, Lhs lhs, Rhs rhs) {
    using Format = typename Accumulator::Format;
    constexpr bool ROUNDS = Accumulator::IS_ASYNCHRONOUS && is_same<Format, tf32>;
    using LoaderA = Loader<Format, Accumulator::ROWS, TILE_K, Accumulator::THREADS, Lhs, ROUNDS>;
    using LoaderB = Loader<Format, Accumulator::COLUMNS, TILE_K, Accumulator::THREADS, Rhs, ROUNDS>;
    using SmemA = typename LoaderA::Target;
    using SmemB = typename LoaderB::Target;
    const LoaderA loader_a{lhs};
    const LoaderB loader_b{rhs};
    const auto rows = loader_a.mn_coordinates(coord.top);
    const auto columns = loader_b.mn_coordinates(coord.left);
    struct Loaded {
        typename LoaderA::Loaded a;
        typename LoaderB::Loaded b;
    };
    const auto load = [=](u32 stage, Index k) {
        return Loaded{loader_a.load({stage}, rows, loader_a.k_coordinates(k)),
                      loader_b.load({stage + SmemA::BYTES}, columns, loader_b.k_coordinates(k))};
    };
    const auto store = [=](u32 stage, const Loaded& loaded) {
        loader_a.store({stage}, loaded.a);
        loader_b.store({stage + SmemA::BYTES}, loaded.b);
    };
    Pipeline<Accumulator, STAGES, SmemA::BYTES + SmemB::BYTES, TILE_K, Index, decltype(load), decltype(store)>
        pipeline{shared_memory(), first, end, load, store};

    pipeline.start();
    accum.clear();
#pragma unroll 1
    while (pipeline.has_next()) {
        pipeline.advance([&](u32 stage) { accum.add(SmemA{stage}, SmemB{stage + SmemA::BYTES}); });
        accum.template wait<1>();
    }
    pipeline.finish(accum);
}

// `Staging` is the block's `Epilogue`, or a `WarpEpilogue` where shared memory is short.
template <class Accumulator, int TILE_K, int STAGES, class Staging, class Index, class Lhs, class Rhs,
          class EpilogueOp>
DEVICE void gemm(TileCoord<Index> coord, Index k, Lhs lhs, Rhs rhs, EpilogueOp epilogue_op) {
    Accumulator accum(warp_number());
    main_loop<TILE_K, STAGES>(accum, coord, Index(0), k, lhs, rhs);
    Staging::run(accum, coord, epilogue_op);
}

// Stores a block's partial accumulator for split-K's second pass.
template <class BlockEpilogue, class Accumulator> DEVICE void store_partial(Accumulator& accum, u64* partials) {
    BlockEpilogue::scatter(accum, reinterpret_cast<f32*>(partials) + u64(blockIdx.x) * BlockEpilogue::SIZE);
}

// Split-K's second pass: sums the partials of a share of the tile in a fixed order, and runs the epilogue.
template <class BlockEpilogue, int SPLITS, class Index, class EpilogueOp>
DEVICE void reduce_partials(TileCoord<Index> coord, EpilogueOp epilogue_op, const u64* partials) {
    const u32 split = blockIdx.x % SPLITS;
    const f32* parts = reinterpret_cast<const f32*>(partials) + u64(blockIdx.x - split) * BlockEpilogue::SIZE;
    const auto total = [=](u32 offset) {
        Pack<f32, BlockEpilogue::ACCESS_WIDTH> sum = {};
#pragma unroll 16
        for (int other = 0; other < SPLITS; ++other) {
            const auto addend = load<BlockEpilogue::ACCESS_WIDTH>(parts + other * BlockEpilogue::SIZE + offset);
#pragma unroll
            for (int i = 0; i < BlockEpilogue::ACCESS_WIDTH; ++i) sum[i] += addend[i];
        }
        return sum;
    };
    BlockEpilogue::template gather<SPLITS, 1>(coord, split, total, epilogue_op);
}

// SPLITS consecutive blocks share a tile. In the first pass each sums over a part of K.
template <class Accumulator, int TILE_K, int STAGES, class BlockEpilogue, int SPLITS, class Index, class Lhs,
          class Rhs, class EpilogueOp>
DEVICE void gemm_split_k(TileCoord<Index> coord, Index k, Lhs lhs, Rhs rhs, EpilogueOp epilogue_op,
                         u64* partials, int pass) {
    if (pass == 1) return reduce_partials<BlockEpilogue, SPLITS>(coord, epilogue_op, partials);
    const Index share = (k + SPLITS * TILE_K - 1) / (SPLITS * TILE_K) * TILE_K;
    const Index first = Index(blockIdx.x % SPLITS) * share;
    Accumulator accum(warp_number());
    main_loop<TILE_K, STAGES>(accum, coord, first, op::min<Index>(first + share, k), lhs, rhs);
    store_partial<BlockEpilogue>(accum, partials);
}
