// Written by voxtool compile. Runs the model on a file of float32 points, such as a KITTI .bin file:
//
//     model_example POINTS.bin [PREFIX]
//
// It lists the outputs. With a PREFIX, it also writes their bytes to PREFIX0.bin, PREFIX1.bin and so on.

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#define POINT_BYTES (MODEL_POINT_WIDTH * sizeof(float))

static void fail(const char* place, const char* cause) {
    fprintf(stderr, "%s: %s\n", place, cause);
    exit(1);
}

static void check(const char* call, int code) {
    if (code) fail(call, model_error_text(code));
}
#define CHECK(call) check(#call, (int)(call))

// Copies a file's points to the GPU, and returns their number.
static int32_t upload_points(const char* path, CUdeviceptr points) {
    const size_t room = MODEL_MAX_POINTS * POINT_BYTES;
    void* host = malloc(room + 1);
    FILE* file = fopen(path, "rb");
    if (!host || !file) fail(path, "cannot open it");
    const size_t bytes = fread(host, 1, room + 1, file);
    if (ferror(file)) fail(path, "cannot read it");
    if (bytes > room) fail(path, "it has more points than --points");
    if (bytes % POINT_BYTES) fail(path, "it does not hold whole points of MODEL_POINT_WIDTH floats");
    if (bytes) CHECK(cuMemcpyHtoD(points, host, bytes));
    fclose(file);
    free(host);
    return (int32_t)(bytes / POINT_BYTES);
}

static void write_output(const char* prefix, int number, const void* data, size_t bytes) {
    char path[4096];
    if (snprintf(path, sizeof path, "%s%d.bin", prefix, number) >= (int)sizeof path) fail(prefix, "it is too long");
    void* host = malloc(bytes + 1);
    FILE* file = fopen(path, "wb");
    if (!host || !file) fail(path, "cannot create it");
    if (bytes) CHECK(cuMemcpyDtoH(host, (CUdeviceptr)(uintptr_t)data, bytes));
    if (fwrite(host, 1, bytes, file) != bytes || fclose(file)) fail(path, "cannot write it");
    free(host);
}

int main(int argc, char** argv) {
    if (argc < 2 || argc > 3) fail("usage", "model_example POINTS.bin [PREFIX]");
    model_instance* instance;
    CHECK(model_create(&instance, 0));

    // A program on CUDA's runtime would call cudaMalloc and cudaMemcpy instead, and need no context.
    CUdevice device;
    CUcontext context;
    CUdeviceptr points, count;
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxPushCurrent(context));
    CHECK(cuMemAlloc(&points, MODEL_MAX_POINTS * POINT_BYTES));
    CHECK(cuMemAlloc(&count, sizeof(int32_t)));
    const int32_t point_count = upload_points(argv[1], points);
    CHECK(cuMemcpyHtoD(count, &point_count, sizeof point_count));

    CUstream stream = NULL;  // The default stream, which follows those copies.
    model_report report;
    CHECK(model_enqueue(instance, (const float*)(uintptr_t)points, (const int32_t*)(uintptr_t)count, stream));
    const int code = model_status(instance, stream, &report);
    if (code == MODEL_OVERFLOW)
        fprintf(stderr, "%s has %d rows, but room for %d\n", report.layer, (int)report.needed, (int)report.capacity);
    check(argv[1], code);

    for (int i = 0; i < MODEL_OUTPUTS; ++i) {
        const model_output* output = &model_outputs(instance)[i];
        size_t bytes = output->item_bytes * (size_t)report.rows[i];
        printf("%d %s %s [%lld", i, output->name, output->dtype, (long long)report.rows[i]);
        for (int axis = 1; axis < output->rank; ++axis) {
            printf(", %lld", (long long)output->shape[axis]);
            bytes *= (size_t)output->shape[axis];
        }
        printf("]\n");
        if (argc == 3) write_output(argv[2], i, output->data, bytes);
    }

    model_destroy(instance);
    CHECK(cuMemFree(points));
    CHECK(cuMemFree(count));
    CHECK(cuCtxPopCurrent(&context));
    CHECK(cuDevicePrimaryCtxRelease(device));
    return 0;
}
