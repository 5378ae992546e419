// A stable radix sort by a whole cooperative grid, whose blocks have a multiple of RADIX_DIGITS threads.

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

// Sorts `count` values by digit_of(value, pass), the last pass's digit first, and returns where they then are: in
// `values` or in `spare`. The first pass asks a warp only for its own WarpShare, so it need not wait for what the
// others prepare. `totals` has RADIX_DIGITS words a block. Every thread must call this.
template <int THREADS, class T, class DigitOf>
__device__ const T* grid_sort(Grid& grid, i64 count, int passes, T* values, T* spare, u32* totals, DigitOf digit_of) {
    constexpr int READERS = THREADS / RADIX_DIGITS;  // The threads that add up the blocks' counts of one digit.
    __shared__ DigitCount parts[READERS][RADIX_DIGITS];
    const u32 digit = threadIdx.x % RADIX_DIGITS, reader = threadIdx.x / RADIX_DIGITS;
    const auto combine = [&](u32 total) {
        if (reader == 0) totals[blockIdx.x * RADIX_DIGITS + digit] = total;
        grid.sync();
        DigitCount found{0, 0};
#pragma unroll 16
        for (u32 block = reader; block < gridDim.x; block += READERS) {
            const u32 of_block = totals[block * RADIX_DIGITS + digit];
            found.all += of_block;
            found.earlier += block < blockIdx.x ? of_block : 0;
        }
        parts[reader][digit] = found;
        __syncthreads();
#pragma unroll
        for (int other = 1; other < READERS; ++other)
            found.earlier += parts[other][digit].earlier, found.all += parts[other][digit].all;
        return reader == 0 ? found : DigitCount{0, 0};
    };
    const WarpShare own(count);
    for (int pass = 0; pass < passes; ++pass) {
        radix_pass<THREADS>(values, spare, own.begin, own.end, [&](T value) { return digit_of(value, pass); }, combine);
        grid.sync();
        T* const done = spare;
        spare = values;
        values = done;
    }
    return values;
}
