// Puts rows in the order of their frames, and keeps their own order within each.

#include "backends/cuda/sorting/grid_sort.cuh"
#include "ops/frames/frames.cuh"

struct FrameSort {
    FrameRows rows;
    u32* spare;   // one word a row
    u32* totals;  // RADIX_DIGITS words a block
    GridState* state;
    int passes;
};

// A cooperative launch. Rows usually come frame by frame already, and then need no sort.
__global__ void __launch_bounds__(RADIX_DIGITS) sort_by_frame(const FrameSort job) {
    const FrameRows& rows = job.rows;
    Grid grid(job.state);
    bool unsorted = false;
    for (i64 row = thread_rank(); row < rows.rows; row += thread_count()) {
        unsorted |= rows.frame_of(row) < rows.frame_of(row - (row > 0));
        rows.order[row] = row;
    }
    if (__syncthreads_or(unsorted) && threadIdx.x == 0) atomicOr(&job.state->totals[0], 1ull);
    grid.sync();
    if (job.state->totals[0]) {
        // Each pass moves the rows to the other array, and the last must leave them in `order`.
        u32 *first = job.passes & 1 ? job.spare : rows.order, *second = job.passes & 1 ? rows.order : job.spare;
        const WarpShare own(rows.rows);
        for (u32 row = own.begin + lane_id(); row < own.end; row += 32) first[row] = row;
        grid_sort<RADIX_DIGITS>(grid, rows.rows, job.passes, first, second, job.totals,
                                [&](u32 row, int pass) { return rows.frame_of(row) >> 8 * pass & 255; });
    }

    // A warp finds where a frame begins. Each step narrows the search to one of its lanes' shares.
    for (i64 frame = thread_rank() >> 5; frame <= rows.frames; frame += thread_count() >> 5) {
        i64 low = 0, high = rows.rows;
        while (low < high) {
            const i64 share = (high - low + 31) / 32, last = low + share * (lane_id() + 1) - 1;
            low += share * __popc(__ballot_sync(ALL_LANES, last < high && rows.frame_of(rows.order[last]) < frame));
            high = min(high, low + share - 1);
        }
        if (lane_id() == 0) rows.order[rows.rows + frame] = low;
    }
    grid.release();
}
