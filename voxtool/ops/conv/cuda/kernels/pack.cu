// Rewrites weights of any float type and strides in the order that packing.cuh describes, padded with zeros.
// So the other kernels have one form, and a transposed or mirrored kernel is only a matter of strides.

#include "ops/conv/cuda/kernels/packing.cuh"

struct Packing {
    const void* weights;
    const int* order;   // as in matrix_start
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
    bool split;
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

using Words = Run<u32, CHUNK / 4>;

// Stores a chunk of a column's line in its place in a panel.
__device__ inline void store_chunk(const Packing& work, u8* panel, int column, int chunk, const Words& words) {
    if (!work.fragments) {
        const u32 byte = swizzled(work.line_bytes, line_of(column, run_length(work.columns)), chunk * CHUNK);
        *reinterpret_cast<Words*>(panel + byte) = words;
        return;
    }
    const u32 chunks = work.line_bytes / CHUNK, words_bits = __ffs(chunks) - 1;
    const u32 run = work.columns / 8, lane = column / run * 4, within = column % run;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const u32 word = 4 * chunk + j;
        const int byte =
            fragment_byte(work.line_bytes, within / 2, lane + (word >> words_bits), word & (chunks - 1), within % 2);
        *reinterpret_cast<u32*>(panel + byte) = words[j];
    }
}

// A thread packs one chunk of a line. Each section's last block packs its header instead.
__global__ void __launch_bounds__(THREADS) pack(const Packing work) {
    const u32 columns = work.columns, chunks = work.line_bytes / CHUNK, part_bytes = columns * work.line_bytes,
              panel_bytes = part_bytes << work.split;
    const u32 section = blockIdx.x / work.section_blocks, block = blockIdx.x % work.section_blocks;
    u8* const start = work.packed + section * section_bytes(work.offsets, work.lines, panel_bytes);
    if (block == work.section_blocks - 1) return pack_header(work, section * columns, reinterpret_cast<Sum*>(start));

    const u32 parts = (columns * chunks + THREADS - 1) / THREADS, panel = block / parts,
              i = block % parts * THREADS + threadIdx.x;
    if (i >= columns * chunks) return;
    // Neighbouring threads read neighbouring weights, and two of them write a whole sector.
    const u32 together = work.out_stride == 1 ? min(chunks, 2u) : chunks;
    const int column = i / together % columns, chunk = i / together / columns * together + i % together;
    const int output = section * columns + column, input = (panel % work.lines * chunks + chunk) * PER_CHUNK;
    const i64 from = matrix_start(work.order, panel / work.lines, work.offset_stride) + output * work.out_stride +
                     input * work.in_stride;
    Sum values[PER_CHUNK] = {};
    with_float_type(work.weights_type, [&](Dtype dtype) {
#pragma unroll
        for (int j = 0; j < PER_CHUNK; ++j)
            if (output < work.out_channels && input + j < work.in_channels)
                values[j] = read_float(dtype, work.weights, from + j * work.in_stride);
    });
    u8* const to = start + HEADER_BYTES + i64(panel) * panel_bytes;
    if (same<Element, float> && work.split) {
        Words leading, correction;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const Parts parts = split<true>(values[j % PER_CHUNK]);
            leading[j] = parts.leading, correction[j] = parts.correction;
        }
        store_chunk(work, to, column, chunk, leading);
        return store_chunk(work, to + part_bytes, column, chunk, correction);
    }
    Run<Element, PER_CHUNK> rounded;
#pragma unroll
    for (int j = 0; j < PER_CHUNK; ++j)
        rounded[j] = round_sum(same<Element, float> && work.tf32 ? round_to_tf32(values[j]) : values[j]);
    Words words;
    memcpy(&words, &rounded, CHUNK);
    store_chunk(work, to, column, chunk, words);
}
