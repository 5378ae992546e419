// A submanifold voxel's pairs, and their place in a table.

#include "ops/rulebook/cuda/kernels/staging.cuh"

constexpr int MASK_WORDS = (OFFSETS + 31) / 32;

// A submanifold voxel's pairs: searched for here, or fetched from where they were staged.
// WHOLE_WARPS says that every lane makes the call.
template <bool WHOLE_WARPS>
__device__ Pairs neighbour_rows(const Layer& layer, u32 row, const Voxel& voxel, int group, bool unsorted) {
    const bool exists = row < layer.rows;
    const u32* row_of = layer.row_of;
    Neighbours found;
    if (unsorted && layer.staging.records) found = Stage(layer).load(exists ? row : NO_ROW, group, row_of);
    else if (unsorted && WHOLE_WARPS) found = layer.neighbours<true>(voxel, group, exists);
    else found = layer.neighbours(voxel, group, exists);
    Pairs pairs;
    pairs.mask = found.mask;
#pragma unroll
    for (int run = 0; run < LOOKUPS; ++run) pairs.set_run(run, run * TAPS, found.mask >> run * TAPS, found.lowest[run]);
    if (unsorted) {
#pragma unroll
        for (int i = 0; i < Pairs::PLACES; ++i)
            if (GROUPS == 1 && i == CENTRE) pairs.output[i] = row;
            else if (pairs.exists[i]) pairs.output[i] = row_of[pairs.output[i]];
    }
    return pairs;
}

// A submanifold is symmetric: the row that offset k leads to is the input that the mirrored offset brings here.
// Groups come last first, so the mask grows upwards.
struct MirroredTable {
    int* table;
    u32* mask;  // optional
    i64 width;
    u64 pending = 0;
    int pending_bits = 0, words = 0;

    __device__ void write(int group, u32 row, const Pairs& pairs) {
        int* place = table + (OFFSETS - 1 - group * GROUP) * width + row;
#pragma unroll
        for (int k = 0; k < Pairs::PLACES; ++k, place -= width)
            if (k < offsets_in(group)) __stcs(place, pairs.exists[k] ? int(pairs.output[k]) : -1);
        if (!mask) return;
        pending |= u64(__brev(pairs.mask) >> (32 - offsets_in(group))) << pending_bits;
        pending_bits += offsets_in(group);
        for (; pending_bits >= (group == 0 ? 1 : 32); pending_bits -= 32, pending >>= 32)
            mask[i64(row) * MASK_WORDS + words++] = pending;
    }
};
