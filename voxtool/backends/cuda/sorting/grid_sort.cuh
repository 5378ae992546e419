// A stable radix sort by a whole cooperative grid, whose blocks have RADIX_DIGITS threads.

#include "backends/cuda/sorting/block_sort.cuh"
#include "backends/cuda/common/grid.cuh"

// The places [begin, end), of `count`, that this warp moves.
struct WarpShare {
    u32 begin, end;

    __device__ explicit WarpShare(i64 count) {
        const i64 share = (count + thread_count() - 1) / thread_count() * 32;
        begin = min((thread_rank() >> 5) * share, count);
        end = min(begin + share, count);
    }
};

// Fills `order` with the numbers below `count`, sorted by digit_of(number, pass), the last pass's digit first.
// The first pass asks a warp only about its own WarpShare, so it need not wait for what the others prepare.
// `spare` is like `order`, and `totals` has RADIX_DIGITS words a block. Every thread must call this.
template <class DigitOf>
__device__ void grid_argsort(Grid& grid, i64 count, int passes, u32* order, u32* spare, u32* totals, DigitOf digit_of) {
    const WarpShare own(count);
    u32* from = passes & 1 ? spare : order;
    u32* to = passes & 1 ? order : spare;
    for (u32 i = own.begin + lane_id(); i < own.end; i += 32) from[i] = i;

    const auto combine = [&](u32 total) {
        totals[thread_rank()] = total;
        grid.sync();
        DigitCount found{0, 0};
#pragma unroll 16
        for (u32 block = 0; block < gridDim.x; ++block) {
            const u32 of_block = totals[block * RADIX_DIGITS + threadIdx.x];
            found.all += of_block;
            found.earlier += block < blockIdx.x ? of_block : 0;
        }
        return found;
    };
    for (int pass = 0; pass < passes; ++pass) {
        radix_pass<RADIX_DIGITS>(from, to, own.begin, own.end, [&](u32 i) { return digit_of(i, pass); }, combine);
        grid.sync();
        u32* const done = to;
        to = from;
        from = done;
    }
}
