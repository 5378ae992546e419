// Reads the cells back from the index, in rank order.

#include "ops/rulebook/cuda/kernels/layer.cuh"

// Each lane brings a leaf, or an empty node. The lanes then share out the cells, so that their stores are contiguous.
template <class Visit>
__device__ void share_cells(const Layer& layer, u32 position, const Node& leaf, Visit visit) {
    const u32 cells = leaf.bits >> OVERLAP & ALL_LANES >> 2 * OVERLAP;
    const u32 occupied = __ballot_sync(ALL_LANES, cells);
    if (!occupied) return;

    Voxel corner;
    u64 rest = cells ? layer.index.id_at(position) : 0;
#pragma unroll
    for (int column = 0; column < DIMS; ++column) {
        corner.at[column] = rest / u64(layer.grids.leaf_stride[column]);
        rest -= corner.at[column] * u64(layer.grids.leaf_stride[column]);
    }
    corner.at[DIMS] = u32(rest) * OWN;

    const u32 first = __shfl_sync(ALL_LANES, leaf.position_of(OVERLAP), __ffs(occupied) - 1);
    const u32 after = first + warp_inclusive_sum(u32(__popc(cells))), start = after - __popc(cells);
    const u32 end = __shfl_sync(ALL_LANES, after, 31);
#pragma unroll 1
    for (u32 next = first; next < end; next += 32) {
        const u32 rank = next + lane_id();
        int owner = 0;
#pragma unroll
        for (int step = 16; step > 0; step >>= 1)
            owner += __shfl_sync(ALL_LANES, start, owner + step) <= rank ? step : 0;
        const auto owners = [&](u32 value) { return __shfl_sync(ALL_LANES, value, owner); };
        Voxel voxel;
#pragma unroll
        for (int column = 0; column <= DIMS; ++column) voxel.at[column] = owners(corner.at[column]);
        const u32 earlier = rank - owners(start);
        voxel.at[DIMS] += nth_bit(owners(cells), earlier);
        visit(rank < end ? rank : NO_ROW, voxel);
    }
}

// Calls visit(rank, voxel) for the cells of nodes[first] up to nodes[end], in whole warps: a lane that is left over
// gets NO_ROW. The launch's first `blocks` blocks take part.
template <class Visit>
__device__ void for_each_cell(const Layer& layer, i64 first, i64 end, u32 blocks, Visit visit) {
    const auto load = [&](i64 position) { return position < end ? layer.index.nodes[position] : Node{}; };
    Node next = load(first + thread_rank());
#pragma unroll 1
    for (i64 start = first + blockIdx.x * TILE; start < end; start += blocks * TILE) {
        const Node leaf = next;
        next = load(start + blocks * TILE + threadIdx.x);
        share_cells(layer, start + threadIdx.x, leaf, visit);
    }
}
