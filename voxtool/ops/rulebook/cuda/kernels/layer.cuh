// What every launch is given, and how an input voxel finds the output cells that it reaches.

#include "backends/cuda/rank_index.cuh"
#include "ops/rulebook/cuda/kernels/pairs.cuh"

enum Flag : u32 { UNSORTED = 1, OUTSIDE = 2, DUPLICATES = 4, TOO_LARGE = 8, INDEXED = 16 };
constexpr u32 FAULTS = OUTSIDE | DUPLICATES | TOO_LARGE;
enum Total { FLAGS_FOUND, ALL_STRAYS, ALL_PAIRS };  // in GridState::totals

// What the host waits for. It is in host memory, and each field is written once: `pairs` by whichever launch counts.
// After that the emit may change `flags` to DUPLICATES, which the host learns by synchronising.
struct Findings {
    i64 flags, outputs, first_leaf, end_leaf;
    i64 strays;       // input rows that reach no output
    i64 claim_words;  // the zeroed memory that the emit needs, to check unsorted rows
    i64 pairs;
};

// What the survey tells the later launches.
struct alignas(16) Verdict {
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
    __device__ int bit() const { return cell % OWN + HALO; }
};

struct Grids {
    i64 extent[1 + DIMS];
    i64 out_extent[DIMS];
    i64 leaf_stride[DIMS];  // of the batch and of each axis but the last
};

// Room for a large submanifold's rows, in case they are unsorted.
struct Staging {
    uint4* records;   // optional: see staging.cuh. They may overwrite dealt, dealt_from and index.ids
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
    Verdict* verdict;
    // [OFFSETS, tiles] + 1: each tile's number of pairs, and after the survey its first pair.
    // Where the survey does not count, the emit keeps its totals here.
    i64* starts;
    u32* leaf_of;  // optional, [SLOTS, rows]: where each unsorted voxel, as dealt, met its leaves
    u32* claims;   // unless submanifold, one word per row: see clear_claims in survey.cu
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
    __device__ Span centre(const Voxel& voxel) const { return run_span(voxel, OFFSETS / 2 / TAPS, true); }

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

    __device__ void find_leaves(const Span (&spans)[LOOKUPS], Node (&leaves)[LOOKUPS]) const {
        u64 ids[LOOKUPS];
        bool lands[LOOKUPS];
#pragma unroll
        for (int i = 0; i < LOOKUPS; ++i) {
            ids[i] = spans[i].leaf_id();
            lands[i] = spans[i].taps();
        }
        index.find(ids, lands, leaves);
    }

    // For a submanifold.
    __device__ Neighbours neighbours(const Voxel& voxel, int group, bool wanted) const {
        Span spans[LOOKUPS];
        Node leaves[LOOKUPS];
        group_spans(voxel, group, wanted, spans);
        find_leaves(spans, leaves);
        Neighbours found{};
#pragma unroll
        for (int run = 0; run < LOOKUPS; ++run) {
            const int first = spans[run].bit() - TAPS / 2;
            found.mask = found.mask << TAPS | (leaves[run].bits >> first & low_bits(TAPS));
            found.lowest[run] = leaves[run].position_of(first);
        }
        found.mask = __brev(found.mask) >> (32 - GROUP);  // cells ascend where taps descend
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
template <class Visit>
__device__ void for_each_voxel(const Layer& layer, const Voxel* voxels, const u32* order, Visit visit) {
    const auto row_in = [&](u32 tile) {
        const u32 i = tile * TILE + threadIdx.x;
        return i >= u32(layer.rows) ? NO_ROW : order ? order[i] : i;
    };
    const auto load = [&](u32 row) { return row != NO_ROW ? voxels[row] : Voxel{}; };
    u32 row = row_in(blockIdx.x), next_row = row_in(blockIdx.x + gridDim.x);
    Voxel voxel = load(row);
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < u32(layer.tiles); tile += gridDim.x) {
        const Voxel next = load(next_row);
        const u32 later_row = row_in(tile + 2 * gridDim.x);
        visit(tile, row, voxel);
        voxel = next, row = next_row, next_row = later_row;
    }
}
