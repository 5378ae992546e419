// Keeps what a submanifold's unsorted rows found when they were counted, so that the emit need not search again.

#include "ops/rulebook/cuda/kernels/layer.cuh"

class Notes {
public:
    __device__ explicit Notes(const Layer& layer) : layer(layer) {}

    __device__ void store(u32 row, int group, const Neighbours& found) const {
        *word(row, group, RUNS) = found.mask;
#pragma unroll
        for (int run = 0; run < RUNS; ++run) *word(row, group, run) = found.lowest[run];
    }

    __device__ Neighbours load(u32 row, int group) const {
        if (row == NO_ROW) return {};
        Neighbours found{__ldcs(word(row, group, RUNS))};
#pragma unroll
        for (int run = 0; run < RUNS; ++run) found.lowest[run] = __ldcs(word(row, group, run));
        return found;
    }

private:
    // They are [tiles, GROUPS, RUNS + 1, TILE].
    __device__ u32* word(u32 row, int group, int i) const {
        return layer.notes + ((u64(row / TILE) * GROUPS + group) * (RUNS + 1) + i) * TILE + row % TILE;
    }

    const Layer& layer;
};
