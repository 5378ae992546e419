// The masks that spconv's implicit GEMM reads: bit k of a row's mask says that kernel offset k reaches it.
// The GEMM skips an offset that a whole tile of rows lacks, so it wants the rows sorted by their masks.

#include "backends/cuda/sorting/block_sort.cuh"
#include "backends/cuda/common/grid.cuh"

constexpr int THREADS = RADIX_DIGITS;

struct MaskSort {
    const int* table;  // [offsets, rows], negative for no pair
    i64 offsets, rows;
    i64 kept;     // the bits to keep of each word
    i64 passes;   // how many of a mask's bytes to sort by; 0 keeps the rows' order
    u32* sorted;  // out: [rows, words]
    u32* order;   // out: the row of each sorted mask
    GridState* state;
    u32* masks;   // scratch: [rows, words]
    u32* spare;   // scratch: [rows]
    u32* totals;  // scratch: [blocks, RADIX_DIGITS]
};

// One cooperative launch makes the masks and sorts them, stably, a byte at a time.
__global__ void __launch_bounds__(THREADS) sort_masks(const MaskSort job) {
    Grid grid(job.state);
    const int words = int(job.offsets + 31) / 32;
    // The passes go back and forth between two arrays, and must end in `order`.
    u32* from = job.passes & 1 ? job.spare : job.order;
    u32* to = job.passes & 1 ? job.order : job.spare;

    // A warp reads only its own share of `from`, so the first pass need not wait for the others.
    const i64 share = (job.rows + thread_count() - 1) / thread_count() * 32;
    const u32 begin = min((thread_rank() >> 5) * share, job.rows), end = min(begin + share, job.rows);
    for (i64 row = begin + lane_id(); row < end; row += 32) {
        for (int word = 0; word < words; ++word) {
            u32 bits = 0;
#pragma unroll
            for (int bit = 0; bit < 32; ++bit) {
                const i64 offset = 32 * word + bit;
                bits |= u32(offset < job.offsets && job.table[offset * job.rows + row] >= 0) << bit;
            }
            job.masks[row * words + word] = bits & job.kept;
        }
        from[row] = row;
    }

    const auto combine = [&](u32 total) {
        job.totals[thread_rank()] = total;
        grid.sync();
        DigitCount count{0, 0};
#pragma unroll 16
        for (u32 block = 0; block < gridDim.x; ++block) {
            const u32 of_block = job.totals[block * THREADS + threadIdx.x];
            count.all += of_block;
            count.earlier += block < blockIdx.x ? of_block : 0;
        }
        return count;
    };
    for (int pass = 0; pass < job.passes; ++pass) {
        const auto digit_of = [&](i64 row) { return job.masks[row * words + pass / 4] >> pass % 4 * 8 & 255; };
        radix_pass<THREADS>(from, to, begin, end, digit_of, combine);
        grid.sync();
        u32* const done = to;
        to = from;
        from = done;
    }

    for (i64 i = begin + lane_id(); i < end; i += 32) {
        for (int word = 0; word < words; ++word) {
            job.sorted[i * words + word] = job.masks[i64(job.order[i]) * words + word];
        }
    }
    grid.release();
}
