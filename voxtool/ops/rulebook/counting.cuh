// Counts the pairs of each offset in each tile, and all of them.

#include "ops/rulebook/staging.cuh"
#include "ops/rulebook/tile_counter.cuh"

class Tally {
public:
    __device__ void add(const Layer& layer, u32 tile, int group, u32 mask) {
        counter.add(mask);
        if (threadIdx.x >= offsets_in(group)) return;
        const u32 count = counter.before(WARPS);
        layer.starts[(group * GROUP + threadIdx.x) * layer.tiles + tile] = count;
        pairs += count;
    }

    __device__ void finish(const Layer& layer) {
        if (warp_id() > 0) return;
        const u64 sum = warp_count(pairs);
        if (lane_id() == 0) atomicAdd(&layer.state->totals[ALL_PAIRS], sum);
    }

private:
    TileCounter counter;
    u64 pairs = 0;
};

__device__ void count_staged(const Layer& layer, Tally& tally) {
    constexpr int BATCH = 4;  // loads in flight
    const auto tile_of = [](u32 step) { return blockIdx.x + step / GROUPS * gridDim.x; };
#pragma unroll 1
    for (u32 first = 0; tile_of(first) < u32(layer.tiles); first += BATCH) {
        u32 masks[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; ++i) {
            const u32 row = tile_of(first + i) * TILE + threadIdx.x;
            masks[i] = row < u32(layer.rows) ? Stage(layer).mask(row, (first + i) % GROUPS) : 0;
        }
#pragma unroll
        for (u32 i = 0; i < BATCH; ++i)
            if (tile_of(first + i) < u32(layer.tiles))
                tally.add(layer, tile_of(first + i), (first + i) % GROUPS, masks[i]);
    }
}

__device__ void count_neighbours(const Layer& layer, Grid& grid, bool staged) {
    Tally tally;
    if (staged) {
        count_staged(layer, tally);
    } else {
        for_each_voxel(layer, layer.coords, nullptr, [&](u32 tile, u32 row, const Voxel& voxel) {
#pragma unroll 1
            for (int group = 0; group < GROUPS; ++group)
                tally.add(layer, tile, group, layer.neighbours(voxel, group, row != NO_ROW).mask);
        });
    }
    tally.finish(layer);
    grid.sync();
}
