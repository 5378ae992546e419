// Orders a table's columns so that rows with the same offsets lie side by side, and a tile can skip more of them.
// The table has at most 32 offsets.

#include "backends/cuda/sorting/grid_sort.cuh"

struct TableSort {
    const int* table;      // [offsets, table_stride]
    const int* row_count;  // if not null, only this many of `rows` exist
    int* sorted;           // out: [offsets, sorted_stride]
    u32* order;            // out: [rows], the row of each sorted column
    GridState* state;
    u32* scratch;  // [2 * rows + RADIX_DIGITS * blocks]
    i64 table_stride;
    i64 sorted_stride;
    int offsets;
    int rows;
    int passes;  // how many bytes of a row's key to sort by
};

// The bits at even positions, side by side.
__device__ inline u32 even_bits(u32 bits) {
    bits &= 0x55555555;
    bits = (bits | bits >> 1) & 0x33333333;
    bits = (bits | bits >> 2) & 0x0f0f0f0f;
    bits = (bits | bits >> 4) & 0x00ff00ff;
    return (bits | bits >> 8) & 0x0000ffff;
}

// A mask's key, from the top bit down. Adjacent offsets say much the same, so every other one comes first.
// The key is a place in the Gray code, where neighbours differ in few bits.
__device__ inline u32 key_of(u32 mask, int offsets) {
    u32 key = (even_bits(mask) << offsets / 2 | even_bits(mask >> 1)) << (32 - offsets);
#pragma unroll
    for (int step = 1; step < 32; step <<= 1) key ^= key >> step;
    return key;
}

__global__ void __launch_bounds__(RADIX_DIGITS) sort_table(const TableSort work) {
    Grid grid(work.state);
    const u32 rows = work.row_count ? min(u32(*work.row_count), u32(work.rows)) : work.rows;
    u32 *const masks = work.scratch, *const spare = masks + work.rows, *const totals = spare + work.rows;

    const WarpShare own(rows);
    for (u32 row = own.begin + lane_id(); row < own.end; row += 32) {
        u32 mask = 0;
#pragma unroll
        for (int k = 0; k < 32; ++k) mask |= u32(k < work.offsets && work.table[k * work.table_stride + row] >= 0) << k;
        masks[row] = mask;
    }
    grid_argsort(grid, rows, work.passes, work.order, spare, totals, [&](u32 row, int pass) {
        return key_of(masks[row], work.offsets) >> 8 * (4 - work.passes + pass) & 255;
    });

    // Scattered reads are dear, so only the entries that are there are read.
    for (i64 place = thread_rank(); place < rows; place += thread_count()) {
        const u32 row = work.order[place], mask = masks[row];
        int entries[32];
#pragma unroll
        for (int k = 0; k < 32; ++k) entries[k] = mask >> k & 1 ? __ldg(work.table + k * work.table_stride + row) : -1;
#pragma unroll
        for (int k = 0; k < 32; ++k)
            if (k < work.offsets) __stcs(work.sorted + k * work.sorted_stride + place, entries[k]);
    }
    grid.release();
}
