// Conversions between a rulebook's layouts, and to its inverse.

#include "backends/cuda/grid.cuh"

// Bit k of a row's mask says whether table[k, row] is a row. Offsets are `stride` entries apart.
__global__ void table_mask(const int* table, i64 stride, int offsets, i64 rows, u32* mask) {
    const i64 row = thread_rank();
    if (row >= rows) return;
    const int words = (offsets + 31) / 32;
    for (int word = 0; word < words; ++word) {
        u32 bits = 0;
        for (int k = 32 * word; k < min(32 * word + 32, offsets); ++k)
            bits |= u32(table[k * stride + row] >= 0) << k % 32;
        mask[row * words + word] = bits;
    }
}

// Lists the entries of `table` that are rows, and beside them `partner`'s entries, or else the column numbers.
__global__ void compact(const int* table, const int* partner, i64 width, i64 count, int* entries, int* partners,
                        GridState* state) {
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
