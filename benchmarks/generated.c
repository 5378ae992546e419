// Times a generated model: `generated CALLS FRAME.bin...`. It prints the seconds of create, first in a process with
// no context and then again, and on the next line the milliseconds of each call, from enqueue to a checked status.

#define _POSIX_C_SOURCE 199309L

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

enum { MOST_FRAMES = 16, WARMUPS = 20 };

static void check(int code) {
    if (!code) return;
    fprintf(stderr, "%s\n", model_error_text(code));
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static model_instance* timed_create(void) {
    model_instance* instance;
    const double start = seconds();
    check(model_create(&instance, 0));
    printf("%f ", seconds() - start);
    return instance;
}

static CUdeviceptr uploaded(const void* host, size_t bytes) {
    CUdeviceptr copy;
    check(cuMemAlloc(&copy, bytes));
    check(cuMemcpyHtoD(copy, host, bytes));
    return copy;
}

int main(int argc, char** argv) {
    const int calls = atoi(argv[1]), frames = argc - 2 < MOST_FRAMES ? argc - 2 : MOST_FRAMES;
    model_instance *first = timed_create(), *instance = timed_create();
    model_destroy(first);
    printf("\n");

    CUcontext context;
    CUstream stream;
    CUdeviceptr points[MOST_FRAMES], counts[MOST_FRAMES];
    static float host[MODEL_MAX_POINTS][MODEL_POINT_WIDTH];
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxPushCurrent(context));
    check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    for (int frame = 0; frame < frames; ++frame) {
        FILE* file = fopen(argv[2 + frame], "rb");
        const int32_t count = (int32_t)fread(host, sizeof host[0], MODEL_MAX_POINTS, file);
        points[frame] = uploaded(host, count * sizeof host[0]);
        counts[frame] = uploaded(&count, sizeof count);
        fclose(file);
    }
    check(model_status(instance, NULL, NULL));  // This waits for the copies.

    for (int call = 0; call < WARMUPS + calls; ++call) {
        const double start = seconds();
        check(model_enqueue(instance, (float*)points[call % frames], (int32_t*)counts[call % frames], stream));
        check(model_status(instance, stream, NULL));
        if (call >= WARMUPS) printf("%f ", 1e3 * (seconds() - start));
    }
    model_destroy(instance);
    return 0;
}
