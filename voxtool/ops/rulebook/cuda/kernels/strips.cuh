// A second order of a submanifold's index, in which a shuffled row finds its neighbours in fewer cache lines.
//
// Such rows share no loads, and need no true ranks. So their leaves are numbered strip by strip: a strip is OWN cells
// of the last axis wide, and its shortest axis varies fastest. The leaves of a line are then far apart, so a cell in a
// neighbour's halo has a second rank there, and a second place in row_of.

#include "ops/rulebook/cuda/kernels/layer.cuh"

// A cell's bit in one leaf.
struct Place {
    u64 leaf_id;
    int bit;
    bool exists;
};

// Where a voxel lies in a neighbour's halo, if it does. The layer must be `in_strips`.
__device__ Place halo_place(const Layer& layer, const Voxel& voxel) {
    const Span own = layer.centre(voxel);
    const u32 within = own.cell % OWN, first = own.cell - within;
    if (within < HALO) return {own.leaf_id() - own.leaf_step, own.bit() + OWN, first > 0};
    const bool has_next = first + OWN < u32(layer.grids.extent[DIMS]);
    return {own.leaf_id() + own.leaf_step, own.bit() - OWN, within >= OWN - HALO && has_next};
}

// Marks one level, and returns whether the voxel has a second place. `keep` fills leaf_of.
__device__ bool mark_strips(const Layer& given, int level, u32 row, const Voxel& voxel, bool keep) {
    const Layer layer = given.in_strips();
    const Span own = layer.centre(voxel);
    const Place second = halo_place(layer, voxel);
    const bool exists = row != NO_ROW, has_second = exists && second.exists;
    const u64 ids[2] = {own.leaf_id(), second.leaf_id};
    const u32 bits[2] = {exists ? 1u << own.bit() : 0, has_second ? 1u << second.bit : 0};
    u32 positions[2];
    layer.index.mark_scattered(level, ids, bits, positions);
    if (keep && exists && layer.leaf_of && !layer.count) __stcs(&layer.leaf_of[row], positions[0]);
    return has_second;
}

__device__ void map_second_rank(const Layer& given, u32 row, const Voxel& voxel) {
    const Place place = halo_place(given.in_strips(), voxel);
    if (place.exists) given.row_of[given.index.leaf(place.leaf_id).position_of(place.bit)] = row;
}
