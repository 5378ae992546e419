// The coordinates of groups.

#include "backends/cuda/numbers/divisor.cuh"
#include "backends/cuda/groups/groups.cuh"

struct Listing {
    i64 size;
    int columns;
    int *coords, *counts;  // the counts are optional
    Groups groups;
    Divisor extents[MAX_COLUMNS];
};

// Each group's coordinates in a row-major grid, and its number of members.
__global__ void list_cells(const Listing job) {
    const i64 group = thread_rank();
    if (group >= job.groups.size.count_or(job.size)) {
        if (group < job.groups.size.dirty_or(0))
            for (int column = 0; column < job.columns; ++column) job.coords[group * job.columns + column] = -1;
        return;
    }
    if (job.counts) job.counts[group] = job.groups.members(group);
    u64 key = job.groups.key(group);
    int cell[MAX_COLUMNS];
#pragma unroll
    for (int column = MAX_COLUMNS - 1; column >= 0; --column) {
        if (column >= job.columns) continue;
        cell[column] = job.extents[column].remainder(key);
        key = job.extents[column].quotient(key);
    }
    if (job.columns == 4 && u64(job.coords) % 16 == 0) {
        reinterpret_cast<int4*>(job.coords)[group] = {cell[0], cell[1], cell[2], cell[3]};
        return;
    }
#pragma unroll
    for (int column = 0; column < MAX_COLUMNS; ++column)
        if (column < job.columns) job.coords[group * job.columns + column] = cell[column];
}
