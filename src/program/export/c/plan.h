/* What is particular to this graph: its tensors, the arithmetic on its sizes, and its kernels in order.
 * Only model_launcher.c includes it. Made by fusegraph. */
#include <stdbool.h>

#include "model_launcher.h"

enum {
@COUNTS@
};

typedef struct {
    const char *name;
    unsigned threads, shared_bytes;
    unsigned blocks_per_sm; /* For a persistent kernel, the maximum number of blocks per SM; else 0. */
} Function;

typedef struct {
    const char *name, *type;
    int element_bytes, axes;
    int first_extent; /* Where its shape starts in `Run.extents`. */
    int updates;      /* The input that this output updates in place, or -1. */
} Port;

/* One run. With no `functions` it is a rehearsal, which checks the sizes and launches nothing. */
typedef struct {
    int status;
    int64_t values[VALUE_COUNT + 1], extents[EXTENT_COUNT + 1];
    int64_t buffer_bytes, scratch_bytes;
    const CUfunction *functions;
    const CUdeviceptr *inputs, *outputs;
    CUdeviceptr weights, failure_flag, buffers, scratch;
    CUstream stream;
    int sm_count;
    /* The tensor maps of the next call, from a multiple of 128 bytes on. */
    unsigned char maps[128 * (MOST_MAPS + 1)];
    int map_count;
} Run;

static inline bool require(Run *run, bool condition) {
    if (!condition) run->status = MODEL_BAD_SIZES;
    return condition;
}

static inline int64_t add(Run *run, int64_t a, int64_t b) {
    return require(run, b < 0 ? a >= INT64_MIN - b : a <= INT64_MAX - b) ? a + b : 0;
}

static inline int64_t multiply(Run *run, int64_t a, int64_t b) {
    if (a == 0 || !require(run, a != INT64_MIN && b != INT64_MIN)) return 0;
    return require(run, (b < 0 ? -b : b) <= INT64_MAX / (a < 0 ? -a : a)) ? a * b : 0;
}

/* Rounds down. */
static inline int64_t divide(Run *run, int64_t a, int64_t b) {
    return require(run, b != 0 && a != INT64_MIN) ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* Each argument of a kernel is the low bytes of a 64-bit word. */
typedef int64_t Word;

static inline Word input(const Run *run, int number) { return run->functions ? (Word)run->inputs[number] : 0; }
static inline Word output(const Run *run, int number) { return run->functions ? (Word)run->outputs[number] : 0; }
static inline Word weight(const Run *run, int64_t offset) { return (Word)run->weights + offset; }
static inline Word buffer(const Run *run, int64_t offset) { return (Word)run->buffers + offset; }
static inline Word failure_flag(const Run *run) { return (Word)run->failure_flag; }

static inline Word scratch(Run *run, int64_t bytes) {
    run->scratch_bytes = larger(run->scratch_bytes, bytes);
    return (Word)run->scratch;
}

/* The steps of a loop differ only in their addresses, so a rehearsal takes one. */
static inline int64_t steps(const Run *run, int64_t count) { return run->functions ? count : smaller(count, 1); }

/* A TMA descriptor: the layout of 16-bit elements, from the innermost axis on, and the box that one load copies. */
typedef struct {
    int rank;
    int64_t axes[5][2]; /* An extent and a stride. */
    uint32_t box_dims[5];
    int windows[3][3]; /* In a conv: a lower corner, an upper corner and a stride. */
} TmaDescriptor;

static inline void *map_at(Run *run, int number) {
    return run->maps + (0 - (uintptr_t)run->maps) % 128 + 128 * number;
}

/* Adds a tensor map to the next call's arguments. The tensor starts `offset` elements after `pointer`. */
static inline void add_map(Run *run, Word pointer, int64_t offset, TmaDescriptor boxes) {
    CUtensorMap *map = map_at(run, run->map_count++);
    uint64_t extents[5] = {0}, strides[5] = {0};
    uint32_t steps[5] = {1, 1, 1, 1, 1};
    int lower[3], upper[3];
    if (run->status || !run->functions) return;
    for (int i = 0; i < boxes.rank; i++) {
        if (boxes.axes[i][0] == 0) return; /* Nothing is copied from an empty tensor. */
        extents[i] = (uint64_t)boxes.axes[i][0], strides[i] = 2 * (uint64_t)boxes.axes[i][1];
    }
    for (int i = 0; i < 3; i++) {
        lower[i] = boxes.windows[i][0], upper[i] = boxes.windows[i][1];
        steps[i + 1] = (uint32_t)larger(boxes.windows[i][2], 1);
    }
#define TENSOR \
    map, CU_TENSOR_MAP_DATA_TYPE_UINT16, (uint32_t)boxes.rank, (void *)(uintptr_t)(pointer + 2 * offset), extents, strides + 1
#define MANNER                                                                                                    \
    steps, CU_TENSOR_MAP_INTERLEAVE_NONE, boxes.box_dims[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B, \
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
    run->status = (int)(boxes.windows[0][2]
                            ? cuTensorMapEncodeIm2col(TENSOR, lower, upper, boxes.box_dims[0], boxes.box_dims[1], MANNER)
                            : cuTensorMapEncodeTiled(TENSOR, boxes.box_dims, MANNER));
#undef TENSOR
#undef MANNER
}

static inline void call(Run *run, const Function *table, int number, int64_t blocks, Word *arguments, size_t count) {
    int map_count = run->map_count;
    run->map_count = 0;
    if (run->status || !require(run, blocks >= 0 && blocks <= INT32_MAX) || !run->functions || !blocks) return;
    if (table[number].blocks_per_sm) blocks = smaller(blocks, (int64_t)table[number].blocks_per_sm * run->sm_count);
    void *pointers[MOST_ARGUMENTS + MOST_MAPS + 1];
    for (size_t i = 0; i < count; i++) pointers[i] = &arguments[i];
    for (int i = 0; i < map_count; i++) pointers[count++] = map_at(run, i);
    run->status = (int)cuLaunchKernel(run->functions[number], (unsigned)blocks, 1, 1, table[number].threads, 1, 1,
                                      table[number].shared_bytes, run->stream, pointers, NULL);
}

/* Launches `FUNCTIONS[number]` on a grid of `blocks`, with the arguments that follow. */
#define CALL(number, blocks, ...) \
    call(run, FUNCTIONS, number, blocks, (Word[]){__VA_ARGS__}, sizeof((Word[]){__VA_ARGS__}) / sizeof(Word))

@PLAN@
