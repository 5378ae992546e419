// Pooling over a neighbour table. A thread takes one piece of one row.

#include "ops/pool/pieces.cuh"

struct Pooling {
    const int* table;      // [offsets, rows]: the row of `values` that each row reads, or -1
    const int* row_count;  // if not null, only this many of `rows` exist
    const void* values;    // for a gradient, that of the pooled rows
    const void* inputs;    // for maximum_gradient, as are the maxima
    const void* maxima;
    // What a first launch finds out about the pooled rows for a gradient: how many rows each read, or the row that
    // won each of its channels.
    int* notes;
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

    __device__ void store(const Sums& sums) const { store_piece(outputs, thread_rank(), sums); }
};

__global__ void __launch_bounds__(256) pool_mean(const Pooling work) {
    Sums total{};
    Sum count = 0;
    const auto add = [&](u32, i64 position) {
        const Sums values = at(work.values, position);
        for_each_channel([&](int i) { total[i] += values[i]; });
        ++count;
    };
    if (!work.for_each_source(add)) return;
    for_each_channel([&](int i) { total[i] /= count ? count : 1; });
    work.store(total);
}

__global__ void __launch_bounds__(256) pool_sum(const Pooling work) {
    Sums total{};
    const auto add = [&](u32, i64 position) {
        const Sums values = at(work.values, position);
        for_each_channel([&](int i) { total[i] += values[i]; });
    };
    if (work.for_each_source(add)) work.store(total);
}

__global__ void __launch_bounds__(256) pool_maximum(const Pooling work) {
    Sums largest;
    for_each_channel([&](int i) { largest[i] = work.floor; });
    bool reads = false;
    const auto compare = [&](u32, i64 position) {
        const Sums values = at(work.values, position);
        for_each_channel([&](int i) { largest[i] = larger(largest[i], values[i]); });
        reads = true;
    };
    if (work.for_each_source(compare)) work.store(reads ? largest : Sums{});
}

// One thread takes a whole row.
__global__ void __launch_bounds__(256) count_reads(const Pooling work) {
    int count = 0;
    if (work.for_each_source([&](u32, i64) { ++count; })) work.notes[thread_rank()] = count;
}

__global__ void __launch_bounds__(256) mean_gradient(const Pooling work) {
    Sums total{};
    const auto add = [&](u32 row, i64 position) {
        const Sums values = at(work.values, position);
        const Sum count = work.notes[row];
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

using Winners = Run<int, SPAN>;

__global__ void __launch_bounds__(256) find_winners(const Pooling work) {
    Sums largest{};
    Winners winners;
    for_each_channel([&](int i) { winners[i] = -1; });
    const auto compare = [&](u32 row, i64 position) {
        const Sums values = at(work.values, position);
        for_each_channel([&](int i) {
            const bool is_first_nan = values[i] != values[i] && largest[i] == largest[i];
            if (winners[i] < 0 || values[i] > largest[i] || is_first_nan) largest[i] = values[i], winners[i] = row;
        });
    };
    if (work.for_each_source(compare)) reinterpret_cast<Winners*>(work.notes)[thread_rank()] = winners;
}

__global__ void __launch_bounds__(256) winners_gradient(const Pooling work) {
    const int own_row = work.pieces.quotient(thread_rank());
    Sums total{};
    const auto add = [&](u32, i64 position) {
        const Winners winners = reinterpret_cast<const Winners*>(work.notes)[position];
        const Sums values = at(work.values, position);
        for_each_channel([&](int i) {
            if (winners[i] == own_row) total[i] += values[i];
        });
    };
    if (work.for_each_source(add)) work.store(total);
}
