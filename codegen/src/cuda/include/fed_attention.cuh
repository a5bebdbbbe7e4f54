// Attention whose operands the copy engine brings. A block stays for many tiles, and a warpgroup works
// on the softmax of one step while the tensor cores multiply the values of the step before.

// One tile's work. `query(slice, full, step)`, `key` and `value` each start to fill a slice.
template <class Index, class Query, class Key, class Value, class Score, class Finish> struct Head {
    Region<Index> region;
    Query query;
    Key key;
    Value value;
    Score score;
    Finish finish;
};

template <class Index, class... Part> DEVICE auto make_head(Region<Index> region, Part... parts) {
    return Head<Index, Part...>{region, parts...};
}

// `Exit` is the outlet of a whole tile, and a warp's has WIDTH columns. `head_of(tile)` gives a `Head`.
template <class Output, class Query, class Key, class Value, int QUERY_STAGES, int STAGES, class Exit,
          int WIDTH, bool ZERO_NAN_ROWS, class Index, class HeadOf>
DEVICE void attend_fed(Index tiles, Index keys, HeadOf head_of) {
    constexpr int KEYS = Value::DEPTH, WARPS = Output::THREADS / 32;
    using Scores = typename Output::template WithColumns<KEYS>;
    using Drain = WarpOutlet<Output, Exit, WIDTH>;
    using Queries = Ring<QUERY_STAGES, Query::BYTES>;
    using Keys = Ring<STAGES, Key::BYTES>;
    using Values = Ring<STAGES, Value::BYTES>;
    const u32 outlets = shared_memory() + Queries::BYTES + Keys::BYTES + Values::BYTES;
    Queries queries{shared_memory(), outlets + WARPS * Drain::BYTES};
    Keys key_ring{queries.stages + Queries::BYTES, queries.barriers + Queries::BARRIER_BYTES};
    Values values{key_ring.stages + Keys::BYTES, key_ring.barriers + Keys::BARRIER_BYTES};
    const auto init = [&] { queries.init(1, WARPS), key_ring.init(1, WARPS), values.init(1, WARPS); };

    const auto feed = [&](u32 feeder) {
        if (feeder > 2 || keys == 0) return;
        wait_for_earlier_kernels();
        for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const auto head = head_of(Index(tile));
            if (feeder == 0) queries.template fill<Query>(0, head.query, 0);
#pragma unroll 1
            for (Index step = 0; feeder > 0 && step * KEYS < keys; ++step) {
                if (feeder == 1) key_ring.template fill<Key>(0, head.key, step);
                else values.template fill<Value>(0, head.value, step);
            }
        }
    };

    const auto compute = [&](u32 warp) {
#pragma unroll 1
        for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const auto head = head_of(Index(tile));
            Output output(warp);
            output.clear();
            Softmaxes softmaxes;
            if (keys > 0) {
                Scores scores(warp);
                const auto query = queries.take();
                auto key = key_ring.take();
                scores.template add<true>(Query{query.stage}, Key{key.stage});
                scores.template wait<0>();
                key.done.arrive();
                softmaxes.weigh(scores, head.region, Index(0), keys, head.score);
                Weights<Scores> weights(scores);
                if (KEYS < keys) key = key_ring.take();
#pragma unroll 1
                for (Index first_key = KEYS; first_key < keys; first_key += KEYS) {
                    scores.template add<true>(Query{query.stage}, Key{key.stage});
                    const auto value = values.take();
                    output.add(weights, Value{value.stage});
                    scores.template wait<1>();
                    scores.settle();
                    key.done.arrive();
                    softmaxes.weigh(scores, head.region, first_key, keys, head.score);
                    scores.settle();
                    // The branch also keeps the compiler from moving the exponentials past the wait.
                    if (first_key + KEYS < keys) key = key_ring.take();
                    output.template wait<0>();
                    value.done.arrive();
                    softmaxes.rescale(output);
                    weights = Weights<Scores>(scores);
                }
                query.done.arrive();
                const auto value = values.take();
                output.add(weights, Value{value.stage});
                output.template wait<0>();
                value.done.arrive();
            }
            softmaxes.normalize(output, keys == 0, ZERO_NAN_ROWS);
            Drain::drain(output, outlets + warp * Drain::BYTES, head.region, head.finish);
        }
    };
    Roles<WARPS>::play(init, feed, compute);
}
