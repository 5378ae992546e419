// Counts the pairs of each offset in each tile, and all of them.

#include "ops/rulebook/cuda/kernels/layer.cuh"
#include "ops/rulebook/cuda/kernels/tile_counter.cuh"

class PairCounter {
public:
    // With `mirror`, the offsets beyond the centre get the counts of their opposites.
    __device__ void add(const Layer& layer, u32 tile, int group, u32 mask, bool mirror = false) {
        counter.add(mask);
        const int offset = group * GROUP + threadIdx.x;
        if (threadIdx.x >= offsets_in(group) || (mirror && offset > CENTRE)) return;
        const u32 count = counter.before(WARPS);
        layer.starts[offset * layer.tiles + tile] = count;
        pairs += count;
        if (!mirror || offset == CENTRE) return;
        layer.starts[(OFFSETS - 1 - offset) * layer.tiles + tile] = count;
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

// Once all the counts are in: reports the number of pairs, and turns the counts into positions.
// The host needs only that number, so it allocates the result meanwhile.
__device__ void place_pairs(const Layer& layer, Grid& grid) {
    if (thread_rank() == 0)
        layer.starts[OFFSETS * layer.tiles] = layer.findings->pairs = layer.state->totals[ALL_PAIRS];
    grid.scan(
        OFFSETS * layer.tiles, [&](i64 i) { return u32(layer.starts[i]); }, [](u32 pairs) { return pairs; },
        [&](i64 i, u32, u64 before) { layer.starts[i] = before; });
}
