// The coordinates of groups.

#include "backends/cuda/divisor.cuh"
#include "backends/cuda/groups.cuh"

struct Listing {
    Groups groups;
    Divisor extents[MAX_COLUMNS];
};

// Each group's coordinates in a row-major grid, and its number of members.
__global__ void list_cells(i64 size, int columns, int* coords, int* counts, const Listing listing) {
    const i64 group = thread_rank();
    if (group >= size) return;
    counts[group] = listing.groups.members(group);
    u64 key = listing.groups.keys[group];
#pragma unroll
    for (int column = MAX_COLUMNS - 1; column >= 0; --column) {
        if (column >= columns) continue;
        coords[group * columns + column] = listing.extents[column].remainder(key);
        key = listing.extents[column].quotient(key);
    }
}
