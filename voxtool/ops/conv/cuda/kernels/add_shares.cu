// Adds up the weight gradient's shares in a fixed order, and stores the sums in any float type and strides.

#include "ops/conv/cuda/kernels/pairs.cuh"

struct ShareSum {
    const Shares* shares;  // [offsets]
    const Sum* partial;    // [shares, padded_outputs, padded_inputs]
    void* result;
    const int* order;   // as in matrix_start
    i64 offset_stride;  // in elements
    i64 in_stride;
    i64 out_stride;
    Dtype result_type;
    int offsets;
    int in_channels;
    int out_channels;
    int padded_inputs;
    int padded_outputs;
};

// A warp adds 16 input channels of 8 output channels, so that it reads whole sectors and writes them in either layout.
__global__ void __launch_bounds__(128) add_shares(const ShareSum work) {
    const u32 across = work.padded_inputs / 16, patches = across * (work.padded_outputs / 8);
    const u32 warp = blockIdx.x * (blockDim.x / 32) + warp_id(), offset = warp / patches, patch = warp % patches;
    const int input = patch % across * 16 + lane_id() % 4 * 4, output = patch / across * 8 + lane_id() / 4;
    if (offset >= work.offsets || output >= work.out_channels || input >= work.in_channels) return;

    const Shares shares = work.shares[offset];
    const i64 to =
        matrix_start(work.order, offset, work.offset_stride) + output * work.out_stride + input * work.in_stride;
    const i64 size = i64(work.padded_outputs) * work.padded_inputs;
    const Sum* from = work.partial + shares.first * size + i64(output) * work.padded_inputs + input;
    Sum sums[4] = {};
    constexpr int BATCH = 16;  // loads in flight
    for (int first = 0; first < shares.count; first += BATCH) {
        Run<Sum, 4> parts[BATCH] = {};
#pragma unroll
        for (int j = 0; j < BATCH; ++j, from += size)
            if (first + j < shares.count) parts[j] = load_run<Sum, 4>(from);
#pragma unroll
        for (int j = 0; j < 4 * BATCH; ++j) sums[j % 4] += parts[j / 4][j % 4];
    }

    with_float_type(work.result_type, [&](Dtype dtype) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (input + i < work.in_channels) write_float(dtype, work.result, to + i * work.in_stride, sums[i]);
    });
}
