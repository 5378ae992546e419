// Orders a table's columns so that rows with the same offsets lie side by side, and a tile can skip more of them.
// The table has at most 32 offsets.

#include "backends/cuda/sorting/grid_sort.cuh"

struct TableSort {
    const int* table;      // [offsets, table_stride]
    const int* row_count;  // if not null, only this many of `rows` exist
    int* sorted;           // out: [offsets, sorted_stride]
    u32* order;            // out: [rows], the row of each sorted column
    GridState* state;
    u64* scratch;  // [2 * rows], and then RADIX_DIGITS words a block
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

constexpr int THREADS = 1024;
// The sorted table is written this many offsets at a time, so that the lines which it is read from stay in the cache.
constexpr int TOGETHER = 7;

// The sort moves words that have a row's mask of offsets above its number.
__global__ void __launch_bounds__(THREADS) sort_table(const TableSort work) {
    Grid grid(work.state);
    const u32 rows = existing_rows(work.row_count, work.rows);
    u64 *const words = work.scratch, *const spare = words + work.rows;

    const WarpShare own(rows);
    for (u32 row = own.begin + lane_id(); row < own.end; row += 32) {
        int entries[32];
#pragma unroll
        for (int k = 0; k < 32; ++k)
            entries[k] = k < work.offsets ? __ldg(work.table + k * work.table_stride + row) : -1;
        u32 mask = 0;
#pragma unroll
        for (int k = 0; k < 32; ++k) mask |= u32(entries[k] >= 0) << k;
        words[row] = u64(mask) << 32 | row;
    }
    const auto digit_of = [&](u64 word, int pass) {
        return key_of(word >> 32, work.offsets) >> 8 * (4 - work.passes + pass) & 255;
    };
    u32* const totals = reinterpret_cast<u32*>(spare + work.rows);
    const u64* const sorted = grid_sort<THREADS>(grid, rows, work.passes, words, spare, totals, digit_of);

    // Scattered reads are dear, so only the entries that are there are read.
    for (int first = 0; first < work.offsets; first += TOGETHER) {
        const int* const from = work.table + first * work.table_stride;
        int* const to = work.sorted + first * work.sorted_stride;
        u64 ahead = thread_rank() < rows ? sorted[thread_rank()] : 0;
        for (i64 place = thread_rank(); place < rows; place += thread_count()) {
            const u32 row = u32(ahead), mask = ahead >> 32 >> first;
            if (place + thread_count() < rows) ahead = sorted[place + thread_count()];
            int entries[TOGETHER];
#pragma unroll
            for (int k = 0; k < TOGETHER; ++k)
                entries[k] = mask >> k & 1 ? __ldg(from + k * work.table_stride + row) : -1;
#pragma unroll
            for (int k = 0; k < TOGETHER; ++k)
                if (first + k < work.offsets) __stcs(to + k * work.sorted_stride + place, entries[k]);
            if (first == 0) work.order[place] = row;
        }
    }
    grid.release();
}
