// Converting whole arrays.

#include "backends/cuda/numbers/numbers.cuh"

template <class T>
struct Conversion {
    const T* source;
    void* target;
    i64 count;
    Dtype dtype;
};

template <class T>
__global__ void convert(const Conversion<T> job) {
    const i64 i = thread_rank();
    if (i < job.count) store_as(job.dtype, job.target, i, widen(job.source[i]));
}
