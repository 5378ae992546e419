// Writes a strided or transposed tile's pairs into the lists of their offsets.
// A pair's place is its tile's start, plus the pairs of the earlier warps, plus those of the earlier lanes.

#include "ops/rulebook/cuda/kernels/emit.cuh"
#include "ops/rulebook/cuda/kernels/tile_counter.cuh"

// The lists' input rows lie this far before their output rows, and in PADDLE as far after their offsets.
template <Layout LAYOUT>
__device__ i64 list_width(const Layer& layer) {
    return LAYOUT == SPCONV ? OFFSETS * layer.rows : layer.starts[OFFSETS * layer.tiles];
}

// Where this tile's input rows begin in an offset's list, counted from `values`.
template <Layout LAYOUT>
__device__ i64 list_start(const Layer& layer, int offset, i64 width) {
    const i64* of_tile = layer.starts + offset * layer.tiles;
    const i64 shift = LAYOUT == SPCONV ? offset * layer.rows - of_tile[0] : LAYOUT == PADDLE ? width : 0;
    return of_tile[own_tile(layer)] + shift;
}

template <Layout LAYOUT, class Int>
struct Lists {
    i64 width;
    Int** starts;  // after the block's next barrier: where the tile's input rows begin, for each offset of the group

    __device__ Lists(const Emit& emit, int group) {
        __shared__ Int* both[2][32];  // in turn, like TileCounter's counts
        width = list_width<LAYOUT>(emit.layer);
        starts = both[group & 1];
        if (warp_id() > 0) return;
        const int offset = group * GROUP + min(lane_id(), offsets_in(group) - 1);
        starts[lane_id()] = static_cast<Int*>(emit.values) + list_start<LAYOUT>(emit.layer, offset, width);
    }

    // Only the stores are conditional, so that this compiles without branches.
    __device__ void store(bool exists, Int* place, u32 offset, u32 input, u32 output) const {
        if (LAYOUT == PADDLE) store_if(exists, place - width, Int(offset));
        store_if(exists, place, Int(input));
        store_if(exists, place + width, Int(output));
    }
};

template <Layout LAYOUT, class Int>
__device__ void write_lists(const Emit& emit, TileCounter& counter, int group, u32 row, const Pairs& pairs) {
    struct alignas(16) Cursor {
        Int* start;
        u32 lanes;
    };
    __shared__ Cursor cursors[WARPS][32];

    const Lists<LAYOUT, Int> lists(emit, group);
    const u32 lanes = counter.add(pairs.mask);
    cursors[warp_id()][lane_id()] = {lists.starts[lane_id()] + counter.before(warp_id()), lanes};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i) {
        const Cursor cursor = cursors[warp_id()][pairs.offset[i] & 31];
        Int* place = cursor.start + u32(bits_below(cursor.lanes, lane_id()));
        lists.store(pairs.exists[i], place, group * GROUP + pairs.offset[i], row, pairs.output[i]);
    }
}

// A strided layer gives a warp only a few pairs for each list, and a short store costs a request like a full one.
// Unsorted rows have no requests to spare, so their tile first puts its pairs in order in shared memory.
constexpr bool FEW_PAIRS = BY_SLOT && Pairs::PLACES <= 8;

template <Layout LAYOUT, class Int>
__device__ void write_few_pairs(const Emit& emit, TileCounter& counter, const Pairs& pairs) {
    struct alignas(8) Cursor {
        u32 start, lanes;
    };
    struct alignas(8) Pair {
        u32 output;
        u16 thread, offset;
    };
    __shared__ Cursor cursors[WARPS][32];
    __shared__ Pair ordered[TILE * Pairs::PLACES];

    const Lists<LAYOUT, Int> lists(emit, 0);
    const u32 lanes = counter.add(pairs.mask);
    const u32 count = counter.before(WARPS), before = warp_inclusive_sum(count) - count;
    const u32 total = __shfl_sync(ALL_LANES, before + count, 31);
    cursors[warp_id()][lane_id()] = {before + counter.before(warp_id()), lanes};
    if (warp_id() == 0) lists.starts[lane_id()] -= before;  // to where each list would put ordered[0]
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i) {
        const Cursor cursor = cursors[warp_id()][pairs.offset[i] & 31];
        const u32 position = cursor.start + bits_below(cursor.lanes, lane_id());
        if (pairs.exists[i]) ordered[position] = {pairs.output[i], u16(threadIdx.x), u16(pairs.offset[i])};
    }
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < total; i += TILE) {
        const Pair pair = ordered[i];
        lists.store(true, lists.starts[pair.offset] + i, pair.offset, own_tile(emit.layer) * TILE + pair.thread,
                    pair.output);
    }
}
