// Converting whole arrays.

#include "backends/cuda/numbers.cuh"

template <class T>
__global__ void convert(const T* source, i64 count, Dtype dtype, void* target) {
    const i64 i = thread_rank();
    if (i < count) store_as(dtype, target, i, widen(source[i]));
}
