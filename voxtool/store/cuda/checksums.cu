// Takes the XXH3 checksums of several arrays at once.
//
// XXH3 (Yann Collet's xxHash specification, for inputs over 240 bytes) adds each 64-byte stripe into eight
// accumulators, and scrambles those after every 16 stripes, which here are a span. A span's sum does not depend
// on the others, so only the scrambling is done in turn.

#include "store/cuda/sources.cuh"

constexpr int STRIPE_BYTES = 64;
constexpr int SPAN_STRIPES = 16;

struct Checksums {
    const Source* sources;  // [count]
    u64* sums;              // [spans, 8]
    u64* checksums;         // [count]
    i64 spans;
    int count;
};

// The stripe that holds the last byte is left to the end.
__device__ inline i64 stripes_of(const Source& array) { return (array.nbytes - 1) / STRIPE_BYTES; }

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

// A warp takes a span, and a lane a quarter of a stripe at a time.
__global__ void sum_spans(const Checksums job) {
    const i64 span = thread_rank() / 32;
    if (span >= job.spans) return;
    const Source array = source_of(job.sources, job.count, &Source::first_span, span);
    const i64 first = (span - array.first_span) * SPAN_STRIPES;
    const int accumulator = lane_id() % 4 * 2;
    u64 sums[2] = {};
    for (int stripe = lane_id() / 4; stripe < SPAN_STRIPES && first + stripe < stripes_of(array); stripe += 8) {
        const u32* words = reinterpret_cast<const u32*>(array.values + (first + stripe) * STRIPE_BYTES) + 2 * accumulator;
        const u64 even = joined(words[0], words[1]), odd = joined(words[2], words[3]);
        sums[0] += stripe_term(even, odd, SECRET[stripe + accumulator]);
        sums[1] += stripe_term(odd, even, SECRET[stripe + accumulator + 1]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        for (int step = 4; step < 32; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
        if (lane_id() < 4) job.sums[8 * span + accumulator + i] = sums[i];
    }
}

// A block of one warp takes an array, and a lane one of its accumulators.
__global__ void finish_checksums(const Checksums job) {
    const Source array = job.sources[blockIdx.x];
    const int accumulator = lane_id() % 8;
    const u64* __restrict__ sums = job.sums + 8 * array.first_span + accumulator;
    const u64 key = key_at(SCRAMBLE_KEY + 8 * accumulator);
    const i64 whole_spans = stripes_of(array) / SPAN_STRIPES;
    u64 value = FIRST_ACCUMULATORS[accumulator];
#pragma unroll 32
    for (i64 span = 0; span < whole_spans; ++span) {
        value += sums[8 * span];
        value = (value ^ value >> 47 ^ key) * PRIME32_1;
    }

    const u32* last = reinterpret_cast<const u32*>(array.values + array.nbytes - STRIPE_BYTES) + 2 * accumulator;
    const u64 word = joined(last[0], last[1]);
    value += sums[8 * whole_spans];
    value += stripe_term(word, __shfl_xor_sync(ALL_LANES, word, 1), key_at(LAST_STRIPE_KEY + 8 * accumulator));

    value ^= key_at(MERGE_KEY + 8 * accumulator);
    const u64 neighbour = __shfl_xor_sync(ALL_LANES, value, 1);
    const u64 folded = value * neighbour ^ __umul64hi(value, neighbour);
    u64 hash = array.nbytes * PRIME64_1 + warp_sum(lane_id() < 8 && accumulator % 2 ? folded : 0);
    hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
    if (lane_id() == 0) job.checksums[blockIdx.x] = hash ^ hash >> 32;
}
