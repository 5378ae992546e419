// The first of a rulebook's two launches: checks the rows, indexes the output cells and counts the pairs.
// It is one cooperative kernel, because on a single frame each further launch would cost as much as the work.

#include "ops/rulebook/layer.cuh"
#include "ops/rulebook/tile_counter.cuh"

// Calls visit(tile, row, voxel, exists) for every thread of every tile. Each voxel is loaded one tile ahead.
// With `order`, position i holds row order[i].
template <class Visit>
__device__ void for_each_voxel(const Layer& layer, const u32* order, Visit visit) {
    const auto row_in = [&](u32 tile) {
        const u32 i = tile * TILE + threadIdx.x;
        return order && i < layer.rows ? order[i] : i;
    };
    const auto load = [&](u32 row) { return row < layer.rows ? layer.coords[row] : Voxel{}; };
    Voxel next = load(row_in(blockIdx.x));
    u32 next_row = row_in(blockIdx.x + gridDim.x);
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < layer.tiles; tile += gridDim.x) {
        const Voxel voxel = next;
        next = load(next_row);
        next_row = row_in(tile + 2 * gridDim.x);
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
__device__ void mark_cells(const Layer& layer, int level, const Span& span, int count, bool unsorted) {
    const u32 leaf = (max(span.cell, u32(HALO)) - HALO) / OWN;
    const u64 bits = u64(low_bits(count)) << ((span.cell - leaf * OWN + HALO) & 63);
    const bool crowded = unsorted && layer.rows > 4 * layer.index.top_size;
    layer.index.mark(level, span.line + leaf, u32(bits), crowded);
    if (MAY_SPILL) {
        const u32 spilled = leaf + 1 < layer.leaf_stride[LAST] ? u32(bits >> OWN) : 0;
        if (__any_sync(ALL_LANES, spilled)) layer.index.mark(level, span.line + leaf + 1, spilled, crowded);
    }
}

__device__ void mark_outputs(const Layer& layer, int level, const Voxel& voxel, bool exists, bool unsorted) {
    if (SUBM) return mark_cells(layer, level, layer.centre(voxel), exists, unsorted);
#pragma unroll(SLOTS <= 4 ? SLOTS : 1)
    for (u32 slot = 0; slot < SLOTS; ++slot) {
        const Span span = layer.slot_span(voxel, slot, exists);
        mark_cells(layer, level, span, __popc(span.taps), unsorted);
    }
}

// Stores a tile's count for each offset of a group, given each thread's mask.
__device__ void tally(const Layer& layer, TileCounter& counter, u32 tile, int group, u32 mask) {
    counter.add(mask);
    if (threadIdx.x < offsets_in(group))
        layer.starts[(group * GROUP + threadIdx.x) * layer.tiles + tile] = counter.before(WARPS);
}

// The first pass. Strided and transposed pairs follow from arithmetic alone, so it counts those too.
__device__ u32 check_and_mark(const Layer& layer, Grid& grid, TileCounter& counter) {
    for (u32 i = thread_rank(); i < layer.index.top_size; i += u32(thread_count())) layer.index.nodes[i] = Node{};
    grid.sync();

    u32 found = 0, strays = 0;
    for_each_voxel(layer, nullptr, [&](u32 tile, u32 row, const Voxel& voxel, bool exists) {
        if (exists) found |= check(layer, row, voxel);
        exists &= !(found & OUTSIDE);
        mark_outputs(layer, 0, voxel, exists, __any_sync(ALL_LANES, found & UNSORTED));
        if (SUBM) return;
        bool reaches = false;
#pragma unroll 1
        for (int group = 0; group < GROUPS; ++group) {
            Span spans[LOOKUPS];
            const u32 mask = layer.group_spans(voxel, group, exists, spans);
            tally(layer, counter, tile, group, mask);
            reaches |= mask != 0;
        }
        strays += exists && !reaches;
    });
    u32* words = layer.state->flags;
    if (!SUBM && (strays = warp_sum(strays)) && lane_id() == 0) atomicAdd(&words[STRAYS], strays);
    found = (__syncthreads_or(found & OUTSIDE) ? OUTSIDE : 0) | (__syncthreads_or(found & UNSORTED) ? UNSORTED : 0);
    if (found && threadIdx.x == 0) atomicOr(&words[FOUND], found);
    grid.sync();
    return words[FOUND];
}

// Turns the leaf positions in rank_of into ranks, and fills row_of.
// Scattered stores are slow once they miss the cache, so row_of is written in windows of ranks that fit.
__device__ void map_ranks(const Layer& layer, Grid& grid) {
    constexpr u32 WINDOW = 3 << 20;
    const u32 window = max(WINDOW, u32(layer.rows / 8));
    for_each_voxel(layer, nullptr, [&](u32, u32 row, const Voxel& voxel, bool exists) {
        if (!exists) return;
        const u32 leaf = layer.index.depth > 1 ? layer.rank_of[row] : layer.centre(voxel).leaf_id();
        const u32 rank = layer.index.nodes[leaf].position_of(layer.centre(voxel).bit());
        layer.rank_of[row] = rank;
        if (layer.rows <= window) layer.row_of[rank] = row;
    });
    for (u32 first = 0; first < layer.rows && layer.rows > window; first += window) {
        constexpr int BATCH = 8;
        const u32 step = thread_count();
        for (u32 row = thread_rank(); row < layer.rows; row += BATCH * step) {
            u32 ranks[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                ranks[i] = row + i * step < layer.rows ? layer.rank_of[row + i * step] : ~0u;
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (ranks[i] - first < window) layer.row_of[ranks[i]] = row + i * step;
        }
    }
    grid.sync();
}

// Searching from shuffled rows scatters every lookup. So a large unsorted input is searched in rank order, where
// neighbouring threads share their loads, and the results are staged for the rows to fetch in one piece.
__device__ void search(const Layer& layer, Grid& grid, TileCounter& counter, bool stage, bool count) {
    for_each_voxel(layer, stage ? layer.row_of : nullptr, [&](u32 tile, u32 i, const Voxel& voxel, bool exists) {
#pragma unroll 1
        for (int group = 0; group < GROUPS; ++group) {
            const Neighbours found = layer.neighbours(voxel, group, exists);
            if (!stage) {
                tally(layer, counter, tile, group, found.mask);
            } else {
                layer.staged[layer.staged_at(group, i)] = Staged::pack(found);
                if (count) layer.staged_masks[layer.staged_at(group, i)] = found.mask;
            }
        }
    });
    grid.sync();
    if (!stage || !count) return;
    for (int group = 0; group < GROUPS; ++group) {
        const auto mask_in = [&](u32 tile) {
            const u32 row = tile * TILE + threadIdx.x;
            return row < layer.rows ? layer.staged_masks[layer.staged_at(group, layer.rank_of[row])] : 0;
        };
        for (u32 tile = blockIdx.x; tile < layer.tiles; tile += 2 * gridDim.x) {
            const u32 next = tile + gridDim.x, mask = mask_in(tile), next_mask = mask_in(next);
            tally(layer, counter, tile, group, mask);
            if (next < layer.tiles) tally(layer, counter, next, group, next_mask);
        }
    }
    grid.sync();
}

// `known` has INDEXED, and maybe UNSORTED, where an earlier layer built this submanifold layer's index.
// Without `count`, the second launch adds up a submanifold's pairs in `starts`, and reports their number.
__global__ void __launch_bounds__(TILE, SURVEY_BLOCKS) survey(u32 known, bool count, const Layer layer) {
    Grid grid(layer.state);
    TileCounter counter;
    u32 flags = known;
    Census census{u64(layer.rows), 0, 0};

    if (!(known & INDEXED)) {
        flags = check_and_mark(layer, grid, counter);
        if (!(flags & FAULTS)) {
            census = layer.index.build<HALO>(grid, [&](int level) {
                for_each_voxel(layer, nullptr, [&](u32, u32 row, const Voxel& voxel, bool exists) {
                    if (SUBM && flags & UNSORTED && level == layer.index.depth - 1 && exists)
                        layer.rank_of[row] = layer.index.leaf_position(layer.centre(voxel).leaf_id());
                    mark_outputs(layer, level, voxel, exists, flags & UNSORTED);
                });
            });
            if (census.cells > 0x7fffffff) flags |= TOO_LARGE;
            if (SUBM && census.cells < u64(layer.rows)) flags |= DUPLICATES;
        }
        if (SUBM && flags == UNSORTED) map_ranks(layer, grid);
    }

    u64 pairs = 0;
    const bool sound = !(flags & FAULTS), stage = flags & UNSORTED && layer.staged;
    if (SUBM && sound && (stage || count)) search(layer, grid, counter, stage, count);
    if (sound && count) {
        pairs = grid.scan(
            OFFSETS * layer.tiles, [&](i64 i) { return u32(layer.starts[i]); }, [](u32 pairs) { return pairs; },
            [&](i64 i, u32, u64 before) { layer.starts[i] = before; });
    } else {
        for (i64 offset = thread_rank(); offset < OFFSETS; offset += thread_count()) layer.starts[offset] = 0;
    }
    if (thread_rank() == 0) {
        Report& report = *layer.report;
        *layer.verdict = report.flags = flags;
        report.outputs = census.cells;
        report.first_leaf = census.first_leaf;
        report.end_leaf = census.end_leaf;
        report.strays = SUBM ? 0 : layer.state->flags[STRAYS];
        if (count || !sound) layer.starts[OFFSETS * layer.tiles] = report.pairs = pairs;
    }
    grid.release();
}
