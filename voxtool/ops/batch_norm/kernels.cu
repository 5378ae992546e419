// BatchNorm over [rows, channels], then maybe a residual and an activation. Each direction is three launches: blocks
// sum their rows, a warp per channel adds those sums up, and blocks write the result. The order of every sum is fixed.
// The host defines Element; SPAN, the channels of one thread, which divides `channels` and every pitch; ACTIVATION,
// a Function; and RESIDUAL, whether there is one.

#include "ops/batch_norm/functions.cuh"

constexpr int THREADS = 256, AHEAD = 4;
using Values = Run<Element, SPAN>;
using Sums = Run<Sum, SPAN>;

// The lines of `statistics`. The last two serve only the backward pass.
enum Statistic { MEAN, INVERSE_DEVIATION, SCALE, SHIFT, MEAN_GRADIENT, SLOPE };

struct Normalization {
    const void* inputs;
    const void* residual;
    const void* gradient;  // of the result; null in the forward pass
    void* outputs;         // the result, or the gradient of the inputs, or from sum_rows that of the residual
    void* statistics;      // [6, channels] of Sum
    double* sums;          // [2, channels, parts]
    void* gamma;           // optional, as is beta; in the backward pass, their gradients
    void* beta;
    void* running_mean;  // optional in training, as is the next; a momentum of 1 overwrites them
    void* running_var;
    i64* batches;
    const int* row_count;  // if not null, only this many of `rows` exist
    double momentum;
    double epsilon;
    double constants[2];  // the activation's
    Dtype parameter_type;
    int input_pitch, residual_pitch, gradient_pitch, output_pitch;  // in elements
    int rows;
    int channels;
    int parts;  // blocks that share the rows
    bool training;

    __device__ Sum& statistic(Statistic which, int channel) const {
        return static_cast<Sum*>(statistics)[which * channels + channel];
    }
    __device__ int true_rows() const { return row_count ? *row_count : rows; }
};

// A thread keeps to SPAN channels. A block takes `down` rows at a time, of up to THREADS * SPAN channels.
struct Place {
    int across, down, part, channel, line;
    bool works;

    __device__ explicit Place(const Normalization& work) {
        across = min(work.channels / SPAN, THREADS), down = THREADS / across;
        part = blockIdx.x % work.parts, line = threadIdx.x / across;
        channel = (blockIdx.x / work.parts * THREADS + threadIdx.x % across) * SPAN;
        works = line < down && channel < work.channels;
    }

    __device__ Sums load(const Normalization& work, Statistic which) const {
        Sums values = {};
#pragma unroll
        for (int i = 0; i < SPAN; ++i)
            if (works) values[i] = work.statistic(which, channel + i);
        return values;
    }

    __device__ Values& at(const void* array, u32 pitch, u32 row) const {
        return *(Values*)(static_cast<const Element*>(array) + channel + u64(row) * pitch);
    }
};

// What a thread reads of one row.
struct Piece {
    Values inputs, residual, gradient;
};

// What lies between the inputs and the result, for a thread's channels.
struct Transform {
    Sums mean, scale, shift;
    Sum first, second;

    __device__ Transform(const Normalization& work, const Place& place)
        : mean(place.load(work, MEAN)),
          scale(place.load(work, SCALE)),
          shift(place.load(work, SHIFT)),
          first(work.constants[0]),
          second(work.constants[1]) {}

    __device__ Sum distance(const Piece& piece, int i) const { return to_sum(piece.inputs[i]) - mean[i]; }
    __device__ Sum before_activation(const Piece& piece, int i) const {
        const Sum value = fma(distance(piece, i), scale[i], shift[i]);
        return RESIDUAL ? value + to_sum(piece.residual[i]) : value;
    }
    __device__ Sum result(const Piece& piece, int i) const {
        return apply(ACTIVATION, before_activation(piece, i), first, second);
    }
    // The gradient that passes the activation.
    __device__ Sum passed(const Piece& piece, int i) const {
        return pass_back(ACTIVATION, to_sum(piece.gradient[i]), before_activation(piece, i), first, second);
    }
};

// Calls visit(row, piece) for this thread's rows. Passes alternate in direction, so that each begins with the rows
// that the last left in the cache.
template <bool BACKWARD, class Visit>
__device__ void for_each_row(const Normalization& work, const Place& place, bool descending, Visit visit) {
    const i64 step = i64(work.parts) * place.down, rows = work.true_rows();
    for (i64 first = place.part * place.down + place.line; place.works && first < rows; first += AHEAD * step) {
        Piece pieces[AHEAD] = {};
        u32 row[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            const u32 number = min(first + i * step, rows - 1);
            row[i] = descending ? u32(rows) - 1 - number : number;
            pieces[i].inputs = place.at(work.inputs, work.input_pitch, row[i]);
            if (RESIDUAL) pieces[i].residual = place.at(work.residual, work.residual_pitch, row[i]);
            if (BACKWARD) pieces[i].gradient = place.at(work.gradient, work.gradient_pitch, row[i]);
        }
#pragma unroll
        for (int i = 0; i < AHEAD; ++i)
            if (first + i * step < rows) visit(row[i], pieces[i]);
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
    Sum count = 0, mean[SPAN] = {}, squares[SPAN] = {};
    for_each_row<false>(work, place, true, [&](u32, const Piece& piece) {
        const Sum share = 1 / ++count;
#pragma unroll
        for (int i = 0; i < SPAN; ++i) {
            const Sum value = to_sum(piece.inputs[i]), distance = value - mean[i];
            mean[i] = fma(distance, share, mean[i]);
            squares[i] = fma(distance, value - mean[i], squares[i]);
        }
    });
    double sums[2][SPAN];
#pragma unroll
    for (int i = 0; i < SPAN; ++i) sums[0][i] = double(count) * mean[i], sums[1][i] = sums[0][i] * mean[i] + squares[i];
    store_sums(work, place, sums);
}

// The sums of g and g * d, where g is the gradient that passes the activation, and d the distance from the mean.
// g is also the gradient of any residual.
__device__ void sum_gradients(const Normalization& work, const Place& place) {
    const Transform transform(work, place);
    Sum sums[2][SPAN] = {};
    for_each_row<true>(work, place, true, [&](u32 row, const Piece& piece) {
        Values passed;
#pragma unroll
        for (int i = 0; i < SPAN; ++i) {
            const Sum term = transform.passed(piece, i);
            sums[0][i] += term;
            sums[1][i] = fma(term, transform.distance(piece, i), sums[1][i]);
            passed[i] = round_sum(term);
        }
        if (RESIDUAL) place.at(work.outputs, work.output_pitch, row) = passed;
    });
    store_sums(work, place, sums);
}

template <bool BACKWARD>
__global__ void __launch_bounds__(THREADS) sum_rows(const Normalization work) {
    if constexpr (BACKWARD) sum_gradients(work, Place(work));
    else sum_values(work, Place(work));
}

// A warp adds up a channel's parts. True in the one thread that goes on with the two totals.
__device__ bool add_parts(const Normalization& work, int channel, double& first, double& second) {
    first = second = 0;
    constexpr int BATCH = 18;  // Loads in flight, which is all of them on a card with up to 144 multiprocessors.
    for (int start = 0; start < work.parts; start += 32 * BATCH) {
        double parts[BATCH][2] = {};
#pragma unroll
        for (int i = 0; i < 2 * BATCH; ++i)
            if (const int part = start + i / 2 * 32 + lane_id(); part < work.parts)
                parts[i / 2][i % 2] = work.sums[i64(i % 2 * work.channels + channel) * work.parts + part];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) first += parts[i][0], second += parts[i][1];
    }
    first = warp_sum(first), second = warp_sum(second);
    return lane_id() == 0;
}

__device__ void blend(const Normalization& work, void* running, int channel, double old, double value) {
    write_float(work.parameter_type, running, channel,
                work.momentum == 1 ? value : old + work.momentum * (value - old));
}

template <bool BACKWARD>
__global__ void __launch_bounds__(THREADS) finish_sums(const Normalization work) {
    const int channel = thread_rank() / 32, rows = work.true_rows();
    if (channel >= work.channels) return;
    double first, second;

    // The layers after this one wait for it, so all its loads come first, and are in flight together.
    if (BACKWARD) {
        const double inverse = work.statistic(INVERSE_DEVIATION, channel);
        if (!add_parts(work, channel, first, second)) return;
        if (work.beta) write_float(work.parameter_type, work.beta, channel, first);
        if (work.gamma) write_float(work.parameter_type, work.gamma, channel, second * inverse);
        work.statistic(MEAN_GRADIENT, channel) = work.training ? first / rows : 0;
        work.statistic(SLOPE, channel) = work.training ? second * inverse * inverse / rows : 0;
        return;
    }
    Sum gamma = 1, beta = 0, old_mean = 0, old_variance = 0;
    with_float_type(work.parameter_type, [&](Dtype dtype) {
        if (work.gamma) gamma = read_float(dtype, work.gamma, channel);
        if (work.beta) beta = read_float(dtype, work.beta, channel);
        if (work.running_mean) old_mean = read_float(dtype, work.running_mean, channel);
        if (work.running_var) old_variance = read_float(dtype, work.running_var, channel);
    });
    if (!add_parts(work, channel, first, second)) return;
    const double mean = work.training ? first / rows : old_mean;
    const double spread = work.training ? second / rows - mean * mean : old_variance;
    const double variance = spread < 0 ? 0 : spread, inverse = 1 / sqrt(variance + work.epsilon);
    work.statistic(MEAN, channel) = mean;
    work.statistic(INVERSE_DEVIATION, channel) = inverse;
    work.statistic(SCALE, channel) = inverse * gamma;
    work.statistic(SHIFT, channel) = beta;
    if (!work.training || !work.running_mean) return;
    blend(work, work.running_mean, channel, old_mean, mean);
    blend(work, work.running_var, channel, old_variance, variance * rows / (rows - 1));
    if (channel == 0 && work.batches) ++*work.batches;
}

// The plain sums of x, in which an infinity stays one.
__global__ void __launch_bounds__(THREADS) total_rows(const Normalization work) {
    const Place place(work);
    Sum sums[2][SPAN] = {};
    for_each_row<false>(work, place, true, [&](u32, const Piece& piece) {
#pragma unroll
        for (int i = 0; i < SPAN; ++i) sums[0][i] += to_sum(piece.inputs[i]);
    });
    store_sums(work, place, sums);
}

// After total_rows, stores each channel's sum in `beta`. That is the gradient of a bias.
__global__ void __launch_bounds__(THREADS) store_totals(const Normalization work) {
    const int channel = thread_rank() / 32;
    double first, second;
    if (channel < work.channels && add_parts(work, channel, first, second))
        write_float(work.parameter_type, work.beta, channel, first);
}

template <bool BACKWARD>
__global__ void __launch_bounds__(THREADS) write_rows(const Normalization work) {
    const Place place(work);
    const Transform transform(work, place);
    Sums mean_gradient = {}, slope = {};
    if (BACKWARD) mean_gradient = place.load(work, MEAN_GRADIENT), slope = place.load(work, SLOPE);
    for_each_row<BACKWARD>(work, place, false, [&](u32 row, const Piece& piece) {
        Values result;
#pragma unroll
        for (int i = 0; i < SPAN; ++i) {
            const Sum centred =
                fma(-transform.distance(piece, i), slope[i], transform.passed(piece, i) - mean_gradient[i]);
            result[i] = round_sum(BACKWARD ? transform.scale[i] * centred : transform.result(piece, i));
        }
        place.at(work.outputs, work.output_pitch, row) = result;
    });
}

// A BatchNorm in evaluation that needs no gradients, in one launch.
__global__ void __launch_bounds__(THREADS) evaluate_rows(const Normalization work) {
    const Place place(work);
    if (!place.works) return;
    Sums mean, scale, shift;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
        const auto read = [&](const void* vector) {
            return read_float(work.parameter_type, vector, place.channel + i);
        };
        mean[i] = read(work.running_mean), shift[i] = read(work.beta);
        scale[i] = read(work.gamma) / sqrtf(read(work.running_var) + float(work.epsilon));
    }
    for_each_row<false>(work, place, false, [&](u32 row, const Piece& piece) {
        Values result;
#pragma unroll
        for (int i = 0; i < SPAN; ++i)
            result[i] = round_sum(fma(to_sum(piece.inputs[i]) - mean[i], scale[i], shift[i]));
        place.at(work.outputs, work.output_pitch, row) = result;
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
