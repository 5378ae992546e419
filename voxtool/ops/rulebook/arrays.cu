// Small conversions around a rulebook.

#include "backends/cuda/grid.cuh"

constexpr int LARGEST = 0x7fffffff;

// Copies strided rows to int32. Values that do not fit saturate, and so stay outside every grid.
template <class T>
__global__ void narrow(const char* source, i64 row_stride, i64 column_stride, i64 columns, i64 count, int* target) {
    const i64 i = thread_rank();
    if (i >= count) return;
    const T value = *reinterpret_cast<const T*>(source + i / columns * row_stride + i % columns * column_stride);
    target[i] = value < T{} ? -1 : int(min(u64(value), u64(LARGEST)));
}

// Raises the zeroed maxima[column] to each column's largest value. The thread count is a multiple of `columns`.
__global__ void column_maxima(const int* values, i64 columns, i64 count, int* maxima) {
    int largest = 0;
    for (i64 i = thread_rank(); i < count; i += thread_count()) largest = max(largest, values[i]);
    int* maximum = maxima + thread_rank() % columns;
    if (largest > __ldcg(maximum)) atomicMax(maximum, largest);
}

// Bit k of a row's mask says whether table[k, row] is a row. Offsets are `stride` entries apart.
__global__ void table_mask(const int* table, i64 stride, int offsets, i64 rows, u32* mask) {
    const i64 row = thread_rank();
    if (row >= rows) return;
    const int words = (offsets + 31) / 32;
    for (int word = 0; word < words; ++word) {
        u32 bits = 0;
        for (int k = 32 * word; k < min(32 * word + 32, offsets); ++k) bits |= u32(table[k * stride + row] >= 0) << k % 32;
        mask[row * words + word] = bits;
    }
}

// Lists the entries of `table` that are rows, and beside them `partner`'s entries, or else the column numbers.
__global__ void compact(
    const int* table, const int* partner, i64 width, i64 count, int* entries, int* partners, GridState* state) {
    Grid(state).scan(
        count, [&](i64 i) { return table[i] + 1; }, [](int entry) { return u32(entry > 0); },
        [&](i64 i, int entry, u64 place) {
            if (entry <= 0) return;
            entries[place] = entry - 1;
            partners[place] = partner ? partner[i] : i % width;
        });
}

// Copies [planes, lines, from_width] to [planes, lines, to_width], exchanging the last two planes and padding with -1.
template <class T>
__global__ void swap_last_rows(const T* source, i64 planes, i64 lines, i64 from_width, i64 to_width, T* target) {
    const i64 i = thread_rank();
    if (i >= planes * lines * to_width) return;
    const i64 column = i % to_width, line = i / to_width % lines, plane = i / to_width / lines;
    const i64 from_plane = plane < planes - 2 ? plane : 2 * planes - 3 - plane;
    target[i] = column < from_width ? source[(from_plane * lines + line) * from_width + column] : -1;
}
