// The scan (prefix sum) of a row. `read(point)` gives an element, and `write(point, result)` stores one.

// A Kogge-Stone scan within each warp. The group is one thread, one warp or the whole block.
template <class Group, class Index, class Read, class Write>
DEVICE void cumulative_sum(Index length, Read read, Write write) {
    using T = decltype(read(length));
    constexpr int LANES = Group::SIZE < 32 ? Group::SIZE : 32, WARPS = Group::SIZE / LANES;
    const int lane = Group::member() % LANES, warp = Group::member() / LANES;
    T total = 0;
    for (Index start = 0; start < length; start += Group::SIZE) {
        const Index point = start + Group::member();
        T sum = point < length ? read(point) : T(0);
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2) {
            const T earlier = T(__shfl_up_sync(WHOLE_WARP, +sum, distance));
            if (lane >= distance) sum = op::add(earlier, sum);
        }
        T before = total;
        if constexpr (WARPS > 1) {
            __shared__ T warp_sums[WARPS];
            if (lane == LANES - 1) warp_sums[warp] = sum;
            __syncthreads();
#pragma unroll
            for (int other = 0; other < WARPS; ++other) {
                if (other == warp) before = total;
                total = op::add(total, warp_sums[other]);
            }
            __syncthreads();
        } else {
            total = op::add(total, LANES > 1 ? T(__shfl_sync(WHOLE_WARP, +sum, LANES - 1)) : sum);
        }
        if (point < length) write(point, op::add(before, sum));
    }
}
