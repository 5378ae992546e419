// Copies rows of any float type and strides to rows of Element that are padded with zeros to whole chunks.

#include "ops/conv/cuda/kernels/elements.cuh"

struct Padding {
    const void* rows;
    const int* row_count;  // if not null, only this many of `count` exist
    void* padded;
    i64 row_stride;  // in elements
    i64 channel_stride;
    Dtype rows_type;
    int count;
    int channels;
};

// A thread writes one chunk.
__global__ void __launch_bounds__(256) pad(const Padding work) {
    const u32 chunks = (work.channels + PER_CHUNK - 1) / PER_CHUNK;
    const i64 row = thread_rank() / chunks;
    if (row >= work.count || (work.row_count && row >= *work.row_count)) return;
    const int first = (thread_rank() - row * chunks) * PER_CHUNK;
    Run<Element, PER_CHUNK> chunk = {};
    with_float_type(work.rows_type, [&](Dtype dtype) {
#pragma unroll
        for (int i = 0; i < PER_CHUNK; ++i)
            if (first + i < work.channels)
                chunk[i] =
                    round_sum(read_float(dtype, work.rows, row * work.row_stride + (first + i) * work.channel_stride));
    });
    static_cast<Run<Element, PER_CHUNK>*>(work.padded)[thread_rank()] = chunk;
}
