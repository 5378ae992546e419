// Integer rows as the other kernels want them: int32, with known extents.

#include "backends/cuda/occupancy/occupancy.cuh"
#include "backends/cuda/rows/rows.cuh"

constexpr int LARGEST = 0x7fffffff;

struct Narrowing {
    StridedRows source;
    int* target;
    Bounded rows;  // of the target
};

// Values that do not fit saturate, and so stay outside every grid.
template <class T>
__global__ void narrow(const Narrowing job) {
    const i64 i = thread_rank(), columns = job.source.columns;
    if (i >= job.rows.count_or(job.source.rows) * columns) {
        if (i < job.rows.dirty_or(0) * columns) job.target[i] = -1;
        return;
    }
    const T value = job.source.at<T>(i / columns, i % columns);
    job.target[i] = value < T{} ? int(max(i64(value), i64(~LARGEST))) : int(min(u64(value), u64(LARGEST)));
}

struct Maxima {
    const int* values;
    i64 columns, count;
    int* maxima;  // zeroed
};

// Raises maxima[column] to each column's largest value. The thread count is a multiple of `columns`.
__global__ void column_maxima(const Maxima job) {
    int largest = 0;
    for (i64 i = thread_rank(); i < job.count; i += thread_count()) largest = max(largest, job.values[i]);
    int* maximum = job.maxima + thread_rank() % job.columns;
    if (largest > __ldcg(maximum)) atomicMax(maximum, largest);
}
