// Functions of a row's channels, on values of any float type. The host defines Element, the type to compute in.

#include "backends/cuda/numbers/divisor.cuh"
#include "ops/batch_norm/functions.cuh"

// Rows, or with no pitch one vector for all rows, or with no step one number for all channels.
struct Operand {
    void* values;
    i64 pitch, step;
    Dtype dtype;

    __device__ Sum at(i64 row, i64 channel, Sum absent = 0) const {
        return values ? read_float(dtype, values, row * pitch + channel * step) : absent;
    }
    __device__ void set(i64 row, i64 channel, Sum value) const { write_float(dtype, values, row * pitch + channel, value); }
};

struct OnChannels {
    Operand operands[3];
    Operand result;
    const int* row_count;  // null for a dense value, whose rows are its frames
    i64 frames;
    Divisor channels;
    const int* selected;  // for select_channels
    double epsilon;       // for a LayerNorm
    int function;

    __device__ i64 rows() const { return row_count ? *row_count : frames; }
};

__global__ void __launch_bounds__(256) elementwise(const OnChannels work) {
    const i64 items = work.rows() * work.channels.value;
    for (i64 item = thread_rank(); item < items; item += thread_count()) {
        const i64 row = work.channels.quotient(item), channel = item - row * work.channels.value;
        const auto operand = [&](int i) { return work.operands[i].at(row, channel); };
        work.result.set(row, channel, apply(Function(work.function), operand(0), operand(1), operand(2)));
    }
}

__global__ void __launch_bounds__(256) select_channels(const OnChannels work) {
    const i64 items = work.rows() * work.channels.value;
    for (i64 item = thread_rank(); item < items; item += thread_count()) {
        const i64 row = work.channels.quotient(item), channel = item - row * work.channels.value;
        work.result.set(row, channel, work.operands[0].at(row, work.selected[channel]));
    }
}

// In the order of ROW_FUNCTIONS.
enum class RowFunction { LAYER_NORM, SOFTMAX, LOG_SOFTMAX, SUM, MEAN, NORM, MAX, ARGMAX, CLASS };

// A row that the lanes of a warp share. Every lane gets each result.
struct WarpRow {
    Operand source;
    i64 row;
    int channels;

    template <class Change>
    __device__ void write(const Operand& result, Change change) const {
        for (int channel = lane_id(); channel < channels; channel += 32)
            result.set(row, channel, change(source.at(row, channel), channel));
    }

    template <class Term>
    __device__ Sum sum(Term term) const {
        Sum total = 0;
        for (int channel = lane_id(); channel < channels; channel += 32) total += term(source.at(row, channel));
        return warp_sum(total);
    }

    // The first of the largest channels, where a NaN is larger than any number.
    __device__ int largest() const {
        Sum best = source.at(row, 0);
        int found = 0;
        const auto compare = [&](Sum value, int channel) {
            const bool ties = value == best || (value != value && best != best);
            if (ties ? channel < found : value > best || value != value) best = value, found = channel;
        };
        for (int channel = lane_id(); channel < channels; channel += 32) compare(source.at(row, channel), channel);
        for (int step = 16; step > 0; step >>= 1) {
            const Sum value = __shfl_xor_sync(ALL_LANES, best, step);
            compare(value, __shfl_xor_sync(ALL_LANES, found, step));
        }
        return found;
    }
};

// The operands are the source, and a LayerNorm's scale and shift.
__global__ void __launch_bounds__(256) across_channels(const OnChannels work) {
    const RowFunction function = RowFunction(work.function);
    const int channels = work.channels.value;
    const Operand source = work.operands[0], result = work.result;
    for (i64 row = thread_rank() >> 5, rows = work.rows(); row < rows; row += thread_count() >> 5) {
        const WarpRow values{source, row, channels};
        const auto itself = [](Sum x) { return x; };
        if (function == RowFunction::LAYER_NORM) {
            const Sum mean = values.sum(itself) / channels;
            const Sum variance = values.sum([&](Sum x) { return (x - mean) * (x - mean); }) / channels;
            const Sum deviation = sqrt(variance + Sum(work.epsilon));
            values.write(result, [&](Sum x, int channel) {
                return (x - mean) / deviation * work.operands[1].at(0, channel, 1) + work.operands[2].at(0, channel);
            });
        } else if (function <= RowFunction::LOG_SOFTMAX) {
            const Sum top = source.at(row, values.largest()), total = values.sum([&](Sum x) { return exp(x - top); });
            values.write(result, [&](Sum x, int) {
                return function == RowFunction::SOFTMAX ? exp(x - top) / total : x - top - log(total);
            });
        } else if (function >= RowFunction::ARGMAX) {
            int found = values.largest();
            const Sum top = source.at(row, found);
            if (function == RowFunction::CLASS && top - top != 0) found = -1;  // It is NaN or infinite.
            if (lane_id() == 0) store_as(result.dtype, result.values, row, widen(found));
        } else {
            const Sum value = function == RowFunction::MAX    ? source.at(row, values.largest())
                              : function == RowFunction::NORM ? sqrt(values.sum([](Sum x) { return x * x; }))
                                                              : values.sum(itself);
            if (lane_id() == 0) result.set(row, 0, function == RowFunction::MEAN ? value / channels : value);
        }
    }
}
