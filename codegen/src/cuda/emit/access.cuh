// Index arithmetic, and vector loads and stores.

template <class T, int WIDTH> struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Pack {
    T items[WIDTH];
    DEVICE T& operator[](int lane) { return items[lane]; }
    DEVICE const T& operator[](int lane) const { return items[lane]; }
};

// Elements that are kept in whole registers, as they came from memory. No instruction touches them
// before their first use, so a thread does not wait for one load before it issues the next.
template <class T, int WIDTH, bool IS_PACKED = (sizeof(T) < 4 && sizeof(T) * WIDTH >= 4)> struct Fetched {
    Pack<T, WIDTH> pack;
    DEVICE void fetch(const T* source) { pack = *reinterpret_cast<const Pack<T, WIDTH>*>(source); }
    DEVICE T operator[](int lane) const { return pack[lane]; }
};

// Small elements are loaded as words, or the compiler may load them one by one.
template <class T, int WIDTH> struct Fetched<T, WIDTH, true> {
    static constexpr int PER_WORD = 4 / sizeof(T);
    Pack<u32, WIDTH / PER_WORD> words;
    DEVICE void fetch(const T* source) { words = *reinterpret_cast<const decltype(words)*>(source); }
    DEVICE T operator[](int lane) const {
        Pack<T, PER_WORD> parts = bit_cast<Pack<T, PER_WORD>>(words[lane / PER_WORD]);
        if constexpr (is_same<T, f16>) {
            // Spelt like this, it costs no instruction: a conversion can read either half of a register.
            asm("mov.b32 {%0, %1}, %2;" : "=h"(parts[0].bits), "=h"(parts[1].bits) : "r"(words[lane / 2]));
        }
        return parts[lane % PER_WORD];
    }
};

// Zeros where `guard` is false.
template <int WIDTH, class T> DEVICE Fetched<T, WIDTH> fetch(const T* source, bool guard = true) {
    Fetched<T, WIDTH> fetched = {};
    if (guard) fetched.fetch(source);
    return fetched;
}

template <int WIDTH, class T> DEVICE Pack<T, WIDTH> load(const T* source, bool guard = true) {
    return bit_cast<Pack<T, WIDTH>>(fetch<WIDTH>(source, guard));
}

template <int WIDTH, class T> DEVICE void store(T* target, Pack<T, WIDTH> pack) {
    *reinterpret_cast<Pack<T, WIDTH>*>(target) = pack;
}

// Starts to bring a line of memory into L2.
DEVICE void prefetch(const void* source) { asm volatile("prefetch.global.L2 [%0];" :: "l"(source)); }

template <class T, int WIDTH> DEVICE Pack<T, WIDTH> splat(T value) {
    Pack<T, WIDTH> pack;
#pragma unroll
    for (T& item : pack.items) item = value;
    return pack;
}

template <class T, int WIDTH> DEVICE Pack<T, WIDTH> narrow_all(Pack<f32, WIDTH> wide) {
    Pack<T, WIDTH> pack;
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) pack[lane] = narrow<T>(wide[lane]);
    return pack;
}

// Returns `position % extent`, the index along the fastest axis, and leaves the quotient in `position`.
template <class Index, class Extent> DEVICE Index divmod(Index& position, Extent extent) {
    const Index whole = position;
    position = Bits<Index>(whole) / Bits<Index>(extent);
    return whole - position * Index(extent);
}

// A size that is known only at run time, with its reciprocal in fixed point. Dividing by 0 gives 0.
template <class Index> struct Divisor {
    Bits<Index> size, reciprocal;

    DEVICE explicit Divisor(Index divisor) : size(divisor ? divisor : -1), reciprocal(~Bits<Index>(0) / size) {}

    // The reciprocal is rounded down, so the estimate falls short by at most 1.
    DEVICE Index quotient(Bits<Index> dividend) const {
        Bits<Index> estimate;
        if constexpr (sizeof(Index) == 8) estimate = __umul64hi(dividend, reciprocal);
        else estimate = __umulhi(dividend, reciprocal);
        return estimate + (dividend - estimate * size >= size);
    }
};

template <class Index> DEVICE Index divmod(Index& position, Divisor<Index> extent) {
    const Index whole = position;
    position = extent.quotient(whole);
    return whole - position * extent.size;
}

template <class Index> DEVICE Index quotient(Index index, Index size) { return size == 0 ? 0 : index / size; }

template <class Index> DEVICE bool within(Index index, Index size) {
    return Bits<Index>(index) < Bits<Index>(size > 0 ? size : 0);
}

// An index from the user's data. One that is out of range gives 0, and is left in `bad_indices` under the
// number of its site. The flag ends as the complement of the lowest site that failed.
template <class Index>
DEVICE Index lookup(i64 position, Index size, bool guard, u32* failed, i64* bad_indices, i32 site) {
    const i64 from_start = position < 0 ? position + size : position;
    if (within<i64>(from_start, size)) return Index(from_start);
    if (guard) bad_indices[site] = position, atomicMax(failed, ~u32(site));
    return 0;
}

struct Spot { int along, across; };

// A thread's vector in a square of points. A warp takes 32 points from each of WIDTH lines, which lie
// in 32 different banks of an array with an odd pitch, whichever way round that holds the square.
template <int BLOCK, int SIDE, int WIDTH> DEVICE Spot spot_in_tile(int item) {
    constexpr int PATCHES = SIDE / 32, VECTORS = 32 / WIDTH;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first_line = (item * (BLOCK / 32 / PATCHES) + warp / PATCHES) * WIDTH;
    return {warp % PATCHES * 32 + lane % VECTORS * WIDTH, first_line + lane / VECTORS};
}
