// The row-major keys of index rows.

#include "backends/cuda/groups/keys.cuh"
#include "backends/cuda/rows/rows.cuh"

struct Keying {
    StridedRows coords;
    RowKeys keys;
    u64 extents[MAX_COLUMNS];
};

// A row outside the grid gets NO_KEY; a negative value becomes a huge one.
template <class T>
__global__ void row_keys(const Keying job) {
    const i64 row = thread_rank();
    const bool exists = row < job.coords.rows;
    u64 key = 0;
    bool inside = true;
#pragma unroll
    for (int column = 0; column < MAX_COLUMNS; ++column) {
        if (!exists || column >= job.coords.columns) continue;
        const u64 value = job.coords.at<T>(row, column);
        inside &= value < job.extents[column];
        key = key * job.extents[column] + value;
    }
    job.keys.put(exists, row, inside ? key : NO_KEY);
}
