// One tile of a matmul, or of a conv, which is a matmul whose left operand is read through windows.

// Sums the products over the depths from `first` to `end`, DEPTH of them in each step.
template <int DEPTH, int STAGES, class Sums, class Index, class Lhs, class Rhs>
DEVICE void accumulate(Sums& sums, Region<Index> region, Index first, Index end, Lhs lhs, Rhs rhs) {
    using Lefts = Loader<typename Sums::Format, Sums::ROWS, DEPTH, Sums::THREADS, Lhs>;
    using Rights = Loader<typename Sums::Format, Sums::COLUMNS, DEPTH, Sums::THREADS, Rhs>;
    using Left = typename Lefts::Target;
    using Right = typename Rights::Target;
    const Lefts lefts{lhs};
    const Rights rights{rhs};
    const auto rows = lefts.lines(region.top);
    const auto columns = rights.lines(region.left);
    const auto load = [=](u32 stage, Index depth) {
        lefts.fill({stage}, rows, lefts.depths(depth));
        rights.fill({stage + Left::BYTES}, columns, rights.depths(depth));
    };
    Pipeline<Sums, STAGES, Left::BYTES + Right::BYTES, DEPTH, Index, decltype(load)>
        pipeline{shared_memory(), first, end, load};

    pipeline.start();
    sums.clear();
#pragma unroll 1
    while (pipeline.has_next()) {
        pipeline.advance([&](u32 stage) { sums.add(Left{stage}, Right{stage + Left::BYTES}); });
        sums.template wait<1>();
    }
    pipeline.finish(sums);
}

template <class Sums, int DEPTH, int STAGES, class Exit, class Index, class Lhs, class Rhs, class Finish>
DEVICE void contract(Region<Index> region, Index depth, Lhs lhs, Rhs rhs, Finish finish) {
    Sums sums(warp_number());
    accumulate<DEPTH, STAGES>(sums, region, Index(0), depth, lhs, rhs);
    Exit::drain(sums, region, finish);
}

// Leaves a block's sums over its part of the depth for the second pass.
template <class Exit, class Sums> DEVICE void store_part(Sums& sums, u64* partials) {
    Exit::scatter(sums, reinterpret_cast<f32*>(partials) + u64(blockIdx.x) * Exit::SIZE);
}

// Adds up all parts of some of a tile's lines, always in the same order, and finishes them.
template <class Exit, int PARTS, class Index, class Finish>
DEVICE void add_parts(Region<Index> region, Finish finish, const u64* partials) {
    const u32 part = blockIdx.x % PARTS;
    const f32* parts = reinterpret_cast<const f32*>(partials) + u64(blockIdx.x - part) * Exit::SIZE;
    const auto total = [=](u32 offset) {
        Pack<f32, Exit::PIECE> sum = {};
#pragma unroll 16
        for (int other = 0; other < PARTS; ++other) {
            const auto addend = load<Exit::PIECE>(parts + other * Exit::SIZE + offset);
#pragma unroll
            for (int i = 0; i < Exit::PIECE; ++i) sum[i] += addend[i];
        }
        return sum;
    };
    Exit::template gather<PARTS, 1>(region, part, total, finish);
}

// PARTS neighbouring blocks share a tile. In the first pass each sums over a part of the depth.
template <class Sums, int DEPTH, int STAGES, class Exit, int PARTS, class Index, class Lhs, class Rhs,
          class Finish>
DEVICE void contract_in_parts(Region<Index> region, Index depth, Lhs lhs, Rhs rhs, Finish finish,
                              u64* partials, int pass) {
    if (pass == 1) return add_parts<Exit, PARTS>(region, finish, partials);
    const Index share = (depth + PARTS * DEPTH - 1) / (PARTS * DEPTH) * DEPTH;
    const Index first = Index(blockIdx.x % PARTS) * share;
    Sums sums(warp_number());
    accumulate<DEPTH, STAGES>(sums, region, first, op::min<Index>(first + share, depth), lhs, rhs);
    store_part<Exit>(sums, partials);
}
