// A rulebook's last launch: writes the result in its layout.
// The first blocks, if any, list the outputs from the leaves. The last `tiles` take one input row per thread.

#include "ops/rulebook/cuda/kernels/cells.cuh"
#include "ops/rulebook/cuda/kernels/duplicates.cuh"
#include "ops/rulebook/cuda/kernels/frame_totals.cuh"
#include "ops/rulebook/cuda/kernels/neighbour_lists.cuh"

template <Layout LAYOUT, class Int>
__device__ void write_output_row(const Emit& emit, i64 row, const Voxel& voxel) {
    if (!SUBM) emit.out_indices[row] = voxel;
    if (LAYOUT != PADDLE) return;
#pragma unroll
    for (int column = 0; column <= DIMS; ++column)
        static_cast<Int*>(emit.out_columns)[column * emit.outputs + row] = voxel.at[column];
}

template <Layout LAYOUT, class Int>
__device__ void list_outputs(const Emit& emit) {
    const u32 blocks = gridDim.x - (LAYOUT == OUTPUTS ? 0 : emit.layer.tiles);
    for_each_cell(emit.layer, emit.first_leaf, emit.end_leaf, blocks, [&](u32 row, const Voxel& voxel) {
        if (LAYOUT == COUNTS) add_to_frame(static_cast<u64*>(emit.values), voxel.at[0], row != NO_ROW);
        if (row != NO_ROW) write_output_row<LAYOUT, Int>(emit, row, voxel);
    });
}

template <Layout LAYOUT>
__device__ void write_counter(const Emit& emit) {
    const Layer& layer = emit.layer;
#pragma unroll 1
    for (int offset = threadIdx.x; offset <= OFFSETS; offset += TILE) {
        const i64 start = layer.starts[offset * layer.tiles];
        if (offset < OFFSETS) emit.counter[offset] = layer.starts[(offset + 1) * layer.tiles] - start;
        if (!emit.offsets) continue;
        if (LAYOUT != PADDLE) static_cast<i64*>(emit.offsets)[offset] = start;
        else if (offset < OFFSETS) static_cast<int*>(emit.offsets)[offset] = start;
    }
}

// A submanifold table needs no counts to be written, so the survey skips them and they are added up here.
// Each total holds the number of tiles so far above the number of pairs.
__device__ void add_to_totals(const Layer& layer, TileCounter& counter, int group, u32 mask) {
    counter.add(mask);
    u64* totals = reinterpret_cast<u64*>(layer.starts) + group * GROUP;
    if (threadIdx.x < offsets_in(group)) atomicAdd(totals + threadIdx.x, 1ull << 32 | counter.before(WARPS));
}

// One warp waits for every tile. No other block waits for anything, so they all finish.
__device__ void write_totals(const Emit& emit) {
    const Layer& layer = emit.layer;
    i64 before = 0;
#pragma unroll 1
    for (int offset = lane_id(); offset - lane_id() <= OFFSETS; offset += 32) {
        i64 total = 0;
        while (offset < OFFSETS && (total = poll(layer.starts + offset)) >> 32 != layer.tiles) {
        }
        const i64 count = u32(total), through = before + warp_inclusive_sum(count);
        if (offset < OFFSETS) emit.counter[offset] = count;
        if (emit.offsets && offset <= OFFSETS) static_cast<i64*>(emit.offsets)[offset] = through - count;
        before = __shfl_sync(ALL_LANES, through, 31);
    }
    if (lane_id() == 0) layer.findings->pairs = before;
}

__device__ void write_tables(const Emit& emit, int group, u32 row, const Pairs& pairs) {
#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i) {
        if (!pairs.exists[i]) continue;
        const int offset = group * GROUP + pairs.offset[i];
        if (emit.pair_bwd) emit.pair_bwd[offset * emit.layer.rows + row] = pairs.output[i];
        static_cast<int*>(emit.values)[offset * emit.outputs + pairs.output[i]] = row;
        if (emit.seen) claim<TABLE>(emit, pairs.output[i], offset);
    }
}

// Whether the emit counts a layout's pairs, and whether neighbour_lists.cuh writes them.
__host__ __device__ constexpr bool adds_up(Layout layout) { return SUBM && (layout == TABLE || layout == COUNTS); }
__host__ __device__ constexpr bool by_offset(Layout layout) { return SUBM && !adds_up(layout); }

// Each thread writes the pairs of its own row.
template <Layout LAYOUT, class Int>
__device__ void write_by_row(const Emit& emit, u32 row, const Voxel& voxel, bool unsorted) {
    const Layer& layer = emit.layer;
    const bool exists = row < layer.rows;
    TileCounter counter;
    MirroredTable mirrored{static_cast<int*>(emit.values), emit.seen, emit.outputs};
    u32 count = 0;
#pragma unroll 1
    for (int group = GROUPS - 1; group >= 0; --group) {
        const Pairs pairs = SUBM ? neighbour_rows<true>(layer, row, voxel, group, unsorted)
                                 : layer.reached(row, voxel, group, unsorted);
        if (SUBM) add_to_totals(layer, counter, group, pairs.mask);
        if (LAYOUT == TABLE) {
            if (SUBM && exists) mirrored.write(group, row, pairs);
            if (!SUBM) write_tables(emit, group, row, pairs);
        } else {
            if (!SUBM && emit.seen && pairs.mask && !count) claim_one<LAYOUT>(emit, group, pairs);
            if constexpr (LAYOUT != COUNTS && FEW_PAIRS)
                if (unsorted) write_few_pairs<LAYOUT, Int>(emit, counter, pairs);
            if (LAYOUT != COUNTS && !(FEW_PAIRS && unsorted))
                write_lists<LAYOUT, Int>(emit, counter, group, row, pairs);
        }
        count += __popc(pairs.mask);
    }
    if (!SUBM && emit.unpaired && exists && !count) claim_unpaired(emit, row, voxel);

    if (LAYOUT == COUNTS) {
        u64* totals = static_cast<u64*>(emit.values);
        if (SUBM) add_to_frame(totals, voxel.at[0], exists);
        add_to_frame(totals + layer.grids.extent[0], voxel.at[0], count);
    }
}

template <Layout LAYOUT, class Int>
__global__ void __launch_bounds__(TILE, by_offset(LAYOUT) ? LIST_BLOCKS : EMIT_BLOCKS) emit_layout(const Emit emit) {
    const Layer& layer = emit.layer;
    if (LAYOUT == OUTPUTS || (!SUBM && own_tile(layer) < 0)) return list_outputs<LAYOUT, Int>(emit);

    // Where the result's size is known or guessed, the host launches this before it has seen the survey's outcome.
    const u32 flags = __ldg(&layer.outcome->flags);
    const bool unsorted = flags & UNSORTED;
    const u32 row = own_tile(layer) * TILE + threadIdx.x;
    const bool exists = row < layer.rows;
    const bool searched = SUBM && unsorted && (layer.staging.records || layer.notes);
    const bool needs_voxel = !searched || LAYOUT == PADDLE || LAYOUT == COUNTS;
    const Voxel voxel = exists && needs_voxel ? layer.coords[row] : Voxel{};
    if (SUBM && flags & FAULTS) return;
    if (SUBM && LAYOUT == PAIRS) {
        const i64 pairs = __ldg(layer.starts + OFFSETS * layer.tiles);
        if (pairs < emit.fewest_pairs || pairs > emit.most_pairs) return;
    }
    if (SUBM && exists) write_output_row<LAYOUT, Int>(emit, row, voxel);

    if constexpr (!by_offset(LAYOUT)) write_by_row<LAYOUT, Int>(emit, row, voxel, unsorted);
    else if (unsorted) write_neighbour_lists<LAYOUT, Int, false>(emit, exists ? row : NO_ROW, voxel);
    else write_neighbour_lists<LAYOUT, Int, true>(emit, exists ? row : NO_ROW, voxel);

    if (blockIdx.x != gridDim.x - 1) return;
    if (!adds_up(LAYOUT)) write_counter<LAYOUT>(emit);
    else if (warp_id() == 0) write_totals(emit);
}
