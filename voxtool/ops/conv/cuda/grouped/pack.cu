// Rewrites a grouped layer's weights, of any float type and strides, in the order of listed.cu or cached.cu.

#include "ops/conv/cuda/grouped/diagonal.cuh"

struct GroupedPacking {
    const void* weights;
    const int* order;   // as in matrix_start
    const void* scale;  // [out_channels], or null for ones
    const void* bias;   // [out_channels], or null for zeros
    Sum* terms;         // out: [out_channels, 2]
    Element* packed;    // out: [sections, offsets, panel_values]
    i64 values;
    i64 offset_stride;  // in elements
    i64 group_stride;
    i64 in_stride;
    i64 out_stride;
    Dtype weights_type;
    Dtype scale_type;
    Dtype bias_type;
    int offsets;
    int out_channels;
    int group_inputs;
    int group_outputs;
    int panel_values;
    int members;  // the units of a section, or 1
    int member_outputs;
    bool diagonal;  // for cached.cu
    bool tf32;
};

// A weight of a section's member. The input counts from the member's first group.
struct Place {
    u32 member, output, input;
};

__device__ inline Place in_units(const GroupedPacking& work, u32 i) {
    const u32 weight = i / PER_CHUNK / work.members * PER_CHUNK + i % PER_CHUNK, output = weight / work.group_inputs;
    const u32 group = output / work.group_outputs;
    return {i / PER_CHUNK % work.members, output, group * work.group_inputs + weight % work.group_inputs};
}

// Lane 4g + t has word t of a block's chunk, for its output g.
__device__ inline Place on_diagonal(const GroupedPacking& work, u32 i) {
    constexpr u32 PER_WORD = (PER_CHUNK + 3) / 4;
    const Diagonal diagonal = {work.group_inputs, work.group_outputs, work.member_outputs};
    const u32 lane = i / PER_CHUNK % 32;
    int block = i / PER_CHUNK / 32 * 4 + i / PER_WORD % 4, eight = 0;
    while (8 * eight < work.member_outputs && block >= diagonal.blocks(eight)) block -= diagonal.blocks(eight++);
    const u32 chunk = diagonal.first_chunk(eight) + block;
    return {0, 8 * eight + lane / 4, chunk * PER_CHUNK + lane % 4 * PER_WORD + i % PER_WORD};
}

// A thread packs one value, and the terms of one channel.
__global__ void __launch_bounds__(256) pack_groups(const GroupedPacking work) {
    const i64 i = thread_rank();
    if (i < work.out_channels) {
        work.terms[2 * i] = work.scale ? read_float(work.scale_type, work.scale, i) : 1;
        work.terms[2 * i + 1] = work.bias ? read_float(work.bias_type, work.bias, i) : 0;
    }
    if (i >= work.values) return;
    const u32 panel = i / work.panel_values, within = i - i64(panel) * work.panel_values;
    const Place place = work.diagonal ? on_diagonal(work, within) : in_units(work, within);
    const u32 first = (panel / work.offsets * work.members + place.member) * work.member_outputs;
    const u32 output = first + place.output, group = output / work.group_outputs;
    const u32 input = place.input - (group - first / work.group_outputs) * work.group_inputs;
    Sum value = 0;
    if (place.output < work.member_outputs && output < work.out_channels && input < work.group_inputs)
        value = read_float(work.weights_type, work.weights,
                           matrix_start(work.order, panel % work.offsets, work.offset_stride) +
                               group * work.group_stride + input * work.in_stride +
                               output % work.group_outputs * work.out_stride);
    work.packed[i] = round_sum(same<Element, float> && work.tf32 ? round_to_tf32(value) : value);
}
