// The row-major keys of index rows.

#include "backends/cuda/groups.cuh"

struct Extents {
    u64 of[MAX_COLUMNS];
};

// Strides count bytes. A row outside the grid gets NO_KEY; a negative value becomes a huge one.
template <class T>
__global__ void row_keys(const char* coords, i64 row_stride, i64 column_stride, i64 rows, int columns, u64* keys,
                         const Extents extents) {
    const i64 row = thread_rank();
    if (row >= rows) return;
    u64 key = 0;
    bool inside = true;
#pragma unroll
    for (int column = 0; column < MAX_COLUMNS; ++column) {
        if (column >= columns) continue;
        const u64 value = *reinterpret_cast<const T*>(coords + row * row_stride + column * column_stride);
        inside &= value < extents.of[column];
        key = key * extents.of[column] + value;
    }
    keys[row] = inside ? key : NO_KEY;
}
