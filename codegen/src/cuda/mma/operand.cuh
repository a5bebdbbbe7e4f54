// Loads tiles of a GEMM operand into shared memory, with `cp.async` or through registers.

// What an M or N index, or a K index, contributes to an element's address. The element is at the sum of the
// two offsets, and the sums of the `input_coords` are its position in a conv's input. If either index is out of
// bounds, or a position is in the padding, the element is zero and is never read.
template <class Index, int WINDOWS> struct Coordinate {
    bool exists;
    Index offset;
    Index input_coords[WINDOWS ? WINDOWS : 1];
};

enum class Fetch {
    // Adjacent threads read adjacent elements along K,
    AlongK,
    // or along M or N,
    AlongMN,
    // or vectors along M or N, which stay MN-major in shared memory.
    Transposed,
};

// `along_mn` and `along_k` each give the `Coordinate` of an index. One instruction can read VECTOR elements.
// The `base` is a pointer, or an `Encoded`.
template <Fetch FETCH_, int VECTOR_, int WINDOWS_, class Pointer_, class MN, class K, class Index>
struct Operand {
    static constexpr Fetch FETCH = FETCH_;
    static constexpr int VECTOR = VECTOR_, WINDOWS = WINDOWS_;
    using Pointer = Pointer_;

    Pointer base;
    MN along_mn;
    K along_k;
    Index window_sizes[WINDOWS ? WINDOWS : 1];
};

template <Fetch FETCH, int VECTOR, class Index, class Pointer, class MN, class K, class... Size>
DEVICE auto make_operand(Pointer base, MN along_mn, K along_k, Size... window_sizes) {
    return Operand<FETCH, VECTOR, sizeof...(Size), Pointer, MN, K, Index>{
        base, along_mn, along_k, {Index(window_sizes)...}};
}

// An M or N coordinate, with its offset added to the operand's base.
template <class At, class Pointer> struct RowStart {
    At coordinate;
    Pointer start;
};

// Whether what a pointer points at has the bits of a `Format`, which for `tf32` are those of `f32`.
template <class Format, class Pointer> constexpr bool holds = false;
template <class Format, class T>
constexpr bool holds<Format, const T*> = is_same<T, Format> || (sizeof(T) == sizeof(Format) && sizeof(T) != 2);

template <class T, int COUNT> struct Array {
    T items[COUNT];
    DEVICE T& operator[](int i) { return items[i]; }
};

// Fills tiles of an operand. Each thread keeps to one 16-byte chunk of each panel, in a few rows. Its M or N
// coordinates are computed apart from its K coordinates, so that those that stay fixed are computed once.
// If it ROUNDS, elements are rounded to TensorFloat-32 on their way.
template <class Format, int TILE_MN, int TILE_K, int THREADS, class Source, bool ROUNDS = false> struct Loader {
    static constexpr bool TRANSPOSED = Source::FETCH == Fetch::Transposed;
    using Target = SmemTile<Format, TILE_MN, TILE_K, TRANSPOSED>;
    static constexpr int CHUNK = Target::CHUNK, CHUNKS = Target::CHUNKS, VECTOR = Source::VECTOR;
    static constexpr int SPACING = THREADS / CHUNKS < Target::ROWS ? THREADS / CHUNKS : Target::ROWS;
    static constexpr int ROWS = Target::ROWS / SPACING, VECTORS = CHUNK / VECTOR;
    static_assert(Target::ROWS % SPACING == 0);
    using Pointer = typename Source::Pointer;
    // Whole chunks are contiguous, aligned and in the right format, so they are copied asynchronously where the GPU can.
    static constexpr bool IS_VERBATIM = VECTORS == 1 && holds<Format, Pointer> && !ROUNDS;
    static constexpr bool COPIES = IS_VERBATIM && HAS_CP_ASYNC;
    // A chunk on its way through registers, and all of a thread's chunks.
    static constexpr int ITEMS = ROWS * Target::PANELS;
    using Chunk = Array<decltype(fetch<VECTOR>(Pointer{}, true)), VECTORS>;
    using Loaded = Array<Chunk, ITEMS>;

    Source source;
    // The offset of this thread's first chunk in a tile.
    u32 own = opaque(Target::offset(row(), chunk()));

    static constexpr bool ACROSS = Source::FETCH == Fetch::AlongMN;
    static DEVICE u32 row() { return ACROSS ? threadIdx.x % SPACING : threadIdx.x / CHUNKS; }
    static DEVICE u32 chunk() { return ACROSS ? threadIdx.x / SPACING : threadIdx.x % CHUNKS; }

    // The coordinates of this thread's rows, or of its vectors along a row.
    template <bool OF_ROWS, class Locate, class Index>
    static DEVICE auto coordinates(Locate locate, Index first) {
        constexpr int COUNT = OF_ROWS ? ROWS : Target::PANELS * VECTORS;
        first += OF_ROWS ? row() : chunk() * CHUNK;
        Array<decltype(locate(first)), COUNT> coordinates;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            coordinates.items[i] =
                locate(first + (OF_ROWS ? i * SPACING : i / VECTORS * CHUNKS * CHUNK + i % VECTORS * VECTOR));
        }
        return coordinates;
    }

    template <class Index> DEVICE auto mn_coordinates(Index first) const {
        const auto locate = [&](Index position) {
            const auto coordinate = source.along_mn(position);
            Pointer start = source.base + coordinate.offset;
            if constexpr (IS_VERBATIM) start = opaque(start);
            return RowStart<decltype(source.along_mn(position)), Pointer>{coordinate, start};
        };
        return coordinates<!TRANSPOSED>(locate, first);
    }

    template <class Index> DEVICE auto k_coordinates(Index first) const {
        return coordinates<TRANSPOSED>(source.along_k, first);
    }

    template <class At> DEVICE bool is_present(const At& along_mn, const At& along_k) const {
        bool present = along_mn.exists & along_k.exists;
#pragma unroll
        for (int i = 0; i < Source::WINDOWS; ++i) {
            present &= within(along_mn.input_coords[i] + along_k.input_coords[i], source.window_sizes[i]);
        }
        return present;
    }

    // Issues the loads of a tile. Unless it COPIES, the tile is filled only by a `store` of the result.
    template <class MN, class K> DEVICE Loaded load(Target smem_tile, const MN& mn, const K& k) const {
        Loaded loaded = {};
        for_each_item([&](int item) { loaded[item] = load_chunk(smem_tile, mn, k, item); });
        return loaded;
    }

    DEVICE void store(Target smem_tile, Loaded loaded) const {
        for_each_item([&](int item) { store_chunk(smem_tile, loaded[item], item); });
    }

    // Loads and stores a chunk at a time, which takes fewer registers.
    template <class MN, class K> DEVICE void fill(Target smem_tile, const MN& mn, const K& k) const {
        for_each_item([&](int item) { store_chunk(smem_tile, load_chunk(smem_tile, mn, k, item), item); });
    }

    template <class Visit> static DEVICE void for_each_item(Visit visit) {
        if (SPACING * CHUNKS < THREADS && threadIdx.x >= SPACING * CHUNKS) return;
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) visit(item);
    }

    DEVICE u32 address(Target smem_tile, int item) const {
        return smem_tile.at(own, item / Target::PANELS * SPACING, item % Target::PANELS * CHUNKS);
    }

    template <class MN, class K>
    DEVICE Chunk load_chunk(Target smem_tile, const MN& mn, const K& k, int item) const {
        Chunk chunk = {};
#pragma unroll
        for (int vector = 0; vector < VECTORS; ++vector) {
            const int i = item / Target::PANELS, j = item % Target::PANELS * VECTORS + vector;
            const auto& along_mn = mn.items[TRANSPOSED ? j : i];
            const auto& along_k = k.items[TRANSPOSED ? i : j];
            const bool present = is_present(along_mn.coordinate, along_k);
            if constexpr (COPIES) cp_async(address(smem_tile, item), along_mn.start + along_k.offset, present);
            else chunk[vector] = fetch<VECTOR>(along_mn.start + along_k.offset, present);
        }
        return chunk;
    }

    DEVICE void store_chunk(Target smem_tile, Chunk chunk, int item) const {
        if constexpr (!IS_VERBATIM) {
            Pack<Format, CHUNK> pack;
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) pack[i] = convert(chunk[i / VECTOR][i % VECTOR]);
            store_shared(address(smem_tile, item), pack);
        } else if constexpr (!COPIES) {
            store_shared(address(smem_tile, item), bit_cast<Pack<u32, 4>>(chunk));
        }
    }

    template <class T> static DEVICE Format convert(T element) {
        if constexpr (ROUNDS) return {__uint_as_float(round_to_tf32(widen(element)))};
        else if constexpr (is_same<T, Format>) return element;
        else if constexpr (is_same<Format, int8>) return Format(element);
        else return narrow<Format>(widen(element));
    }
};
