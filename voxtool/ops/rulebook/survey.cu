// The first of a rulebook's two launches: checks the rows, indexes the output cells and counts the pairs.
// It is one cooperative kernel, because on a single frame each further launch would cost as much as the work.

#include "ops/rulebook/layer.cuh"

// Calls visit(tile, row, voxel, exists) for every thread of every tile. Each voxel is loaded one tile ahead.
// With `order`, position i holds row order[i].
template <class Visit>
__device__ void for_each_voxel(const Layer& layer, const u32* order, Visit visit) {
    const auto load = [&](u32 tile) {
        const u32 i = tile * TILE + threadIdx.x;
        return i < layer.rows ? layer.coords[order ? order[i] : i] : Voxel{};
    };
    Voxel next = load(blockIdx.x);
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < layer.tiles; tile += gridDim.x) {
        const Voxel voxel = next;
        next = load(tile + gridDim.x);
        const u32 i = tile * TILE + threadIdx.x;
        visit(tile, i, voxel, i < layer.rows);
    }
}

__device__ u32 check(const Layer& layer, u32 row, const Voxel& voxel) {
    const Voxel previous = layer.coords[row - (row > 0)];
    bool inside = true, ascends = row == 0;
#pragma unroll
    for (int column = DIMS; column >= 0; --column) {
        inside &= voxel.at[column] < u32(layer.extent[column]);  // negative values wrap out of range
        if (voxel.at[column] != previous.at[column]) ascends = voxel.at[column] > previous.at[column];
    }
    return (inside ? 0 : OUTSIDE) | (ascends ? 0 : UNSORTED);
}

// Adds `count` cells from span.cell on to a level of the index: in their own leaves, and in their neighbours' halos.
__device__ void mark_cells(const Layer& layer, int level, const Span& span, int count) {
    const u32 leaf = (max(span.cell, u32(HALO)) - HALO) / OWN;
    const u64 bits = u64(low_bits(count)) << ((span.cell - leaf * OWN + HALO) & 63);
    layer.index.mark(level, span.line + leaf, u32(bits));
    if (MAY_SPILL) {
        const u32 spilled = leaf + 1 < layer.leaf_stride[LAST] ? u32(bits >> OWN) : 0;
        if (__any_sync(ALL_LANES, spilled)) layer.index.mark(level, span.line + leaf + 1, spilled);
    }
}

__device__ void mark_outputs(const Layer& layer, int level, const Voxel& voxel, bool exists) {
    if (SUBM) return mark_cells(layer, level, layer.centre(voxel), exists);
#pragma unroll(SLOTS <= 4 ? SLOTS : 1)
    for (u32 slot = 0; slot < SLOTS; ++slot) {
        const Span span = layer.slot_span(voxel, slot, exists);
        mark_cells(layer, level, span, __popc(span.taps));
    }
}

// Stores a tile's count for each offset, given mask_of(group) in each thread. Returns whether this one has a pair.
template <class MaskOf>
__device__ bool tally(const Layer& layer, TileCounter& counter, u32 tile, MaskOf mask_of) {
    u32 any = 0;
#pragma unroll 1
    for (int group = 0; group < GROUPS; ++group) {
        const u32 mask = mask_of(group);
        any |= mask;
        counter.add(mask);
        if (threadIdx.x < offsets_in(group))
            layer.starts[(group * GROUP + threadIdx.x) * layer.tiles + tile] = counter.before(WARPS);
    }
    return any;
}

// The first pass. Strided and transposed pairs follow from arithmetic alone, so it counts those too.
__device__ u32 check_and_mark(const Layer& layer, Grid& grid, TileCounter& counter) {
    u32 found = 0, strays = 0;
    for_each_voxel(layer, nullptr, [&](u32 tile, u32 row, const Voxel& voxel, bool exists) {
        if (exists) found |= check(layer, row, voxel);
        exists &= !(found & OUTSIDE);
        mark_outputs(layer, 0, voxel, exists);
        if (SUBM) return;
        const bool reaches = tally(layer, counter, tile, [&](int group) {
            Span spans[LOOKUPS];
            return layer.group_spans(voxel, group, exists, spans);
        });
        strays += exists && !reaches;
    });
    u32* words = layer.state->flags;
    if (!SUBM && (strays = warp_sum(strays)) && lane_id() == 0) atomicAdd(&words[STRAYS], strays);
    found = (__syncthreads_or(found & OUTSIDE) ? OUTSIDE : 0) | (__syncthreads_or(found & UNSORTED) ? UNSORTED : 0);
    if (found && threadIdx.x == 0) atomicOr(&words[FOUND], found);
    grid.sync();
    return words[FOUND];
}

__device__ void map_ranks(const Layer& layer, Grid& grid) {
    for_each_voxel(layer, nullptr, [&](u32, u32 row, const Voxel& voxel, bool exists) {
        if (!exists) return;
        const Span own = layer.centre(voxel);
        const u32 rank = layer.index.leaf(own.leaf_id()).position_of(own.bit());
        layer.row_of[rank] = row;
        layer.rank_of[row] = rank;
    });
    grid.sync();
}

// Searching from shuffled rows scatters every lookup. So a large unsorted input is searched in rank order, where
// neighbouring threads share their loads, and the results are staged for the rows to fetch in one piece.
__device__ void count_neighbours(const Layer& layer, Grid& grid, TileCounter& counter, bool stage, bool by_row) {
    for_each_voxel(layer, stage ? layer.row_of : nullptr, [&](u32 tile, u32 i, const Voxel& voxel, bool exists) {
        tally(layer, counter, tile, [&](int group) {
            const Neighbours found = layer.neighbours(voxel, group, exists);
            if (stage && exists) layer.staged[i64(i) * GROUPS + group] = found;
            return found.mask;
        });
    });
    grid.sync();
    if (!stage || !by_row) return;
    for (u32 tile = blockIdx.x; tile < layer.tiles; tile += gridDim.x) {
        const u32 row = tile * TILE + threadIdx.x;
        const Neighbours* found = row < layer.rows ? layer.staged + i64(layer.rank_of[row]) * GROUPS : nullptr;
        tally(layer, counter, tile, [&](int group) { return found ? found[group].mask : 0; });
    }
    grid.sync();
}

// `known` has INDEXED, and maybe UNSORTED, where an earlier layer built this submanifold layer's index.
// Without `by_row`, only each offset's total is meaningful in `starts`.
__global__ void __launch_bounds__(TILE, SURVEY_BLOCKS) survey(u32 known, bool by_row, const Layer layer) {
    Grid grid(layer.state);
    TileCounter counter;
    u32 flags = known;
    Census census{u64(layer.rows), 0, 0};

    if (!(known & INDEXED)) {
        flags = check_and_mark(layer, grid, counter);
        if (!(flags & FAULTS)) {
            census = layer.index.build<HALO>(grid, [&](int level) {
                for_each_voxel(layer, nullptr, [&](u32, u32, const Voxel& voxel, bool exists) {
                    mark_outputs(layer, level, voxel, exists);
                });
            });
            if (census.cells > 0x7fffffff) flags |= TOO_LARGE;
            if (SUBM && census.cells < u64(layer.rows)) flags |= DUPLICATES;
        }
        if (SUBM && flags == UNSORTED) map_ranks(layer, grid);
    }

    u64 pairs = 0;
    if (!(flags & FAULTS)) {
        if (SUBM) count_neighbours(layer, grid, counter, flags & UNSORTED && layer.staged, by_row);
        pairs = grid.scan(
            OFFSETS * layer.tiles, [&](i64 i) { return u32(layer.starts[i]); }, [](u32 count) { return count; },
            [&](i64 i, u32, u64 before) { layer.starts[i] = before; });
    }
    if (thread_rank() == 0) {
        u32* words = layer.state->flags;
        layer.starts[OFFSETS * layer.tiles] = pairs;
        words[VERDICT] = flags;
        *layer.report = {flags, i64(pairs), i64(census.cells), census.first_leaf, census.end_leaf, words[STRAYS]};
    }
}
