// Kernels on the rows of whole frames: checking them, and moving them into and out of a dense array.

#include "backends/cuda/numbers/divisor.cuh"

constexpr int MAX_COLUMNS = 5;
constexpr u32 NO_ROW = ~0u;

struct Rows {
    const int* coords;  // [count, columns]
    i64 count, columns;
    i64 extents[MAX_COLUMNS];

    __device__ i64 at(i64 row, int column) const { return coords[row * columns + column]; }

    // The row-major number of a row's cell, or -1 if it is outside the grid.
    __device__ i64 cell_of(i64 row) const {
        u64 cell = 0;
        bool inside = true;
#pragma unroll
        for (int column = 0; column < MAX_COLUMNS; ++column) {
            if (column >= columns) continue;
            const i64 value = at(row, column);
            inside &= value >= 0 && value < extents[column];
            cell = cell * extents[column] + value;
        }
        return inside ? i64(cell) : -1;
    }
};

struct Visit {
    Rows rows;
    i64* fault;       // optional: set if a row is outside the grid
    u32* first_rows;  // optional: each cell's first row, filled with NO_ROW beforehand
};

__global__ void visit_cells(const Visit job) {
    const i64 row = thread_rank();
    if (row >= job.rows.count) return;
    const i64 cell = job.rows.cell_of(row);
    if (cell < 0 && job.fault) *job.fault = 1;
    if (cell >= 0 && job.first_rows) atomicMin(job.first_rows + cell, u32(row));
}

// The dense array is [outer, channels, inner], and its cells are [outer, inner]. Channels last, `inner` is 1.
template <class Piece>
struct Filling {
    const Piece* features;  // [rows, channels]
    const u32* first_rows;
    Piece* dense;
    i64 threads, channels;
    i64 per_thread;  // channels
    Divisor inner, groups;
};

// Writes every value once, so the array needs no clearing, and all stores are contiguous.
template <class Piece>
__global__ void fill_dense(const Filling<Piece> job) {
    if (thread_rank() >= job.threads) return;
    const u64 line = job.inner.quotient(thread_rank()), place = job.inner.remainder(thread_rank());
    const u64 outer = job.groups.quotient(line), first = job.groups.remainder(line) * job.per_thread;
    const u32 row = job.first_rows[outer * job.inner.value + place];
    const int count = min(job.per_thread, job.channels - i64(first));
    const Piece* __restrict__ from = job.features + (row == NO_ROW ? 0 : row * job.channels + first);
    Piece* __restrict__ to = job.dense + (outer * job.channels + first) * job.inner.value + place;
#pragma unroll 8
    for (int i = 0; i < count; ++i) to[i * job.inner.value] = row == NO_ROW ? Piece{} : from[i];
}

template <class Piece>
struct Taking {
    Rows rows;
    const Piece* dense;
    const u32* first_rows;
    Piece* features;
    i64 strides[MAX_COLUMNS];
    i64 channel_stride;
    Divisor channels;
};

// The opposite. A row that repeats an earlier one's cell gets zeros.
template <class Piece>
__global__ void take_rows(const Taking<Piece> job) {
    const i64 row = job.channels.quotient(thread_rank());
    if (row >= job.rows.count) return;
    i64 place = job.channels.remainder(thread_rank()) * job.channel_stride;
#pragma unroll
    for (int column = 0; column < MAX_COLUMNS; ++column)
        if (column < job.rows.columns) place += job.rows.at(row, column) * job.strides[column];
    const bool is_first = job.first_rows[job.rows.cell_of(row)] == row;
    job.features[thread_rank()] = is_first ? job.dense[place] : Piece{};
}
