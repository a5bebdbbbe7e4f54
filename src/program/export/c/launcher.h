/* Runs one graph's fused kernels through the CUDA driver API. Made by fusegraph.
 *
@INTERFACE@
 *
 * Tensors are dense, row-major and little-endian; a bool is one byte, 0 or 1. Their names are in
 * manifest.json, and model_input, model_output and model_size_name give them.
 *
 * Functions return 0, or a CUresult of the driver, which is positive, or a negative status from below.
 */
#ifndef MODEL_LAUNCHER_H
#define MODEL_LAUNCHER_H

#include <stddef.h>
#include <stdint.h>

#include "cuda_driver_subset.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
@COUNTS@
    MODEL_MOST_AXES = 16,
    /* The address of each input and output is a multiple of this. */
    MODEL_TENSOR_ALIGNMENT = 16,
    /* The address of the workspace is a multiple of this, as any from cuMemAlloc is. */
    MODEL_WORKSPACE_ALIGNMENT = 256
};

enum {
    MODEL_BAD_ARGUMENT = -1,    /* A null pointer on the host, or a number that names no tensor. */
    MODEL_BAD_SIZES = -2,       /* A size is out of its range, or the graph cannot take these sizes. */
    MODEL_BAD_ADDRESS = -3,     /* A tensor or the workspace is null or misaligned. */
    MODEL_OVERLAP = -4,         /* An output or the workspace overlaps something else. */
    MODEL_SMALL_WORKSPACE = -5, /* The workspace is smaller than model_workspace_bytes says. */
    MODEL_BAD_FILE = -6,        /* A file cannot be read, or the weights have the wrong length. */
    MODEL_NO_HOST_MEMORY = -7,  /* malloc failed. */
    MODEL_BAD_INDEX = -8        /* An index in the data was out of range, so the outputs are wrong. */
};

/* What a status means, for people. */
const char *model_status_text(int status);

/* The kernels and the weights, in the context that was current when it was made. That context must be
 * current whenever it is used. Nothing changes it, so any number of threads and streams may share it. */
typedef struct model_program model_program;

/* Loads the weights from an exported folder, with its cubin, or its PTX if the GPU cannot run the cubin. */
int model_open(const char *folder, model_program **program);

/* The same from memory, which may be freed on return. `image` is a cubin, a fatbin, or PTX that ends with
 * a zero byte, made from model_kernels.cu. `weights` is what model_weights.bin holds. */
int model_create(const void *image, const void *weights, size_t weight_bytes, model_program **program);

/* Frees a program, which may be null. Its launches must have finished. */
void model_destroy(model_program *program);

/* An input or an output at some sizes. */
typedef struct model_tensor {
    const char *name; /* In UTF-8. */
    const char *type; /* "f32", "f16", "bf16", "f64", "i8" to "i64", "u8" to "u64", or "bool". */
    int axes;
    int64_t shape[MODEL_MOST_AXES];
    size_t bytes;
} model_tensor;

/* These four need no GPU. `sizes` has MODEL_SIZE_COUNT values, and may be null if that is 0. */
int model_input(int number, const int64_t *sizes, model_tensor *tensor);
int model_output(int number, const int64_t *sizes, model_tensor *tensor);
int model_workspace_bytes(const int64_t *sizes, size_t *bytes);
const char *model_size_name(int number); /* Null if there is no such size. */

/* Puts one run on `stream`. It neither allocates nor waits, so it may be captured into a CUDA graph.
 * The arguments are checked before anything is put on the stream.
 *
 * The workspace needs no initial contents, and is this run's until the run ends. Inputs are only read and
 * may overlap each other. An output overlaps nothing, unless the list above says that it may be an input.
 * The address of anything that has no bytes is ignored. */
int model_launch(const model_program *program, const int64_t *sizes, const CUdeviceptr *inputs,
                 const CUdeviceptr *outputs, CUdeviceptr workspace, size_t workspace_bytes, CUstream stream);

/* Waits for `stream`, and says whether the last run with this workspace met an index out of range.
 * Such an index never makes a kernel touch memory that is not its own. */
int model_finish(CUdeviceptr workspace, CUstream stream);

#ifdef __cplusplus
}
#endif

#endif
