// Looks cells up in the index that a survey made of a level. The host defines DIMS and OVERLAP: see geometry.cuh.

#include "backends/cuda/occupancy/occupancy.cuh"
#include "backends/cuda/rank_index/rank_index.cuh"
#include "ops/rulebook/cuda/kernels/flags.cuh"

// A line of cells along the last axis, given by the batch and the other axes.
struct Line {
    u64 first_leaf = 0;
    bool inside = true;
};

struct CellIndex {
    RankIndex index;
    const u32* row_of;           // from rank to row; null if the rows are sorted
    const u32* flags;            // optional: a survey's, where only the GPU knows whether they are sorted
    const Occupancy* occupancy;  // optional: where only the GPU knows whether there are any rows
    i64 extent[1 + DIMS];        // zeros if there are none
    i64 leaf_stride[DIMS];       // of the batch and of each axis but the last

    __device__ static constexpr u32 own_cells() { return 32 - 2 * OVERLAP; }

    // Without rows, nothing may be looked up.
    __device__ bool has_rows() const { return extent[0] && (!occupancy || occupancy->count); }

    // Takes one of a line's columns into account.
    __device__ void narrow(Line& line, int column, i64 value) const {
        line.inside &= u64(value) < u64(extent[column]);
        line.first_leaf += u64(value) * u64(leaf_stride[column]);
    }

    // The leaf, counted along its line, that holds the cells from `lowest` to `lowest + 2 * OVERLAP`.
    __device__ u32 leaf_from(i64 lowest) const {
        return u32(max(min(lowest + OVERLAP, extent[DIMS] - 1), i64(0))) / own_cells();
    }

    // The row of one of those cells, or -1.
    __device__ int row_in(const Node& leaf, u32 number, i64 cell) const {
        const int bit = (u32(cell) - number * own_cells() + OVERLAP) & 31;
        if (u64(cell) >= u64(extent[DIMS]) || !leaf.has(bit)) return -1;
        const bool sorted = !row_of || (flags && !(*flags & UNSORTED));
        return sorted ? leaf.position_of(bit) : row_of[leaf.position_of(bit)];
    }
};
