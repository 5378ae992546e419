// A layer in buffers of a fixed capacity: the usual survey and search, on as many rows as the GPU says there are.

#include "backends/cuda/occupancy/occupancy.cuh"
#include "ops/rulebook/cuda/kernels/cells.cuh"
#include "ops/rulebook/cuda/kernels/indexing.cuh"
#include "ops/rulebook/cuda/kernels/neighbours.cuh"

struct FixedLayer {
    Layer layer;
    Bounded input, output;  // the same for a submanifold
    Voxel* out_indices;
    int* pair_fwd;  // [OFFSETS, output.capacity]; null if only the outputs are wanted
    int* pair_bwd;  // optional, [OFFSETS, input.capacity]
    u32* mask;      // optional, of pair_fwd
    u32* mask_bwd;  // optional, of pair_bwd
    // With CHANGING_GRID, this call's batch size and output grid. The index is laid out for the largest grid.
    const int* true_extents;

    __device__ Layer on_true_rows() const {
        Layer result = layer;
        result.rows = uniform(input.occupancy->count);
        result.tiles = (result.rows + TILE - 1) / TILE;
        result.staging = {};
#ifdef CHANGING_GRID
#pragma unroll
        for (int axis = 0; axis < DIMS; ++axis) result.grids.out_extent[axis] = true_extents[1 + axis];
#endif
        return result;
    }
};

// Lists the outputs, and empties the parts of the forward table that the inputs will scatter into.
__device__ void prepare_outputs(const FixedLayer& job, const Layer& layer, const Census& census, Occupancy outputs) {
    if (outputs.count)
        for_each_cell(layer, census.first_leaf, census.end_leaf, gridDim.x, [&](u32 row, const Voxel& voxel) {
            if (row != NO_ROW) job.out_indices[row] = voxel;
        });
    // The last threads have the least of the above to do.
    for (i64 row = thread_count() - 1 - thread_rank(); row < outputs.dirty; row += thread_count()) {
        if (row >= outputs.count)
            for (int column = 0; column <= DIMS; ++column) job.out_indices[row].at[column] = ~0u;
        if (!job.pair_fwd) continue;
#pragma unroll 4
        for (int offset = 0; offset < OFFSETS; ++offset) job.pair_fwd[offset * job.output.capacity + row] = -1;
        if (job.mask)
            for (int word = 0; word < MASK_WORDS; ++word) job.mask[row * MASK_WORDS + word] = 0;
    }
}

// A cooperative launch. For a submanifold it checks and indexes the input. Other layers need a checked input.
__global__ void __launch_bounds__(TILE, SURVEY_BLOCKS) survey_fixed(const FixedLayer job) {
    const Layer layer = job.on_true_rows();
    const int written = job.output.occupancy->written();
    Grid grid(layer.state);
    __shared__ Census census;
    const u32 flags = index_outputs<false>(layer, grid, false, census);
    if (SUBM && thread_rank() == 0) {
        layer.outcome->flags = flags;
        if (flags & FAULTS) job.input.reject_rows();
    }
    if (SUBM && flags == UNSORTED) map_ranks(layer, false);
    if (!SUBM) {
        __syncthreads();
        const Occupancy outputs = job.output.after(written, census.cells);
        if (thread_rank() == 0) job.output.publish(outputs);
        prepare_outputs(job, layer, census, outputs);
    }
    grid.release();
}

__device__ void write_backward(const FixedLayer& job, int group, u32 row, const Pairs& pairs) {
    int* lines = job.pair_bwd + group * GROUP * job.input.capacity + row;
    if (!SUBM)
        for (int k = 0; k < offsets_in(group); ++k) lines[k * job.input.capacity] = -1;
#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i)
        if (SUBM ? i < offsets_in(group) : pairs.exists[i])
            lines[(SUBM ? i : pairs.offset[i]) * job.input.capacity] = pairs.exists[i] ? int(pairs.output[i]) : -1;
    if (!job.mask_bwd) return;
    u32* words = job.mask_bwd + i64(row) * MASK_WORDS;
    if (group == GROUPS - 1)
        for (int word = 0; word < MASK_WORDS; ++word) words[word] = 0;
    const u64 bits = u64(pairs.mask) << group * GROUP % 32;
    words[group * GROUP / 32] |= u32(bits);
    if (bits >> 32) words[group * GROUP / 32 + 1] |= bits >> 32;
}

__device__ void scatter_forward(const FixedLayer& job, int group, u32 row, const Pairs& pairs) {
#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i) {
        if (!pairs.exists[i]) continue;
        const int offset = group * GROUP + pairs.offset[i];
        job.pair_fwd[offset * job.output.capacity + pairs.output[i]] = row;
        if (job.mask) set_bits(job.mask + i64(pairs.output[i]) * MASK_WORDS + offset / 32, 1u << offset % 32);
    }
}

// One thread for each input row. A row beyond the count has no pairs, and so writes padding.
__global__ void __launch_bounds__(FIXED_THREADS) write_fixed(const FixedLayer job) {
    Layer layer = job.on_true_rows();
    if (!job.output.occupancy->count) layer.rows = 0;
    const bool unsorted = SUBM && layer.outcome && layer.outcome->flags & UNSORTED;
    const i64 dirty = job.input.occupancy->dirty;
    for (i64 row = thread_rank(); row < dirty; row += thread_count()) {
        const Voxel voxel = row < layer.rows ? layer.coords[row] : Voxel{};
        MirroredTable mirrored{job.pair_fwd, job.mask, job.output.capacity};
#pragma unroll 1
        for (int group = GROUPS - 1; group >= 0; --group) {
            const Pairs pairs = SUBM ? neighbour_rows<false>(layer, row, voxel, group, unsorted)
                                     : layer.reached(row, voxel, group, false);
            if (SUBM) mirrored.write(group, row, pairs);
            else scatter_forward(job, group, row, pairs);
            if (job.pair_bwd) write_backward(job, group, row, pairs);
        }
    }
}
