// The part of a section's weights that cached.cu multiplies: for each eight output channels, the chunks of the input
// row that their groups read. Each such block is one word in every lane, and they are numbered in that order.

#include "ops/conv/cuda/kernels/elements.cuh"

struct Diagonal {
    int group_inputs, group_outputs, outputs;

    __device__ constexpr int first_chunk(int eight) const {
        return 8 * eight / group_outputs * group_inputs / PER_CHUNK;
    }
    __device__ constexpr int end_chunk(int eight) const {
        const int end = 8 * eight + 8 < outputs ? 8 * eight + 8 : outputs;
        return ((end + group_outputs - 1) / group_outputs * group_inputs + PER_CHUNK - 1) / PER_CHUNK;
    }
    __device__ constexpr int blocks(int eight) const { return end_chunk(eight) - first_chunk(eight); }
};
