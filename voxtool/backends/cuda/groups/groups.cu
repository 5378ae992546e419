// Grouping rows that have equal keys.
//
// The rank index numbers the distinct keys. Atomics then count each group's rows and deal them into its segment in
// any order, and a sort within each segment restores the rows' own order, so that the result is always the same.

#include "backends/cuda/sorting/block_sort.cuh"
#include "backends/cuda/groups/keys.cuh"

constexpr int THREADS = 512;
constexpr u32 MOST_WINDOWS = 8;

constexpr u32 HEAD = 1u << 31;  // marks the first row of a segment in `dealt`
constexpr u32 SKIP = ~0u;       // stands for each row of a crowded group there

struct Grouping {
    i64 rows, cells;
    i64 window;       // the places that are dealt at a time
    int* inverse;     // each row's group, or -1
    int* row_groups;  // the same for the rows beyond max_rows too; may be null
    u32* slots;       // each row's place within its segment, as dealt; later, the sort's spare room
    u32* dealt;
    i64* findings;  // optional, for the host: the number of groups, then the tallies
    GridState* state;
    Groups groups;
    RankIndex index;

    // Marks a level below the top. `inverse` notes the leaf that each row met.
    __device__ void mark_rows(int level) const {
        for (i64 row = thread_rank(); row - lane_id() < rows; row += thread_count()) {
            const u64 key = row < rows ? __ldcs(groups.row_keys + row) : NO_KEY;
            const u32 node = mark_key(index, level, key);
            if (level == index.depth - 1 && row < rows) __stcs(inverse + row, int(node));
        }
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
            const u64 key = __ldcs(groups.row_keys + row);
            const u32 leaf = index.depth > 1 ? u32(__ldcs(inverse + row)) : u32(key >> 5);
            const int group = key == NO_KEY ? -1 : index.nodes[leaf].position_of(key & 31);
            __stcs(inverse + row, group);
            if (row_groups) __stcs(row_groups + row, group);
            if (group < 0) continue;
            const u32 slot = atomicAdd(groups.starts + group, 1u);
            if (groups.order) __stcs(slots + row, slot);
            else if (slot == 0) groups.any_row[group] = row;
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

    // Deals the rows whose places are below `end`, and those of crowded groups.
    // Unless that is all, it leaves in `slots` each other row's place, with any HEAD, and else SKIP.
    __device__ void deal_first_window(u32 end, bool is_all) const {
        for (i64 row = thread_rank(); row < rows; row += thread_count()) {
            u32 left = SKIP;
            if (const int group = __ldcs(inverse + row); group >= 0) {
                const u32 slot = __ldcs(slots + row), place = groups.starts[group] + slot, head = slot ? 0 : HEAD;
                if (groups.rows_with_key(group) > CROWD) dealt[place] = SKIP, groups.order[place] = row;
                else if (place < end) dealt[place] = u32(row) | head;
                else left = place | head;
            }
            if (!is_all) __stcs(slots + row, left);
        }
    }

    __device__ void deal_later_window(u32 begin, u32 width) const {
        constexpr int BATCH = 8;  // loads in flight
        for (i64 first = thread_rank(); first < rows; first += BATCH * thread_count()) {
            u32 left[BATCH];
#pragma unroll
            for (int j = 0; j < BATCH; ++j) {
                const i64 row = first + j * thread_count();
                left[j] = row < rows ? __ldcs(slots + row) : SKIP;
            }
#pragma unroll
            for (int j = 0; j < BATCH; ++j) {
                const u32 place = left[j] & ~HEAD, row = first + j * thread_count();
                if (left[j] != SKIP && place - begin < width) dealt[place] = row | (left[j] & HEAD);
            }
        }
    }

    // Scattered writes are much quicker within the L2 cache, so many rows are dealt one window of places at a time.
    __device__ void deal_rows(u32 total) const {
        const u32 windows = min(u32(total / window) + 1, MOST_WINDOWS), width = total / windows + 1;
        deal_first_window(width, windows == 1);
        for (u32 begin = width; begin < total; begin += width) deal_later_window(begin, width);
    }

    // Which of the 32 places from `first` on begin a segment or lie outside all. Whole warps must call it.
    __device__ u32 heads_from(i64 first, u32 total) const {
        const u64 place = first + lane_id();
        return __ballot_sync(ALL_LANES, place >= total || dealt[place] & HEAD);
    }

    // Each row counts the earlier rows in its segment, until it knows that it is no member. Rows are dealt roughly
    // in order, so counting from the segment's start tells most of them soon.
    __device__ void sort_small_groups(u32 total) const {
        const u32 most = groups.max_rows;
        for (i64 first = thread_rank() - lane_id(); first < total; first += thread_count()) {
            i64 left = first - 32, right = first + 32;
            const u32 place = first + lane_id(), entry = place < total ? dealt[place] : SKIP;
            u32 on_left = heads_from(left, total), on_right = heads_from(right, total);
            const u32 heads = __ballot_sync(ALL_LANES, entry & HEAD);
            while (!on_left) on_left = heads_from(left -= 32, total);
            while (!on_right) on_right = heads_from(right += 32, total);
            if (entry == SKIP) continue;

            const u32 so_far = heads << (31 - lane_id()), later = heads >> 1 >> lane_id();
            const u32 start = so_far ? place - __clz(so_far) : left + 31 - __clz(on_left);
            const u32 end = later ? place + __ffs(later) : right + __ffs(on_right) - 1, row = entry & ~HEAD;
            u32 earlier = (dealt[start] & ~HEAD) < row;
            for (u32 next = start + 1; next < end && earlier < most; next += 4) {
#pragma unroll
                for (int j = 0; j < 4; ++j) earlier += next + j < end && dealt[next + j] < row;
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

// A cooperative launch. The state and the tallies are zeroed, and RowKeys has marked the index's top level.
__global__ void __launch_bounds__(THREADS, 2) group_rows(const Grouping given) {
    Grouping work = given;
    const Bounded& bound = work.groups.size;
    work.rows = work.groups.rows.count_or(work.rows);
    const int written = bound.occupancy ? bound.occupancy->written() : 0, dirty = work.groups.rows.dirty_or(0);
    Grid grid(work.state);
    const i64 most = min(work.rows, work.cells);
    for (i64 group = thread_rank(); group <= most; group += thread_count()) work.groups.starts[group] = 0;
    const u64 size = work.index.build(grid, false, [&](int level) { work.mark_rows(level); }).cells;
    // The host allocates the results as soon as it has these.
    if (work.findings && thread_rank() <= MEMBERS)
        work.findings[threadIdx.x] = threadIdx.x ? u64(work.groups.tallies[threadIdx.x - 1]) : size;
    if (bound.occupancy ? !work.fits(size, written, dirty) : size == TOO_MANY_CELLS) return;

    work.count_rows();
    grid.sync();
    const u32 total = work.place_segments(grid, size);
    grid.sync();
    if (work.findings && thread_rank() >= MEMBERS && thread_rank() < TALLIES)
        work.findings[1 + threadIdx.x] = work.groups.tallies[threadIdx.x];
    if (!work.groups.order) return;

    work.deal_rows(total);
    grid.sync();
    work.sort_crowded_groups();
    work.sort_small_groups(total);
}
