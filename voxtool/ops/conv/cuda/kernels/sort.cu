// Orders a table's columns so that rows with the same offsets lie side by side, and a tile can skip more of them.
// Rows are sorted within stretches, so that the rows which are in use at one time still fit in the cache.
// The table has at most 32 offsets.

#include "backends/cuda/grid_sort.cuh"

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
    int stretch_bits;  // a stretch has 2^stretch_bits rows
    int mask_bits;     // how many of a mask's highest bits the key has, below the stretch's number
    int passes;        // the key's bytes
};

// A mask's place in the Gray code, where neighbours differ in few bits.
__device__ inline u32 gray_rank(u32 mask) {
#pragma unroll
    for (int step = 1; step < 32; step <<= 1) mask ^= mask >> step;
    return mask;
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
        const u64 key =
            u64(row >> work.stretch_bits) << work.mask_bits | gray_rank(masks[row]) >> (work.offsets - work.mask_bits);
        return u32(key >> 8 * pass) & 255;
    });

    // The grid moves through the stretches together, and reads only the entries that are there.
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
