// Direct depthwise conv with register tiling: a thread accumulates WIDTH channels at LENGTH adjacent
// positions.

template <class Format, int LENGTH, int WIDTH> struct DepthwiseStrip {
    Pack<f32, WIDTH> sums[LENGTH] = {};

    template <class T> static DEVICE f32 operand(T element) {
        if constexpr (is_same<T, Format> || is_same<Format, f32>) return widen(element);
        else return op::cast<Format>(widen(element));
    }

    // Adds one row of the filter. `input(offset)` gives the channels at an offset from the start of the first
    // window, and `weight(tap)` those of a tap. Each is loaded and widened once for the whole strip.
    template <int TAPS, int STRIDE, int DILATION, class Input, class Weight>
    DEVICE void add_filter_row(Input input, Weight weight) {
        constexpr int SPAN = (LENGTH - 1) * STRIDE + (TAPS - 1) * DILATION + 1;
        decltype(input(0)) inputs[SPAN];
#pragma unroll
        for (int offset = 0; offset < SPAN; ++offset) inputs[offset] = input(offset);
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
            const auto weights = weight(tap);
#pragma unroll
            for (int place = 0; place < LENGTH; ++place) {
#pragma unroll
                for (int lane = 0; lane < WIDTH; ++lane) {
                    const f32 element = operand(inputs[place * STRIDE + tap * DILATION][lane]);
                    sums[place][lane] = fmaf(element, operand(weights[lane]), sums[place][lane]);
                }
            }
        }
    }
};
