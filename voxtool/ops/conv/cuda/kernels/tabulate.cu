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

struct TableCheck {
    const int* table;  // [offsets, outputs]
    u32* counter;      // out: [offsets], zeroed before
    i64* fault;        // out: set to 1 if a row does not exist
    int parts;         // the blocks of one offset
    int inputs;
    int outputs;
};

// The same for a rulebook that has a table already.
__global__ void __launch_bounds__(256) check_table(const TableCheck work) {
    const u32 offset = blockIdx.x / work.parts;
    const int* const line = work.table + i64(offset) * work.outputs;
    u32 count = 0;
    bool sound = true;
#pragma unroll 8
    for (i64 row = blockIdx.x % work.parts * 256 + threadIdx.x; row < work.outputs; row += work.parts * 256) {
        count += line[row] >= 0;
        sound &= line[row] >= -1 && line[row] < work.inputs;
    }
    if (!sound) *work.fault = 1;
    count = warp_sum(count);
    if (lane_id() == 0 && count) atomicAdd(work.counter + offset, count);
}

struct OppositeCheck {
    const int* table;     // [offsets, outputs]
    const int* opposite;  // [offsets, inputs]
    i64* fault;           // out: set to 1 if an entry of `table` does not lead back to its column
    i64 opposite_stride;
    int parts;
    int inputs;
    int outputs;
};

// The input gradient is only right on a table that has the same pairs, swapped.
__global__ void __launch_bounds__(256) check_opposite(const OppositeCheck work) {
    const i64 offset = blockIdx.x / work.parts;
    const int* const line = work.table + offset * work.outputs;
    const int* const back = work.opposite + offset * work.opposite_stride;
    bool sound = true;
#pragma unroll 8
    for (i64 row = blockIdx.x % work.parts * 256 + threadIdx.x; row < work.outputs; row += work.parts * 256)
        if (const u32 source = line[row]; source < work.inputs) sound &= back[source] == row;
    if (!sound) *work.fault = 1;
}
