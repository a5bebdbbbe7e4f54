// One tile of a matmul or an implicit-GEMM conv, after CUTLASS's multistage main loop, with optional split-K.

// The main loop over K from `first` to `end`, in steps of TILE_K.
template <int TILE_K, int STAGES, class Accumulator, class Index, class Lhs, class Rhs>
DEVICE void main_loop(Accumulator& sums, Region<Index> region, Index first, Index end, Lhs lhs, Rhs rhs) {
    using Format = typename Accumulator::Format;
    constexpr bool ROUNDS = Accumulator::IS_ASYNCHRONOUS && is_same<Format, tf32>;
    using Lefts = Loader<Format, Accumulator::ROWS, TILE_K, Accumulator::THREADS, Lhs, ROUNDS>;
    using Rights = Loader<Format, Accumulator::COLUMNS, TILE_K, Accumulator::THREADS, Rhs, ROUNDS>;
    using Left = typename Lefts::Target;
    using Right = typename Rights::Target;
    const Lefts lefts{lhs};
    const Rights rights{rhs};
    const auto rows = lefts.mn_coordinates(region.top);
    const auto columns = rights.mn_coordinates(region.left);
    struct Loaded {
        typename Lefts::Loaded left;
        typename Rights::Loaded right;
    };
    const auto load = [=](u32 stage, Index k) {
        return Loaded{lefts.load({stage}, rows, lefts.k_coordinates(k)),
                      rights.load({stage + Left::BYTES}, columns, rights.k_coordinates(k))};
    };
    const auto store = [=](u32 stage, const Loaded& loaded) {
        lefts.store({stage}, loaded.left);
        rights.store({stage + Left::BYTES}, loaded.right);
    };
    Pipeline<Accumulator, STAGES, Left::BYTES + Right::BYTES, TILE_K, Index, decltype(load), decltype(store)>
        pipeline{shared_memory(), first, end, load, store};

    pipeline.start();
    sums.clear();
#pragma unroll 1
    while (pipeline.has_next()) {
        pipeline.advance([&](u32 stage) { sums.add(Left{stage}, Right{stage + Left::BYTES}); });
        sums.template wait<1>();
    }
    pipeline.finish(sums);
}

// `Staging` is the block's `Epilogue`, or a `WarpEpilogue` where shared memory is short.
template <class Accumulator, int TILE_K, int STAGES, class Staging, class Index, class Lhs, class Rhs,
          class EpilogueOp>
DEVICE void gemm(Region<Index> region, Index k, Lhs lhs, Rhs rhs, EpilogueOp epilogue_op) {
    Accumulator sums(warp_number());
    main_loop<TILE_K, STAGES>(sums, region, Index(0), k, lhs, rhs);
    Staging::run(sums, region, epilogue_op);
}

// Stores a block's partial accumulator for split-K's second pass.
template <class BlockEpilogue, class Accumulator> DEVICE void store_partial(Accumulator& sums, u64* partials) {
    BlockEpilogue::scatter(sums, reinterpret_cast<f32*>(partials) + u64(blockIdx.x) * BlockEpilogue::SIZE);
}

// Split-K's second pass: sums the partials of a share of the tile in a fixed order, and runs the epilogue.
template <class BlockEpilogue, int SPLITS, class Index, class EpilogueOp>
DEVICE void reduce_partials(Region<Index> region, EpilogueOp epilogue_op, const u64* partials) {
    const u32 split = blockIdx.x % SPLITS;
    const f32* parts = reinterpret_cast<const f32*>(partials) + u64(blockIdx.x - split) * BlockEpilogue::SIZE;
    const auto total = [=](u32 offset) {
        Pack<f32, BlockEpilogue::PIECE> sum = {};
#pragma unroll 16
        for (int other = 0; other < SPLITS; ++other) {
            const auto addend = load<BlockEpilogue::PIECE>(parts + other * BlockEpilogue::SIZE + offset);
#pragma unroll
            for (int i = 0; i < BlockEpilogue::PIECE; ++i) sum[i] += addend[i];
        }
        return sum;
    };
    BlockEpilogue::template gather<SPLITS, 1>(region, split, total, epilogue_op);
}

// SPLITS consecutive blocks share a tile. In the first pass each sums over a part of K.
template <class Accumulator, int TILE_K, int STAGES, class BlockEpilogue, int SPLITS, class Index, class Lhs,
          class Rhs, class EpilogueOp>
DEVICE void gemm_split_k(Region<Index> region, Index k, Lhs lhs, Rhs rhs, EpilogueOp epilogue_op, u64* partials,
                         int pass) {
    if (pass == 1) return reduce_partials<BlockEpilogue, SPLITS>(region, epilogue_op, partials);
    const Index share = (k + SPLITS * TILE_K - 1) / (SPLITS * TILE_K) * TILE_K;
    const Index first = Index(blockIdx.x % SPLITS) * share;
    Accumulator sums(warp_number());
    main_loop<TILE_K, STAGES>(sums, region, first, op::min<Index>(first + share, k), lhs, rhs);
    store_partial<BlockEpilogue>(sums, partials);
}
