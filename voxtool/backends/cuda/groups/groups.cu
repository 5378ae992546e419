// Grouping rows that have equal keys.
//
// The rank index numbers the distinct keys. Atomics then count each group's rows and deal them into its segment in
// any order, and a sort within each segment restores the rows' own order, so that the result is always the same.

#include "backends/cuda/sorting/block_sort.cuh"
#include "backends/cuda/groups/groups.cuh"
#include "backends/cuda/rank_index/rank_index.cuh"

constexpr int THREADS = 512;
constexpr int SAMPLE_STEP = 13, SAMPLE_FROM_ROWS = 1 << 15;

constexpr u32 HEAD = 1u << 31;  // marks the first row of a segment in `dealt`
constexpr u32 SKIP = ~0u;       // stands for each row of a crowded group there

struct Grouping {
    const u64* row_keys;
    i64 rows;
    int* inverse;     // each row's group, or -1
    int* row_groups;  // the same for the rows beyond max_rows too; may be null
    u32* slots;       // each row's place within its segment, as dealt; later, the sort's spare room
    u32* dealt;
    i64* findings;  // optional, for the host: the number of groups, then the tallies
    GridState* state;
    Groups groups;
    RankIndex index;

    // Marks one level for every `step`-th warp's rows. `inverse` notes the node that each row met.
    __device__ void mark_rows(int level, int step) const {
        for (i64 row = (thread_rank() - lane_id()) * step + lane_id(); row - lane_id() < rows; row += thread_count() * step) {
            const u64 key = row < rows ? __ldcs(row_keys + row) : NO_KEY;
            const u32 node = index.mark(level, key >> 5, u32(key != NO_KEY) << (key & 31), true);
            if (level > 0 && level == index.depth - 1 && row < rows) __stcs(inverse + row, int(node));
        }
    }

    __device__ u64 index_keys(Grid& grid) const {
        // Atomics on one line of the top level queue. After a sample, most rows find their bit set and make none.
        if (index.depth > 1 && rows >= SAMPLE_FROM_ROWS) {
            mark_rows(0, SAMPLE_STEP);
            grid.sync();
        }
        mark_rows(0, 1);
        grid.sync();
        return index.build(grid, false, [&](int level) { mark_rows(level, 1); }).cells;
    }

    // In fixed buffers: publishes the number of groups, pads the rows' arrays, and says whether to go on.
    __device__ bool fits(u64 size, int written, i64 dirty) const {
        const bool unpaired = groups.tallies[UNPAIRED];
        const Occupancy found = groups.size.after(written, unpaired ? 0 : size);
        if (thread_rank() == 0) groups.size.publish(found);
        if (thread_rank() == 0 && unpaired) groups.rows.reject_rows();
        for (i64 row = (found.count ? rows : 0) + thread_rank(); row < dirty; row += thread_count()) {
            inverse[row] = -1;
            if (row_groups) row_groups[row] = -1;
        }
        return found.count;
    }

    // Leaves each group's number of rows in `starts`.
    __device__ void count_rows() const {
        for (i64 row = thread_rank(); row < rows; row += thread_count()) {
            const u64 key = __ldcs(row_keys + row);
            const u32 leaf = index.depth > 1 ? u32(__ldcs(inverse + row)) : u32(key >> 5);
            const int group = key == NO_KEY ? -1 : index.nodes[leaf].position_of(key & 31);
            __stcs(inverse + row, group);
            if (row_groups) __stcs(row_groups + row, group);
            if (group < 0) continue;
            const u32 slot = atomicAdd(groups.starts + group, 1u);
            if (slot == 0) groups.keys[group] = key;
            if (groups.order) __stcs(slots + row, slot);
        }
    }

    // Turns the counts into starts, and returns the number of rows that have a key.
    __device__ u32 place_segments(Grid& grid, i64 size) const {
        u32 members = 0;
        // A weight must be below 2^27 only so that 32 of them fit 32 bits, as all these counts together do.
        const u32 total = grid.scan(
            size + 1, [&](i64 group) { return groups.starts[group]; }, [](u32 count) { return count; },
            [&](i64 group, u32 count, u64 start) {
                groups.starts[group] = start;
                members += min(count, u32(groups.max_rows));
                if (count > CROWD) groups.crowded[atomicAdd(groups.tallies + CROWDED, 1u)] = group;
            });
        members = warp_sum(members);
        if (lane_id() == 0 && members) atomicAdd(groups.tallies + MEMBERS, members);
        return total;
    }

    __device__ void deal_rows() const {
        for (i64 row = thread_rank(); row < rows; row += thread_count()) {
            const int group = __ldcs(inverse + row);
            if (group < 0) continue;
            const u32 slot = __ldcs(slots + row), place = groups.starts[group] + slot;
            const bool crowded = groups.rows_with_key(group) > CROWD;
            dealt[place] = crowded ? SKIP : u32(row) | (slot ? 0 : HEAD);
            if (crowded) groups.order[place] = row;
        }
    }

    // Each row counts the earlier rows in its segment, until it knows that it is no member.
    __device__ void sort_small_groups(u32 total) const {
        const u32 most = groups.max_rows;
        for (i64 place = thread_rank(); place < total; place += thread_count()) {
            u32 entry = dealt[place], start = place, earlier = 0;
            if (entry == SKIP) continue;
            const u32 row = entry & ~HEAD;
            while (!(entry & HEAD) && earlier < most) earlier += ((entry = dealt[--start]) & ~HEAD) < row;
            for (u32 next = place + 1; next < total && earlier < most; next += 4) {
                u32 later[4];  // loads in flight
#pragma unroll
                for (int j = 0; j < 4; ++j) later[j] = next + j < total ? dealt[next + j] : HEAD;
                u32 ended = 0;
#pragma unroll
                for (int j = 0; j < 4; ++j) earlier += !((ended |= later[j]) & HEAD) && later[j] < row;
                if (ended & HEAD) break;
            }
            if (earlier < most) groups.order[start + earlier] = row;
            else inverse[row] = -1;
        }
    }

    __device__ void sort_crowded_groups() const {
        for (u32 i = blockIdx.x; i < groups.tallies[CROWDED]; i += gridDim.x) {
            const u32 group = groups.crowded[i], start = groups.starts[group], count = groups.rows_with_key(group);
            block_sort<THREADS>(groups.order + start, slots + start, count, rows >> 16 ? 32 : 16);
            for (i64 late = groups.max_rows + threadIdx.x; late < count; late += THREADS)
                inverse[groups.order[start + late]] = -1;
        }
    }
};

// A cooperative launch. The state, the tallies and the index's top level are zeroed.
__global__ void __launch_bounds__(THREADS) group_rows(const Grouping given) {
    Grouping work = given;
    const Bounded& bound = work.groups.size;
    work.rows = work.groups.rows.count_or(work.rows);
    const int written = bound.occupancy ? bound.occupancy->written() : 0, dirty = work.groups.rows.dirty_or(0);
    Grid grid(work.state);
    const u64 size = work.index_keys(grid);
    // The host allocates the results as soon as it has these.
    if (work.findings && thread_rank() <= MEMBERS)
        work.findings[threadIdx.x] = threadIdx.x ? u64(work.groups.tallies[threadIdx.x - 1]) : size;
    if (bound.occupancy ? !work.fits(size, written, dirty) : size == TOO_MANY_CELLS) return;

    for (i64 group = thread_rank(); group <= size; group += thread_count()) work.groups.starts[group] = 0;
    grid.sync();
    work.count_rows();
    grid.sync();
    const u32 total = work.place_segments(grid, size);
    grid.sync();
    if (work.findings && thread_rank() >= MEMBERS && thread_rank() < TALLIES)
        work.findings[1 + threadIdx.x] = work.groups.tallies[threadIdx.x];
    if (!work.groups.order) return;

    work.deal_rows();
    grid.sync();
    work.sort_crowded_groups();
    work.sort_small_groups(total);
}
