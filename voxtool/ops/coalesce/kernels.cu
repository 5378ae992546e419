// The row-major keys of index rows.

#include "backends/cuda/groups/groups.cuh"
#include "backends/cuda/rows/rows.cuh"

struct Keying {
    StridedRows coords;
    u64* keys;
    u64 extents[MAX_COLUMNS];
};

// A row outside the grid gets NO_KEY; a negative value becomes a huge one.
template <class T>
__global__ void row_keys(const Keying job) {
    const i64 row = thread_rank();
    if (row >= job.coords.rows) return;
    u64 key = 0;
    bool inside = true;
#pragma unroll
    for (int column = 0; column < MAX_COLUMNS; ++column) {
        if (column >= job.coords.columns) continue;
        const u64 value = job.coords.at<T>(row, column);
        inside &= value < job.extents[column];
        key = key * job.extents[column] + value;
    }
    job.keys[row] = inside ? key : NO_KEY;
}
