/* A user of an export that scatters `values` into the state `cache` at `at`, and doubles them in pairs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model_launcher.h"

#define EXPECT(status, call) expect(status, (int)(call), #call)

static void expect(int wanted, int got, const char *call) {
    if (got == wanted) return;
    printf("%s gave %d (%s) instead of %d\n", call, got, model_status_text(got), wanted);
    exit(EXIT_FAILURE);
}

static model_program *program;
static CUdeviceptr memory, workspace;
static size_t workspace_bytes;

static int launch(int64_t count, CUdeviceptr values, CUdeviceptr pairs, CUdeviceptr new_cache) {
    CUdeviceptr inputs[] = {memory, values, memory + 512}, outputs[] = {pairs, new_cache};
    return model_launch(program, &count, inputs, outputs, workspace, workspace_bytes, NULL);
}

static void upload(CUdeviceptr target, const void *source, size_t bytes) {
    EXPECT(0, cuMemcpyHtoDAsync(target, source, bytes, NULL) || cuStreamSynchronize(NULL));
}

int main(void) {
    int64_t two = 2;
    model_tensor tensor;
    EXPECT(0, model_output(0, &two, &tensor));
    EXPECT(1, tensor.axes == 2 && tensor.shape[0] == 1 && tensor.bytes == 8 && !strcmp(tensor.name, "pairs"));
    EXPECT(MODEL_BAD_ARGUMENT, model_output(2, &two, &tensor));
    EXPECT(MODEL_BAD_ARGUMENT, model_workspace_bytes(NULL, &workspace_bytes));
    EXPECT(0, model_workspace_bytes(&two, &workspace_bytes));

    CUdevice device;
    CUcontext context;
    EXPECT(0, cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device));
    EXPECT(0, cuCtxSetCurrent(context));
    EXPECT(MODEL_BAD_FILE, model_open("absent", &program));
    EXPECT(MODEL_BAD_FILE, model_create("", "too long", 8, &program));
    EXPECT(0, model_open(".", &program));
    EXPECT(0, cuMemAlloc(&memory, 1024) || cuMemAlloc(&workspace, workspace_bytes + 256));
    const CUdeviceptr values = memory + 256, cache = memory + 512, pairs = memory + 768;

    /* Nothing is uploaded yet, so the simulator would also catch a kernel that ran. */
    EXPECT(MODEL_BAD_SIZES, launch(0, values, pairs, cache));
    EXPECT(MODEL_BAD_SIZES, launch(3, values, pairs, cache));
    EXPECT(MODEL_BAD_SIZES, launch(10, values, pairs, cache));
    EXPECT(MODEL_BAD_SIZES, launch(INT64_MAX, values, pairs, cache));
    EXPECT(MODEL_BAD_SIZES, launch(INT64_MIN, values, pairs, cache));
    EXPECT(MODEL_BAD_ADDRESS, launch(2, 0, pairs, cache));
    EXPECT(MODEL_BAD_ADDRESS, launch(2, values + 4, pairs, cache));
    EXPECT(MODEL_OVERLAP, launch(2, values, values, cache));
    EXPECT(MODEL_OVERLAP, launch(2, values, pairs, cache + 16));
    EXPECT(MODEL_OVERLAP, launch(2, values, workspace, cache));
    workspace_bytes--;
    EXPECT(MODEL_SMALL_WORKSPACE, launch(2, values, pairs, cache));
    workspace_bytes++, workspace += 16;
    EXPECT(MODEL_BAD_ADDRESS, launch(2, values, pairs, cache));
    workspace -= 16;

    float got[8] = {0};
    upload(values, (float[]){1, 2}, 8);
    upload(cache, got, sizeof got);
    upload(memory, (int64_t[]){0, 8}, 16);
    EXPECT(0, launch(2, values, pairs, cache));
    EXPECT(MODEL_BAD_INDEX, model_finish(workspace, NULL));

    upload(cache, got, sizeof got);
    for (int64_t step = 0; step < 2; step++) {
        upload(memory, (int64_t[]){step, -1 - step}, 16);
        EXPECT(0, launch(2, values, pairs, cache));
        EXPECT(0, model_finish(workspace, NULL));
    }
    EXPECT(0, cuMemcpyDtoHAsync(got, cache, sizeof got, NULL) || cuStreamSynchronize(NULL));
    EXPECT(0, memcmp(got, (float[]){1, 1, 0, 0, 0, 0, 2, 2}, sizeof got));
    model_destroy(program);
    puts("done");
    return EXIT_SUCCESS;
}
