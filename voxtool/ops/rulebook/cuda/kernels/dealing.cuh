// Rearranges shuffled rows so that a pass over them works on one part of the index at a time, which fits the cache.
//
// Each tile is sorted on its own, roughly, and dealt out: its first 32 rows go to the first of WARPS piles, and so
// on. Shuffled tiles are all alike, so each pile holds about one range of cells. Only speed depends on that.

#include "ops/rulebook/cuda/kernels/layer.cuh"

// Given each thread's bucket, below TILE, its position when the block is ordered by bucket.
__device__ u32 position_by_bucket(u32 bucket) {
    __shared__ u32 sizes[TILE], warp_sizes[WARPS];
    sizes[threadIdx.x] = 0;
    __syncthreads();
    const u32 within = atomicAdd(&sizes[bucket], 1u);
    __syncthreads();
    const u32 size = sizes[threadIdx.x], through = warp_inclusive_sum(size);
    if (lane_id() == 31) warp_sizes[warp_id()] = through;
    __syncthreads();
    sizes[threadIdx.x] = through - size + u32(warp_count(lane_id() < warp_id() ? warp_sizes[lane_id()] : 0));
    __syncthreads();
    return sizes[bucket] + within;
}

// Writes one tile to `dealt` and `dealt_from`. The rows need not have been checked.
__device__ void deal_tile(const Layer& layer, u32 tile, const Voxel& voxel) {
    struct Sorted {
        Voxel voxels[TILE];
        u32 rows[TILE];
    };
    const u32 whole_tiles = layer.rows / TILE, row = tile * TILE + threadIdx.x;
    if (tile == whole_tiles) {
        if (row < layer.rows) layer.staging.dealt[row] = voxel, layer.staging.dealt_from[row] = row;
        return;
    }
    const float buckets_per_id = float(TILE) / float(layer.grids.extent[0] * layer.grids.leaf_stride[0]);
    const u32 position = position_by_bucket(fminf(float(layer.centre(voxel).leaf_id()) * buckets_per_id, TILE - 1));
    Sorted& sorted = block_scratch<Sorted>();
    sorted.voxels[position] = voxel;
    sorted.rows[position] = row;
    __syncthreads();
    const u32 place = (warp_id() * whole_tiles + tile) * 32 + lane_id();
    layer.staging.dealt[place] = sorted.voxels[threadIdx.x];
    layer.staging.dealt_from[place] = sorted.rows[threadIdx.x];
}
