// How the weight gradient's blocks share the pairs, and how a block finds its own in the table.

#include "ops/conv/cuda/kernels/elements.cuh"

// An offset's pairs are cut into `count` shares, which are numbered from `first`.
struct Shares {
    int first, count;
};

// The offset of a share, or -1 for one that is left over. Offsets get at most `total` shares, which is at least
// their number, in proportion to their work: their pairs, and `scanning` for finding them. So the blocks finish
// together, and also pass through the rows together, which keeps those in the cache. Any `counter` is safe. The whole
// warp calls this.
__device__ inline int find_share(const u32* counter, int offsets, u32 scanning, int total, int share, Shares& found) {
    const auto work_of = [&](int k) { return min(counter[k], 1u << 31) + scanning; };
    u64 work = 0;
    for (int k = lane_id(); k < offsets; k += 32) work += work_of(k);
    work = warp_sum(work);

    // Rounding up wastes between 0 and 1 share an offset. Each lane tries one allowance; lane 0's always fits.
    float rate = (total - offsets + lane_id() * offsets / 32) * 0.9999f / max(work, 1ull);
    int used = offsets;
#pragma unroll 9
    for (int k = 0; k < offsets; ++k) used += int(work_of(k) * rate);
    rate = __shfl_sync(ALL_LANES, rate, __popc(__ballot_sync(ALL_LANES, used <= total)) - 1);

    int before = 0;
    for (int first = 0; first < offsets; first += 32) {
        const int count = first + lane_id() < offsets ? 1 + int(work_of(first + lane_id()) * rate) : 0;
        const int end = before + warp_inclusive_sum(count);
        if (const u32 past = __ballot_sync(ALL_LANES, share < end)) {
            const int lane = __ffs(past) - 1;
            found = {__shfl_sync(ALL_LANES, end - count, lane), __shfl_sync(ALL_LANES, count, lane)};
            return first + lane;
        }
        before = __shfl_sync(ALL_LANES, end, 31);
    }
    return -1;
}

// The (input row, output row) pairs in every `count`th segment of one line of a table, in the order of the rows.
// They are queued in shared memory, so that no product is wasted on a missing row. Every thread makes every call.
template <int WARPS, int ENTRIES>
class PairQueue {
public:
    static constexpr u32 SEGMENT = 32 * WARPS * ENTRIES, CAPACITY = 2 * SEGMENT;
    static_assert((CAPACITY & (CAPACITY - 1)) == 0);

    struct Memory {
        u32 counts[32];
        uint2 pairs[CAPACITY];
    };

    __device__ PairQueue(Memory* memory, const int* line, u32 inputs, u32 outputs, u32 first, u32 count)
        : memory(memory), line(kept(line)), inputs(inputs), outputs(outputs), step(count * SEGMENT) {
        const u32 all = (outputs + SEGMENT - 1) / SEGMENT;
        segments = first < all ? (all - first + count - 1) / count : 0;
        row = kept(first * SEGMENT + warp_id() * 32 * ENTRIES + lane_id());
        read_segment();
    }

    // Takes `wanted` pairs, or what is left, and returns their number. `wanted` is the same each time, and a
    // power of two up to SEGMENT. They stay at `place` in the memory until the next call.
    __device__ u32 take(u32 wanted, u32& place) {
        while (tail - head < wanted && segments) add_segment();
        const u32 taken = min(tail - head, wanted);
        place = head % CAPACITY;
        head += taken;
        return taken;
    }

private:
    __device__ void read_segment() {
        const int left = segments ? outputs - row : 0;
        const int* const from = line + row;
#pragma unroll
        for (int i = 0; i < ENTRIES; ++i) ahead[i] = 32 * i < left ? __ldcs(from + 32 * i) : -1;
    }

    __device__ void add_segment() {
        u32 present[ENTRIES], count = 0;
#pragma unroll
        for (int i = 0; i < ENTRIES; ++i) count += __popc(present[i] = __ballot_sync(ALL_LANES, ahead[i] < inputs));
        if (lane_id() == 0) memory->counts[warp_id()] = count;
        __syncthreads();
        u32 place = tail;
        const auto counts = load_run<u32, WARPS>(memory->counts);
#pragma unroll
        for (int warp = 0; warp < WARPS; ++warp) {
            place = warp == warp_id() ? tail : place;
            tail += counts[warp];
        }
#pragma unroll
        for (int i = 0; i < ENTRIES; ++i) {
            const u32 own = (place + bits_below(present[i], lane_id())) % CAPACITY;
            store_shared_if(ahead[i] < inputs, memory->pairs + own, {ahead[i], row + 32 * i});
            place += __popc(present[i]);
        }
        row += step, --segments;
        read_segment();
        __syncthreads();
    }

    Memory* const memory;
    const int* const line;
    const u32 inputs, outputs, step;
    u32 segments, row, head = 0, tail = 0, ahead[ENTRIES];
};
