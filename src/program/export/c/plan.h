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

static inline void call(Run *run, const Function *table, int number, int64_t blocks, Word *arguments, size_t count) {
    if (run->status || !require(run, blocks >= 0 && blocks <= INT32_MAX) || !run->functions || !blocks) return;
    void *pointers[MOST_ARGUMENTS + 1];
    for (size_t i = 0; i < count; i++) pointers[i] = &arguments[i];
    run->status = (int)cuLaunchKernel(run->functions[number], (unsigned)blocks, 1, 1, table[number].threads, 1, 1,
                                      table[number].shared_bytes, run->stream, pointers, NULL);
}

/* Launches `FUNCTIONS[number]` on a grid of `blocks`, with the arguments that follow. */
#define CALL(number, blocks, ...) \
    call(run, FUNCTIONS, number, blocks, (Word[]){__VA_ARGS__}, sizeof((Word[]){__VA_ARGS__}) / sizeof(Word))

@PLAN@
