// Puts a frame's rows in the order of their cells, and restates tables for rows that share a cell.
//
// Of N rows in D cells, each cell's first row comes first, in the order of the cells. The other rows, the repeats,
// follow at D up to N, cell by cell. In a gradient, the rows from N on are room for sums: that of a cell with
// several rows lies as far past N as the cell's first repeat lies past D. The host defines Element.

#include "backends/cuda/groups/keys.cuh"
#include "backends/cuda/rows/rows.cuh"
#include "ops/conv/cuda/kernels/elements.cuh"

struct Order {
    Groups groups;
    int* cell_of;  // by place

    __device__ int rows() const { return groups.rows.occupancy->count; }
    __device__ int cells() const { return groups.size.occupancy->count; }
    __device__ int repeats_before(int cell) const { return groups.starts[cell] - cell; }
    // Where a gradient has the sum of a cell's rows.
    __device__ int sum_of(int cell) const {
        return groups.rows_with_key(cell) > 1 ? rows() + repeats_before(cell) : cell;
    }
};

struct Arranging {
    Order order;
    StridedRows source;
    const int* true_extents;
    i64 largest_extents[MAX_COLUMNS];
    RowKeys row_keys;
    const int* row_cells;  // by the caller's row, from the grouping
    int* row_at;           // by place, the caller's row
    int* place_of;         // and the reverse
    int* coords;           // by place
    Bounded repeats, with_sums;
};

// One thread for each of the caller's rows, in this kernel and the next.
__global__ void write_keys(const Arranging job) {
    const i64 row = thread_rank();
    const bool exists = row < job.source.rows;
    u64 key = 0;
    bool inside = true;
#pragma unroll
    for (int column = 0; column < MAX_COLUMNS; ++column) {
        if (!exists || column >= job.source.columns) continue;
        const u32 value = job.source.at<int>(row, column);
        inside &= value < u32(job.true_extents[column]);  // negative values wrap out of range
        key = key * job.largest_extents[column] + value;
    }
    job.row_keys.put(exists, row, inside ? key : NO_KEY);
    if (!inside) job.order.groups.tallies[UNPAIRED] = 1;
}

__global__ void arrange_rows(const Arranging job) {
    const Order& order = job.order;
    const int rows = order.rows(), cells = order.cells();
    const i64 position = thread_rank();
    if (position == 0) {
        job.repeats.publish(job.repeats.after(0, rows - cells));
        job.with_sums.publish(job.with_sums.after(0, 2 * u64(rows) - cells));
    }
    if (position >= job.source.rows) return;
    if (!cells) {  // The rows are bad, but the caller reads row_at before it learns that.
        job.row_at[position] = 0;
        return;
    }
    const int row = order.groups.order[position], cell = job.row_cells[row];
    const int place = position == order.groups.starts[cell] ? cell : cells + (position - cell - 1);
    job.row_at[place] = row, job.place_of[row] = place, order.cell_of[place] = cell;
    for (int column = 0; column < job.source.columns; ++column)
        job.coords[place * job.source.columns + column] = job.source.at<int>(row, column);
}

struct Restating {
    Order order;
    const int* table;  // [offsets, width], of the cells
    int* result;
    const int* columns;  // how many `result` has
    const int* filled;   // how many `table` has
    i64 width;
    int offsets;
    int centre;  // the offset under which each row reads itself, or -1
};

// A table that writes cells, as one that writes their rows. `result` may be `table` itself.
__global__ void __launch_bounds__(256) extend_table(const Restating job) {
    const int first = job.result == job.table ? *job.filled : 0;
    for (i64 row = first + thread_rank(), rows = *job.columns; row < rows; row += thread_count()) {
        const int cell = job.order.cell_of[row];
#pragma unroll 9
        for (int k = 0; k < job.offsets; ++k)
            job.result[k * job.width + row] = k == job.centre ? row : job.table[k * job.width + cell];
    }
}

// The table of an input gradient that reads cells, as one that reads their sums. A repeat is no row's neighbour.
__global__ void __launch_bounds__(256) read_sums(const Restating job) {
    const int filled = *job.filled;
    for (i64 row = thread_rank(), rows = *job.columns; row < rows; row += thread_count()) {
#pragma unroll 9
        for (int k = 0; k < job.offsets; ++k) {
            const int cell = row < filled ? job.table[k * job.width + row] : -1;
            job.result[k * job.width + row] = k == job.centre ? row : cell < 0 ? -1 : job.order.sum_of(cell);
        }
    }
}

struct Summing {
    Order order;
    void* gradient;
    i64 pitch;  // in elements
    int channels;
};

// A thread takes one channel of one repeat. That of a cell's first repeat adds up the cell's rows, in their order.
__global__ void __launch_bounds__(256) sum_repeats(const Summing job) {
    const Order& order = job.order;
    const i64 rows = order.rows(), cells = order.cells();
    for (i64 item = thread_rank(); item < (rows - cells) * job.channels; item += thread_count()) {
        const i64 repeat = item / job.channels;
        Element* const column = static_cast<Element*>(job.gradient) + (item - repeat * job.channels);
        const int cell = order.cell_of[cells + repeat];
        Sum total = 0;
        if (repeat == order.repeats_before(cell)) {
            total = to_sum(column[cell * job.pitch]);
            const i64 end = cells + order.repeats_before(cell + 1);
            for (i64 row = cells + repeat; row < end; ++row) total += to_sum(column[row * job.pitch]);
        }
        column[(rows + repeat) * job.pitch] = round_sum(total);
    }
}

struct Estimating {
    const int* table;  // [offsets, width]
    const int* row_count;
    int* counter;  // [offsets]
    i64 width;
};

// About how many pairs each offset has, which is all that a weight gradient needs. A block samples one offset.
__global__ void __launch_bounds__(1024) estimate_pairs(const Estimating job) {
    constexpr int ROUNDS = 8;
    const i64 rows = *job.row_count, runs = (rows + 31) / 32, sampled = min(runs, i64(32 * ROUNDS));
    bool present[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
        const i64 run = round * 32 + warp_id(), row = run < sampled ? run * runs / sampled * 32 + lane_id() : rows;
        present[round] = row < rows && job.table[blockIdx.x * job.width + row] >= 0;
    }
    i64 found = 0;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) found += __syncthreads_count(present[round]);
    if (threadIdx.x == 0) job.counter[blockIdx.x] = sampled ? min(found * runs / sampled, rows) : 0;
}
