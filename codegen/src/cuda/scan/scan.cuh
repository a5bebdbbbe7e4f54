// Scan and top-k of a row. `read(point)` gives an element, and `write(point, result)` stores one.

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

// An unsigned integer that sorts as `value` does, with the two zeros equal and NaN above all.
template <class T> DEVICE Bits<T> sort_key(T value) {
    constexpr Bits<T> SIGN = Bits<T>(1) << (8 * sizeof(Bits<T>) - 1);
    if constexpr (is_float<T>) {
        const Bits<T> bits = bit_cast<Bits<T>>(value);
        return value != value ? ~Bits<T>(0) : value < 0 ? ~bits : bits | SIGN;
    } else {
        return is_signed<T> ? Bits<T>(value) ^ SIGN : Bits<T>(value);
    }
}

// Each round finds the best of the elements that come after the last round's winner.
template <class Group, bool LARGEST, class Index, class Read, class Write>
DEVICE void top_k(Index length, Index count, Read read, Write write) {
    using Key = decltype(sort_key(read(length)));
    Key last_key = ~Key(0);
    Index last_point = -1;
    for (Index rank = 0; rank < count; ++rank) {
        Key best_key = 0;
        Index best_point = length;
        for (Index point = Group::member(); point < length; point += Group::SIZE) {
            const Key key = sort_key(read(point)) ^ (LARGEST ? Key(0) : ~Key(0));
            const bool remains = key < last_key || (key == last_key && point > last_point);
            if (remains && (key > best_key || best_point == length)) {
                best_key = key;
                best_point = point;
            }
        }
        last_key = Group::template reduce<op::max<Key>>(best_key);
        last_point = Group::template reduce<op::min<Index>>(best_key == last_key ? best_point : length);
        if (Group::member() == 0) write(rank, i64(last_point));
    }
}
