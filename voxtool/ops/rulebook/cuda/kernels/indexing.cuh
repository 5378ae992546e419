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

// The first pass. Strided and transposed pairs follow from arithmetic alone, so it can count those too.
template <bool COUNT>
__device__ u32 check_and_mark(const Layer& layer, Grid& grid, const Voxel* voxels, u32 found) {
    PairCounter pair_counter;
    u32 strays = 0;
    for_each_voxel(layer, voxels, nullptr, [&](u32 tile, u32 row, const Voxel& voxel) {
        if (row != NO_ROW) found |= check(layer, voxels, row, voxel);
        if (found & OUTSIDE) row = NO_ROW;
        mark_outputs(layer, 0, row, voxel, __any_sync(ALL_LANES, found & UNSORTED), false);
        if (!COUNT) return;
        bool reaches = false;
#pragma unroll 1
        for (int group = 0; group < GROUPS; ++group) {
            Span spans[LOOKUPS];
            const u32 mask = layer.group_spans(voxel, group, row != NO_ROW, spans);
            pair_counter.add(layer, tile, group, mask);
            reaches |= mask != 0;
        }
        strays += row != NO_ROW && !reaches;
    });
    u64* totals = layer.state->totals;
    if (COUNT) pair_counter.finish(layer);
    if (COUNT && (strays = warp_count(strays)) && lane_id() == 0) atomicAdd(&totals[ALL_STRAYS], u64(strays));
    found = (__syncthreads_or(found & OUTSIDE) ? OUTSIDE : 0) | (__syncthreads_or(found & UNSORTED) ? UNSORTED : 0);
    if (found && threadIdx.x == 0) atomicOr(&totals[FLAGS_FOUND], u64(found));
    grid.sync();
    return uniform(u32(totals[FLAGS_FOUND]));
}

// Fills row_of. With `rows`, voxel i is from row rows[i].
__device__ void map_ranks(const Layer& layer, const Voxel* voxels, const u32* rows) {
#pragma unroll 1
    for (u32 i = thread_rank(); i < u32(layer.rows); i += u32(thread_count())) {
        const Span centre = layer.centre(voxels[i]);
        const u32 row = rows ? __ldcs(rows + i) : i;
        const u32 leaf = layer.leaf_of ? __ldcs(layer.leaf_of + i) : centre.leaf_id();
        layer.row_of[layer.index.nodes[leaf].position_of(centre.bit())] = row;
    }
}

// Returns the flags.
template <bool COUNT = !SUBM>
__device__ u32 index_outputs(const Layer& layer, Grid& grid, bool deal, Census& result) {
    if (deal)
        for_each_voxel(layer, layer.coords, nullptr,
                       [&](u32 tile, u32, const Voxel& voxel) { deal_tile(layer, tile, voxel); });
    const Voxel* voxels = deal ? layer.staging.dealt : layer.coords;
#pragma unroll 1
    for (u32 i = thread_rank(); i <= layer.index.top_size; i += u32(thread_count()))
        (layer.index.nodes - 1)[i] = Node{};
    grid.sync();

    const u32 flags = check_and_mark<COUNT>(layer, grid, voxels, deal ? UNSORTED : 0);
    if (flags & FAULTS) return flags;
    const Census census = layer.index.build<HALO>(grid, !SUBM || deal, [&](int level) {
        const bool keep = flags & UNSORTED && layer.leaf_of && level == layer.index.depth - 1;
        for_each_voxel(layer, voxels, nullptr, [&](u32, u32 row, const Voxel& voxel) {
            mark_outputs(layer, level, row, voxel, flags & UNSORTED, keep);
        });
    });
    if (threadIdx.x == 0) result = census;
    if (census.cells > 0x7fffffff) return flags | TOO_LARGE;
    if (SUBM && census.cells < u64(layer.rows)) return flags | DUPLICATES;
    if (!SUBM || !(flags & UNSORTED)) return flags;

    map_ranks(layer, voxels, deal ? layer.staging.dealt_from : nullptr);
    grid.sync();
    return flags;
}
