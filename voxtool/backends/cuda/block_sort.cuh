// A radix sort by one block, in time proportional to the values.

#include "backends/cuda/common.cuh"

// Sorts values[0..count), which are below 2^bits. `bits` is 16 or 32, so that the passes end in `values`.
// Every thread of the block must call it. THREADS is the block's size, at least 256.
template <int THREADS>
__device__ void block_sort(u32* values, u32* spare, u32 count, int bits) {
    constexpr int WARPS = THREADS / 32, DIGITS = 256;
    __shared__ u32 places[WARPS][DIGITS], warp_totals[WARPS];
    u32* const own = places[warp_id()];

    // Each warp owns one contiguous share, and moves it in order.
    const u32 share = (count + THREADS - 1) / THREADS * 32;
    const u32 begin = warp_id() * share, end = min(begin + share, count);

    for (int shift = 0; shift < bits; shift += 8) {
        const u32* from = shift & 8 ? spare : values;
        u32* to = shift & 8 ? values : spare;

        for (int digit = lane_id(); digit < DIGITS; digit += 32) own[digit] = 0;
        __syncwarp();
        for (u32 i = begin + lane_id(); i < end; i += 32) atomicAdd(&own[from[i] >> shift & 255], 1u);
        __syncthreads();

        // Thread d turns the warps' counts of digit d into their first places.
        const int warps = threadIdx.x < DIGITS ? WARPS : 0;
        u32 total = 0;
        for (int warp = 0; warp < warps; ++warp) total += places[warp][threadIdx.x];
        u32 place = warp_inclusive_sum(total) - total;
        if (lane_id() == 31) warp_totals[warp_id()] = place + total;
        __syncthreads();
        place += warp_sum(lane_id() < warp_id() ? warp_totals[lane_id()] : 0);
        for (int warp = 0; warp < warps; ++warp) {
            const u32 counted = places[warp][threadIdx.x];
            places[warp][threadIdx.x] = place;
            place += counted;
        }
        __syncthreads();

        for (u32 i = begin + lane_id(); i - lane_id() < end; i += 32) {
            const u32 value = i < end ? from[i] : 0, digit = i < end ? value >> shift & 255 : DIGITS;
            const u32 peers = __match_any_sync(ALL_LANES, digit), earlier = bits_below(peers, lane_id());
            if (i < end) to[own[digit] + earlier] = value;
            __syncwarp();
            if (i < end && !earlier) own[digit] += __popc(peers);
            __syncwarp();
        }
        __syncthreads();
    }
}
