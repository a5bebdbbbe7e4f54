// Attention with an online softmax: the scores of 64 keys at a time exist, in shared memory only.

// What a query has seen so far. Its weights are `exp(score - highest)`.
struct Softmax {
    f32 highest, total;
    // What the latest keys multiplied all earlier weights by.
    f32 rescale;

    // Turns scores into weights. LANES neighbouring threads hold a run of the query's scores each.
    template <int LANES, int RUN> DEVICE void absorb(Pack<f32, RUN>& scores) {
        const Softmax earlier = *this;
        f32 most = earlier.highest, sum = 0;
#pragma unroll
        for (f32 score : scores.items) most = op::max(most, score);
        most = reduce_lanes<LANES, op::max<f32>>(most);
        // While every key is masked, each weight is 0 and not NaN.
        const f32 shift = most == minus_infinity() ? 0 : most;
#pragma unroll
        for (f32& score : scores.items) sum += score = expf(score - shift);
        sum = reduce_lanes<LANES, op::add<f32>>(sum);
        const f32 factor = expf(earlier.highest - shift);
        __syncwarp();
        if (threadIdx.x % LANES == 0) *this = {most, fmaf(earlier.total, factor, sum), factor};
    }

    static DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }
};

// One tile of the output. `score(row, key, product)` adjusts a query times a key.
template <class Format, int ROWS, int COLUMNS, int THREADS, Fetch QUERY, Fetch KEY, Fetch VALUE, int RUN,
          bool DOWNWARD, bool ZERO_NAN_ROWS, class Index, class Query, class Key, class Value, class Score,
          class Finish>
DEVICE void attend(Span<Index> rows, Span<Index> columns, Index keys, Index depth, Query query, Key key,
                   Value value, Score score, Finish finish) {
    constexpr int KEYS = 64, PITCH = KEYS + 8, LANES = KEYS / 4;
    using Products = Tile<Format, ROWS, KEYS, THREADS>;
    using Output = Tile<Format, ROWS, COLUMNS, THREADS>;
    constexpr int DEPTH = Output::DEPTH, CHUNK = DEPTH / 4, SLICES = KEYS / DEPTH;
    __shared__ union {
        typename Products::Stage stages[3];
        f32 products[ROWS * PITCH];
        typename Output::Right values[SLICES];
        f32 band[Output::BAND_SIZE];
    } shared;
    // A row of weights is written across several slices at once, which the gaps put in different banks.
    __shared__ struct {
        typename Output::Left slice;
        u8 gap[64];
    } weights[SLICES];
    __shared__ Softmax softmax[ROWS];

    if (threadIdx.x < ROWS) softmax[threadIdx.x] = {Softmax::minus_infinity(), 0, 0};
    const auto load_queries = make_loader<Format, ROWS, THREADS, QUERY>(query, rows, depth);
    const auto load_values = make_loader<Format, COLUMNS, THREADS, VALUE>(value, columns, keys);
    Output output;
    for (Index first_key = 0; first_key < keys; first_key += KEYS) {
        Products products;
        const auto load_keys =
            make_loader<Format, KEYS, THREADS, KEY>(key, Span<Index>{first_key, keys}, depth);
        products.accumulate(shared.stages, load_queries, load_keys, depth);
        products.for_each_pair([&](int row, int column, f32 sum, f32 next) {
            store_shared(shared.products + row * PITCH + column, Pack<f32, 2>{{sum, next}});
        });
        __syncthreads();

#pragma unroll 1
        for (int row = threadIdx.x / LANES; row < ROWS; row += THREADS / LANES) {
            const int column = threadIdx.x % LANES * 4;
            auto scores = load<4>(shared.products + row * PITCH + column);
#pragma unroll
            for (int lane = 0; lane < 4; ++lane) {
                const Index at = first_key + column + lane;
                const bool exists = rows.first + row < rows.end && at < keys;
                scores[lane] = exists ? score(rows.first + row, at, scores[lane]) : Softmax::minus_infinity();
            }
            softmax[row].template absorb<LANES>(scores);
            Format* chunk = weights[column / DEPTH].slice.at(row, column % DEPTH / CHUNK);
            store_shared(chunk + column % CHUNK, narrow_all<Format>(scores));
        }
        __syncthreads();

#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            load_values(shared.values[slice], first_key + slice * DEPTH);
        }
        commit_copies();
        output.for_each_pair([&](int row, int, f32& sum, f32& next) {
            sum *= softmax[row].rescale;
            next *= softmax[row].rescale;
        });
        wait_for_copies<0>();
        __syncthreads();
#pragma unroll 1
        for (int slice = 0; slice < SLICES; ++slice) output.add(weights[slice].slice, shared.values[slice]);
    }

    __syncthreads();
    const auto normalise = [&](Index row, Index column, Pack<f32, RUN> sums) {
        const f32 total = softmax[row - rows.first].total;
        const bool is_zero = keys == 0 || (ZERO_NAN_ROWS && !(total > 0));
#pragma unroll
        for (f32& sum : sums.items) sum = is_zero ? 0 : sum / total;
        finish(row, column, sums);
    };
    output.template drain<RUN, DOWNWARD>(shared.band, rows, columns, normalise);
}
