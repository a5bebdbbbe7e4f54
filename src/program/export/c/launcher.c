/* Loads the kernels and the weights, and checks and launches runs. It is the same for every graph. */
#include "model_launcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model_plan.h"

/* The workspace is the failure flag, if a kernel can raise it; the values between kernels; and scratch. */
enum { FLAG_BYTES = CAN_FAIL ? MODEL_WORKSPACE_ALIGNMENT : 0, PORT_COUNT = MODEL_INPUT_COUNT + MODEL_OUTPUT_COUNT };

struct model_program {
    CUmodule module;
    CUdeviceptr weights;
    int sm_count;
    CUfunction functions[FUNCTION_COUNT + 1];
};

const char *model_status_text(int status) {
    const char *text = NULL;
    switch (status) {
    case 0: return "no error";
    case MODEL_BAD_ARGUMENT: return "a pointer is null, or there is no tensor with that number";
    case MODEL_BAD_SIZES: return "a size is out of its range, or the graph cannot take these sizes";
    case MODEL_BAD_ADDRESS: return "a tensor or the workspace is null or misaligned";
    case MODEL_OVERLAP: return "an output or the workspace overlaps something else";
    case MODEL_SMALL_WORKSPACE: return "the workspace is too small for these sizes";
    case MODEL_BAD_FILE: return "a file of the export cannot be read, or has the wrong length";
    case MODEL_NO_HOST_MEMORY: return "the host is out of memory";
    case MODEL_BAD_INDEX: return "an index of a gather, scatter or embedding is out of range";
    default: return status > 0 && !cuGetErrorString((CUresult)status, &text) ? text : "an unknown status";
    }
}

/* Loading */

static int load_kernels(model_program *program, const void *image) {
    CUmodule module;
    CUresult result = cuModuleLoadData(&module, image);
    if (!result) program->module = module;
    CUdevice device = 0;
    if (!result) result = cuCtxGetDevice(&device);
    if (!result) result = cuDeviceGetAttribute(&program->sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    for (int i = 0; i < FUNCTION_COUNT && !result; i++) {
        result = cuModuleGetFunction(&program->functions[i], module, FUNCTIONS[i].name);
        if (!result && FUNCTIONS[i].shared_bytes > 0) {
            result = cuFuncSetAttribute(program->functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        (int)FUNCTIONS[i].shared_bytes);
        }
    }
    return (int)result;
}

static int load_weights(model_program *program, const void *weights, size_t bytes) {
    CUdeviceptr address;
    CUresult result = cuMemAlloc(&address, bytes);
    if (result) return (int)result;
    program->weights = address;
    result = cuMemcpyHtoDAsync(address, weights, bytes, NULL);
    return (int)(result ? result : cuStreamSynchronize(NULL));
}

int model_create(const void *image, const void *weights, size_t weight_bytes, model_program **program) {
    if (!program) return MODEL_BAD_ARGUMENT;
    *program = NULL;
    if (!image || (!weights && weight_bytes > 0)) return MODEL_BAD_ARGUMENT;
    if (weight_bytes != WEIGHT_BYTES) return MODEL_BAD_FILE;
    model_program *made = calloc(1, sizeof *made);
    if (!made) return MODEL_NO_HOST_MEMORY;
    int status = load_kernels(made, image);
    if (!status && weight_bytes > 0) status = load_weights(made, weights, weight_bytes);
    if (status) {
        model_destroy(made);
    } else {
        *program = made;
    }
    return status;
}

void model_destroy(model_program *program) {
    if (!program) return;
    if (program->weights) cuMemFree(program->weights);
    if (program->module) cuModuleUnload(program->module);
    free(program);
}

/* Reads a whole file, and puts a zero byte after it. The caller frees `*contents`. */
static int read_file(const char *folder, const char *name, char **contents, size_t *bytes) {
    char path[FILENAME_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = length > 0 && (size_t)length < sizeof path ? fopen(path, "rb") : NULL;
    if (!file) return MODEL_BAD_FILE;
    long end = fseek(file, 0, SEEK_END) ? -1 : ftell(file);
    int status = MODEL_BAD_FILE;
    if (end >= 0 && !fseek(file, 0, SEEK_SET)) {
        *bytes = (size_t)end;
        *contents = calloc(*bytes + 1, 1);
        status = !*contents ? MODEL_NO_HOST_MEMORY : fread(*contents, 1, *bytes, file) == *bytes ? 0 : status;
    }
    fclose(file);
    return status;
}

int model_open(const char *folder, model_program **program) {
    if (!program) return MODEL_BAD_ARGUMENT;
    *program = NULL;
    if (!folder) return MODEL_BAD_ARGUMENT;
    char *weights = NULL, *cubin = NULL, *ptx = NULL;
    size_t weight_bytes = 0, image_bytes = 0;
    int status = read_file(folder, "model_weights.bin", &weights, &weight_bytes);
    if (!status) status = read_file(folder, "model_kernels.cubin", &cubin, &image_bytes);
    if (!status) status = model_create(cubin, weights, weight_bytes, program);
    /* Drivers have several codes for a cubin that is not for their GPU. */
    if (status > 0 && status != CUDA_ERROR_OUT_OF_MEMORY) {
        status = read_file(folder, "model_kernels.ptx", &ptx, &image_bytes);
        if (!status) status = model_create(ptx, weights, weight_bytes, program);
    }
    free(weights);
    free(cubin);
    free(ptx);
    return status;
}

/* Sizes */

/* Starts `run` at these sizes, and gives the bytes of each port and then those of the workspace. */
static int rehearse(Run *run, const int64_t *sizes, int64_t bytes[PORT_COUNT + 1]) {
    if (!sizes && MODEL_SIZE_COUNT > 0) return MODEL_BAD_ARGUMENT;
    memset(run, 0, sizeof *run);
    evaluate(run, sizes);
    for (int i = 0; i < PORT_COUNT; i++) {
        bytes[i] = PORTS[i].element_bytes;
        for (int axis = 0; axis < PORTS[i].axes; axis++) {
            int64_t extent = run->extents[PORTS[i].first_extent + axis];
            bytes[i] = require(run, extent >= 0) ? multiply(run, bytes[i], extent) : 0;
        }
    }
    if (!run->status) enqueue(run);
    bytes[PORT_COUNT] = add(run, add(run, FLAG_BYTES, run->buffer_bytes), run->scratch_bytes);
    return run->status;
}

static int describe(int port, const int64_t *sizes, model_tensor *tensor) {
    Run run;
    int64_t bytes[PORT_COUNT + 1];
    int status = tensor ? rehearse(&run, sizes, bytes) : MODEL_BAD_ARGUMENT;
    if (status) return status;
    *tensor = (model_tensor){PORTS[port].name, PORTS[port].type, PORTS[port].axes, {0}, (size_t)bytes[port]};
    memcpy(tensor->shape, &run.extents[PORTS[port].first_extent], (size_t)tensor->axes * sizeof(int64_t));
    return 0;
}

int model_input(int number, const int64_t *sizes, model_tensor *tensor) {
    if (number < 0 || number >= MODEL_INPUT_COUNT) return MODEL_BAD_ARGUMENT;
    return describe(number, sizes, tensor);
}

int model_output(int number, const int64_t *sizes, model_tensor *tensor) {
    if (number < 0 || number >= MODEL_OUTPUT_COUNT) return MODEL_BAD_ARGUMENT;
    return describe(MODEL_INPUT_COUNT + number, sizes, tensor);
}

int model_workspace_bytes(const int64_t *sizes, size_t *bytes) {
    Run run;
    int64_t all[PORT_COUNT + 1];
    int status = bytes ? rehearse(&run, sizes, all) : MODEL_BAD_ARGUMENT;
    if (!status) *bytes = (size_t)all[PORT_COUNT];
    return status;
}

const char *model_size_name(int number) {
    return number >= 0 && number < MODEL_SIZE_COUNT ? SIZE_NAMES[number] : NULL;
}

/* Running */

/* Both lists have the inputs, the outputs and then the workspace. */
static int check_addresses(const CUdeviceptr starts[PORT_COUNT + 1], const int64_t bytes[PORT_COUNT + 1]) {
    for (int i = 0; i <= PORT_COUNT; i++) {
        unsigned alignment = i < PORT_COUNT ? MODEL_TENSOR_ALIGNMENT : MODEL_WORKSPACE_ALIGNMENT;
        if (bytes[i] == 0) continue;
        if (!starts[i] || starts[i] % alignment != 0) return MODEL_BAD_ADDRESS;
        for (int j = 0; j < i && i >= MODEL_INPUT_COUNT; j++) {
            bool is_apart = starts[i] >= starts[j] + (uint64_t)bytes[j] || starts[j] >= starts[i] + (uint64_t)bytes[i];
            bool is_updated = i < PORT_COUNT && PORTS[i].updates == j && starts[i] == starts[j];
            if (bytes[j] > 0 && !is_apart && !is_updated) return MODEL_OVERLAP;
        }
    }
    return 0;
}

int model_launch(const model_program *program, const int64_t *sizes, const CUdeviceptr *inputs,
                 const CUdeviceptr *outputs, CUdeviceptr workspace, size_t workspace_bytes, CUstream stream) {
    if (!program || !outputs || (!inputs && MODEL_INPUT_COUNT > 0)) return MODEL_BAD_ARGUMENT;
    Run run;
    int64_t bytes[PORT_COUNT + 1];
    int status = rehearse(&run, sizes, bytes);
    if (status) return status;
    if (workspace_bytes < (size_t)bytes[PORT_COUNT]) return MODEL_SMALL_WORKSPACE;
    CUdeviceptr starts[PORT_COUNT + 1];
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) starts[i] = inputs[i];
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) starts[MODEL_INPUT_COUNT + i] = outputs[i];
    starts[PORT_COUNT] = workspace;
    status = check_addresses(starts, bytes);

    if (!status && CAN_FAIL) status = (int)cuMemsetD8Async(workspace, 0, sizeof(uint32_t), stream);
    /* Kernels that update a state in place find its old value in the output. */
    for (int i = MODEL_INPUT_COUNT; i < PORT_COUNT && !status; i++) {
        int state = PORTS[i].updates;
        if (state >= 0 && starts[i] != starts[state] && bytes[i] > 0) {
            status = (int)cuMemcpyDtoDAsync(starts[i], starts[state], (size_t)bytes[i], stream);
        }
    }
    if (status) return status;

    run.functions = program->functions;
    run.inputs = inputs;
    run.outputs = outputs;
    run.weights = program->weights;
    run.failure_flag = workspace;
    run.buffers = workspace + FLAG_BYTES;
    run.scratch = run.buffers + (uint64_t)run.buffer_bytes;
    run.stream = stream;
    run.sm_count = program->sm_count;
    enqueue(&run);
    return run.status;
}

int model_finish(CUdeviceptr workspace, CUstream stream) {
    uint32_t has_failed = 0;
    CUresult result = CAN_FAIL ? cuMemcpyDtoHAsync(&has_failed, workspace, sizeof has_failed, stream) : CUDA_SUCCESS;
    if (!result) result = cuStreamSynchronize(stream);
    return result ? (int)result : has_failed ? MODEL_BAD_INDEX : 0;
}
