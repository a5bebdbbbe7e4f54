// Persistent, warp-specialised matmul and conv, after CUTLASS's Hopper kernels. Producer warps load with TMA
// and run ahead into the next tile. With two consumers the schedule is ping-pong: one multiplies while the
// other runs its epilogue.

// One tile's work. `lhs(smem_tile, full, step)` and `rhs` start the TMA loads of a tile, and
// `prefetch_epilogue(row, column)` prefetches into L2 what `epilogue_op` will read there.
template <class Index, class Lhs, class Rhs, class Prefetch, class EpilogueOp> struct GemmWork {
    TileCoord<Index> coord;
    Lhs lhs;
    Rhs rhs;
    Prefetch prefetch_epilogue;
    EpilogueOp epilogue_op;
};

template <class Index, class... Part> DEVICE auto make_gemm_work(TileCoord<Index> coord, Part... parts) {
    return GemmWork<Index, Part...>{coord, parts...};
}

// Each warp's epilogue stages WIDTH columns at a time. SPLITS is as in `gemm_split_k`.
template <class Accumulator, class SmemA, class SmemB, int STAGES, int CONSUMERS, class BlockEpilogue,
          int WIDTH, int SPLITS>
struct WarpSpecializedGemm {
    using Stages = TmaPipeline<STAGES, SmemA::BYTES + SmemB::BYTES>;
    using PerWarp = WarpEpilogue<Accumulator, BlockEpilogue, WIDTH>;
    static constexpr int CONSUMER_WARPS = Accumulator::THREADS / 32,
                         STAGING_BYTES = SPLITS > 1 ? 0 : CONSUMERS * CONSUMER_WARPS * PerWarp::BYTES;
    static_assert(CONSUMERS <= 2);

    // `work_of(tile)` gives a `GemmWork`, whose main loop has `steps` steps.
    template <bool RHS_IS_CONSTANT, class Index, class WorkOf>
    static DEVICE void run(Index tiles, Index steps, const TensorMap* lhs_map, const TensorMap* rhs_map,
                           WorkOf work_of, u64* partials = nullptr, int pass = 0) {
        if (pass == 1) {
            pdl_begin();
            const auto work = work_of(Index(blockIdx.x / SPLITS));
            if (threadIdx.x < Accumulator::THREADS)
                reduce_partials<BlockEpilogue, SPLITS>(work.coord, work.epilogue_op, partials);
            return;
        }
        const Index share = (steps + SPLITS - 1) / SPLITS, first = Index(blockIdx.x % SPLITS) * share;
        const Index end = op::min<Index>(first + share, steps);
        // Unsigned, these cannot overflow on the step past the last tile.
        const u32 first_tile = blockIdx.x / SPLITS, stride = gridDim.x / SPLITS;

        const u32 staging = shared_memory() + Stages::BYTES;
        Stages pipeline{shared_memory(), staging + STAGING_BYTES};
        // The ping-pong order: a consumer's barrier says that the other has issued its last step of the tile
        // before.
        const auto order = [=](u32 consumer) {
            return MBarrier{pipeline.barriers + Stages::BARRIER_BYTES + 8 * consumer};
        };
        const auto init = [&] {
            pipeline.init(2, CONSUMER_WARPS);
            if (CONSUMERS > 1) order(0).init(CONSUMER_WARPS), order(1).init(CONSUMER_WARPS);
        };

        const auto produce = [&](u32 producer) {
            if (producer > 1) return;
            prefetch_tensor_map(producer == 0 ? lhs_map : rhs_map);
            if (producer == 0 || !RHS_IS_CONSTANT) pdl_wait();
            for (u32 tile = first_tile; tile < tiles; tile += stride) {
                const auto work = work_of(Index(tile));
#pragma unroll 1
                for (Index step = first; step < end; ++step) {
                    if (producer == 0) pipeline.template fill<SmemA>(0, work.lhs, step);
                    else pipeline.template fill<SmemB>(SmemA::BYTES, work.rhs, step);
                }
            }
        };

        const auto consume = [&](u32 warp) {
            const u32 consumer = warp / CONSUMER_WARPS;
            pipeline.skip(consumer * steps);
            u32 phase = consumer ^ 1;
#pragma unroll 1
            for (u32 tile = first_tile + consumer * stride; tile < tiles;
                 tile += CONSUMERS * stride, phase ^= 1) {
                const auto work = work_of(Index(tile));
                if (SPLITS == 1) prefetch_epilogue(work.coord, work.prefetch_epilogue);
                Accumulator accum(warp % CONSUMER_WARPS);
                accum.clear();
                if (CONSUMERS > 1) order(consumer).wait(phase);
                typename Stages::FullStage held = {};
#pragma unroll 1
                for (Index step = first; step < end; ++step) {
                    const MBarrier last = held.release;
                    held = pipeline.wait_full();
                    accum.add(SmemA{held.stage}, SmemB{held.stage + SmemA::BYTES});
                    accum.template wait<1>();
                    if (step > first) last.arrive();
                }
                if (CONSUMERS > 1) order(consumer ^ 1).arrive(), pipeline.skip(steps);
                accum.template wait<0>();
                if (end > first) held.release.arrive();
                if (SPLITS > 1) store_partial<BlockEpilogue>(accum, partials);
                else PerWarp::run(accum, staging + warp * PerWarp::BYTES, work.coord, work.epilogue_op);
            }
        };
        WarpRoles<CONSUMERS * CONSUMER_WARPS>::dispatch(init, produce, consume);
    }

    // Visits one point in each 128-byte cache line of a tile of `f32`.
    template <class Index, class Prefetch>
    static DEVICE void prefetch_epilogue(TileCoord<Index> coord, Prefetch visit) {
        constexpr int ACROSS = Accumulator::COLUMNS / 32;
#pragma unroll 1
        for (u32 point = threadIdx.x % Accumulator::THREADS; point < Accumulator::ROWS * ACROSS;
             point += Accumulator::THREADS) {
            const Index row = coord.top + point / ACROSS, column = coord.left + point % ACROSS * 32;
            if (row < coord.rows && column < coord.columns) visit(row, column);
        }
    }
};
