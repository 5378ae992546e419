// A launch between the survey and the emit of a large submanifold, which does nothing if the rows are sorted.
// Searching from shuffled rows scatters every lookup. So they are searched in rank order, where neighbouring threads
// share their loads, and the answers are staged for the rows to fetch in one piece.
// As part of the survey, it would make that a third slower to compile.

#include "ops/rulebook/cuda/kernels/cells.cuh"
#include "ops/rulebook/cuda/kernels/counting.cuh"
#include "ops/rulebook/cuda/kernels/staging.cuh"
#include "ops/rulebook/cuda/kernels/tallies.cuh"

__device__ void stage_neighbours(const Layer& layer, bool ranked) {
    const Voxel* voxels = ranked ? layer.staging.ranked : layer.coords;
    for_each_voxel(layer, voxels, ranked ? nullptr : layer.row_of, ranked, [&](u32, u32 i, const Voxel& voxel) {
        const u32 row = ranked && i != NO_ROW ? layer.row_of[i] : i;
#pragma unroll 1
        for (int group = 0; group < GROUPS; ++group) {
            const Neighbours found = layer.neighbours(voxel, group, i != NO_ROW);
            Stage(layer).store(row, group, found);
            if (layer.count) Tallies(layer).add(row, group, found.mask);
        }
    });
}

__global__ void __launch_bounds__(TILE, SURVEY_BLOCKS) stage(const Layer layer) {
    const Outcome outcome = *layer.outcome;
    if (uniform(outcome.flags & (FAULTS | UNSORTED)) != UNSORTED) return;
    Grid grid(layer.state);
    const bool dealt = uniform(outcome.dealt);
    if (dealt) {  // too many rows to fetch in rank order, so the index gives them back
        const u32 first = uniform(outcome.first_leaf), end = uniform(outcome.end_leaf);
        for_each_cell(layer, first, end, gridDim.x, [&](u32 rank, const Voxel& voxel) {
            if (rank != NO_ROW) layer.staging.ranked[rank] = voxel;
        });
        grid.sync();
    }
    stage_neighbours(layer, dealt);
    if (layer.count) {
        grid.sync();
        Tallies(layer).finish();
        grid.sync();
        place_pairs(layer, grid);
    }
    grid.release();
}
