// Conversions between a rulebook's layouts, and to its inverse.

#include "backends/cuda/common/grid.cuh"

struct Masking {
    const int* table;
    i64 stride, rows;  // offsets are `stride` entries apart
    int offsets;
    u32* mask;
};

// Bit k of a row's mask says whether table[k, row] is a row.
__global__ void table_mask(const Masking job) {
    const i64 row = thread_rank();
    if (row >= job.rows) return;
    const int words = (job.offsets + 31) / 32;
    for (int word = 0; word < words; ++word) {
        u32 bits = 0;
        for (int k = 32 * word; k < min(32 * word + 32, job.offsets); ++k)
            bits |= u32(job.table[k * job.stride + row] >= 0) << k % 32;
        job.mask[row * words + word] = bits;
    }
}

struct Compaction {
    const int *table, *partner;
    i64 width, count, capacity;
    int *entries, *partners;
    GridState* state;
};

// Lists the entries of `table` that are rows, and beside them `partner`'s entries, or else the column numbers.
// If there are more than `capacity`, the list begins with -1.
__global__ void compact(const Compaction job) {
    Grid grid(job.state);
    const u64 total = grid.scan(
        job.count, [&](i64 i) { return int(job.table[i] + 1u); }, [](int entry) { return u32(entry > 0); },
        [&](i64 i, int entry, u64 place) {
            if (entry <= 0 || place >= job.capacity) return;
            job.entries[place] = entry - 1;
            job.partners[place] = job.partner ? job.partner[i] : i % job.width;
        });
    if (total > job.capacity) {
        grid.sync();
        if (thread_rank() == 0) job.entries[0] = -1;
    }
    grid.release();
}

template <class T>
struct Swap {
    const T* source;  // [planes, lines, from_width]
    T* target;        // [planes, lines, to_width]
    i64 planes, lines, from_width, to_width;
};

// Copies, exchanging the last two planes and padding with -1.
template <class T>
__global__ void swap_last_rows(const Swap<T> job) {
    const i64 i = thread_rank();
    if (i >= job.planes * job.lines * job.to_width) return;
    const i64 column = i % job.to_width, line = i / job.to_width % job.lines, plane = i / job.to_width / job.lines;
    const i64 from_plane = plane < job.planes - 2 ? plane : 2 * job.planes - 3 - plane;
    job.target[i] =
        column < job.from_width ? job.source[(from_plane * job.lines + line) * job.from_width + column] : -1;
}

template <class T>
struct Placing {
    const int* pairs;   // [2, count]
    const i64* starts;  // where each offset's pairs begin
    T* target;          // [2, offsets, line], or if `line` is 0, [3, count]
    i64 count, offsets, line;
};

// Gives each offset's pairs a line of their own, or else puts each pair's offset before it.
template <class T>
__global__ void by_offset(const Placing<T> job) {
    const i64 pair = thread_rank();
    if (pair >= job.count) return;
    i64 offset = 0;
    for (i64 end = job.offsets; end - offset > 1;) {
        const i64 middle = (offset + end) / 2;
        if (job.starts[middle] <= pair) offset = middle;
        else end = middle;
    }
    if (!job.line) job.target[pair] = offset;
    T* place = job.target + (job.line ? offset * job.line + pair - job.starts[offset] : job.count + pair);
    place[0] = job.pairs[pair];
    place[job.line ? job.offsets * job.line : job.count] = job.pairs[job.count + pair];
}
