// The first launch of a call on fixed buffers.

#include "backends/cuda/occupancy/occupancy.cuh"

struct Opening {
    Bounded input;
    Bounded voxels;     // optional: the level that the input is copied to
    i64 rows;           // of the caller's array
    const void* count;  // optional: how many of them to use
    int count_bytes;    // 4 or 8
    uint4* zeroed;      // optional: scratch to clear meanwhile
    i64 zeroed_pieces;
};

__global__ void open_call(const Opening job) {
    for (i64 i = thread_rank(); i < job.zeroed_pieces; i += thread_count()) job.zeroed[i] = uint4{};
    if (thread_rank() > 0) return;
    i64 count = job.rows;
    if (job.count)
        count = job.count_bytes == 4 ? *static_cast<const int*>(job.count) : *static_cast<const i64*>(job.count);
    const int written = job.input.occupancy->written();
    *job.input.overflow = 0;
    if (count < 0 || count > job.rows) job.input.publish({0, written, 0, Fault::BAD_COUNT});
    else job.input.publish(job.input.after(written, count));
    if (job.voxels.occupancy)
        job.voxels.publish(job.voxels.after(job.voxels.occupancy->written(), job.input.count_or(0)));
}
