// The pairs of an upper triangle. The host locates the first pair exactly, and the kernel counts on from there,
// so its numbers are only as large as the output.

#include "backends/cuda/common/common.cuh"

constexpr int PER_THREAD = 8;

struct Pair {
    u64 row, column;
};

// In order: the rest of the first pair's row, `full_rows` whole rows, and rows that shrink by one from `width`.
template <class T>
struct Remainder {
    T* indices;  // [2, count]
    i64 count;
    Pair first;
    u64 cols, full_rows, full_pairs, width;  // full_pairs is cut off beyond the output's end

    __device__ Pair locate(u64 pair) const {
        if (pair < cols - first.column) return {first.row, first.column + pair};
        pair -= cols - first.column;
        if (pair < full_pairs) return {first.row + 1 + pair / cols, pair % cols};
        pair -= full_pairs;

        // This form of the quadratic's root does not cancel when the width is huge. The loops make it exact.
        const double b = 2.0 * width + 1;
        u64 row = 4.0 * pair / (b + sqrt(fmax(b * b - 8.0 * pair, 0.0)));
        while (sloping_pairs(row) > pair) --row;
        while (pair - sloping_pairs(row) >= width - row) ++row;
        return {first.row + 1 + full_rows + row, cols - width + row + (pair - sloping_pairs(row))};
    }

    __device__ u64 sloping_pairs(u64 rows) const { return rows * width - rows * (rows - 1) / 2; }
};

template <class T>
__global__ void list_pairs(const Remainder<T> triangle) {
    i64 i = (thread_rank() - lane_id()) * PER_THREAD + lane_id();
    Pair pair{0, triangle.cols};
#pragma unroll 1
    for (int step = 0; step < PER_THREAD && i < triangle.count; ++step, i += 32, pair.column += 32) {
        if (pair.column >= triangle.cols) pair = triangle.locate(i);
        triangle.indices[i] = pair.row;
        triangle.indices[triangle.count + i] = pair.column;
    }
}
