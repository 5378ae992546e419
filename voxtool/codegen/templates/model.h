// Written by voxtool compile: a model from points to outputs, which needs only the CUDA driver.
//
// An instance serves one frame at a time. For frames side by side, create an instance for each stream or thread.

#ifndef MODEL_VOXTOOL_H
#define MODEL_VOXTOOL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MODEL_MAX_POINTS @MAX_POINTS@
#define MODEL_POINT_WIDTH @POINT_WIDTH@  // floats for each point: x, y, z, then its features
#define MODEL_OUTPUTS @OUTPUTS@

// The calls return one of these, or a CUresult, which is positive.
enum {
    MODEL_OK = 0,
    MODEL_OVERFLOW = -1,   // The frame has more points, or a layer more voxels, than there is room for.
    MODEL_BAD_COUNT = -2,  // The number of points is negative.
    MODEL_OTHER_GPU = -3,  // The GPU's architecture was not given to --arch.
    MODEL_OLD_DRIVER = -4  // The driver is older than the CUDA that compiled the kernels.
};

typedef struct model_instance model_instance;
struct CUstream_st;  // Both cudaStream_t and CUstream point to this.

// A C-contiguous array on the GPU. Its address never changes, and each frame overwrites it.
typedef struct {
    const char* name;
    const char* dtype;  // such as "float16" or "int32"
    size_t item_bytes;
    int rank;
    int64_t shape[@MAX_RANK@];
    const void* data;
    const int32_t* rows;  // On the GPU: how many of the shape[0] rows are in use. NULL if all are.
} model_output;

typedef struct {
    int64_t rows[MODEL_OUTPUTS];  // the rows in use, for each output
    const char* layer;            // After an overflow: the layer's name, or "points" or "input". Else NULL.
    int32_t needed, capacity;     // After an overflow: the rows there, and the room for them.
} model_report;

// Loads the kernels and the weights, and allocates everything, in the primary context of this GPU.
int model_create(model_instance** instance, int gpu);

// Enqueues one frame. It neither allocates nor waits, and a CUDA graph can capture it.
// `points` is [*count, MODEL_POINT_WIDTH]. Both are on the GPU, and are read when the stream gets there.
int model_enqueue(model_instance* instance, const float* points, const int32_t* count, struct CUstream_st* stream);

// Waits for the stream, and says how the latest frame went. Its outputs are right only after MODEL_OK.
// `report` may be NULL.
int model_status(model_instance* instance, struct CUstream_st* stream, model_report* report);

// The MODEL_OUTPUTS outputs.
const model_output* model_outputs(const model_instance* instance);

// On the GPU, for kernels that follow without a wait: 1 if the latest frame did not fit, else 0.
const int32_t* model_overflow_flag(const model_instance* instance);

// Frees everything. The instance's work must have finished. NULL is allowed.
void model_destroy(model_instance* instance);

// A sentence for what a call returned.
const char* model_error_text(int code);

#ifdef __cplusplus
}
#endif

#endif
