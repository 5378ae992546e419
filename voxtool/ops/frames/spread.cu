// From values for each frame to values for each row. A thread takes one piece of one row.

#include "ops/frames/frames.cuh"
#include "ops/pool/pieces.cuh"

enum Spread { ADD, MULTIPLY, SUM_GRADIENT, MEAN_GRADIENT, MAX_GRADIENT, NORMALIZE, NORMALIZE_GRADIENT };

struct Spreading {
    FrameRows rows;
    const void *values, *others;            // [rows, channels]: the features, and for NORMALIZE_GRADIENT the gradient
    const void* per_frame;                  // [frames, channels]: the operand, or the gradient of a pool
    const void* given;                      // the MAXIMUM or the MOMENTS of sums.cu
    const void* sums;                       // its TIES or its SLOPES
    const void *weight, *bias;              // optional, [channels] of Sum
    void* outputs;                          // [rows, channels]
    void *weight_gradient, *bias_gradient;  // for NORMALIZE_GRADIENT, [channels] of Sum
    Divisor pieces;

    // These may be anywhere in memory, so they are read a value at a time.
    __device__ Sums vector(const void* array, i64 piece, Sum otherwise) const {
        Sums found;
        for_each_channel(
            [&](int i) { found[i] = array ? static_cast<const Sum*>(array)[piece * SPAN + i] : otherwise; });
        return found;
    }

    __device__ Sums sums_at(const void* array, i64 line, i64 piece) const {
        return static_cast<const Sums*>(array)[line * pieces.value + piece];
    }

    // The frames' slopes add up to the gradients of the bias and the weight.
    __device__ void add_slopes(i64 channel) const {
        const i64 channels = pieces.value * SPAN;
        double totals[2] = {};
        for (i64 frame = 0; frame < rows.frames; ++frame)
            for (int which = 0; which < 2; ++which)
                totals[which] += static_cast<const Sum*>(sums)[(2 * frame + which) * channels + channel];
        static_cast<Sum*>(bias_gradient)[channel] = totals[0];
        static_cast<Sum*>(weight_gradient)[channel] = totals[1];
    }
};

template <Spread SPREAD>
__global__ void __launch_bounds__(256) spread(const Spreading job) {
    if (SPREAD == NORMALIZE_GRADIENT && thread_rank() < job.pieces.value * SPAN) job.add_slopes(thread_rank());
    const i64 row = job.pieces.quotient(thread_rank()), piece = job.pieces.remainder(thread_rank());
    if (row >= job.rows.rows) return;
    Sums x{};
    if (SPREAD != SUM_GRADIENT && SPREAD != MEAN_GRADIENT) x = at(job.values, thread_rank());
    const i64 frame = job.rows.frame_of(row), place = frame * job.pieces.value + piece;
    if constexpr (SPREAD <= MEAN_GRADIENT) {
        const Sums own = at(job.per_frame, place);
        const Sum count = SPREAD == MEAN_GRADIENT ? job.rows.rows_in(frame) : 1;
        for_each_channel([&](int i) {
            x[i] = SPREAD == ADD ? x[i] + own[i] : SPREAD == MULTIPLY ? x[i] * own[i] : own[i] / count;
        });
    } else if constexpr (SPREAD == MAX_GRADIENT) {  // the rows that tie share it evenly
        const Sums maxima = at(job.given, place), own = at(job.per_frame, place),
                   ties = job.sums_at(job.sums, frame, piece);
        for_each_channel([&](int i) { x[i] = x[i] == maxima[i] ? own[i] / ties[i] : 0; });
    } else {
        const Sums mean = job.sums_at(job.given, 2 * frame, piece),
                   scale = job.sums_at(job.given, 2 * frame + 1, piece);
        const Sums weight = job.vector(job.weight, piece, 1);
        for_each_channel([&](int i) { x[i] = (x[i] - mean[i]) * scale[i]; });
        if constexpr (SPREAD == NORMALIZE) {
            const Sums bias = job.vector(job.bias, piece, 0);
            for_each_channel([&](int i) { x[i] = x[i] * weight[i] + bias[i]; });
        } else {
            const Sums dy = at(job.others, thread_rank());
            const Sums total = job.sums_at(job.sums, 2 * frame, piece),
                       slope = job.sums_at(job.sums, 2 * frame + 1, piece);
            const Sum share = Sum(1) / job.rows.rows_in(frame);
            for_each_channel(
                [&](int i) { x[i] = weight[i] * scale[i] * (dy[i] - (total[i] + x[i] * slope[i]) * share); });
        }
    }
    store_piece(job.outputs, thread_rank(), x);
}
