// A radix sort by one block, in time proportional to the values, and its pass, which blocks can also share.

#include "backends/cuda/common/common.cuh"

constexpr int RADIX_DIGITS = 256;

// How often a digit occurs: in the blocks before this one, and in all.
struct DigitCount {
    u32 earlier, all;
};

// Moves values from `from` to `to`, stably ordered by digit_of(value), which is below RADIX_DIGITS.
// Each warp moves one contiguous share, [begin, end), and the shares are in the warps' order.
// Thread d gives combine() this block's count of digit d. Every thread of the block must call this.
// THREADS is the block's size, at least RADIX_DIGITS.
template <int THREADS, class T, class DigitOf, class Combine>
__device__ void radix_pass(const T* from, T* to, u32 begin, u32 end, DigitOf digit_of, Combine combine) {
    constexpr int WARPS = THREADS / 32;
    __shared__ u32 places[WARPS][RADIX_DIGITS], warp_totals[WARPS];
    u32* const own = places[warp_id()];

    for (int digit = lane_id(); digit < RADIX_DIGITS; digit += 32) own[digit] = 0;
    __syncwarp();
    for (u32 i = begin + lane_id(); i < end; i += 32) atomicAdd(&own[digit_of(from[i])], 1u);
    __syncthreads();

    T ahead = begin + lane_id() < end ? from[begin + lane_id()] : T{};

    // Thread d turns the warps' counts of digit d into their first places.
    const int warps = threadIdx.x < RADIX_DIGITS ? WARPS : 0;
    u32 total = 0;
    for (int warp = 0; warp < warps; ++warp) total += places[warp][threadIdx.x];
    const DigitCount count = combine(total);
    u32 place = warp_inclusive_sum(count.all) - count.all;
    if (lane_id() == 31) warp_totals[warp_id()] = place + count.all;
    __syncthreads();
    place += count.earlier + warp_sum(lane_id() < warp_id() ? warp_totals[lane_id()] : 0);
    for (int warp = 0; warp < warps; ++warp) {
        const u32 counted = places[warp][threadIdx.x];
        places[warp][threadIdx.x] = place;
        place += counted;
    }
    __syncthreads();

    for (u32 i = begin + lane_id(); i - lane_id() < end; i += 32) {
        const T value = ahead;
        if (i + 32 < end) ahead = from[i + 32];
        const u32 digit = i < end ? digit_of(value) : RADIX_DIGITS;
        const u32 peers = __match_any_sync(ALL_LANES, digit), earlier = bits_below(peers, lane_id());
        if (i < end) to[own[digit] + earlier] = value;
        __syncwarp();
        if (i < end && !earlier) own[digit] += __popc(peers);
        __syncwarp();
    }
    __syncthreads();
}

// Sorts values[0..count), which are below 2^bits. `bits` is 16 or 32, so that the passes end in `values`.
// Every thread of the block must call it.
template <int THREADS>
__device__ void block_sort(u32* values, u32* spare, u32 count, int bits) {
    const u32 share = (count + THREADS - 1) / THREADS * 32;
    const u32 begin = warp_id() * share, end = min(begin + share, count);
    for (int shift = 0; shift < bits; shift += 8) {
        radix_pass<THREADS>(
            shift & 8 ? spare : values, shift & 8 ? values : spare, begin, end,
            [=](u32 value) { return value >> shift & 255; }, [](u32 total) { return DigitCount{0, total}; });
    }
}
