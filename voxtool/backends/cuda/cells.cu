// The coordinates of groups.

#include "backends/cuda/divisor.cuh"
#include "backends/cuda/groups.cuh"

struct Listing {
    i64 size;
    int columns;
    int *coords, *counts;
    Groups groups;
    Divisor extents[MAX_COLUMNS];
};

// Each group's coordinates in a row-major grid, and its number of members.
__global__ void list_cells(const Listing job) {
    const i64 group = thread_rank();
    if (group >= job.size) return;
    job.counts[group] = job.groups.members(group);
    u64 key = job.groups.keys[group];
#pragma unroll
    for (int column = MAX_COLUMNS - 1; column >= 0; --column) {
        if (column >= job.columns) continue;
        job.coords[group * job.columns + column] = job.extents[column].remainder(key);
        key = job.extents[column].quotient(key);
    }
}
