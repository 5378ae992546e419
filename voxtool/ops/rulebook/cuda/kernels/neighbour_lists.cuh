// Writes a submanifold tile's pairs into the lists of their offsets.
//
// A store that fills only part of a sector costs several times as much as a whole one. So the threads leave their
// neighbours in shared memory, as records (staging.cuh), and each warp then writes one offset's list in whole cache
// lines. That also needs few registers, so that more tiles overlap.

#include "ops/rulebook/cuda/kernels/lists.cuh"
#include "ops/rulebook/cuda/kernels/notes.cuh"

constexpr int LINES_AT_ONCE = 4;

// Sets list[i] to value(i, true) for each i < count. The lanes that a line leaves over call value(i, false).
template <class Int, class Value>
__device__ void write_lines(Int* list, int count, Value value) {
    const int skipped = u64(list) / sizeof(Int) % 32;
    int i = lane_id() - skipped;
    Int* place = list + i;
#pragma unroll 1
    for (int left = count + skipped; left > 0; left -= 32 * LINES_AT_ONCE) {
        Int values[LINES_AT_ONCE];
#pragma unroll
        for (int line = 0; line < LINES_AT_ONCE; ++line)
            values[line] = value(i + 32 * line, u32(i + 32 * line) < u32(count));
#pragma unroll
        for (int line = 0; line < LINES_AT_ONCE; ++line)
            store_if(u32(i + 32 * line) < u32(count), place + 32 * line, values[line]);
        i += 32 * LINES_AT_ONCE, place += 32 * LINES_AT_ONCE;
    }
}

// The threads of a tile that have one offset, in order. One warp finds them.
class Holders {
public:
    // Every thread of the block gives its mask for a group. A barrier must follow.
    __device__ static void declare(u32 mask) {
        const u32 holders = warp_transpose(mask);
        if (lane_id() < GROUP) lanes(lane_id(), warp_id()) = holders;
    }

    // Of the group's offset k. Each lane lists 16 threads.
    __device__ explicit Holders(int k) {
        static_assert(TILE == 512);
        const u32 bits = u16(lanes(k, lane_id() / 2) >> lane_id() % 2 * 16);
        const int through = warp_inclusive_sum(__popc(bits));
        count = __shfl_sync(ALL_LANES, through, 31);
        in_first_half = __shfl_sync(ALL_LANES, through, 15);
        if (!count) return;
        __syncwarp();
        u8* next = low_bytes() + through - __popc(bits);
#pragma unroll
        for (int bit = 0; bit < 16; ++bit)
            if (bits >> bit & 1) *next++ = lane_id() * 16 + bit;
        __syncwarp();
    }

    // Where write_lines asks beyond the ends, this is some other thread.
    __device__ u32 operator[](int i) const { return low_bytes()[i] + (i < in_first_half ? 0 : 256); }

    int count;

private:
    __device__ static u32& lanes(int k, int warp) {
        __shared__ u32 all[GROUP][WARPS + 1];
        return all[k][warp];
    }

    // The gaps keep the reads beyond a list's ends away from what other warps write.
    __device__ static u8* low_bytes() {
        constexpr int STRIDE_BYTES = TILE + 32 * LINES_AT_ONCE;
        __shared__ u8 all[32 + WARPS * STRIDE_BYTES];
        return all + 32 + warp_id() * STRIDE_BYTES;
    }

    int in_first_half;
};

// Leaves this thread's record for a group in shared memory, and returns its mask. Only staged records hold rows.
template <bool SORTED>
__device__ u32 share_record(const Layer& layer, u32 row, const Voxel& voxel, int group) {
    if (!SORTED && layer.staging.records) return Stage(layer).fetch(row, group);
    constexpr int COUNT = SORTED ? HALF_RUNS : RUNS;
    const Neighbours found = !SORTED && layer.notes ? Notes(layer).load(row, group)
                                                    : layer.neighbours<false, COUNT>(voxel, group, row != NO_ROW);
    u32* record = Stage::of_thread(threadIdx.x);
    record[0] = found.mask;
#pragma unroll
    for (int run = 0; run < COUNT; ++run) record[1 + run] = found.lowest[run];
    return found.mask;
}

// One warp writes an offset's pairs from `start` on. For sorted rows it writes the opposite offset's too.
template <Layout LAYOUT, class Int, bool SORTED>
__device__ void write_list(const Emit& emit, int group, int k, i64 width, i64 start, i64 opposite_start) {
    const Layer& layer = emit.layer;
    const Holders holders(k);
    if (!holders.count) return;
    const int offset = group * GROUP + k, run = k / TAPS;
    const u32 lower_cells = low_bits(TAPS) << run * TAPS & ~1u << k;  // higher taps reach lower cells

    const auto own_row = [&](int i, bool) { return own_tile(layer) * TILE + holders[i]; };
    const auto row_by_rank = [&](int i, bool wanted) {
        const u32* record = Stage::of_thread(holders[i]);
        const u32 rank = record[1 + run] + __popc(record[0] & lower_cells);
        return SORTED || !wanted ? rank : layer.row_of[rank];
    };
    const auto staged_row = [&](int i, bool wanted) {
        const u32 *record = Stage::of_thread(holders[i]), mask = record[0];
        const bool fits = Stage::rows_fit(mask);
        const u32 word = record[1 + (fits ? __popc(mask & (low_bits(run * TAPS) | lower_cells)) : run)];
        return fits || !wanted ? word : layer.row_of[word + __popc(mask & lower_cells)];
    };

    Int* list = static_cast<Int*>(emit.values) + start;
    if (LAYOUT == PADDLE) write_lines(list - width, holders.count, [&](int, bool) { return offset; });
    write_lines(list, holders.count, own_row);
    if (offset == CENTRE) return write_lines(list + width, holders.count, own_row);
    if (!SORTED && layer.staging.records) return write_lines(list + width, holders.count, staged_row);
    write_lines(list + width, holders.count, row_by_rank);
    if (!SORTED) return;

    list = static_cast<Int*>(emit.values) + opposite_start;
    if (LAYOUT == PADDLE) write_lines(list - width, holders.count, [&](int, bool) { return OFFSETS - 1 - offset; });
    write_lines(list, holders.count, row_by_rank);
    write_lines(list + width, holders.count, own_row);
}

// `row` is NO_ROW beyond the last.
template <Layout LAYOUT, class Int, bool SORTED>
__device__ void write_neighbour_lists(const Emit& emit, u32 row, const Voxel& voxel) {
    const Layer& layer = emit.layer;
    const i64 width = list_width<LAYOUT>(layer);
    const int warp = uniform(warp_id());
#pragma unroll 1
    for (int group = 0; group < (SORTED ? HALF_GROUPS : GROUPS); ++group) {
        const int last = min(GROUP - 1, (SORTED ? CENTRE : OFFSETS - 1) - group * GROUP);
        // Ahead of the barrier, each pair of lanes loads the starts of one of the warp's offsets and of its opposite.
        const int offset = group * GROUP + min(warp + lane_id() / 2 * WARPS, last);
        const i64 start = list_start<LAYOUT>(layer, SORTED && lane_id() & 1 ? OFFSETS - 1 - offset : offset, width);
        if (group > 0) __syncthreads();
        Holders::declare(share_record<SORTED>(layer, row, voxel, group));
        __syncthreads();
#pragma unroll 1
        for (int k = warp, lane = 0; k <= last; k += WARPS, lane += 2)
            write_list<LAYOUT, Int, SORTED>(emit, group, k, width, __shfl_sync(ALL_LANES, start, lane),
                                            __shfl_sync(ALL_LANES, start, lane + 1));
    }
}
