// Attention with an online softmax. The queries stay in shared memory while the keys and values stream
// past, and a warp keeps the scores of its 16 queries in registers.

DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

// What a query has seen so far. Its weights are `exp(score - highest)`. Four neighbouring threads share
// the query, and each has the total of its own weights.
struct Softmax {
    f32 highest = minus_infinity(), total = 0;

    // Turns this thread's row number `i` of scores into weights. Returns what that multiplies all
    // earlier weights by. A NaN is not the highest score, but it spreads through the total.
    template <class Scores> DEVICE f32 absorb(Scores& scores, int i) {
        const auto exp = [](f32 x) { return Scores::FAMILY == Family::Plain ? expf(x) : approximate_exp(x); };
        const auto score = [&](int key) -> f32& { return scores.sums[0][key / 2][2 * i + key % 2]; };
        const f32 earlier = highest;
#pragma unroll
        for (int key = 0; key < 2 * Scores::ACROSS; ++key) highest = fmaxf(highest, score(key));
        highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, 1));
        highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, 2));
        // While every key is masked, each weight is 0 and not NaN.
        const f32 shift = highest == minus_infinity() ? 0 : highest, factor = exp(earlier - shift);
        total *= factor;
#pragma unroll
        for (int key = 0; key < 2 * Scores::ACROSS; ++key) total += score(key) = exp(score(key) - shift);
        return factor;
    }
};

// A warp's weights as the left operand of a product, in place of a `Slice`.
template <class Scores> struct Weights {
    using Format = typename Scores::Format;
    static constexpr bool TRANSPOSED = false, IS_IN_REGISTERS = true;
    static constexpr int CHUNK = 16 / sizeof(Format), STEPS = Scores::COLUMNS / CHUNK / 2;

    const Scores* scores;
    Fragment fragments[STEPS];

    // Two patches of sums are laid out as a fragment of a 16-bit format is. Other formats need shuffles.
    DEVICE Weights(const Scores& scores) : scores(&scores) {
        if constexpr (Scores::FAMILY != Family::Plain) {
#pragma unroll
            for (int block = 0; block < 4 * STEPS; ++block) {
                u32& word = fragments[block / 4][block % 4];
                if constexpr (sizeof(Format) == 2) {
                    const f32* pair = &scores.sums[0][block / 2][block % 2 * 2];
                    word = narrow_pair<Format>(pair[0], pair[1]);
                } else {
                    const u32 holder = block / 2 % 2 * 2 + lane_number() % 4 / 2;
                    const f32 even = take(block % 2, block / 4, holder, 0);
                    const f32 odd = take(block % 2, block / 4, holder, 1);
                    word = round_to_tf32(lane_number() % 2 ? odd : even);
                }
                if constexpr (Scores::IS_ASYNCHRONOUS) pin(word);
            }
        }
    }

    // One of the pair that a `holder` among the query's four threads has in row `i` and patch `j`.
    DEVICE f32 take(int i, int j, u32 holder, int which) const {
        return __shfl_sync(WHOLE_WARP, scores->sums[0][j][2 * i + which], holder, 4);
    }

    DEVICE Pack<Format, CHUNK> read(u32, int below, int chunk) const {
        Pack<f32, CHUNK> weights;
#pragma unroll
        for (int k = 0; k < CHUNK; ++k) {
            const int key = chunk * CHUNK + k;
            weights[k] = take(below / 8, key / 8, key % 8 / 2, key % 2);
        }
        return narrow_all<Format>(weights);
    }

    template <Side> DEVICE Fragment fragment(u32, int, int step) const { return fragments[step]; }
    DEVICE Fragment for_warpgroup(u32, int step) const { return fragments[step]; }
};

// `compute(row, key, products)` gives the scores of RUN neighbouring keys, of which there are a multiple.
template <int RUN_, class Compute> struct Scoring {
    static constexpr int RUN = RUN_;
    Compute compute;
};

template <int RUN, class Compute> DEVICE auto make_scoring(Compute compute) {
    return Scoring<RUN, Compute>{compute};
}

// Replaces each product of a query and a key with its score. Rows past the last repeat it. Only in the
// LAST step can there be keys past the last.
template <bool LAST, class Scores, class Index, class Score>
DEVICE void adjust(Scores& scores, Region<Index> region, Index first_key, Index keys, Score score) {
    constexpr int RUN = Score::RUN;
    scores.for_each_pair([&](int i, int j, f32* pair) {
        const Index row = op::min<Index>(region.top + Index(scores.row(i)), region.rows - 1);
#pragma unroll
        for (int start = 0; start < 2; start += RUN) {
            const Index key = first_key + Index(scores.column_in_patch()) + (8 * j + start);
            Pack<f32, RUN> run;
#pragma unroll
            for (int k = 0; k < RUN; ++k) run[k] = pair[start + k];
            run = score.compute(row, LAST ? op::min<Index>(key, keys - RUN) : key, run);
#pragma unroll
            for (int k = 0; k < RUN; ++k) pair[start + k] = !LAST || key < keys ? run[k] : minus_infinity();
        }
    });
}

// The softmaxes of a thread's two queries.
struct Softmaxes {
    Softmax rows[2];
    // What the last step multiplied all earlier weights by.
    f32 factors[2];

    // Turns the products with the keys from `first_key` on into weights.
    template <class Scores, class Index, class Score>
    DEVICE void weigh(Scores& scores, Region<Index> region, Index first_key, Index keys, Score score) {
        const bool is_whole = keys % Scores::COLUMNS == 0 || first_key + Scores::COLUMNS <= keys;
        if (is_whole) adjust<false>(scores, region, first_key, keys, score);
        else adjust<true>(scores, region, first_key, keys, score);
        factors[0] = rows[0].absorb(scores, 0), factors[1] = rows[1].absorb(scores, 1);
    }

    template <class Output> DEVICE void rescale(Output& output) const {
        output.for_each_pair([&](int i, int, f32* pair) { pair[0] *= factors[i], pair[1] *= factors[i]; });
        output.settle();
    }

    template <class Output> DEVICE void normalize(Output& output, bool has_no_keys, bool zero_nan_rows) const {
        f32 scales[2];
        bool is_zero[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const f32 total = reduce_lanes<4, op::add<f32>>(rows[i].total);
            scales[i] = 1 / total;
            is_zero[i] = has_no_keys || (zero_nan_rows && !(total > 0));
        }
        output.for_each_pair([&](int i, int, f32* pair) {
            pair[0] = is_zero[i] ? 0 : pair[0] * scales[i];
            pair[1] = is_zero[i] ? 0 : pair[1] * scales[i];
        });
    }
};

// One tile of the output, through KEYS keys in each step. Queries and keys are padded to FEATURES.
template <class Output, int KEYS, int STAGES, class Exit, int FEATURES, bool ZERO_NAN_ROWS, class Index,
          class Query, class Key, class Value, class Score, class Finish>
DEVICE void attend(Region<Index> region, Index keys, Query query, Key key, Value value, Score score,
                   Finish finish) {
    using Format = typename Output::Format;
    using Scores = typename Output::template WithColumns<KEYS>;
    using Queries = Loader<Format, Output::ROWS, FEATURES, Output::THREADS, Query>;
    using Keys = Loader<Format, KEYS, FEATURES, Output::THREADS, Key>;
    using Values = Loader<Format, Output::COLUMNS, KEYS, Output::THREADS, Value>;
    static_assert(Output::DOWN == 1 && 8 * Output::ACROSS == Output::COLUMNS);
    constexpr int KEY_BYTES = Keys::Target::BYTES;

    const typename Queries::Target queries{shared_memory()};
    const Queries query_loader{query};
    query_loader.fill(queries, query_loader.lines(region.top), query_loader.depths(Index(0)));

    const Keys key_loader{key};
    const Values value_loader{value};
    const auto features = key_loader.depths(Index(0));
    const auto columns = value_loader.lines(region.left);
    const auto load = [=](u32 stage, Index first_key) {
        key_loader.fill({stage}, key_loader.lines(first_key), features);
        value_loader.fill({stage + KEY_BYTES}, columns, value_loader.depths(first_key));
    };
    Pipeline<Output, STAGES, KEY_BYTES + Values::Target::BYTES, KEYS, Index, decltype(load)>
        pipeline{queries.address + queries.BYTES, 0, keys, load};
    pipeline.start();

    const u32 warp = warp_number();
    Output output(warp);
    output.clear();
    Softmaxes softmaxes;
#pragma unroll 1
    while (pipeline.has_next()) {
        const Index first_key = pipeline.next();
        Scores scores(warp);
        const u32 stage = pipeline.advance(
            [&](u32 stage) { scores.template add<true>(queries, typename Keys::Target{stage}); });
        scores.template wait<0>();
        output.settle();
        softmaxes.weigh(scores, region, first_key, keys, score);
        softmaxes.rescale(output);
        output.add(Weights<Scores>(scores), typename Values::Target{stage + KEY_BYTES});
    }
    pipeline.finish(output);
    softmaxes.normalize(output, keys == 0, ZERO_NAN_ROWS);
    Exit::drain(output, region, finish);
}
