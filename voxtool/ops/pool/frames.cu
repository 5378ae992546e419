// Pooling over whole frames. Each block reduces one part of one frame's rows, always in the same order, and the
// caller combines the parts. The host defines Element.

#include "backends/cuda/numbers/divisor.cuh"
#include "ops/conv/cuda/kernels/elements.cuh"

constexpr int THREADS = 256;

// In the order of FRAME_REDUCTIONS. SHARERS counts the rows that equal `maxima`, or all rows without those.
enum class FrameReduction : int { MEAN, MAXIMUM, SHARERS };

struct FramePooling {
    const void* values;  // [rows, channels]
    const void* maxima;  // [frames, channels]
    const int* coords;   // [rows, columns], with each row's frame first
    const i64* order;    // the rows by frame; null if there is one frame
    void* partials;      // [frames, parts, channels] of Sum; zeros for a frame with no rows
    int rows, columns, channels, parts;
    int lanes;  // the threads that take neighbouring channels of one row: a power of two
    FrameReduction reduction;

    __device__ i64 row_at(i64 place) const { return order ? order[place] : place; }

    // The number of rows in earlier frames.
    __device__ int rows_before(int frame) const {
        if (!order) return frame ? rows : 0;
        int low = 0, high = rows;
        while (low < high) {
            const int middle = low + (high - low) / 2;
            if (coords[order[middle] * columns] < frame) low = middle + 1;
            else high = middle;
        }
        return low;
    }

    // A NaN wins, as in torch.
    __device__ Sum combined(Sum result, Sum value) const {
        if (reduction != FrameReduction::MAXIMUM) return result + value;
        return value > result || value != value ? value : result;
    }
};

__global__ void __launch_bounds__(THREADS) pool_frames(const FramePooling job) {
    constexpr int BATCH = 8;  // loads in flight per thread
    __shared__ int bounds[2];
    __shared__ Sum results[THREADS];
    const int frame = blockIdx.x / job.parts, part = blockIdx.x % job.parts;
    if (threadIdx.x < 2) bounds[threadIdx.x] = job.rows_before(frame + threadIdx.x);
    __syncthreads();
    const i64 count = bounds[1] - bounds[0], step = THREADS / job.lanes;
    const i64 begin = bounds[0] + count * part / job.parts, end = bounds[0] + count * (part + 1) / job.parts;
    const Sum nothing = job.reduction == FrameReduction::MAXIMUM && count ? __uint_as_float(0xff800000) : 0;
    const auto values = static_cast<const Element*>(job.values), maxima = static_cast<const Element*>(job.maxima);

    for (int first = 0; first < job.channels; first += job.lanes) {
        const int channel = min(first + int(threadIdx.x) % job.lanes, job.channels - 1);
        const Sum maximum = maxima ? to_sum(maxima[i64(frame) * job.channels + channel]) : 0;
        Sum result = nothing;
        for (i64 place = begin + threadIdx.x / job.lanes; place < end; place += BATCH * step) {
            Element loaded[BATCH];
#pragma unroll
            for (int j = 0; j < BATCH; ++j)
                loaded[j] = values[job.row_at(min(place + j * step, end - 1)) * job.channels + channel];
#pragma unroll
            for (int j = 0; j < BATCH; ++j) {
                Sum value = to_sum(loaded[j]);
                if (job.reduction == FrameReduction::SHARERS) value = !maxima || value == maximum;
                if (place + j * step < end) result = job.combined(result, value);
            }
        }
        results[threadIdx.x] = result;
        __syncthreads();
        if (threadIdx.x < job.lanes && first + threadIdx.x < job.channels) {
            for (int other = threadIdx.x + job.lanes; other < THREADS; other += job.lanes)
                result = job.combined(result, results[other]);
            if (job.reduction == FrameReduction::MEAN && count) result /= count;
            static_cast<Sum*>(job.partials)[i64(blockIdx.x) * job.channels + channel] = result;
        }
        __syncthreads();
    }
}

struct FrameGradient {
    const void* values;    // [rows, channels]
    const void* maxima;    // [frames, channels]; null for a mean
    const void* gradient;  // [frames, channels]
    const void* sharers;   // [frames, channels] of Sum
    const int* coords;
    void* outputs;  // like `values`
    int rows, columns;
    Divisor channels;
};

// The rows that make up a mean, or that tie for a maximum, share its gradient evenly.
__global__ void frame_gradient(const FrameGradient job) {
    const i64 row = job.channels.quotient(thread_rank());
    if (row >= job.rows) return;
    const i64 pooled = job.coords[row * job.columns] * job.channels.value + job.channels.remainder(thread_rank());
    const auto at = [](const void* array, i64 i) { return to_sum(static_cast<const Element*>(array)[i]); };
    Sum share = 0;
    if (!job.maxima || at(job.values, thread_rank()) == at(job.maxima, pooled))
        share = at(job.gradient, pooled) / static_cast<const Sum*>(job.sharers)[pooled];
    static_cast<Element*>(job.outputs)[thread_rank()] = round_sum(share);
}
