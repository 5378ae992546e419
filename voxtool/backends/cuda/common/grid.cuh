// Barriers and prefix sums across a whole grid, so that one launch can run several phases.
// The launch must be cooperative, with at most MAX_GRID_BLOCKS blocks, and every thread makes every call.
// Data that an earlier phase wrote must be read with ordinary loads, never __ldg or const __restrict__.

#include "backends/cuda/common/memory.cuh"

constexpr int MAX_GRID_BLOCKS = 1024;

// Zeroed before the launch, or by the previous launch's release(). runtime.GRID_STATE_BYTES is its size.
struct GridState {
    u32 arrivals;
    u32 departures;
    u64 totals[15];                   // for the kernel's own use
    u64 block_sums[MAX_GRID_BLOCKS];  // a scan's number in the top byte, and one block's sum below it
};

class Grid {
public:
    __device__ explicit Grid(GridState* state) : state(state) {}

    // Waits for every thread, and makes their earlier writes visible.
    __device__ void sync() {
        ++barriers;
        __syncthreads();
        if (threadIdx.x == 0) {
            signal_arrival(&state->arrivals);
            while (read_arrivals(&state->arrivals) < barriers * gridDim.x) {
            }
        }
        __syncthreads();
    }

    // Calls store(i, item, sum of the weights before i) for each i < length, and returns the total weight.
    // load(i) gives the item and runs twice; weigh(item) gives a u32 below 2^27; Item{} must weigh 0.
    // Call sync() before reading what store wrote, and before another scan.
    template <class Load, class Weigh, class Store>
    __device__ u64 scan(i64 length, Load load, Weigh weigh, Store store) {
        using Item = decltype(load(i64{}));
        constexpr int BATCH = 4;  // loads in flight per thread

        // Each warp owns one contiguous share.
        const i64 share = (length + thread_count() - 1) / thread_count() * 32;
        const i64 begin = uniform(thread_rank() >> 5) * share;
        const i64 end = min(begin + share, length);
        const auto load_batch = [&](i64 first, Item(&items)[BATCH]) {
#pragma unroll
            for (int j = 0; j < BATCH; ++j) items[j] = first + 32 * j < end ? load(first + 32 * j) : Item{};
        };

        // The sums go backwards, so that what the stores need first is still in the registers, and then in the cache.
        Item items[BATCH];
        u64 sum = 0;
#pragma unroll 1
        for (i64 batch = (end - begin + 32 * BATCH - 1) / (32 * BATCH) - 1; batch >= 0; --batch) {
            load_batch(begin + batch * (32 * BATCH) + lane_id(), items);
#pragma unroll
            for (int j = 0; j < BATCH; ++j) sum += weigh(items[j]);
        }

        u64 total;
        u64 before = sum_before_warp(warp_count(sum), total);
#pragma unroll 1
        for (i64 first = begin; first < end; first += 32 * BATCH) {
            if (first > begin) load_batch(first + lane_id(), items);
#pragma unroll
            for (int j = 0; j < BATCH; ++j) {
                const u32 weight = weigh(items[j]);
                const u32 through = __any_sync(ALL_LANES, weight) ? warp_inclusive_sum(weight) : 0;
                const i64 i = first + 32 * j + lane_id();
                if (i < end) store(i, items[j], before + (through - weight));
                before += __shfl_sync(ALL_LANES, through, 31);
            }
        }
        return total;
    }

    // A kernel's last call, if the state is to serve the next launch: the last block to leave zeroes it.
    __device__ void release() {
        __syncthreads();
        if (warp_id() > 0) return;
        __threadfence();
        if (!__any_sync(ALL_LANES, lane_id() == 0 && atomicAdd(&state->departures, 1u) == gridDim.x - 1)) return;
        reinterpret_cast<u32*>(state)[lane_id()] = 0;
        for (u32 block = lane_id(); block < gridDim.x; block += 32) state->block_sums[block] = 0;
    }

private:
    // Given each warp's sum, the sum over all earlier warps of the grid, and the total.
    __device__ u64 sum_before_warp(u64 sum, u64& total) {
        constexpr int TAG = 56;
        __shared__ u64 warp_sums[32], earlier_blocks[32], all_blocks[32];
        const bool names_a_warp = lane_id() < int(blockDim.x >> 5);
        const u64 tag = ++scans;

        if (lane_id() == 0) warp_sums[warp_id()] = sum;
        __syncthreads();
        const u64 of_warp = names_a_warp ? warp_sums[lane_id()] : 0;
        if (warp_id() == 0) {
            const u64 of_block = warp_count(of_warp);
            if (lane_id() == 0) atomicExch(&state->block_sums[blockIdx.x], tag << TAG | of_block);
        }

        u64 earlier = 0, all = 0;
#pragma unroll 1
        for (u32 block = threadIdx.x; block < gridDim.x; block += blockDim.x) {
            u64 tagged;
            do tagged = poll(&state->block_sums[block]);
            while (tagged >> TAG != tag);
            all += tagged ^ tag << TAG;
            if (block < blockIdx.x) earlier = all;
        }
        earlier = warp_count(earlier);
        all = warp_count(all);
        if (lane_id() == 0) {
            earlier_blocks[warp_id()] = earlier;
            all_blocks[warp_id()] = all;
        }
        __syncthreads();
        total = warp_count(names_a_warp ? all_blocks[lane_id()] : 0);
        return warp_count((names_a_warp ? earlier_blocks[lane_id()] : 0) + (lane_id() < warp_id() ? of_warp : 0));
    }

    GridState* state;
    u32 barriers = 0, scans = 0;
};
