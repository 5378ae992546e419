// Checks the input rows, and builds the index of the output cells.

#include "ops/rulebook/cuda/kernels/counting.cuh"
#include "ops/rulebook/cuda/kernels/dealing.cuh"
#include "ops/rulebook/cuda/kernels/marking.cuh"

__device__ u32 check(const Layer& layer, const Voxel* voxels, u32 row, const Voxel& voxel) {
    const Voxel previous = voxels[row - (row > 0)];
    bool inside = true, ascends = row == 0;
#pragma unroll
    for (int column = DIMS; column >= 0; --column) {
        inside &= voxel.at[column] < u32(layer.grids.extent[column]);  // negative values wrap out of range
        if (voxel.at[column] != previous.at[column]) ascends = voxel.at[column] > previous.at[column];
    }
    return (inside ? 0 : OUTSIDE) | (ascends ? 0 : UNSORTED);
}

// Whether many of the rows are out of order. Every block looks at the same sample, so they all agree.
__device__ bool looks_shuffled(const Layer& layer) {
    const u32 row = layer.rows / TILE * threadIdx.x;
    return __syncthreads_count(check(layer, layer.coords, row, layer.coords[row]) & UNSORTED) > TILE / 8;
}

// When shuffled rows are dealt. The first pass touches only the index's top. If that fits the cache, the pass needs no
// piles, and deals the rows while it waits for its atomics.
enum Deal { NEVER, BEFORE_MARKING, WHILE_MARKING };
constexpr i64 CACHED_TOP = 1 << 21;  // as in backends/cuda/rank_index

// The first pass. Strided and transposed pairs follow from arithmetic alone, so it can count those too.
template <bool COUNT>
__device__ u32 check_and_mark(const Layer& layer, Grid& grid, Deal deal) {
    const Voxel* voxels = deal == BEFORE_MARKING ? layer.staging.dealt : layer.coords;
    PairCounter pair_counter;
    u32 found = deal == NEVER ? 0 : UNSORTED, unpaired = 0;
    for_each_voxel(layer, voxels, nullptr, deal == BEFORE_MARKING, [&](u32 tile, u32 row, const Voxel& voxel) {
        if (row != NO_ROW) found |= check(layer, voxels, row, voxel);
        if (found & OUTSIDE) row = NO_ROW;
        mark_outputs(layer, 0, row, voxel, __any_sync(ALL_LANES, found & UNSORTED), false);
        if (deal == WHILE_MARKING) deal_tile(layer, tile, voxel);
        if (!COUNT) return;
        bool reaches = false;
#pragma unroll 1
        for (int group = 0; group < GROUPS; ++group) {
            Span spans[LOOKUPS];
            const u32 mask = layer.group_spans(voxel, group, row != NO_ROW, spans);
            pair_counter.add(layer, tile, group, mask);
            reaches |= mask != 0;
        }
        unpaired += row != NO_ROW && !reaches;
    });
    u64* totals = layer.state->totals;
    if (COUNT) pair_counter.finish(layer);
    if (COUNT && (unpaired = warp_count(unpaired)) && lane_id() == 0) atomicAdd(&totals[ALL_UNPAIRED], u64(unpaired));
    found = (__syncthreads_or(found & OUTSIDE) ? OUTSIDE : 0) | (__syncthreads_or(found & UNSORTED) ? UNSORTED : 0);
    if (found && threadIdx.x == 0) atomicOr(&totals[FLAGS_FOUND], u64(found));
    grid.sync();
    return uniform(u32(totals[FLAGS_FOUND]));
}

// Fills row_of.
__device__ void map_ranks(const Layer& layer, bool dealt) {
    const Voxel* voxels = dealt ? layer.staging.dealt : layer.coords;
    for_each_voxel(layer, voxels, nullptr, dealt, [&](u32, u32 i, const Voxel& voxel) {
        if (i == NO_ROW) return;
        const Span centre = layer.centre(voxel);
        const u32 row = dealt ? __ldcs(layer.staging.dealt_from + i) : i;
        const u32 leaf = layer.leaf_of ? __ldcs(layer.leaf_of + i) : centre.leaf_id();
        layer.row_of[layer.index.nodes[leaf].position_of(centre.bit())] = row;
    });
}

// Returns the flags. An unsorted submanifold's row_of is left to the caller.
template <bool COUNT = !SUBM>
__device__ u32 index_outputs(const Layer& layer, Grid& grid, bool deal, Census& result) {
    const Deal when = !deal ? NEVER : layer.index.top_size > CACHED_TOP ? BEFORE_MARKING : WHILE_MARKING;
    if (when == BEFORE_MARKING)
        for_each_voxel(layer, layer.coords, nullptr, false,
                       [&](u32 tile, u32, const Voxel& voxel) { deal_tile(layer, tile, voxel); });
#pragma unroll 1
    for (u32 i = thread_rank(); i <= layer.index.top_size; i += u32(thread_count()))
        (layer.index.nodes - 1)[i] = Node{};
    grid.sync();

    const u32 flags = check_and_mark<COUNT>(layer, grid, when);
    if (flags & FAULTS) return flags;
    const bool in_order = SUBM && !(flags & UNSORTED);
    const auto mark_level = [&](int level) {
        const Voxel* voxels = deal ? layer.staging.dealt : layer.coords;
        for_each_voxel(layer, voxels, nullptr, deal, [&](u32, u32 row, const Voxel& voxel) {
            mark_outputs(layer, level, row, voxel, flags & UNSORTED, level == layer.index.depth - 1);
        });
    };
    Census census = layer.index.build<OVERLAP>(grid, !SUBM || deal, mark_level, in_order);
    if (in_order && census.cells != TOO_MANY_CELLS) census.cells = layer.rows;
    if (threadIdx.x == 0) result = census;
    if (census.cells > 0x7fffffff) return flags | TOO_LARGE;
    return SUBM && census.cells < u64(layer.rows) ? flags | DUPLICATES : flags;
}
