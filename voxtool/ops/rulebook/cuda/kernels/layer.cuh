// What every launch is given, and how an input voxel finds the output cells that it reaches.

#include "backends/cuda/rank_index/rank_index.cuh"
#include "ops/rulebook/cuda/kernels/flags.cuh"
#include "ops/rulebook/cuda/kernels/pairs.cuh"

enum Total { FLAGS_FOUND, ALL_UNPAIRED, ALL_PAIRS, TICKETS };  // in GridState::totals

// What the host waits for. It is in host memory, and each field is written once: `pairs` by whichever launch counts.
// After that the emit may change `flags` to DUPLICATES, which the host learns by synchronising.
struct Findings {
    i64 flags, outputs, first_leaf, end_leaf;
    i64 unpaired;       // input rows that reach no output
    i64 claim_words;  // the zeroed memory that the emit needs, to check unsorted rows
    i64 pairs;
};

// What the survey tells the later launches.
struct alignas(16) Outcome {
    u32 flags, dealt, first_leaf, end_leaf;
};

// One row of coordinates. In 3-D it moves in one 16-byte access.
struct alignas(DIMS == 3 ? 16 : 4) Voxel {
    u32 at[1 + DIMS];  // the batch, then the axes
};

// Where one run of one voxel lands.
struct Span {
    u64 line;     // the id of the line's first leaf
    u32 cell;     // on the last axis: the lowest cell, or for a submanifold the middle one
    u32 offset;   // of its first usable tap, counted from the start of the group
    u32 along;    // from that tap on, those that land within the last axis
    bool wanted;  // and whether the line is on the output grid

    __device__ u32 taps() const { return wanted ? along : 0; }
    __device__ u64 leaf_id() const { return line + cell / OWN; }
    __device__ int bit() const { return cell % OWN + OVERLAP; }
};

struct Grids {
    i64 extent[1 + DIMS];
    i64 out_extent[DIMS];
    i64 leaf_stride[DIMS];  // of the batch and of each axis but the last
};

// Room for a large submanifold's rows, in case they are unsorted.
struct Staging {
    uint4* records;   // optional: see staging.cuh. They may overwrite dealt, dealt_from and index.ids
    u64* tallies;     // with them: see tallies.cuh
    Voxel* dealt;     // optional: see dealing.cuh
    u32* dealt_from;  // with it, each voxel's row
    Voxel* ranked;    // with it, the voxels in rank order
};

struct Layer {
    Grids grids;
    const Voxel* coords;
    i64 rows;
    i64 tiles;
    u32 known;   // INDEXED, and maybe UNSORTED, where an earlier layer built this submanifold layer's index
    bool count;  // without it, the emit adds up a submanifold's pairs in `starts`, and reports their number
    GridState* state;
    Findings* findings;
    Outcome* outcome;
    // [OFFSETS, tiles] + 1: each tile's number of pairs, and after the survey its first pair.
    // Where the survey does not count, the emit keeps its totals here.
    i64* starts;
    u32* leaf_of;  // optional, [SLOTS, rows]: where each unsorted voxel, as dealt, met its leaves
    u32* claims;   // unless submanifold, one word per row: see clear_claims in survey.cu
    u32* notes;    // optional, for a submanifold that is not staged: see notes.cuh
    Staging staging;
    RankIndex index;  // of the output cells
    u32* row_of;      // for an unsorted submanifold input, rank to row

    // Whether cell x of an axis reaches an output cell through `tap`, and which. Negative values wrap out of range.
    // `in_phase` says that the tap is known to meet the stride's lattice.
    __device__ bool reach(int axis, u32 x, u32 tap, bool in_phase, u32& y) const {
        const Position shift = padding(axis) - tap * dilation(axis);
        const Position scaled = MODE == TRANSPOSED ? x * stride(axis) - shift : x + shift;
        const Position cell = MODE == TRANSPOSED ? scaled : scaled / stride(axis);
        y = cell;
        return cell < u32(grids.out_extent[axis]) && (MODE == TRANSPOSED || in_phase || scaled % stride(axis) == 0);
    }

    // The run at these taps. Where a run is a whole line of the kernel, the last tap is ignored.
    __device__ Span span(const Voxel& voxel, const u32 (&tap)[DIMS], bool in_phase, bool wanted) const {
        Span result{voxel.at[0] * u64(grids.leaf_stride[0]), ~0u, 0, 0};
        u64 to_run = 0;  // a submanifold's runs share their voxel's line, and differ from it by constants
        u32 y;
#pragma unroll
        for (int axis = 0; axis < LAST; ++axis) {
            const u32 x = voxel.at[1 + axis];
            const u64 step = grids.leaf_stride[1 + axis];
            wanted &= tap[axis] < kernel(axis) & reach(axis, x, tap[axis], in_phase, y);
            result.line += (SUBM ? x : y) * step;
            if (SUBM) to_run += (i64(padding(axis)) - i64(tap[axis] * dilation(axis))) * step;
            result.offset = (result.offset + tap[axis]) * u32(kernel(axis + 1));
        }
        result.line += to_run;
        const u32 first = TAPS == kernel(LAST) ? first_tap(LAST, voxel.at[DIMS]) : tap[LAST];
        result.offset += first;
        if (SUBM && TAPS > 1) {  // cells beyond the line's ends are never set, so they need no check
            result.along = low_bits(TAPS);
            result.cell = voxel.at[DIMS];
        } else {
#pragma unroll
            for (int t = 0; t < TAPS; t += STEP) {
                if (!(first + t < kernel(LAST) &
                      reach(LAST, voxel.at[DIMS], first + t, in_phase || TAPS == kernel(LAST), y)))
                    continue;
                result.along |= 1u << t;
                result.cell = min(result.cell, y);
            }
        }
        if constexpr (CROSS) {
            int off_centre = first != kernel(LAST) / 2;
#pragma unroll
            for (int axis = 0; axis < LAST; ++axis) off_centre += tap[axis] != kernel(axis) / 2;
            if (off_centre > 1) result.along = 0;
        }
        result.wanted = wanted;
        return result;
    }

    // Run number `run` of the kernel.
    __device__ Span run_span(const Voxel& voxel, u32 run, bool wanted) const {
        u32 tap[DIMS], rest = run * TAPS;
#pragma unroll
        for (int axis = LAST; axis >= 0; --axis) {
            tap[axis] = rest % u32(kernel(axis));
            rest /= u32(kernel(axis));
        }
        return span(voxel, tap, false, wanted && (OFFSETS % GROUP == 0 || rest == 0));
    }

    // The run in one of a voxel's SLOTS.
    __device__ Span slot_span(const Voxel& voxel, u32 slot, bool wanted) const {
        u32 tap[DIMS] = {};
#pragma unroll
        for (int axis = TAPS == kernel(LAST) ? LAST - 1 : LAST; axis >= 0; --axis) {
            const u32 choices = (kernel(axis) + tap_step(axis) - 1) / tap_step(axis);
            tap[axis] = first_tap(axis, voxel.at[1 + axis]) + slot % choices * u32(tap_step(axis));
            slot /= choices;
        }
        return span(voxel, tap, true, wanted);
    }

    // A submanifold voxel's own cell.
    __device__ Span centre(const Voxel& voxel) const { return run_span(voxel, CENTRE / TAPS, true); }

    // A group's spans, and the mask of the offsets that land on the output grid.
    __device__ u32 group_spans(const Voxel& voxel, int group, bool wanted, Span (&spans)[LOOKUPS]) const {
        u32 mask = 0;
#pragma unroll
        for (int i = 0; i < LOOKUPS; ++i) {
            spans[i] = BY_SLOT ? slot_span(voxel, i, wanted) : run_span(voxel, group * RUNS + i, wanted);
            if (!BY_SLOT) spans[i].offset = i * TAPS + (TAPS > 1 ? first_tap(LAST, voxel.at[DIMS]) : 0);
            mask |= spans[i].taps() << (spans[i].offset & 31);
        }
        return mask;
    }

    // The leaves of the first COUNT spans. SCATTERED is for shuffled rows, and needs whole warps: a voxel's leaves
    // share cache lines with each other and not with the next voxel's, so adjacent lanes look them up in one access.
    template <bool SCATTERED = false, int COUNT>
    __device__ void find_leaves(const Span (&spans)[LOOKUPS], Node (&leaves)[COUNT]) const {
        u64 ids[COUNT];
        bool lands[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            ids[i] = spans[i].leaf_id();
            lands[i] = spans[i].taps();
        }
        if constexpr (SCATTERED) {
            constexpr u64 NONE = ~0ull;
            u64* of_warp = block_scratch<u64[WARPS][32 * COUNT]>()[warp_id()];
            u64 *own = of_warp + lane_id() * COUNT, *taken = of_warp + lane_id();
#pragma unroll
            for (int i = 0; i < COUNT; ++i) own[i] = lands[i] ? ids[i] : NONE;
            __syncwarp();
#pragma unroll
            for (int i = 0; i < COUNT; ++i) ids[i] = taken[32 * i], lands[i] = ids[i] != NONE;
            index.find(ids, lands, leaves);
#pragma unroll
            for (int i = 0; i < COUNT; ++i) taken[32 * i] = u64(leaves[i].base) << 32 | leaves[i].bits;
            __syncwarp();
#pragma unroll
            for (int i = 0; i < COUNT; ++i) leaves[i] = {u32(own[i]), u32(own[i] >> 32)};
        } else {
            index.find(ids, lands, leaves);
        }
    }

    // For a submanifold: what the first COUNT runs of a group find.
    template <bool SCATTERED = false, int COUNT = LOOKUPS>
    __device__ Neighbours neighbours(const Voxel& voxel, int group, bool wanted) const {
        Span spans[LOOKUPS];
        Node leaves[COUNT];
        group_spans(voxel, group, wanted, spans);
        find_leaves<SUBM && SCATTERED>(spans, leaves);
        Neighbours found{};
#pragma unroll
        for (int run = 0; run < COUNT; ++run) {
            const int first = spans[run].bit() - TAPS / 2;
            found.mask = found.mask << TAPS | (leaves[run].bits >> first & low_bits(TAPS));
            found.lowest[run] = leaves[run].position_of(first);
        }
        found.mask = __brev(found.mask) >> (32 - COUNT * TAPS);  // cells ascend where taps descend
        return found;
    }

    // For a strided or transposed layer.
    __device__ Pairs reached(u32 row, const Voxel& voxel, int group, bool unsorted) const {
        const bool exists = row < rows, kept = KEEPS_LEAVES && unsorted && leaf_of;
        u32 at[LOOKUPS];
#pragma unroll
        for (int i = 0; i < LOOKUPS; ++i) at[i] = kept && exists ? __ldcs(leaf_of + i * rows + row) : 0;
        Span spans[LOOKUPS];
        Node leaves[LOOKUPS];
        Pairs pairs;
        pairs.mask = group_spans(voxel, group, exists, spans);
        if (kept) {
#pragma unroll
            for (int i = 0; i < LOOKUPS; ++i) leaves[i] = spans[i].taps() ? index.nodes[at[i]] : Node{};
        } else {
            find_leaves(spans, leaves);
        }
#pragma unroll
        for (int i = 0; i < LOOKUPS; ++i)
            pairs.set_run(i, spans[i].offset, spans[i].taps(), leaves[i].position_of(spans[i].bit()));
        return pairs;
    }
};

// Calls visit(tile, row, voxel) for every thread of every tile; beyond the last row, with NO_ROW.
// With `order`, position i holds row order[i]. Each voxel is loaded one tile ahead.
//
// Blocks that scatter their accesses differ in speed, and drift apart until the cache no longer holds what they share.
// So `abreast` has them draw their later tiles from a counter. The grid must synchronise between such passes.
template <class Visit>
__device__ void for_each_voxel(const Layer& layer, const Voxel* voxels, const u32* order, bool abreast, Visit visit) {
    __shared__ u32 tickets[2];  // in turn, like TileCounter's counts
    const auto row_in = [&](u32 tile) {
        const u32 i = tile * TILE + threadIdx.x;
        return i >= u32(layer.rows) ? NO_ROW : order ? order[i] : i;
    };
    const auto load = [&](u32 row) { return row != NO_ROW ? voxels[row] : Voxel{}; };
    u32 tile = blockIdx.x, next_tile = tile + gridDim.x, later_tile = next_tile + gridDim.x;
    u32 row = row_in(tile), next_row = row_in(next_tile);
    Voxel voxel = load(row);
#pragma unroll 1
    for (int turn = 0; tile < u32(layer.tiles); turn ^= 1) {
        const Voxel next = load(next_row);
        const u32 later_row = row_in(later_tile);
        const u32 ticket = abreast && threadIdx.x == 0 ? atomicAdd(&layer.state->totals[TICKETS], 1ull) : 0;
        visit(tile, row, voxel);
        voxel = next, row = next_row, next_row = later_row;
        tile = next_tile, next_tile = later_tile, later_tile += gridDim.x;
        if (!abreast) continue;
        if (threadIdx.x == 0) tickets[turn] = ticket % u32(layer.tiles);  // each pass draws one for each tile
        __syncthreads();
        later_tile = 3 * gridDim.x + uniform(tickets[turn]);
    }
}
