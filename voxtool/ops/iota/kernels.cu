// Evenly spaced integers, 16 bytes to a store.

#include "backends/cuda/common.cuh"

constexpr int PER_THREAD = 4;

// T is unsigned, and the arithmetic wraps. `values` is aligned to 16 bytes.
template <class T>
__global__ void iota(T* values, i64 count, u64 start, u64 step) {
    constexpr int PER_WORD = 8 / sizeof(T), PER_VECTOR = 2 * PER_WORD;
    const auto word_at = [&](i64 first) {
        u64 word = 0;
#pragma unroll
        for (int i = 0; i < PER_WORD; ++i) word |= u64(T(start + (first + i) * step)) << 8 * sizeof(T) * i;
        return word;
    };
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) {
        const i64 first = ((i64(blockIdx.x) * PER_THREAD + j) * blockDim.x + threadIdx.x) * PER_VECTOR;
        if (first + PER_VECTOR <= count) {
            *reinterpret_cast<ulonglong2*>(values + first) = {word_at(first), word_at(first + PER_WORD)};
        } else {
#pragma unroll 1
            for (i64 i = first; i < count; ++i) values[i] = start + i * step;
        }
    }
}
