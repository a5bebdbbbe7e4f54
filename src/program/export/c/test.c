/* Runs the export on the first GPU, and compares its outputs with those that fusegraph computed on a CPU.
 * It is also an example of the launcher's use.
 *
 *     model_test [FOLDER]
 *
 * model_test.bin holds the number of cases, and for each: its sizes, each input, and each output after its
 * relative and its absolute tolerance. Counts and sizes are int64_t, and tolerances double.
 */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model_launcher.h"

static void fail(const char *doing, const char *why) {
    fprintf(stderr, "model_test: FAILED in %s: %s\n", doing, why);
    exit(EXIT_FAILURE);
}

static void check(int status, const char *doing) {
    if (status) fail(doing, model_status_text(status));
}

#define CHECK(call) check((int)(call), #call)

static void *on_host(size_t bytes) {
    void *memory = malloc(bytes + 1);
    if (!memory) fail("malloc", "the host is out of memory");
    return memory;
}

static CUdeviceptr on_device(size_t bytes) {
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, bytes > 0 ? bytes : 1));
    return address;
}

static void *take(FILE *cases, void *target, size_t bytes) {
    if (fread(target, 1, bytes, cases) != bytes) fail("model_test.bin", "the file is cut short");
    return target;
}

/* An element of a float tensor. */
static double number(const char *type, const void *elements, size_t at) {
    if (!strcmp(type, "f64")) return ((const double *)elements)[at];
    if (!strcmp(type, "f32")) return (double)((const float *)elements)[at];
    int bits = ((const uint16_t *)elements)[at], fraction_bits = strcmp(type, "f16") ? 7 : 10;
    int top = 0x7fff >> fraction_bits, exponent = bits >> fraction_bits & top;
    int fraction = bits & ((1 << fraction_bits) - 1);
    double size = exponent == top ? (double)(fraction ? NAN : INFINITY)
                  : exponent == 0 ? ldexp(fraction, 1 - top / 2 - fraction_bits)
                                  : ldexp(fraction + (1 << fraction_bits), exponent - top / 2 - fraction_bits);
    return bits >> 15 ? -size : size;
}

/* How many elements differ: integers at all, and floats by more than the tolerance. */
static size_t differences(const model_tensor *tensor, const char *got, const char *wanted, const double tolerance[2]) {
    size_t count = 1, differing = 0;
    for (int axis = 0; axis < tensor->axes; axis++) count *= (size_t)tensor->shape[axis];
    for (size_t at = 0; at < count; at++) {
        size_t width = tensor->bytes / count;
        if (!memcmp(got + at * width, wanted + at * width, width)) continue;
        if (strchr(tensor->type, 'f')) {
            double a = number(tensor->type, got, at), b = number(tensor->type, wanted, at);
            if (isnan(b) ? isnan(a) : !isinf(b) && fabs(a - b) <= tolerance[0] * fabs(b) + tolerance[1]) continue;
            if (differing == 0) printf("  element %zu is %.9g instead of %.9g\n", at, a, b);
        }
        differing++;
    }
    return differing;
}

static bool run_case(const model_program *program, FILE *cases, CUstream stream) {
    int64_t sizes[MODEL_SIZE_COUNT + 1];
    CUdeviceptr inputs[MODEL_INPUT_COUNT + 1] = {0}, outputs[MODEL_OUTPUT_COUNT];
    model_tensor tensor;
    take(cases, sizes, MODEL_SIZE_COUNT * sizeof *sizes);
    for (int i = 0; i < MODEL_SIZE_COUNT; i++) printf("  size %d is %lld\n", i, (long long)sizes[i]);

    for (int i = 0; i < MODEL_INPUT_COUNT; i++) {
        CHECK(model_input(i, sizes, &tensor));
        void *elements = take(cases, on_host(tensor.bytes), tensor.bytes);
        inputs[i] = on_device(tensor.bytes);
        CHECK(cuMemcpyHtoDAsync(inputs[i], elements, tensor.bytes, stream));
        CHECK(cuStreamSynchronize(stream));
        free(elements);
    }
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) {
        CHECK(model_output(i, sizes, &tensor));
        outputs[i] = on_device(tensor.bytes);
        /* A float that no kernel writes is then NaN. */
        CHECK(cuMemsetD8Async(outputs[i], 0xff, tensor.bytes, stream));
    }
    size_t workspace_bytes = 0;
    CHECK(model_workspace_bytes(sizes, &workspace_bytes));
    CUdeviceptr workspace = on_device(workspace_bytes);

    CHECK(model_launch(program, sizes, inputs, outputs, workspace, workspace_bytes, stream));
    CHECK(model_finish(workspace, stream));

    bool is_right = true;
    for (int i = 0; i < MODEL_OUTPUT_COUNT; i++) {
        double tolerance[2];
        take(cases, tolerance, sizeof tolerance);
        CHECK(model_output(i, sizes, &tensor));
        char *wanted = take(cases, on_host(tensor.bytes), tensor.bytes), *got = on_host(tensor.bytes);
        CHECK(cuMemcpyDtoHAsync(got, outputs[i], tensor.bytes, stream));
        CHECK(cuStreamSynchronize(stream));
        size_t differing = differences(&tensor, got, wanted, tolerance);
        if (differing > 0) printf("  output %d differs in %zu elements\n", i, differing);
        is_right = is_right && differing == 0;
        free(wanted);
        free(got);
        CHECK(cuMemFree(outputs[i]));
    }
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) CHECK(cuMemFree(inputs[i]));
    CHECK(cuMemFree(workspace));
    return is_right;
}

int main(int argc, char **argv) {
    const char *folder = argc > 1 ? argv[1] : ".";
    char path[FILENAME_MAX];
    FILE *cases = snprintf(path, sizeof path, "%s/model_test.bin", folder) < FILENAME_MAX ? fopen(path, "rb") : NULL;
    if (!cases) fail(path, "cannot open it; give the exported folder as the argument");

    CUdevice device;
    CUcontext context;
    CUstream stream;
    model_program *program;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CHECK(model_open(folder, &program));

    int64_t count, passed = 0;
    take(cases, &count, sizeof count);
    for (int64_t i = 0; i < count; i++) {
        printf("case %lld\n", (long long)i);
        passed += run_case(program, cases, stream);
    }
    bool is_right = count > 0 && passed == count;
    printf("model_test: %s, %lld of %lld cases right\n", is_right ? "passed" : "FAILED", (long long)passed,
           (long long)count);

    fclose(cases);
    model_destroy(program);
    CHECK(cuStreamDestroy(stream));
    CHECK(cuDevicePrimaryCtxRelease(device));
    return is_right ? EXIT_SUCCESS : EXIT_FAILURE;
}
