// Evenly spaced integers, 16 bytes to a store.

#include "backends/cuda/common/common.cuh"

constexpr int PER_THREAD = 4;

// T is unsigned, and the arithmetic wraps.
template <class T>
struct Iota {
    T* values;  // [count], aligned to 16 bytes
    i64 count;
    u64 start, step;
};

template <class T>
__global__ void iota(const Iota<T> job) {
    constexpr int PER_WORD = 8 / sizeof(T), PER_VECTOR = 2 * PER_WORD;
    const auto word_at = [&](i64 first) {
        u64 word = 0;
#pragma unroll
        for (int i = 0; i < PER_WORD; ++i) word |= u64(T(job.start + (first + i) * job.step)) << 8 * sizeof(T) * i;
        return word;
    };
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) {
        const i64 first = ((i64(blockIdx.x) * PER_THREAD + j) * blockDim.x + threadIdx.x) * PER_VECTOR;
        if (first + PER_VECTOR <= job.count) {
            *reinterpret_cast<ulonglong2*>(job.values + first) = {word_at(first), word_at(first + PER_WORD)};
        } else {
#pragma unroll 1
            for (i64 i = first; i < job.count; ++i) job.values[i] = job.start + i * job.step;
        }
    }
}
