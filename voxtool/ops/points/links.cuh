// Which voxels each point is linked to.

#include "ops/pool/pieces.cuh"

struct Links {
    const int* rows;      // [per_point, points]: a voxel's row, or -1
    const void* weights;  // optional, like `rows`
    bool wide;            // whether they are float64, and not float32
    i64* fault;           // optional: set by any other row, which otherwise counts as -1
    Divisor points;
    int per_point, voxels;

    __device__ bool has_row(int row) const {
        if (fault && u32(row) + 1 > u32(voxels)) *fault = 1;
        return u32(row) < u32(voxels);
    }

    __device__ Sum weight_of(i64 link) const {
        if (!weights) return 1;
        return wide ? Sum(static_cast<const double*>(weights)[link]) : Sum(static_cast<const float*>(weights)[link]);
    }
};
