// Integer rows as the other kernels want them: int32, with known extents.

#include "backends/cuda/common.cuh"

constexpr int LARGEST = 0x7fffffff;

// Copies strided rows to int32. Values that do not fit saturate, and so stay outside every grid.
template <class T>
__global__ void narrow(const char* source, i64 row_stride, i64 column_stride, i64 columns, i64 count, int* target) {
    const i64 i = thread_rank();
    if (i >= count) return;
    const T value = *reinterpret_cast<const T*>(source + i / columns * row_stride + i % columns * column_stride);
    target[i] = value < T{} ? -1 : int(min(u64(value), u64(LARGEST)));
}

// Raises the zeroed maxima[column] to each column's largest value. The thread count is a multiple of `columns`.
__global__ void column_maxima(const int* values, i64 columns, i64 count, int* maxima) {
    int largest = 0;
    for (i64 i = thread_rank(); i < count; i += thread_count()) largest = max(largest, values[i]);
    int* maximum = maxima + thread_rank() % columns;
    if (largest > __ldcg(maximum)) atomicMax(maximum, largest);
}
