// A caller's integer rows, as they lie in memory. __init__.py fills the fields.

#include "backends/cuda/common/common.cuh"

struct StridedRows {
    const char* first;
    i64 rows, columns;
    i64 row_stride, column_stride;  // in bytes

    template <class T>
    __device__ T at(i64 row, i64 column) const {
        return *reinterpret_cast<const T*>(first + row * row_stride + column * column_stride);
    }
};
