// Sorts the rows of several fixed tables by their masks, and counts their pairs on the way.
// A sort of one frame is mostly barriers, so the tables share them: each gets its own team of one launch's blocks.

#include "backends/cuda/sorting/block_sort.cuh"
#include "backends/cuda/common/grid.cuh"
#include "backends/cuda/occupancy/occupancy.cuh"

constexpr int THREADS = 512;
constexpr int MOST_TABLES = 32;

struct MaskedTable {
    const Occupancy* rows;
    const u32* mask;     // [capacity, words]
    u32 *order, *spare;  // [capacity]: the result, and scratch
    int* counter;        // [volume]
    i64* offsets;        // [volume + 1]
    int volume;
};

struct Ordering {
    MaskedTable tables[MOST_TABLES];
    int count;   // of tables: at most the number of blocks
    int passes;  // the bytes of the longest mask
    GridState* state;
    u32* totals;  // scratch: RADIX_DIGITS words a block
};

struct Team {
    int table;  // -1 for a block that is left over
    u32 first, size;
};

// Each table has one block, and a share of the others that follows its rows.
__device__ Team own_team(const Ordering& job) {
    const bool exists = lane_id() < job.count;
    const u64 rows = exists ? job.tables[lane_id()].rows->count : 0, all = max(warp_sum(rows), u64(1));
    const u32 size = exists ? 1 + min((gridDim.x - job.count) * rows / all, rows / THREADS) : 0;
    const u32 end = warp_inclusive_sum(size);
    const int table = __ffs(__ballot_sync(ALL_LANES, blockIdx.x < end)) - 1;
    return {table, __shfl_sync(ALL_LANES, end - size, table), __shfl_sync(ALL_LANES, size, table)};
}

// The rows that have an offset are those whose digit has its bit.
__device__ void count_pairs(const MaskedTable& table, int pass, const u32* rows_with_digit) {
    const int offset = 8 * pass + warp_id();
    if (warp_id() >= 8 || offset >= table.volume) return;
    u32 pairs = 0;
    for (int digit = lane_id(); digit < RADIX_DIGITS; digit += 32)
        pairs += digit >> warp_id() & 1 ? rows_with_digit[digit] : 0;
    pairs = warp_sum(pairs);
    if (lane_id() == 0) table.counter[offset] = pairs;
}

__device__ void add_up_pairs(const MaskedTable& table) {
    i64 before = 0;
    for (int offset = lane_id(); offset - lane_id() <= table.volume; offset += 32) {
        const i64 pairs = offset < table.volume ? table.counter[offset] : 0,
                  through = before + warp_inclusive_sum(pairs);
        if (offset <= table.volume) table.offsets[offset] = through - pairs;
        before = __shfl_sync(ALL_LANES, through, 31);
    }
}

// A cooperative launch: a stable radix sort, lowest byte first.
__global__ void __launch_bounds__(THREADS, 2) order_masks(const __grid_constant__ Ordering job) {
    __shared__ u32 rows_with_digit[RADIX_DIGITS];
    Grid grid(job.state);
    const Team team = own_team(job);
    const MaskedTable& table = job.tables[max(team.table, 0)];
    const Occupancy rows = team.table < 0 ? Occupancy{} : *table.rows;
    const int passes = team.table < 0 ? 0 : (table.volume + 7) / 8, words = (table.volume + 31) / 32;
    const u32 threads = max(team.size, 1u) * THREADS, rank = (blockIdx.x - team.first) * THREADS + threadIdx.x;
    const u64 share = (u64(rows.count) + threads - 1) / threads * 32;
    const u32 begin = min(rank / 32 * share, u64(rows.count)), end = min(begin + share, u64(rows.count));

    // The passes go back and forth, and must end in `order`. A warp first reads only what it writes here.
    u32* from = passes & 1 ? table.spare : table.order;
    u32* to = passes & 1 ? table.order : table.spare;
    for (u32 i = begin + lane_id(); i < end; i += 32) from[i] = i;
    for (i64 i = i64(rows.count) + rank; i < rows.dirty; i += threads) table.order[i] = ~0u;

    const auto combine = [&](u32 total) {
        u32* totals = job.totals + threadIdx.x;
        if (threadIdx.x < RADIX_DIGITS) totals[blockIdx.x * RADIX_DIGITS] = total;
        grid.sync();
        DigitCount found{0, 0};
        if (threadIdx.x >= RADIX_DIGITS) return found;
#pragma unroll 16
        for (u32 block = team.first; block < team.first + team.size; ++block) {
            const u32 of_block = totals[block * RADIX_DIGITS];
            found.all += of_block;
            found.earlier += block < blockIdx.x ? of_block : 0;
        }
        rows_with_digit[threadIdx.x] = found.all;
        return found;
    };
    for (int pass = 0; pass < job.passes; ++pass) {
        if (pass > 0) grid.sync();
        if (pass >= passes) {
            grid.sync();
            continue;
        }
        const auto digit_of = [&](u64 row) { return table.mask[row * words + pass / 4] >> pass % 4 * 8 & 255; };
        radix_pass<THREADS>(from, to, begin, end, digit_of, combine);
        if (rank < THREADS) count_pairs(table, pass, rows_with_digit);
        u32* const done = to;
        to = from;
        from = done;
    }
    __syncthreads();
    if (passes && rank < 32) add_up_pairs(table);
    grid.release();
}
