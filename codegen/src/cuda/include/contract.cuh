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

// PARTS neighbouring blocks share a tile. In the first pass each sums over a part of the depth. In the
// second each adds up all parts of some of the lines, always in the same order.
template <class Sums, int DEPTH, int STAGES, class Exit, int PARTS, class Index, class Lhs, class Rhs,
          class Finish>
DEVICE void contract_in_parts(Region<Index> region, Index depth, Lhs lhs, Rhs rhs, Finish finish,
                              u64* partials, int pass) {
    const u32 part = blockIdx.x % PARTS;
    f32* const parts = reinterpret_cast<f32*>(partials) + u64(blockIdx.x - part) * Exit::SIZE;
    if (pass == 0) {
        const Index share = (depth + PARTS * DEPTH - 1) / (PARTS * DEPTH) * DEPTH;
        const Index first = Index(part) * share;
        Sums sums(warp_number());
        accumulate<DEPTH, STAGES>(sums, region, first, op::min<Index>(first + share, depth), lhs, rhs);
        Exit::scatter(sums, [=](u32 offset, auto pack) { store(parts + part * Exit::SIZE + offset, pack); });
        return;
    }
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
