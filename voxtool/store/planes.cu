// Splits 32-bit values into byte planes, and takes their XXH3 checksum, for several arrays at once.
//
// XXH3 (Yann Collet's xxHash specification, for inputs over 240 bytes) adds each 64-byte stripe into eight
// accumulators, and scrambles those after every 16 stripes, which here are a span. A span's sum does not depend
// on the others, so only the scrambling is done in turn.

#include "backends/cuda/common/common.cuh"

constexpr int MOST_ARRAYS = 16;
constexpr int STRIPE_VALUES = 16;
constexpr int SPAN_STRIPES = 16;

struct Split {
    const u32* values;  // [length]
    u32* planes;        // [count, ceil(length / 4)]: byte i of each value
    u64* sums;          // [spans, 8]
    u64* checksum;
    i64 length;
    i64 first_span;  // counted over all the arrays
    int count;

    // The stripe that holds the last byte is left to the end.
    __device__ i64 stripes() const { return (length - 1) / STRIPE_VALUES; }
};

struct Splits {
    Split arrays[MOST_ARRAYS];
    i64 spans;
    int count;
};

__device__ const u64 SECRET[24] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af,
};
constexpr u64 PRIME32_1 = 0x9e3779b1, PRIME64_1 = 0x9e3779b185ebca87;
__device__ const u64 FIRST_ACCUMULATORS[8] = {
    0xc2b2ae3d,         PRIME64_1,  0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
    0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, PRIME32_1,
};
constexpr int SCRAMBLE_KEY = 128, LAST_STRIPE_KEY = 121, MERGE_KEY = 11;

// The secret's eight bytes from `offset`.
__device__ inline u64 key_at(int offset) {
    const int word = offset / 8, shift = offset % 8 * 8;
    return shift ? SECRET[word] >> shift | SECRET[word + 1] << (64 - shift) : SECRET[word];
}

__device__ inline u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }

// What a stripe adds to one accumulator, from that accumulator's word and its neighbour's.
__device__ inline u64 stripe_term(u64 own, u64 neighbour, u64 key) {
    const u64 keyed = own ^ key;
    return neighbour + u64(u32(keyed)) * u32(keyed >> 32);
}

// A warp takes a span, and a lane four values at a time.
__global__ void split_and_sum(const Splits job) {
    i64 span = thread_rank() / 32;
    if (span >= job.spans) return;
    int which = 0;
    while (which + 1 < job.count && job.arrays[which + 1].first_span <= span) ++which;
    const Split array = job.arrays[which];
    span -= array.first_span;

    const i64 plane_words = (array.length + 3) / 4;
    const int accumulator = lane_id() % 4 * 2;
    u64 sums[2] = {};
    for (int stripe = lane_id() / 4; stripe < SPAN_STRIPES; stripe += 8) {
        const i64 first = (span * SPAN_STRIPES + stripe) * STRIPE_VALUES + 2 * accumulator;
        if (first >= array.length) break;
        u32 values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] = first + i < array.length ? array.values[first + i] : 0;
        for (int plane = 0; plane < array.count; ++plane) {
            u32 bytes = 0;
#pragma unroll
            for (int i = 0; i < 4; ++i) bytes |= (values[i] >> 8 * plane & 0xff) << 8 * i;
            array.planes[plane * plane_words + first / 4] = bytes;
        }
        if (first / STRIPE_VALUES < array.stripes()) {
            const u64 even = joined(values[0], values[1]), odd = joined(values[2], values[3]);
            sums[0] += stripe_term(even, odd, SECRET[stripe + accumulator]);
            sums[1] += stripe_term(odd, even, SECRET[stripe + accumulator + 1]);
        }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        for (int step = 4; step < 32; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
        if (lane_id() < 4) array.sums[8 * span + accumulator + i] = sums[i];
    }
}

// A block of one warp takes an array, and a lane one of its accumulators.
__global__ void finish_checksums(const Splits job) {
    const Split array = job.arrays[blockIdx.x];
    const int accumulator = lane_id() % 8;
    const u64* __restrict__ sums = array.sums + accumulator;
    const u64 key = key_at(SCRAMBLE_KEY + 8 * accumulator);
    const i64 whole_spans = array.stripes() / SPAN_STRIPES;
    u64 value = FIRST_ACCUMULATORS[accumulator];
#pragma unroll 32
    for (i64 span = 0; span < whole_spans; ++span) {
        value += sums[8 * span];
        value = (value ^ value >> 47 ^ key) * PRIME32_1;
    }

    const u32* last = array.values + array.length - STRIPE_VALUES + 2 * accumulator;
    const u64 word = joined(last[0], last[1]);
    value += sums[8 * whole_spans];
    value += stripe_term(word, __shfl_xor_sync(ALL_LANES, word, 1), key_at(LAST_STRIPE_KEY + 8 * accumulator));

    value ^= key_at(MERGE_KEY + 8 * accumulator);
    const u64 neighbour = __shfl_xor_sync(ALL_LANES, value, 1);
    const u64 folded = value * neighbour ^ __umul64hi(value, neighbour);
    u64 hash = 4 * array.length * PRIME64_1 + warp_sum(lane_id() < 8 && accumulator % 2 ? folded : 0);
    hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
    if (lane_id() == 0) *array.checksum = hash ^ hash >> 32;
}
