// A rulebook's first launch: checks the rows, indexes the output cells and counts the pairs.
// It is one cooperative kernel, because on a single frame each further launch would cost as much as the work.

#include "ops/rulebook/cuda/kernels/indexing.cuh"
#include "ops/rulebook/cuda/kernels/notes.cuh"
#include "ops/rulebook/cuda/kernels/tallies.cuh"

__device__ void count_sorted(const Layer& layer, PairCounter& pair_counter) {
    for_each_voxel(layer, layer.coords, nullptr, false, [&](u32 tile, u32 row, const Voxel& voxel) {
#pragma unroll 1
        for (int group = 0; group < HALF_GROUPS; ++group) {
            const Neighbours found = layer.neighbours<false, HALF_RUNS>(voxel, group, row != NO_ROW);
            pair_counter.add(layer, tile, group, found.mask, true);
        }
    });
}

// Each row finds itself too, and so fills row_of, unless an earlier layer has.
__device__ void count_unsorted(const Layer& layer, PairCounter& pair_counter) {
    for_each_voxel(layer, layer.coords, nullptr, false, [&](u32 tile, u32 row, const Voxel& voxel) {
#pragma unroll 1
        for (int group = 0; group < GROUPS; ++group) {
            const Neighbours found = layer.neighbours<true>(voxel, group, row != NO_ROW);
            if (row != NO_ROW && group == CENTRE / GROUP && !layer.known) layer.row_of[found.own_rank()] = row;
            if (row != NO_ROW && layer.notes) Notes(layer).store(row, group, found);
            pair_counter.add(layer, tile, group, found.mask);
        }
    });
}

__device__ void count_neighbours(const Layer& layer, Grid& grid, bool unsorted) {
    PairCounter pair_counter;
    if (unsorted) count_unsorted(layer, pair_counter);
    else count_sorted(layer, pair_counter);
    pair_counter.finish(layer);
    grid.sync();
}

// The emit checks unsorted rows in zeroed memory (duplicates.cuh). Most layers need at most a word per row,
// and clearing that here spares the host a call while the GPU waits.
__device__ void clear_claims(const Layer& layer, i64 words) {
    if (words > layer.rows) return;
#pragma unroll 1
    for (i64 i = thread_rank(); i < words; i += thread_count()) layer.claims[i] = 0;
}

__global__ void __launch_bounds__(TILE, SURVEY_BLOCKS) survey(const Layer layer) {
    Grid grid(layer.state);
    __shared__ Census census;  // kept out of the registers
    if (threadIdx.x == 0) census = {u64(layer.rows), 0, 0};
    const bool deal = SUBM && layer.staging.dealt && looks_shuffled(layer);
    const u32 flags = layer.known & INDEXED ? layer.known : index_outputs(layer, grid, deal, census);
    const bool sound = !(flags & FAULTS), left_to_stage = SUBM && flags & UNSORTED && layer.staging.records;
    const auto claim_words = [&] { return census.cells * OFFSETS / 32 + 4 * layer.state->totals[ALL_UNPAIRED] + 2; };
    if (thread_rank() == 0) {
        const u64 unpaired = layer.state->totals[ALL_UNPAIRED], words = SUBM || !sound ? 0 : claim_words();
        *layer.outcome = {flags, deal, census.first_leaf, census.end_leaf};
        Findings& findings = *layer.findings;
        findings.flags = flags;
        findings.outputs = census.cells;
        findings.first_leaf = census.first_leaf;
        findings.end_leaf = census.end_leaf;
        findings.unpaired = unpaired;
        findings.claim_words = words;
        if (!sound) findings.pairs = 0;
    }
    if (SUBM && flags == UNSORTED && (left_to_stage || !layer.count)) map_ranks(layer, deal);
    if (!layer.count) {
        for (i64 offset = thread_rank(); offset < OFFSETS; offset += thread_count()) layer.starts[offset] = 0;
    } else if (left_to_stage) {
        Tallies(layer).clear();
    } else if (sound) {
        if (SUBM) count_neighbours(layer, grid, flags & UNSORTED);
        place_pairs(layer, grid);
    }
    if (!SUBM && sound && flags & UNSORTED) clear_claims(layer, claim_words());
    grid.release();
}
