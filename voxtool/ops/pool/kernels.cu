// Pooling over a neighbour table. A thread takes one channel of one row. The host defines Element.

#include "ops/conv/cuda/kernels/elements.cuh"

struct Pooling {
    const int* table;    // [offsets, rows]: the row of `values` that each row reads, or -1
    const int* row_count;  // if not null, only this many of `rows` exist
    const void* values;  // for maximum_gradient, the gradient of the maxima
    const void* inputs;  // for maximum_gradient, as are the maxima
    const void* maxima;
    void* outputs;
    int offsets;
    int rows;
    int value_rows;
    int channels;
    float floor;  // no maximum is below it

    // Calls visit(position) for each value that this thread reads. False if the thread has no row.
    template <class Visit>
    __device__ bool for_each_source(Visit visit) const {
        const i64 row = thread_rank() / channels, channel = thread_rank() - row * channels;
        const bool exists = row < (row_count ? *row_count : rows);
        for (int offset = 0; exists && offset < offsets; ++offset) {
            const i64 source = table[i64(offset) * rows + row];
            if (source >= 0 && source < value_rows) visit(source * channels + channel);
        }
        return exists;
    }
};

__device__ inline Sum at(const void* array, i64 position) { return to_sum(static_cast<const Element*>(array)[position]); }

__global__ void __launch_bounds__(256) pool_sum(const Pooling work) {
    Sum total = 0;
    if (work.for_each_source([&](i64 source) { total += at(work.values, source); }))
        static_cast<Sum*>(work.outputs)[thread_rank()] = total;
}

__global__ void __launch_bounds__(256) pool_mean(const Pooling work) {
    Sum total = 0, count = 0;
    if (work.for_each_source([&](i64 source) { total += at(work.values, source), ++count; }))
        static_cast<Element*>(work.outputs)[thread_rank()] = round_sum(total / count);
}

// A NaN wins, as in torch.
__global__ void __launch_bounds__(256) pool_maximum(const Pooling work) {
    Sum largest = work.floor;
    const auto compare = [&](i64 source) {
        const Sum value = at(work.values, source);
        if (value > largest || value != value) largest = value;
    };
    if (work.for_each_source(compare)) static_cast<Element*>(work.outputs)[thread_rank()] = round_sum(largest);
}

__global__ void __launch_bounds__(256) maximum_gradient(const Pooling work) {
    Sum total = 0;
    const auto add = [&](i64 source) {
        if (at(work.maxima, source) == at(work.inputs, thread_rank())) total += at(work.values, source);
    };
    if (work.for_each_source(add)) static_cast<Element*>(work.outputs)[thread_rank()] = round_sum(total);
}
