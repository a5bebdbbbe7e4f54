// Persistent, warp-specialised attention, after FlashAttention-3. Producer warps load with TMA. A consumer
// warpgroup computes the softmax of one step while the tensor cores multiply the values of the step before.
// Two such warpgroups run ping-pong: one's softmax overlaps the other's multiplications.

// Makes the first two warpgroups of a block, if it has two, take turns. Each waits on a named barrier of its
// own, at which the other arrives when its turn ends. Both must take the same number of turns.
template <int WARPS> struct PingPong {
#ifdef BOUNDED_WAITS
    // A wait at a named barrier has no time limit, and taking turns changes no result.
    static constexpr bool TAKES_TURNS = false;
#else
    static constexpr bool TAKES_TURNS = WARPS == 8;
#endif
    u32 warpgroup;

    // The first warpgroup starts.
    DEVICE PingPong(u32 warp) : warpgroup(warp / 4) {
        if (warpgroup == 1) end_turn();
    }

    // Barrier 0 is that of `__syncthreads`.
    DEVICE void begin_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.sync %0, 256;" :: "r"(1 + warpgroup) : "memory");
    }

    DEVICE void end_turn() const {
        if constexpr (TAKES_TURNS) asm volatile("bar.arrive %0, 256;" :: "r"(2 - warpgroup) : "memory");
    }

    // Takes the turn that the second warpgroup passed on last, so that no barrier is left half full.
    DEVICE void finish() const {
        if (warpgroup == 0) begin_turn();
    }
};

// One tile's work. `query(smem_tile, full, step)`, `key` and `value` each start the TMA loads of a tile.
template <class Index, class RangeOf, class Query, class Key, class Value, class Score, class EpilogueOp>
struct AttentionWork {
    TileCoord<Index> coord;
    RangeOf range_of;
    Query query;
    Key key;
    Value value;
    Score score;
    EpilogueOp epilogue_op;
};

template <class Index, class... Part> DEVICE auto make_attention_work(TileCoord<Index> coord, Part... parts) {
    return AttentionWork<Index, Part...>{coord, parts...};
}

// Each warp's epilogue stages WIDTH columns at a time. `work_of(tile)` gives an `AttentionWork`.
template <class Output, class Query, class Key, class Value, int QUERY_STAGES, int STAGES, class BlockEpilogue,
          int WIDTH, ZeroedRows ZEROED, class Index, class WorkOf>
DEVICE void warp_specialized_attention(Index tiles, Index keys, WorkOf work_of) {
    constexpr int KEYS = Value::TILE_K, WARPS = Output::THREADS / 32;
    using Scores = typename Output::template WithColumns<KEYS>;
    using PerWarp = WarpEpilogue<Output, BlockEpilogue, WIDTH>;
    using Queries = TmaPipeline<QUERY_STAGES, Query::BYTES>;
    using Keys = TmaPipeline<STAGES, Key::BYTES>;
    using Values = TmaPipeline<STAGES, Value::BYTES>;
    const u32 staging = shared_memory() + Queries::BYTES + Keys::BYTES + Values::BYTES;
    Queries queries{shared_memory(), staging + WARPS * PerWarp::BYTES};
    Keys key_stages{queries.stages + Queries::BYTES, queries.barriers + Queries::BARRIER_BYTES};
    Values values{key_stages.stages + Keys::BYTES, key_stages.barriers + Keys::BARRIER_BYTES};
    const auto init = [&] { queries.init(1, WARPS), key_stages.init(1, WARPS), values.init(1, WARPS); };

    // A producer's whole warp finds a tile's keys, and one thread of it loads them.
    constexpr bool SKIPS = !is_same<decltype(work_of(Index(0)).range_of), Index>;
    const auto produce = [&](u32 producer) {
        if (producer > 2 || keys == 0) return;
        pdl_wait();
        for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            if constexpr (SKIPS) __syncwarp();
            const auto work = work_of(Index(tile));
            const auto any = keys_of_tile<Output::ROWS>(work.coord, keys, work.range_of);
            if (any.start >= any.end || (SKIPS && !WarpRoles<WARPS>::is_elected())) continue;
            if (producer == 0) queries.template fill<Query>(0, work.query, 0);
#pragma unroll 1
            for (Index step = any.start / KEYS; producer > 0 && step * KEYS < any.end; ++step) {
                if (producer == 1) key_stages.template fill<Key>(0, work.key, step);
                else values.template fill<Value>(0, work.value, step);
            }
        }
    };

    const auto consume = [&](u32 warp) {
        const PingPong<WARPS> ping_pong(warp);
#pragma unroll 1
        for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const auto work = work_of(Index(tile));
            Output output(warp);
            output.clear();
            Softmaxes softmaxes;
            const auto visible = make_visible(output, work.coord, keys, work.range_of);
            const Index start = visible.any.start / KEYS * KEYS, end = visible.any.end;
            if (visible.any.start < end) {
                Scores scores(warp);
                const auto query = queries.wait_full();
                auto key = key_stages.wait_full();
                scores.template add<true>(Query{query.stage}, Key{key.stage});
                scores.template wait<0>();
                key.release.arrive();
                softmaxes.weigh(scores, work.coord, start, keys, work.score, visible);
                Weights<Scores> weights(scores);
                if (start + KEYS < end) key = key_stages.wait_full();
#pragma unroll 1
                for (Index first_key = start + KEYS; first_key < end; first_key += KEYS) {
                    ping_pong.begin_turn();
                    scores.template add<true>(Query{query.stage}, Key{key.stage});
                    const auto value = values.wait_full();
                    output.add(weights, Value{value.stage});
                    ping_pong.end_turn();
                    scores.template wait<1>();
                    scores.fence_registers();
                    key.release.arrive();
                    softmaxes.weigh(scores, work.coord, first_key, keys, work.score, visible);
                    scores.fence_registers();
                    // The branch also keeps the compiler from moving the exponentials past the wait.
                    if (first_key + KEYS < end) key = key_stages.wait_full();
                    output.template wait<0>();
                    value.release.arrive();
                    softmaxes.rescale(output);
                    weights = Weights<Scores>(scores);
                }
                query.release.arrive();
                const auto value = values.wait_full();
                output.add(weights, Value{value.stage});
                output.template wait<0>();
                value.release.arrive();
            }
            softmaxes.normalize(output, keys == 0, ZEROED);
            PerWarp::run(output, staging + warp * PerWarp::BYTES, work.coord, work.epilogue_op);
        }
        ping_pong.finish();
    };
    WarpRoles<WARPS>::template dispatch<SKIPS>(init, produce, consume);
}
