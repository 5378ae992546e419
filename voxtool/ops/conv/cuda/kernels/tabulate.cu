// Makes a table from a rulebook's pairs, which may come from a file, and so checks them.

#include "backends/cuda/common/common.cuh"

struct Tabulation {
    const int* sources;  // [pairs]
    const int* targets;  // [pairs]
    const i64* starts;   // [offsets + 1]: where each offset's pairs begin
    int* table;          // out: [offsets, outputs], filled with -1 before
    u32* counter;        // out: [offsets]
    i64* fault;          // out: set to 1 if a pair or a row does not exist, or an offset names a target twice
    i64 pairs;
    int offsets;
    int inputs;
    int outputs;
};

// A thread takes one pair, and one offset.
__global__ void __launch_bounds__(256) tabulate(const Tabulation work) {
    const i64 i = thread_rank();
    if (i < work.offsets) {
        const i64 begin = work.starts[i], end = work.starts[i + 1];
        if (begin < 0 || begin > end || end > work.pairs) *work.fault = 1;
        work.counter[i] = end - begin;
    }
    if (i >= work.pairs || i < work.starts[0] || i >= work.starts[work.offsets]) return;
    int offset = 0;
    for (int step = 1 << (31 - __clz(work.offsets)); step > 0; step >>= 1)
        if (offset + step < work.offsets && work.starts[offset + step] <= i) offset += step;
    const u32 source = work.sources[i], target = work.targets[i];
    if (source >= work.inputs || target >= work.outputs ||
        atomicExch(work.table + i64(offset) * work.outputs + target, source) >= 0)
        *work.fault = 1;
}

constexpr int THREADS = 256, ENTRIES = 16;

// A thread's entries in the stretch of one offset that its block checks. Those past the table's end are -1.
// All offsets pass through the rows together, from the last: the builder's latest writes are still in the cache.
struct Stretch {
    u32 offset, first;
    int entries[ENTRIES];

    __device__ Stretch(const int* table, int offsets, int outputs)
        : offset(blockIdx.x % offsets),
          first((gridDim.x - 1 - blockIdx.x) / offsets * THREADS * ENTRIES + threadIdx.x) {
        const int* const line = table + i64(offset) * outputs;
#pragma unroll
        for (int i = 0; i < ENTRIES; ++i) entries[i] = row(i) < outputs ? line[row(i)] : -1;
    }

    __device__ u32 row(int i) const { return first + i * THREADS; }
};

struct TableCheck {
    const int* table;  // [offsets, outputs]
    u32* counter;      // out: [offsets], zeroed before
    i64* fault;        // out: set to 1 if a row does not exist
    int offsets;
    int inputs;
    int outputs;
};

// The same for a rulebook that has a table already.
__global__ void __launch_bounds__(THREADS) check_table(const TableCheck work) {
    __shared__ u32 counts[THREADS / 32];
    const Stretch own(work.table, work.offsets, work.outputs);
    u32 count = 0;
    bool sound = true;
#pragma unroll
    for (const int source : own.entries) {
        count += source >= 0;
        sound &= source >= -1 && source < work.inputs;
    }
    if (!sound) *work.fault = 1;

    // The counters share a cache line, so an addition from each warp would take longer than reading the table.
    count = warp_sum(count);
    if (lane_id() == 0) counts[warp_id()] = count;
    __syncthreads();
    count = warp_sum(lane_id() < THREADS / 32 ? counts[lane_id()] : 0);
    if (threadIdx.x == 0 && count) atomicAdd(work.counter + own.offset, count);
}

struct OppositeCheck {
    const int* table;     // [offsets, outputs]
    const int* opposite;  // [offsets, inputs]
    i64* fault;           // out: set to 1 if an entry of `table` does not lead back to its column
    i64 opposite_stride;
    int offsets;
    int inputs;
    int outputs;
};

// The input gradient is only right on a table that has the same pairs, swapped.
__global__ void __launch_bounds__(THREADS) check_opposite(const OppositeCheck work) {
    const Stretch own(work.table, work.offsets, work.outputs);
    const int* const back = work.opposite + own.offset * work.opposite_stride;
    u32 differences = 0;
#pragma unroll
    for (int i = 0; i < ENTRIES; ++i) {
        const u32 source = own.entries[i];
        differences |= own.row(i) ^ (source < work.inputs ? back[source] : own.row(i));
    }
    if (differences) *work.fault = 1;
}
