// Top-k that reads each element once: bitonic top-k in shared memory, after Shanbhag, Pirk and Madden, and for
// long rows a second pass that merges chunks by rank. `read(point)` gives an element, and
// `write(rank, point)` stores a result.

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

// An element's key, and its place in its chunk. Of equal keys the earlier is the better.
template <class Key> struct alignas(2 * sizeof(Key)) Ranked {
    Key key, place;
    DEVICE bool beats(Ranked other) const {
        return key > other.key || (key == other.key && place < other.place);
    }
};

// The best elements of a chunk of a row, found by a group of threads that hold ITEMS elements each.
template <class Group, int ITEMS, bool LARGEST, class Key> struct BitonicTopK {
    static constexpr int CHUNK = ITEMS * Group::SIZE;

    static DEVICE Ranked<Key>& at(u32 place) {
        __shared__ Ranked<Key> entries[Group::ROWS * CHUNK];
        const u32 row = Group::row_in_block();
        return entries[Group::IS_STRIDED ? place * Group::ROWS + row : row * CHUNK + place];
    }

    // Leaves the best `count` of the chunk that starts at `first` in its first places, in order. It sorts runs
    // of that length, and then halves their number by keeping the better half of each pair of runs.
    template <class Index, class Read>
    static DEVICE void select(Index first, Index end, Index count, Read read) {
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            const u32 place = item * Group::SIZE + Group::thread();
            const Index point = first + Index(place);
            // Padding has the worst key and comes last, so it loses to every element.
            at(place) = {point < end ? sort_key(read(point)) ^ (LARGEST ? Key(0) : ~Key(0)) : Key(0), place};
        }
        __syncthreads();
        u32 run = 1;
        for (; run < CHUNK && Index(run) < count; run *= 2) {
            exchange(CHUNK, run, 2 * run - 1);
            sort_bitonic(CHUNK, run);
        }
        for (u32 live = CHUNK / 2; live >= run; live /= 2) {
            for (u32 place = Group::thread(); place < live; place += Group::SIZE) {
                const Ranked<Key> rival = at(live + (place ^ (run - 1)));
                if (rival.beats(at(place))) at(place) = rival;
            }
            __syncthreads();
            sort_bitonic(live, run);
        }
    }

    // Sorts each bitonic run among the first `live` places.
    static DEVICE void sort_bitonic(u32 live, u32 run) {
        for (u32 distance = run / 2; distance > 0; distance /= 2) exchange(live, distance, distance);
    }

    // Orders each place that lacks `bit` with the place that differs from it by `mask`.
    static DEVICE void exchange(u32 live, u32 bit, u32 mask) {
        for (u32 pair = Group::thread(); pair < live / 2; pair += Group::SIZE) {
            const u32 low = pair + (pair & ~(bit - 1)), high = low ^ mask;
            const Ranked<Key> a = at(low), b = at(high);
            if (b.beats(a)) at(low) = b, at(high) = a;
        }
        __syncthreads();
    }
};

// The top-k of a row that fits in one chunk.
template <class Group, int ITEMS, bool LARGEST, class Index, class Read, class Write>
DEVICE void top_k(Index length, Index count, Read read, Write write) {
    using Best = BitonicTopK<Group, ITEMS, LARGEST, decltype(sort_key(read(length)))>;
    Best::select(Index(0), length, count, read);
    for (Index rank = Group::thread(); rank < count; rank += Group::SIZE) write(rank, i64(Best::at(rank).place));
}

// How many entries of a sorted list have a key above `key`, or equal to it if they win ties.
template <class Key> DEVICE u32 count_ahead(const Ranked<Key>* list, u32 length, Key key, bool win_ties) {
    u32 low = 0, high = length;
    while (low < high) {
        const u32 middle = (low + high) / 2;
        if (list[middle].key > key || (win_ties && list[middle].key == key)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// The top-k of a long row, with a block for each chunk. The first pass leaves a sorted list of each chunk's best
// in scratch memory. In the second, an entry's rank is its place in its own list plus the entries that beat it
// in each other list.
template <class Group, int ITEMS, bool LARGEST, class Index, class Read, class Write>
DEVICE void chunked_top_k(Index chunk, Index length, Index count, Read read, Write write, u64* partials,
                          int pass) {
    using Key = decltype(sort_key(read(length)));
    using Best = BitonicTopK<Group, ITEMS, LARGEST, Key>;
    const Index chunks = (length - 1) / Best::CHUNK + 1, pitch = op::min<Index>(count, Best::CHUNK);
    Ranked<Key>* const lists = reinterpret_cast<Ranked<Key>*>(partials) + u64(blockIdx.x - chunk) * pitch;
    const auto list_length = [=](Index chunk) {
        return u32(op::min<Index>(pitch, length - chunk * Best::CHUNK));
    };
    Ranked<Key>* const own = lists + chunk * pitch;
    const u32 entries = list_length(chunk);
    if (pass == 0) {
        Best::select(chunk * Best::CHUNK, length, count, read);
        for (u32 place = threadIdx.x; place < entries; place += Group::SIZE) own[place] = Best::at(place);
        return;
    }

    // Several lanes share an entry, and each searches lists of its own.
    u32 lanes = 1;
    while (lanes < 32 && Index(lanes) < chunks - 1) lanes *= 2;
    for (u32 first = 0; first < entries; first += Group::SIZE / lanes) {
        const u32 place = first + threadIdx.x / lanes;
        const Ranked<Key> entry = own[op::min(place, entries - 1)];
        Index rank = place < entries ? Index(place) : count;
        for (Index searched = 0; searched < chunks - 1; searched += lanes) {
            // Later entries of the list rank lower still.
            if (!__any_sync(WHOLE_WARP, rank < count)) return;
            // Nearest lists first and on both sides, which soon rules an entry out even if the row is sorted.
            const Index nth = searched + Index(threadIdx.x % lanes);
            const Index other = (chunk + (nth % 2 ? chunks - 1 - nth / 2 : 1 + nth / 2)) % chunks;
            u32 ahead = 0;
            if (nth < chunks - 1 && rank < count) {
                ahead = count_ahead(lists + other * pitch, list_length(other), entry.key, other < chunk);
            }
            for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
                ahead += __shfl_xor_sync(WHOLE_WARP, ahead, distance);
            }
            rank += ahead;
        }
        if (rank < count && threadIdx.x % lanes == 0) write(rank, i64(chunk) * Best::CHUNK + entry.place);
    }
}
