// Ends a grouped weight gradient. It takes each group's block out of its bundle's sums, adds the shares in a fixed
// order, and stores the result in any float type and strides.

#include "ops/conv/cuda/kernels/elements.cuh"

struct Collection {
    const Sum* partial;  // [shares, offsets, bundle_groups * group_inputs, out_channels]
    void* result;        // [offsets, group_inputs, out_channels]
    const int* order;    // as in matrix_start
    i64 offset_stride;   // in elements
    i64 in_stride;
    i64 out_stride;
    Dtype result_type;
    int shares;
    int offsets;
    int group_inputs;
    int group_outputs;
    int bundle_groups;
    int out_channels;
};

// A block makes 32 values. Its warps, of which there may be up to 32, take turns along the shares.
__global__ void __launch_bounds__(1024) collect(const Collection work) {
    __shared__ Sum parts[32][32];
    const u32 across = (work.out_channels + 31) / 32, line = blockIdx.x / across, warps = blockDim.x / 32;
    const u32 output = blockIdx.x % across * 32 + lane_id();
    const u32 offset = line / work.group_inputs, input = line % work.group_inputs;
    const i64 lines = work.bundle_groups * work.group_inputs, size = work.offsets * lines * work.out_channels;
    const u32 member = output / work.group_outputs % work.bundle_groups;
    const Sum* const from = work.partial + (offset * lines + member * work.group_inputs + input) * work.out_channels;
    Sum sum = 0;
    if (output < work.out_channels) {
#pragma unroll 8
        for (int share = warp_id(); share < work.shares; share += warps) sum += from[share * size + output];
    }
    parts[warp_id()][lane_id()] = sum;
    __syncthreads();
    if (warp_id() || output >= work.out_channels) return;
    for (int warp = 1; warp < warps; ++warp) sum += parts[warp][lane_id()];
    const i64 start = matrix_start(work.order, offset, work.offset_stride);
    write_float(work.result_type, work.result, start + input * work.in_stride + output * work.out_stride, sum);
}
