// The order of the packed weights.
//
// They have a section for each `columns` output channels: the scales, the biases, and then a panel for each offset and
// each line of an input row. For direct.cu a panel has the fragments that each lane loads, and otherwise a swizzled
// line for each column. Either way the channels are permuted, so that a lane's sums are adjacent channels.
// Split weights have two panels in place of one: the leading parts, and then the corrections.

#include "ops/conv/cuda/kernels/split.cuh"

constexpr int HEADER_BYTES = 2048;

__device__ inline i64 section_bytes(int offsets, int lines, int panel_bytes) {
    return HEADER_BYTES + i64(offsets) * lines * panel_bytes;
}

// In swizzled panels a lane sums two of every eight columns, which become runs of this many channels.
__device__ constexpr int run_length(int columns) { return columns % 32 == 0 ? 8 : columns % 16 == 0 ? 4 : 2; }

// The line of a section's channel.
__device__ inline int line_of(int channel, int run) {
    const int within = channel & (4 * run - 1), place = channel & (run - 1);
    return channel - within + place / 2 * 8 + within / run * 2 + place % 2;
}

// In direct.cu, where a lane finds a word of its quarter of a line, for the upper or lower half of 16 columns.
__device__ constexpr int fragment_byte(int line_bytes, int sixteen, int lane, int word, int half) {
    return 16 * sixteen * line_bytes + word / 2 * 512 + lane * (line_bytes == 16 ? 8 : 16) + word % 2 * 8 + half * 4;
}
