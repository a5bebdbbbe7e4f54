// Brings the operands of a product into shared memory, a slice at a time.

// What a line, or a depth, contributes to finding an element. The element is at the sum of the two
// offsets, and the sums of the slides are its positions in a conv's windows. Where either place does
// not exist, or a position is in the padding, the element is zero and is never read.
template <class Index, int WINDOWS> struct Place {
    bool exists;
    Index offset;
    Index slides[WINDOWS ? WINDOWS : 1];
};

enum class Fetch {
    // Neighbouring threads read neighbouring elements of a line,
    AlongDepth,
    // or the same element of neighbouring lines,
    AcrossLines,
    // or runs of neighbouring lines, which stay transposed in shared memory.
    Transposed,
};

// `line` and `depth` each give the `Place` of a position. One instruction can read GRAIN elements.
template <Fetch FETCH_, int GRAIN_, int WINDOWS_, class T, class Lines, class Depths, class Index>
struct Operand {
    static constexpr Fetch FETCH = FETCH_;
    static constexpr int GRAIN = GRAIN_, WINDOWS = WINDOWS_;
    using Element = T;

    const T* base;
    Lines line;
    Depths depth;
    Index window_sizes[WINDOWS ? WINDOWS : 1];
};

template <Fetch FETCH, int GRAIN, class Index, class T, class Lines, class Depths, class... Size>
DEVICE auto make_operand(const T* base, Lines line, Depths depth, Size... window_sizes) {
    return Operand<FETCH, GRAIN, sizeof...(Size), T, Lines, Depths, Index>{
        base, line, depth, {Index(window_sizes)...}};
}

// A line's place, with its offset added to the operand's base.
template <class At, class T> struct Line {
    At place;
    const T* start;
};

template <class T, int COUNT> struct Array {
    T items[COUNT];
    DEVICE T& operator[](int i) { return items[i]; }
};

// Fills slices of an operand. Each thread keeps to one chunk of each panel, in a few rows. Its lines
// and its depths are located apart, so that those that stay the same from slice to slice are located once.
template <class Format, int LINES, int DEPTH, int THREADS, class Source> struct Loader {
    static constexpr bool TRANSPOSED = Source::FETCH == Fetch::Transposed;
    using Target = Slice<Format, LINES, DEPTH, TRANSPOSED>;
    static constexpr int CHUNK = Target::CHUNK, CHUNKS = Target::CHUNKS, GRAIN = Source::GRAIN;
    static constexpr int SPACING = THREADS / CHUNKS < Target::ROWS ? THREADS / CHUNKS : Target::ROWS;
    static constexpr int ROWS = Target::ROWS / SPACING, GRAINS = CHUNK / GRAIN;
    static_assert(Target::ROWS % SPACING == 0);
    using Stored = typename Source::Element;
    // Whole chunks are contiguous, aligned and in the right format, which for `tf32` is `f32`, so they
    // are copied asynchronously.
    static constexpr bool COPIES = GRAINS == 1 && (is_same<Stored, Format> || sizeof(Stored) == 4);

    Source source;
    // Where this thread's first chunk is in a slice.
    u32 own = opaque(Target::offset(row(), chunk()));

    static constexpr bool ACROSS = Source::FETCH == Fetch::AcrossLines;
    static DEVICE u32 row() { return ACROSS ? threadIdx.x % SPACING : threadIdx.x / CHUNKS; }
    static DEVICE u32 chunk() { return ACROSS ? threadIdx.x / SPACING : threadIdx.x % CHUNKS; }

    // The places of this thread's rows, or of its grains along a row.
    template <bool OF_ROWS, class Locate, class Index> static DEVICE auto places(Locate locate, Index first) {
        constexpr int COUNT = OF_ROWS ? ROWS : Target::PANELS * GRAINS;
        first += OF_ROWS ? row() : chunk() * CHUNK;
        Array<decltype(locate(first)), COUNT> places;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            places.items[i] =
                locate(first + (OF_ROWS ? i * SPACING : i / GRAINS * CHUNKS * CHUNK + i % GRAINS * GRAIN));
        }
        return places;
    }

    template <class Index> DEVICE auto lines(Index first) const {
        const auto locate = [&](Index position) {
            const auto place = source.line(position);
            const Stored* start = source.base + place.offset;
            return Line<decltype(source.line(position)), Stored>{place, COPIES ? opaque(start) : start};
        };
        return places<!TRANSPOSED>(locate, first);
    }

    template <class Index> DEVICE auto depths(Index first) const {
        return places<TRANSPOSED>(source.depth, first);
    }

    template <class At> DEVICE bool is_present(const At& line, const At& depth) const {
        bool present = line.exists & depth.exists;
#pragma unroll
        for (int i = 0; i < Source::WINDOWS; ++i) {
            present &= within(line.slides[i] + depth.slides[i], source.window_sizes[i]);
        }
        return present;
    }

    template <class Lines, class Depths>
    DEVICE void fill(Target slice, const Lines& lines, const Depths& depths) const {
        if (SPACING * CHUNKS < THREADS && threadIdx.x >= SPACING * CHUNKS) return;
#pragma unroll
        for (int item = 0; item < ROWS * Target::PANELS; ++item) {
            const int i = item / Target::PANELS, panel = item % Target::PANELS;
            const u32 target = slice.at(own, i * SPACING, panel * CHUNKS);
            Pack<Format, CHUNK> pack;
#pragma unroll
            for (int grain = 0; grain < GRAINS; ++grain) {
                const int j = panel * GRAINS + grain;
                const auto& line = lines.items[TRANSPOSED ? j : i];
                const auto& depth = depths.items[TRANSPOSED ? i : j];
                const bool present = is_present(line.place, depth);
                if constexpr (COPIES) {
                    start_copy(target, line.start + depth.offset, present);
                } else {
                    const auto read = load<GRAIN>(line.start + depth.offset, present);
#pragma unroll
                    for (int k = 0; k < GRAIN; ++k) pack[grain * GRAIN + k] = convert(read[k]);
                }
            }
            if constexpr (!COPIES) store_shared(target, pack);
        }
    }

    template <class T> static DEVICE Format convert(T element) {
        if constexpr (is_same<T, Format>) return element;
        else return narrow<Format>(widen(element));
    }
};
