// Gather, matrix product and scatter in one kernel.
//
// One offset never names an output row twice, so its tiles add to the output without atomics. The offsets take
// turns, which fixes the order of every sum.

#include "backends/cuda/grid.cuh"

// A block multiplies TILE pairs by TILE output channels, DEPTH input channels at a time.
// Each of its SIDE x SIDE threads holds PATCH x PATCH sums.
constexpr int SIDE = 16, PATCH = 4, TILE = SIDE * PATCH, DEPTH = 16, THREADS = SIDE * SIDE;

template <class T>
struct Convolution {
    const T* features;  // [inputs, in_channels]
    const T* weights;   // [volume, in_channels, out_channels]
    T* output;          // [outputs, out_channels], zeroed
    const int* pairs;   // [2, total]
    const i64* offsets;
    i64* fault;
    GridState* state;  // zeroed
    i64 inputs, outputs, in_channels, out_channels, volume, total;

    __device__ bool is_sound() const {
        bool sound = true;
        for (i64 k = thread_rank(); k <= volume; k += thread_count()) sound &= u64(offsets[k]) <= u64(total);
        for (i64 i = thread_rank(); i < total; i += thread_count())
            sound &= u32(pairs[i]) < inputs && u32(pairs[total + i]) < outputs;
        return sound;
    }

    // Up to TILE pairs from `first` to before `end`, with the output channels from `channel`.
    __device__ void add_tile(const T* matrix, i64 first, i64 end, i64 channel) const {
        __shared__ T left[TILE][DEPTH + 1], right[DEPTH][TILE];
        const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
        T sums[PATCH][PATCH] = {};

        for (i64 depth = 0; depth < in_channels; depth += DEPTH) {
#pragma unroll
            for (int i = 0; i < PATCH; ++i) {
                const i64 pair = first + i * SIDE + y, column = channel + i * SIDE + x;
                const bool has_feature = pair < end && depth + x < in_channels;
                const bool has_weight = depth + y < in_channels && column < out_channels;
                left[i * SIDE + y][x] = has_feature ? features[pairs[pair] * in_channels + depth + x] : 0;
                right[y][i * SIDE + x] = has_weight ? matrix[(depth + y) * out_channels + column] : 0;
            }
            __syncthreads();
#pragma unroll
            for (int d = 0; d < DEPTH; ++d)
#pragma unroll
                for (int i = 0; i < PATCH; ++i)
#pragma unroll
                    for (int j = 0; j < PATCH; ++j)
                        sums[i][j] = fma(left[i * SIDE + y][d], right[d][j * SIDE + x], sums[i][j]);
            __syncthreads();
        }

#pragma unroll
        for (int i = 0; i < PATCH; ++i)
#pragma unroll
            for (int j = 0; j < PATCH; ++j) {
                const i64 pair = first + i * SIDE + y, column = channel + j * SIDE + x;
                if (pair < end && column < out_channels)
                    output[pairs[total + pair] * out_channels + column] += sums[i][j];
            }
    }
};

// A cooperative launch. *fault says whether the rulebook points outside its arrays; if so, nothing is added.
template <class T>
__global__ void __launch_bounds__(THREADS) conv(const Convolution<T> work) {
    static_assert(DEPTH == SIDE, "each thread loads one depth of each operand");
    Grid grid(work.state);
    if (!work.is_sound()) work.state->totals[0] = 1;
    grid.sync();
    if (thread_rank() == 0) *work.fault = work.state->totals[0];
    if (work.state->totals[0]) return;

    const i64 across = (work.out_channels + TILE - 1) / TILE;
    for (i64 k = 0; k < work.volume; ++k) {
        const i64 begin = work.offsets[k], end = work.offsets[k + 1];
        if (begin >= end) continue;
        const T* matrix = work.weights + k * work.in_channels * work.out_channels;
        for (i64 tile = blockIdx.x; tile < (end - begin + TILE - 1) / TILE * across; tile += gridDim.x)
            work.add_tile(matrix, begin + tile / across * TILE, end, tile % across * TILE);
        grid.sync();
    }
}
