// The arguments of every forward kernel, dense or grouped.

#include "ops/conv/cuda/kernels/elements.cuh"

struct Convolution {
    const u8* features;       // [inputs, row_bytes]
    const u8* packed;         // the weights, from the pack.cu beside the kernel
    const int* table;         // [offsets, table_stride]: each output's input row; any other number means none
    const int* order;         // the output row of each of the table's columns, or null for the same
    const int* row_count;     // if not null, only this many of `outputs` exist
    const Element* residual;  // like `output`, or null
    Element* output;          // [outputs, out_channels]
    i64 table_stride;
    int feature_pitch;  // bytes from row to row
    int output_pitch;   // elements
    int residual_pitch;
    int inputs;
    int outputs;
    int offsets;
    int row_bytes;
    int out_channels;
    bool relu;
    // Only the grouped kernels read the rest.
    int sections;
    int stripe;         // so many blocks in a row have one section, which keeps its weights in the L1 cache
    const void* terms;  // from pack.cu: [out_channels, 2] of Sum, the scale and the bias
};

// The table comes from far away, so the loads of this many offsets are in flight together.
constexpr int WINDOW = 27;

__device__ inline u32 output_rows(const Convolution& work) { return existing_rows(work.row_count, work.outputs); }
