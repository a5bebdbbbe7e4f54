// Indices, and accesses to several neighbouring elements at once.

template <class T, int WIDTH> struct alignas(sizeof(T) * WIDTH) Pack {
    T items[WIDTH];
    DEVICE T& operator[](int lane) { return items[lane]; }
    DEVICE const T& operator[](int lane) const { return items[lane]; }
};

template <int WIDTH, class T> DEVICE Pack<T, WIDTH> load(const T* source) {
    return *reinterpret_cast<const Pack<T, WIDTH>*>(source);
}

// Zeros where `guard` is false.
template <int WIDTH, class T> DEVICE Pack<T, WIDTH> load(const T* source, bool guard) {
    Pack<T, WIDTH> pack = {};
    if (guard) pack = load<WIDTH>(source);
    return pack;
}

template <int WIDTH, class T> DEVICE void store(T* target, Pack<T, WIDTH> pack) {
    *reinterpret_cast<Pack<T, WIDTH>*>(target) = pack;
}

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

// Takes the fastest axis off a position in a box, and leaves the position along the other axes.
template <class Index, class Extent> DEVICE Index peel(Index& position, Extent extent) {
    const Index whole = position;
    position = Bits<Index>(whole) / Bits<Index>(extent);
    return whole - position * Index(extent);
}

template <class Index> DEVICE Index quotient(Index index, Index size) { return size == 0 ? 0 : index / size; }

template <class Index> DEVICE bool within(Index index, Index size) {
    return Bits<Index>(index) < Bits<Index>(size > 0 ? size : 0);
}

// An index from the user's data. One that is out of range raises `failed` and gives 0.
template <class Index> DEVICE Index lookup(i64 position, Index size, bool guard, u32* failed) {
    if (position < 0) position += size;
    if (within<i64>(position, size)) return Index(position);
    if (guard) *failed = 1;
    return 0;
}
