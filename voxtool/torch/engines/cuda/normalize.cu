// BatchNorm over [rows, channels], with an optional ReLU. Each direction is three launches: blocks sum their rows,
// a warp per channel adds those sums up, and blocks write the result. The order of every sum is fixed.
// The host defines Element, and SPAN: the channels of one thread, which divides `channels`.

#include "ops/conv/cuda/kernels/elements.cuh"

constexpr int THREADS = 256, AHEAD = 4;
using Values = Run<Element, SPAN>;

// The lines of `statistics`. The last two serve only the backward pass.
enum Statistic { MEAN, INVERSE_DEVIATION, SCALE, SHIFT, MEAN_GRADIENT, SLOPE };

struct Normalization {
    const void* inputs;
    const void* gradient;  // of the result; null in the forward pass
    void* outputs;         // the result, or the gradient of the inputs
    float* statistics;     // [6, channels]
    double* sums;          // [2, channels, parts]
    void* gamma;           // in the backward pass, gamma's and beta's gradients
    void* beta;
    void* running_mean;
    void* running_var;
    i64* batches;
    Dtype parameter_type;
    double momentum;
    double epsilon;
    int rows;
    int channels;
    int parts;  // blocks that share the rows
    bool relu;

    __device__ float& statistic(Statistic which, int channel) const { return statistics[which * channels + channel]; }
};

// A thread keeps to SPAN channels. A block takes `down` rows at a time, of up to THREADS * SPAN channels.
struct Place {
    int columns, across, down, part, column, line;
    bool works;

    __device__ explicit Place(const Normalization& work) {
        columns = work.channels / SPAN, across = min(columns, THREADS), down = THREADS / across;
        part = blockIdx.x % work.parts, line = threadIdx.x / across;
        column = blockIdx.x / work.parts * THREADS + threadIdx.x % across;
        works = line < down && column < columns;
    }

    __device__ Run<float, SPAN> load(const Normalization& work, Statistic which) const {
        Run<float, SPAN> values = {};
#pragma unroll
        for (int i = 0; i < SPAN; ++i)
            if (works) values[i] = work.statistic(which, column * SPAN + i);
        return values;
    }
};

// Calls visit(position, inputs, gradient) for this thread's rows. Passes alternate in direction, so that each
// begins with the rows that the last left in the cache.
template <bool BACKWARD, class Visit>
__device__ void for_each_row(const Normalization& work, const Place& place, bool descending, Visit visit) {
    const i64 step = i64(work.parts) * place.down;
    for (i64 first = place.part * place.down + place.line; place.works && first < work.rows; first += AHEAD * step) {
        Values inputs[AHEAD], gradient[AHEAD] = {};
        i64 at[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const i64 row = min(first + i * step, i64(work.rows - 1));
            at[i] = (descending ? work.rows - 1 - row : row) * place.columns + place.column;
            inputs[i] = static_cast<const Values*>(work.inputs)[at[i]];
            if (BACKWARD) gradient[i] = static_cast<const Values*>(work.gradient)[at[i]];
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i)
            if (first + i * step < work.rows) visit(at[i], inputs[i], gradient[i]);
    }
}

// Adds up the threads' two sums for each channel, and stores them as this block's part.
template <class Total>
__device__ void store_sums(const Normalization& work, const Place& place, const Total (&sums)[2][SPAN]) {
    __shared__ Total shared[2 * SPAN][THREADS + 1];
#pragma unroll
    for (int i = 0; i < 2 * SPAN; ++i) shared[i][threadIdx.x] = sums[i / SPAN][i % SPAN];
    __syncthreads();
    for (int item = threadIdx.x; item < 2 * SPAN * place.across; item += THREADS) {
        const int i = item % (2 * SPAN), column = item / (2 * SPAN);
        const int channel = (blockIdx.x / work.parts * THREADS + column) * SPAN + i % SPAN;
        Total total = 0;
#pragma unroll 8
        for (int line = 0; line < place.down; ++line) total += shared[i][line * place.across + column];
        if (channel < work.channels)
            work.sums[(i64(i / SPAN) * work.channels + channel) * work.parts + place.part] = total;
    }
}

// The sums of x and x * x. Each thread keeps a running mean and the squares about it, by Welford's method, and
// only then turns to double. So neither a mean far from zero nor an outlier costs the variance its precision.
__device__ void sum_values(const Normalization& work, const Place& place) {
    float count = 0, mean[SPAN] = {}, squares[SPAN] = {};
    for_each_row<false>(work, place, true, [&](i64, const Values& inputs, const Values&) {
        const float share = 1 / ++count;
#pragma unroll
        for (int i = 0; i < SPAN; ++i) {
            const float value = to_sum(inputs[i]), distance = value - mean[i];
            mean[i] = fmaf(distance, share, mean[i]);
            squares[i] = fmaf(distance, value - mean[i], squares[i]);
        }
    });
    double sums[2][SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; ++i) sums[0][i] = double(count) * mean[i], sums[1][i] = sums[0][i] * mean[i] + squares[i];
    store_sums(work, place, sums);
}

// The sums of g and g * d, where g is the gradient that passes the ReLU, and d the distance from the mean.
__device__ void sum_gradients(const Normalization& work, const Place& place) {
    const Run<float, SPAN> mean = place.load(work, MEAN), scale = place.load(work, SCALE);
    const Run<float, SPAN> shift = place.load(work, SHIFT);
    float sums[2][SPAN] = {};
    for_each_row<true>(work, place, true, [&](i64, const Values& inputs, const Values& gradient) {
#pragma unroll
        for (int i = 0; i < SPAN; ++i) {
            const float distance = to_sum(inputs[i]) - mean[i];
            const float term = work.relu && fmaf(distance, scale[i], shift[i]) <= 0 ? 0 : to_sum(gradient[i]);
            sums[0][i] += term;
            sums[1][i] = fmaf(term, distance, sums[1][i]);
        }
    });
    store_sums(work, place, sums);
}

template <bool BACKWARD>
__global__ void __launch_bounds__(THREADS) sum_rows(const Normalization work) {
    if constexpr (BACKWARD) sum_gradients(work, Place(work));
    else sum_values(work, Place(work));
}

__device__ void blend(const Normalization& work, void* running, int channel, double value) {
    const double old = read_float(work.parameter_type, running, channel);
    write_float(work.parameter_type, running, channel, old + work.momentum * (value - old));
}

template <bool BACKWARD>
__global__ void __launch_bounds__(THREADS) finish_sums(const Normalization work) {
    const int channel = thread_rank() / 32;
    if (channel >= work.channels) return;
    double first = 0, second = 0;
#pragma unroll 8
    for (int part = lane_id(); part < work.parts; part += 32) {
        first += work.sums[i64(channel) * work.parts + part];
        second += work.sums[i64(work.channels + channel) * work.parts + part];
    }
    first = warp_sum(first), second = warp_sum(second);
    if (lane_id() > 0) return;

    if (BACKWARD) {
        const double inverse = work.statistic(INVERSE_DEVIATION, channel);
        write_float(work.parameter_type, work.beta, channel, first);
        write_float(work.parameter_type, work.gamma, channel, second * inverse);
        work.statistic(MEAN_GRADIENT, channel) = first / work.rows;
        work.statistic(SLOPE, channel) = second * inverse * inverse / work.rows;
        return;
    }
    const double mean = first / work.rows, spread = second / work.rows - mean * mean;
    const double variance = spread < 0 ? 0 : spread, inverse = 1 / sqrt(variance + work.epsilon);
    work.statistic(MEAN, channel) = mean;
    work.statistic(INVERSE_DEVIATION, channel) = inverse;
    work.statistic(SCALE, channel) = inverse * read_float(work.parameter_type, work.gamma, channel);
    work.statistic(SHIFT, channel) = read_float(work.parameter_type, work.beta, channel);
    blend(work, work.running_mean, channel, mean);
    blend(work, work.running_var, channel, variance * work.rows / (work.rows - 1));
    if (channel == 0 && work.batches) ++*work.batches;
}

template <bool BACKWARD>
__global__ void __launch_bounds__(THREADS) write_rows(const Normalization work) {
    const Place place(work);
    const Run<float, SPAN> mean = place.load(work, MEAN), scale = place.load(work, SCALE);
    Run<float, SPAN> shift = place.load(work, SHIFT), mean_gradient = {}, slope = {};
    if (BACKWARD) mean_gradient = place.load(work, MEAN_GRADIENT), slope = place.load(work, SLOPE);
    for_each_row<BACKWARD>(work, place, false, [&](i64 at, const Values& inputs, const Values& gradient) {
        Values result;
#pragma unroll
        for (int i = 0; i < SPAN; ++i) {
            const float distance = to_sum(inputs[i]) - mean[i], value = fmaf(distance, scale[i], shift[i]);
            const float kept = work.relu && value <= 0 ? 0 : BACKWARD ? to_sum(gradient[i]) : value;
            result[i] = round_sum(BACKWARD ? scale[i] * fmaf(-distance, slope[i], kept - mean_gradient[i]) : kept);
        }
        static_cast<Values*>(work.outputs)[at] = result;
    });
}

struct Folding {
    const void* gamma;
    const void* beta;
    const void* running_mean;
    const void* running_var;
    const void* bias;  // the convolution's, or null
    float* folded;     // [2, channels]: a scale and a bias for the convolution to apply
    Dtype parameter_type;
    Dtype bias_type;
    float epsilon;
    int channels;
};

// A BatchNorm in evaluation.
__global__ void __launch_bounds__(THREADS) fold(const Folding work) {
    const int channel = thread_rank();
    if (channel >= work.channels) return;
    const auto read = [&](const void* parameter) { return read_float(work.parameter_type, parameter, channel); };
    const float scale = read(work.gamma) / sqrtf(read(work.running_var) + work.epsilon);
    const float bias = work.bias ? read_float(work.bias_type, work.bias, channel) : 0;
    work.folded[channel] = scale;
    work.folded[work.channels + channel] = fmaf(bias - read(work.running_mean), scale, read(work.beta));
}
