// Pooling over a neighbour table. A thread takes SPAN channels of one row. The host defines Element and SPAN.

#include "backends/cuda/numbers/divisor.cuh"
#include "ops/conv/cuda/kernels/elements.cuh"

using Piece = Run<Element, SPAN>;
using Sums = Run<Sum, SPAN>;

struct Pooling {
    const int* table;      // [offsets, rows]: the row of `values` that each row reads, or -1
    const int* row_count;  // if not null, only this many of `rows` exist
    const void* values;    // for a gradient, that of the pooled rows
    const void* inputs;    // for maximum_gradient, as are the maxima
    const void* maxima;
    int* reads;  // how many rows each pooled row read: count_reads writes it for mean_gradient
    void* outputs;
    int offsets;
    int rows;
    int value_rows;
    float floor;  // no maximum is below it
    Divisor pieces;

    // Calls visit(row, position) for each piece that this thread reads. False if the thread has no row.
    template <class Visit>
    __device__ bool for_each_source(Visit visit) const {
        const i64 row = pieces.quotient(thread_rank()), piece = pieces.remainder(thread_rank());
        if (row >= (row_count ? *row_count : rows)) return false;
        constexpr int BATCH = 9;  // entries of the table in flight
        const int* entry = table + row;
        for (int first = 0; first < offsets; first += BATCH) {
            u32 sources[BATCH];
#pragma unroll
            for (int j = 0; j < BATCH; ++j, entry += rows) sources[j] = first + j < offsets ? *entry : -1;
#pragma unroll
            for (int j = 0; j < BATCH; ++j)
                if (sources[j] < u32(value_rows)) visit(sources[j], sources[j] * pieces.value + piece);
        }
        return true;
    }

    __device__ void store(const Sums& sums) const {
        Piece piece;
#pragma unroll
        for (int i = 0; i < SPAN; ++i) piece[i] = round_sum(sums[i]);
        static_cast<Piece*>(outputs)[thread_rank()] = piece;
    }
};

__device__ inline Sums at(const void* array, i64 position) {
    const Piece piece = static_cast<const Piece*>(array)[position];
    Sums sums;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) sums[i] = to_sum(piece[i]);
    return sums;
}

// Calls step(i) for each of a piece's channels.
template <class Step>
__device__ void for_each_channel(Step step) {
#pragma unroll
    for (int i = 0; i < SPAN; ++i) step(i);
}

__global__ void __launch_bounds__(256) pool_mean(const Pooling work) {
    Sums total{};
    Sum count = 0;
    const auto add = [&](u32, i64 position) {
        const Sums values = at(work.values, position);
        for_each_channel([&](int i) { total[i] += values[i]; });
        ++count;
    };
    if (!work.for_each_source(add)) return;
    for_each_channel([&](int i) { total[i] /= count; });
    work.store(total);
}

// A NaN wins, as in torch.
__global__ void __launch_bounds__(256) pool_maximum(const Pooling work) {
    Sums largest;
    for_each_channel([&](int i) { largest[i] = work.floor; });
    const auto compare = [&](u32, i64 position) {
        const Sums values = at(work.values, position);
        for_each_channel([&](int i) {
            if (values[i] > largest[i] || values[i] != values[i]) largest[i] = values[i];
        });
    };
    if (work.for_each_source(compare)) work.store(largest);
}

// One thread takes a whole row.
__global__ void __launch_bounds__(256) count_reads(const Pooling work) {
    int count = 0;
    if (work.for_each_source([&](u32, i64) { ++count; })) work.reads[thread_rank()] = count;
}

__global__ void __launch_bounds__(256) mean_gradient(const Pooling work) {
    Sums total{};
    const auto add = [&](u32 row, i64 position) {
        const Sums values = at(work.values, position);
        const Sum count = work.reads[row];
        for_each_channel([&](int i) { total[i] += values[i] / count; });
    };
    if (work.for_each_source(add)) work.store(total);
}

__global__ void __launch_bounds__(256) maximum_gradient(const Pooling work) {
    if (work.pieces.quotient(thread_rank()) >= work.rows) return;
    const Sums inputs = at(work.inputs, thread_rank());
    Sums total{};
    const auto add = [&](u32, i64 position) {
        const Sums maxima = at(work.maxima, position), values = at(work.values, position);
        for_each_channel([&](int i) {
            if (maxima[i] == inputs[i]) total[i] += values[i];
        });
    };
    if (work.for_each_source(add)) work.store(total);
}
