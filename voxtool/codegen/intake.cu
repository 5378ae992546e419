// Copies a caller's points and their number into a model's own buffers, so that every later launch has fixed addresses.

#include "backends/cuda/common/common.cuh"

struct Intake {
    const float* given_points;  // The C writes these two fields, which must come first, for each frame.
    const int* given_count;
    float* points;
    int* count;
    int capacity;
    int width;
};

// A count that does not fit is passed on with no points, and the next launch reports it.
__global__ void __launch_bounds__(256) take_points(const Intake job) {
    const int count = *job.given_count;
    if (thread_rank() == 0) *job.count = count;
    if (count > job.capacity) return;
    for (i64 i = thread_rank(); i < i64(count) * job.width; i += thread_count()) job.points[i] = job.given_points[i];
}
