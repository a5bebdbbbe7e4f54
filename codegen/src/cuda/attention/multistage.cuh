// Fused attention with an online softmax, after FlashAttention-2. The queries stay in shared memory while the
// keys and values stream past, and a warp keeps the scores of its 16 queries in registers.

// The rows that give zeros where a plain softmax gives NaN: those that see no key, or all of them.
enum class ZeroedRows { None, Masked, Nan };

DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

// The online softmax of one query. Four adjacent threads share the query, and each has the sum of its own
// weights.
struct Softmax {
    f32 row_max = minus_infinity(), row_sum = 0;

    // Takes this thread's row number `i` of scores into the maximum, and returns what to subtract from them.
    // A NaN is never the maximum, but it spreads through the sum.
    template <class Scores> DEVICE f32 raise_max(const Scores& scores, int i) {
#pragma unroll
        for (int key = 0; key < 2 * Scores::ACROSS; ++key) {
            row_max = fmaxf(row_max, scores.sums[0][key / 2][2 * i + key % 2]);
        }
        row_max = fmaxf(row_max, __shfl_xor_sync(WHOLE_WARP, row_max, 1));
        row_max = fmaxf(row_max, __shfl_xor_sync(WHOLE_WARP, row_max, 2));
        // While every key is masked, each weight is 0 and not NaN.
        return row_max == minus_infinity() ? 0 : row_max;
    }
};

// A warp's softmax weights as the left operand of a GEMM, held in registers in place of an `SmemTile`.
template <class Scores> struct Weights {
    using Format = typename Scores::Format;
    static constexpr bool TRANSPOSED = false, IS_IN_REGISTERS = true;
    static constexpr int CHUNK = 16 / sizeof(Format), STEPS = Scores::COLUMNS / CHUNK / 2;

    const Scores* scores;
    Fragment fragments[STEPS];

    // Two accumulator patches have the layout of one 16-bit fragment. Other formats need shuffles.
    DEVICE Weights(const Scores& scores) : scores(&scores) {
        if constexpr (Scores::MMA_KIND != MmaKind::Plain) {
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
                if constexpr (Scores::IS_ASYNCHRONOUS) fence_operand(word);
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
    DEVICE Fragment wgmma_operand(u32, int step) const { return fragments[step]; }
};

// `compute(row, key, vector)` gives the scores of VECTOR adjacent keys. The keys are a multiple of VECTOR.
// A score's weight is `exp(score)` for the plain kernel, and `exp2(score * scale)` with tensor cores.
template <int VECTOR_, class Compute> struct Scoring {
    static constexpr int VECTOR = VECTOR_;
    f32 scale;
    Compute compute;
};

template <int VECTOR, class Compute> DEVICE auto make_scoring(f32 scale, Compute compute) {
    return Scoring<VECTOR, Compute>{scale, compute};
}

// Replaces each raw score with its final score. Rows past the end repeat the last row. Only the
// LAST step can have keys past the end.
template <bool LAST, class Scores, class Index, class Score>
DEVICE void adjust(Scores& scores, TileCoord<Index> coord, Index first_key, Index keys, Score score) {
    constexpr int VECTOR = Score::VECTOR;
    scores.for_each_pair([&](int i, int j, f32* pair) {
        const Index row = op::min<Index>(coord.top + Index(scores.row(i)), coord.rows - 1);
#pragma unroll
        for (int start = 0; start < 2; start += VECTOR) {
            const Index key = first_key + Index(scores.column_in_patch()) + (8 * j + start);
            Pack<f32, VECTOR> vector;
#pragma unroll
            for (int k = 0; k < VECTOR; ++k) vector[k] = pair[start + k];
            vector = score.compute(row, LAST ? op::min<Index>(key, keys - VECTOR) : key, vector);
#pragma unroll
            for (int k = 0; k < VECTOR; ++k)
                pair[start + k] = !LAST || key < keys ? vector[k] : minus_infinity();
        }
    });
}

// A query's first key, and the one after its last.
template <class Index> struct KeyRange { Index start, end; };

// The keys that any of a tile's ROWS queries sees, as a whole warp finds them with no barrier.
// `range_of(row)` gives a query's `KeyRange`. If all queries see all keys, it is their number instead.
template <int ROWS, class Index, class RangeOf>
DEVICE KeyRange<Index> keys_of_tile(TileCoord<Index> coord, Index keys, RangeOf range_of) {
    if constexpr (is_same<RangeOf, Index>) {
        return {0, keys};
    } else {
        KeyRange<Index> any{keys, 0};
#pragma unroll
        for (u32 first = 0; first < ROWS; first += 32) {
            const auto range = range_of(op::min<Index>(coord.top + Index(first + lane_number() % ROWS), coord.rows - 1));
            if (range.start < range.end) any = {op::min(any.start, range.start), op::max(any.end, range.end)};
        }
        return {reduce_lanes<32, op::min<Index>>(any.start), reduce_lanes<32, op::max<Index>>(any.end)};
    }
}

// The keys that any query of a block sees, and those of this thread's two queries.
template <class Index> struct Visible {
    KeyRange<Index> any, own[2];

    template <class Scores, class RangeOf>
    DEVICE Visible(const Scores& scores, TileCoord<Index> coord, Index keys, RangeOf range_of) {
        any = keys_of_tile<Scores::ROWS>(coord, keys, range_of);
        for (int i = 0; i < 2; ++i) own[i] = range_of(op::min<Index>(coord.top + Index(scores.row(i)), coord.rows - 1));
    }

    // Gives the hidden keys of a step the score -inf. Most steps have none.
    template <class Scores> DEVICE void hide(Scores& scores, Index first_key) const {
        const Index start = op::max(own[0].start, own[1].start), end = op::min(own[0].end, own[1].end);
        if (start <= first_key && first_key + Scores::COLUMNS <= end) return;
        scores.for_each_pair([&](int i, int j, f32* pair) {
#pragma unroll
            for (int k = 0; k < 2; ++k) {
                const Index key = first_key + Index(scores.column_in_patch()) + (8 * j + k);
                if (key < own[i].start || key >= own[i].end) pair[k] = minus_infinity();
            }
        });
    }
};

// The same where every query sees every key.
template <class Index> struct AllVisible {
    KeyRange<Index> any;

    template <class Scores> DEVICE void hide(Scores&, Index) const {}
};

template <class Scores, class Index, class RangeOf>
DEVICE auto make_visible(const Scores& scores, TileCoord<Index> coord, Index keys, RangeOf range_of) {
    if constexpr (is_same<RangeOf, Index>) return AllVisible<Index>{{0, keys}};
    else return Visible<Index>(scores, coord, keys, range_of);
}

// The softmaxes of a thread's two queries.
struct Softmaxes {
    Softmax rows[2];
    // The factors by which the last step rescaled all earlier weights.
    f32 factors[2];

    template <class Tile> static DEVICE f32 weight(f32 score, f32 scale, f32 shift) {
        return Tile::MMA_KIND == MmaKind::Plain ? expf(score) : approximate_exp2(fmaf(score, scale, -shift));
    }

    // Turns the raw scores of the keys from `first_key` on into weights.
    template <class Scores, class Index, class Score, class Mask>
    DEVICE void weigh(Scores& scores, TileCoord<Index> coord, Index first_key, Index keys, Score score, const Mask& visible) {
        const bool is_whole = keys % Scores::COLUMNS == 0 || first_key + Scores::COLUMNS <= keys;
        if (is_whole) adjust<false>(scores, coord, first_key, keys, score);
        else adjust<true>(scores, coord, first_key, keys, score);
        visible.hide(scores, first_key);
        exponentiate(scores, score.scale);
    }

    // With tensor cores each weight is one FMA and one `ex2`, as in FlashAttention-3:
    // `exp2(score * scale - max * scale)`. That needs the rounding of `max * scale` to be negligible. Where
    // the maximum is large, as in a row that is masked with the lowest `f32`, it is subtracted first instead.
    template <class Scores> DEVICE void exponentiate(Scores& scores, f32 scale) {
        constexpr bool IS_PLAIN = Scores::MMA_KIND == MmaKind::Plain;
        constexpr f32 MAX_SHIFT = 1024;
        f32 maxes[2], shifts[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const f32 earlier = rows[i].row_max;
            maxes[i] = rows[i].raise_max(scores, i);
            shifts[i] = op::mul(maxes[i], scale);
            factors[i] = weight<Scores>(earlier - maxes[i], scale, 0);
            rows[i].row_sum *= factors[i];
        }
        if (IS_PLAIN || __any_sync(WHOLE_WARP, fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > MAX_SHIFT)) {
            scores.for_each_pair([&](int i, int, f32* pair) { pair[0] -= maxes[i], pair[1] -= maxes[i]; });
            shifts[0] = shifts[1] = 0;
        }
        scores.for_each_pair([&](int i, int, f32* pair) {
            rows[i].row_sum += pair[0] = weight<Scores>(pair[0], scale, shifts[i]);
            rows[i].row_sum += pair[1] = weight<Scores>(pair[1], scale, shifts[i]);
        });
    }

    template <class Output> DEVICE void rescale(Output& output) const {
        output.for_each_pair([&](int i, int, f32* pair) { pair[0] *= factors[i], pair[1] *= factors[i]; });
        output.fence_registers();
    }

    // With split keys, the first pass keeps each thread's share of a query's sums in `scratch`, and the second merges
    // those of all splits in a fixed order, as in Flash-Decoding. Queries past the end are left out.
    template <class Output, class Index, class Visit>
    static DEVICE void for_each_partial(Output& output, TileCoord<Index> coord, u64* scratch, u32 block, int i, Visit visit) {
        constexpr int PAIRS = Output::ACROSS + 1;
        if (coord.top + Index(output.row(i)) >= coord.rows) return;
        visit(reinterpret_cast<f32*>(scratch + (2 * u64(block) + i) * PAIRS * Output::THREADS + threadIdx.x));
    }

    template <class Output, class Index> DEVICE void keep(Output& output, TileCoord<Index> coord, u64* scratch) const {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            for_each_partial(output, coord, scratch, blockIdx.x, i, [&](f32* place) {
                store(place, Pack<f32, 2>{{rows[i].row_max, rows[i].row_sum}});
#pragma unroll
                for (int j = 0; j < Output::ACROSS; ++j) {
                    const f32* pair = &output.sums[0][j][2 * i];
                    store(place + 2 * (j + 1) * Output::THREADS, Pack<f32, 2>{{pair[0], pair[1]}});
                }
            });
        }
    }

    template <class Output, class Index>
    DEVICE void merge(Output& output, TileCoord<Index> coord, u64* scratch, u32 block, f32 scale) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            for_each_partial(output, coord, scratch, block, i, [&](const f32* place) {
                const Pack<f32, 2> other = load<2>(place);
                const f32 max = fmaxf(rows[i].row_max, other[0]), shift = max == minus_infinity() ? 0 : max;
                const f32 own = weight<Output>(rows[i].row_max - shift, scale, 0);
                const f32 others = weight<Output>(other[0] - shift, scale, 0);
                rows[i] = {max, rows[i].row_sum * own + other[1] * others};
#pragma unroll
                for (int j = 0; j < Output::ACROSS; ++j) {
                    const Pack<f32, 2> addend = load<2>(place + 2 * (j + 1) * Output::THREADS);
                    f32* pair = &output.sums[0][j][2 * i];
                    pair[0] = pair[0] * own + addend[0] * others, pair[1] = pair[1] * own + addend[1] * others;
                }
            });
        }
    }

    template <class Output> DEVICE void normalize(Output& output, bool has_no_keys, ZeroedRows zeroed) const {
        f32 scales[2];
        bool is_zero[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const f32 row_sum = reduce_lanes<4, op::add<f32>>(rows[i].row_sum);
            scales[i] = zeroed == ZeroedRows::Masked && row_sum == 0 ? 0 : 1 / row_sum;
            is_zero[i] = has_no_keys || (zeroed == ZeroedRows::Nan && !(row_sum > 0));
        }
        output.for_each_pair([&](int i, int, f32* pair) {
            pair[0] = is_zero[i] ? 0 : pair[0] * scales[i];
            pair[1] = is_zero[i] ? 0 : pair[1] * scales[i];
        });
    }
};

// One tile of the output, through KEYS keys in each step. Queries and keys are padded to FEATURES.
// SPLITS consecutive blocks share the keys that a tile sees.
template <class Output, int KEYS, int STAGES, class BlockEpilogue, int FEATURES, ZeroedRows ZEROED, int SPLITS = 1,
          class Index, class RangeOf, class Query, class Key, class Value, class Score, class EpilogueOp>
DEVICE void multistage_attention(TileCoord<Index> coord, Index keys, RangeOf range_of, Query query, Key key,
                                 Value value, Score score, EpilogueOp epilogue_op, u64* partials = nullptr,
                                 int pass = 0) {
    using Format = typename Output::Format;
    using Scores = typename Output::template WithColumns<KEYS>;
    using Queries = Loader<Format, Output::ROWS, FEATURES, Output::THREADS, Query>;
    using Keys = Loader<Format, KEYS, FEATURES, Output::THREADS, Key>;
    using Values = Loader<Format, Output::COLUMNS, KEYS, Output::THREADS, Value>;
    static_assert(Output::DOWN == 1 && 8 * Output::ACROSS == Output::COLUMNS);
    constexpr int KEY_BYTES = Keys::Target::BYTES;

    const u32 warp = warp_number(), split = blockIdx.x % SPLITS;
    Output output(warp);
    Softmaxes softmaxes;
    const auto finish = [&] {
        softmaxes.normalize(output, keys == 0, ZEROED);
        BlockEpilogue::run(output, coord, epilogue_op);
    };
    if (SPLITS > 1 && pass == 1) {
        if (split > 0) return;
        output.clear();
#pragma unroll 4
        for (u32 other = 0; other < SPLITS; ++other) softmaxes.merge(output, coord, partials, blockIdx.x + other, score.scale);
        return finish();
    }

    constexpr bool SKIPS = !is_same<RangeOf, Index>;
    const auto visible = make_visible(output, coord, keys, range_of);
    Index start = op::min(visible.any.start / KEYS * KEYS, visible.any.end), end = visible.any.end;
    if constexpr (SPLITS > 1) {
        const Index share = (end - start + SPLITS * KEYS - 1) / (SPLITS * KEYS) * KEYS;
        start = op::min<Index>(start + Index(split) * share, end);
        end = op::min<Index>(start + share, end);
        if (start == end) return output.clear(), softmaxes.keep(output, coord, partials);
    }

    const typename Queries::Target queries{shared_memory()};
    const Queries query_loader{query};
    query_loader.fill(queries, query_loader.mn_coordinates(coord.top), query_loader.k_coordinates(Index(0)));

    const Keys key_loader{key};
    const Values value_loader{value};
    const auto features = key_loader.k_coordinates(Index(0));
    const auto columns = value_loader.mn_coordinates(coord.left);
    const auto load = [=](u32 stage, Index first_key) {
        key_loader.fill({stage}, key_loader.mn_coordinates(first_key), features);
        // What a cache holds past its end may be NaN, which even a weight of 0 would spread.
        auto rows = value_loader.k_coordinates(first_key);
        if constexpr (SKIPS) {
            const auto is_filled = [=](Index position) { return position < end; };
            auto filled = Values::template coordinates<Values::TRANSPOSED>(is_filled, first_key);
#pragma unroll
            for (int i = 0; i < sizeof filled.items; ++i) rows[i].exists &= filled[i];
        }
        value_loader.fill({stage + KEY_BYTES}, columns, rows);
        return 0;
    };
    // The scores and the output leave no registers to hold a stage in, so `load` has stored it.
    const auto store = [](u32, int) {};
    Pipeline<Output, STAGES, KEY_BYTES + Values::Target::BYTES, KEYS, Index, decltype(load), decltype(store)>
        pipeline{queries.address + queries.BYTES, start, end, load, store};
    pipeline.start();

    output.clear();
#pragma unroll 1
    while (pipeline.has_next()) {
        const Index first_key = pipeline.next();
        Scores scores(warp);
        const u32 stage = pipeline.advance(
            [&](u32 stage) { scores.template add<true>(queries, typename Keys::Target{stage}); });
        scores.template wait<0>();
        output.fence_registers();
        softmaxes.weigh(scores, coord, first_key, keys, score, visible);
        softmaxes.rescale(output);
        output.add(Weights<Scores>(scores), typename Values::Target{stage + KEY_BYTES});
    }
    pipeline.finish(output);
    if constexpr (SPLITS > 1) softmaxes.keep(output, coord, partials);
    else finish();
}
