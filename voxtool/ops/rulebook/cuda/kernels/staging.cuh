// Carries a submanifold's answers from rank order, where searching is fast, to row order, where they are written.
//
// Each row has one record per group, of whole sectors. Its first word is the mask. The neighbours' rows follow, run
// by run, so that the row needs nothing else. Where they do not fit, each run's lowest rank stands in for them.
// Records pass through shared memory, so that a warp moves each in one access. Whole warps make every call.

#include "ops/rulebook/cuda/kernels/layer.cuh"

class Stage {
public:
    __device__ explicit Stage(const Layer& layer) : layer(layer) {}

    // `row` is NO_ROW in a lane that has nothing to store.
    __device__ void store(u32 row, int group, const Neighbours& found) const {
        u32* word = of_thread(threadIdx.x);
        *word++ = found.mask;
        const bool fits = rows_fit(found.mask);
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            const int cells = fits ? __popc(found.mask >> run * TAPS & low_bits(TAPS)) : 0;
            const u32* rows = layer.row_of + found.lowest[run];
#pragma unroll
            for (int cell = 0; cell < TAPS; ++cell)
                if (cell < cells) word[cell] = rows[cell];
            if (!fits) *word = found.lowest[run];
            word += fits ? cells : 1;
        }
        __syncwarp();
        for_each_piece(row, group, [](uint4& piece, const u32* words) {
            __stcs(&piece, make_uint4(words[0], words[1], words[2], words[3]));
        });
        __syncwarp();
    }

    // Brings this thread's record to `of_thread`, and returns its mask.
    __device__ u32 fetch(u32 row, int group) const {
        __syncwarp();
        for_each_piece(row, group, [](const uint4& piece, u32* words) {
            // A row's other records are needed next, and share cache lines with this one.
            const uint4 loaded = GROUPS == 1 ? __ldcs(&piece) : piece;
            words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
        });
        __syncwarp();
        return row == NO_ROW ? 0 : *of_thread(threadIdx.x);
    }

    // Afterwards `row_of` is what turns the result's ranks into rows, until the next load.
    __device__ Neighbours load(u32 row, int group, const u32*& row_of) const {
        Neighbours found{fetch(row, group)};
        const u32* words = of_thread(threadIdx.x);
        const bool fits = rows_fit(found.mask);
#pragma unroll
        for (int run = 0; run < RUNS; ++run)
            found.lowest[run] = fits ? bits_below(found.mask, run * TAPS) : words[1 + run];
        if (fits) row_of = words + 1;
        return found;
    }

    __device__ static bool rows_fit(u32 mask) { return __popc(mask) < STAGED_WORDS; }

    // A thread's record in shared memory. Their odd length spreads the lanes over the banks.
    __device__ static u32* of_thread(u32 thread) { return block_scratch<u32[TILE][STAGED_WORDS + 1]>()[thread]; }

private:
    static constexpr int PIECES = STAGED_WORDS / 4;

    __device__ uint4* record(u32 row, int group) const {
        return layer.staging.records + (u64(row) * GROUPS + group) * PIECES;
    }

    // Shares out the warp's records in pieces of 16 bytes, consecutive lanes taking consecutive pieces.
    template <class Move>
    __device__ void for_each_piece(u32 own_row, int group, Move move) const {
        const int piece = lane_id() % PIECES;
#pragma unroll
        for (int first = 0; first < 32; first += 32 / PIECES) {
            const int owner = first + lane_id() / PIECES;
            const u32 row = __shfl_sync(ALL_LANES, own_row, owner);
            if (row != NO_ROW) move(record(row, group)[piece], of_thread(32 * warp_id() + owner) + 4 * piece);
        }
    }

    const Layer& layer;
};
