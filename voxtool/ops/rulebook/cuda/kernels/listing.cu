// Turns a fixed table into the lists of the pairs, paddle or spconv layout.

#include "backends/cuda/common/grid.cuh"
#include "backends/cuda/occupancy/occupancy.cuh"

struct Lists {
    int *columns, *entries;  // for each pair, its column of the table and the entry there
    int* numbers;            // paddle: its offset
    i64 line;                // spconv: each offset has a line of so many places; else 0
    int* counter;            // [volume]
    i64* offsets;            // [volume + 1]
    int* short_offsets;      // paddle: [volume]
};

struct Listing {
    const int* table;  // [volume, width]
    i64 volume, width;
    const Occupancy *columns, *inputs, *outputs;  // the table's columns are one of the others
    Lists lists;
    const int* out_rows;  // [capacity, dims]
    int* out_columns;     // paddle: [dims, capacity]
    i64 capacity, dims;
    GridState* state;
};

// Calls visit(offset, column, entry, the pairs before it) for all of the table that is in use.
template <class Visit>
__device__ u64 scan_table(const Listing& job, Grid& grid, Visit visit) {
    const i64 columns = max(job.columns->count, 1);  // an empty table still needs its offsets
    return grid.scan(
        job.volume * columns, [&](i64 i) { return job.table[i / columns * job.width + i % columns] + 1; },
        [](int entry) { return u32(entry > 0); },
        [&](i64 i, int entry, u64 before) { visit(i / columns, i % columns, entry - 1, before); });
}

// A cooperative launch.
__global__ void __launch_bounds__(512) list_table(const Listing job) {
    Grid grid(job.state);
    const Lists& lists = job.lists;
    const auto store = [&](i64 place, int offset, int column, int entry) {
        lists.columns[place] = column;
        lists.entries[place] = entry;
        if (lists.numbers) lists.numbers[place] = offset;
    };
    const i64 written = lists.offsets[job.volume];
    const i64 pairs = scan_table(job, grid, [&](i64 offset, i64 column, int, u64 before) {
        if (column == 0) lists.offsets[offset] = before;
    });
    if (thread_rank() == 0) lists.offsets[job.volume] = pairs;
    grid.sync();

    scan_table(job, grid, [&](i64 offset, i64 column, int entry, u64 before) {
        if (entry >= 0)
            store(lists.line ? offset * lists.line + before - lists.offsets[offset] : before, offset, column, entry);
    });
    for (i64 offset = thread_rank(); offset < job.volume; offset += thread_count()) {
        lists.counter[offset] = lists.offsets[offset + 1] - lists.offsets[offset];
        if (lists.short_offsets) lists.short_offsets[offset] = lists.offsets[offset];
    }
    if (lists.line) {
        const i64 dirty = job.inputs->dirty;
        for (i64 i = thread_rank(); i < job.volume * dirty; i += thread_count())
            if (const i64 offset = i / dirty; i % dirty >= lists.offsets[offset + 1] - lists.offsets[offset])
                store(offset * lists.line + i % dirty, -1, -1, -1);
    } else {
        for (i64 place = pairs + thread_rank(); place < written; place += thread_count()) store(place, -1, -1, -1);
    }
    if (job.out_columns)
        for (i64 i = thread_rank(); i < job.outputs->dirty * job.dims; i += thread_count())
            job.out_columns[i % job.dims * job.capacity + i / job.dims] = job.out_rows[i];
    grid.release();
}
