// Writes back what it is given, by way of dynamic shared memory.

#include "backends/cuda/common/common.cuh"

constexpr int POINTS = 2;
enum class Colour : u8 { RED, GREEN };

struct Point {
    u16 tag;
    double weight;
};

template <class T>
struct Echo {
    bool flag;
    T* __restrict__ out;  // [12]
    int small, words;
    float factor;
    i64 sizes[1 + DIMS];
    Colour colour;
    Point first, others[POINTS];

    __device__ float residue() const { return factor * factor - float(first.weight); }
};

template <class T>
__global__ void __launch_bounds__(32) echo(const Echo<T> given) {
    extern __shared__ double room[];
    double* last = room + given.words - 1;
    if (threadIdx.x == 31) *last = given.small;
    __syncthreads();
    if (threadIdx.x) return;
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 0
#endif
    const double values[] = {double(given.flag),
                             *last,
                             given.factor,
                             double(given.sizes[0]),
                             double(given.sizes[1]),
                             double(given.sizes[DIMS]),
                             double(int(given.colour)),
                             double(given.first.tag),
                             given.others[0].weight,
                             given.others[1].weight,
                             given.residue(),
                             __CUDA_ARCH__};
    for (int i = 0; i < 12; ++i) given.out[i] = values[i];
}

// Python does not see a field that follows a method.
struct Hidden {
    int* out;
    __device__ int twice() const { return 2 * late; }
    int late;
};

__global__ void hidden(const Hidden given) { *given.out = given.twice(); }
