// Copies a level's rows to or from a dense tensor, or into columns of wider rows. A thread takes one value at a time.

#include "backends/cuda/common/common.cuh"

struct Scattering {
    void* features;     // [rows, channels]
    const int* coords;  // [rows, columns]
    const int* row_count;
    void* dense;
    i64 strides[5];  // of `dense`, for each column
    i64 channel_stride;
    int columns;
    int channels;
};

// Neighbouring threads take neighbouring channels or, where those lie far apart in `dense`, neighbouring rows.
template <class Bits, class Copy>
__device__ void for_each_value(const Scattering& work, Copy copy) {
    const i64 rows = *work.row_count;
    for (i64 item = thread_rank(); item < rows * work.channels; item += thread_count()) {
        const i64 row = work.channel_stride == 1 ? item / work.channels : item % rows;
        const i64 channel = work.channel_stride == 1 ? item % work.channels : item / rows;
        i64 to = channel * work.channel_stride;
#pragma unroll
        for (int column = 0; column < 5; ++column)
            if (column < work.columns) to += work.coords[row * work.columns + column] * work.strides[column];
        copy(static_cast<Bits*>(work.features)[row * work.channels + channel], static_cast<Bits*>(work.dense)[to]);
    }
}

// `dense` is zeroed.
template <class Bits>
__global__ void __launch_bounds__(256) scatter_rows(const Scattering work) {
    for_each_value<Bits>(work, [](const Bits& of_row, Bits& of_cell) { of_cell = of_row; });
}

template <class Bits>
__global__ void __launch_bounds__(256) gather_rows(const Scattering work) {
    for_each_value<Bits>(work, [](Bits& of_row, const Bits& of_cell) { of_row = of_cell; });
}

struct Copying {
    const void* source;
    void* target;
    const int* row_count;
    i64 source_pitch;  // in elements, as is the next
    i64 target_pitch;
    int channels;
};

template <class Bits>
__global__ void __launch_bounds__(256) copy_rows(const Copying work) {
    const i64 items = i64(*work.row_count) * work.channels;
    for (i64 item = thread_rank(); item < items; item += thread_count()) {
        const i64 row = item / work.channels, channel = item - row * work.channels;
        static_cast<Bits*>(work.target)[row * work.target_pitch + channel] =
            static_cast<const Bits*>(work.source)[row * work.source_pitch + channel];
    }
}
