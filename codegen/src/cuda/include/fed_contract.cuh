// A matmul or conv whose operands the copy engine brings. A block stays for many tiles, and its feeders
// run ahead into the next. With two crews, one multiplies its tile while the other finishes its own.

// One tile's work. `lhs(slice, full, step)` and `rhs` start to fill a slice, and `foresee(row, column)`
// starts to bring into L2 what `finish` will read there.
template <class Index, class Lhs, class Rhs, class Foresee, class Finish> struct Product {
    Region<Index> region;
    Lhs lhs;
    Rhs rhs;
    Foresee foresee;
    Finish finish;
};

template <class Index, class... Part> DEVICE auto make_product(Region<Index> region, Part... parts) {
    return Product<Index, Part...>{region, parts...};
}

// `Exit` is the outlet of a whole tile, and a warp's has WIDTH columns. PARTS is as in `contract_in_parts`.
template <class Sums, class Left, class Right, int STAGES, int CREWS, class Exit, int WIDTH, int PARTS>
struct FedContract {
    using Stages = Ring<STAGES, Left::BYTES + Right::BYTES>;
    using Drain = WarpOutlet<Sums, Exit, WIDTH>;
    static constexpr int CREW = Sums::THREADS / 32, OUTLET_BYTES = PARTS > 1 ? 0 : CREWS * CREW * Drain::BYTES;
    static_assert(CREWS <= 2);

    // `product_of(tile)` gives a `Product`, which takes `steps`.
    template <bool RHS_IS_CONSTANT, class Index, class ProductOf>
    static DEVICE void run(Index tiles, Index steps, const TensorMap* lhs_map, const TensorMap* rhs_map,
                           ProductOf product_of, u64* partials = nullptr, int pass = 0) {
        if (pass == 1) {
            begin_kernel();
            const auto product = product_of(Index(blockIdx.x / PARTS));
            if (threadIdx.x < Sums::THREADS) add_parts<Exit, PARTS>(product.region, product.finish, partials);
            return;
        }
        const Index share = (steps + PARTS - 1) / PARTS, first = Index(blockIdx.x % PARTS) * share;
        const Index end = op::min<Index>(first + share, steps);
        // Unsigned, these cannot overflow on the step past the last tile.
        const u32 first_tile = blockIdx.x / PARTS, stride = gridDim.x / PARTS;

        const u32 outlets = shared_memory() + Stages::BYTES;
        Stages ring{shared_memory(), outlets + OUTLET_BYTES};
        // A crew's barrier tells it that the other has taken the last stage of the tile before its own.
        const auto turn = [=](u32 crew) { return Barrier{ring.barriers + Stages::BARRIER_BYTES + 8 * crew}; };
        const auto init = [&] {
            ring.init(2, CREW);
            if (CREWS > 1) turn(0).init(CREW), turn(1).init(CREW);
        };

        const auto feed = [&](u32 feeder) {
            if (feeder > 1) return;
            prefetch_map(feeder == 0 ? lhs_map : rhs_map);
            if (feeder == 0 || !RHS_IS_CONSTANT) wait_for_earlier_kernels();
            for (u32 tile = first_tile; tile < tiles; tile += stride) {
                const auto product = product_of(Index(tile));
#pragma unroll 1
                for (Index step = first; step < end; ++step) {
                    if (feeder == 0) ring.template fill<Left>(0, product.lhs, step);
                    else ring.template fill<Right>(Left::BYTES, product.rhs, step);
                }
            }
        };

        const auto compute = [&](u32 warp) {
            const u32 crew = warp / CREW;
            ring.skip(crew * steps);
            u32 lap = crew ^ 1;
#pragma unroll 1
            for (u32 tile = first_tile + crew * stride; tile < tiles; tile += CREWS * stride, lap ^= 1) {
                const auto product = product_of(Index(tile));
                if (PARTS == 1) foresee(product.region, product.foresee);
                Sums sums(warp % CREW);
                sums.clear();
                if (CREWS > 1) turn(crew).wait(lap);
                typename Stages::Held held = {};
#pragma unroll 1
                for (Index step = first; step < end; ++step) {
                    const Barrier last = held.done;
                    held = ring.take();
                    sums.add(Left{held.stage}, Right{held.stage + Left::BYTES});
                    sums.template wait<1>();
                    if (step > first) last.arrive();
                }
                if (CREWS > 1) turn(crew ^ 1).arrive(), ring.skip(steps);
                sums.template wait<0>();
                if (end > first) held.done.arrive();
                if (PARTS > 1) store_part<Exit>(sums, partials);
                else Drain::drain(sums, outlets + warp * Drain::BYTES, product.region, product.finish);
            }
        };
        Roles<CREWS * CREW>::play(init, feed, compute);
    }

    // Visits a point in each 128 bytes of a tile of `f32`.
    template <class Index, class Foresee> static DEVICE void foresee(Region<Index> region, Foresee visit) {
        constexpr int ACROSS = Sums::COLUMNS / 32;
#pragma unroll 1
        for (u32 point = threadIdx.x % Sums::THREADS; point < Sums::ROWS * ACROSS; point += Sums::THREADS) {
            const Index row = region.top + point / ACROSS, column = region.left + point % ACROSS * 32;
            if (row < region.rows && column < region.columns) visit(row, column);
        }
    }
};
