// Brings the operands of a product into shared memory, a slice at a time.
//
// An operand is a set of lines (the left one's rows, or the right one's columns) that run along the
// depth. A kernel describes it as a function: `operand(line)(depth)` is an `Element`.

// An element that is not `present`, such as one in a conv's padding, is zero and is never read.
template <class T> struct Element {
    const T* address;
    bool present;
};

// The part of an axis that a block works on starts at `first`. The whole axis ends at `end`.
template <class Index> struct Span { Index first, end; };

// Takes the fastest axis off the number of a block, in a grid of tiles that are SIDE long.
template <int SIDE, class Index> DEVICE Span<Index> take_span(Index& block, Index end) {
    return {peel(block, op::max<Index>((end + SIDE - 1) / SIDE, 1)) * SIDE, end};
}

// 64 bytes of each of LINES lines, as four chunks. The chunks of a line are permuted, so that the
// same chunk of eight neighbouring lines covers every bank once. Lines 8 apart are permuted alike.
template <class Format, int LINES> struct alignas(16) Slice {
    static constexpr int CHUNK = 16 / sizeof(Format), DEPTH = 4 * CHUNK;
    Format elements[LINES * DEPTH];

    DEVICE Format* at(int line, int chunk) {
        return elements + line * DEPTH + (chunk ^ (line >> 1 & 3)) * CHUNK;
    }
};

enum class Fetch {
    // Whole chunks are contiguous, aligned and in the right format: they are copied asynchronously.
    Chunks,
    // Elements are read and converted one by one, by threads that are neighbours along the depth,
    AlongDepth,
    // or by threads that take neighbouring lines.
    AcrossLines,
};

template <class T, int COUNT> struct Array { T items[COUNT]; };

// `{make(0), make(1), ...}`, for a type with no default value.
template <int COUNT, class Make, class... Made> DEVICE auto make_array(Make make, Made... made) {
    if constexpr (sizeof...(made) == COUNT) return Array<decltype(make(0)), COUNT>{{made...}};
    else return make_array<COUNT>(make, made..., make(int(sizeof...(made))));
}

// Gives a function that fills a slice from some depth on. Each thread keeps to one chunk of a few
// lines, which it locates once. Lines past the end repeat the last, and depths past it are zero.
template <class Format, int LINES, int THREADS, Fetch FETCH, class Operand, class Index>
DEVICE auto make_loader(Operand operand, Span<Index> span, Index depth) {
    constexpr int CHUNK = Slice<Format, LINES>::CHUNK, SPACING = THREADS / 4, COUNT = LINES / SPACING;
    const int chunk = FETCH == Fetch::AcrossLines ? threadIdx.x / SPACING : threadIdx.x % 4;
    const int first = FETCH == Fetch::AcrossLines ? threadIdx.x % SPACING : threadIdx.x / 4;
    const auto lines = make_array<COUNT>(
        [&](int i) { return operand(op::min<Index>(span.first + first + i * SPACING, span.end - 1)); });

    return [=](Slice<Format, LINES>& slice, Index start) {
        const Index k = start + chunk * CHUNK;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            Format* target = slice.at(first, chunk) + i * SPACING * slice.DEPTH;
            if constexpr (FETCH == Fetch::Chunks) {
                const auto element = lines.items[i](k);
                start_copy(target, element.address, element.present & (k < depth));
            } else {
                Pack<Format, CHUNK> pack;
#pragma unroll
                for (int lane = 0; lane < CHUNK; ++lane) {
                    const auto element = lines.items[i](k + lane);
                    const bool present = element.present & (k + lane < depth);
                    pack[lane] = narrow<Format>(widen(load<1>(element.address, present)[0]));
                }
                store(target, pack);
            }
        }
    };
}
