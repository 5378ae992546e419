// Lists groups of points as voxels, in the order of their first points.

#include "backends/cuda/numbers/divisor.cuh"
#include "backends/cuda/common/grid.cuh"
#include "backends/cuda/groups/groups.cuh"

constexpr int THREADS = 512;

struct FirstSeen {
    const float* points;    // [rows, width]
    const int* row_groups;  // each point's group, or -1
    i64 rows;
    i64 size;  // the number of voxels to keep, which is at most the number of groups
    i64 dims;
    u32* arrivals;      // scratch: each group's place in the order of first points
    u32* voxel_groups;  // scratch: each kept voxel's group
    float* padded;      // out: [size, slots, width]
    int* cells;         // out: [size, dims]
    int* counts;        // out: [size]
    i64* point_voxels;  // out: [rows]
    GridState* state;
    Groups groups;
    Divisor width, slots, extents[4];
};

// A cooperative launch. The groups must be ordered.
__global__ void __launch_bounds__(THREADS) list_first_seen(const FirstSeen job) {
    const Groups& groups = job.groups;
    Grid grid(job.state);

    // A point's item is its group + 1 if it is the first of that group, and otherwise 0.
    grid.scan(
        job.rows,
        [&](i64 row) {
            const int group = job.row_groups[row];
            return group >= 0 && groups.order[groups.starts[group]] == row ? u32(group) + 1 : 0u;
        },
        [](u32 item) { return u32(item != 0); },
        [&](i64, u32 item, u64 earlier) {
            if (!item) return;
            job.arrivals[item - 1] = earlier;
            if (earlier < job.size) job.voxel_groups[earlier] = item - 1;
        });
    grid.sync();

    for (i64 row = thread_rank(); row < job.rows; row += thread_count()) {
        const int group = job.row_groups[row];
        const i64 voxel = group < 0 ? i64(-1) : i64(job.arrivals[group]);
        job.point_voxels[row] = voxel < job.size ? voxel : -1;
    }
    for (i64 voxel = thread_rank(); voxel < job.size; voxel += thread_count()) {
        const u32 group = job.voxel_groups[voxel];
        job.counts[voxel] = min(u64(groups.rows_with_key(group)), u64(job.slots.value));
        u64 key = groups.key(group);
#pragma unroll
        for (int axis = 3; axis >= 0; --axis) {
            if (axis >= job.dims) continue;
            job.cells[voxel * job.dims + axis] = job.extents[axis].remainder(key);
            key = job.extents[axis].quotient(key);
        }
    }
    const i64 values = job.size * job.slots.value * job.width.value;
    for (i64 place = thread_rank(); place < values; place += thread_count()) {
        const u64 line = job.width.quotient(place), slot = job.slots.remainder(line);
        const u32 group = job.voxel_groups[job.slots.quotient(line)];
        float value = 0;
        if (slot < groups.rows_with_key(group)) {
            const u64 row = groups.order[groups.starts[group] + slot];
            value = job.points[row * job.width.value + job.width.remainder(place)];
        }
        job.padded[place] = value;
    }
    grid.release();
}
