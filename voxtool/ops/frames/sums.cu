// Sums over whole frames. Each block takes one part of one frame's rows, always in the same order, and a second
// launch combines the parts. A thread adds its own few values in Sum, and all else is added in double.

#include "ops/frames/frames.cuh"
#include "ops/pool/pieces.cuh"

constexpr int THREADS = 256;

// What is summed of x, the `values`, and y, the `others`.
enum Summed {
    TOTAL,     // x
    MEAN,      // x, divided by the frame's rows
    MAXIMUM,   // x, of which the largest is kept
    PRODUCTS,  // x * y
    TIES,      // whether x is the frame's `given` maximum
    MOMENTS,   // x and its square, which give the mean and 1 / sqrt(variance + epsilon)
    SLOPES,    // y, and y times x as normalized by the `given` moments
};

__host__ __device__ constexpr int sums_of(Summed summed) { return summed >= MOMENTS ? 2 : 1; }

struct FrameSums {
    FrameRows rows;
    const void *values, *others;  // [rows, channels]
    const void* given;            // like the results of MAXIMUM or of MOMENTS
    double* partials;             // [frames, sums, channels, parts]
    void* results;                // [frames, sums, channels], of Element up to PRODUCTS and else of Sum
    double epsilon;
    int pieces, parts;
    int lanes;  // the threads that take neighbouring pieces of one row: a power of two

    __device__ i64 channels() const { return i64(pieces) * SPAN; }

    // Moments are taken about the frame's first row, so that a large mean does not swamp the variance.
    __device__ double origin(int frame, i64 channel) const {
        return to_sum(static_cast<const Element*>(values)[rows.row_at(rows.start_of(frame)) * channels() + channel]);
    }
};

template <Summed SUMMED, class T>
__device__ T combined(T result, T value) {
    return SUMMED == MAXIMUM ? larger(result, value) : result + value;
}

// One thread's sums of one piece, over every `step`-th of the places from `begin` to `end`.
template <Summed SUMMED>
__device__ void sum_strand(const FrameSums& job, int frame, int piece, i64 begin, i64 end, int step,
                           double (&sums)[2][SPAN]) {
    constexpr bool PAIRED = SUMMED == PRODUCTS || SUMMED == SLOPES;
    constexpr int BATCH = PAIRED ? 2 : 4;  // rows in flight
    const auto position = [&](i64 place) { return job.rows.row_at(place) * job.pieces + piece; };
    Sums first{}, second{}, centre{}, scale{};
    if (SUMMED == MAXIMUM) for_each_channel([&](int i) { first[i] = minus_infinity(); });
    if (SUMMED == TIES) centre = at(job.given, i64(frame) * job.pieces + piece);
    if (SUMMED == MOMENTS && begin < end) centre = at(job.values, position(begin));
    if (SUMMED == SLOPES) {
        const Sums* moments = static_cast<const Sums*>(job.given) + i64(frame) * 2 * job.pieces + piece;
        centre = moments[0], scale = moments[job.pieces];
    }
#pragma unroll 1
    for (i64 place = begin; place < end; place += BATCH * step) {
        Piece xs[BATCH], ys[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            const i64 here = position(min(place + j * step, end - 1));
            xs[j] = piece_at(job.values, here);
            if (PAIRED) ys[j] = piece_at(job.others, here);
        }
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            if (place + j * step >= end) continue;
            for_each_channel([&](int i) {
                const Sum x = to_sum(xs[j][i]), y = PAIRED ? to_sum(ys[j][i]) : 0, apart = x - centre[i];
                if (SUMMED <= MAXIMUM) first[i] = combined<SUMMED>(first[i], x);
                if (SUMMED == PRODUCTS) first[i] += x * y;
                if (SUMMED == TIES) first[i] += x == centre[i];
                if (SUMMED == MOMENTS) first[i] += apart, second[i] += apart * apart;
                if (SUMMED == SLOPES) first[i] += y, second[i] += y * (apart * scale[i]);
            });
        }
    }
    for_each_channel([&](int i) { sums[0][i] = first[i], sums[1][i] = second[i]; });
    if (SUMMED != MOMENTS || begin >= end) return;
    const double count = u32(end - begin + step - 1) / u32(step);
    for_each_channel([&](int i) {
        const double shift = centre[i] - job.origin(frame, i64(piece) * SPAN + i);
        sums[1][i] += shift * (2 * sums[0][i] + count * shift);
        sums[0][i] += count * shift;
    });
}

template <Summed SUMMED>
__global__ void __launch_bounds__(THREADS) sum_parts(const FrameSums job) {
    __shared__ double shared[THREADS * SPAN];
    const int frame = blockIdx.x / job.parts, part = blockIdx.x % job.parts;
    const int lane = threadIdx.x % job.lanes, strand = threadIdx.x / job.lanes, strands = THREADS / job.lanes;
    const i64 start = job.rows.start_of(frame), count = job.rows.rows_in(frame);
    const i64 begin = start + count * part / job.parts, end = start + count * (part + 1) / job.parts;
    const int width = job.lanes * SPAN;

    for (int first = 0; first < job.pieces; first += job.lanes) {
        double sums[2][SPAN];
        sum_strand<SUMMED>(job, frame, min(first + lane, job.pieces - 1), begin + strand, end, strands, sums);
#pragma unroll
        for (int which = 0; which < sums_of(SUMMED); ++which) {
            for_each_channel([&](int i) { shared[threadIdx.x * SPAN + i] = sums[which][i]; });
            __syncthreads();
            for (int half = THREADS * SPAN / 2; half >= width; half /= 2) {
                for (int i = threadIdx.x; i < half; i += THREADS)
                    shared[i] = combined<SUMMED>(shared[i], shared[i + half]);
                __syncthreads();
            }
            const i64 line = (i64(frame) * sums_of(SUMMED) + which) * job.channels() + first * SPAN;
            for (int i = threadIdx.x; i < width && first * SPAN + i < job.channels(); i += THREADS)
                job.partials[(line + i) * job.parts + part] = shared[i];
            __syncthreads();
        }
    }
}

// A warp takes one channel of one frame. A frame with no rows gets zeros.
template <Summed SUMMED>
__global__ void __launch_bounds__(THREADS) join_parts(const FrameSums job) {
    const i64 frame = (thread_rank() >> 5) / job.channels(), channel = (thread_rank() >> 5) % job.channels();
    if (frame >= job.rows.frames) return;
    const i64 place = frame * sums_of(SUMMED) * job.channels() + channel;
    double sums[2] = {SUMMED == MAXIMUM ? minus_infinity() : 0, 0};
#pragma unroll
    for (int which = 0; which < sums_of(SUMMED); ++which) {
        const double* partials = job.partials + (place + which * job.channels()) * job.parts;
#pragma unroll 4
        for (int part = lane_id(); part < job.parts; part += 32)
            sums[which] = combined<SUMMED>(sums[which], partials[part]);
#pragma unroll
        for (int step = 16; step > 0; step >>= 1)
            sums[which] = combined<SUMMED>(sums[which], __shfl_xor_sync(ALL_LANES, sums[which], step));
    }
    if (lane_id() > 0) return;
    const double count = job.rows.rows_in(frame);
    if (!count) sums[0] = 0;
    if (count && SUMMED == MEAN) sums[0] /= count;
    if (count && SUMMED == MOMENTS) {
        const double mean = sums[0] / count, variance = sums[1] / count - mean * mean;
        sums[0] = mean + job.origin(frame, channel);
        sums[1] = 1 / sqrt((variance < 0 ? 0 : variance) + job.epsilon);
    }
    if (SUMMED <= PRODUCTS) static_cast<Element*>(job.results)[place] = round_sum(sums[0]);
    else static_cast<Sum*>(job.results)[place] = sums[0];
    if (sums_of(SUMMED) == 2) static_cast<Sum*>(job.results)[place + job.channels()] = sums[1];
}
