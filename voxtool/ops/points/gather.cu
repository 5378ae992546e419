// From voxels to points. A thread takes one piece of one point.

#include "ops/points/links.cuh"

struct Gathering {
    Links links;
    const void* features;  // [voxels, channels]
    void* outputs;         // [points, channels]
    Divisor pieces;
};

// BATCH links are in flight at once.
template <int BATCH>
__global__ void __launch_bounds__(256) gather_rows(const Gathering job) {
    const Links& links = job.links;
    const i64 point = job.pieces.quotient(thread_rank()), piece = job.pieces.remainder(thread_rank());
    if (point >= links.points.value) return;
    Sums total{};
    for (int first = 0; first < links.per_point; first += BATCH) {
        int rows[BATCH];
        Sum weights[BATCH];
        Piece loaded[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            const i64 link = min(first + j, links.per_point - 1) * links.points.value + point;
            rows[j] = links.rows[link];
            weights[j] = links.weight_of(link);
        }
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            if (first + j >= links.per_point || !links.has_row(rows[j])) rows[j] = -1;
            loaded[j] = rows[j] < 0 ? Piece{} : piece_at(job.features, rows[j] * job.pieces.value + piece);
        }
#pragma unroll
        for (int j = 0; j < BATCH; ++j)
            if (rows[j] >= 0) for_each_channel([&](int i) { total[i] += weights[j] * to_sum(loaded[j][i]); });
    }
    store_piece(job.outputs, thread_rank(), total);
}

// For the gradient of a voxel's mean or maximum, whose points have one link each.
struct Sharing {
    Links links;
    const void* values;    // [points, channels]
    const void* maxima;    // [voxels, channels]; null for a mean, in which every point takes part
    const void* gradient;  // [voxels, channels]
    int* sharers;          // zeroed, [voxels, channels] or for a mean [voxels]: how many points take part
    void* outputs;         // [points, channels]
    Divisor pieces;
};

// The first launch counts the sharers, and the second writes each one's share.
template <bool COUNTS>
__global__ void __launch_bounds__(256) share_gradient(const Sharing job) {
    const i64 point = job.pieces.quotient(thread_rank());
    if (point >= job.links.points.value) return;
    const int row = job.links.rows[point];
    const i64 place = row * job.pieces.value + job.pieces.remainder(thread_rank());
    Sums shares{};
    if (job.links.has_row(row)) {
        Sums values{}, maxima{};
        if (job.maxima) values = at(job.values, thread_rank()), maxima = at(job.maxima, place);
        if (!COUNTS) shares = at(job.gradient, place);
        for_each_channel([&](int i) {
            int* sharers = job.sharers + (job.maxima ? place * SPAN + i : row);
            if (!COUNTS) shares[i] = values[i] == maxima[i] ? shares[i] / *sharers : 0;
            else if (job.maxima ? values[i] == maxima[i] : i == 0) atomicAdd(sharers, 1);
        });
    }
    if (!COUNTS) store_piece(job.outputs, thread_rank(), shares);
}
