// Rewrites weights of any float type and strides in the order that packing.cuh describes, padded with zeros.
// So the other kernels have one form, and a transposed or mirrored kernel is only a matter of strides.

#include "ops/conv/cuda/kernels/packing.cuh"

struct Packing {
    const void* weights;
    const void* scale;  // [out_channels], or null for ones
    const void* bias;   // [out_channels], or null for zeros
    u8* packed;
    i64 offset_stride;  // in elements
    i64 in_stride;
    i64 out_stride;
    Dtype weights_type;
    Dtype scale_type;
    Dtype bias_type;
    int offsets;
    int in_channels;
    int out_channels;
    int lines;  // of an input row
    int line_bytes;
    int columns;
    int section_blocks;
    bool fragments;  // for direct.cu
    bool tf32;
};

constexpr int THREADS = 128;

__device__ inline void pack_header(const Packing& work, int first_output, Sum* header) {
    for (int i = threadIdx.x; i < work.columns; i += THREADS) {
        const int output = first_output + i;
        const bool real = output < work.out_channels;
        header[i] = real && work.scale ? read_float(work.scale_type, work.scale, output) : 1;
        header[work.columns + i] = real && work.bias ? read_float(work.bias_type, work.bias, output) : 0;
    }
}

// A thread packs one chunk of a line. Each section's last block packs its header instead.
__global__ void __launch_bounds__(THREADS) pack(const Packing work) {
    const u32 columns = work.columns, chunks = work.line_bytes / CHUNK, panel_bytes = columns * work.line_bytes;
    const u32 section = blockIdx.x / work.section_blocks, block = blockIdx.x % work.section_blocks;
    u8* const start = work.packed + section * section_bytes(work.offsets, work.lines, panel_bytes);
    if (block == work.section_blocks - 1) return pack_header(work, section * columns, reinterpret_cast<Sum*>(start));

    const u32 parts = (columns * chunks + THREADS - 1) / THREADS, panel = block / parts,
              i = block % parts * THREADS + threadIdx.x;
    if (i >= columns * chunks) return;
    const bool across = work.out_stride == 1;  // Neighbouring threads read neighbouring weights.
    const int column = across ? i % columns : i / chunks, chunk = across ? i / columns : i % chunks;
    const int output = section * columns + column, input = (panel % work.lines * chunks + chunk) * PER_CHUNK;
    const i64 from = panel / work.lines * work.offset_stride + output * work.out_stride + input * work.in_stride;
    Sum values[PER_CHUNK] = {};
    with_float_type(work.weights_type, [&](Dtype dtype) {
#pragma unroll
        for (int j = 0; j < PER_CHUNK; ++j)
            if (output < work.out_channels && input + j < work.in_channels)
                values[j] = read_float(dtype, work.weights, from + j * work.in_stride);
    });
    Run<Element, PER_CHUNK> rounded;
#pragma unroll
    for (int j = 0; j < PER_CHUNK; ++j)
        rounded[j] = round_sum(same<Element, float> && work.tf32 ? round_to_tf32(values[j]) : values[j]);

    u8* const to = start + HEADER_BYTES + i64(panel) * panel_bytes;
    if (work.fragments) {
        const u32 run = columns / 8, words_bits = __ffs(chunks) - 1, lane = column / run * 4, within = column % run;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const u32 word = 4 * chunk + j;
            const int byte = fragment_byte(work.line_bytes, within / 2, lane + (word >> words_bits),
                                           word & (chunks - 1), within % 2);
            *reinterpret_cast<u32*>(to + byte) = reinterpret_cast<const u32*>(&rounded)[j];
        }
    } else {
        const u32 byte = swizzled(work.line_bytes, line_of(column, run_length(columns)), chunk * CHUNK);
        *reinterpret_cast<Run<Element, PER_CHUNK>*>(to + byte) = rounded;
    }
}
