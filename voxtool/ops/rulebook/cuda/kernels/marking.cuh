// Adds the output cells that an input row reaches to the index.

#include "ops/rulebook/cuda/kernels/layer.cuh"

// Whether the lane before is on the same line, and has the same value.
__device__ bool follows_on_line(const Voxel& voxel, u32 value) {
    bool follows = __shfl_up_sync(ALL_LANES, value, 1) == value & lane_id() > 0;
#pragma unroll
    for (int column = 0; column < DIMS; ++column)
        follows &= __shfl_up_sync(ALL_LANES, voxel.at[column], 1) == voxel.at[column];
    return follows;
}

// A submanifold's sorted rows are their own ranks, so a leaf's base is the first row that marks it.
// This row has marked nodes[position], which is number `leaf` of its line, and if it `spills`, the next.
__device__ void set_bases(const Layer& layer, u32 row, const Voxel& voxel, u32 position, u32 leaf, bool spills) {
    const Voxel previous = layer.coords[row - (row > 0)];
    bool same_line = row > 0;
#pragma unroll
    for (int column = 0; column < DIMS; ++column) same_line &= previous.at[column] == voxel.at[column];
    const u32 first_new = same_line ? (previous.at[DIMS] + OVERLAP) / OWN + 1 : 0;
    if (leaf >= first_new) layer.index.nodes[position].base = row;
    if (spills && leaf + 1 >= first_new) layer.index.nodes[position + 1].base = row;
}

// Marks one level: each cell in its own leaf, and in its neighbours' overlaps.
// `keep` is for leaves below the top: it also fills leaf_of for unsorted rows, or sets a sorted submanifold's bases.
__device__ void mark_outputs(const Layer& layer, int level, u32 row, const Voxel& voxel, bool unsorted, bool keep) {
    constexpr int AT_ONCE = KEEPS_LEAVES ? SLOTS : 1;
    const bool exists = row != NO_ROW, crowded = unsorted && layer.rows > 4 * layer.index.top_size;
#pragma unroll 1
    for (u32 first = 0; first < SLOTS; first += AT_ONCE) {
        const auto span_in = [&](int i) {
            return SUBM ? layer.centre(voxel) : layer.slot_span(voxel, first + i, true);
        };

        // Slots that are marked at once differ only in their lines.
        const Span span = span_in(0);
        const u32 cells = !exists ? 0 : SUBM ? 1 : __popc(span.along);
        const u32 leaf = (max(span.cell, u32(OVERLAP)) - OVERLAP) / OWN;
        const u64 bits = u64(low_bits(cells)) << ((span.cell - leaf * OWN + OVERLAP) & 63);
        Marks<AT_ONCE> marks;
        marks.bits = bits;
        marks.spill = MAY_SPILL && leaf + 1 < u32(layer.grids.leaf_stride[LAST]) ? bits >> OWN : 0;
        marks.follows = follows_on_line(voxel, cells ? leaf : ~0u);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            marks.id[i] = span_in(i).line + leaf;
            marks.wanted[i] = cells && (SUBM || span_in(i).wanted);
        }

        u32 positions[AT_ONCE];
        layer.index.mark(level, marks, crowded, positions);
        if (!KEEPS_LEAVES || !keep || !exists) continue;
        if (SUBM && !unsorted) set_bases(layer, row, voxel, positions[0], leaf, marks.spill);
        if (!unsorted || !layer.leaf_of) continue;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            __stcs(&layer.leaf_of[i * layer.rows + row], positions[i] + (span.cell / OWN - leaf));
    }
}
